// The functions of integers.glsl, when the compute dtype is an int64 that the device lacks.

#define of_real of_long
#define of_real_of of_long_of
#define of_words of_int_words

of_real of_whole(uint low, uint high) { return of_long_of(uvec2(low, high)); }
of_real of_lowest() { return of_whole(0, 1u << 31); }
of_real of_highest() { return of_int_bit_not(of_lowest()); }

#define of_add of_int_add
#define of_sub of_int_sub
#define of_mul of_int_mul
#define of_neg of_int_neg
#define of_abs of_int_abs
#define of_eq of_int_eq
#define of_lt of_int_lt
#define of_le of_int_le
#define of_divide of_int_divide
#define of_floor_div of_int_floor_div
#define of_fmod of_int_fmod
#define of_mod of_int_mod
#define of_bit_and of_int_bit_and
#define of_bit_or of_int_bit_or
#define of_bit_xor of_int_bit_xor
#define of_bit_not of_int_bit_not
#define of_shift_left of_int_shift_left
#define of_shift_right of_int_shift_right

bool of_isnan(of_real a) { return false; }
bool of_isinf(of_real a) { return false; }
of_real of_floor(of_real a) { return a; }
of_real of_ceil(of_real a) { return a; }
of_real of_trunc(of_real a) { return a; }
of_real of_round(of_real a) { return a; }

// A negative power is a fraction, and so 0, unless the base is 1 or -1. Then only its parity counts.
of_real of_pow(of_real base, of_real power) {
    if (!of_is_negative(power)) return of_int_pow(base, power);
    if (of_abs(base).words != uvec2(1, 0)) return of_real(0);
    return (power.words.x & 1u) != 0 ? base : of_real(1);
}
