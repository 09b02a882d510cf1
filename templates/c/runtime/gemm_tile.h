/* The innermost loops of a matrix product: a register tile, and dot products of a few rows. */
#ifndef OF_GEMM_TILE_H
#define OF_GEMM_TILE_H

#include "gemm_step.h"

/* Up to GEMM_ROWS rows of the left operand. The slots past `rows` repeat a real row. */
typedef struct {
    const of_real *a[GEMM_ROWS]; /* each dense, `depth` long */
    of_real bias[GEMM_ROWS];     /* added last: a large one would round every small term */
    bool has_bias;
    int64_t rows, depth;
    int64_t next_bytes; /* from each row to its like in the next strip */
} gemm_strip;

/* Where a strip's sums go. */
typedef struct {
    of_real *c;
    int64_t row_stride;
    bool accumulate;
} gemm_target;

/* Dense rows of the right operand that have yet to be packed. */
typedef struct {
    const of_real *corner;
    int64_t row_stride;
} gemm_unpacked;

/* Rows of the next block, which tiles pack on the side: each tile takes them for one panel. */
typedef struct {
    gemm_unpacked from;
    of_real *to;
    int64_t rows, panels, panel_stride;
} gemm_errand;

OF_INLINE void gemm_copy_panel_row(of_real *to, const of_real *row, int64_t prefetch_bytes) {
    GEMM_UNROLL for (int v = 0; v < GEMM_COLUMNS; v += OF_LANES) {
        /* A row need not start a line, so it is the end that is fetched. */
        if (v % GEMM_LINE == 0) GEMM_PREFETCH(row + v, prefetch_bytes + 64 - OF_REAL_BYTES);
        v_store(to + v, v_load(row + v));
    }
}

/* Of the next strip, by each of the first tiles that look ahead. Wide tiles are few. */
enum { GEMM_FETCHED_ROWS = GEMM_COLUMNS > 16 ? 3 : 1 };

/* What a tile does beside its arithmetic, which hides the wait for memory. */
typedef enum { GEMM_PLAIN, GEMM_PACKING, GEMM_LOOKING_AHEAD } gemm_duty;

/* A panel is `depth` rows of GEMM_COLUMNS elements. Only the widest tiles are worth unrolling. */
OF_INLINE void gemm_tiles(const int rows, const int vectors, const gemm_strip *strip, of_real *b,
                          int64_t panels, const gemm_target *target, const gemm_duty duty,
                          const gemm_errand *errand) {
    const int64_t depth = strip->depth, stored_rows = strip->rows, row_stride = target->row_stride;
    const int64_t from_stride = duty == GEMM_PLAIN ? 0 : errand->from.row_stride;
    const bool accumulate = target->accumulate, has_bias = strip->has_bias;
    of_real *const corner = target->c;
    const of_real *a[GEMM_ROWS];
    GEMM_UNROLL for (int r = 0; r < rows; r++) a[r] = strip->a[r];
    for (int64_t panel = 0; panel < panels; panel++) {
        const int64_t column = panel * GEMM_COLUMNS;
        of_vec sums[GEMM_ROWS][GEMM_VECTORS];
        GEMM_UNROLL for (int r = 0; r < rows; r++) {
            GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = v_splat(0);
        }
        int64_t k = 0;
        if (duty == GEMM_PACKING) {
            const of_real *from = errand->from.corner + column;
            for (; k < depth; k++, b += GEMM_COLUMNS) {
                gemm_copy_panel_row(b, from + k * from_stride, GEMM_COLUMNS * OF_REAL_BYTES);
                gemm_step(rows, vectors, sums, a, k, b);
            }
        }
        if (duty == GEMM_LOOKING_AHEAD) {
            GEMM_UNROLL for (int r = 0; r < rows; r++) {
                GEMM_UNROLL for (int v = GEMM_LINE; v <= GEMM_COLUMNS; v += GEMM_LINE)
                    GEMM_PREFETCH(corner, (r * row_stride + column + v - 1) * OF_REAL_BYTES);
            }
            if (errand->rows && panel < errand->panels) {
                const of_real *from = errand->from.corner + column;
                of_real *to = errand->to + panel * errand->panel_stride;
                const int64_t end = 4 * errand->rows;
                const int64_t ahead =
                    panel + 1 < errand->panels ? GEMM_COLUMNS : errand->rows * from_stride - column;
                for (int64_t at = 0; k < end; k += 4, at += from_stride, to += GEMM_COLUMNS) {
                    gemm_copy_panel_row(to, from + at, ahead * OF_REAL_BYTES);
                    GEMM_UNROLL for (int i = 0; i < 4; i++, b += GEMM_COLUMNS)
                        gemm_step(rows, vectors, sums, a, k + i, b);
                }
            }
        }
        if (duty == GEMM_LOOKING_AHEAD && panel < GEMM_ROWS / GEMM_FETCHED_ROWS) {
            const of_real *const *own = strip->a + panel * GEMM_FETCHED_ROWS;
            uintptr_t next[GEMM_FETCHED_ROWS];
            GEMM_UNROLL for (int r = 0; r < GEMM_FETCHED_ROWS; r++) next[r] =
                (uintptr_t)own[r] + (uintptr_t)strip->next_bytes;
            for (; k + 4 <= depth; k += 4) {
                GEMM_UNROLL for (int r = 0; r < GEMM_FETCHED_ROWS; r++)
                    GEMM_PREFETCH_TO_L2(next[r], k * OF_REAL_BYTES);
                GEMM_UNROLL for (int i = 0; i < 4; i++, b += GEMM_COLUMNS)
                    gemm_step(rows, vectors, sums, a, k + i, b);
            }
        }
        for (; OF_IS_FLOAT && vectors == GEMM_VECTORS && k + 4 <= depth; k += 4) {
            GEMM_UNROLL for (int i = 0; i < 4; i++, b += GEMM_COLUMNS)
                gemm_step(rows, vectors, sums, a, k + i, b);
        }
        for (; k < depth; k++, b += GEMM_COLUMNS) gemm_step(rows, vectors, sums, a, k, b);
        if (has_bias) {
            GEMM_UNROLL for (int r = 0; r < rows; r++) {
                GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] =
                    v_add(sums[r][v], v_splat(strip->bias[r]));
            }
        }
        of_real *c = corner + column;
        GEMM_UNROLL for (int r = 0; r < rows; r++) {
            if (r && r >= stored_rows) break;
            if (r) c += row_stride;
            if (accumulate) {
                GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] =
                    v_add(sums[r][v], v_load(c + v * OF_LANES));
            }
            GEMM_UNROLL for (int v = 0; v < vectors; v++) v_store(c + v * OF_LANES, sums[r][v]);
        }
    }
}

