#include "convert.h"

#include <string.h>

#include "noise.h"

enum { BLOCK = 256 };

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float widen_float16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest < 0x400) return float_from_bits(sign | bits_of_float((float)rest * 0x1p-24f));
    uint32_t rebias = rest >= 0x7c00 ? 255 - 31 : 127 - 15;
    return float_from_bits(sign | ((rest << 13) + (rebias << 23)));
}

/* Drops `dropped` low bits, rounding to nearest even. */
static inline uint32_t round_off(uint32_t bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static inline uint16_t narrow_float16(float value) {
    uint32_t bits = bits_of_float(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
    if (rest > 0x7f800000) return (uint16_t)(sign | 0x7e00);
    if (rest >= (127 + 16) << 23) return (uint16_t)(sign | 0x7c00);
    if (rest >= (127 - 14) << 23) return (uint16_t)(sign | round_off(rest - (112u << 23), 13));
    /* Beside 0.5, a float's last bit is worth 2^-24, so the adder rounds the denormal. */
    return (uint16_t)(sign | (bits_of_float(float_from_bits(rest) + 0.5f) & 0x7ff));
}

static inline float widen_bfloat16(uint16_t half) { return float_from_bits((uint32_t)half << 16); }

static inline uint16_t narrow_bfloat16(float value) {
    return value != value ? 0x7fc0 : (uint16_t)round_off(bits_of_float(value), 16);
}

static inline int64_t truncated(double value) {
    if (value >= 0x1p63) return INT64_MAX;
    if (value <= -0x1p63) return INT64_MIN;
    return value == value ? (int64_t)value : 0;
}

#define EACH(To, From, expression)                      \
    for (int64_t i = 0; i < count; i++) {               \
        From x = ((const From *)from)[i * from_stride]; \
        ((To *)to)[i * to_stride] = (To)(expression);   \
    }                                                   \
    return

/* Every value passes through int64 or float64, which hold it exactly. */
static void widen(void *to, const void *from, of_dtype dtype, int64_t from_stride, int64_t count) {
    const int64_t to_stride = 1;
    switch (dtype) {
    case OF_BOOL: EACH(int64_t, uint8_t, x != 0);
    case OF_UINT8: EACH(int64_t, uint8_t, x);
    case OF_INT8: EACH(int64_t, int8_t, x);
    case OF_INT16: EACH(int64_t, int16_t, x);
    case OF_INT32: EACH(int64_t, int32_t, x);
    case OF_INT64: EACH(int64_t, int64_t, x);
    case OF_FLOAT16: EACH(double, uint16_t, widen_float16(x));
    case OF_BFLOAT16: EACH(double, uint16_t, widen_bfloat16(x));
    case OF_FLOAT32: EACH(double, float, x);
    default: EACH(double, double, x);
    }
}

#define NARROW(name, From, as_integer)                                              \
    static void name(void *to, of_dtype dtype, int64_t to_stride, const void *from, \
                     int64_t count) {                                               \
        const int64_t from_stride = 1;                                              \
        switch (dtype) {                                                            \
        case OF_BOOL: EACH(uint8_t, From, x != 0);                                  \
        case OF_UINT8:                                                              \
        case OF_INT8: EACH(uint8_t, From, as_integer);                              \
        case OF_INT16: EACH(uint16_t, From, as_integer);                            \
        case OF_INT32: EACH(uint32_t, From, as_integer);                            \
        case OF_INT64: EACH(int64_t, From, as_integer);                             \
        case OF_FLOAT16: EACH(uint16_t, From, narrow_float16((float)x));            \
        case OF_BFLOAT16: EACH(uint16_t, From, narrow_bfloat16((float)x));          \
        case OF_FLOAT32: EACH(float, From, x);                                      \
        default: EACH(double, From, x);                                             \
        }                                                                           \
    }
NARROW(narrow_integers, int64_t, x)
NARROW(narrow_floats, double, truncated(x))

/* Elements move as bytes, so that no type is assumed and a NaN keeps its payload. */
#define MOVE(size)                                                              \
    for (int64_t i = 0; i < count; i++)                                         \
        memcpy(to + i * to_stride * size, from + i * from_stride * size, size); \
    return

static void fill(char *to, const char *from, int64_t size, int64_t count) {
    char pattern[32];
    uint64_t word = 0;
    for (int64_t i = 0; i < 8; i++) ((char *)&word)[i] = from[i & (size - 1)];
    for (int i = 0; i < 32; i += 8) memcpy(pattern + i, &word, 8);
    int64_t bytes = count * size;
    for (int64_t i = 0; i < bytes - 32; i += 32) memcpy(to + i, pattern, 32);
    memcpy(to + bytes - 32, pattern, 32);
}

static void move(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t size,
                 int64_t count) {
    if (to_stride == 1 && count * size >= 32 && (from_stride == 0 || from_stride == 1)) {
        if (from_stride) memcpy(to, from, (size_t)(count * size));
        else fill(to, from, size, count);
        return;
    }
    switch (size) {
    case 1: MOVE(1);
    case 2: MOVE(2);
    case 4: MOVE(4);
    default: MOVE(8);
    }
}

/* The 16-bit floats compute in float32, so these four conversions are the hot ones.
 * Returns how many leading elements were converted. */
static int64_t convert_dense_halves(void *to, of_dtype to_dtype, const void *from,
                                    of_dtype from_dtype, int64_t count) {
    enum { LANES = 8 };
    int64_t done = 0;
#define GROUPS(To, From, statement)                       \
    for (; done + LANES <= count; done += LANES) {        \
        From in[LANES];                                   \
        To out[LANES];                                    \
        memcpy(in, (const From *)from + done, sizeof in); \
        statement;                                        \
        memcpy((To *)to + done, out, sizeof out);         \
    }
    if (from_dtype == OF_BFLOAT16 && to_dtype == OF_FLOAT32)
        GROUPS(float, uint16_t, for (int i = 0; i < LANES; i++) out[i] = widen_bfloat16(in[i]))
    if (from_dtype == OF_FLOAT32 && to_dtype == OF_BFLOAT16)
        GROUPS(uint16_t, float, for (int i = 0; i < LANES; i++) out[i] = narrow_bfloat16(in[i]))
#if defined(__F16C__) && !defined(OF_PORTABLE)
    typedef float floats __attribute__((vector_size(32), aligned(4), may_alias));
    typedef short halves __attribute__((vector_size(16), aligned(2), may_alias));
    if (from_dtype == OF_FLOAT16 && to_dtype == OF_FLOAT32)
        GROUPS(float, uint16_t,
               __asm__("vcvtph2ps %1, %0" : "=x"(*(floats *)out) : "x"(*(halves *)in)))
    if (from_dtype == OF_FLOAT32 && to_dtype == OF_FLOAT16)
        GROUPS(uint16_t, float,
               __asm__("vcvtps2ph $0, %1, %0" : "=x"(*(halves *)out) : "x"(*(floats *)in)))
#endif
    return done;
}

void of_convert(void *to, of_dtype to_dtype, int64_t to_stride, const void *from,
                of_dtype from_dtype, int64_t from_stride, int64_t count) {
    int64_t to_size = of_item_size(to_dtype), from_size = of_item_size(from_dtype), done = 0;
    union {
        int64_t integers[BLOCK];
        double floats[BLOCK];
    } wide;
    if (to_dtype == from_dtype) {
        move(to, to_stride, from, from_stride, to_size, count);
        return;
    }
    if (from_stride == 0 && count > 1) {
        of_convert(&wide, to_dtype, 1, from, from_dtype, 1, 1);
        move(to, to_stride, (const char *)&wide, 0, to_size, count);
        return;
    }
    if (to_stride == 1 && from_stride == 1)
        done = convert_dense_halves(to, to_dtype, from, from_dtype, count);
    for (; done < count; done += BLOCK) {
        int64_t n = of_min(BLOCK, count - done);
        char *target = (char *)to + done * to_stride * to_size;
        widen(&wide, (const char *)from + done * from_stride * from_size, from_dtype, from_stride,
              n);
        (from_dtype >= OF_FLOAT16 ? narrow_floats : narrow_integers)(target, to_dtype, to_stride,
                                                                     &wide, n);
    }
}

/* At most BLOCK elements of a tensor that has no data. */
static void make_up(void *to, of_dtype to_dtype, const of_tensor *t, int64_t first, int64_t stride,
                    int64_t count) {
    union {
        int64_t positions[BLOCK];
        float noise[BLOCK];
        uint8_t truths[BLOCK];
    } made;
    if (t->dtype == OF_FLOAT32) make_noise(made.noise, t->key, t->word, first, stride, count);
    else if (t->dtype == OF_BOOL)
        for (int64_t i = 0; i < count; i++) made.truths[i] = first + i * stride <= t->key;
    else
        for (int64_t i = 0; i < count; i++) made.positions[i] = first + i * stride;
    of_convert(to, to_dtype, 1, &made, t->dtype, 1, count);
}

void of_read(void *to, of_dtype to_dtype, of_dtype through, const of_tensor *t, int64_t offset,
             int64_t stride, int64_t count) {
    if (t->origin != OF_POSITION && (through == to_dtype || through == t->dtype)) {
        of_convert(to, to_dtype, 1, of_address(t, offset), t->dtype, stride, count);
        return;
    }
    for (int64_t done = 0; done < count; done += BLOCK) {
        int64_t n = of_min(BLOCK, count - done), first = offset + done * stride;
        int64_t rounded[BLOCK];
        if (t->origin == OF_POSITION) {
            make_up(rounded, through, t, first, stride, n);
        } else {
            of_convert(rounded, through, 1, of_address(t, first), t->dtype, stride, n);
        }
        of_convert((char *)to + done * of_item_size(to_dtype), to_dtype, 1, rounded, through, 1, n);
    }
}
