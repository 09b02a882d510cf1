// What the convolution shaders share. Positions are unfolded: (column, row, image and channels),
// where the rows of a 3-D convolution run through one plane after another.
//
// Four output channels share each texel of the weight, and make its z. Its x and y are the kernel's
// column and row when depthwise, (input channel, 0) when pointwise, and else (tap, input channel).
#ifndef OF_TEXTURE_CONVOLUTION_GLSL
#define OF_TEXTURE_CONVOLUTION_GLSL

#include "indexing.glsl"
#include "maths.glsl"
#include "texture/texels.glsl"

layout(constant_id = 1) const uint TILE_WIDTH = 1;  // the outputs that one invocation makes
layout(constant_id = 2) const uint TILE_HEIGHT = 1;
const uint MOST_WIDTH = 4, MOST_HEIGHT = 2;
layout(constant_id = 3) const bool LONG_SUM = false;
layout(constant_id = 4) const bool MULTIPLIED = false;  // several outputs to each input channel

OF_OUTPUT(1, result, OF_FORMAT_1)
OF_INPUT(2, source)
OF_INPUT(3, weight)
OF_INPUT(4, bias)

// Each is (width, height, depth).
struct of_geometry {
    uvec3 tiles;  // the extents that invocations count through
    uvec3 source_size, result_size, kernel, stride, padding, dilation;
    uint count, group_results, group_sources;  // the last two count channels
};

of_geometry of_find_geometry() {
    return of_geometry(of_parameter(8).xyz, of_parameter(9).xyz, of_parameter(10).xyz,
                       of_parameter(11).xyz, of_parameter(12).xyz, of_parameter(13).xyz,
                       of_parameter(14).xyz, of_parameter(8).w, of_parameter(9).w,
                       of_parameter(10).w);
}

uvec3 of_result_point(of_geometry g, uint column, uint row) {
    const uint plane = row / g.result_size.y;
    return uvec3(column, row - plane * g.result_size.y, plane);
}

// Where an output's window starts. In the padding it wraps, and so compares as too large.
uvec3 of_window_origin(of_geometry g, uint column, uint row) {
    return of_result_point(g, column, row) * g.stride - g.padding;
}

// The image in the batch, and the texel among its channels, of a result's z.
uvec2 of_image_and_channels(uint z) {
    const uint texels = of_texel_count(tensor_result().channels), image = z / texels;
    return uvec2(image, z - image * texels);
}

of_real4 of_load(usampler3D image, of_tensor tensor, of_position unfolded) {
    const of_position position = of_fold(unfolded, tensor.placement, tensor.shape, tensor.extents);
    return of_decode(tensor, of_fetch(image, tensor, position));
}

of_real4 of_source_at(of_geometry g, uvec3 at, uint z) {
    if (any(greaterThanEqual(at, g.source_size))) return of_real4(0);
    return of_load(image_source, tensor_source(), of_position(at.x, at.z * g.source_size.y + at.y, z));
}

of_real4 of_weight_at(uint column, uint row, uint channels) {
    return of_load(image_weight, tensor_weight(), of_position(column, row, channels));
}

of_real4 of_bias_at(uint channels) {
    return of_decode(tensor_bias(), of_read(image_bias, tensor_bias(), channels, of_position(0)));
}

// A long sum is set aside after each block of steps, so that small terms are not lost on a large
// total. A block's length is a power of two.
void of_set_aside(uint step, inout of_real4 sum, inout of_real4 aside) {
    if (LONG_SUM && (step + 1 & of_parameter(11).w - 1) == 0) {
        aside += sum;
        sum = of_real4(0);
    }
}

of_real4 of_total(of_real4 sum, of_real4 aside) { return LONG_SUM ? aside + sum : sum; }

// A tile may hang over the edge.
void of_store(uint column, uint row, uint z, of_real4 sum) {
    const of_tensor result = tensor_result();
    if (column >= result.shape.x || row >= result.shape.y) return;
    const of_position unfolded = of_position(column, row, z);
    write_result(of_fold(unfolded, result.placement, result.shape, result.extents),
                 of_encode(result, sum));
}

// Whatever the multiplier, the four channels of a depthwise result come from one source texel.
struct of_depthwise_source { uint z; uvec4 lanes; };

of_depthwise_source of_find_source(of_geometry g, uint z, uvec2 image_and_channels) {
    if (!MULTIPLIED) return of_depthwise_source(z, uvec4(0, 1, 2, 3));
    const uvec4 channels = (4 * image_and_channels.y + uvec4(0, 1, 2, 3)) / g.group_results;
    const uint first = image_and_channels.x * of_texel_count(tensor_source().channels);
    return of_depthwise_source(first + channels.x / 4, channels % 4);
}

of_real4 of_depthwise_at(of_geometry g, uvec3 at, of_depthwise_source from) {
    const of_real4 texel = of_source_at(g, at, from.z);
    return of_real4(texel[from.lanes.x], texel[from.lanes.y], texel[from.lanes.z], texel[from.lanes.w]);
}

#endif
