/* The common conversions between dense runs, which mostly start or end at float32. They go in
 * groups of a fixed length, which the compiler turns into vectors. Part of convert.c. */

enum { GROUP = 32 };

#define PAIR(to_dtype, from_dtype) ((to_dtype) * OF_DTYPE_COUNT + (from_dtype))

#define GROUPS_WHILE(condition, To, From, expression)           \
    for (; done + GROUP <= count && (condition); done += GROUP) \
        for (int i = 0; i < GROUP; i++) {                       \
            const From x = ((const From *)from + done)[i];      \
            ((To *)to + done)[i] = (To)(expression);            \
        }                                                       \
    return done
#define GROUPS(To, From, expression) GROUPS_WHILE(true, To, From, expression)
#define TRUNCATED_GROUPS(To) \
    GROUPS_WHILE(fit_int32((const float *)from + done), To, float, (int32_t)x)
#define TRUNCATED_DOUBLES(To) \
    GROUPS_WHILE(doubles_fit_int32((const double *)from + done), To, double, (int32_t)x)

OF_INLINE bool fit_int32(const float *group) {
    int32_t strays = 0;
    for (int i = 0; i < GROUP; i++)
        strays |= -((int32_t)(bits_of_float(group[i]) & INT32_MAX) >= (127 + 31) << 23);
    return !strays;
}

OF_INLINE bool doubles_fit_int32(const double *group) {
    int64_t strays = 0;
    for (int i = 0; i < GROUP; i++) strays |= -(int64_t)!(__builtin_fabs(group[i]) < 0x1p31);
    return !strays;
}

#define VECTORS(To, From, store, load)                                         \
    _Pragma("GCC unroll 4") for (; done + OF_LANES <= count; done += OF_LANES) \
        store((To *)to + done, load((const From *)from + done));               \
    return done

/* Not inlined: beside its assembly, gcc forgets `restrict`, and makes no vectors of the groups. */
static __attribute__((noinline)) int64_t convert_halves(void *to, of_dtype to_dtype,
                                                        const void *from, of_dtype from_dtype,
                                                        int64_t count) {
    int64_t done = 0;
    switch (PAIR(to_dtype, from_dtype)) {
    case PAIR(OF_FLOAT32, OF_BFLOAT16): VECTORS(float, uint16_t, v_store, v_load_bfloat16);
    case PAIR(OF_BFLOAT16, OF_FLOAT32): VECTORS(uint16_t, float, v_store_bfloat16, v_load);
#ifdef OF_CONVERTS_FLOAT16
    case PAIR(OF_FLOAT32, OF_FLOAT16): VECTORS(float, uint16_t, v_store, v_load_float16);
    case PAIR(OF_FLOAT16, OF_FLOAT32): VECTORS(uint16_t, float, v_store_float16, v_load);
#endif
    default: return 0;
    }
}

