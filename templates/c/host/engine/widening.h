/* Reads a panel of weights that are narrower than the input. With `rows` of 0 it is widened into
 * the cache, for many strips. Otherwise it is widened in registers, and multiplies so many rows. */
#ifndef OF_WIDENING_H
#define OF_WIDENING_H

#include "gemm_tile.h"
#include "narrow.h"
#include "panels.h"

enum { WIDENING_ROWS = 4, WIDENING_AHEAD_BYTES = 1024 };

typedef struct {
    const panels *weights;
    int64_t k, column;
    float *to;                     /* the widened panel, or the first row's sums */
    int32_t *totals;               /* of each group of a widened panel of bytes */
    const float *a[WIDENING_ROWS]; /* from the block's first step on */
    const int32_t *negated_zeros;  /* for bytes, each row's */
    int64_t row_stride, stored_rows;
} widening;

OF_INLINE of_mask widening_zeros(const panels *p, int64_t entry) {
    return p->zeros ? v_widen_int8(p->zeros + entry) : (of_mask){0} + p->zero;
}

OF_INLINE void widening_fetch(const char *from, const int bytes) {
    GEMM_UNROLL for (int line = 0; line < bytes; line += 64)
        GEMM_PREFETCH_TO_L2(from, WIDENING_AHEAD_BYTES + line);
}

OF_INLINE void widening_fetch_scales(const panels *p, int64_t entry) {
    GEMM_UNROLL for (int j = 0; j < GEMM_COLUMNS; j += GEMM_LINE)
        GEMM_PREFETCH(p->scales, (entry + j) * OF_REAL_BYTES + WIDENING_AHEAD_BYTES / 2);
}

#if PANELS_OF_BYTES

/* One half of a row of nibbles, as signed bytes. */
OF_INLINE void widening_step(const int rows, const int half, const widening *w, const float *from,
                             int64_t step, const gemm_words *zeros, gemm_words *totals,
                             gemm_words sums[][GEMM_VECTORS]) {
    typedef uint8_t bytes __attribute__((vector_size(OF_VECTOR_BYTES)));
    const gemm_kind kind = gemm_byte_kind(ROWS_INPUT);
    const gemm_words ones = (gemm_words){0} + 0x01010101u;
    GEMM_UNROLL for (int v = 0; v < GEMM_VECTORS; v++) {
        const gemm_words nibbles = gemm_load_words(from + v * OF_LANES) >> 4 * half & 0x0f0f0f0fu;
        const gemm_words words = (gemm_words)((bytes)nibbles - (bytes)zeros[v]);
        if (!rows) v_store(w->to + step * GEMM_COLUMNS + v * OF_LANES, (of_vec)words);
        GEMM_UNROLL for (int phase = 0; phase < gemm_phases(kind); phase++) {
            const gemm_words right = gemm_phase(kind, phase, false, words);
            totals[v] = gemm_dot(kind, totals[v], gemm_phase(GEMM_BYTES, phase, true, ones), right);
            GEMM_UNROLL for (int r = 0; r < rows; r++) sums[r][v] =
                gemm_dot(kind, sums[r][v],
                         gemm_phase(kind, phase, true, gemm_splat_word(w->a[r] + step)), right);
        }
    }
}

OF_INLINE void widening_run(const int rows, const widening given) {
    const widening *w = &given;
    const panels *p = w->weights;
    const float *from = (const float *)panels_block(p, w->k, w->column);
    const int64_t depth = of_min(p->block_depth, p->depth - w->k),
                  first = panels_entry(p, w->k, w->column);
    for (int64_t step = 0, entry = first; step < depth; entry += GEMM_COLUMNS) {
        gemm_words zeros[GEMM_VECTORS], totals[GEMM_VECTORS], sums[WIDENING_ROWS][GEMM_VECTORS];
        GEMM_UNROLL for (int v = 0; v < GEMM_VECTORS; v++) {
            const gemm_words zero = (gemm_words)widening_zeros(p, entry + v * OF_LANES) & 255;
            zeros[v] = zero | zero << 8, zeros[v] |= zeros[v] << 16, totals[v] = (gemm_words){0};
            GEMM_UNROLL for (int r = 0; r < rows; r++) sums[r][v] = (gemm_words){0};
        }
        const bool accumulate = w->k || step;
        if (p->scales) widening_fetch_scales(p, entry);
        for (const int64_t end = of_min(step + p->group_depth, depth); step < end;
             step += 2, from += GEMM_COLUMNS) {
            widening_fetch((const char *)from, GEMM_COLUMNS * 4);
            widening_step(rows, 0, w, from, step, zeros, totals, sums);
            if (step + 1 < end) widening_step(rows, 1, w, from, step + 1, zeros, totals, sums);
        }
        GEMM_UNROLL for (int v = 0; v < GEMM_VECTORS; v++) {
            if (!rows)
                v_store((float *)w->totals + (entry - first) + v * OF_LANES, (of_vec)totals[v]);
            GEMM_UNROLL for (int r = 0; r < rows; r++) {
                if (r && r >= w->stored_rows) break;
                float *c = w->to + r * w->row_stride + v * OF_LANES;
                const gemm_words sum = sums[r][v] + totals[v] * (uint32_t)w->negated_zeros[r];
                const of_vec old = accumulate ? v_load(c) : v_splat(0);
                v_store(c, p->scales ? gemm_fma(v_real_of((of_mask)sum),
                                                v_load(p->scales + entry + v * OF_LANES), old)
                                     : (of_vec)(sum + (gemm_words)old));
            }
        }
    }
}

