/* What the 16-bit mutants call. Every build of the harness includes it. They round to the dtype
 * of the call, which the harness names in MUTANT_DTYPE. Only the mantissa is cut: nothing overflows. */
#ifndef MUTANT_ROUNDING_H
#define MUTANT_ROUNDING_H

static inline float mutant_cut(float x, int kept, int to_nearest) {
    const int dropped = 23 - kept;
    unsigned bits;
    if (x != x) return x;
    __builtin_memcpy(&bits, &x, 4);
    if (to_nearest) bits += (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
    bits = bits >> dropped << dropped;
    __builtin_memcpy(&x, &bits, 4);
    return x;
}

#define MUTANT_VECTOR(Type, bytes) Type __attribute__((vector_size(bytes)))
#define MUTANT_HOLDS(Type, x)                                                    \
    _Generic((x), Type: 1, MUTANT_VECTOR(Type, 16): 1, MUTANT_VECTOR(Type, 32): 1, \
             MUTANT_VECTOR(Type, 64): 1, MUTANT_VECTOR(Type, 128): 1, default: 0)

static inline void mutant_cut_all(void *values, unsigned bytes, int are_floats, int are_doubles,
                                  int to_nearest) {
    extern char *getenv(const char *);
    const char *dtype = getenv("MUTANT_DTYPE");
    const int kept = dtype && *dtype == 'b' ? 7 : 10;
    for (unsigned i = 0; are_floats && i < bytes / 4; i++)
        ((float *)values)[i] = mutant_cut(((float *)values)[i], kept, to_nearest);
    for (unsigned i = 0; are_doubles && i < bytes / 8; i++)
        ((double *)values)[i] = mutant_cut((float)((double *)values)[i], kept, to_nearest);
}

/* Of a scalar or a vector. Integers stay as they are. */
#define MUTANT_CUT(to_nearest, ...)                                                \
    __extension__({                                                                \
        __auto_type mutant_x = (__VA_ARGS__);                                      \
        mutant_cut_all(&mutant_x, sizeof mutant_x, MUTANT_HOLDS(float, mutant_x),  \
                       MUTANT_HOLDS(double, mutant_x), to_nearest);                \
        mutant_x;                                                                  \
    })

#define round16(...) MUTANT_CUT(1, __VA_ARGS__)
#define truncate16(...) MUTANT_CUT(0, __VA_ARGS__)
#define add_in_16(a, b) round16((a) + (b))

#endif
