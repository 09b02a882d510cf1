// int64 for a device without shaderInt64, with the functions of exact.glsl. It is a struct, so that
// an operator which would treat its words apart does not compile.

struct of_long { uvec2 words; };

of_long of_long_of(uvec2 words) { return of_long(words); }
of_long of_long_from(int a) { return of_long(uvec2(a, a >> 31)); }
of_long of_long_from(uint a) { return of_long(uvec2(a, 0)); }
of_long of_long_from(bool a) { return of_long(uvec2(a, 0)); }
#define of_long(a) of_long_from(a)

uvec2 of_int_words(of_long a) { return a.words; }
bool of_is_negative(of_long a) { return int(a.words.y) < 0; }

bool of_int_eq(of_long a, of_long b) { return a.words == b.words; }
bool of_int_lt(of_long a, of_long b) {
    return of_below64(a.words, b.words) != (of_is_negative(a) != of_is_negative(b));
}

of_long of_int_add(of_long a, of_long b) { return of_long_of(of_add64(a.words, b.words)); }
of_long of_int_sub(of_long a, of_long b) { return of_long_of(of_sub64(a.words, b.words)); }
of_long of_int_mul(of_long a, of_long b) { return of_long_of(of_mul64(a.words, b.words)); }
of_long of_int_divide_sizes(of_long a, of_long b) { return of_long_of(of_divide64(a.words, b.words)); }

of_long of_int_bit_and(of_long a, of_long b) { return of_long_of(a.words & b.words); }
of_long of_int_bit_or(of_long a, of_long b) { return of_long_of(a.words | b.words); }
of_long of_int_bit_xor(of_long a, of_long b) { return of_long_of(a.words ^ b.words); }
of_long of_int_bit_not(of_long a) { return of_long_of(~a.words); }

bool of_is_count(of_long count) { return count.words.y == 0 && count.words.x < 64; }
of_long of_int_shift_left(of_long a, of_long count) {
    return of_long_of(of_is_count(count) ? of_shift_left64(a.words, int(count.words.x)) : uvec2(0));
}
of_long of_int_shift_right(of_long a, of_long count) {
    const uvec2 signs = uvec2(int(a.words.y) >> 31);
    const int places = of_is_count(count) ? int(count.words.x) : 63;
    return of_long_of(of_shift_right64(a.words ^ signs, places) ^ signs);
}

OF_DEFINE_DERIVED(of_long)
