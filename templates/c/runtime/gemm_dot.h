/* The multiply-adds of a low-precision GEMM. A word holds 2 bfloat16 or 4 bytes that are neighbours
 * along the depth, and takes the place of a float32 in strips, panels and tiles. A lane's sum is a
 * float32 for bfloat16, and the bits of an int32 for bytes. The right operand's bytes are signed.
 *
 * Where the CPU lacks an instruction, a word is taken apart and multiplied in phases. */
#ifndef OF_GEMM_DOT_H
#define OF_GEMM_DOT_H

#include "gemm_step.h"

#if OF_REAL_BYTES != 4
#error "a word takes the place of a 4-byte real"
#endif

typedef enum {
    GEMM_REALS,
    GEMM_BFLOAT16,          /* the instructions take denormals for zero */
    GEMM_BFLOAT16_DENORMAL, /* slower where there is one, but exact */
    GEMM_BYTES,             /* the left ones are signed if GEMM_SIGNED_LEFT, and unsigned if not */
    GEMM_FLIPPED_BYTES /* the other way round: their top bit is flipped, which moves them by 128 */
} gemm_kind;

#ifdef OF_PORTABLE
typedef uint32_t gemm_words;
typedef int32_t gemm_ints;
typedef float gemm_floats;
#define GEMM_CONVERT(value, Type) ((Type)(value))
#else
typedef uint32_t gemm_words __attribute__((vector_size(OF_VECTOR_BYTES)));
typedef int32_t gemm_ints __attribute__((vector_size(OF_VECTOR_BYTES)));
typedef float gemm_floats __attribute__((vector_size(OF_VECTOR_BYTES)));
#define GEMM_CONVERT __builtin_convertvector
#if defined(__AVX512F__) && (OF_VECTOR_BYTES == 64 || defined(__AVX512VL__))
#define GEMM_X86(op, sum, a, b) __asm__ volatile(op " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#ifdef __AVX512BF16__
#define GEMM_DOT_BFLOAT16(sum, left, right) GEMM_X86("vdpbf16ps", sum, left, right)
#endif
#ifdef __AVX512VNNI__
#define GEMM_DOT_BYTES(sum, left, right) GEMM_X86("vpdpbusd", sum, left, right)
#endif
#endif
#if !defined(GEMM_DOT_BYTES) && defined(__AVXVNNI__) && OF_VECTOR_BYTES <= 32
#define GEMM_DOT_BYTES(sum, left, right) \
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right))
#endif
/* Pairs of int16. The instruction for bytes, vpmaddubsw, would saturate. */
#if (defined(__AVX512BW__) && OF_VECTOR_BYTES == 64) || (defined(__AVX2__) && OF_VECTOR_BYTES <= 32)
#if OF_VECTOR_BYTES == 64
#define GEMM_PAIR_PRODUCTS(to, a, b) __asm__("vpmaddwd %2, %1, %0" : "=v"(to) : "v"(a), "v"(b))
#else
#define GEMM_PAIR_PRODUCTS(to, a, b) __asm__("vpmaddwd %2, %1, %0" : "=x"(to) : "x"(a), "x"(b))
#endif
#elif defined(__SSE2__) && !defined(__AVX__) && OF_VECTOR_BYTES == 16
#define GEMM_PAIR_PRODUCTS(to, a, b) __asm__("pmaddwd %2, %0" : "=x"(to) : "0"(a), "x"(b))
#endif
#if defined(__aarch64__) && OF_VECTOR_BYTES == 16
#define GEMM_ARM(op, lanes, sum, a, b) \
    __asm__ volatile(op " %0.4s, %1." lanes ", %2." lanes : "+w"(sum) : "w"(a), "w"(b))
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define GEMM_DOT_BFLOAT16(sum, left, right) GEMM_ARM("bfdot", "8h", sum, left, right)
#endif
#ifdef __ARM_FEATURE_DOTPROD
#define GEMM_DOT_BYTES(sum, left, right) GEMM_ARM("sdot", "16b", sum, left, right)
#define GEMM_SIGNED_LEFT 1
#ifdef __ARM_FEATURE_MATMUL_INT8
#define GEMM_HAS_SMMLA
#endif
#endif
#endif
#endif

#ifndef GEMM_SIGNED_LEFT
#define GEMM_SIGNED_LEFT 0
#endif
#ifdef GEMM_DOT_BFLOAT16
#define GEMM_HAS_BFLOAT16 1
#else
#define GEMM_HAS_BFLOAT16 0
#endif

