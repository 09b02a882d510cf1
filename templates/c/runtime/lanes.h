/* What generated formula kernels use besides arithmetic: numbers, broadcasts and truth values. */
#ifndef OF_LANES_H
#define OF_LANES_H

#include "convert.h"
#include "loops.h"
#include "maths.h"

static inline of_real of_real_from(of_scalar value, of_dtype through) {
    const bool is_real = value.dtype == OF_FLOAT64;
#if OF_IS_FLOAT && !defined(OF_PORTABLE)
    if (through == OF_COMPUTE) return is_real ? (of_real)value.real : (of_real)value.integer;
#endif
    int64_t rounded;
    of_real result;
    of_convert(&rounded, through, 1, is_real ? (const void *)&value.real : &value.integer,
               is_real ? OF_FLOAT64 : OF_INT64, 1, 1);
    of_convert(&result, OF_COMPUTE, 1, &rounded, through, 1, 1);
    return result;
}

/* As in PyTorch, a 0-d operand is not rounded to a 16-bit float on its way to float32. */
static inline of_operand of_arithmetic_operand(const of_tensor *t, of_dtype promoted) {
    return (of_operand){t, OF_COMPUTE, t->rank ? promoted : OF_COMPUTE};
}

#ifdef OF_PORTABLE

#define OF_UNROLLED

OF_INLINE of_mask v_read_truth(const uint8_t *row, bool dense, int64_t i) {
    return OF_MASK(row[dense ? i : 0] != 0);
}
OF_INLINE void v_store_truth(uint8_t *to, of_mask m) { *to = m != 0; }

#else

#define OF_UNROLLED _Pragma("GCC unroll 4")

/* gcc widens bytes one at a time, and on AVX2 narrows them so, unless it is told how. */
#if OF_REAL_BYTES >= 4 && !defined(__clang__) &&     \
    ((OF_VECTOR_BYTES == 32 && defined(__AVX2__)) || \
     (OF_VECTOR_BYTES == 64 && defined(__AVX512F__)))
#if OF_REAL_BYTES == 4
#define OF_WIDEN_BYTES "vpmovzxbd %1, %0"
#else
#define OF_WIDEN_BYTES "vpmovzxbq %1, %0"
#endif
#endif
typedef int8_t of_truths __attribute__((vector_size(OF_LANES)));

OF_INLINE of_mask v_read_truth(const uint8_t *row, bool dense, int64_t i) {
    if (!dense) return (of_mask){0} - (of_signed)(*row != 0);
    of_mask wide;
#ifdef OF_WIDEN_BYTES
    __asm__(OF_WIDEN_BYTES : "=x"(wide) : "m"(*(const uint8_t (*)[OF_LANES])(row + i)));
#else
    of_truths bytes;
    memcpy(&bytes, row + i, sizeof bytes);
    wide = __builtin_convertvector(bytes, of_mask);
#endif
    return (of_mask)(wide != 0);
}

OF_INLINE void v_store_truth(uint8_t *to, of_mask m) {
#if defined(OF_WIDEN_BYTES) && OF_VECTOR_BYTES == 32 && OF_LANES == 8
    typedef int ints __attribute__((vector_size(16)));
    typedef short shorts __attribute__((vector_size(16)));
    const shorts half =
        __builtin_ia32_packssdw128((ints){m[0], m[1], m[2], m[3]}, (ints){m[4], m[5], m[6], m[7]});
    const ints bytes = (ints)__builtin_ia32_packsswb128(half, half) & 0x01010101;
#else
    const of_truths bytes = __builtin_convertvector(m, of_truths) & 1;
#endif
    memcpy(to, &bytes, OF_LANES);
}

#endif

/* On x86, gcc leaves independent chains one after the other unless it is asked to mix them. */
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12 && !defined(OF_PORTABLE)
#define OF_INTERLEAVED __attribute__((optimize("schedule-insns", "sched-pressure")))
#else
#define OF_INTERLEAVED
#endif

/* Where pairs of vectors start, so that a row's last two make one: 0, or a vector before that. */
OF_INLINE int64_t of_first_pair(int64_t count) {
    return -(of_ceil_div(count, OF_LANES) & 1) * OF_LANES;
}

OF_INLINE of_mask v_load_truth(const uint8_t *from) { return v_read_truth(from, true, 0); }
OF_INLINE of_mask v_splat_truth(uint8_t x) { return v_read_truth(&x, false, 0); }

/* One value as a vector in memory, so that a loop reads it as it does a row, without a test. */
OF_INLINE const of_real *of_repeat(of_real *buffer, of_real x) {
    v_store(buffer, v_splat(x));
    return buffer;
}
OF_INLINE const uint8_t *of_repeat_truth(uint8_t *buffer, uint8_t x) {
    return memset(buffer, x, OF_LANES);
}

#endif
