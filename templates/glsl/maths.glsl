// The compute type, of_real, and every function that a formula may call, with the meanings of
// templates/c/runtime/maths.h. GLSL leaves many of them undefined at the edges and lets drivers be
// far less accurate than we promise, so only +, - and * are trusted to be exact.
//
// OF_REAL is OF_FLOAT32, OF_FLOAT64, OF_INT64 or OF_INT32. The last also serves the narrower
// integers and bool, which OF_COMPUTE tells apart.
#ifndef OF_MATHS_GLSL
#define OF_MATHS_GLSL

#extension GL_EXT_control_flow_attributes : require

#include "dtypes.glsl"

layout(constant_id = 0) const uint OF_COMPUTE = OF_REAL;

#if OF_REAL == OF_FLOAT64 || OF_REAL == OF_INT64
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#define OF_BITS 64
#define of_bits uint64_t
#define of_signed int64_t
#else
#define OF_BITS 32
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

// As if it had been stored in that dtype, which fused formulas put between two steps.
#define of_round_to(a, dtype) \
    of_real_of(of_convert(of_convert(of_words(a), OF_REAL, dtype), dtype, OF_REAL))

bool of_ne(of_real a, of_real b) { return !of_eq(a, b); }
bool of_gt(of_real a, of_real b) { return of_lt(b, a); }
bool of_ge(of_real a, of_real b) { return of_le(b, a); }
bool of_nonzero(of_real a) { return of_ne(a, of_real(0)); }
of_real of_number(bool truth) { return of_real(truth); }

// NaN in either operand gives NaN.
of_real of_max(of_real a, of_real b) { return of_gt(b, a) || of_isnan(b) ? b : a; }
of_real of_min(of_real a, of_real b) { return of_lt(b, a) || of_isnan(b) ? b : a; }

of_real of_sign(of_real a) {
    return of_real(int(of_gt(a, of_real(0))) - int(of_lt(a, of_real(0))));
}

#ifdef OF_INTEGER
#include "maths/exact.glsl"
#endif

#endif
