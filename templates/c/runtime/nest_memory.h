/* Moves some lanes of a vector to or from neighbouring elements in memory. Part of nest.h. */

#if OF_COMPUTE == OF_FLOAT32 && !defined(OF_PORTABLE)
#define OF_NEST_FLOAT32 1
#else
#define OF_NEST_FLOAT32 0
#endif

/* Assembly, since compilers differ in their builtins, and gcc widens bytes one at a time. */
#if OF_NEST_FLOAT32 && OF_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define OF_NEST_AVX512
#elif OF_NEST_FLOAT32 && OF_VECTOR_BYTES == 32 && defined(__AVX2__)
#define OF_NEST_AVX2
#endif

#define OF_BYTES_AT(place, size) (*(char (*)[(size) * OF_LANES])(place))

#if defined(OF_NEST_AVX512)
#define OF_LOAD_BY(instruction, type, v, place, active)                                   \
    if (__builtin_constant_p(active) && active == OF_ALL_LANES)                           \
        __asm__(instruction " %1, %0" : "=v"(v) : "m"(OF_BYTES_AT(place, sizeof(type)))); \
    else                                                                                  \
        __asm__(instruction " %1, %0%{%2%}%{z%}"                                          \
                : "=v"(v)                                                                 \
                : "m"(OF_BYTES_AT(place, sizeof(type))), "Yk"((uint16_t)active))
#define OF_STORE_BY(instruction, type, v, place, active) \
    __asm__(instruction " %1, %0%{%2%}"                  \
            : "+m"(OF_BYTES_AT(place, sizeof(type)))     \
            : "v"(v), "Yk"((uint16_t)active))
#endif

OF_SLOW_PATH void of_move_lanes(void *to, const void *from, size_t size, of_active active) {
    for (size_t lane = 0; lane < OF_LANES; lane++)
        if (active >> lane & 1)
            memcpy((void *)((uintptr_t)to + lane * size), (void *)((uintptr_t)from + lane * size),
                   size);
}

/* Sets `count` bytes at `to`, with zeros for the lanes that are off. */
OF_INLINE void of_load_lanes(void *to, const void *from, size_t size, of_active active) {
    if (OF_USUALLY(active == OF_ALL_LANES)) {
        memcpy(to, from, size * OF_LANES);
        return;
    }
    uint64_t lanes[OF_LANES] = {0}; /* so that `to` can stay in a register */
    of_move_lanes(lanes, from, size, active);
    memcpy(to, lanes, size * OF_LANES);
}

OF_INLINE void of_store_lanes(void *to, const void *from, size_t size, of_active active) {
    if (OF_USUALLY(active == OF_ALL_LANES)) {
        memcpy(to, from, size * OF_LANES);
        return;
    }
    uint64_t lanes[OF_LANES];
    memcpy(lanes, from, size * OF_LANES);
    of_move_lanes(to, lanes, size, active);
}

OF_INLINE of_vec v_load_some(const void *place, of_active active) {
    of_vec v;
#if defined(OF_NEST_AVX512)
    if (__builtin_constant_p(active) && active == OF_ALL_LANES) return v_load(place);
    OF_LOAD_BY("vmovups", float, v, place, active);
#elif defined(OF_NEST_AVX2)
    if (active == OF_ALL_LANES) return v_load(place);
    __asm__("vmaskmovps %1, %2, %0" : "=x"(v) : "m"(OF_BYTES_AT(place, 4)), "x"(v_mask(active)));
#else
    of_load_lanes(&v, place, sizeof(of_real), active);
#endif
    return v;
}

OF_INLINE void v_store_some(void *place, of_active active, of_vec v) {
    if (active == OF_ALL_LANES) { /* a later load cannot take its value from a masked store */
        v_store(place, v);
        return;
    }
#if defined(OF_NEST_AVX512)
    OF_STORE_BY("vmovups", float, v, place, active);
#elif defined(OF_NEST_AVX2)
    __asm__("vmaskmovps %1, %2, %0" : "+m"(OF_BYTES_AT(place, 4)) : "x"(v), "x"(v_mask(active)));
#else
    of_store_lanes(place, &v, sizeof(of_real), active);
#endif
}

/* v_load_NAME and v_store_NAME, between `of_smalls` and an integer type of up to 32 bits. */
#if defined(OF_NEST_AVX512)
#define OF_DEFINE_SMALL_MOVES(name, type, widen, narrow)                                 \
    OF_INLINE of_smalls v_load_##name(const void *place, of_active active) {             \
        of_smalls v;                                                                     \
        OF_LOAD_BY(widen, type, v, place, active);                                       \
        return v;                                                                        \
    }                                                                                    \
    OF_INLINE void v_store_##name(void *place, of_active active, of_smalls v) {          \
        if (__builtin_constant_p(active) && active == OF_ALL_LANES)                      \
            __asm__(narrow " %1, %0" : "=m"(OF_BYTES_AT(place, sizeof(type))) : "v"(v)); \
        else OF_STORE_BY(narrow, type, v, place, active);                                \
    }
