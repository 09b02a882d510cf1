#include "convert.h"

#include <string.h>

#include "bytes.h"
#include "narrow.h"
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

/* A float8 has so many bits of `fraction`, and those from `special` up are not finite. These two
 * choose with masks, so that the compiler can make vectors of them. */
static inline uint32_t either(bool is_first, uint32_t first, uint32_t second) {
    return (first & -(uint32_t)is_first) | (second & ~-(uint32_t)is_first);
}

static inline float widen_float8(uint32_t byte, int fraction, int32_t special) {
    const int32_t rest = byte & 0x7f, bias = (1 << (6 - fraction)) - 1;
    const float least = float_from_bits((uint32_t)(128 - bias - fraction) << 23);
    const uint32_t shifted = (uint32_t)rest << (23 - fraction);
    const uint32_t normal =
        either(rest >= special, shifted | 0x7f800000, shifted + ((uint32_t)(127 - bias) << 23));
    const uint32_t size = either(rest < 1 << fraction, bits_of_float((float)rest * least), normal);
    return float_from_bits((byte & 0x80) << 24 | size);
}

/* Whatever is too large becomes `top`. */
static inline uint8_t narrow_float8(float value, int fraction, int32_t top) {
    const uint32_t bits = bits_of_float(value);
    const int32_t rest = bits & 0x7fffffff, bias = (1 << (6 - fraction)) - 1;
    const int32_t normal =
        (int32_t)round_off((uint32_t)(rest - ((127 - bias) << 23)), 23 - fraction);
    /* Beside this, a float's last bit is worth the smallest denormal. */
    const float anchor = float_from_bits((uint32_t)(151 - bias - fraction) << 23);
    const uint32_t denormal = bits_of_float(float_from_bits((uint32_t)rest) + anchor);
    const uint32_t size =
        either(rest < (128 - bias) << 23, denormal, (uint32_t)(normal < top ? normal : top));
    return (uint8_t)((bits >> 24 & 0x80) | either(rest > 0x7f800000, 0x7f, size));
}

/* As in PyTorch, e4m3fn saturates, and e5m2 overflows to infinity. */
static inline float widen_float8_e4m3fn(uint8_t byte) { return widen_float8(byte, 3, 0x7f); }
static inline float widen_float8_e5m2(uint8_t byte) { return widen_float8(byte, 2, 0x7c); }
static inline uint8_t narrow_float8_e4m3fn(float value) { return narrow_float8(value, 3, 0x7e); }
static inline uint8_t narrow_float8_e5m2(float value) { return narrow_float8(value, 2, 0x7c); }

#ifdef OF_PORTABLE
#include "convert_compact.h"
#else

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

#define WIDEN_INTEGER(dtype, Type, Unsigned) \
    case dtype: EACH(int64_t, Type, x);
