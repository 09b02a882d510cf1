/* Multiplies a strip of rows, read in place, by panels of packed float32 weights. */
#ifndef OF_PANELS_H
#define OF_PANELS_H

#include "gemm_step.h"

/* Dense elements of a row. */
typedef struct {
    int64_t first, count;
} panel_run;

/* Up to GEMM_ROWS rows, and one depth block of them. The slots past `rows` hold real rows too. */
typedef struct {
    const float *const *a;
    int64_t rows, depth;
    const panel_run *runs, *runs_end;
    /* What the tiles fetch beside their arithmetic. */
    uintptr_t ahead, pace; /* the next weights: this many bytes of them for every four steps */
    uintptr_t aside, aside_row_bytes; /* an operand of the epilogue, if not 0 */
} panel_strip;

typedef struct {
    float *c;
    int64_t row_stride;
    bool accumulate;
} panel_target;

OF_INLINE void panel_fetch_tile(const int rows, const int vectors, uintptr_t at,
                                uintptr_t row_bytes) {
    GEMM_UNROLL for (int r = 0; r < rows; r++, at += row_bytes) {
        GEMM_UNROLL for (int v = 0; v < vectors * OF_LANES; v += GEMM_LINE)
            GEMM_PREFETCH(at, v * OF_REAL_BYTES);
    }
}

OF_INLINE void panel_tiles(const int rows, const int vectors, panel_strip *strip, const float *b,
                           int64_t panels, const panel_target *target) {
    const float *a[GEMM_ROWS];
    GEMM_UNROLL for (int r = 0; r < rows; r++) a[r] = strip->a[r];
    for (int64_t column = 0; column < panels * GEMM_COLUMNS; column += GEMM_COLUMNS) {
        if (strip->aside)
            panel_fetch_tile(rows, vectors, strip->aside + (uintptr_t)column * OF_REAL_BYTES,
                             strip->aside_row_bytes);
        of_vec sums[GEMM_ROWS][GEMM_VECTORS];
        GEMM_UNROLL for (int r = 0; r < rows; r++) {
            GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = v_splat(0);
        }
        uintptr_t ahead = strip->ahead;
        const uintptr_t pace = strip->pace;
        for (const panel_run *run = strip->runs; run < strip->runs_end; run++) {
            int64_t k = run->first;
            const int64_t end = k + run->count;
            for (; k < end - 3; k += 4, ahead += pace) {
                GEMM_UNROLL for (int line = 0; line < GEMM_COLUMNS; line += GEMM_LINE)
                    GEMM_PREFETCH_TO_L2(ahead, line * OF_REAL_BYTES);
                GEMM_UNROLL for (int i = 0; i < 4; i++, b += GEMM_COLUMNS) {
                    gemm_step(rows, vectors, sums, a, k + i, b);
                }
            }
            for (; k < end; k++, b += GEMM_COLUMNS) gemm_step(rows, vectors, sums, a, k, b);
        }
        strip->ahead = ahead;
        float *c = target->c + column;
        const int64_t row_stride = target->row_stride, stored_rows = strip->rows;
        const bool accumulate = target->accumulate;
        GEMM_UNROLL for (int r = 0; r < rows; r++) {
            if (r && r >= stored_rows) break;
            if (r) c += row_stride;
            if (accumulate) {
                GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] +=
                    v_load(c + v * OF_LANES);
            }
            GEMM_UNROLL for (int v = 0; v < vectors; v++) v_store(c + v * OF_LANES, sums[r][v]);
        }
    }
}

/* Multiplies by the first `vectors` vectors of each of `panels` panels. */
GEMM_OUTLINE void panel_run_tiles(panel_strip *strip, const float *b, int64_t panels,
                                  int64_t vectors, const panel_target *target) {
    if (vectors == GEMM_VECTORS) {
        if (strip->rows == 6) panel_tiles(6, GEMM_VECTORS, strip, b, panels, target);
        else if (strip->rows == 5) panel_tiles(5, GEMM_VECTORS, strip, b, panels, target);
        else if (strip->rows > 1) panel_tiles(4, GEMM_VECTORS, strip, b, panels, target);
        else panel_tiles(1, GEMM_VECTORS, strip, b, panels, target);
#if OF_VECTOR_REGISTERS > 16
    } else if (vectors == 3) {
        panel_tiles(GEMM_ROWS, 3, strip, b, panels, target);
    } else if (vectors == 2) {
        panel_tiles(GEMM_ROWS, 2, strip, b, panels, target);
#endif
    } else {
        panel_tiles(GEMM_ROWS, 1, strip, b, panels, target);
    }
}

/* A last panel whose last vector is partial goes through a tile on the stack. */
static void panel_multiply(panel_strip *strip, const float *b, int64_t columns,
                           panel_target target) {
    const int64_t rest = columns % GEMM_COLUMNS, whole = columns - rest;
    if (whole) panel_run_tiles(strip, b, whole / GEMM_COLUMNS, GEMM_VECTORS, &target);
    if (!rest) return;
    b += whole * strip->depth, target.c += whole;
    if (strip->aside) strip->aside += (uintptr_t)whole * OF_REAL_BYTES;
    if (rest % OF_LANES == 0) {
        panel_run_tiles(strip, b, 1, rest / OF_LANES, &target);
        return;
    }
    float tile[GEMM_ROWS * GEMM_COLUMNS];
    panel_run_tiles(strip, b, 1, of_ceil_div(rest, OF_LANES),
                    &(panel_target){tile, GEMM_COLUMNS, false});
    for (int64_t r = 0; r < strip->rows; r++) {
        float *c = target.c + r * target.row_stride;
        for (int64_t j = 0; j < rest; j++)
            c[j] =
                target.accumulate ? tile[r * GEMM_COLUMNS + j] + c[j] : tile[r * GEMM_COLUMNS + j];
    }
}

#endif