#else
#ifdef OF_NEST_AVX2
#define OF_WIDEN_LANES(widen, v, lanes)                            \
    if (sizeof lanes == sizeof v) memcpy(&v, lanes, sizeof lanes); \
    else __asm__(widen " %1, %0" : "=x"(v) : "m"(lanes))
#else
#define OF_WIDEN_LANES(widen, v, lanes) \
    int32_t wide[OF_LANES];             \
    OF_EACH_LANE wide[i] = lanes[i];    \
    memcpy(&v, wide, sizeof v)
#endif
#define OF_DEFINE_SMALL_MOVES(name, type, widen, narrow)                        \
    OF_INLINE of_smalls v_load_##name(const void *place, of_active active) {    \
        type lanes[OF_LANES];                                                   \
        of_smalls v;                                                            \
        of_load_lanes(lanes, place, sizeof(type), active);                      \
        OF_WIDEN_LANES(widen, v, lanes);                                        \
        return v;                                                               \
    }                                                                           \
    OF_INLINE void v_store_##name(void *place, of_active active, of_smalls v) { \
        int32_t wide[OF_LANES];                                                 \
        type lanes[OF_LANES];                                                   \
        memcpy(wide, &v, sizeof v);                                             \
        OF_EACH_LANE lanes[i] = (type)wide[i];                                  \
        of_store_lanes(place, lanes, sizeof(type), active);                     \
    }
#endif
OF_DEFINE_SMALL_MOVES(u8, uint8_t, "vpmovzxbd", "vpmovdb")
OF_DEFINE_SMALL_MOVES(i8, int8_t, "vpmovsxbd", "vpmovdb")
OF_DEFINE_SMALL_MOVES(u16, uint16_t, "vpmovzxwd", "vpmovdw")
#ifdef OF_NEST_AVX512
OF_DEFINE_SMALL_MOVES(i32, int32_t, "vmovdqu32", "vmovdqu32")
#else
OF_DEFINE_SMALL_MOVES(i32, int32_t, "vmovdqu", "")
#endif

/* A float and its bits, in the low end of each lane. */

OF_SLOW_PATH of_vec v_from_any_bits(of_smalls bits, of_dtype dtype) {
    uint32_t wide[OF_LANES];
    uint16_t narrow[OF_LANES];
    of_real lanes[OF_LANES];
    memcpy(wide, &bits, sizeof bits);
    for (int lane = 0; lane < OF_LANES; lane++) narrow[lane] = (uint16_t)wide[lane];
    const void *from = dtype == OF_FLOAT32 ? (const void *)wide : narrow;
    of_convert(lanes, OF_COMPUTE, 1, from, dtype, 1, OF_LANES);
    return v_load(lanes);
}

OF_SLOW_PATH of_smalls v_to_any_bits(of_vec v, of_dtype dtype) {
    uint32_t wide[OF_LANES];
    uint16_t narrow[OF_LANES] = {0};
    of_smalls bits;
    of_convert(dtype == OF_FLOAT32 ? (void *)wide : narrow, dtype, 1, &v, OF_COMPUTE, 1, OF_LANES);
    for (int lane = 0; dtype != OF_FLOAT32 && lane < OF_LANES; lane++) wide[lane] = narrow[lane];
    memcpy(&bits, wide, sizeof bits);
    return bits;
}

#if (defined(OF_NEST_AVX512) || defined(OF_NEST_AVX2)) && defined(__F16C__)
#define OF_NEST_FLOAT16 1
typedef uint16_t of_halves __attribute__((vector_size(2 * OF_LANES)));

OF_INLINE of_vec v_from_halves(of_halves halves) {
    of_vec v;
    __asm__("vcvtph2ps %1, %0" : "=x"(v) : "xm"(halves));
    return v;
}

OF_INLINE of_halves v_to_halves(of_vec v) {
    of_halves halves;
    __asm__("vcvtps2ph $0, %1, %0" : "=x"(halves) : "x"(v));
    return halves;
}
#else
#define OF_NEST_FLOAT16 0
#endif

OF_INLINE of_vec v_from_bits(of_smalls bits, of_dtype dtype) {
#if OF_NEST_FLOAT32
    if (dtype == OF_FLOAT32) return (of_vec)bits;
    if (dtype == OF_BFLOAT16) return (of_vec)((of_small_bits)bits << 16);
#endif
#if OF_NEST_FLOAT16
    if (dtype == OF_FLOAT16) return v_from_halves(OF_CONVERTED(bits, of_halves));
#endif
    return v_from_any_bits(bits, dtype);
}

