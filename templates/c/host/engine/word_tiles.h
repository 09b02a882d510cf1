/* The micro-kernel of a product whose input is bfloat16 or bytes. Its sums go to scratch, whose
 * rows are whole vectors. */
#ifndef OF_WORD_TILES_H
#define OF_WORD_TILES_H

#include "gemm_tile.h"
#include "narrow.h"
#include "panels.h"

/* What a strip of bytes needs beside its rows. The sum of a group is exact:
 * sum((a - zero) * w) = sum(a * w) - zero * total, in int32. Groups with scales of
 * their own are then added as float32. */
typedef struct {
    const int32_t *negated_zeros; /* one for each row */
    bool zeros_vary, has_groups;  /* with groups, each run is one */
    const int32_t *totals;
    const float *scales;
    int64_t stride; /* of both tables, from panel to panel */
} word_terms;

OF_INLINE void word_start(const int rows, const int vectors, gemm_words sums[][GEMM_VECTORS],
                          const word_terms *terms, const int32_t *totals) {
    GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[0][v] =
        PANELS_OF_BYTES ? gemm_load_words(totals + v * OF_LANES) * (uint32_t)terms->negated_zeros[0]
                        : (gemm_words){0};
    if (PANELS_OF_BYTES && terms->zeros_vary) {
        GEMM_UNROLL for (int r = 1; r < rows; r++) {
            GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] =
                gemm_load_words(totals + v * OF_LANES) * (uint32_t)terms->negated_zeros[r];
        }
        return;
    }
    GEMM_UNROLL for (int r = 1; r < rows; r++) {
        GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = sums[0][v];
    }
}

OF_INLINE void word_store(const int rows, const int vectors, const bool is_scaled,
                          const bool accumulate, gemm_words sums[][GEMM_VECTORS], float *c,
                          int64_t stored_rows, int64_t row_stride, const float *scales) {
    of_vec factors[GEMM_VECTORS];
    GEMM_UNROLL for (int v = 0; v < vectors; v++) factors[v] =
        is_scaled ? v_load(scales + v * OF_LANES) : v_splat(1);
    GEMM_UNROLL for (int r = 0; r < rows; r++, c += row_stride) {
        if (r && r >= stored_rows) break;
        GEMM_UNROLL for (int v = 0; v < vectors; v++) {
            const of_vec old = accumulate ? v_load(c + v * OF_LANES) : v_splat(0);
            const of_vec real = is_scaled ? v_real_of((of_mask)sums[r][v]) : (of_vec)sums[r][v];
            of_vec sum = is_scaled ? real * factors[v] : real;
            if (accumulate && is_scaled) sum = gemm_fma(real, factors[v], old);
            else if (accumulate)
                sum = PANELS_OF_BYTES ? (of_vec)(sums[r][v] + (gemm_words)old) : real + old;
            v_store(c + v * OF_LANES, sum);
        }
    }
}

OF_INLINE void word_tiles(const gemm_kind kind, const int rows, const int vectors,
                          const gemm_strip *strip, const word_terms *terms, const float *b,
                          int64_t first, int64_t end, const gemm_target *target) {
    const of_real *a[GEMM_ROWS];
    GEMM_UNROLL for (int r = 0; r < rows; r++) a[r] = strip->a[r];
    const int64_t stored_rows = strip->rows;
    const gemm_span *const runs = strip->stream->runs, *const runs_end = strip->stream->runs_end;
    const uintptr_t pace = strip->stream->pace;
    uintptr_t ahead = strip->stream->ahead;
    for (int64_t panel = first; panel < end; panel++) {
        const float *step = b + panel * strip->depth * GEMM_COLUMNS;
        float *c = target->c + panel * GEMM_COLUMNS;
        bool accumulate = target->accumulate;
        int64_t entry = 0;
        for (const gemm_span *run = runs; run < runs_end;
             entry += GEMM_COLUMNS, accumulate = true) {
            gemm_words sums[GEMM_ROWS][GEMM_VECTORS];
            word_start(rows, vectors, sums, terms,
                       PANELS_OF_BYTES ? terms->totals + panel * terms->stride + entry : NULL);
            for (const gemm_span *last = terms->has_groups ? run + 1 : runs_end; run < last; run++)
                step = gemm_dot_steps(kind, rows, vectors, sums, a, run->first,
                                      run->first + run->count, step, &ahead, pace);
#define WORD_STORE(is_scaled, accumulate, scales)                                              \
    word_store(rows, vectors, is_scaled, accumulate, sums, c, stored_rows, target->row_stride, \
               scales)
            if (PANELS_OF_BYTES && terms->scales) {
                const float *scales = terms->scales + panel * terms->stride + entry;
                if (accumulate) WORD_STORE(true, true, scales);
                else WORD_STORE(true, false, scales);
            } else if (accumulate) WORD_STORE(false, true, NULL);
            else WORD_STORE(false, false, NULL);
#undef WORD_STORE
        }
    }
    strip->stream->ahead = ahead;
}

/* A kind that `is_rare` gets fewer heights of tile, and so less time to compile. */
OF_INLINE void word_run_strip(const gemm_kind kind, const bool is_rare, const gemm_strip *strip,
                              const word_terms *terms, const float *b, int64_t columns,
                              const gemm_target *target) {
    const int64_t vectors = of_ceil_div(columns, OF_LANES), whole = vectors / GEMM_VECTORS;
#define WORD_TILES(rows, vectors, first, end) \
    word_tiles(kind, rows, vectors, strip, terms, b, first, end, target)
    if (is_rare || strip->rows == GEMM_ROWS) WORD_TILES(GEMM_ROWS, GEMM_VECTORS, 0, whole);
    else if (strip->rows == 1) WORD_TILES(1, GEMM_VECTORS, 0, whole);
    else if (strip->rows == 5) WORD_TILES(5, GEMM_VECTORS, 0, whole);
    else WORD_TILES(GEMM_SHORT_ROWS, GEMM_VECTORS, 0, whole);
    const int64_t rest = vectors % GEMM_VECTORS;
    if (rest == 1) WORD_TILES(GEMM_ROWS, 1, whole, whole + 1);
#if OF_VECTOR_REGISTERS > 16
    if (rest == 2) WORD_TILES(GEMM_ROWS, 2, whole, whole + 1);
    if (rest == 3) WORD_TILES(GEMM_ROWS, 3, whole, whole + 1);
#endif
#undef WORD_TILES
}

#endif
