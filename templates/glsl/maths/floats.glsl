// Float arithmetic, in either width. Tests and choices look at bits, so they hold for NaN and
// denormals on any driver. `precise` stops a compiler from regrouping, fusing or simplifying. It is
// slow in Metal, so long sums and polynomials go without.

#if OF_BITS == 64
#define OF_FRACTION_BITS 52
#define OF_BIAS 1023
of_real of_from_bits(of_bits bits) { return uint64BitsToDouble(bits); }
of_bits of_to_bits(of_real a) { return doubleBitsToUint64(a); }
int of_top_bit(of_bits bits) {
    const uvec2 words = unpackUint2x32(bits);
    return words.y != 0 ? 32 + findMSB(words.y) : findMSB(words.x);
}
#define of_pair dvec2
#define OF_LITERAL(narrow, wide) wide
#define OF_NUMBER(number, low, high) of_from_bits(packUint2x32(uvec2(low, high)))
#else
#define OF_FRACTION_BITS 23
#define OF_BIAS 127
of_real of_from_bits(of_bits bits) { return uintBitsToFloat(bits); }
of_bits of_to_bits(of_real a) { return floatBitsToUint(a); }
int of_top_bit(of_bits bits) { return findMSB(bits); }
#define of_pair vec2
#define OF_LITERAL(narrow, wide) narrow
#define OF_NUMBER(number, low, high) number  // a formula's, with the words of its float64
#endif

// Without this mode a driver may assume that there are no NaNs, infinities or signed zeros.
#ifdef OF_PRESERVES_SPECIALS
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4466], 4461, OF_BITS);
#endif
// Without this one it may round towards zero.
#ifdef OF_ROUNDS_TO_EVEN
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4467], 4462, OF_BITS);
#endif

#define OF_LEADING_ONE (of_bits(1) << OF_FRACTION_BITS)
#define OF_INFINITY_BITS (of_bits(2 * OF_BIAS + 1) << OF_FRACTION_BITS)
#define OF_ONE_OVER(n) (of_real(1) / of_real(n))

of_real of_highest() { return of_from_bits(OF_INFINITY_BITS); }
of_real of_lowest() { return of_from_bits(OF_INFINITY_BITS | OF_TOP_BIT); }
of_real of_nan() { return of_from_bits(OF_INFINITY_BITS | OF_LEADING_ONE >> 1); }

// A formula's whole number, given by its low and high words.
of_real of_whole(uint low, uint high) {
    const uvec2 words = of_convert(uvec2(low, high), OF_INT64, OF_REAL);
    return of_from_bits(OF_LITERAL(words.x, packUint2x32(words)));
}

of_bits of_size(of_real a) { return of_to_bits(a) & ~OF_TOP_BIT; }
bool of_isnan(of_real a) { return of_size(a) > OF_INFINITY_BITS; }
bool of_isinf(of_real a) { return of_size(a) == OF_INFINITY_BITS; }
bool of_is_finite(of_real a) { return of_size(a) < OF_INFINITY_BITS; }
bool of_is_zero(of_real a) { return of_size(a) == 0; }
bool of_is_ordinary(of_real a) { return of_is_finite(a) && !of_is_zero(a); }
bool of_has_sign(of_real a) { return of_signed(of_to_bits(a)) < 0; }

of_real of_abs(of_real a) { return of_from_bits(of_size(a)); }
of_real of_neg(of_real a) { return of_from_bits(of_to_bits(a) ^ OF_TOP_BIT); }
of_real of_negated_if(bool negative, of_real a) { return negative ? of_neg(a) : a; }
of_real of_with_sign_of(of_real signed, of_real a) {
    return of_from_bits(of_size(a) | of_to_bits(signed) & OF_TOP_BIT);
}

// An integer that sorts as the number does; both zeros give 0.
of_signed of_order(of_real a) {
    return of_has_sign(a) ? -of_signed(of_size(a)) : of_signed(of_size(a));
}
bool of_are_ordered(of_real a, of_real b) {
    return max(of_size(a), of_size(b)) <= OF_INFINITY_BITS;
}
bool of_eq(of_real a, of_real b) { return of_are_ordered(a, b) && of_order(a) == of_order(b); }
bool of_lt(of_real a, of_real b) { return of_are_ordered(a, b) && of_order(a) < of_order(b); }
bool of_le(of_real a, of_real b) { return of_are_ordered(a, b) && of_order(a) <= of_order(b); }

// A formula's steps round one by one. Were x * s - MAX(x * s) fused, it could be far above zero.
of_real of_add(of_real a, of_real b) { precise of_real sum = a + b; return sum; }
of_real of_sub(of_real a, of_real b) { precise of_real difference = a - b; return difference; }
of_real of_mul(of_real a, of_real b) { precise of_real product = a * b; return product; }