/* The kind for a left operand of int8 or uint8, and how far that moves its values. */
static inline gemm_kind gemm_byte_kind(of_dtype left) {
    return (left == OF_INT8) == GEMM_SIGNED_LEFT ? GEMM_BYTES : GEMM_FLIPPED_BYTES;
}
static inline int32_t gemm_byte_shift(of_dtype left) {
    return gemm_byte_kind(left) == GEMM_BYTES ? 0 : GEMM_SIGNED_LEFT ? -128 : 128;
}

OF_INLINE gemm_words gemm_load_words(const void *from) {
    gemm_words words;
    memcpy(&words, from, sizeof words);
    return words;
}

OF_INLINE gemm_words gemm_splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (gemm_words){0};
}

OF_INLINE gemm_floats gemm_as_floats(gemm_words words) {
    gemm_floats floats;
    memcpy(&floats, &words, sizeof floats);
    return floats;
}
OF_INLINE gemm_words gemm_as_words(gemm_floats floats) { return gemm_load_words(&floats); }

OF_INLINE int gemm_phases(const gemm_kind kind) {
    if (kind == GEMM_BFLOAT16 && GEMM_HAS_BFLOAT16) return 1;
    if (kind < GEMM_BYTES) return 2;
#if defined(GEMM_DOT_BYTES)
    return 1;
#elif defined(GEMM_PAIR_PRODUCTS)
    return 2;
#else
    return 4;
#endif
}

/* What one phase multiplies. */
OF_INLINE gemm_words gemm_phase(const gemm_kind kind, const int phase, const bool is_left,
                                gemm_words words) {
    if (is_left && kind == GEMM_FLIPPED_BYTES) {
#ifdef GEMM_X86
        __asm__("" : "+v"(words)); /* or gcc flips a scalar, which is slow to broadcast */
#endif
        words ^= 0x80808080u;
    }
    if (gemm_phases(kind) == 1) return words;
    if (kind < GEMM_BYTES) return phase ? words & 0xffff0000u : words << 16;
#ifdef GEMM_PAIR_PRODUCTS
    typedef uint16_t halves __attribute__((vector_size(OF_VECTOR_BYTES)));
    typedef int16_t signed_halves __attribute__((vector_size(OF_VECTOR_BYTES)));
    if (is_left) return phase ? (gemm_words)((halves)words >> 8) : words & 0x00ff00ffu;
    return (gemm_words)((signed_halves)(phase ? (halves)words : (halves)words << 8) >> 8);
#else
    const gemm_words byte = words >> 8 * phase & 0xffu;
    return is_left ? byte : (byte ^ 0x80u) - 0x80u;
#endif
}

OF_INLINE gemm_words gemm_dot(const gemm_kind kind, gemm_words sum, gemm_words left,
                              gemm_words right) {
#ifdef GEMM_DOT_BFLOAT16
    if (kind == GEMM_BFLOAT16) {
        GEMM_DOT_BFLOAT16(sum, left, right);
        return sum;
    }
#endif
    if (kind < GEMM_BYTES) {
        gemm_floats real = gemm_as_floats(sum);
#if OF_IS_FLOAT
        GEMM_ACCUMULATE(real, gemm_as_floats(right), gemm_as_floats(left));
#endif
        return gemm_as_words(real);
    }
#if defined(GEMM_DOT_BYTES)
    GEMM_DOT_BYTES(sum, left, right);
    return sum;
#elif defined(GEMM_PAIR_PRODUCTS)
    gemm_words products;
    GEMM_PAIR_PRODUCTS(products, left, right);
    sum += products;
    __asm__ volatile("" : "+v"(sum)); /* or gcc adds a tile's products up last, and spills them */
    return sum;
#else
    return sum + left * right;
#endif
}

