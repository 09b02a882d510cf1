/* The innermost loops of a matrix product: a register tile, and dot products of a few rows. */
#ifndef OF_GEMM_TILE_H
#define OF_GEMM_TILE_H

#include "gemm_source.h"

/* Panels that were packed beforehand are far away, so tiles fetch the next ones as they go. */
typedef struct {
    uintptr_t ahead, pace;            /* this many bytes are fetched for every four steps */
    uintptr_t aside, aside_row_bytes; /* an operand of the epilogue to fetch too, if not 0 */
    const gemm_span *runs, *runs_end; /* for GEMM_BY_RUNS: the dense pieces of each row */
    const uint16_t *order;            /* for GEMM_SHUFFLED: the element of a row at each step */
} gemm_stream;

/* The pace at which so many strips fetch as much as each of them reads. */
static inline uintptr_t gemm_pace(int64_t strips) {
    return (uintptr_t)of_ceil_div(4 * GEMM_COLUMNS * OF_REAL_BYTES, of_max(strips, 4));
}

/* Up to GEMM_ROWS rows of the left operand. The slots past `rows` repeat a real row. */
typedef struct {
    const of_real *a[GEMM_ROWS]; /* each dense and `depth` long, unless there are runs */
    of_real bias[GEMM_ROWS];     /* added last: a large one would round every small term */
    bool has_bias;
    int64_t rows, depth;
    int64_t next_bytes; /* from each row to its like in the next strip */
    gemm_stream *stream;
    uint16_t *halves; /* for GEMM_ROUNDING: where the sums go instead of the target */
    int64_t halves_stride;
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

/* How a tile walks the depth, and what it does on the side to hide the wait for memory. */
typedef enum {
    GEMM_PLAIN,
    GEMM_PACKING,       /* its own panels */
    GEMM_LOOKING_AHEAD, /* it packs the next block, and fetches the next strip */
    GEMM_ROUNDING,      /* to float16, as it stores */
    GEMM_BY_RUNS,
    GEMM_SHUFFLED /* in a given order, adding to the target after each short block */
} gemm_duty;

enum { GEMM_SHUFFLED_BLOCK = 16 };

OF_INLINE void gemm_fetch_tile(const int rows, const int vectors, uintptr_t at,
                               uintptr_t row_bytes) {
    GEMM_UNROLL for (int r = 0; r < rows; r++, at += row_bytes) {
        GEMM_UNROLL for (int v = 0; v < vectors * OF_LANES; v += GEMM_LINE)
            GEMM_PREFETCH(at, v * OF_REAL_BYTES);
    }
}

/* Takes the steps from `k` up to `end`, and returns the rest of the panel. */
OF_INLINE of_real *gemm_stream_steps(const int rows, const int vectors, const gemm_duty duty,
                                     of_vec sums[][GEMM_VECTORS], const of_real *const *a,
                                     of_real *b, int64_t k, int64_t end, gemm_stream *stream) {
    for (; k < end - 3; k += 4, stream->ahead += stream->pace) {
        GEMM_UNROLL for (int line = 0; line < GEMM_COLUMNS; line += GEMM_LINE)
            GEMM_PREFETCH_TO_L2(stream->ahead, line * OF_REAL_BYTES);
        GEMM_UNROLL for (int i = 0; i < 4; i++, b += GEMM_COLUMNS) gemm_step(
            rows, vectors, sums, a, duty == GEMM_SHUFFLED ? stream->order[k + i] : k + i, b);
    }
    for (; k < end; k++, b += GEMM_COLUMNS)
        gemm_step(rows, vectors, sums, a, duty == GEMM_SHUFFLED ? stream->order[k] : k, b);
    return b;
}

OF_INLINE void gemm_store_tile(const int rows, const int vectors, of_vec sums[][GEMM_VECTORS],
                               int64_t stored_rows, of_real *c, int64_t row_stride,
                               bool accumulate) {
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

#if GEMM_TUNED_FLOAT32 && defined(GEMM_STORE_FLOAT16)
OF_INLINE void gemm_round_tile(const int rows, const int vectors, of_vec sums[][GEMM_VECTORS],
                               int64_t stored_rows, uint16_t *to, int64_t row_stride) {
    GEMM_UNROLL for (int r = 0; r < rows; r++) {
        if (r && r >= stored_rows) break;
        if (r) to += row_stride;
        GEMM_UNROLL for (int v = 0; v < vectors; v++)
            GEMM_STORE_FLOAT16(to + v * OF_LANES, sums[r][v]);
    }
}
#endif

OF_INLINE void gemm_clear_tile(const int rows, const int vectors, of_vec sums[][GEMM_VECTORS]) {
    GEMM_UNROLL for (int r = 0; r < rows; r++) {
        GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = v_splat(0);
    }
}

/* Multiplies by one panel that was packed beforehand, and returns the next. */
OF_INLINE of_real *gemm_stream_tile(const int rows, const int vectors, const gemm_duty duty,
                                    const gemm_strip *strip, const of_real *const *a, of_real *b,
                                    const gemm_target *target, int64_t column) {
    gemm_stream stream = *strip->stream; /* a copy stays in registers */
    of_vec sums[GEMM_ROWS][GEMM_VECTORS];
    for (int64_t k = 0; duty == GEMM_SHUFFLED && k < strip->depth; k += GEMM_SHUFFLED_BLOCK) {
        const int64_t end = of_min(k + GEMM_SHUFFLED_BLOCK, strip->depth);
        gemm_clear_tile(rows, vectors, sums);
        b = gemm_stream_steps(rows, vectors, duty, sums, a, b, k, end, &stream);
        gemm_store_tile(rows, vectors, sums, strip->rows, target->c + column, target->row_stride,
                        k > 0);
    }
    if (duty == GEMM_BY_RUNS) {
        if (stream.aside) {
            gemm_fetch_tile(rows, vectors, stream.aside, stream.aside_row_bytes);
            strip->stream->aside += GEMM_COLUMNS * OF_REAL_BYTES;
        }
        gemm_clear_tile(rows, vectors, sums);
        for (const gemm_span *run = stream.runs; run < stream.runs_end; run++)
            b = gemm_stream_steps(rows, vectors, duty, sums, a, b, run->first,
                                  run->first + run->count, &stream);
        gemm_store_tile(rows, vectors, sums, strip->rows, target->c + column, target->row_stride,
                        target->accumulate);
    }
    strip->stream->ahead = stream.ahead;
    return b;
}

/* A panel is `depth` rows of GEMM_COLUMNS elements. Only the widest tiles are worth unrolling. */
OF_INLINE void gemm_tiles(const int rows, const int vectors, const gemm_strip *strip, of_real *b,
                          int64_t panels, const gemm_target *target, const gemm_duty duty,
                          const gemm_errand *errand) {
    const int64_t depth = strip->depth, stored_rows = strip->rows, row_stride = target->row_stride;
    const int64_t from_stride = errand ? errand->from.row_stride : 0;
    const bool accumulate = target->accumulate, has_bias = strip->has_bias;
    of_real *const corner = target->c;
    const of_real *a[GEMM_ROWS];
    GEMM_UNROLL for (int r = 0; r < rows; r++) a[r] = strip->a[r];
    for (int64_t panel = 0; panel < panels; panel++) {
        const int64_t column = panel * GEMM_COLUMNS;
        if (GEMM_TUNED_FLOAT32 && duty >= GEMM_BY_RUNS) {
            b = gemm_stream_tile(rows, vectors, duty, strip, a, b, target, column);
            continue;
        }
        of_vec sums[GEMM_ROWS][GEMM_VECTORS];
        gemm_clear_tile(rows, vectors, sums);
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
#if GEMM_TUNED_FLOAT32 && defined(GEMM_STORE_FLOAT16)
        if (duty == GEMM_ROUNDING) {
            gemm_round_tile(rows, vectors, sums, stored_rows, strip->halves + column,
                            strip->halves_stride);
            continue;
        }
#endif
        gemm_store_tile(rows, vectors, sums, stored_rows, corner + column, row_stride, accumulate);
    }
}

/* A micro-kernel multiplies a strip by the first `vectors` vectors of each of `panels` panels. */
typedef void gemm_microkernel(const gemm_strip *strip, of_real *b, int64_t panels, int64_t vectors,
                              const gemm_target *target);

/* The body of one. Strips that stream are cut evenly, so they have more heights. */
OF_INLINE void gemm_choose_tiles(const gemm_duty duty, const gemm_strip *strip, of_real *b,
                                 int64_t panels, int64_t vectors, const gemm_target *target) {
#define GEMM_TILES(rows, vectors) gemm_tiles(rows, vectors, strip, b, panels, target, duty, NULL)
    if (vectors == GEMM_VECTORS) {
        if (duty == GEMM_BY_RUNS && strip->rows == 1) GEMM_TILES(1, GEMM_VECTORS);
        else if (duty >= GEMM_BY_RUNS && strip->rows == 5) GEMM_TILES(5, GEMM_VECTORS);
        else if (OF_IS_FLOAT && strip->rows <= GEMM_SHORT_ROWS)
            GEMM_TILES(GEMM_SHORT_ROWS, GEMM_VECTORS);
        else GEMM_TILES(GEMM_ROWS, GEMM_VECTORS);
#if OF_VECTOR_REGISTERS > 16
    } else if (vectors == 3) {
        GEMM_TILES(GEMM_ROWS, 3);
    } else if (vectors == 2) {
        GEMM_TILES(GEMM_ROWS, 2);
#endif
    } else {
        GEMM_TILES(GEMM_ROWS, 1);
    }
#undef GEMM_TILES
}

/* Multiplies a strip by `columns` packed columns. The last panel, when its last vector is partial,
 * goes through a tile on the stack. */
static inline void gemm_run_strip(gemm_microkernel *kernel, const gemm_strip *strip, of_real *b,
                                  int64_t columns, gemm_target target) {
    const int64_t rest = columns % GEMM_COLUMNS, whole = columns - rest;
    if (whole) kernel(strip, b, whole / GEMM_COLUMNS, GEMM_VECTORS, &target);
    if (!rest) return;
    b += whole * strip->depth, target.c += whole;
    if (rest % OF_LANES == 0) {
        kernel(strip, b, 1, rest / OF_LANES, &target);
        return;
    }
    of_real tile[GEMM_ROWS * GEMM_COLUMNS];
    kernel(strip, b, 1, of_ceil_div(rest, OF_LANES), &(gemm_target){tile, GEMM_COLUMNS, false});
    for (int64_t r = 0; r < strip->rows; r++) {
        const of_real *sums = tile + r * GEMM_COLUMNS;
        of_real *c = target.c + r * target.row_stride;
        if (!target.accumulate) gemm_copy(c, sums, rest);
        else
            for (int64_t j = 0; j < rest; j++) c[j] = gemm_add(sums[j], c[j]);
    }
}

/* Multiplies GEMM_ROWS dense rows of `dtype` by a column, with the lanes along the depth. That is
 * whole vectors. */
OF_INLINE void gemm_dot_rows(const of_dtype dtype, of_real *totals, const void *const *rows,
                             const of_real *column, int64_t depth) {
    of_vec sums[GEMM_ROWS];
    GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) sums[r] = v_splat(0);
    for (int64_t k = 0; k < depth; k += OF_LANES) {
        const of_vec right = v_load(column + k);
        GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) sums[r] = gemm_fma(
            right, gemm_load_as(dtype, (const char *)rows[r] + k * OF_SIZE_OF(dtype)), sums[r]);
    }
    GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) totals[r] = gemm_sum_lanes(sums[r]);
}

/* Multiplies a strip by one dense column. */
GEMM_OUTLINE void gemm_run_dots(const gemm_strip *strip, const of_real *column,
                                const gemm_target *target) {
    const int64_t depth = strip->depth, whole = depth - depth % OF_LANES;
    const void *rows[GEMM_ROWS];
    of_real totals[GEMM_ROWS];
    GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) rows[r] = strip->a[r];
    gemm_dot_rows(OF_COMPUTE, totals, rows, column, whole);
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
