// The circular functions and their inverses, within 4 ulp in either width and for any argument.

const of_pair OF_HALF_PI = OF_LITERAL(
    vec2(1.5707964, -4.371139e-08), dvec2(1.5707963267948966LF, 6.123233995736766e-17LF));

// The bits of 2 / pi, after enough zeros that a window may start before the point.
const uint OF_TWO_OVER_PI[] = {
    0, 0, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041, 0xfe5163ab,
    0xdebbc561, 0xb7246e3a, 0x424dd2e0,
#if OF_BITS == 64
    0x06492eea, 0x09d1921c, 0xfe1deb1c, 0xb129a73e, 0xe88235f5, 0x2ebb4484, 0xe99c7026, 0xb45f7e41,
    0x3991d639, 0x835339f4, 0x9c845f8b, 0xbdf9283b, 0x1ff897ff, 0xde05980f, 0xef2f118b, 0x5a0a6d1f,
    0x6d367ecf, 0x27cb09b7, 0x4f463f66, 0x9e5fea2d, 0x7527bac7, 0xebe5f17b, 0x3d0739f7, 0x8a5292ea,
    0x6bfb5fb1, 0x1f8d5d08, 0x56033046, 0xfc7b6bab,
#endif
};

// Payne and Hanek's reduction: multiplies x's digits by the 192 bits of 2 / pi that decide the
// quadrant and the fraction. Earlier bits only add whole turns.
of_pair of_far_angle(of_real x, out uint quadrant) {
    int exponent;
    const of_bits digits = of_digits(x, exponent);
    const uvec2 factor = OF_LITERAL(uvec2(digits, 0), unpackUint2x32(digits));
    const int start = exponent - OF_FRACTION_BITS + 62, shift = start & 31;

    uint product[6];  // lowest word first; the top two bits are the quadrant
    uvec2 carried = uvec2(0);
    [[unroll]] for (int i = 0; i < 6; i++) {
        const int word = (start >> 5) + 5 - i;
        const uint window =
            OF_TWO_OVER_PI[word] << shift | OF_TWO_OVER_PI[word + 1] >> 1 >> (31 - shift);
        uvec2 high, low;
        umulExtended(factor, uvec2(window), high, low);
        uint first, second, third;
        product[i] = uaddCarry(low.x, carried.x, first);
        carried.x = uaddCarry(uaddCarry(high.x + first, low.y, second), carried.y, third);
        carried.y = high.y + second + third;
    }

    // From half a quadrant on, the angle is measured back from the next one.
    const bool is_back = (product[5] >> 29 & 1u) != 0;
    quadrant = (product[5] >> 30) + uint(is_back);
    of_pair fraction = of_pair(0);
    [[unroll]] for (int i = 4; i < 12; i++) {
        const uint word = is_back ? ~product[i / 2] : product[i / 2];
        const uint piece = word >> 16 * (i % 2) & (i == 11 ? 0x3fffu : 0xffffu);
        const of_real term = of_real(piece) * of_power_of_two(16 * i - 190);
        fraction = of_pair_sum(of_pair(term, 0), fraction);
    }
    return of_pair_product(is_back ? -fraction : fraction, OF_HALF_PI);
}

// |x| = quadrant * pi / 2 + the result, which is at most pi / 4 in size. For finite x.
of_pair of_angle(of_real x, out uint quadrant) {
    const of_real a = of_abs(x);
    if (a > 400) return of_far_angle(a, quadrant);
    const of_real n = roundEven(a * 0.63661977);
    quadrant = uint(n);
    // pi / 2 in parts so short that their products with n are exact, except for the last.
#if OF_BITS == 64
    const dvec4 parts =
        dvec4(1.5707963267948912LF, 5.390302858158031e-15LF, 0, 8.843720566135701e-29LF);
#else
    const vec4 parts = vec4(1.5708008, -4.4543995e-06, -5.5644378e-11, 6.123234e-17);
#endif
    const of_pair rough = of_exact_sum(of_sub(a, n * parts.x), -n * parts.y);
    return of_pair_sum(rough, of_exact_sum(-n * parts.z, -n * parts.w));
}

of_real of_near_sin(of_pair r) {
    const of_real s = r.x * r.x;
#if OF_BITS == 64
    const of_real rest =
        of_horner(s, OF_ONE_OVER(362880), -OF_ONE_OVER(39916800), 1 / 6227020800.0LF,
                  fma(s, 1 / 355687428096000.0LF, -1 / 1307674368000.0LF));
#else
    const of_real rest = OF_ONE_OVER(362880);
#endif
    const of_real curve = of_horner(s, -OF_ONE_OVER(6), OF_ONE_OVER(120), -OF_ONE_OVER(5040), rest);
    return of_add(r.x, fma(r.x * s, curve, r.y * (1 - 0.5 * s)));
}