#else

OF_INLINE void widening_step(const int rows, const panels_format format, const int half,
                             const widening *w, const char *from, int64_t step, const of_vec *zeros,
                             const of_vec *scales, of_vec sums[][GEMM_VECTORS]) {
    GEMM_UNROLL for (int v = 0; v < GEMM_VECTORS; v++) {
        of_vec right;
        if (format == PANELS_FLOAT16) right = v_load_float16((const uint16_t *)from + v * OF_LANES);
        else if (format == PANELS_BFLOAT16)
            right = v_load_bfloat16((const uint16_t *)from + v * OF_LANES);
        else if (format == PANELS_INT8) right = v_load_int8((const int8_t *)from + v * OF_LANES);
        else {
            const of_mask both = v_widen_uint8((const uint8_t *)from + v * OF_LANES);
            right = v_real_of(half ? both >> 4 : both & 15);
        }
        if (format >= PANELS_INT8) right = (right - zeros[v]) * scales[v];
        if (!rows) v_store(w->to + step * GEMM_COLUMNS + v * OF_LANES, right);
        GEMM_UNROLL for (int r = 0; r < rows; r++) sums[r][v] =
            gemm_fma(right, v_splat(w->a[r][step]), sums[r][v]);
    }
}

OF_INLINE void widening_run_format(const int rows, const panels_format format, const widening *w) {
    const panels *p = w->weights;
    const char *from = panels_block(p, w->k, w->column);
    const int64_t depth = of_min(p->block_depth, p->depth - w->k);
    const int row_bytes = format >= PANELS_INT8 ? GEMM_COLUMNS : 2 * GEMM_COLUMNS;
    const bool are_nibbles = format == PANELS_NIBBLES;
    of_vec sums[WIDENING_ROWS][GEMM_VECTORS], zeros[GEMM_VECTORS], scales[GEMM_VECTORS];
    gemm_clear_tile(rows, GEMM_VECTORS, sums);
    for (int64_t step = 0, entry = panels_entry(p, w->k, w->column); step < depth;
         entry += GEMM_COLUMNS) {
        GEMM_UNROLL for (int v = 0; v < GEMM_VECTORS; v++) {
            zeros[v] = v_real_of(widening_zeros(p, entry + v * OF_LANES));
            scales[v] =
                format >= PANELS_INT8 ? v_load(p->scales + entry + v * OF_LANES) : v_splat(1);
        }
        if (format >= PANELS_INT8) widening_fetch_scales(p, entry);
        for (const int64_t end = of_min(step + p->group_depth, depth); step < end;
             step += 1 + are_nibbles, from += row_bytes) {
            widening_fetch(from, row_bytes);
            widening_step(rows, format, 0, w, from, step, zeros, scales, sums);
            if (are_nibbles && step + 1 < end)
                widening_step(rows, format, 1, w, from, step + 1, zeros, scales, sums);
        }
    }
    gemm_store_tile(rows, GEMM_VECTORS, sums, w->stored_rows, w->to, w->row_stride, w->k > 0);
}

OF_INLINE void widening_run(const int rows, const widening w) {
    const panels_format format = ROWS_INPUT == OF_FLOAT32 ? w.weights->format : PANELS_READY;
    if (format == PANELS_NIBBLES) widening_run_format(rows, PANELS_NIBBLES, &w);
    if (format == PANELS_INT8) widening_run_format(rows, PANELS_INT8, &w);
    if (format == PANELS_FLOAT16) widening_run_format(rows, PANELS_FLOAT16, &w);
    if (format == PANELS_BFLOAT16) widening_run_format(rows, PANELS_BFLOAT16, &w);
}

#endif

/* Of a widened panel whose levels stand for 16-bit floats. */
static inline void widening_round(const widening *w) {
    const panels *p = w->weights;
    const float *end = w->to + of_min(p->block_depth, p->depth - w->k) * GEMM_COLUMNS;
    for (float *to = w->to; to < end; to += OF_LANES)
        v_store(to, p->rounded_to == OF_FLOAT16 ? v_round_to_float16(v_load(to))
                                                : v_round_to_bfloat16(v_load(to)));
}

/* `stored_rows` is 0 to widen the panel. */
GEMM_OUTLINE void widening_run_panel(const widening *w) {
    if (w->stored_rows == 0) widening_run(0, *w);
    else if (w->stored_rows == 1) widening_run(1, *w);
    else widening_run(WIDENING_ROWS, *w);
    if (ROWS_INPUT == OF_FLOAT32 && w->weights->rounded_to != OF_FLOAT32) widening_round(w);
}

#endif
