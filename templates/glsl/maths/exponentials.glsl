// exp, log, pow, the hyperbolic functions and erf, within 4 ulp in either width. The series are
// Taylor's, except for erf's, which are Chebyshev fits.

// The first part of ln 2 is short enough that its product with any exponent is exact.
const of_pair OF_SHORT_LN2 = OF_LITERAL(
    vec2(0.69314575, 1.4286068e-06), dvec2(0.6931471805601177LF, -1.7239444525614835e-13LF));
const of_pair OF_LOG2_E = OF_LITERAL(
    vec2(1.442695, 1.925963e-08), dvec2(1.4426950408889634LF, 2.0355273740931033e-17LF));
const of_pair OF_LOG10_E = OF_LITERAL(
    vec2(0.4342945, -1.010305e-08), dvec2(0.4342944819032518LF, 1.098319650216765e-17LF));
const of_pair OF_TWO_THIRDS = OF_LITERAL(
    vec2(0.6666667, -1.9868216e-08), dvec2(0.6666666666666666LF, 3.700743415417188e-17LF));

// Past this, exp is infinite or zero.
const of_real OF_EXP_LIMIT = OF_LITERAL(110, 760);

// Whether the square of x is lost beside 1, so that sin x, tanh x and the like are just x.
bool of_is_tiny(of_real x) {
    return of_size(x) < of_to_bits(of_power_of_two(-OF_FRACTION_BITS - 2));
}

// Also makes NaN finite, so a caller gives NaN back itself.
of_real of_limited(of_real x, of_real limit) {
    return of_with_sign_of(x, of_from_bits(min(of_size(x), of_to_bits(limit))));
}

// x = n ln 2 + r, with |r| <= ln 2 / 2. Gives r in two terms, of which the first is exact.
of_pair of_exp_reduced(of_real x, out int n) {
    const of_real whole = roundEven(x * OF_LOG2_E.x);
    n = int(whole);
    return of_pair(of_sub(x, whole * OF_SHORT_LN2.x), -whole * OF_SHORT_LN2.y);
}

// exp(r) - 1 - r
of_real of_exp_curve(of_real r) {
#if OF_BITS == 64
    const of_real rest =
        of_horner(r, OF_ONE_OVER(40320), OF_ONE_OVER(362880), OF_ONE_OVER(3628800),
                  of_horner(r, OF_ONE_OVER(39916800), OF_ONE_OVER(479001600),
                            1 / 6227020800.0LF, 1 / 87178291200.0LF));
#else
    const of_real rest = OF_ONE_OVER(40320);
#endif
    return r * r *
           of_horner(r, 0.5, OF_ONE_OVER(6), OF_ONE_OVER(24),
           of_horner(r, OF_ONE_OVER(120), OF_ONE_OVER(720), OF_ONE_OVER(5040), rest));
}

// exp(x) = 2^n (1 + the result)
of_real of_exp_excess(of_real x, out int n) {
    const of_pair terms = of_exp_reduced(of_limited(x, OF_EXP_LIMIT), n);
    return of_add(terms.x, of_add(terms.y, of_exp_curve(of_add(terms.x, terms.y))));
}

// exp(x) * 2^shift
of_real of_scaled_exp(of_real x, int shift) {
    int n;
    const of_real excess = of_exp_excess(x, n);
    return of_isnan(x) ? x : of_scale(of_add(1, excess), n + shift);
}

of_real of_exp(of_real x) { return of_scaled_exp(x, 0); }

// For |x| <= 40, where 2^n is far from overflow.
of_real of_modest_expm1(of_real x) {
    int n;
    const of_real excess = of_exp_excess(x, n), scale = of_power_of_two(n);
    return of_add(of_mul(excess, scale), of_sub(scale, 1));
}

of_real of_expm1(of_real x) {
    if (of_is_tiny(x) || of_isnan(x)) return x;
    return x > 40 ? of_exp(x) : of_modest_expm1(of_limited(x, 40));
}

of_real of_tanh(of_real x) {
    const of_real t = of_modest_expm1(2 * of_limited(of_abs(x), 20));
    return of_is_tiny(x) || of_isnan(x) ? x : of_with_sign_of(x, of_quotient(t, of_add(t, 2)));
}

of_real of_sinh(of_real x) {
    if (of_is_tiny(x) || of_isnan(x)) return x;
    if (of_abs(x) > 20) return of_with_sign_of(x, of_scaled_exp(of_abs(x), -1));
    const of_real t = of_modest_expm1(of_abs(x));
    return of_with_sign_of(x, 0.5 * of_add(t, of_quotient(t, of_add(t, 1))));
}

