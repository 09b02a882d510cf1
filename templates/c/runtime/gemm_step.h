/* The shape of a matrix product's register tile, and one step of it along the depth. */
#ifndef OF_GEMM_STEP_H
#define OF_GEMM_STEP_H

#include "vec.h"

/* 12 sums of 16 registers, or 24 of 32. Tall and short tiles add up to any even row count. */
enum {
    GEMM_ROWS = 6,
    GEMM_SHORT_ROWS = 4,
    GEMM_VECTORS = OF_VECTOR_REGISTERS / 8,
    GEMM_COLUMNS = GEMM_VECTORS * OF_LANES,
    GEMM_LINE = 64 / OF_REAL_BYTES /* elements in a cache line */
};

#ifdef OF_PORTABLE
#define GEMM_UNROLL
#define GEMM_OUTLINE static inline
#define GEMM_SETUP static
#define GEMM_PREFETCH(base, bytes) ((void)(base), (void)(bytes))
#define GEMM_PREFETCH_TO_L2 GEMM_PREFETCH
#define GEMM_TUNED_FLOAT32 0
#else
#ifdef __clang__
/* A plain `unroll` is applied before inlining shows the count, which leaves a tile in memory. */
#define GEMM_UNROLL _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed"
#define GEMM_OUTLINE static __attribute__((noinline, unused))
#define GEMM_SETUP GEMM_OUTLINE
#else
#define GEMM_UNROLL _Pragma("GCC unroll 16")
#define GEMM_OUTLINE static __attribute__((noinline, noclone, unused))
/* For code that only arranges the work. Optimising it less shortens the first use. */
#define GEMM_SETUP static __attribute__((noinline, noclone, optimize("O1")))
#endif
/* The address may lie outside the tensor, so it is not formed as a pointer. */
#define GEMM_PREFETCH(base, bytes) \
    __builtin_prefetch((const void *)((uintptr_t)(base) + (uintptr_t)(bytes)))
#define GEMM_PREFETCH_TO_L2(base, bytes) \
    __builtin_prefetch((const void *)((uintptr_t)(base) + (uintptr_t)(bytes)), 0, 2)
#define GEMM_TUNED_FLOAT32 (OF_COMPUTE == OF_FLOAT32)
#endif

/* Stops the compiler from loading a vector again for each use. */
#if GEMM_TUNED_FLOAT32 && defined(__AVX2__) && (OF_VECTOR_BYTES <= 32 || defined(__AVX512F__))
#define GEMM_KEEP_IN_REGISTER(vector) __asm__("" : "+v"(vector))
#else
#define GEMM_KEEP_IN_REGISTER(vector) ((void)0)
#endif

/* gcc fuses some chains of multiply-adds and not others. Every tile must round alike, or the
 * result would depend on how the rows are shared among threads. */
#if defined(OF_PORTABLE) || !OF_IS_FLOAT || defined(__clang__)
#define gemm_fma v_fma
#elif defined(__AVX512F__) && OF_VECTOR_BYTES == 64 && OF_REAL_BYTES == 4
#define gemm_fma(a, b, sum) __builtin_ia32_vfmaddps512_mask(a, b, sum, -1, 4)
#elif defined(__AVX512F__) && OF_VECTOR_BYTES == 64
#define gemm_fma(a, b, sum) __builtin_ia32_vfmaddpd512_mask(a, b, sum, -1, 4)
#elif defined(__FMA__) && OF_VECTOR_BYTES == 32 && OF_REAL_BYTES == 4
#define gemm_fma __builtin_ia32_vfmaddps256
#elif defined(__FMA__) && OF_VECTOR_BYTES == 32
#define gemm_fma __builtin_ia32_vfmaddpd256
#else
#define gemm_fma v_fma
#endif

/* Given the choice, gcc moves a tile's sums from register to register, and spills some. */
#if GEMM_TUNED_FLOAT32 && !defined(__clang__) && defined(__FMA__) && \
    (OF_VECTOR_BYTES == 32 || (OF_VECTOR_BYTES == 64 && defined(__AVX512F__)))
#define GEMM_ACCUMULATE(sum, a, b) \
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define GEMM_ACCUMULATE(sum, a, b) ((sum) = gemm_fma(a, b, sum))
#endif

#if OF_IS_FLOAT
OF_INLINE of_real gemm_add(of_real a, of_real b) { return a + b; }
OF_INLINE of_real gemm_mul(of_real a, of_real b) { return a * b; }
#else
OF_INLINE of_real gemm_add(of_real a, of_real b) { return (of_real)((uint64_t)a + (uint64_t)b); }
OF_INLINE of_real gemm_mul(of_real a, of_real b) { return (of_real)((uint64_t)a * (uint64_t)b); }
#endif

#if GEMM_TUNED_FLOAT32
typedef float gemm_quad __attribute__((vector_size(16)));
#ifdef __clang__
#define GEMM_SHUFFLE(Mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define GEMM_SHUFFLE(Mask, a, b, ...) __builtin_shuffle(a, b, (Mask){__VA_ARGS__})
#endif
#endif

OF_INLINE of_real gemm_sum_lanes(of_vec v) {
#if GEMM_TUNED_FLOAT32
    union {
        of_vec whole;
        gemm_quad quads[OF_LANES / 4];
    } parts = {v};
    gemm_quad sum = parts.quads[0];
    GEMM_UNROLL for (int i = 1; i < OF_LANES / 4; i++) sum += parts.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
#else
    of_real sum = OF_LANE(v, 0);
    for (int lane = 1; lane < OF_LANES; lane++) sum = gemm_add(sum, OF_LANE(v, lane));
    return sum;
#endif
}

typedef struct {
    int64_t first, count;
} gemm_span;

/* Rounds a count of elements up, so that what follows them in scratch stays aligned. */
static inline int64_t gemm_aligned(int64_t count) {
    return (count + GEMM_LINE - 1) & -(int64_t)GEMM_LINE;
}

/* The address of a column in the first row of its panel. With one row, panels are a plain array. */
OF_INLINE of_real *gemm_column(of_real *panels, int64_t depth, int64_t column) {
    uint64_t within = (uint64_t)column % GEMM_COLUMNS;
    return panels + (column - (int64_t)within) * depth + within;
}

/* For short runs, where calling memcpy would cost more than the copy. */
OF_INLINE void gemm_copy(of_real *to, const of_real *from, int64_t count) {
    if (count >= OF_LANES) {
        for (int64_t i = 0; i < count - OF_LANES; i += OF_LANES) v_store(to + i, v_load(from + i));
        v_store(to + count - OF_LANES, v_load(from + count - OF_LANES));
        return;
    }
    GEMM_UNROLL for (int piece = OF_LANES / 2; piece; piece /= 2) {
        if (!(count & piece)) continue;
        memcpy(to, from, (size_t)piece * sizeof *to);
        to += piece, from += piece;
    }
}

OF_INLINE void gemm_step(const int rows, const int vectors, of_vec sums[][GEMM_VECTORS],
                         const of_real *const *a, int64_t k, const of_real *b) {
    of_vec right[GEMM_VECTORS];
    GEMM_UNROLL for (int v = 0; v < vectors; v++) right[v] = v_load(b + v * OF_LANES);
    GEMM_UNROLL for (int r = 0; r < rows; r++) {
        const of_vec left = v_splat(a[r][k]);
        GEMM_UNROLL for (int v = 0; v < vectors; v++) {
            of_vec sum = sums[r][v];
            GEMM_ACCUMULATE(sum, right[v], left);
            sums[r][v] = sum;
        }
    }
}

#endif
