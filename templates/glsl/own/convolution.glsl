// What the three convolution shaders share. A dispatch makes one box of the result from one box of
// the weights; runner/backends/vulkan/buffers/launchers/convolution.py cuts the boxes, and usually needs only one.
#ifndef OF_CONVOLUTION_GLSL
#define OF_CONVOLUTION_GLSL

#include "products.glsl"

// The weights come in several boxes, and the sums wait in `partials` from one to the next.
layout(constant_id = 1) const bool SPLIT = false;

OF_OUTPUT(1, result)
OF_INPUT(2, image)
OF_INPUT(3, weight)
OF_INPUT(4, bias)
OF_OUTPUT(5, partials)

// The parameters, read once. Space is (x, y, z), innermost first.
// Channels are counted within a group.
uvec3 GRID = of_parameter(0).xyz;  // of invocations
uint INVOCATIONS = of_parameter(0).w;
uvec3 RESULT_SIZE = of_parameter(1).xyz;
uint RESULT_CHANNELS = of_parameter(1).w;
uvec3 IMAGE_SIZE = of_parameter(2).xyz;
uint IMAGE_CHANNELS = of_parameter(2).w;
uvec3 WINDOW = of_parameter(3).xyz;
uint GROUPS = of_parameter(3).w;
uvec3 STRIDE = of_parameter(4).xyz;
bool RESUMES = SPLIT && of_parameter(4).w != 0;
uvec3 DILATION = of_parameter(5).xyz;
bool FINISHES = !SPLIT || of_parameter(5).w != 0;
// Where the first tap of the first result falls. Coordinates before the image wrap round, so one
// unsigned test covers both edges.
uvec3 ORIGIN = of_parameter(6).xyz;
bool HAS_BIAS = of_parameter(6).w != 0;

// Each tensor's strides over space with its start, and its strides over planes.
uvec4 RESULT_STRIDES = of_parameter(7), RESULT_PLANES = of_parameter(8);
uvec4 IMAGE_STRIDES = of_parameter(9), IMAGE_PLANES = of_parameter(10);
uvec4 WEIGHT_STRIDES = of_parameter(11), WEIGHT_PLANES = of_parameter(12);
uvec4 BIAS_PLANES = of_parameter(13);
uint IMAGE_CHANNEL_STRIDE = IMAGE_PLANES.x, WEIGHT_CHANNEL_STRIDE = WEIGHT_PLANES.z;

// Where each tensor's part starts for a plane of the result: (channel, group, place in the batch).
uint sum_of(uvec3 terms) { return terms.x + terms.y + terms.z; }
uint result_plane(uvec3 p) { return RESULT_STRIDES.w + sum_of(p * RESULT_PLANES.xyz); }
uint image_plane(uvec3 p) { return IMAGE_STRIDES.w + sum_of(p * uvec3(0, IMAGE_PLANES.yz)); }
uint weight_plane(uvec3 p) { return WEIGHT_STRIDES.w + sum_of(p * uvec3(WEIGHT_PLANES.xy, 0)); }

of_real bias_of(uvec3 p) {
    if (!HAS_BIAS || !FINISHES) return of_real(0);
    return load_bias(BIAS_PLANES.w + sum_of(p * uvec3(BIAS_PLANES.xy, 0)));
}

// `slot` numbers the invocation's results. The value is to be stored only if FINISHES.
of_real carried(uint index, uint slot, of_real sum) {
    const uint at = slot * INVOCATIONS + index;
    if (RESUMES) sum = of_add_term(load_partials(at), sum);
    if (!FINISHES) store_partials(at, sum);
    return sum;
}

#endif
