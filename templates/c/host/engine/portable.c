/* The routines of rows.h in plain C11, for a portable export: little code, and no scratch. They
 * take the same arguments and the same packed weights. The input of a product is float32 or bytes.
 */
#include "narrow.h"
#include "panels.h"

/* A tile of sums is on the stack, and goes to the epilogue when it is whole. */
enum { TILE_ROWS = 4, TILE_COLUMNS = 8 * GEMM_COLUMNS, WORD = PANELS_OF_BYTES ? 4 : 1 };

#if ROWS_INPUT == OF_INT8
typedef int8_t input;
#elif ROWS_INPUT == OF_UINT8
typedef uint8_t input;
#elif ROWS_INPUT == OF_FLOAT32
typedef float input;
#else
typedef uint16_t input;
#endif

/* Sums of levels wrap, as they do in the vector code. */
#if PANELS_OF_BYTES
typedef int32_t factor;
typedef uint32_t sum;
#else
typedef float factor, sum;
#endif

typedef struct {
    rows_problem problem;
    gemm_span rows, columns;
    const float *starts[TILE_ROWS]; /* the slots past the last row repeat the first */
    float sums[TILE_ROWS][TILE_COLUMNS];
} tile;

static void each_tile(const of_value *args, void (*fill)(tile *, const of_value *)) {
    tile t;
    t.problem = rows_problem_of(args);
    for (t.rows.first = 0; t.rows.first < t.problem.rows; t.rows.first += TILE_ROWS) {
        t.rows.count = of_min(TILE_ROWS, t.problem.rows - t.rows.first);
        rows_locate(t.starts, t.problem.starts, t.rows.first, t.rows.count);
        for (int r = (int)t.rows.count; r < TILE_ROWS; r++) t.starts[r] = t.starts[0];
        for (int64_t first = 0; first < t.problem.columns; first += TILE_COLUMNS) {
            t.columns = (gemm_span){first, of_min(TILE_COLUMNS, t.problem.columns - first)};
            fill(&t, args);
            rows_deliver(&t.problem, t.sums[0], TILE_COLUMNS, t.rows, t.columns);
        }
    }
}

static float widened(const void *row, of_dtype dtype, ptrdiff_t at) {
    if (dtype == OF_BFLOAT16) return v_load_bfloat16((const of_bfloat16 *)row + at);
    if (dtype == OF_FLOAT16) return v_load_float16((const of_float16 *)row + at);
    return (float)((const input *)row)[at];
}

/* The weights of one step of a panel's block. `entry` is the place of its group in the tables. */
static void read_step(factor to[WORD][GEMM_COLUMNS], const panels *p, const char *block,
                      ptrdiff_t step, ptrdiff_t entry) {
    for (int c = 0; c < GEMM_COLUMNS; c++) {
        const ptrdiff_t at = step * GEMM_COLUMNS + c;
        if (!PANELS_OF_BYTES && p->format < PANELS_INT8) {
            const of_dtype dtype = p->format == PANELS_FLOAT16 ? OF_FLOAT16 : OF_BFLOAT16;
            to[0][c] = (factor)widened(block, dtype, at);
            continue;
        }
        const int zero = p->zeros ? p->zeros[entry + c] : p->zero;
        const uint8_t *pair = (const uint8_t *)block + (step / 2 * GEMM_COLUMNS + c) * WORD;
        for (int i = 0; i < WORD; i++) {
            const int level = p->format == PANELS_NIBBLES ? pair[i] >> step % 2 * 4 & 15
                                                          : ((const int8_t *)block)[at * WORD + i];
            to[i][c] = (factor)(level - zero);
        }
#if !PANELS_OF_BYTES
        to[0][c] *= p->scales[entry + c];
        if (p->rounded_to == OF_FLOAT16) to[0][c] = v_round_to_float16(to[0][c]);
        if (p->rounded_to == OF_BFLOAT16) to[0][c] = v_round_to_bfloat16(to[0][c]);
#endif
    }
}

/* Adds the sums of a group, whose scales are NULL if there are none, to the tile's. */
static void add_group(tile *t, int column, sum sums[][GEMM_COLUMNS], const float *scales) {
    for (int r = 0; r < TILE_ROWS; r++) {
        for (int c = 0; c < GEMM_COLUMNS; c++) {
            float *to = &t->sums[r][column + c];
            if (PANELS_OF_BYTES && scales) {
                *to += (float)(int32_t)sums[r][c] * scales[c];
                continue;
            }
            sum total;
            memcpy(&total, to, sizeof total);
            total += sums[r][c];
            memcpy(to, &total, sizeof total);
        }
    }
}

