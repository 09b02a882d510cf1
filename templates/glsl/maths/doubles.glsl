// float64 in 32-bit integer arithmetic, for a device without shaderFloat64 or shaderInt64. Every
// result is IEEE 754's, denormals included. A shader that needs more than these functions defines
// OF_NEEDS_DOUBLES; runner/backends/vulkan/buffers/interface.py lists the others.

struct of_real { uvec2 words; };

of_real of_real_of(uvec2 words) { return of_real(words); }
uvec2 of_words(of_real a) { return a.words; }
of_real of_whole(uint low, uint high) { return of_real(of_convert(uvec2(low, high), OF_INT64, OF_FLOAT64)); }
of_real of_real_from(int a) { return of_real(of_float64_of(of_normalised(uint(a), uvec2(abs(a), 0), 0))); }
of_real of_real_from(bool a) { return of_real(uvec2(0, a ? 0x3ff00000u : 0u)); }
#define of_real(a) of_real_from(a)
#define OF_NUMBER(number, low, high) of_real_of(uvec2(low, high))

#define OF_SIGN 0x80000000u
#define OF_INFINITY uvec2(0, 0x7ff00000u)

of_real of_signed_size(uint sign, uvec2 size) { return of_real_of(size | uvec2(0, sign & OF_SIGN)); }
of_real of_highest() { return of_real_of(OF_INFINITY); }
of_real of_lowest() { return of_signed_size(OF_SIGN, OF_INFINITY); }
of_real of_nan() { return of_real_of(uvec2(0, 0x7ff80000u)); }

uvec2 of_size(of_real a) { return a.words & ~uvec2(0, OF_SIGN); }
bool of_isnan(of_real a) { return of_below64(OF_INFINITY, of_size(a)); }
bool of_isinf(of_real a) { return of_size(a) == OF_INFINITY; }
bool of_is_finite(of_real a) { return of_size(a).y < OF_INFINITY.y; }
bool of_is_zero(of_real a) { return of_size(a) == uvec2(0); }
of_real of_abs(of_real a) { return of_real_of(of_size(a)); }
of_real of_neg(of_real a) { return of_real_of(a.words ^ uvec2(0, OF_SIGN)); }

// An unsigned integer that sorts as the number does, with one value for both zeros.
uvec2 of_order(of_real a) {
    return (a.words.y >= OF_SIGN ? of_negate64(of_size(a)) : a.words) ^ uvec2(0, OF_SIGN);
}
bool of_are_ordered(of_real a, of_real b) { return !of_isnan(a) && !of_isnan(b); }
bool of_eq(of_real a, of_real b) { return of_are_ordered(a, b) && of_order(a) == of_order(b); }
bool of_lt(of_real a, of_real b) { return of_are_ordered(a, b) && of_below64(of_order(a), of_order(b)); }
bool of_le(of_real a, of_real b) { return of_are_ordered(a, b) && !of_below64(of_order(b), of_order(a)); }

// The lowest bit is set if any that was shifted out is, which is all that rounding asks of those.
uvec2 of_sticky_shift(uvec2 a, int places) {
    places = clamp(places, 0, 63);
    const uvec2 kept = of_shift_right64(a, places);
    return kept | uvec2(of_shift_left64(kept, places) != a, 0);
}

// The nearest to whole * 2^power.
of_real of_nearest(uint sign, uvec2 whole, int power) {
    const of_parts parts = of_normalised(sign, whole, power);
    const int biased = parts.exponent + 1023;
    const uvec2 digits = of_sticky_shift(parts.digits, 1 - biased), kept = of_shift_right64(digits, 11);
    const bool goes_up = (digits.x & 0x7ffu) + (kept.x & 1u) > 0x400;
    const uvec2 size = of_add64(kept, uvec2(goes_up, uint(max(biased - 1, 0)) << 20));
    return of_signed_size(sign, whole == uvec2(0) ? whole : biased > 2046 ? OF_INFINITY : size);
}

of_real of_add(of_real a, of_real b) {
    const bool swaps = of_below64(of_size(a), of_size(b)), is_alike = (a.words.y ^ b.words.y) < OF_SIGN;
    const of_real larger = of_real_of(swaps ? b.words : a.words);
    if (!of_is_finite(larger)) return !is_alike && of_size(a) == of_size(b) ? of_nan() : larger;
    const of_parts p = of_parts_of_float(larger.words, true);
    const of_parts q = of_parts_of_float(swaps ? a.words : b.words, true);
    const uvec2 first = of_shift_right64(p.digits, 1);
    const uvec2 second = of_sticky_shift(q.digits, p.exponent - q.exponent + 1);
    const uvec2 sum = is_alike ? of_add64(first, second) : of_sub64(first, second);
    return of_nearest(is_alike || sum != uvec2(0) ? p.sign : 0u, sum, p.exponent - 62);
}