OF_INLINE of_smalls v_to_bits(of_vec v, of_dtype dtype) {
#if OF_NEST_FLOAT32
    const of_small_bits bits = (of_small_bits)v, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    if (dtype == OF_FLOAT32) return (of_smalls)bits;
    if (dtype == OF_BFLOAT16)
        return v_small_select(v_isnan(v), v_small_splat(0x7fc0), (of_smalls)rounded);
#endif
#if OF_NEST_FLOAT16
    if (dtype == OF_FLOAT16) return OF_CONVERTED(v_to_halves(v), of_smalls);
#endif
    return v_to_any_bits(v, dtype);
}

/* The same for one value. */
OF_INLINE of_vec v_from_one_bits(int64_t bits, of_dtype dtype) {
#if OF_NEST_FLOAT32
    typedef uint16_t pairs
        __attribute__((vector_size(OF_VECTOR_BYTES))); /* splat as it is loaded */
    if (dtype == OF_BFLOAT16) return v_from_bits((of_smalls)((pairs){0} + (uint16_t)bits), dtype);
#endif
#if OF_NEST_FLOAT16
    if (dtype == OF_FLOAT16) return v_from_halves((of_halves){0} + (uint16_t)bits);
#endif
    return v_from_bits(v_small_splat(bits), dtype);
}

OF_INLINE int64_t of_to_bits(of_vec v, of_dtype dtype) {
    of_smalls bits = v_to_bits(v, dtype);
    return (uint32_t)OF_LANE(bits, 0);
}

OF_INLINE of_smalls v_small_picked(of_smalls v, of_smalls picks) {
#if defined(OF_PORTABLE) || defined(__clang__)
    of_smalls picked = v;
    for (int lane = 0; lane < OF_LANES; lane++)
        OF_LANE(picked, lane) = OF_LANE(v, OF_LANE(picks, lane) & (OF_LANES - 1));
    return picked;
#else
    return __builtin_shuffle(v, picks);
#endif
}

OF_INLINE of_integers v_load_i64(const void *place, of_active active) {
    of_integers v;
#ifdef OF_NEST_AVX512
    for (int half = 0; half < 2; half++) {
        of_vec words;
        __asm__("vmovdqu64 %1, %0%{%2%}%{z%}"
                : "=v"(words)
                : "m"(OF_BYTES_AT((uintptr_t)place + 64 * half, 4)),
                  "Yk"((uint16_t)(active >> 8 * half)));
        memcpy(v.lane + 8 * half, &words, 64);
    }
#else
    of_load_lanes(v.lane, place, 8, active);
#endif
    return v;
}

OF_INLINE void v_store_i64(void *place, of_active active, of_integers v) {
#ifdef OF_NEST_AVX512
    for (int half = 0; half < 2; half++) {
        of_vec words;
        memcpy(&words, v.lane + 8 * half, 64);
        const of_active lanes = active >> 8 * half;
        OF_STORE_BY("vmovdqu64", float, words, (uintptr_t)place + 64 * half, lanes);
    }
#else
    of_store_lanes(place, v.lane, 8, active);
#endif
}

#ifdef OF_PORTABLE
#define OF_UNROLL_LANES
#else
#define OF_UNROLL_LANES _Pragma("GCC unroll 16")
#endif

OF_SLOW_PATH of_vec v_strided(const of_real *place, ptrdiff_t step) {
    of_vec v = v_splat(0);
    OF_UNROLL_LANES for (int lane = 0; lane < OF_LANES; lane++) OF_LANE(v, lane) =
        place[lane * step];
    return v;
}

OF_SLOW_PATH void v_put_strided(of_real *place, ptrdiff_t step, of_vec v) {
    OF_UNROLL_LANES for (int lane = 0; lane < OF_LANES; lane++) place[lane * step] =
        OF_LANE(v, lane);
}

/* Writes every other element, as of interleaved pairs, and nothing between them. */
#if defined(OF_NEST_AVX512) || defined(OF_NEST_AVX2)
#define OF_EVEN_LANES (0x5555u & OF_ALL_LANES)

OF_INLINE void v_put_every_other(of_real *place, of_vec v) {
    for (int half = 0; half < 2; half++) {
        const of_smalls picks = (v_small_order() + half * OF_LANES) >> 1;
        v_store_some(place + half * OF_LANES, OF_EVEN_LANES,
                     (of_vec)v_small_picked((of_smalls)v, picks));
    }
}
#define OF_IS_EVERY_OTHER(step) (__builtin_constant_p(step) && step == 2)
#else
#define OF_IS_EVERY_OTHER(step) false
#define v_put_every_other(place, v) v_put_strided(place, 2, v)
#endif
