// The integers that a formula keeps apart from of_real, with the meanings of
// templates/c/runtime/integers.h. OF_INTEGER is OF_INT64, or OF_INT32 where that is enough.

#if OF_INTEGER == OF_INT64 && defined(OF_WITHOUT_INT64)
#define of_integer of_long
#define of_int_of of_long_of
#else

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

bool of_is_negative(of_integer a) { return a < 0; }
bool of_int_eq(of_integer a, of_integer b) { return a == b; }
bool of_int_lt(of_integer a, of_integer b) { return a < b; }

of_integer of_int_add(of_integer a, of_integer b) { return of_integer(of_unsigned(a) + of_unsigned(b)); }
of_integer of_int_sub(of_integer a, of_integer b) { return of_integer(of_unsigned(a) - of_unsigned(b)); }
of_integer of_int_mul(of_integer a, of_integer b) { return of_integer(of_unsigned(a) * of_unsigned(b)); }
of_integer of_int_divide_sizes(of_integer a, of_integer b) { return of_integer(of_unsigned(a) / of_unsigned(b)); }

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

OF_DEFINE_DERIVED(of_integer)
#endif

#define OF_INT_LOWEST of_int_of(OF_INTEGER == OF_INT64 ? uvec2(0, 1u << 31) : uvec2(1u << 31, ~0u))
#define OF_INT_HIGHEST of_int_bit_not(OF_INT_LOWEST)

uint of_low_word(of_integer a) { return of_int_words(a).x; }
of_integer of_int_decode(uvec2 bits, uint dtype) { return of_int_of(of_widened_integer(bits, dtype)); }
uvec2 of_int_encode(of_integer a, uint dtype) { return of_convert(of_int_words(a), OF_INT64, dtype); }
of_real of_int_to_real(of_integer a) { return of_real_of(of_int_encode(a, OF_COMPUTE)); }
