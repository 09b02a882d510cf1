// The integers that a formula keeps apart from of_real, with the meanings of
// templates/c/runtime/integers.h. OF_INTEGER is OF_INT64, or OF_INT32 where that is enough.

#if OF_INTEGER == OF_INT64
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#define OF_INTEGER_BITS 64
#define of_integer int64_t
#define of_integer4 i64vec4
#define of_unsigned uint64_t
of_integer of_int_of(uvec2 words) { return of_integer(packUint2x32(words)); }
uvec2 of_int_words(of_integer a) { return unpackUint2x32(of_unsigned(a)); }
#else
#define OF_INTEGER_BITS 32
#define of_integer int
#define of_integer4 ivec4
#define of_unsigned uint
of_integer of_int_of(uvec2 words) { return int(words.x); }
uvec2 of_int_words(of_integer a) { return uvec2(a, a >> 31); }
#endif

of_integer of_int_decode(uvec2 bits, uint dtype) { return of_int_of(of_widened_integer(bits, dtype)); }
uvec2 of_int_encode(of_integer a, uint dtype) { return of_convert(of_int_words(a), OF_INT64, dtype); }
of_real of_int_to_real(of_integer a) { return of_real_of(of_int_encode(a, OF_COMPUTE)); }

bool of_int_eq(of_integer a, of_integer b) { return a == b; }
bool of_int_ne(of_integer a, of_integer b) { return a != b; }
bool of_int_lt(of_integer a, of_integer b) { return a < b; }
bool of_int_le(of_integer a, of_integer b) { return a <= b; }
bool of_int_gt(of_integer a, of_integer b) { return a > b; }
bool of_int_ge(of_integer a, of_integer b) { return a >= b; }
bool of_int_nonzero(of_integer a) { return a != 0; }

of_integer of_int_add(of_integer a, of_integer b) { return of_integer(of_unsigned(a) + of_unsigned(b)); }
of_integer of_int_sub(of_integer a, of_integer b) { return of_integer(of_unsigned(a) - of_unsigned(b)); }
of_integer of_int_mul(of_integer a, of_integer b) { return of_integer(of_unsigned(a) * of_unsigned(b)); }
of_integer of_int_neg(of_integer a) { return of_int_sub(of_integer(0), a); }
of_integer of_int_abs(of_integer a) { return a < 0 ? of_int_neg(a) : a; }
of_integer of_int_sign(of_integer a) { return of_integer(int(a > 0) - int(a < 0)); }
of_integer of_int_min(of_integer a, of_integer b) { return b < a ? b : a; }
of_integer of_int_max(of_integer a, of_integer b) { return b > a ? b : a; }

// GLSL leaves signed division undefined for negative operands, so sizes are divided.
of_integer of_int_divide(of_integer a, of_integer b) {
    if (b == 0) return of_integer(0);
    const of_integer size = of_integer(of_unsigned(of_int_abs(a)) / of_unsigned(of_int_abs(b)));
    return (a < 0) == (b < 0) ? size : of_int_neg(size);
}
of_integer of_int_fmod(of_integer a, of_integer b) {
    return b == 0 ? of_integer(0) : of_int_sub(a, of_int_mul(of_int_divide(a, b), b));
}
of_integer of_int_floor_div(of_integer a, of_integer b) {
    return of_int_divide(a, b) - int((a < 0) != (b < 0) && of_int_fmod(a, b) != 0);
}
of_integer of_int_mod(of_integer a, of_integer b) {
    const of_integer rest = of_int_fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// The power is never negative.
of_integer of_int_pow(of_integer base, of_integer power) {
    of_integer result = of_integer(1);
    for (; power != 0; power >>= 1, base = of_int_mul(base, base))
        if ((power & of_integer(1)) != 0) result = of_int_mul(result, base);
    return result;
}

of_integer of_int_bit_and(of_integer a, of_integer b) { return a & b; }
of_integer of_int_bit_or(of_integer a, of_integer b) { return a | b; }
of_integer of_int_bit_xor(of_integer a, of_integer b) { return a ^ b; }
of_integer of_int_bit_not(of_integer a) { return ~a; }

// A count that is negative or past the top bit shifts every bit out.
of_integer of_int_shift_left(of_integer a, of_integer count) {
    return of_unsigned(count) < OF_INTEGER_BITS ? a << int(count) : of_integer(0);
}
of_integer of_int_shift_right(of_integer a, of_integer count) {
    return a >> (of_unsigned(count) < OF_INTEGER_BITS ? int(count) : OF_INTEGER_BITS - 1);
}
