// Tensors in storage buffers, of any dtype. Offsets count elements.
//
// OF_INPUT(1, self) declares binding 1 and the functions below; OF_OUTPUT adds those that write.
//
//   read_self(at)           write_self(at, bits)    an element's bits
//   read4_self(at, stride)  write4_self(at, quad)   four elements', as the tensor's access says
//   decode_self(bits)       encode_self(value)      from bits to of_real, and back
//   load_self(at)           store_self(at, value)   both steps at once
//
//   OF_WORD(self, at)       OF_QUAD(self, at)       the tensor's memory, as uint or uvec4
//
// The four for of_real exist only after maths.glsl, which must then be included first.
#ifndef OF_TENSORS_GLSL
#define OF_TENSORS_GLSL

#extension GL_EXT_control_flow_attributes : require
#ifdef OF_NARROW_STORAGE
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#endif

#include "dtypes.glsl"
#include "parameters.glsl"

// A made-up tensor has no elements in its buffer, only a uvec4 that says how to make them.
#define OF_STORED 0
#define OF_POSITIONS 1  // each element is its own offset
#define OF_THRESHOLD 2  // true at the first x offsets
#define OF_NOISE 3      // the key, and the offset of the first element; 4 takes the second word
#define OF_LEVELS 8     // see levels.glsl

#ifdef OF_HAS_NOISE
#include "noise.glsl"
#define OF_MADE_UP(origin, recipe, at) \
    (origin >= OF_NOISE ? of_noise(recipe.xy, recipe.zw, at, origin > OF_NOISE) : uint(at < recipe.x))
#else
#define OF_MADE_UP(origin, recipe, at) uint(at < recipe.x)
#endif

// A tensor's form is a specialisation constant: its dtype, the dtype that it is rounded through
// on its way to of_real, its access, and where its elements come from.
#define OF_FORM_ID(binding) (8 + (binding))
#define OF_DTYPE(name) (form_##name & 15u)
#define OF_SIZE(name) OF_SIZE_OF(OF_DTYPE(name))
#define OF_THROUGH(name) (form_##name >> 4 & 15u)
#define OF_ACCESS(name) (form_##name >> 8 & 15u)
#define OF_ORIGIN(name) (form_##name >> 12)

#define OF_SINGLE 0   // one element stands for all four
#define OF_WIDE 1     // four neighbours from a multiple of four, in one access
#define OF_STRIDED 2  // four elements a stride apart; for reading only

#define of_quad uvec2[4]
#define OF_EACH_LANE(lane, width) [[unroll]] for (uint lane = 0; lane < (width); lane++)

of_quad of_quad_of(uvec4 words) {
    return of_quad(uvec2(words.x, 0), uvec2(words.y, 0), uvec2(words.z, 0), uvec2(words.w, 0));
}
uvec4 of_low_words(of_quad quad) { return uvec4(quad[0].x, quad[1].x, quad[2].x, quad[3].x); }

uvec4 of_unpack_bytes(uint word) { return uvec4(word) >> uvec4(0, 8, 16, 24) & 0xffu; }
uvec4 of_unpack_halves(uvec2 words) { return words.xxyy >> uvec4(0, 16, 0, 16) & 0xffffu; }
uvec2 of_pack_halves(uvec4 lanes) { return lanes.xz & 0xffffu | lanes.yw << 16; }
uint of_pack_bytes(uvec4 lanes) {
    const uvec4 placed = (lanes & 0xffu) << uvec4(0, 8, 16, 24);
    return placed.x | placed.y | placed.z | placed.w;
}

// A device may bind as few as four buffers. OF_HOMES then lists the binding that each slot uses,
// and a tensor's row says where in that it lies; see runner/backends/vulkan/buffers/sharing.py.
#ifdef OF_HOMES
#define OF_HOME(slot) int[](0, OF_HOMES)[slot]
#else
#define OF_HOME(slot) slot
#endif
#if OF_TENSOR_ROWS > 0
#define OF_ROW_OF(slot) of_rows[(slot) - 1]
#else
#define OF_ROW_OF(slot) uvec4(0)
#endif

#define OF_VIEW(slot, qualifier, type, array) \
    layout(std430, binding = OF_HOME(slot)) qualifier buffer block_##array { type array[]; };
#define OF_WORD(name, at) words_##name[4 * row_of_##name().x + (at)]
#define OF_PAIR(name, at) pairs_##name[2 * row_of_##name().x + (at)]
#define OF_QUAD(name, at) quads_##name[row_of_##name().x + (at)]

#ifdef OF_HAS_LEVELS
#include "levels.glsl"
#else
#define OF_READ_LEVELS(name)
#endif