of_real of_cosh(of_real x) {
    const of_real rising = of_scaled_exp(of_abs(x), -1);
    return of_lt(of_abs(x), 20) ? of_add(rising, of_quotient(0.25, rising)) : rising;
}

// |x| = 2^n (1 + the result), with sqrt(1/2) < 1 + the result <= sqrt(2).
of_real of_log_reduced(of_real x, out int n) {
    const of_real mantissa = of_mantissa(x, n);
    n += int(mantissa > 1.4142135);
    return of_sub(mantissa > 1.4142135 ? 0.5 * mantissa : mantissa, 1);
}

// log(1 + f) = 2 atanh(s) = 2 s + 2 s^3 / 3 + 2 s^5 * this, where s = f / (2 + f).
of_real of_log_tail(of_real square) {
#if OF_BITS == 64
    const of_real rest =
        of_horner(square, OF_ONE_OVER(11), OF_ONE_OVER(13), OF_ONE_OVER(15),
                  of_horner(square, OF_ONE_OVER(17), OF_ONE_OVER(19), OF_ONE_OVER(21),
                            fma(square, OF_ONE_OVER(25), OF_ONE_OVER(23))));
#else
    const of_real rest = fma(square, OF_ONE_OVER(13), OF_ONE_OVER(11));
#endif
    return of_horner(square, OF_ONE_OVER(5), OF_ONE_OVER(7), OF_ONE_OVER(9), rest);
}

// Any logarithm of x, given what it is when x is ordinary and positive.
of_real of_log_or_edge(of_real x, of_real usual) {
    if (of_is_zero(x)) return of_lowest();
    return of_has_sign(x) ? of_nan() : of_is_finite(x) ? usual : x;
}

of_real of_log(of_real x) {
    int n;
    const of_real f = of_log_reduced(x, n), s = of_quotient(f, of_add(2, f)), square = s * s;
    const of_real curve = 2 * square * fma(square, of_log_tail(square), OF_ONE_OVER(3));
    // 2 s = f - s f, which keeps the error of s out of the leading term.
    precise of_real y = n * OF_SHORT_LN2.x + (f + (n * OF_SHORT_LN2.y - s * (f - curve)));
    return of_log_or_edge(x, y);
}

of_real of_log1p(of_real x) {
    if (of_is_tiny(x)) return x;
    const of_pair sum = of_exact_sum(1, x);
    const of_real y = of_log(sum.x);
    return of_is_finite(y) && x < 1e18 ? of_add(y, sum.y / sum.x) : y;
}

// From here on, sqrt(x^2 + 1) and sqrt(x^2 - 1) are just x.
const of_real OF_HUGE = 1e9;
of_real of_log_of_twice(of_real x) { return of_add(of_log(x), OF_SHORT_LN2.x + OF_SHORT_LN2.y); }

of_real of_asinh(of_real x) {
    const of_real a = of_abs(x);
    if (of_is_tiny(x)) return x;
    if (!of_lt(a, OF_HUGE)) return of_with_sign_of(x, of_log_of_twice(a));
    const of_real excess = of_quotient(a * a, of_add(1, of_sqrt(fma(a, a, 1))));
    return of_with_sign_of(x, of_log1p(of_add(a, excess)));
}

of_real of_acosh(of_real x) {
    if (!of_le(1, x)) return of_nan();
    if (!of_lt(x, OF_HUGE)) return of_log_of_twice(x);
    const of_real t = of_sub(x, 1);
    return of_log1p(of_add(t, of_sqrt(fma(t, t, 2 * t))));
}

of_real of_atanh(of_real x) {
    const of_real a = of_abs(x);
    if (!of_le(a, 1)) return of_nan();
    return of_is_tiny(x) ? x : of_with_sign_of(x, 0.5 * of_log1p(of_div(2 * a, of_sub(1, a))));
}

// log |x|, with about 12 more bits than of_real has.
of_pair of_log_pair(of_real x) {
    int n;
    const of_real f = of_log_reduced(x, n);
    const of_pair divisor = of_exact_sum(2, f);
    const of_real rough = of_quotient(f, divisor.x);
    const of_real missing = of_sub(of_residual(f, rough, divisor.x), rough * divisor.y);
    const of_pair s = of_pair(rough, missing / divisor.x), square = of_pair_product(s, s);
    const of_pair factor =
        of_pair_sum(OF_TWO_THIRDS, of_pair(2 * square.x * of_log_tail(square.x), 0));
    const of_pair curve = of_pair_product(of_pair_product(square, s), factor);
    const of_pair whole = of_exact_sum(n * OF_SHORT_LN2.x, of_mul(n, OF_SHORT_LN2.y));
    return of_pair_sum(whole, of_pair_sum(2 * s, curve));
}

