// What every routine that picks elements runs, so that they share compiled shaders.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "gather.glsl"
