// Gives a view of a tensor an image of its own, packed along the view's channels.
#version 450
#extension GL_GOOGLE_include_directive : require
#define OF_OPERANDS 2
#include "indexing.glsl"
#include "texture/texels.glsl"

OF_OUTPUT(1, target, OF_FORMAT_1)
OF_INPUT(2, source)

void main() {
    const of_nest nest = of_nest_at(2 * OF_OPERANDS);
    const uint index = of_invocation_index(OF_GROUP_SIZE);
    if (index >= nest.count) return;
    const of_position position = of_position_of(index, tensor_target().extents);
    uint at[OF_OPERANDS];
    of_locate(nest, index, at);
    write_target(position, of_read(image_source, tensor_source(), at[1], position));
}