#define OF_READERS(slot, name, qualifier)                                                         \
    layout(constant_id = OF_FORM_ID(slot)) const uint form_##name = OF_FLOAT32 * 0x11;            \
    OF_VIEW(slot, qualifier, uint, words_##name)                                                  \
    OF_VIEW(slot, qualifier, uvec2, pairs_##name)                                                 \
    OF_VIEW(slot, qualifier, uvec4, quads_##name)                                                 \
    uvec4 row_of_##name() { return OF_ROW_OF(slot); }                                             \
    uvec2 read_##name(uint at) {                                                                  \
        OF_READ_LEVELS(name)                                                                      \
        if (OF_ORIGIN(name) == OF_POSITIONS) return uvec2(at, 0);                                 \
        if (OF_ORIGIN(name) != OF_STORED)                                                         \
            return uvec2(OF_MADE_UP(OF_ORIGIN(name), OF_QUAD(name, 0), at), 0);                   \
        if (OF_SIZE(name) == 8) return OF_PAIR(name, at);                                         \
        if (OF_SIZE(name) == 4) return uvec2(OF_WORD(name, at), 0);                               \
        if (OF_SIZE(name) == 2) return uvec2(OF_WORD(name, at / 2) >> at % 2 * 16 & 0xffffu, 0);  \
        return uvec2(OF_WORD(name, at / 4) >> at % 4 * 8 & 0xffu, 0);                             \
    }                                                                                             \
    of_quad read4_##name(uint at, uint stride) {                                                  \
        if (OF_ACCESS(name) != OF_WIDE || OF_ORIGIN(name) >= OF_LEVELS) {                         \
            const uvec2 first = read_##name(at);                                                  \
            of_quad quad = of_quad(first, first, first, first);                                   \
            if (OF_ACCESS(name) != OF_SINGLE)                                                     \
                OF_EACH_LANE(i, 3) quad[i + 1] = read_##name(at + (i + 1) * stride);              \
            return quad;                                                                          \
        }                                                                                         \
        if (OF_SIZE(name) == 1) return of_quad_of(of_unpack_bytes(OF_WORD(name, at / 4)));        \
        if (OF_SIZE(name) == 2) return of_quad_of(of_unpack_halves(OF_PAIR(name, at / 4)));       \
        if (OF_SIZE(name) == 4) return of_quad_of(OF_QUAD(name, at / 4));                         \
        const uvec4 low = OF_QUAD(name, at / 2), high = OF_QUAD(name, at / 2 + 1);                \
        return of_quad(low.xy, low.zw, high.xy, high.zw);                                         \
    }

// Other invocations write the rest of a narrow element's word, so without narrow stores the
// element is cleared and set atomically.
#ifdef OF_NARROW_STORAGE
#define OF_NARROW_WRITER(slot, name)                                                              \
    OF_VIEW(slot, OF_READ_WRITE writeonly, uint8_t, bytes_##name)                                 \
    OF_VIEW(slot, OF_READ_WRITE writeonly, uint16_t, halves_##name)                               \
    void narrow_##name(uint at, uint bits) {                                                      \
        if (OF_SIZE(name) == 1) bytes_##name[16 * row_of_##name().x + at] = uint8_t(bits);        \
        else halves_##name[8 * row_of_##name().x + at] = uint16_t(bits);                          \
    }
#else
#define OF_NARROW_WRITER(slot, name)                                                              \
    void narrow_##name(uint at, uint bits) {                                                      \
        const uint size = OF_SIZE(name), word = at / (4 / size), shift = at * size % 4 * 8;       \
        const uint mask = (size == 1 ? 0xffu : 0xffffu) << shift;                                 \
        atomicAnd(OF_WORD(name, word), ~mask);                                                    \
        atomicOr(OF_WORD(name, word), bits << shift & mask);                                      \
    }
#endif

#define OF_WRITERS(slot, name)                                                                    \
    OF_NARROW_WRITER(slot, name)                                                                  \
    void write_##name(uint at, uvec2 bits) {                                                      \
        if (OF_SIZE(name) == 8) OF_PAIR(name, at) = bits;                                         \
        else if (OF_SIZE(name) == 4) OF_WORD(name, at) = bits.x;                                  \
        else narrow_##name(at, bits.x);                                                           \
    }                                                                                             \
    void write4_##name(uint at, of_quad quad) {                                                   \
        if (OF_ACCESS(name) != OF_WIDE) write_##name(at, quad[0]);                                \
        else if (OF_SIZE(name) == 1) OF_WORD(name, at / 4) = of_pack_bytes(of_low_words(quad));   \
        else if (OF_SIZE(name) == 2) OF_PAIR(name, at / 4) = of_pack_halves(of_low_words(quad));  \
        else if (OF_SIZE(name) == 4) OF_QUAD(name, at / 4) = of_low_words(quad);                  \
        else OF_EACH_LANE(i, 2) OF_QUAD(name, at / 2 + i) = uvec4(quad[2 * i], quad[2 * i + 1]);  \
    }

#ifdef OF_MATHS_GLSL
#define OF_JOINED(a, b) a##b  // glslang cannot paste straight after an emulated type's name
#define OF_LOADERS(name)                                                                          \
    of_real OF_JOINED(decode_, name)(uvec2 bits) {                                                \
        const uvec2 rounded = of_convert_bound(bits, OF_DTYPE(name), OF_THROUGH(name));           \
        return of_real_of(of_convert_bound(rounded, OF_THROUGH(name), OF_COMPUTE));               \
    }                                                                                             \
    of_real OF_JOINED(load_, name)(uint at) { return decode_##name(read_##name(at)); }
#define OF_STORERS(name)                                                                          \
    uvec2 encode_##name(of_real a) {                                                              \
        return of_convert_bound(of_words(a), OF_COMPUTE, OF_DTYPE(name));                         \
    }                                                                                             \
    void store_##name(uint at, of_real a) { write_##name(at, encode_##name(a)); }
#else
#define OF_LOADERS(name)
#define OF_STORERS(name)
#endif

// A shader whose invocations see each other's writes defines this as `coherent`.
#ifndef OF_READ_WRITE
#define OF_READ_WRITE
#endif
#define OF_INPUT(slot, name) OF_READERS(slot, name, readonly) OF_LOADERS(name)
#define OF_OUTPUT(slot, name) \
    OF_READERS(slot, name, OF_READ_WRITE) OF_LOADERS(name) OF_WRITERS(slot, name) OF_STORERS(name)

#endif
