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
#define OF_BITS 64
#else
#define OF_BITS 32
#endif

// The host says which 64-bit types the device lacks. Those are emulated, and take no operators.
#if OF_REAL == OF_FLOAT64 && defined(OF_WITHOUT_FLOAT64) && !defined(OF_NEEDS_DOUBLES)
#define OF_EMULATED
#elif OF_REAL == OF_INT64 && defined(OF_WITHOUT_INT64)
#define OF_EMULATED
#endif
#ifndef OF_INTEGER
#define OF_INTEGER 0
#endif

#include "maths/derived.glsl"
#if defined(OF_EMULATED) || OF_INTEGER == OF_INT64 && defined(OF_WITHOUT_INT64)
#include "maths/words.glsl"
#include "maths/longs.glsl"
#endif

#if defined(OF_EMULATED) && OF_REAL == OF_FLOAT64
#include "maths/doubles.glsl"
#elif defined(OF_EMULATED)
#include "maths/long_reals.glsl"
#else
#include "maths/native.glsl"
#endif

// A term joins a sum whose order is free, and which a compiler may therefore regroup.
#if OF_REAL >= OF_FLOAT32 && !defined(OF_EMULATED)
of_real of_add_term(of_real sum, of_real term) { return sum + term; }
#else
#define of_add_term of_add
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

#if OF_INTEGER != 0
#include "maths/exact.glsl"
#endif

#endif