/* `gemm_step` for words. */
OF_INLINE void gemm_dot_step(const gemm_kind kind, const int rows, const int vectors,
                             gemm_words sums[][GEMM_VECTORS], const of_real *const *a, int64_t k,
                             const of_real *b) {
    GEMM_UNROLL for (int phase = 0; phase < gemm_phases(kind); phase++) {
        gemm_words right[GEMM_VECTORS];
        GEMM_UNROLL for (int v = 0; v < vectors; v++) right[v] =
            gemm_phase(kind, phase, false, gemm_load_words(b + v * OF_LANES));
        GEMM_UNROLL for (int r = 0; r < rows; r++) {
            const gemm_words left = gemm_phase(kind, phase, true, gemm_splat_word(a[r] + k));
            GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] =
                gemm_dot(kind, sums[r][v], left, right[v]);
        }
#ifndef OF_PORTABLE
        /* Loading the words again costs less than the registers that would keep them. */
        if (gemm_phases(kind) > 1) __asm__ volatile("" ::: "memory");
#endif
    }
}

#ifdef GEMM_HAS_SMMLA
enum { GEMM_SMMLA_DEPTH = 16 }; /* in words; fewer would not repay rearranging the sums */

/* Turns the sums of two rows into 2x2 blocks, or back. */
OF_INLINE void gemm_swap_blocks(const int rows, const int vectors,
                                gemm_words sums[][GEMM_VECTORS]) {
    GEMM_UNROLL for (int r = 0; r < rows; r += 2) {
        GEMM_UNROLL for (int v = 0; v < vectors; v++) {
            const gemm_words upper = sums[r][v], lower = sums[r + 1][v];
            sums[r][v] = (gemm_words){upper[0], upper[1], lower[0], lower[1]};
            sums[r + 1][v] = (gemm_words){upper[2], upper[3], lower[2], lower[3]};
        }
    }
}

/* Two steps for an even number of rows, whose sums are in blocks. */
OF_INLINE void gemm_smmla_steps(const gemm_kind kind, const int rows, const int vectors,
                                gemm_words sums[][GEMM_VECTORS], const of_real *const *a, int64_t k,
                                const of_real *b) {
    gemm_words left[GEMM_ROWS / 2];
    GEMM_UNROLL for (int r = 0; r < rows; r += 2) {
        uint64_t halves[2];
        memcpy(&halves[0], a[r] + k, 8), memcpy(&halves[1], a[r + 1] + k, 8);
        left[r / 2] = gemm_phase(kind, 0, true, gemm_load_words(halves));
    }
    GEMM_UNROLL for (int v = 0; v < vectors; v++) {
        const gemm_words x = gemm_load_words(b + v * OF_LANES);
        const gemm_words y = gemm_load_words(b + GEMM_COLUMNS + v * OF_LANES);
        const gemm_words right[2] = {{x[0], y[0], x[1], y[1]}, {x[2], y[2], x[3], y[3]}};
        GEMM_UNROLL for (int r = 0; r < rows; r++)
            GEMM_ARM("smmla", "16b", sums[r][v], left[r / 2], right[r % 2]);
    }
}
#endif

/* Adds words `k` up to `end` of the rows, times a panel. Returns the
 * rest of the panel. With `ahead`, every four steps fetch from it, and move it on by `pace`. */
OF_INLINE const of_real *gemm_dot_steps(const gemm_kind kind, const int rows, const int vectors,
                                        gemm_words sums[][GEMM_VECTORS], const of_real *const *a,
                                        int64_t k, int64_t end, const of_real *b, uintptr_t *ahead,
                                        uintptr_t pace) {
#ifdef GEMM_HAS_SMMLA
    if (kind >= GEMM_BYTES && rows % 2 == 0 && end - k >= GEMM_SMMLA_DEPTH) {
        gemm_swap_blocks(rows, vectors, sums);
        for (; k < end - 1; k += 2, b += 2 * GEMM_COLUMNS) {
            if (ahead) GEMM_PREFETCH_TO_L2(*ahead, 0), *ahead += pace / 2;
            gemm_smmla_steps(kind, rows, vectors, sums, a, k, b);
        }
        gemm_swap_blocks(rows, vectors, sums);
    }
#endif
    for (; k < end - 3; k += 4) {
        if (ahead) {
            GEMM_UNROLL for (int line = 0; line < GEMM_COLUMNS; line += GEMM_LINE)
                GEMM_PREFETCH_TO_L2(*ahead, line * OF_REAL_BYTES);
            *ahead += pace;
        }
        GEMM_UNROLL for (int i = 0; i < 4; i++, b += GEMM_COLUMNS)
            gemm_dot_step(kind, rows, vectors, sums, a, k + i, b);
    }
    for (; k < end; k++, b += GEMM_COLUMNS) gemm_dot_step(kind, rows, vectors, sums, a, k, b);
    return b;
}

#endif
