/* Attention for a few queries, which hold their scores whole and take each step as the program
 * does. It serves decoding, and data on which the shortcuts of attention_panels.h would show. */
#ifndef OF_ATTENTION_ROWS_H
#define OF_ATTENTION_ROWS_H

#include "attention_job.h"

enum {
    ROWS_TOGETHER = 4,
    ROW_PIECE = 256 /* scores that go through the formula, or into a sum, at a time */
};

typedef struct {
    float *queries, *scores, *sums, *lines, *operands;
    int64_t depth, keys, width; /* the pitches of the first three */
} row_memory;

OF_INLINE int64_t most_rows(const attention *a) {
    return has_few_queries(a) && a->items > ROWS_TOGETHER ? 4 * ROWS_TOGETHER : ROWS_TOGETHER;
}

OF_INLINE int64_t row_memory_at(const attention *a, char *base, row_memory *m) {
    int64_t used = 0;
    m->depth = whole_vectors(a->depth), m->width = whole_vectors(a->width);
    m->keys = whole_vectors(a->keys) | GEMM_LINE; /* or rows might share their cache sets */
    m->queries = take_floats(base, &used, most_rows(a) * m->depth);
    m->scores = take_floats(base, &used, most_rows(a) * m->keys);
    m->sums = take_floats(base, &used, most_rows(a) * m->width);
    m->lines = take_floats(base, &used, OF_LANES * of_max(m->depth, m->width));
    m->operands = take_floats(base, &used, a->operands.count * ROW_PIECE);
    return used;
}

/* Some queries times OF_LANES keys. The sums of OF_LANES dots are added across together.
 * Meanwhile it fetches as much from the two places `ahead`. */
OF_INLINE void dots_as(const of_dtype dtype, const int rows, const row_memory *m, int64_t row,
                       int64_t first, const matrix keys, float factor, const matrix *ahead) {
    const int each = OF_LANES / rows;
    const float *queries = m->queries + row * m->depth;
    for (int done = 0; done < OF_LANES; done += each) {
        of_vec sums[OF_LANES]; /* [rows, each] */
        GEMM_UNROLL for (int i = 0; i < OF_LANES; i++) sums[i] = v_splat(0);
        for (int64_t d = 0; d < m->depth; d += OF_LANES) {
            GEMM_UNROLL for (int j = 0; j < each; j++) {
                GEMM_UNROLL for (int i = 0; i < 2; i++) GEMM_PREFETCH_TO_L2(
                    ahead[i].data, (done + j) * ahead[i].row_bytes + d * of_item_size(dtype));
                const of_vec key =
                    load_as(dtype, keys.data + (done + j) * keys.row_bytes, d) * factor;
                GEMM_UNROLL for (int r = 0; r < rows; r++) sums[r * each + j] =
                    gemm_fma(key, v_load(queries + r * m->depth + d), sums[r * each + j]);
            }
        }
        GEMM_UNROLL for (int count = OF_LANES / 2; count; count /= 2) {
            GEMM_UNROLL for (int j = 0; j < count; j++) sums[j] =
                even_lanes(sums[2 * j], sums[2 * j + 1]) + odd_lanes(sums[2 * j], sums[2 * j + 1]);
        }
        const of_vec dots = sums[0];
        GEMM_UNROLL for (int r = 0; r < rows; r++)
            memcpy(m->scores + (row + r) * m->keys + first + done, (const float *)&dots + r * each,
                   (size_t)each * sizeof(float));
    }
}

/* Adds OF_LANES values, each times its weight. */
OF_INLINE void mix_as(const of_dtype dtype, const int rows, const row_memory *m, int64_t row,
                      int64_t first, const matrix values) {
    const float *weights = m->scores + row * m->keys + first;
    for (int64_t e = 0; e < m->width; e += OF_LANES) {
        of_vec sums[ROWS_TOGETHER][2] = {0};
        for (int done = 0; done < OF_LANES; done += 4) {
            GEMM_UNROLL for (int j = 0; j < 4; j++) {
                const of_vec value = load_as(dtype, values.data + (done + j) * values.row_bytes, e);
                GEMM_UNROLL for (int r = 0; r < rows; r++) sums[r][j % 2] =
                    gemm_fma(value, v_splat(weights[r * m->keys + done + j]), sums[r][j % 2]);
            }
        }
        GEMM_UNROLL for (int r = 0; r < rows; r++) {
            float *to = m->sums + (row + r) * m->width + e;
            v_store(to, v_load(to) + (sums[r][0] + sums[r][1]));
        }
    }
}

/* OF_LANES rows of whole vectors, in place if they are that already. */
OF_INLINE matrix lines_of(matrix m, int64_t rows, int64_t count, float *spare) {
    const int64_t pitch = whole_vectors(count);
    if (rows >= OF_LANES && count == pitch && m.step == 1) return m;
    rows = of_min(rows, OF_LANES);
    read_rows(spare, m, rows, count, 1);
    fill_floats(spare + rows * pitch, (OF_LANES - rows) * pitch, 0);
    return (matrix){(char *)spare, OF_FLOAT32, pitch * (int64_t)sizeof(float), 1};
}

