/* The packed weights of a product. runner/backends/cpu/weights.py packs them.
 *
 * They are [depth block][panel][step][GEMM_COLUMNS], the last panel completed with zeros. A step is
 * one word of the input: a float32, 2 bfloat16 or 4 bytes. The tables for quantized weights are
 * [depth block][panel][group][GEMM_COLUMNS], so they stream too. A group is a run if there are
 * several in a block, and otherwise a block. */
#ifndef OF_PANELS_H
#define OF_PANELS_H

#include "gemm_dot.h"
#include "rows.h"

#define PANELS_OF_BYTES (OF_SIZE_OF(ROWS_INPUT) == 1)

/* All but the first are widened as they are used; see widening.h. */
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
    of_dtype rounded_to;   /* each level, once it is scaled */
} panels;

enum { PANELS_ARGUMENTS = 8 };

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
                    panels_table(&args[6]),
                    (of_dtype)args[7].as.integer};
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
    const int64_t groups = panels_groups(p, of_min(p->block_depth, p->depth - k));
    return k / p->group_depth * p->width + column * groups;
}

#endif
