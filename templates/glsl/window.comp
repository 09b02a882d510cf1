// What every op of the window family runs, so that they share compiled shaders.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "window.glsl"
