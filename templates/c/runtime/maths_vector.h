/* Our own libm for float32 and float64 vectors, and what its parts share. Included by maths.h.
 * Each function is within 4 ulp, with or without FMA. */
#ifndef OF_MATHS_VECTOR_H
#define OF_MATHS_VECTOR_H

#if OF_COMPUTE == OF_FLOAT32
#define OF_BY_WIDTH(float32, float64) float32
#else
#define OF_BY_WIDTH(float32, float64) float64
#endif

#define OF_FRACTION_BITS OF_BY_WIDTH(23, 52)
#define OF_BIAS OF_BY_WIDTH(127, 1023)
#define OF_SIGN_AT OF_BY_WIDTH(31, 63)
#define OF_SIGN_BIT ((of_bits)1 << OF_SIGN_AT)
/* From here on, every float is a whole number. */
#define OF_ALL_WHOLE OF_BY_WIDTH(0x1p23f, 0x1p52)
/* Adding this rounds a small float to a whole number, and leaves that number in the low bits. */
#define OF_ROUNDER OF_BY_WIDTH(0x1.8p23f, 0x1.8p52)
#define OF_LOG2_E OF_BY_WIDTH(1.44269504f, 1.4426950408889634)
#define OF_LN_2 OF_BY_WIDTH(0.69314718f, 0.6931471805599453)
/* For code that is too long, or runs too rarely, to repeat at each call. */
#define OF_OUT_OF_LINE static __attribute__((noinline, unused))

/* `size` must not have its sign bit set, unless it is NaN or `sign` has too. */
OF_INLINE of_vec v_with_sign(of_vec size, of_vec sign) {
    return (of_vec)((of_vec_bits)size | ((of_vec_bits)sign & OF_SIGN_BIT));
}
/* Negates the lanes in which the top bit of `flips` is set. */
OF_INLINE of_vec v_flip_sign(of_vec a, of_vec_bits flips) {
    return (of_vec)((of_vec_bits)a ^ (flips & OF_SIGN_BIT));
}
OF_INLINE of_vec v_only_where(of_mask m, of_vec a) { return (of_vec)(m & (of_mask)a); }

/* For skipping work that few lanes need, which must leave the other lanes as they were. */
OF_INLINE bool v_any(of_mask m) {
#ifdef OF_NATIVE_ANY
    return __builtin_expect(OF_NATIVE_ANY(m) != 0, 0);
#else
    of_signed any = 0;
    for (int i = 0; i < OF_LANES; i++) any |= m[i];
    return __builtin_expect(any != 0, 0);
#endif
}

/* Small integers. Before AVX-512, x86 cannot convert those of 64 bits. */
OF_INLINE of_vec v_from_whole(of_mask n) {
    return OF_BY_WIDTH(__builtin_convertvector(n, of_vec),
                       (of_vec)(n + (of_mask)v_splat(OF_ROUNDER)) - OF_ROUNDER);
}

#if OF_COMPUTE == OF_FLOAT32
#include "maths_float32.h"
#else
#include "maths_float64.h"
#endif

#include "maths_exp.h"
#include "maths_fmod.h"
#include "maths_log.h"
#include "maths_pow.h"
#include "maths_saturating.h"
#include "maths_trig.h"

#endif