// Some drivers truncate and round float64 wrongly, and floor() may take a denormal for zero.
of_real of_trunc(of_real a) {
    const int exponent = int(of_size(a) >> OF_FRACTION_BITS) - OF_BIAS;
    const of_bits fraction = (OF_LEADING_ONE - 1) >> clamp(exponent, 0, OF_FRACTION_BITS);
    return of_from_bits(of_to_bits(a) & (exponent < 0 ? OF_TOP_BIT : ~fraction));
}
of_real of_floor(of_real a) { return of_lt(a, of_trunc(a)) ? of_sub(of_trunc(a), 1) : of_trunc(a); }
of_real of_ceil(of_real a) { return of_neg(of_floor(of_neg(a))); }

// To even, whatever the device's rounding mode. The bias is odd, so 1's unit bit is set as well.
of_real of_round(of_real a) {
    const int exponent = int(of_size(a) >> OF_FRACTION_BITS) - OF_BIAS;
    if (exponent < 0) return of_with_sign_of(a, of_real(of_size(a) > of_to_bits(of_real(0.5))));
    const of_bits unit = OF_LEADING_ONE >> min(exponent, OF_FRACTION_BITS), bits = of_to_bits(a);
    const of_bits nudge = unit / 2 - of_bits((bits & unit) == 0);
    return exponent < OF_FRACTION_BITS ? of_from_bits(bits + nudge & ~(unit - 1)) : a;
}

// |a| = digits * 2^(exponent - OF_FRACTION_BITS), with a leading one, for an ordinary `a`.
of_bits of_digits(of_real a, out int exponent) {
    const of_bits size = of_size(a);
    const int shift = max(OF_FRACTION_BITS - of_top_bit(size), 0);
    exponent = max(int(size >> OF_FRACTION_BITS), 1) - OF_BIAS - shift;
    return size << shift & (OF_LEADING_ONE - 1) | OF_LEADING_ONE;
}

// |a| = mantissa * 2^exponent, with the mantissa in [1, 2).
of_real of_mantissa(of_real a, out int exponent) {
    return of_from_bits(of_digits(a, exponent) | of_to_bits(of_real(1)));
}

of_real of_power_of_two(int n) { return of_from_bits(of_bits(n + OF_BIAS) << OF_FRACTION_BITS); }

// a * 2^n for an `a` near 1. 2^n may not be a normal number, so it comes in two factors.
of_real of_scale(of_real a, int n) {
    n = clamp(n, 2 - 2 * OF_BIAS, 2 * OF_BIAS);
    return of_mul(of_mul(a, of_power_of_two(n >> 1)), of_power_of_two(n - (n >> 1)));
}

// A pair is the unevaluated sum x + y, with y below x's last place: twice the precision.
of_pair of_exact_sum(of_real a, of_real b) {
    precise of_real sum = a + b, from_b = sum - a, rest = (a - (sum - from_b)) + (b - from_b);
    return of_pair(sum, rest);
}

// Two halves whose products are exact. GLSL's fma() need not be fused, so it cannot replace this.
of_pair of_halves(of_real a) {
    const of_bits unit = of_bits(1) << (OF_FRACTION_BITS + 2) / 2;
    const of_real high = of_from_bits((of_to_bits(a) + unit / 2) & ~(unit - 1));
    return of_pair(high, of_sub(a, high));
}

of_pair of_exact_product(of_real a, of_real b) {
    const of_pair p = of_halves(a), q = of_halves(b);
    precise of_real product = a * b;
    precise of_real rest = p.x * q.x - product + p.x * q.y + p.y * q.x + p.y * q.y;
    return of_pair(product, rest);
}

of_pair of_pair_sum(of_pair a, of_pair b) {
    const of_pair sum = of_exact_sum(a.x, b.x);
    return of_exact_sum(sum.x, of_add(sum.y, of_add(a.y, b.y)));
}

of_pair of_pair_product(of_pair a, of_pair b) {
    const of_pair product = of_exact_product(a.x, b.x);
    return of_exact_sum(product.x, of_add(product.y, fma(a.x, b.y, a.y * b.x)));
}

// a - b * c, where that nearly cancels.
of_real of_residual(of_real a, of_real b, of_real c) {
    const of_pair product = of_exact_product(b, c);
    return of_sub(of_sub(a, product.x), product.y);
}

// For operands far from overflow and underflow. A driver's quotient may be off by 2.5 ulp.
of_real of_quotient(of_real a, of_real b) {
    const of_real inverse = 1 / b, rough = of_mul(a, inverse);
    return of_add(rough, of_mul(of_residual(a, rough, b), inverse));
}