#define FOR_DTYPE(dtype, function, ...)                          \
    (dtype == OF_FLOAT32    ? function(OF_FLOAT32, __VA_ARGS__)  \
     : dtype == OF_BFLOAT16 ? function(OF_BFLOAT16, __VA_ARGS__) \
                            : function(OF_FLOAT16, __VA_ARGS__))

/* Rows go together if that leaves at most one idle. Each gets the same bits either way. */
#define FOR_ROWS(rows, dtype, function, memory, ...)                                       \
    do {                                                                                   \
        int64_t row = 0;                                                                   \
        for (; rows - row >= ROWS_TOGETHER - 1; row += ROWS_TOGETHER)                      \
            FOR_DTYPE(dtype, function, ROWS_TOGETHER, memory, row, __VA_ARGS__);           \
        for (; row < rows; row++) FOR_DTYPE(dtype, function, 1, memory, row, __VA_ARGS__); \
    } while (0)

/* Turns one query's dots into its weights. Returns the largest score. */
GEMM_OUTLINE float weigh_row(const attention *a, float *scores, float *operands, int64_t head,
                             int64_t query) {
    const int64_t count = whole_vectors(a->keys);
    for (int64_t first = 0; first < a->keys; first += ROW_PIECE) {
        const int64_t piece = of_min(ROW_PIECE, a->keys - first);
        for (int64_t n = 0; n < a->operands.count; n++) {
            const matrix row = matrix_of(&a->operands.items[n], head, query);
            read_rows(operands + n * ROW_PIECE, matrix_from(row, 0, first), 1, piece, 1);
        }
        a->formula->apply(a->uniforms, scores + first, operands, ROW_PIECE, whole_vectors(piece));
    }
    for (int64_t j = a->keys; j < count; j++) scores[j] = -INFINITY;
    of_vec tops = v_splat(-INFINITY);
    for (int64_t j = 0; j < count; j += OF_LANES) tops = v_max(tops, v_load(scores + j));
    const float top = largest_lane(tops);
    if (a->is_guarded && top == -INFINITY) {
        fill_floats(scores, count, 0);
        return top;
    }
    double total = 0;
    for (int64_t first = 0; first < count; first += ROW_PIECE) {
        of_vec sum = v_splat(0);
        for (int64_t j = first; j < of_min(first + ROW_PIECE, count); j += OF_LANES) {
            const of_vec power = v_exp(v_load(scores + j) - top);
            v_store(scores + j, power);
            sum += power;
        }
        total += gemm_sum_lanes(sum);
    }
    const float scale = 1 / (float)total;
    for (int64_t j = 0; j < count; j += OF_LANES) {
        of_vec weight = v_load(scores + j) * scale;
        if (a->weights == OF_BFLOAT16) weight = v_round_to_bfloat16(weight);
        if (a->weights == OF_FLOAT16) weight = v_round_to_float16(weight);
        v_store(scores + j, weight);
    }
    return top;
}

/* Up to `most_rows` that share their keys. Rows are counted through all the heads. Returns
 * false, with nothing written, if further keys with scores up to `beyond` would have a weight. */
GEMM_OUTLINE bool attend_rows(const attention *a, char *scratch, int64_t first, int64_t rows,
                              float beyond) {
    const int64_t each = a->queries;
    const matrix keys = matrix_of(a->k, first / each, 0), values = matrix_of(a->v, first / each, 0);
    const int64_t padded = of_ceil_div(rows, ROWS_TOGETHER) * ROWS_TOGETHER;
    row_memory m;
    row_memory_at(a, scratch, &m);
    fill_floats(m.queries, padded * m.depth, 0);
    fill_floats(m.sums, padded * m.width, 0);
    for (int64_t r = 0, at = first; r < rows; r++, at++)
        read_rows(m.queries + r * m.depth, matrix_of(a->q, at / each, at % each), 1, a->depth,
                  a->q_factor);
    for (int64_t j = 0; j < a->keys; j += OF_LANES) {
        const matrix lines = lines_of(matrix_from(keys, j, 0), a->keys - j, a->depth, m.lines);
        const int64_t next = of_min(j + OF_LANES, a->keys - 1);
        const matrix ahead[] = {matrix_from(keys, next, 0), matrix_from(values, j, 0)};
        FOR_ROWS(rows, lines.dtype, dots_as, &m, j, lines, a->k_factor, ahead);
    }
    for (int64_t r = 0, at = first; r < rows; r++, at++) {
        const float top = weigh_row(a, m.scores + r * m.keys, m.operands, at / each, at % each);
        if (beyond > -INFINITY && !(beyond - top < -VANISHING)) return false;
    }
    for (int64_t j = 0; j < a->keys; j += OF_LANES) {
        const matrix lines = lines_of(matrix_from(values, j, 0), a->keys - j, a->width, m.lines);
        FOR_ROWS(rows, lines.dtype, mix_as, &m, j, lines);
    }
    for (int64_t r = 0, at = first; r < rows; r++, at++)
        write_rows(matrix_of(a->out, at / each, at % each), m.sums + r * m.width, 1, a->width);
    return true;
}

#endif
