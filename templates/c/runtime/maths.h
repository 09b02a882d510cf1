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

/* NaN in either operand gives NaN. Only `b` needs a test, so put a running result in `a`, and
 * whatever does not change in a loop in `b`. */
#if defined(OF_PORTABLE)
OF_INLINE of_vec v_max(of_vec a, of_vec b) { return b > a || b != b ? b : a; }
OF_INLINE of_vec v_min(of_vec a, of_vec b) { return b < a || b != b ? b : a; }
#elif defined(OF_NATIVE_KEEPS_NAN)
OF_INLINE of_vec v_max(of_vec a, of_vec b) { return v_at_least(a, b); }
OF_INLINE of_vec v_min(of_vec a, of_vec b) { return v_at_most(a, b); }
#else
/* A lane of all ones is a NaN. */
OF_INLINE of_vec v_nan_where(of_mask m, of_vec a) { return (of_vec)(m | (of_mask)a); }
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

OF_BY_LANE_PAIR(v_fmod, OF_LIBM(fmod))
OF_INLINE of_vec v_trunc_div(of_vec a, of_vec b) { return v_trunc(v_div(a, b)); }

/* The remainder takes the sign of the divisor, even when it is zero. */
static inline of_real of_mod(of_real a, of_real b) {
    of_real rest = OF_LIBM(fmod)(a, b);
    if (rest == 0) return OF_LIBM(copysign)(0, b);
    return (rest < 0) != (b < 0) ? rest + b : rest;
}

/* Not floor(a / b), whose quotient may round up to a whole number: 1 // 0.1 is 9. */
static inline of_real of_floor_div(of_real a, of_real b) {
    if (b == 0) return a / b;
    of_real rest = OF_LIBM(fmod)(a, b);
    of_real nearly_whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    if (nearly_whole == 0) return OF_LIBM(copysign)(0, a / b);
    of_real below = OF_LIBM(floor)(nearly_whole);
    return below + (nearly_whole - below > (of_real)0.5);
}

#if OF_COMPUTE == OF_FLOAT32 && !defined(OF_PORTABLE)
#include "maths_float32.h"
#else
OF_BY_LANE(v_exp, OF_LIBM(exp))
OF_BY_LANE(v_log, OF_LIBM(log))
OF_BY_LANE(v_tanh, OF_LIBM(tanh))
OF_BY_LANE(v_erf, OF_LIBM(erf))
#endif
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

#else
#include "maths_integer.h"
#endif

OF_BY_LANE_PAIR(v_mod, of_mod)
OF_BY_LANE_PAIR(v_floor_div, of_floor_div)

#endif
