// The integer functions that follow from the few which exact.glsl and longs.glsl each define.
// GLSL leaves signed division undefined for negative operands, so sizes are divided.
#define OF_DEFINE_DERIVED(T)                                                                      \
    bool of_int_ne(T a, T b) { return !of_int_eq(a, b); }                                         \
    bool of_int_le(T a, T b) { return !of_int_lt(b, a); }                                         \
    bool of_int_gt(T a, T b) { return of_int_lt(b, a); }                                          \
    bool of_int_ge(T a, T b) { return !of_int_lt(a, b); }                                         \
    bool of_int_nonzero(T a) { return of_int_ne(a, T(0)); }                                       \
    T of_int_neg(T a) { return of_int_sub(T(0), a); }                                             \
    T of_int_abs(T a) { return of_is_negative(a) ? of_int_neg(a) : a; }                           \
    T of_int_sign(T a) { return T(of_is_negative(a) ? -1 : int(of_int_nonzero(a))); }             \
    T of_int_min(T a, T b) { return of_int_lt(b, a) ? b : a; }                                    \
    T of_int_max(T a, T b) { return of_int_lt(a, b) ? b : a; }                                    \
    T of_int_divide(T a, T b) {                                                                   \
        if (!of_int_nonzero(b)) return b;                                                         \
        const T size = of_int_divide_sizes(of_int_abs(a), of_int_abs(b));                         \
        return of_is_negative(a) == of_is_negative(b) ? size : of_int_neg(size);                  \
    }                                                                                             \
    T of_int_floor_div(T a, T b) {                                                                \
        const T quotient = of_int_divide(a, b);                                                   \
        const bool has_rest = of_int_nonzero(b) && of_int_ne(of_int_mul(quotient, b), a);         \
        return of_int_sub(quotient, T(int(has_rest && of_is_negative(a) != of_is_negative(b))));  \
    }                                                                                             \
    T of_int_fmod(T a, T b) {                                                                     \
        return of_int_nonzero(b) ? of_int_sub(a, of_int_mul(of_int_divide(a, b), b)) : b;         \
    }                                                                                             \
    T of_int_mod(T a, T b) {                                                                      \
        return of_int_nonzero(b) ? of_int_sub(a, of_int_mul(of_int_floor_div(a, b), b)) : b;      \
    }                                                                                             \
    T of_int_pow(T base, T power) { /* which is not negative */                                   \
        T result = T(1);                                                                          \
        for (; of_int_nonzero(power); power = of_int_shift_right(power, T(1))) {                  \
            if ((of_int_words(power).x & 1u) != 0) result = of_int_mul(result, base);             \
            base = of_int_mul(base, base);                                                        \
        }                                                                                         \
        return result;                                                                            \
    }
