// What every copy runs, so that one compiled shader serves all the ops of the family.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "copy.glsl"