of_real of_sub(of_real a, of_real b) { return of_add(a, of_neg(b)); }

of_real of_mul(of_real a, of_real b) {
    const uint sign = a.words.y ^ b.words.y;
    if (!of_is_finite(a) || !of_is_finite(b)) {
        const bool is_nan = !of_are_ordered(a, b) || of_is_zero(a) || of_is_zero(b);
        return is_nan ? of_nan() : of_signed_size(sign, OF_INFINITY);
    }
    const of_parts p = of_parts_of_float(a.words, true), q = of_parts_of_float(b.words, true);
    const uvec2 low = of_product32(p.digits.x, q.digits.x);
    const uvec2 one = of_add64(of_product32(p.digits.x, q.digits.y), uvec2(low.y, 0));
    const uvec2 other = of_add64(of_product32(p.digits.y, q.digits.x), uvec2(one.x, 0));
    const uvec2 carried = of_add64(uvec2(one.y, 0), uvec2(other.y, 0));
    const uvec2 high = of_add64(of_product32(p.digits.y, q.digits.y), carried);
    return of_nearest(sign, high | uvec2((low.x | other.x) != 0, 0), p.exponent + q.exponent - 62);
}

// Long division, by 14 bits. The rest is below twice the divisor before and after.
void of_next_digits(inout uvec2 quotient, inout uvec2 rest, uvec2 divisor) {
    const uint digits = uint(of_rough_quotient(rest, divisor) * 16384.0);
    quotient = of_shift_left64(quotient, 14);
    rest = of_shift_left64(rest, 14);
    of_take_away(quotient, rest, uvec2(digits, 0), divisor);
}

of_real of_div(of_real a, of_real b) {
    const uint sign = a.words.y ^ b.words.y;
    if (!of_is_finite(a) || !of_is_finite(b) || of_is_zero(b)) {
        if (!of_are_ordered(a, b) || of_size(a) == of_size(b)) return of_nan();
        return of_signed_size(sign, of_isinf(b) ? uvec2(0) : OF_INFINITY);
    }
    const of_parts p = of_parts_of_float(a.words, true), q = of_parts_of_float(b.words, true);
    const uvec2 divisor = of_shift_right64(q.digits, 11);
    uvec2 quotient = uvec2(0), rest = of_shift_right64(p.digits, 11);
    of_next_digits(quotient, rest, divisor);
    of_next_digits(quotient, rest, divisor);
    of_next_digits(quotient, rest, divisor);
    of_next_digits(quotient, rest, divisor);
    of_take_away(quotient, rest, uvec2(!of_below64(rest, divisor), 0), divisor);
    return of_nearest(sign, quotient | uvec2(rest != uvec2(0), 0), p.exponent - q.exponent - 56);
}
#define of_divide of_div

// As floats.glsl does it.
of_real of_made_whole(of_real a, bool rounds) {
    const int exponent = int(of_size(a).y >> 20) - 1023;
    if (exponent >= 52) return a;
    if (exponent < 0) {
        const bool is_one = rounds && of_below64(uvec2(0, 0x3fe00000u), of_size(a));
        return of_signed_size(a.words.y, of_real(is_one).words);
    }
    const uvec2 unit = of_shift_left64(uvec2(1, 0), 52 - exponent);
    const uvec2 is_even = uvec2((a.words & unit) == uvec2(0), 0);
    const uvec2 nudge = rounds ? of_sub64(of_shift_right64(unit, 1), is_even) : uvec2(0);
    return of_real_of(of_add64(a.words, nudge) & of_negate64(unit));
}
of_real of_trunc(of_real a) { return of_made_whole(a, false); }
of_real of_round(of_real a) { return of_made_whole(a, true); }
of_real of_floor(of_real a) { return of_lt(a, of_trunc(a)) ? of_sub(of_trunc(a), of_real(1)) : of_trunc(a); }
of_real of_ceil(of_real a) { return of_neg(of_floor(of_neg(a))); }

struct of_pair { of_real x, y; };

of_pair of_exact_sum(of_real a, of_real b) {
    const of_real sum = of_add(a, b), from_b = of_sub(sum, a);
    return of_pair(sum, of_add(of_sub(a, of_sub(sum, from_b)), of_sub(b, from_b)));
}