of_real of_near_cos(of_pair r) {
    const of_real s = r.x * r.x;
#if OF_BITS == 64
    const of_real rest = of_horner(s, -OF_ONE_OVER(3628800), OF_ONE_OVER(479001600),
                                   -1 / 87178291200.0LF, 1 / 20922789888000.0LF);
#else
    const of_real rest = -OF_ONE_OVER(3628800);
#endif
    const of_real curve =
        of_horner(s, OF_ONE_OVER(24), -OF_ONE_OVER(720), OF_ONE_OVER(40320), rest);
    return of_sub(1, of_sub(0.5 * s, fma(s * s, curve, -r.x * r.y)));
}

of_real of_sine_in(uint quadrant, of_pair r) {
    const of_real sine = (quadrant & 1u) != 0 ? of_near_cos(r) : of_near_sin(r);
    return of_negated_if((quadrant & 2u) != 0, sine);
}

of_real of_sin(of_real x) {
    if (!of_is_finite(x)) return of_nan();
    uint quadrant;
    const of_pair r = of_angle(x, quadrant);
    return of_is_tiny(x) ? x : of_negated_if(of_has_sign(x), of_sine_in(quadrant, r));
}

of_real of_cos(of_real x) {
    if (!of_is_finite(x)) return of_nan();
    uint quadrant;
    const of_pair r = of_angle(x, quadrant);
    return of_sine_in(quadrant + 1, r);
}

of_real of_tan(of_real x) {
    if (!of_is_finite(x)) return of_nan();
    uint quadrant;
    const of_pair r = of_angle(x, quadrant);
    const of_real sine = of_near_sin(r), cosine = of_near_cos(r);
    const bool is_steep = (quadrant & 1u) != 0;
    const of_real ratio = of_quotient(is_steep ? cosine : sine, is_steep ? sine : cosine);
    return of_is_tiny(x) ? x : of_negated_if(of_has_sign(x) != is_steep, ratio);
}

// atan(t) - t for |t| <= 1/2, by a Chebyshev fit.
of_real of_atan_curve(of_real t) {
    const of_real s = t * t;
#if OF_BITS == 64
    return t * s *
           of_horner(s, -0.3333333333333333LF, 0.19999999999999488LF, -0.14285714285599188LF,
           of_horner(s, 0.11111111100917376LF, -0.09090908620322523LF, 0.07692294712540285LF,
           of_horner(s, -0.06666435677235948LF, 0.05879578429582425LF, -0.05240099507994713LF,
           of_horner(s, 0.04628024868570153LF, -0.03806653672057366LF, 0.025006503566489507LF,
                     -0.009215792047089858LF))));
#else
    return t * s * of_horner(s, -0.33333334, 0.19999991, -0.14285173,
                   of_horner(s, 0.110978, -0.089324586, 0.06691304, -0.03274047));
#endif
}

// The edges are those of C's atan2.
of_real of_atan2(of_real y, of_real x) {
    if (!of_are_ordered(x, y)) return of_nan();
    const bool is_steep = of_size(y) > of_size(x);
    of_real t = of_abs(of_div(is_steep ? x : y, is_steep ? y : x));
    if (of_size(x) == of_size(y)) t = of_real(!of_is_zero(x));

    // The angle is eighths * pi / 4 + atan(t).
    int eighths = int(t > 0.5);
    if (t > 0.5) t = of_quotient(of_sub(t, 1), of_add(t, 1));
    if (is_steep) eighths = 2 - eighths;
    if (of_has_sign(x)) eighths = 4 - eighths;
    t = of_negated_if(is_steep != of_has_sign(x), t);
    const of_pair base = 0.5 * eighths * OF_HALF_PI;
    return of_with_sign_of(y, of_add(base.x, of_add(t, of_add(base.y, of_atan_curve(t)))));
}

of_real of_atan(of_real x) { return of_is_tiny(x) ? x : of_atan2(x, 1); }

// sqrt(1 - x^2)
of_real of_other_side(of_real x) {
    return of_le(of_abs(x), 1) ? of_sqrt(of_residual(1, x, x)) : of_nan();
}
of_real of_asin(of_real x) { return of_is_tiny(x) ? x : of_atan2(x, of_other_side(x)); }
of_real of_acos(of_real x) { return of_atan2(of_other_side(x), x); }
