// Tensors in 3D images, packed as indexing.glsl describes. Images hold each element's bits as
// unsigned integers, so no conversion is left to the driver; 64-bit elements take two texels.
//
// Each binding has a form, which is a specialisation constant, and two parameter rows.
// runner/backends/vulkan/textures/dispatch.py makes both.
#ifndef OF_TEXELS_GLSL
#define OF_TEXELS_GLSL

#include "indexing.glsl"
#include "parameters.glsl"
#include "dtypes.glsl"
#ifdef OF_HAS_NOISE
#include "noise.glsl"
#endif

layout(local_size_x = OF_GROUP_SIZE) in;

#define OF_LANES(lane) [[unroll]] for (uint lane = 0; lane < 4; lane++)

// How an operand's four lanes are found, for one texel of the result.
#define OF_ALIGNED 0    // the texel at the same position
#define OF_TEXEL 1      // a whole texel, by its index
#define OF_SPLAT 2      // one element, by its row-major offset, for all lanes
#define OF_GATHERED 3   // four elements, a stride apart
// With these the image is never read, and `extents.xy` holds a 64-bit number instead.
#define OF_CONSTANT 4   // each element is the number
#define OF_POSITIONS 5  // each element is its own offset
#define OF_THRESHOLD 6  // true at offsets below the number
#define OF_NOISE 7      // the number is the key; 8 takes the second word

struct of_tensor {
    uint dtype, through, access, placement;
    uvec3 extents;  // of the image
    uvec3 shape;    // the extents that it would have, unfolded
    uint channels, lane_stride;
};

of_tensor of_tensor_at(uint binding, uint form) {
    const uvec4 image = of_parameter(2 * binding - 2), tensor = of_parameter(2 * binding - 1);
    return of_tensor(form & 15u, form >> 4 & 15u, form >> 8 & 15u, form >> 12,
                     image.xyz, tensor.xyz, tensor.w, image.w);
}

struct of_texel { uvec4 low, high; };  // the words of four elements

of_texel of_splat(uvec2 bits) { return of_texel(bits.xxxx, bits.yyyy); }
uvec2 of_lane(of_texel texel, uint lane) { return uvec2(texel.low[lane], texel.high[lane]); }

of_texel of_fetch(usampler3D image, of_tensor tensor, of_position position) {
    const ivec3 at = ivec3(position);
    if (OF_SIZE_OF(tensor.dtype) < 8) return of_texel(texelFetch(image, at, 0), uvec4(0));
    const uvec4 first = texelFetch(image, ivec3(2 * at.x, at.yz), 0);
    const uvec4 second = texelFetch(image, ivec3(2 * at.x + 1, at.yz), 0);
    return of_texel(uvec4(first.xz, second.xz), uvec4(first.yw, second.yw));
}

// A padding lane's offset may lie past the end, and then reads the last texel.
uvec2 of_fetch_element(usampler3D image, of_tensor tensor, uint offset) {
    const uint inner = tensor.shape.x * tensor.shape.y;
    const uvec2 place = of_texel_and_lane(offset, tensor.channels, inner);
    const uint index = min(place.x, inner * tensor.shape.z - 1);
    return of_lane(of_fetch(image, tensor, of_position_of(index, tensor.extents)), place.y);
}

