/* The functions that formulas may call, on whole vectors. No lane depends on its neighbours. */
#ifndef OF_MATHS_H
#define OF_MATHS_H

#include "maths_native.h"
#include "vec.h"

/* Define a vector function that applies a scalar one to each lane. */
#define OF_BY_LANE(name, scalar)                                                  \
    OF_INLINE of_vec name(of_vec a) {                                             \
        for (int i = 0; i < OF_LANES; i++) OF_LANE(a, i) = scalar(OF_LANE(a, i)); \
        return a;                                                                 \
    }
#define OF_BY_LANE_PAIR(name, scalar)                                                            \
    OF_INLINE of_vec name(of_vec a, of_vec b) {                                                  \
        for (int i = 0; i < OF_LANES; i++) OF_LANE(a, i) = scalar(OF_LANE(a, i), OF_LANE(b, i)); \
        return a;                                                                                \
    }

OF_INLINE of_vec v_sign(of_vec a) {
    return v_sub(v_number(v_gt(a, v_splat(0))), v_number(v_lt(a, v_splat(0))));
}

#if OF_IS_FLOAT

#if OF_COMPUTE == OF_FLOAT32
#define OF_LIBM(name) name##f
#else
#define OF_LIBM(name) name
#endif

/* One comparison each, for bounds that are never NaN. A NaN in `a` is kept. */
#ifdef OF_NATIVE_MAX
OF_INLINE of_vec v_at_least(of_vec a, of_vec bound) { return OF_NATIVE_MAX(bound, a); }
OF_INLINE of_vec v_at_most(of_vec a, of_vec bound) { return OF_NATIVE_MIN(bound, a); }
#else
OF_INLINE of_vec v_at_least(of_vec a, of_vec bound) { return v_select(v_gt(bound, a), bound, a); }
OF_INLINE of_vec v_at_most(of_vec a, of_vec bound) { return v_select(v_lt(bound, a), bound, a); }
#endif

#ifndef OF_PORTABLE
/* A lane of all ones is a NaN. */
OF_INLINE of_vec v_nan_where(of_mask m, of_vec a) { return (of_vec)(m | (of_mask)a); }
#endif

/* NaN in either operand gives NaN. Only `b` needs a test, so put a running result in `a`, and
 * whatever does not change in a loop in `b`. */
#if defined(OF_PORTABLE)
OF_INLINE of_vec v_max(of_vec a, of_vec b) { return b > a || b != b ? b : a; }
OF_INLINE of_vec v_min(of_vec a, of_vec b) { return b < a || b != b ? b : a; }
#elif defined(OF_NATIVE_KEEPS_NAN)
OF_INLINE of_vec v_max(of_vec a, of_vec b) { return v_at_least(a, b); }
OF_INLINE of_vec v_min(of_vec a, of_vec b) { return v_at_most(a, b); }
#else
OF_INLINE of_vec v_max(of_vec a, of_vec b) { return v_nan_where(v_isnan(b), v_at_least(a, b)); }
OF_INLINE of_vec v_min(of_vec a, of_vec b) { return v_nan_where(v_isnan(b), v_at_most(a, b)); }
#endif

#ifdef OF_PORTABLE
OF_BY_LANE(v_abs, OF_LIBM(fabs))
#else
OF_INLINE of_vec v_abs(of_vec a) { return (of_vec)((of_vec_bits)a & ((of_bits)-1 >> 1)); }
#endif
OF_INLINE of_mask v_isinf(of_vec a) { return v_eq(v_abs(a), v_splat(OF_HIGHEST)); }

#ifdef OF_NATIVE_ROUND
OF_INLINE of_vec v_floor(of_vec a) { return OF_NATIVE_ROUND(a, OF_DOWN); }
OF_INLINE of_vec v_ceil(of_vec a) { return OF_NATIVE_ROUND(a, OF_UP); }
OF_INLINE of_vec v_trunc(of_vec a) { return OF_NATIVE_ROUND(a, OF_TO_ZERO); }
OF_INLINE of_vec v_round(of_vec a) { return OF_NATIVE_ROUND(a, OF_TO_EVEN); }
#else
OF_BY_LANE(v_floor, OF_LIBM(floor))
OF_BY_LANE(v_ceil, OF_LIBM(ceil))
OF_BY_LANE(v_trunc, OF_LIBM(trunc))
OF_BY_LANE(v_round, OF_LIBM(rint))
#endif