static void multiply_panel(tile *t, const panels *p, int column, const int32_t *zeros) {
    const int64_t first = t->columns.first + column;
    const ptrdiff_t length = (ptrdiff_t)t->problem.run_length, group = (ptrdiff_t)p->group_depth;
    const int64_t *run = t->problem.runs.items;
    ptrdiff_t within = 0;
    for (int64_t k = 0; k < p->depth; k += p->block_depth) {
        const char *block = panels_block(p, k, first);
        const ptrdiff_t steps = (ptrdiff_t)of_min(p->block_depth, p->depth - k);
        ptrdiff_t entry = (ptrdiff_t)panels_entry(p, k, first);
        for (ptrdiff_t step = 0; step < steps; entry += GEMM_COLUMNS) {
            sum sums[TILE_ROWS][GEMM_COLUMNS] = {{0}};
            for (const ptrdiff_t end = step + group < steps ? step + group : steps; step < end;
                 step++, within++) {
                if (within == length) run++, within = 0;
                factor right[WORD][GEMM_COLUMNS];
                if (!PANELS_OF_BYTES && p->format == PANELS_READY)
                    memcpy(right, block + step * (ptrdiff_t)sizeof right, sizeof right);
                else read_step(right, p, block, step, entry);
                for (int r = 0; r < (int)t->rows.count; r++) {
                    const input *row = (const input *)t->starts[r] + (*run + within) * WORD;
                    for (int i = 0; i < WORD; i++) {
                        const factor left = PANELS_OF_BYTES ? row[i] - zeros[r] : row[i];
                        for (int c = 0; c < GEMM_COLUMNS; c++)
                            sums[r][c] += (sum)left * (sum)right[i][c];
                    }
                }
            }
            add_group(t, column, sums, p->scales ? p->scales + entry : NULL);
        }
    }
}

static void multiply(tile *t, const of_value *args) {
    args += ROWS_ARGUMENTS;
    const panels weights = panels_of(&t->problem, args);
    int32_t zeros[TILE_ROWS] = {0};
    if (PANELS_OF_BYTES) {
        const of_tensor *given = args[PANELS_ARGUMENTS].as.tensor;
        const int64_t step = t->problem.rows > 1 ? given->strides[0] : 0;
        of_convert(zeros, OF_INT32, 1, of_address(given, t->rows.first * step), given->dtype, step,
                   t->rows.count);
    }
    memset(t->sums, 0, sizeof t->sums);
    for (int column = 0; column < t->columns.count; column += GEMM_COLUMNS)
        multiply_panel(t, &weights, column, zeros);
}

/* With no weights, each is 1. */
static void over_taps(tile *t, const of_value *args, bool is_maximum) {
    const bool is_weighted = args[2].as.tensor->shape[0] > 0;
    const ptrdiff_t first = (ptrdiff_t)t->columns.first, columns = (ptrdiff_t)t->problem.columns;
    const int count = (int)t->columns.count, taps = (int)t->problem.runs.count;
    for (int r = 0; r < (int)t->rows.count; r++) {
        float *sums = t->sums[r];
        for (int c = 0; c < count; c++) sums[c] = is_maximum ? -INFINITY : 0;
        for (int tap = 0; tap < taps; tap++) {
            const float *weights = is_weighted ? t->problem.weights + tap * columns + first : NULL;
            const ptrdiff_t at = (ptrdiff_t)t->problem.runs.items[tap] + first;
            for (int c = 0; c < count; c++) {
                const float x = widened(t->starts[r], ROWS_INPUT, at + c);
                sums[c] = is_maximum ? v_max(sums[c], x) : sums[c] + (weights ? x * weights[c] : x);
            }
        }
    }
}

static void add_taps(tile *t, const of_value *args) { over_taps(t, args, false); }
static void pick_taps(tile *t, const of_value *args) { over_taps(t, args, true); }

of_status of_product_run(const of_value *args, of_call *call) {
    (void)call, each_tile(args, multiply);
    return OF_OK;
}

of_status of_depthwise_run(const of_value *args, of_call *call) {
    (void)call, each_tile(args, add_taps);
    return OF_OK;
}

of_status of_maximum_run(const of_value *args, of_call *call) {
    (void)call, each_tile(args, pick_taps);
    return OF_OK;
}
