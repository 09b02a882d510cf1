// Integer arithmetic, which wraps. For bool, adding is "or" and multiplying is "and".

// A narrow integer is kept extended to 32 bits.
of_real of_from_bits(of_bits bits) {
#if OF_BITS == 32
    if (OF_COMPUTE == OF_BOOL) return int(bits != 0);
    const int width = 8 * int(OF_SIZE_OF(OF_COMPUTE));
    if (OF_IS_IN(OF_SET_UNSIGNED, OF_COMPUTE)) return int(bitfieldExtract(bits, 0, width));
    if (width < 32) return bitfieldExtract(int(bits), 0, width);
#endif
    return of_real(bits);
}
of_bits of_to_bits(of_real a) { return of_bits(a); }

// A formula's whole number, given by its low and high words.
#if OF_BITS == 64
of_real of_whole(uint low, uint high) { return of_from_bits(packUint2x32(uvec2(low, high))); }
#else
of_real of_whole(uint low, uint high) {
    return of_from_bits(OF_COMPUTE == OF_BOOL ? low | high : low);
}
#endif

of_real of_highest() {
    if (!OF_IS_IN(OF_SET_SIGNED, OF_COMPUTE)) return of_from_bits(~of_bits(0));
    return of_real((of_bits(1) << (8 * OF_SIZE_OF(OF_COMPUTE) - 1)) - 1);
}
of_real of_lowest() { return OF_IS_IN(OF_SET_SIGNED, OF_COMPUTE) ? ~of_highest() : of_real(0); }

of_real of_add(of_real a, of_real b) { return of_from_bits(of_bits(a) + of_bits(b)); }
of_real of_sub(of_real a, of_real b) { return of_from_bits(of_bits(a) - of_bits(b)); }
of_real of_mul(of_real a, of_real b) { return of_from_bits(of_bits(a) * of_bits(b)); }
of_real of_neg(of_real a) { return of_sub(of_real(0), a); }
of_real of_abs(of_real a) { return a < 0 ? of_neg(a) : a; }

bool of_eq(of_real a, of_real b) { return a == b; }
bool of_lt(of_real a, of_real b) { return a < b; }
bool of_le(of_real a, of_real b) { return a <= b; }
bool of_isnan(of_real a) { return false; }
bool of_isinf(of_real a) { return false; }

of_real of_floor(of_real a) { return a; }
of_real of_ceil(of_real a) { return a; }
of_real of_trunc(of_real a) { return a; }
of_real of_round(of_real a) { return a; }

// GLSL leaves signed division undefined for negative operands, so sizes are divided. Dividing by
// zero gives 0, and the remainder takes the sign of the divisor.
of_bits of_size(of_real a) { return a < 0 ? of_bits(0) - of_bits(a) : of_bits(a); }

of_real of_floor_div(of_real a, of_real b) {
    if (b == 0) return of_real(0);
    const of_bits quotient = of_size(a) / of_size(b);
    if ((a < 0) == (b < 0)) return of_from_bits(quotient);
    return of_from_bits(of_bits(0) - quotient - of_bits(quotient * of_size(b) != of_size(a)));
}

of_real of_mod(of_real a, of_real b) {
    return b == 0 ? of_real(0) : of_sub(a, of_mul(of_floor_div(a, b), b));
}

// These two truncate instead, as C does.
of_real of_divide(of_real a, of_real b) {
    if (b == 0) return of_real(0);
    const of_bits quotient = of_size(a) / of_size(b);
    return of_from_bits((a < 0) == (b < 0) ? quotient : of_bits(0) - quotient);
}

of_real of_fmod(of_real a, of_real b) {
    return b == 0 ? of_real(0) : of_sub(a, of_mul(of_divide(a, b), b));
}

// A negative power is a fraction, and so 0, unless the base is 1 or -1.
of_real of_pow(of_real base, of_real power) {
    if (power < 0 && of_size(base) != 1) return of_real(0);
    of_bits result = 1, factor = of_bits(base);
    for (of_bits left = of_size(power); left != 0; left >>= 1, factor *= factor)
        if (left % 2 != 0) result *= factor;
    return of_from_bits(result);
}

of_real of_bit_and(of_real a, of_real b) { return a & b; }
of_real of_bit_or(of_real a, of_real b) { return a | b; }
of_real of_bit_xor(of_real a, of_real b) { return a ^ b; }
of_real of_bit_not(of_real a) { return OF_COMPUTE == OF_BOOL ? 1 - a : of_from_bits(~of_bits(a)); }

// A count that is negative or past the top bit shifts every bit out. Bool is one bit wide.
bool of_count_fits(of_real count) {
    const uint width = OF_COMPUTE == OF_BOOL ? 1 : 8 * OF_SIZE_OF(OF_COMPUTE);
    return of_bits(count) < OF_BITS && uint(count) < width;
}
of_real of_shift_left(of_real a, of_real count) {
    return of_count_fits(count) ? of_from_bits(of_bits(a) << int(count)) : of_real(0);
}
of_real of_shift_right(of_real a, of_real count) {
    return a >> (of_count_fits(count) ? int(count) : OF_BITS - 1);
}