#ifdef OF_NATIVE_SQRT
OF_INLINE of_vec v_sqrt(of_vec a) { return OF_NATIVE_SQRT(a); }
#else
OF_BY_LANE(v_sqrt, OF_LIBM(sqrt))
#endif
OF_INLINE of_vec v_rsqrt(of_vec a) { return v_div(v_splat(1), v_sqrt(a)); }

#ifndef OF_PORTABLE
#include "maths_vector.h"
#else
OF_BY_LANE(v_exp, OF_LIBM(exp))
OF_BY_LANE(v_exp2, OF_LIBM(exp2))
OF_BY_LANE(v_log, OF_LIBM(log))
OF_BY_LANE(v_tanh, OF_LIBM(tanh))
OF_BY_LANE(v_erf, OF_LIBM(erf))
OF_BY_LANE(v_expm1, OF_LIBM(expm1))
OF_BY_LANE(v_log1p, OF_LIBM(log1p))
OF_BY_LANE(v_log2, OF_LIBM(log2))
OF_BY_LANE(v_log10, OF_LIBM(log10))
OF_BY_LANE(v_sin, OF_LIBM(sin))
OF_BY_LANE(v_cos, OF_LIBM(cos))
OF_BY_LANE(v_tan, OF_LIBM(tan))
OF_BY_LANE(v_asin, OF_LIBM(asin))
OF_BY_LANE(v_acos, OF_LIBM(acos))
OF_BY_LANE(v_atan, OF_LIBM(atan))
OF_BY_LANE(v_sinh, OF_LIBM(sinh))
OF_BY_LANE(v_cosh, OF_LIBM(cosh))
OF_BY_LANE(v_asinh, OF_LIBM(asinh))
OF_BY_LANE(v_acosh, OF_LIBM(acosh))
OF_BY_LANE(v_atanh, OF_LIBM(atanh))
OF_BY_LANE_PAIR(v_atan2, OF_LIBM(atan2))
OF_BY_LANE_PAIR(v_pow, OF_LIBM(pow))
OF_BY_LANE_PAIR(v_fmod, OF_LIBM(fmod))
#endif

OF_INLINE of_vec v_divide(of_vec a, of_vec b) { return v_div(a, b); }

/* Where fmod's remainder came from rounding a negative quotient up. */
OF_INLINE of_mask v_opposes(of_vec rest, of_vec b) {
    return v_nonzero(rest) & (v_lt(rest, v_splat(0)) ^ v_lt(b, v_splat(0)));
}

/* The remainder takes the sign of the divisor, even when it is zero. */
OF_INLINE of_vec v_mod(of_vec a, of_vec b) {
    of_vec rest = v_fmod(a, b), zero = v_select(v_lt(b, v_splat(0)), -v_splat(0), v_splat(0));
    return v_select(v_nonzero(rest), v_select(v_opposes(rest, b), rest + b, rest), zero);
}

/* Not floor(a / b), whose quotient may round up to a whole number: 1 // 0.1 is 9. */
OF_INLINE of_vec v_floor_div(of_vec a, of_vec b) {
    of_vec rest = v_fmod(a, b), nearly_whole = (a - rest) / b - v_number(v_opposes(rest, b));
    of_vec below = v_floor(nearly_whole);
    of_vec whole = below + v_number(v_gt(nearly_whole - below, v_splat(0.5)));
    of_vec quotient = a / b, signed_zero = quotient * 0;
    return v_select(v_nonzero(b), v_select(v_nonzero(nearly_whole), whole, signed_zero), quotient);
}

#else
#include "maths_integer.h"
#endif

#endif
