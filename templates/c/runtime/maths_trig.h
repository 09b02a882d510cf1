/* Trigonometry. Included by maths_vector.h. */
#ifndef OF_MATHS_TRIG_H
#define OF_MATHS_TRIG_H

#define OF_HALF_PI OF_BY_WIDTH(1.57079633f, 1.5707963267948966)
/* Up to here, an angle is reduced to full precision by the digits of pi below. */
#define OF_LARGEST_QUICK_ANGLE OF_BY_WIDTH(0x1p18f, 0x1p20)

/* The angle n pi/2 + r, where |r| < 0.8. Only the low bits of `quarters` are those of n. */
typedef struct {
    of_vec r;
    of_vec_bits quarters;
} of_turns;

OF_INLINE of_turns v_turns(of_vec a) {
    of_vec shifted = a * OF_BY_WIDTH(0.63661977f, 0.6366197723675814) + OF_ROUNDER,
           n = shifted - OF_ROUNDER;
#if OF_COMPUTE == OF_FLOAT64
    /* The first three parts of pi/2 have exact products with n. */
    of_vec r = a - n * 0x1.921fb544p0 - n * 0x1.0b4611a6p-34 - n * 0x1.3198a2ep-69 -
               n * 0x1.b839a252049c1p-104;
#elif defined(OF_NATIVE_FMA)
    of_vec r = OF_NATIVE_FMA(n, v_splat(-0x1.921fb6p0f), a);
    r = OF_NATIVE_FMA(n, v_splat(0x1.777a5cp-25f), r);
    r = OF_NATIVE_FMA(n, v_splat(0x1.ee59dap-50f), r);
#else
    of_doubles wide_n = OF_WIDEN(n);
    of_vec r = OF_TO_FLOATS(OF_WIDEN(a) - wide_n * 0x1.921fb544p0 - wide_n * 0x1.0b4611a626331p-34);
#endif
    return (of_turns){r, (of_vec_bits)shifted};
}

OF_OUT_OF_LINE __attribute__((cold)) of_vec v_redo_huge(of_vec y, of_vec x,
                                                        of_real (*libm)(of_real)) {
    for (int i = 0; i < OF_LANES; i++)
        if (OF_LIBM(fabs)(x[i]) > OF_LARGEST_QUICK_ANGLE) y[i] = libm(x[i]);
    return y;
}

/* Hands huge angles to libm. The other lanes keep their y. */
OF_INLINE of_vec v_mend_huge(of_vec y, of_vec x, of_real (*libm)(of_real)) {
    return v_any(v_gt(v_abs(x), v_splat(OF_LARGEST_QUICK_ANGLE))) ? v_redo_huge(y, x, libm) : y;
}

OF_INLINE of_mask v_is_odd(of_vec_bits n) { return OF_MASK((of_mask)(n << OF_SIGN_AT) < 0); }

OF_INLINE of_vec v_sin_of(of_turns angle) {
    of_vec r = angle.r, square = r * r;
    of_vec sin_r = r + r * square * v_sin_curve(square), cos_r = v_cos_near_zero(square);
    return v_flip_sign(v_select(v_is_odd(angle.quarters), cos_r, sin_r),
                       angle.quarters << (OF_SIGN_AT - 1));
}

OF_INLINE of_vec v_sin(of_vec x) {
    return v_mend_huge(v_flip_sign(v_sin_of(v_turns(v_abs(x))), (of_vec_bits)x), x, OF_LIBM(sin));
}

OF_INLINE of_vec v_cos(of_vec x) {
    of_turns angle = v_turns(v_abs(x));
    angle.quarters += 1;
    return v_mend_huge(v_sin_of(angle), x, OF_LIBM(cos));
}

OF_INLINE of_vec v_tan(of_vec x) {
    of_turns angle = v_turns(v_abs(x));
    of_vec r = angle.r, square = r * r;
    of_vec tan_r = r + r * square * v_tan_curve(square);
    of_vec y = v_select(v_is_odd(angle.quarters), -1 / tan_r, tan_r);
    return v_mend_huge(v_flip_sign(y, (of_vec_bits)x), x, OF_LIBM(tan));
}

/* asin(a), or where a is steep, asin(sqrt((1 - a) / 2)), which is half of acos(a). */
OF_INLINE of_vec v_folded_asin(of_vec a, of_mask steep) {
    of_vec square = v_select(steep, 0.5f - 0.5f * a, a * a);
    of_vec s = v_select(steep, v_sqrt(square), a);
    return s + s * square * v_asin_curve(square);
}

OF_INLINE of_vec v_asin(of_vec x) {
    of_mask steep = v_gt(v_abs(x), v_splat(0.5f));
    of_vec folded = v_folded_asin(v_abs(x), steep);
    return v_with_sign(v_select(steep, OF_HALF_PI - 2 * folded, folded), x);
}

OF_INLINE of_vec v_acos(of_vec x) {
    of_mask steep = v_gt(v_abs(x), v_splat(0.5f));
    of_vec folded = v_with_sign(v_folded_asin(v_abs(x), steep), x);
    of_vec nearest_end = v_only_where(v_lt(x, v_splat(0)), v_splat(2 * OF_HALF_PI));
    return v_select(steep, nearest_end + 2 * folded, OF_HALF_PI - folded);
}

/* atan(t) for 0 <= t <= 1, or where the slope is steep, atan(1 / t). */
OF_INLINE of_vec v_folded_atan(of_vec t, of_mask steep) {
    of_vec square = t * t;
    of_vec atan_t = t + t * square * v_atan_curve(square);
    return v_select(steep, OF_HALF_PI - atan_t, atan_t);
}

OF_INLINE of_vec v_atan(of_vec x) {
    of_vec a = v_abs(x);
    of_mask steep = v_gt(a, v_splat(1));
    return v_with_sign(v_folded_atan(v_select(steep, 1 / a, a), steep), x);
}

OF_INLINE of_vec v_atan2(of_vec y, of_vec x) {
    of_vec rise = v_abs(y), run = v_abs(x);
    of_mask steep = v_gt(rise, run);
    of_vec t = v_select(steep, run, rise) / v_select(steep, rise, run);
    /* Here 0 / 0 is 0, and inf / inf is 1. */
    t = v_select(v_eq(rise, run), v_only_where(v_nonzero(run), v_splat(1)), t);
    of_vec angle = v_folded_atan(t, steep);
    return v_with_sign(v_select(OF_MASK((of_mask)x < 0), 2 * OF_HALF_PI - angle, angle), y);
}

#endif
