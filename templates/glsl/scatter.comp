// What every op of the scatter family runs, so that they share compiled shaders.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "scatter.glsl"
