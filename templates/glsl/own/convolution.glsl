// What the three convolution shaders share. A dispatch makes one box of the result from one box of
// the weights; runner/shaders/launchers/convolution.py cuts the boxes, and usually needs only one.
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

// Space is (x, y, z), innermost first. Channels are counted within a group.
#define GRID of_parameter(0).xyz  // of invocations
#define INVOCATIONS of_parameter(0).w
#define RESULT_SIZE of_parameter(1).xyz
#define RESULT_CHANNELS of_parameter(1).w
#define IMAGE_SIZE of_parameter(2).xyz
#define IMAGE_CHANNELS of_parameter(2).w
#define WINDOW of_parameter(3).xyz
#define GROUPS of_parameter(3).w
#define STRIDE of_parameter(4).xyz
#define RESUMES (SPLIT && of_parameter(4).w != 0)
#define DILATION of_parameter(5).xyz
#define FINISHES (!SPLIT || of_parameter(5).w != 0)
// Where the first tap of the first result falls. Coordinates before the image wrap round, so one
// unsigned test covers both edges.
#define ORIGIN of_parameter(6).xyz
#define HAS_BIAS (of_parameter(6).w != 0)

#define RESULT_STRIDES of_parameter(7).xyz
#define IMAGE_STRIDES of_parameter(9).xyz
#define IMAGE_CHANNEL_STRIDE of_parameter(10).x
#define WEIGHT_STRIDES of_parameter(11).xyz
#define WEIGHT_CHANNEL_STRIDE of_parameter(12).z  // over the image's channels

// Where a plane starts, given its (channel, group, place in the batch).
uint plane_offset(uint row, uvec3 plane) {
    const uvec3 terms = plane * of_parameter(row + 1).xyz;
    return of_parameter(row).w + terms.x + terms.y + terms.z;
}
uint result_plane(uvec3 plane) { return plane_offset(7, plane); }
uint image_plane(uvec3 plane) { return plane_offset(9, uvec3(0, plane.yz)); }
uint weight_plane(uvec3 plane) { return plane_offset(11, uvec3(plane.xy, 0)); }

of_real bias_of(uvec3 plane) {
    const uvec4 view = of_parameter(13);
    if (!HAS_BIAS || !FINISHES) return of_real(0);
    return load_bias(view.w + plane.x * view.x + plane.y * view.y);
}

// `slot` numbers the invocation's results. The value is to be stored only if FINISHES.
of_real carried(uint index, uint slot, of_real sum) {
    const uint at = slot * INVOCATIONS + index;
    if (RESUMES) sum = of_add(load_partials(at), sum);
    if (!FINISHES) store_partials(at, sum);
    return sum;
}

#endif
