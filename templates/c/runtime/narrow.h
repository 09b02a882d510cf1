/* Loads and stores of the dtypes that are narrower than the float32 they compute in. With these, a
 * kernel reads and writes them in place, and need not convert them in blocks. */
#ifndef OF_NARROW_H
#define OF_NARROW_H

#include "convert.h"
#include "maths.h"
#include "rounded.h"

#if OF_COMPUTE == OF_FLOAT32

typedef uint16_t of_bfloat16, of_float16;
typedef int32_t of_int32;
typedef int8_t of_int8;
typedef uint8_t of_uint8;

#ifdef OF_PORTABLE
#include "narrow_portable.h"
#else

#if (OF_VECTOR_BYTES == 64 && defined(__AVX512F__)) || (OF_VECTOR_BYTES == 32 && defined(__AVX2__))
#define NARROW_X86
#if OF_VECTOR_BYTES == 64
#define NARROW_REGISTER "v"
#else
#define NARROW_REGISTER "x"
#endif
#define NARROW_WIDEN(instruction, Item, to, from) \
    __asm__(instruction " %1, %0" : "=" NARROW_REGISTER(to) : "m"(*(const Item(*)[OF_LANES])(from)))
#else
#define NARROW_WIDEN(instruction, Item, to, from)                         \
    do {                                                                  \
        Item items __attribute__((vector_size(OF_LANES * sizeof(Item)))); \
        memcpy(&items, from, sizeof items);                               \
        to = __builtin_convertvector(items, of_mask);                     \
    } while (0)
#endif

/* Each lane is within the range of an Item. */
#if defined(NARROW_X86) && OF_VECTOR_BYTES == 32
typedef int32_t narrow_half __attribute__((vector_size(16)));
#define NARROW_PACK(to, instruction, a, b) \
    __asm__(instruction " %2, %1, %0" : "=x"(to) : "x"(a), "x"(b))
#define NARROW_STORE(Item, to, wide)                                                  \
    do {                                                                              \
        const narrow_half low = {wide[0], wide[1], wide[2], wide[3]};                 \
        const narrow_half high = {wide[4], wide[5], wide[6], wide[7]};                \
        narrow_half packed;                                                           \
        if ((Item) - 1 < 0) NARROW_PACK(packed, "vpackssdw", low, high);              \
        else NARROW_PACK(packed, "vpackusdw", low, high);                             \
        if ((Item) - 1 < 0) NARROW_PACK(packed, "vpacksswb", packed, packed);         \
        else if (sizeof(Item) == 1) NARROW_PACK(packed, "vpackuswb", packed, packed); \
        memcpy(to, &packed, OF_LANES * sizeof(Item));                                 \
    } while (0)
#else
#define NARROW_STORE(Item, to, wide)                                              \
    do {                                                                          \
        typedef Item items __attribute__((vector_size(OF_LANES * sizeof(Item)))); \
        const items narrowed = __builtin_convertvector(wide, items);              \
        memcpy(to, &narrowed, sizeof narrowed);                                   \
    } while (0)
#endif

OF_INLINE of_mask v_widen_int8(const of_int8 *from) {
    of_mask wide;
    NARROW_WIDEN("vpmovsxbd", int8_t, wide, from);
    return wide;
}
OF_INLINE of_mask v_widen_uint8(const of_uint8 *from) {
    of_mask wide;
    NARROW_WIDEN("vpmovzxbd", uint8_t, wide, from);
    return wide;
}
OF_INLINE of_vec v_real_of(of_mask integers) { return __builtin_convertvector(integers, of_vec); }

OF_INLINE of_vec v_load_int32(const of_int32 *from) {
    return v_real_of((of_mask)v_load((const float *)from));
}
OF_INLINE of_vec v_load_int8(const of_int8 *from) { return v_real_of(v_widen_int8(from)); }
OF_INLINE of_vec v_load_uint8(const of_uint8 *from) { return v_real_of(v_widen_uint8(from)); }
OF_INLINE of_vec v_load_bfloat16(const of_bfloat16 *from) {
    of_mask wide;
    NARROW_WIDEN("vpmovzxwd", uint16_t, wide, from);
    return (of_vec)((of_vec_bits)wide << 16);
}

OF_INLINE of_mask narrow_nearest(of_vec x) {
#if defined(NARROW_X86) && OF_VECTOR_BYTES == 64
    of_mask whole;
    __asm__("vcvtps2dq %{rn-sae%}, %1, %0" : "=v"(whole) : "v"(x));
    return whole;
#else
    return __builtin_convertvector(v_round(x), of_mask);
#endif
}

/* These two round to the nearest even, and take only values within the dtype's range. */
OF_INLINE void v_store_int8(of_int8 *to, of_vec x) {
    const of_mask wide = narrow_nearest(x);
    NARROW_STORE(int8_t, to, wide);
}
OF_INLINE void v_store_uint8(of_uint8 *to, of_vec x) {
    const of_mask wide = narrow_nearest(x);
    NARROW_STORE(uint8_t, to, wide);
}

