// A plain product, for the contractions of loop nests.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "matmul.glsl"

OF_OUTPUT(4, out)

void of_store_result(of_position position, of_real product) {
    store_out(of_offset_in(0, position), product);
}
