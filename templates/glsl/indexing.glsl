// Where an invocation works: its index, its 3-D position, and its offset into each operand.
//
// With OF_INDEX_BITS 16 a position is a u16vec3, which takes half the registers on mobile GPUs.
// Indices, extents and offsets are always 32-bit, so only coordinates have to fit; the host
// checks that in runner/backends/vulkan/buffers/indexing.py.
#ifndef OF_INDEXING_GLSL
#define OF_INDEXING_GLSL

#extension GL_EXT_control_flow_attributes : require

#if OF_INDEX_BITS == 16
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require
#define of_coordinate uint16_t
#define of_position u16vec3
#define of_signed_coordinate int16_t
#define of_signed_position i16vec3
#else
#define of_coordinate uint
#define of_position uvec3
#define of_signed_coordinate int
#define of_signed_position ivec3
#endif

// The largest workgroup that every device allows.
#define OF_GROUP_SIZE 128

// Workgroups that do not fit along x continue along y, so the last ones may be spare.
uint of_group_index() { return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x; }

uint of_invocation_index(uint group_size) {
    return of_group_index() * group_size + gl_LocalInvocationIndex;
}

// x varies fastest. Test `index` against the total first: past it, a 16-bit z can wrap into range.
of_position of_position_of(uint index, uvec3 extents) {
    const uint line = index / extents.x, z = line / extents.y;
    return of_position(index - line * extents.x, line - z * extents.y, z);
}

uint of_index_of(of_position position, uvec3 extents) {
    const uvec3 wide = uvec3(position);
    return (wide.z * extents.y + wide.y) * extents.x + wide.x;
}

// A broadcast dim has stride 0.
uint of_offset_of(of_position position, uvec3 strides) {
    const uvec3 terms = uvec3(position) * strides;
    return terms.x + terms.y + terms.z;
}

// Texel packing. A tensor is seen as [outer, channels, inner], where the channels are dim 1, or the
// only dim. Four of them share a texel, and texels are numbered as [outer, channels / 4, inner].
// Texel i lies at of_position_of(i, the image's extents); runner/backends/vulkan/textures/layout.py picks those.
uint of_texel_count(uint channels) { return (channels + 3) / 4; }

// Of the element at a row-major offset.
uvec2 of_texel_and_lane(uint offset, uint channels, uint inner) {
    const uint line = offset / inner, outer = line / channels, channel = line - outer * channels;
    const uint texel = outer * of_texel_count(channels) + channel / 4;
    return uvec2(texel * inner + offset - line * inner, channel % 4);
}

#define OF_DIRECT 0    // the image's extents are the unfolded ones
#define OF_FLAT 1      // those with y, which is 1, moved last
#define OF_REFOLDED 2  // any others

// From (last dim, the other inner dims, outer and channels) to the position in the image.
of_position of_fold(of_position position, uint placement, uvec3 unfolded, uvec3 extents) {
    if (placement == OF_DIRECT) return position;
    if (placement == OF_FLAT) return position.xzy;
    return of_position_of(of_index_of(position, unfolded), extents);
}

// A loop nest of any rank over OF_OPERANDS tensors. The host merges its dims and packs them in
// blocks of three, innermost first. Its parameter rows are (count, blocks), then for each block
// (extents, their product) and, for each operand, (strides, start).
#ifdef OF_OPERANDS
#include "parameters.glsl"

#define OF_EACH_OPERAND(k) [[unroll]] for (uint k = 0; k < OF_OPERANDS; k++)

struct of_nest {
    uint row, count, blocks;
    uvec4 extents, strides[OF_OPERANDS];  // the first block, which is usually the only one
};

of_nest of_nest_at(uint row) {
    of_nest nest;
    nest.row = row;
    nest.count = of_parameter(row).x;
    nest.blocks = of_parameter(row).y;
    nest.extents = of_parameter(row + 1);
    OF_EACH_OPERAND(k) nest.strides[k] = of_parameter(row + 2 + k);
    return nest;
}

void of_locate(of_nest nest, uint index, out uint at[OF_OPERANDS]) {
    if (nest.extents.x == nest.count) {  // one dim needs no division
        OF_EACH_OPERAND(k) at[k] = nest.strides[k].w + index * nest.strides[k].x;
        return;
    }
    uint outer = 0;
    if (nest.blocks > 1) outer = index / nest.extents.w;
    of_position position = of_position_of(index - outer * nest.extents.w, nest.extents.xyz);
    OF_EACH_OPERAND(k) at[k] = nest.strides[k].w + of_offset_of(position, nest.strides[k].xyz);
    for (uint block = 1; block < nest.blocks; block++) {
        const uint row = nest.row + 1 + block * (1 + OF_OPERANDS);
        const uvec4 extents = of_parameter(row);
        position = of_position_of(outer % extents.w, extents.xyz);
        outer /= extents.w;
        OF_EACH_OPERAND(k) at[k] += of_offset_of(position, of_parameter(row + 1 + k).xyz);
    }
}
#endif

#endif