#define WIDEN_FLOAT(dtype, name, Bits, largest) \
    case dtype: EACH(double, Bits, widen_##name(x));

/* Every value passes through int64 or float64, which hold it exactly. */
static void widen(void *to, const void *from, of_dtype dtype, int64_t from_stride, int64_t count) {
    const int64_t to_stride = 1;
    switch (dtype) {
    case OF_BOOL:
        EACH(int64_t, uint8_t, x != 0);
        OF_EACH_INTEGER(WIDEN_INTEGER)
        OF_EACH_NARROW_FLOAT(WIDEN_FLOAT)
    case OF_FLOAT32: EACH(double, float, x);
    default: EACH(double, double, x);
    }
}

/* These read the type `Wide` and the function `as_integer` that NARROW declares. */
#define NARROW_TO_INTEGER(dtype, Type, Unsigned) \
    case dtype: EACH(Unsigned, Wide, as_integer(x));
#define NARROW_TO_FLOAT(dtype, name, Bits, largest) \
    case dtype: EACH(Bits, Wide, narrow_##name((float)x));

#define NARROW(name, From, to_integer)                                              \
    static void name(void *to, of_dtype dtype, int64_t to_stride, const void *from, \
                     int64_t count) {                                               \
        typedef From Wide;                                                          \
        int64_t (*const as_integer)(Wide) = to_integer;                             \
        const int64_t from_stride = 1;                                              \
        switch (dtype) {                                                            \
            OF_EACH_INTEGER(NARROW_TO_INTEGER)                                      \
            OF_EACH_NARROW_FLOAT(NARROW_TO_FLOAT)                                   \
        case OF_BOOL: EACH(uint8_t, Wide, x != 0);                                  \
        case OF_FLOAT32: EACH(float, Wide, x);                                      \
        default: EACH(double, Wide, x);                                             \
        }                                                                           \
    }
static inline int64_t unchanged(int64_t value) { return value; }
NARROW(narrow_integers, int64_t, unchanged)
NARROW(narrow_floats, double, truncated)

/* Elements move as bytes, so that no type is assumed and a NaN keeps its payload. */
#define MOVE(size)                                                              \
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i++)                 \
        memcpy(to + i * to_stride * size, from + i * from_stride * size, size); \
    return

static inline void fill_piece(char *to, uint64_t word) {
    for (int i = 0; i < 4; i++) memcpy(to + 8 * i, &word, 8);
}

/* At least 32 bytes. */
static void fill(char *to, const char *from, int64_t size, int64_t count) {
    uint64_t word = 0;
    if (size == 4) memcpy(&word, from, 4), word |= word << 32 | word >> 32;
    for (int64_t i = 0; size != 4 && i < 8; i++) ((char *)&word)[i] = from[i & (size - 1)];
    const int64_t end = count * size - 32;
#pragma GCC unroll 4
    for (int64_t at = 0; at < end; at += 32) fill_piece(to + at, word);
    fill_piece(to + end, word);
}

static void move(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t size,
                 int64_t count) {
    if (to_stride == 1 && count * size >= 32 &&
        (from_stride == 1 || (from_stride == 0 && size <= 8))) {
        if (from_stride) of_copy_bytes(to, from, count * size);
        else fill(to, from, size, count);
        return;
    }
    switch (size) {
    case 1: MOVE(1);
    case 2: MOVE(2);
    case 4: MOVE(4);
    case 8: MOVE(8);
    default: MOVE(16);
    }
}

#include "convert_dense.h"
#include "convert_float8.h"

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
    if (of_is_float8(to_dtype) || of_is_float8(from_dtype)) {
        convert_float8(to, to_dtype, to_stride, from, from_dtype, from_stride, count);
        return;
    }
    if (to_stride == 1 && from_stride == 1 && count >= 8)
        done = convert_dense(to, to_dtype, from, from_dtype, count);
    if (done == 0 && count >= GROUP &&
        convert_in_steps(to, to_dtype, to_stride, from, from_dtype, from_stride, count))
        return;
    for (; done < count; done += BLOCK) {
        int64_t n = of_min(BLOCK, count - done);
        char *target = (char *)to + done * to_stride * to_size;
        widen(&wide, (const char *)from + done * from_stride * from_size, from_dtype, from_stride,
              n);
        (of_is_float(from_dtype) ? narrow_floats : narrow_integers)(target, to_dtype, to_stride,
                                                                    &wide, n);
    }
}

/* Whether each offset is at most `key`. That changes once at most. */
static void make_truths(uint8_t *to, int64_t key, int64_t first, int64_t stride, int64_t count) {
    const bool starts_true = first <= key;
    int64_t same = count;
    if ((first + (count - 1) * stride <= key) != starts_true)
        same = starts_true ? (key - first) / stride + 1 : of_ceil_div(first - key, -stride);
    memset(to, starts_true, (size_t)same);
    memset(to + same, !starts_true, (size_t)(count - same));
}

static void make_positions(int64_t *to, int64_t first, int64_t stride, int64_t count) {
    enum { RUN = 4 }; /* of a fixed length, so that it becomes vector code */
    const int64_t steps[RUN] = {0, stride, 2 * stride, 3 * stride};
    int64_t i = 0;
    for (; i + RUN <= count; i += RUN)
        for (int j = 0; j < RUN; j++) to[i + j] = first + i * stride + steps[j];
    for (; i < count; i++) to[i] = first + i * stride;
}

/* At most BLOCK elements of a tensor that has no data. */
static void make_up(void *to, of_dtype to_dtype, const of_tensor *t, int64_t first, int64_t stride,
                    int64_t count) {
    union {
        int64_t positions[BLOCK];
        float noise[BLOCK];
        uint8_t truths[BLOCK];
    } made;
    if (t->dtype == OF_FLOAT32) of_make_noise(made.noise, t->key, t->word, first, stride, count);
    else if (t->dtype == OF_BOOL) make_truths(made.truths, t->key, first, stride, count);
    else make_positions(made.positions, first, stride, count);
    of_convert(to, to_dtype, 1, &made, t->dtype, 1, count);
}

void of_read(void *to, of_dtype to_dtype, of_dtype through, const of_tensor *t, int64_t offset,
             int64_t stride, int64_t count) {
    if (t->origin != OF_POSITION && (through == to_dtype || through == t->dtype)) {
        of_convert(to, to_dtype, 1, of_address(t, offset), t->dtype, stride, count);
        return;
    }
    if (t->origin == OF_POSITION && t->dtype == OF_BOOL && to_dtype == OF_BOOL && count > 0) {
        make_truths(to, t->key, offset, stride, count);
        return;
    }
    if (t->origin == OF_POSITION && t->dtype == OF_INT64 && to_dtype == OF_INT64 &&
        through == OF_INT64) {
        make_positions(to, offset, stride, count);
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

#endif