of_real of_log2(of_real x) {
    return of_log_or_edge(x, of_pair_product(of_log_pair(x), OF_LOG2_E).x);
}

of_real of_log10(of_real x) {
    return of_log_or_edge(x, of_pair_product(of_log_pair(x), OF_LOG10_E).x);
}

// Accurate enough that a power which can be represented comes out exactly.
of_real of_power_of_size(of_real x, of_real y) {
    const of_pair exponent = of_pair_product(of_log_pair(x), of_pair(of_limited(y, 1e19), 0));
    const of_real low = of_abs(exponent.x) < OF_EXP_LIMIT ? exponent.y : 0;
    int n;
    const of_pair terms = of_exp_reduced(of_limited(exponent.x, OF_EXP_LIMIT), n);
    const of_pair r = of_exact_sum(terms.x, of_add(terms.y, low)), line = of_exact_sum(1, r.x);
    const of_real rest = of_add(of_add(line.y, r.y * line.x), of_exp_curve(r.x));
    return of_scale(of_add(line.x, rest), n);
}

// The edges are those of C's pow.
of_real of_pow(of_real x, of_real y) {
    if (of_is_zero(y) || of_eq(x, 1)) return 1;
    if (!of_are_ordered(x, y)) return of_nan();
    const bool is_whole = of_eq(of_trunc(y), y);
    const bool is_odd = is_whole && !of_eq(of_trunc(0.5 * y), 0.5 * y);
    if (of_has_sign(x) && of_is_ordinary(x) && !is_whole) return of_nan();
    const of_real edge = of_is_zero(x) == of_has_sign(y) ? of_highest() : of_real(0);
    const of_real size = of_is_ordinary(x) ? of_power_of_size(x, y) : edge;
    return of_negated_if(of_has_sign(x) && is_odd, size);
}

// erf(x) / x - 1, of s = x^2 <= 1.
of_real of_erf_excess(of_real s) {
#if OF_BITS == 64
    return of_horner(s, 0.1283791670955126LF, -0.3761263890318375LF, 0.11283791670954879LF,
           of_horner(s, -0.026866170645076792LF, 0.0052239776248180145LF, -8.54832698083379e-04LF,
           of_horner(s, 1.205533111164271e-04LF, -1.4925595266831182e-5LF, 1.6461000484121368e-6LF,
           of_horner(s, -1.6350312701054695e-07LF, 1.4659775274047436e-08LF,
                     -1.1372848856791674e-09LF, 5.957176147748911e-11LF))));
#else
    return of_horner(s, 0.12837917, -0.37612626, 0.11283594,
           of_horner(s, -0.026854211, 0.0051890872, -8.0168643e-04, 7.875875e-05));
#endif
}

// erfc(x) exp(x^2), of t = (x - 2) / (x + 2), from x = 1 to where erf(x) rounds to 1.
of_real of_scaled_erfc(of_real t) {
#if OF_BITS == 64
    return of_horner(t, 0.2553956763105057LF, -0.4271858474139585LF, 0.24165819424248763LF,
           of_horner(t, -0.07897858101571269LF, 0.0037328924016564484LF, 0.006997461739200575LF,
           of_horner(t, -8.471431229415333e-04LF, -9.819771114740715e-04LF, 4.355265359817883e-05LF,
           of_horner(t, 1.7436477257256738e-4LF, 2.7560352756678313e-5LF, -2.7640727821912852e-5LF,
           of_horner(t, -1.4166339069117108e-05LF, 1.859427387429402e-06LF,
                     4.146302183268488e-06LF, -2.22812957637235e-07LF)))));
#else
    return of_horner(t, 0.25539568, -0.42718598, 0.2416582,
           of_horner(t, -0.07896831, 0.0037323718, 0.00681114, -8.379754e-04));
#endif
}

of_real of_erf(of_real x) {
    if (of_isnan(x) || of_is_zero(x)) return x;
    const of_real a = of_limited(of_abs(x), OF_LITERAL(4, 6)), square = a * a;
    if (a < 1) return of_with_sign_of(x, of_add(a, a * of_erf_excess(square)));
    return of_with_sign_of(x, of_sub(1, of_exp(-square) * of_scaled_erfc((a - 2) / (a + 2))));
}