// Correctly rounded, for a quotient in [1, 2). The driver's estimate is off by a few units, so
// the remainder is small, and exact even though its terms wrap.
of_real of_ratio_of_digits(of_bits above, of_bits below) {
    of_real inverse = 1 / of_real(below);
#if OF_BITS == 64
    inverse += inverse * (1 - inverse * of_real(below));
#endif
    of_bits digits = of_bits(of_real(above) * of_real(OF_LEADING_ONE) * inverse);
    const of_bits whole = above << OF_FRACTION_BITS;
    digits += of_bits(of_signed(of_real(of_signed(whole - digits * below)) * inverse));
    const of_signed twice_left = 2 * of_signed(whole - digits * below);
    digits += of_bits(twice_left > of_signed(below)) - of_bits(twice_left < -of_signed(below));
    return of_from_bits(of_to_bits(of_real(0.5)) + digits);
}

of_real of_div(of_real a, of_real b) {
    int above, below;
    const of_bits dividend = of_digits(a, above), divisor = of_digits(b, below);
    const int shift = int(dividend < divisor);
    of_real size = of_scale(of_ratio_of_digits(dividend << shift, divisor), above - below - shift);
    if (!of_is_ordinary(a) || !of_is_ordinary(b)) {
        if (!of_are_ordered(a, b) || of_size(a) == of_size(b)) return of_nan();
        size = of_size(a) > of_size(b) ? of_highest() : of_real(0);
    }
    return of_negated_if(of_has_sign(a) != of_has_sign(b), size);
}

// The root of a's mantissa, which is taken in [1, 4) so that the exponent halves exactly.
of_real of_mantissa_root(of_real a, out int exponent) {
    of_real mantissa = of_mantissa(a, exponent);
    mantissa *= of_real(1 + (exponent & 1));
    exponent >>= 1;
    of_real inverse = of_real(inversesqrt(float(mantissa)));
#if OF_BITS == 64
    inverse *= 1.5 - 0.5 * mantissa * inverse * inverse;
#endif
    const of_real rough = of_mul(mantissa, inverse);
    return of_add(rough, of_mul(of_residual(mantissa, rough, rough), 0.5 * inverse));
}

of_real of_sqrt(of_real a) {
    if (of_has_sign(a) && !of_is_zero(a)) return of_nan();
    int exponent;
    const of_real root = of_mantissa_root(a, exponent);
    return of_is_ordinary(a) ? of_mul(root, of_power_of_two(exponent)) : a;
}

of_real of_rsqrt(of_real a) {
    if (of_is_zero(a)) return of_with_sign_of(a, of_highest());
    if (of_has_sign(a) || of_isnan(a)) return of_nan();
    int exponent;
    const of_real inverse = of_quotient(1, of_mantissa_root(a, exponent));
    return of_isinf(a) ? of_real(0) : of_mul(inverse, of_power_of_two(-exponent));
}

// C's fmod, exactly, by long division of the digits. GLSL's mod() rounds the quotient.
of_real of_fmod(of_real a, of_real b) {
    if (!of_is_finite(a) || of_isnan(b) || of_is_zero(b)) return of_nan();
    if (of_size(a) < of_size(b)) return a;
    int above, below;
    const of_bits divisor = of_digits(b, below);
    of_bits rest = of_digits(a, above) % divisor;
    const int spare_bits = OF_BITS - 1 - OF_FRACTION_BITS;
    for (int left = above - below; left > 0; left -= spare_bits)
        rest = (rest << min(left, spare_bits)) % divisor;
    return of_with_sign_of(a, of_scale(of_real(rest) * OF_ONE_OVER(OF_LEADING_ONE), below));
}

of_real of_divide(of_real a, of_real b) { return of_div(a, b); }

// The remainder takes the sign of the divisor, even when it is zero.
of_real of_mod(of_real a, of_real b) {
    const of_real rest = of_fmod(a, b);
    if (of_is_zero(rest)) return of_with_sign_of(b, rest);
    return of_has_sign(rest) != of_has_sign(b) ? of_add(rest, b) : rest;
}

// Not floor(a / b), whose quotient may round up to a whole number: 1 // 0.1 is 9.
of_real of_floor_div(of_real a, of_real b) {
    const of_real rest = of_is_zero(b) ? of_real(0) : of_fmod(a, b);
    const of_real quotient = of_div(of_is_zero(rest) ? a : of_sub(a, rest), b);
    if (of_is_zero(b) || !of_is_finite(quotient)) return quotient;
    const bool steps_down = !of_is_zero(rest) && of_has_sign(rest) != of_has_sign(b);
    const of_real nearly_whole = of_sub(quotient, of_real(steps_down));
    const of_real below = of_floor(nearly_whole);
    const of_real whole = of_add(below, of_real(of_sub(nearly_whole, below) > 0.5));
    return of_negated_if(of_has_sign(a) != of_has_sign(b), of_abs(whole));
}

// c0 + c1 x + c2 x^2 + rest x^3, which nests for higher degrees.
of_real of_horner(of_real x, of_real c0, of_real c1, of_real c2, of_real rest) {
    return fma(fma(fma(rest, x, c2), x, c1), x, c0);
}
