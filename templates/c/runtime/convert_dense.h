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

#if defined(__F16C__)
#define CONVERTS_FLOAT16
typedef float floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef short halves __attribute__((vector_size(16), aligned(2), may_alias));
#if defined(__clang__) && __clang_major__ >= 18 /* which retires the x86 builtin */
typedef _Float16 float16s __attribute__((vector_size(16)));
#define WIDEN_HALVES(h) __builtin_convertvector((float16s)(h), floats)
#else
#define WIDEN_HALVES __builtin_ia32_vcvtph2ps256
#endif
#endif

static inline bool fit_int32(const float *group) {
    int32_t strays = 0;
    for (int i = 0; i < GROUP; i++)
        strays |= -((int32_t)(bits_of_float(group[i]) & INT32_MAX) >= (127 + 31) << 23);
    return !strays;
}

static inline bool doubles_fit_int32(const double *group) {
    int64_t strays = 0;
    for (int i = 0; i < GROUP; i++) strays |= -(int64_t)!(__builtin_fabs(group[i]) < 0x1p31);
    return !strays;
}

/* Returns how many leading elements were converted. */
static int64_t convert_dense(void *restrict to, of_dtype to_dtype, const void *restrict from,
                             of_dtype from_dtype, int64_t count) {
    int64_t done = 0;
    switch (PAIR(to_dtype, from_dtype)) {
    case PAIR(OF_FLOAT32, OF_BOOL): GROUPS(float, uint8_t, x < 1 ? x : 1);
    case PAIR(OF_FLOAT32, OF_UINT8): GROUPS(float, uint8_t, x);
    case PAIR(OF_FLOAT32, OF_INT8): GROUPS(float, int8_t, x);
    case PAIR(OF_FLOAT32, OF_INT32): GROUPS(float, int32_t, x);
    case PAIR(OF_FLOAT32, OF_INT64): GROUPS(float, int64_t, x);
    case PAIR(OF_FLOAT32, OF_BFLOAT16): GROUPS(float, uint16_t, widen_bfloat16(x));
    case PAIR(OF_FLOAT32, OF_FLOAT64): GROUPS(float, double, x);
    case PAIR(OF_BOOL, OF_FLOAT32): GROUPS(uint8_t, float, x != 0);
    case PAIR(OF_UINT8, OF_FLOAT32):
    case PAIR(OF_INT8, OF_FLOAT32): TRUNCATED_GROUPS(uint8_t);
    case PAIR(OF_UINT8, OF_FLOAT64):
    case PAIR(OF_INT8, OF_FLOAT64):
        GROUPS_WHILE(doubles_fit_int32((const double *)from + done), uint8_t, double, (int32_t)x);
    case PAIR(OF_INT32, OF_FLOAT32): TRUNCATED_GROUPS(int32_t);
    case PAIR(OF_INT64, OF_FLOAT32): TRUNCATED_GROUPS(int64_t);
    case PAIR(OF_BFLOAT16, OF_FLOAT32): GROUPS(uint16_t, float, narrow_bfloat16(x));
    case PAIR(OF_BFLOAT16, OF_INT8): GROUPS(uint16_t, int8_t, bits_of_float(x) >> 16);
    case PAIR(OF_FLOAT64, OF_FLOAT32): GROUPS(double, float, x);
    case PAIR(OF_INT64, OF_BOOL): GROUPS(int64_t, uint8_t, x < 1 ? x : 1);
    case PAIR(OF_INT64, OF_INT32): GROUPS(int64_t, int32_t, x);
    case PAIR(OF_INT64, OF_UINT8): GROUPS(int64_t, uint8_t, x);
    case PAIR(OF_INT64, OF_INT8): GROUPS(int64_t, int8_t, x);
    case PAIR(OF_INT32, OF_UINT8): GROUPS(int32_t, uint8_t, x);
    case PAIR(OF_INT32, OF_INT8): GROUPS(int32_t, int8_t, x);
    case PAIR(OF_INT32, OF_INT64): GROUPS(uint32_t, int64_t, x);
#ifdef CONVERTS_FLOAT16
    case PAIR(OF_FLOAT32, OF_FLOAT16):
        for (int64_t i = 0; i < count / 8; i++)
            ((floats *)to)[i] = WIDEN_HALVES(((const halves *)from)[i]);
        return count / 8 * 8;
    case PAIR(OF_FLOAT16, OF_FLOAT32):
        for (int64_t i = 0; i < count / 8; i++)
            ((halves *)to)[i] = __builtin_ia32_vcvtps2ph256(((const floats *)from)[i], 0);
        return count / 8 * 8;
#endif
    default: return 0;
    }
}