// `at` counts what the tensor's access says. `position` is that of the result's texel.
of_texel of_read(usampler3D image, of_tensor tensor, uint at, of_position position) {
    if (tensor.access == OF_CONSTANT) return of_splat(tensor.extents.xy);
    if (tensor.access >= OF_POSITIONS) {
        uvec4 lanes = at + uvec4(0, 1, 2, 3) * tensor.lane_stride;
        if (tensor.access == OF_THRESHOLD) lanes = uvec4(lessThan(lanes, tensor.extents.xxxx));
#ifdef OF_HAS_NOISE
        if (tensor.access >= OF_NOISE)
            OF_LANES(i) lanes[i] = of_noise(tensor.extents.xy, uvec2(0), lanes[i], tensor.access > OF_NOISE);
#endif
        return of_texel(lanes, uvec4(0));
    }
    if (tensor.access == OF_ALIGNED) return of_fetch(image, tensor, position);
    if (tensor.access == OF_TEXEL) return of_fetch(image, tensor, of_position_of(at, tensor.extents));
    of_texel texel = of_splat(of_fetch_element(image, tensor, at));
    if (tensor.access == OF_GATHERED) {
        [[unroll]] for (uint lane = 1; lane < 4; lane++) {
            const uvec2 bits = of_fetch_element(image, tensor, at + lane * tensor.lane_stride);
            texel.low[lane] = bits.x;
            texel.high[lane] = bits.y;
        }
    }
    return texel;
}

#define OF_TENSOR(slot, name)                                   \
    layout(constant_id = 8 + slot) const uint form_##name = 0;  \
    of_tensor tensor_##name() { return of_tensor_at(slot, form_##name); }

// Inputs go through a sampler, and so through the texture cache.
#define OF_INPUT(slot, name) \
    OF_TENSOR(slot, name) layout(binding = slot) uniform usampler3D image_##name;

// A value that does not fit the format would be undefined, so spare bits are cleared.
#define OF_OUTPUT(slot, name, format)                                                             \
    OF_TENSOR(slot, name)                                                                         \
    layout(binding = slot, format) uniform writeonly restrict uimage3D image_##name;              \
    void write_##name(of_position position, of_texel texel) {                                     \
        const ivec3 at = ivec3(position);                                                         \
        const uint size = OF_SIZE_OF(form_##name & 15u);                                          \
        if (size < 8) {                                                                           \
            imageStore(image_##name, at, texel.low & ~0u >> 32 - 8 * min(size, 4u));              \
        } else {                                                                                  \
            imageStore(image_##name, ivec3(2 * at.x, at.yz), uvec4(texel.low.xy, texel.high.xy).xzyw);     \
            imageStore(image_##name, ivec3(2 * at.x + 1, at.yz), uvec4(texel.low.zw, texel.high.zw).xzyw); \
        }                                                                                         \
    }

#ifdef OF_MATHS_GLSL
#if OF_REAL == OF_FLOAT64
#define of_real4 dvec4
#elif OF_REAL == OF_FLOAT32
#define of_real4 vec4
#elif OF_REAL == OF_INT64
#define of_real4 i64vec4
#else
#define of_real4 ivec4
#endif

of_real4 of_decode(of_tensor tensor, of_texel texel) {
    of_real4 values;
    OF_LANES(lane) {
        const uvec2 rounded = of_convert_bound(of_lane(texel, lane), tensor.dtype, tensor.through);
        values[lane] = of_real_of(of_convert_bound(rounded, tensor.through, OF_COMPUTE));
    }
    return values;
}

of_texel of_encode(of_tensor tensor, of_real4 values) {
    of_texel texel;
    OF_LANES(lane) {
        const uvec2 bits = of_convert_bound(of_words(values[lane]), OF_COMPUTE, tensor.dtype);
        texel.low[lane] = bits.x;
        texel.high[lane] = bits.y;
    }
    return texel;
}
#endif

#if OF_INTEGER != 0
of_integer4 of_decode_integers(of_tensor tensor, of_texel texel) {
    of_integer4 values;
    OF_LANES(lane) values[lane] = of_int_decode(of_lane(texel, lane), tensor.dtype);
    return values;
}

of_texel of_encode_integers(of_tensor tensor, of_integer4 values) {
    of_texel texel;
    OF_LANES(lane) {
        const uvec2 bits = of_int_encode(values[lane], tensor.dtype);
        texel.low[lane] = bits.x;
        texel.high[lane] = bits.y;
    }
    return texel;
}
#endif

#endif
