/* The packed weights of a product, and how a block of them becomes the panels that tiles read.
 * runner/backends/cpu/weights.py packs them.
 *
 * They are [depth block][panel][step][GEMM_COLUMNS], the last panel completed with zeros. A step is
 * one word of the input: a float32, 2 bfloat16 or 4 bytes. The tables for quantized weights are
 * [panel][group][GEMM_COLUMNS], where a group is a run if there are several in a block, and
 * otherwise a block. */
#ifndef OF_PANELS_H
#define OF_PANELS_H

#include "gemm_dot.h"
#include "narrow.h"
#include "rows.h"

#define PANELS_OF_BYTES (OF_SIZE_OF(ROWS_INPUT) == 1)

/* All but the first are widened a block at a time, and only into the cache. */
typedef enum {
    PANELS_READY,
    PANELS_FLOAT16,
    PANELS_BFLOAT16,
    PANELS_INT8,
    PANELS_NIBBLES /* unsigned; each byte has a step in its low half, and the next in its high */
} panels_format;

typedef struct {
    panels_format format;
    const char *values;
    int64_t width, depth, block_depth, group_depth;
    const float *scales; /* NULL for float weights, and where the sums stay int32 */
    const int8_t *zeros; /* NULL if each is `zero` */
    int8_t zero;
    const int32_t *totals; /* of each group, for bytes that are ready */
} panels;

enum { PANELS_ARGUMENTS = 7, PANELS_AHEAD_BYTES = 2048 };

static inline const void *panels_table(const of_value *arg) {
    return arg->none ? NULL : arg->as.tensor->data;
}

static inline panels panels_of(const rows_problem *problem, const of_value *args) {
    return (panels){(panels_format)args[0].as.integer,
                    (const char *)problem->weights,
                    rows_packed_width(problem->columns),
                    problem->runs.count * problem->run_length,
                    args[1].as.integer,
                    args[2].as.integer,
                    panels_table(&args[3]),
                    panels_table(&args[4]),
                    (int8_t)args[5].as.integer,
                    panels_table(&args[6])};
}

/* That one column's step takes. */
static inline int64_t panels_bits(const panels *p) {
    if (p->format == PANELS_NIBBLES) return PANELS_OF_BYTES ? 16 : 4;
    return p->format == PANELS_READY ? 32 : p->format == PANELS_INT8 ? 8 : 16;
}

/* The steps that the block at `k` is stored with. */
static inline int64_t panels_steps(const panels *p, int64_t k) {
    const int64_t steps = of_min(p->block_depth, p->depth - k);
    return p->format == PANELS_NIBBLES ? steps + steps % 2 : steps;
}

static inline const char *panels_block(const panels *p, int64_t k, int64_t column) {
    return p->values + (k * p->width + column * panels_steps(p, k)) * panels_bits(p) / 8;
}

static inline int64_t panels_groups(const panels *p, int64_t steps) {
    return of_ceil_div(steps, p->group_depth);
}

/* Where a panel's entries for the block at `k` begin, in each table. */
static inline int64_t panels_entry(const panels *p, int64_t k, int64_t column) {
    return column * panels_groups(p, p->depth) + k / p->group_depth * GEMM_COLUMNS;
}

OF_INLINE of_mask panels_zeros(const panels *p, int64_t entry) {
    return p->zeros ? v_widen_int8(p->zeros + entry) : (of_mask){0} + p->zero;
}

OF_INLINE void panels_fetch(const char *from, const int bytes) {
    GEMM_UNROLL for (int line = 0; line < bytes; line += 64)
        GEMM_PREFETCH(from, PANELS_AHEAD_BYTES + line);
}

#if PANELS_OF_BYTES

