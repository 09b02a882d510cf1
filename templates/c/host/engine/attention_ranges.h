/* The range of a mask or a bias in each block of scores. Heads that share it share that work. */
#ifndef OF_ATTENTION_RANGES_H
#define OF_ATTENTION_RANGES_H

#include "attention_job.h"

_Static_assert(PANEL_QUERIES <= BLOCK_KEYS, "the first and last rows of a shifted mask must meet");

enum { RANGE_BLOCKS = 16 }; /* side by side, so that memory is read in long runs */

typedef struct {
    of_tensor distinct; /* the operand, with one element of each dim that it is broadcast along */
    int64_t rows, columns, panels, blocks, count;
    range *ranges; /* [heads, panels, blocks] */
} range_table;

GEMM_SETUP range_table range_table_of(const of_tensor *t) {
    range_table table = {.distinct = *t};
    int64_t *shape = table.distinct.shape;
    for (int64_t d = 0; d < t->rank; d++) shape[d] = t->strides[d] ? shape[d] : 1;
    table.rows = shape[t->rank - 2], table.columns = shape[t->rank - 1];
    table.panels = of_ceil_div(table.rows, PANEL_QUERIES);
    table.blocks = of_ceil_div(table.columns, BLOCK_KEYS);
    const int64_t heads = of_numel(&table.distinct) / (table.rows * table.columns);
    table.count = heads * table.panels * table.blocks;
    return table;
}

/* The ranges of one panel's blocks, or the only one if the operand is the same for all keys. */
static const range *ranges_of(const of_tensor *t, const range *all, int64_t head, int64_t panel) {
    const int64_t *shape = t->shape + t->rank - 2, *strides = t->strides + t->rank - 2;
    int64_t place = strides[1] ? of_ceil_div(shape[1], BLOCK_KEYS) : 1;
    if (strides[0]) all += panel * place, place *= of_ceil_div(shape[0], PANEL_QUERIES);
    for (int64_t d = t->rank - 3; d >= 0; head /= t->shape[d--])
        if (t->strides[d]) all += head % t->shape[d] * place, place *= t->shape[d];
    return all;
}

/* Of a panel's scores in the block of keys from `first` on. `ranges` has each operand's for that
 * panel. Returns what the formula's `bound` does. */
GEMM_OUTLINE bool bound_block(const attention *a, const range *const *ranges, int64_t first,
                              range dots, range *scores, float *steady) {
    range given[1 + ATTENTION_OPERANDS];
    given[0] = dots;
    for (int64_t n = 0; n < a->operands.count; n++) {
        const of_tensor *operand = &a->operands.items[n];
        given[1 + n] = ranges[n][operand->strides[operand->rank - 1] ? first / BLOCK_KEYS : 0];
    }
    return a->formula->bound(a->uniforms, given, scores, steady);
}

/* How many keys these rows of few queries need. `beyond` gets a bound on the others' scores. */
static int64_t filled_keys(const attention *a, int64_t first, int64_t rows, float *beyond) {
    const range *ranges[ATTENTION_OPERANDS] = {0};
    float steady[ATTENTION_STEADY];
    int64_t filled = 1;
    for (int64_t head = first / a->queries; head * a->queries < first + rows; head++) {
        bool is_new = false;
        for (int64_t n = 0; n < a->operands.count; n++) {
            const range *own = ranges_of(&a->operands.items[n], a->ranges[n], head, 0);
            is_new |= own != ranges[n], ranges[n] = own;
        }
        for (int64_t end = of_ceil_div(a->keys, BLOCK_KEYS); is_new && end > filled; end--) {
            range scores;
            bound_block(a, ranges, (end - 1) * BLOCK_KEYS, RANGE_UNREAD, &scores, steady);
            if (scores.high < -0x1p100f) *beyond = fmaxf(*beyond, scores.high);
            else filled = end;
        }
    }
    return of_min(filled * BLOCK_KEYS, a->keys);
}

static void find_ranges(void *closure, int64_t index, int worker) {
    const range_table *table = closure;
    const int64_t first_row = index % table->panels * PANEL_QUERIES;
    const int64_t rows = of_min(PANEL_QUERIES, table->rows - first_row);
    const matrix panel = matrix_of(&table->distinct, index / table->panels, first_row);
    const bool is_shifted = panel.row_bytes == -panel.step * of_item_size(panel.dtype);
    _Alignas(64) float line[RANGE_BLOCKS * BLOCK_KEYS];
    (void)worker;
    for (int64_t first = 0; first < table->blocks; first += RANGE_BLOCKS) {
        const int64_t blocks = of_min(RANGE_BLOCKS, table->blocks - first);
        const int64_t count = of_min(blocks * BLOCK_KEYS, table->columns - first * BLOCK_KEYS);
        of_vec lows[RANGE_BLOCKS], highs[RANGE_BLOCKS];
        for (int b = 0; b < blocks; b++) lows[b] = v_splat(INFINITY), highs[b] = -lows[b];
        /* Where each row is the one before shifted by one, the first and the last have it all. */
        const int64_t hop = is_shifted && count % BLOCK_KEYS == 0 ? of_max(rows - 1, 1) : 1;
        for (int64_t row = 0; row < rows; row += hop) {
            read_rows(line, matrix_from(panel, row, first * BLOCK_KEYS), 1, count, 1);
            for (int64_t j = count; j < blocks * BLOCK_KEYS; j++) line[j] = line[count - 1];
            for (int b = 0; b < blocks; b++) {
                GEMM_UNROLL for (int j = 0; j < BLOCK_KEYS; j += OF_LANES) {
                    const of_vec x = v_load(line + b * BLOCK_KEYS + j);
                    lows[b] = v_at_most(lows[b], x), highs[b] = v_max(highs[b], x);
                }
            }
        }
        for (int b = 0; b < blocks; b++) {
            const float high = largest_lane(highs[b]);
            table->ranges[index * table->blocks + first + b] =
                isnan(high) ? RANGE_UNKNOWN : (range){-largest_lane(-lows[b]), high};
        }
    }
}

#endif
