// of_real as one of the device's own types.

#if OF_BITS == 64
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#define of_bits uint64_t
#define of_signed int64_t
#else
#define of_bits uint
#define of_signed int
#endif
#define OF_TOP_BIT (of_bits(1) << (OF_BITS - 1))

#if OF_REAL == OF_FLOAT64
#define of_real double
#elif OF_REAL == OF_FLOAT32
#define of_real float
#else
#define of_real of_signed
#endif

#if OF_REAL >= OF_FLOAT32
#include "maths/floats.glsl"
#include "maths/exponentials.glsl"
#include "maths/trigonometry.glsl"
#else
#include "maths/integers.glsl"
#endif

// Between of_real and an element's bits, in the dtype OF_COMPUTE.
#if OF_BITS == 64
of_real of_real_of(uvec2 words) { return of_from_bits(packUint2x32(words)); }
uvec2 of_words(of_real a) { return unpackUint2x32(of_to_bits(a)); }
#else
of_real of_real_of(uvec2 words) { return of_from_bits(words.x); }
uvec2 of_words(of_real a) { return uvec2(of_to_bits(a), 0); }
#endif
