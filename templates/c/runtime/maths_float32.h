/* Our own libm for float32 vectors, and what its parts share. Included by maths.h.
 * The coefficients are minimax fits. Each function is within 4 ulp, with or without FMA. */
#ifndef OF_MATHS_FLOAT32_H
#define OF_MATHS_FLOAT32_H

#define OF_FRACTION_BITS 23
#define OF_SIGN_BIT 0x80000000u
/* Adding this rounds a small float to a whole number, and leaves that number in the low bits. */
#define OF_ROUNDER 0x1.8p23f
/* For code that is too long, or runs too rarely, to repeat at each call. */
#define OF_OUT_OF_LINE static __attribute__((noinline, unused))

/* c0 + c1 x + c2 x^2 + c3 x^3 + rest x^4, which nests for higher degrees. */
#define OF_HORNER(x, c0, c1, c2, c3, rest) (c0 + x * (c1 + x * (c2 + x * (c3 + x * (rest)))))

/* Twice as wide as a register. Only convert and do arithmetic: gcc compares these lane by lane. */
typedef double of_doubles __attribute__((vector_size(2 * OF_VECTOR_BYTES)));
#define OF_WIDEN(a) __builtin_convertvector(a, of_doubles)
#define OF_TO_FLOATS(a) __builtin_convertvector(a, of_vec)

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

#include "maths_exp.h"
#include "maths_fmod.h"
#include "maths_log.h"
#include "maths_pow.h"
#include "maths_saturating.h"
#include "maths_trig.h"

#endif