OF_INLINE void v_store_bfloat16(of_bfloat16 *to, of_vec x) {
#if defined(__AVX512BF16__) && defined(__AVX512DQ__) && OF_VECTOR_BYTES == 64
    /* The instruction flushes denormals, and keeps a NaN's payload. */
    typedef uint16_t halves __attribute__((vector_size(32)));
    uint16_t unusual;
    __asm__("vfpclassps $0xa1, %1, %0" : "=k"(unusual) : "v"(x));
    if (__builtin_expect(!unusual, 1)) {
        halves narrowed;
        __asm__("vcvtneps2bf16 %1, %0" : "=v"(narrowed) : "v"(x));
        memcpy(to, &narrowed, sizeof narrowed);
        return;
    }
#endif
    const of_vec_bits bits = (of_vec_bits)x, nan = (of_vec_bits){0} + 0x7fc0;
    const of_vec_bits nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const of_mask wide = (of_mask)v_select(v_isnan(x), (of_vec)nan, (of_vec)nearest);
    NARROW_STORE(uint16_t, to, wide);
}

#if defined(NARROW_X86) && defined(__F16C__)
#define OF_CONVERTS_FLOAT16
OF_INLINE of_vec v_load_float16(const of_float16 *from) {
    of_vec wide;
    NARROW_WIDEN("vcvtph2ps", uint16_t, wide, from);
    return wide;
}
OF_INLINE void v_store_float16(of_float16 *to, of_vec x) {
    __asm__("vcvtps2ph $0, %1, %0" : "=m"(*(uint16_t (*)[OF_LANES])to) : NARROW_REGISTER(x));
}
#elif defined(__aarch64__) && OF_VECTOR_BYTES == 16
#define OF_CONVERTS_FLOAT16
OF_INLINE of_vec v_load_float16(const of_float16 *from) {
    double halves;
    of_vec wide;
    memcpy(&halves, from, sizeof halves);
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(halves));
    return wide;
}
OF_INLINE void v_store_float16(of_float16 *to, of_vec x) {
    double halves;
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(x));
    memcpy(to, &halves, sizeof halves);
}
#else
OF_INLINE of_vec v_load_float16(const of_float16 *from) {
    of_vec wide;
    of_convert(&wide, OF_FLOAT32, 1, from, OF_FLOAT16, 1, OF_LANES);
    return wide;
}
OF_INLINE void v_store_float16(of_float16 *to, of_vec x) {
    of_convert(to, OF_FLOAT16, 1, &x, OF_FLOAT32, 1, OF_LANES);
}
#endif

/* For a kernel that serves both 16-bit floats, by a test that is always predicted. */
#if defined(OF_CONVERTS_FLOAT16) && OF_SET_NARROW_FLOATS & OF_DTYPES
#define OF_READS_HALVES
OF_INLINE of_vec v_load_halves(of_dtype dtype, const uint16_t *from) {
    return dtype == OF_FLOAT16 ? v_load_float16(from) : v_load_bfloat16(from);
}
OF_INLINE void v_store_halves(of_dtype dtype, uint16_t *to, of_vec x) {
    if (dtype == OF_FLOAT16) v_store_float16(to, x);
    else v_store_bfloat16(to, x);
}
#endif

/* From element `at` on, of a constant dtype. */
OF_INLINE of_vec v_load_as(const of_dtype dtype, const void *row, int64_t at) {
    switch (dtype) {
    case OF_BFLOAT16: return v_load_bfloat16((const of_bfloat16 *)row + at);
    case OF_FLOAT16: return v_load_float16((const of_float16 *)row + at);
    case OF_INT8: return v_load_int8((const of_int8 *)row + at);
    case OF_UINT8: return v_load_uint8((const of_uint8 *)row + at);
    default: return v_load((const float *)row + at);
    }
}

/* What a store and a load would give; see of_convert. Beyond 2^31 a float32 is a multiple of 256,
 * until int64 saturates. */
OF_INLINE of_mask narrow_wrapped(of_vec x) {
    const of_vec small = v_select(v_lt(v_abs(x), v_splat(0x1p31f)), x, v_splat(0));
    return __builtin_convertvector(small, of_mask) | v_ge(x, v_splat(0x1p63f));
}
OF_INLINE of_vec v_round_to_uint8(of_vec x) { return v_real_of(narrow_wrapped(x) & 255); }
OF_INLINE of_vec v_round_to_int8(of_vec x) {
    return v_real_of(((narrow_wrapped(x) & 255) ^ 128) - 128);
}

#endif

/* As in lanes.h. */
#define NARROW_BROADCASTS(dtype)                                                      \
    OF_INLINE const of_##dtype *of_repeat_##dtype(of_##dtype *buffer, of_##dtype x) { \
        for (int lane = 0; lane < OF_LANES; lane++) buffer[lane] = x;                 \
        return buffer;                                                                \
    }                                                                                 \
    OF_INLINE of_vec v_splat_##dtype(of_##dtype x) {                                  \
        of_##dtype buffer[OF_LANES];                                                  \
        return v_load_##dtype(of_repeat_##dtype(buffer, x));                          \
    }
NARROW_BROADCASTS(bfloat16)
NARROW_BROADCASTS(float16)
NARROW_BROADCASTS(int32)
NARROW_BROADCASTS(int8)
NARROW_BROADCASTS(uint8)

#endif
#endif