/* Multiplies a strip by the first `vectors` vectors of each of `panels` panels. */
GEMM_OUTLINE void gemm_run_tiles(const gemm_strip *strip, of_real *b, int64_t panels,
                                 int64_t vectors, const gemm_target *target) {
    bool is_short = OF_IS_FLOAT && strip->rows <= GEMM_SHORT_ROWS;
    if (vectors == GEMM_VECTORS) {
        if (is_short)
            gemm_tiles(GEMM_SHORT_ROWS, GEMM_VECTORS, strip, b, panels, target, GEMM_PLAIN, NULL);
        else gemm_tiles(GEMM_ROWS, GEMM_VECTORS, strip, b, panels, target, GEMM_PLAIN, NULL);
#if OF_VECTOR_REGISTERS > 16
    } else if (vectors == 3) {
        gemm_tiles(GEMM_ROWS, 3, strip, b, panels, target, GEMM_PLAIN, NULL);
    } else if (vectors == 2) {
        gemm_tiles(GEMM_ROWS, 2, strip, b, panels, target, GEMM_PLAIN, NULL);
#endif
    } else {
        gemm_tiles(GEMM_ROWS, 1, strip, b, panels, target, GEMM_PLAIN, NULL);
    }
}

/* The same for whole panels, which it packs as it goes. */
GEMM_OUTLINE void gemm_run_packing_tiles(const gemm_strip *strip, of_real *b, int64_t panels,
                                         const gemm_target *target, gemm_unpacked from) {
    gemm_tiles(GEMM_ROWS, GEMM_VECTORS, strip, b, panels, target, GEMM_PACKING,
               &(gemm_errand){.from = from});
}

/* The same for whole panels, with an errand of at most a quarter as many rows as the depth. */
GEMM_OUTLINE void gemm_run_tiles_looking_ahead(const gemm_strip *strip, of_real *b, int64_t panels,
                                               const gemm_target *target,
                                               const gemm_errand *errand) {
    gemm_tiles(GEMM_ROWS, GEMM_VECTORS, strip, b, panels, target, GEMM_LOOKING_AHEAD, errand);
}

/* Multiplies a strip by one dense column, with the lanes along the depth. */
GEMM_OUTLINE void gemm_run_dots(const gemm_strip *strip, const of_real *column,
                                const gemm_target *target) {
    const int64_t depth = strip->depth, whole = depth - depth % OF_LANES;
    of_vec sums[GEMM_ROWS];
    of_real totals[GEMM_ROWS];
    GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) sums[r] = v_splat(0);
    for (int64_t k = 0; k < whole; k += OF_LANES) {
        of_vec right = v_load(column + k);
        GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) sums[r] =
            gemm_fma(right, v_load(strip->a[r] + k), sums[r]);
    }
    GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) totals[r] = gemm_sum_lanes(sums[r]);
    for (int64_t r = 0; r < strip->rows; r++) {
        of_real total = totals[r];
        of_real *c = target->c + r * target->row_stride;
        for (int64_t k = whole; k < depth; k++)
            total = gemm_add(total, gemm_mul(strip->a[r][k], column[k]));
        total = gemm_add(total, strip->bias[r]);
        *c = target->accumulate ? gemm_add(total, *c) : total;
    }
}

#endif