/* Returns how many leading elements were converted. */
static int64_t convert_dense(void *restrict to, of_dtype to_dtype, const void *restrict from,
                             of_dtype from_dtype, int64_t count) {
    int64_t done = 0;
    switch (PAIR(to_dtype, from_dtype)) {
    case PAIR(OF_FLOAT32, OF_BOOL): GROUPS(float, uint8_t, x < 1 ? x : 1);
    case PAIR(OF_FLOAT32, OF_UINT8): GROUPS(float, uint8_t, x);
    case PAIR(OF_FLOAT32, OF_INT8): GROUPS(float, int8_t, x);
    case PAIR(OF_FLOAT32, OF_INT16): GROUPS(float, int16_t, x);
    case PAIR(OF_FLOAT32, OF_INT32): GROUPS(float, int32_t, x);
    case PAIR(OF_FLOAT32, OF_INT64): GROUPS(float, int64_t, x);
    case PAIR(OF_FLOAT32, OF_FLOAT64): GROUPS(float, double, x);
    case PAIR(OF_BOOL, OF_FLOAT32): GROUPS(uint8_t, float, x != 0);
    case PAIR(OF_UINT8, OF_FLOAT32):
    case PAIR(OF_INT8, OF_FLOAT32): TRUNCATED_GROUPS(uint8_t);
    case PAIR(OF_UINT8, OF_FLOAT64):
    case PAIR(OF_INT8, OF_FLOAT64): TRUNCATED_DOUBLES(uint8_t);
    case PAIR(OF_INT16, OF_FLOAT64): TRUNCATED_DOUBLES(uint16_t);
    case PAIR(OF_INT32, OF_FLOAT64): TRUNCATED_DOUBLES(int32_t);
    case PAIR(OF_BOOL, OF_FLOAT64): GROUPS(uint8_t, double, x != 0);
    case PAIR(OF_INT64, OF_FLOAT64): TRUNCATED_DOUBLES(int64_t);
    case PAIR(OF_INT16, OF_FLOAT32): TRUNCATED_GROUPS(uint16_t);
    case PAIR(OF_INT32, OF_FLOAT32): TRUNCATED_GROUPS(int32_t);
    case PAIR(OF_INT64, OF_FLOAT32): TRUNCATED_GROUPS(int64_t);
    case PAIR(OF_BFLOAT16, OF_INT8): GROUPS(uint16_t, int8_t, bits_of_float(x) >> 16);
    case PAIR(OF_FLOAT64, OF_FLOAT32): GROUPS(double, float, x);
    case PAIR(OF_FLOAT64, OF_INT64): GROUPS(double, int64_t, x);
    case PAIR(OF_INT64, OF_INT16): GROUPS(int64_t, int16_t, x);
    case PAIR(OF_INT64, OF_BOOL): GROUPS(int64_t, uint8_t, x < 1 ? x : 1);
    case PAIR(OF_INT64, OF_INT32): GROUPS(int64_t, int32_t, x);
    case PAIR(OF_INT64, OF_UINT8): GROUPS(int64_t, uint8_t, x);
    case PAIR(OF_INT64, OF_INT8): GROUPS(int64_t, int8_t, x);
    case PAIR(OF_INT32, OF_UINT8): GROUPS(int32_t, uint8_t, x);
    case PAIR(OF_INT32, OF_INT8): GROUPS(int32_t, int8_t, x);
    case PAIR(OF_INT32, OF_INT64): GROUPS(uint32_t, int64_t, x);
    case PAIR(OF_INT16, OF_INT64): GROUPS(uint16_t, int64_t, x);
    case PAIR(OF_UINT8, OF_INT64):
    case PAIR(OF_INT8, OF_INT64): GROUPS(uint8_t, int64_t, x);
    case PAIR(OF_BOOL, OF_INT64): GROUPS(uint8_t, int64_t, x != 0);
    default: return convert_halves(to, to_dtype, from, from_dtype, count);
    }
}

/* A dtype that has dense conversions with both ends, and changes no result by coming between them.
 * It is `from` if there is none. */
static of_dtype stepping_stone(of_dtype to, of_dtype from) {
    if (to == OF_FLOAT32 || from == OF_FLOAT32) return from;
    if (OF_IS_IN(OF_SET_NARROW_FLOATS, to) || OF_IS_IN(OF_SET_NARROW_FLOATS, from))
        return OF_FLOAT32;
    return of_is_float(from) || to == OF_INT64 ? from : OF_INT64;
}

/* Splits a conversion in two, on the way to steps that are each fast: gathering, dense conversions
 * and scattering. False if it is one of those already. */
static bool convert_in_steps(char *to, of_dtype to_dtype, int64_t to_stride, const char *from,
                             of_dtype from_dtype, int64_t from_stride, int64_t count) {
    const of_dtype between = from_stride != 1 ? from_dtype
                             : to_stride != 1 ? to_dtype
                                              : stepping_stone(to_dtype, from_dtype);
    if (between == from_dtype && from_stride == 1) return false;
    _Alignas(64) int64_t block[BLOCK];
    for (int64_t done = 0; done < count; done += BLOCK) {
        const int64_t n = of_min(BLOCK, count - done);
        of_convert(block, between, 1, from + done * from_stride * of_item_size(from_dtype),
                   from_dtype, from_stride, n);
        of_convert(to + done * to_stride * of_item_size(to_dtype), to_dtype, to_stride, block,
                   between, 1, n);
    }
    return true;
}
