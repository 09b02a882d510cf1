/* Attention for a few queries, which hold their scores whole and take each step as the program
 * does. It serves decoding, and data on which the shortcuts of attention_panels.h would show. */
#ifndef OF_ATTENTION_ROWS_H
#define OF_ATTENTION_ROWS_H

#include "attention_job.h"

enum { ROW_PIECE = 256 }; /* scores that go through the formula, or into a sum, at a time */

typedef struct {
    float *queries, *scores, *sums, *lines, *operands;
} row_memory;

static int64_t row_memory_at(const attention *a, char *base, row_memory *m) {
    const int64_t depth = whole_vectors(a->depth), width = whole_vectors(a->width);
    int64_t used = 0;
    m->queries = take_floats(base, &used, FEW_QUERIES * depth);
    m->scores = take_floats(base, &used, FEW_QUERIES * whole_vectors(a->keys));
    m->sums = take_floats(base, &used, FEW_QUERIES * width);
    m->lines = take_floats(base, &used, OF_LANES * of_max(depth, width));
    m->operands = take_floats(base, &used, a->operands.count * ROW_PIECE);
    return used;
}

/* One query times OF_LANES keys. */
OF_INLINE void dots_as(const of_dtype dtype, float *to, const float *query, const matrix keys,
                       int64_t depth, float factor) {
    of_vec sums[OF_LANES];
    GEMM_UNROLL for (int j = 0; j < OF_LANES; j += 4) {
        const char *row = keys.data + j * keys.row_bytes;
        GEMM_UNROLL for (int i = 0; i < 4; i++) sums[j + i] = v_splat(0);
        for (int64_t d = 0; d < depth; d += OF_LANES) {
            GEMM_UNROLL for (int i = 0; i < 4; i++) sums[j + i] =
                gemm_fma(load_as(dtype, row + i * keys.row_bytes, d) * factor, v_load(query + d),
                         sums[j + i]);
        }
    }
    GEMM_UNROLL for (int count = OF_LANES / 2; count; count /= 2) {
        GEMM_UNROLL for (int j = 0; j < count; j++) sums[j] =
            even_lanes(sums[2 * j], sums[2 * j + 1]) + odd_lanes(sums[2 * j], sums[2 * j + 1]);
    }
    v_store(to, sums[0]);
}

/* Adds OF_LANES values, each times its weight. */
OF_INLINE void mix_as(const of_dtype dtype, float *sums, const float *weights, const matrix values,
                      int64_t width) {
    for (int64_t e = 0; e < width; e += OF_LANES) {
        of_vec two[2] = {v_splat(0), v_splat(0)};
        GEMM_UNROLL for (int j = 0; j < OF_LANES; j++) two[j % 2] = gemm_fma(
            load_as(dtype, values.data + j * values.row_bytes, e), v_splat(weights[j]), two[j % 2]);
        v_store(sums + e, v_load(sums + e) + (two[0] + two[1]));
    }
}

/* OF_LANES rows of whole vectors, in place if they are that already. */
OF_INLINE matrix lines_of(matrix m, int64_t rows, int64_t count, float *spare) {
    const int64_t pitch = whole_vectors(count), bytes = count * of_item_size(m.dtype);
    if (rows >= OF_LANES && count == pitch && m.step == 1) {
        for (int j = 0; j < OF_LANES; j++)
            for (int64_t i = 0; i < bytes; i += 64)
                GEMM_PREFETCH(m.data, (OF_LANES + j) * m.row_bytes + i);
        return m;
    }
    rows = of_min(rows, OF_LANES);
    read_rows(spare, m, rows, count, 1);
    fill_floats(spare + rows * pitch, (OF_LANES - rows) * pitch, 0);
    return (matrix){(char *)spare, OF_FLOAT32, pitch * (int64_t)sizeof(float), 1};
}

#define FOR_ITS_DTYPE(lines, function, ...)                            \
    (lines.dtype == OF_FLOAT32    ? function(OF_FLOAT32, __VA_ARGS__)  \
     : lines.dtype == OF_BFLOAT16 ? function(OF_BFLOAT16, __VA_ARGS__) \
                                  : function(OF_FLOAT16, __VA_ARGS__))

/* Turns one query's dots into its weights. */
GEMM_OUTLINE void weigh_row(const attention *a, float *scores, float *operands, int64_t head,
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
        return;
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
}

/* Up to FEW_QUERIES rows that share their keys. Rows are counted through all the heads. */
GEMM_OUTLINE void attend_rows(const attention *a, char *scratch, int64_t first, int64_t rows) {
    const int64_t depth = whole_vectors(a->depth), width = whole_vectors(a->width);
    const int64_t count = whole_vectors(a->keys), each = a->queries;
    const matrix keys = matrix_of(a->k, first / each, 0), values = matrix_of(a->v, first / each, 0);
    row_memory m;
    row_memory_at(a, scratch, &m);
    for (int64_t r = 0, at = first; r < rows; r++, at++)
        read_rows(m.queries + r * depth, matrix_of(a->q, at / each, at % each), 1, a->depth,
                  a->q_factor);
    for (int64_t j = 0; j < count; j += OF_LANES) {
        const matrix lines = lines_of(matrix_from(keys, j, 0), a->keys - j, a->depth, m.lines);
        for (int64_t r = 0; r < rows; r++)
            FOR_ITS_DTYPE(lines, dots_as, m.scores + r * count + j, m.queries + r * depth, lines,
                          depth, a->k_factor);
    }
    for (int64_t r = 0, at = first; r < rows; r++, at++)
        weigh_row(a, m.scores + r * count, m.operands, at / each, at % each);
    fill_floats(m.sums, rows * width, 0);
    for (int64_t j = 0; j < count; j += OF_LANES) {
        const matrix lines = lines_of(matrix_from(values, j, 0), a->keys - j, a->width, m.lines);
        for (int64_t r = 0; r < rows; r++)
            FOR_ITS_DTYPE(lines, mix_as, m.sums + r * width, m.scores + r * count + j, lines,
                          width);
    }
    for (int64_t r = 0, at = first; r < rows; r++, at++)
        write_rows(matrix_of(a->out, at / each, at % each), m.sums + r * width, 1, a->width);
}

#endif