/* One panel of nibbles becomes signed bytes, and each group's total is found on the way. */
static void panels_widen(const panels *p, int64_t k, int64_t column, float *to, int32_t *totals) {
    typedef uint8_t bytes __attribute__((vector_size(OF_VECTOR_BYTES)));
    const float *from = (const float *)panels_block(p, k, column);
    const int64_t steps = panels_steps(p, k), depth = of_min(steps, p->depth - k);
    static const uint32_t ones = 0x01010101;
    const of_real *const a[] = {(const of_real *)&ones};
    for (int64_t done = 0, entry = panels_entry(p, k, column); done < steps;
         entry += GEMM_COLUMNS, totals += GEMM_COLUMNS) {
        bytes zeros[GEMM_VECTORS];
        gemm_words sums[1][GEMM_VECTORS] = {{{0}}};
        GEMM_UNROLL for (int v = 0; v < GEMM_VECTORS; v++) zeros[v] =
            (bytes)(((gemm_words)panels_zeros(p, entry + v * OF_LANES) & 255) * 0x01010101u);
        for (const int64_t end = of_min(done + p->group_depth, steps); done < end;
             done += 2, from += GEMM_COLUMNS, to += 2 * GEMM_COLUMNS) {
            panels_fetch((const char *)from, GEMM_COLUMNS * 4);
            GEMM_UNROLL for (int v = 0; v < GEMM_VECTORS; v++) {
                const gemm_words both = gemm_load_words(from + v * OF_LANES);
                const bytes low = (bytes)(both & 0x0f0f0f0fu) - zeros[v];
                const bytes high = (bytes)(both >> 4 & 0x0f0f0f0fu) - zeros[v];
                v_store(to + v * OF_LANES, (of_vec)low);
                v_store(to + GEMM_COLUMNS + v * OF_LANES, (of_vec)high);
            }
            gemm_dot_step(GEMM_BYTES, 1, GEMM_VECTORS, sums, a, 0, to);
            if (done + 1 < depth)
                gemm_dot_step(GEMM_BYTES, 1, GEMM_VECTORS, sums, a, 0, to + GEMM_COLUMNS);
        }
        memcpy(totals, sums, sizeof sums);
    }
}

#else

OF_INLINE void panels_widen_levels(const bool are_nibbles, const panels *p, int64_t k,
                                   int64_t column, float *to) {
    const char *from = panels_block(p, k, column);
    const int64_t steps = panels_steps(p, k);
    for (int64_t done = 0, entry = panels_entry(p, k, column); done < steps;
         entry += GEMM_COLUMNS) {
        of_vec zeros[GEMM_VECTORS], scales[GEMM_VECTORS];
        GEMM_UNROLL for (int v = 0; v < GEMM_VECTORS; v++) {
            zeros[v] = v_real_of(panels_zeros(p, entry + v * OF_LANES));
            scales[v] = v_load(p->scales + entry + v * OF_LANES);
        }
        for (const int64_t end = of_min(done + p->group_depth, steps); done < end;
             done += 1 + are_nibbles, from += GEMM_COLUMNS, to += GEMM_COLUMNS << are_nibbles) {
            panels_fetch(from, GEMM_COLUMNS);
            GEMM_UNROLL for (int v = 0; v < GEMM_VECTORS; v++) {
                const of_mask both = v_widen_int8((const int8_t *)from + v * OF_LANES);
                const of_vec low = v_real_of(are_nibbles ? both & 15 : both);
                v_store(to + v * OF_LANES, (low - zeros[v]) * scales[v]);
                if (are_nibbles)
                    v_store(to + GEMM_COLUMNS + v * OF_LANES,
                            (v_real_of(both >> 4 & 15) - zeros[v]) * scales[v]);
            }
        }
    }
}

OF_INLINE void panels_widen_floats(of_vec (*load)(const uint16_t *), const panels *p, int64_t k,
                                   int64_t column, float *to) {
    const uint16_t *from = (const uint16_t *)panels_block(p, k, column);
    for (int64_t left = panels_steps(p, k); left; left--) {
        panels_fetch((const char *)from, GEMM_COLUMNS * 2);
        GEMM_UNROLL for (int v = 0; v < GEMM_COLUMNS; v += OF_LANES)
            v_store(to + v, load(from + v));
        from += GEMM_COLUMNS, to += GEMM_COLUMNS;
    }
}

/* One panel becomes float32. */
static void panels_widen(const panels *p, int64_t k, int64_t column, float *to, int32_t *totals) {
    (void)totals;
    if (ROWS_INPUT != OF_FLOAT32) return;
    if (p->format == PANELS_NIBBLES) panels_widen_levels(true, p, k, column, to);
    else if (p->format == PANELS_INT8) panels_widen_levels(false, p, k, column, to);
    else if (p->format == PANELS_FLOAT16) panels_widen_floats(v_load_float16, p, k, column, to);
    else panels_widen_floats(v_load_bfloat16, p, k, column, to);
}

#endif
#endif
