/* One launch of attention, and how its tensors are read and written. Each is [*heads, rows,
 * columns], with any strides. The heads that share keys and values are neighbours. */
#ifndef OF_ATTENTION_JOB_H
#define OF_ATTENTION_JOB_H

#include "attention_formula.h"
#include "gemm_dot.h"
#include "gemm_shuffle.h"

enum { BLOCK_KEYS = 64, PANEL_QUERIES = GEMM_COLUMNS, BLOCK_SCORES = BLOCK_KEYS * PANEL_QUERIES };

typedef struct {
    const of_tensor *out, *q, *k, *v;
    of_tensors operands;
    const attention_formula *formula;
    const void *uniforms;
    float q_factor, k_factor;
    of_dtype weights; /* what the softmax is rounded to */
    bool is_guarded;  /* a wholly masked row has weights of 0, not NaN */
    bool reads_cache; /* hidden keys and values are then not read, even to find a NaN */
    int64_t heads, group, queries, keys, depth, width;
    /* A group's work is a list of rows or panels, which `shares` tasks divide. */
    int64_t items, shares;
    range *ranges[ATTENTION_OPERANDS];
    char *scratch;
    int64_t worker_bytes;
} attention;

typedef struct {
    char *data;
    of_dtype dtype;
    int64_t row_bytes, step;
} matrix;

OF_INLINE bool has_few_queries(const attention *a) { return a->queries < OF_LANES; }

OF_INLINE int64_t whole_vectors(int64_t count) { return (count + OF_LANES - 1) & -OF_LANES; }

/* Hands out a worker's scratch. With no `base` it only counts. */
OF_INLINE float *take_floats(char *base, int64_t *used, int64_t count) {
    float *taken = base ? (float *)(base + *used) : NULL;
    *used += gemm_aligned(count) * (int64_t)sizeof(float);
    return taken;
}

OF_INLINE matrix matrix_from(matrix m, int64_t row, int64_t column) {
    m.data += row * m.row_bytes + column * m.step * of_item_size(m.dtype);
    return m;
}

GEMM_OUTLINE matrix matrix_of(const of_tensor *t, int64_t head, int64_t row) {
    const int64_t *last = t->strides + t->rank - 2;
    int64_t offset = row * last[0];
    for (int64_t d = t->rank - 3; d >= 0; head /= t->shape[d--])
        offset += head % t->shape[d] * t->strides[d];
    return (matrix){of_address(t, offset), t->dtype, last[0] * of_item_size(t->dtype), last[1]};
}

OF_INLINE of_vec load_as(const of_dtype dtype, const char *row, int64_t i) {
    if (dtype == OF_BOOL) return v_number(v_load_truth((const uint8_t *)row + i));
    return v_load_as(dtype, row, i);
}

OF_INLINE void read_as(const of_dtype dtype, float *to, const matrix m, int64_t rows, int64_t count,
                       float factor) {
    const int64_t pitch = whole_vectors(count), last = count - OF_LANES;
    for (const char *row = m.data; rows--; row += m.row_bytes, to += pitch) {
        if (count < pitch) v_store(to + pitch - OF_LANES, v_splat(0));
        for (int64_t i = 0; i < last; i += OF_LANES)
            v_store(to + i, load_as(dtype, row, i) * factor);
        v_store(to + last, load_as(dtype, row, last) * factor);
    }
}

/* As dense float32 times `factor`. Zeros complete each row's last vector. */
GEMM_OUTLINE void read_rows(float *to, matrix m, int64_t rows, int64_t count, float factor) {
    switch (m.step == 1 && count >= OF_LANES ? m.dtype : OF_ANY_DTYPE) {
    case OF_FLOAT32: read_as(OF_FLOAT32, to, m, rows, count, factor); return;
    case OF_BFLOAT16: read_as(OF_BFLOAT16, to, m, rows, count, factor); return;
    case OF_FLOAT16: read_as(OF_FLOAT16, to, m, rows, count, factor); return;
    case OF_BOOL: read_as(OF_BOOL, to, m, rows, count, factor); return;
    }
    for (const int64_t pitch = whole_vectors(count); rows--; m.data += m.row_bytes, to += pitch) {
        v_store(to + pitch - OF_LANES, v_splat(0));
        of_convert(to, OF_FLOAT32, 1, m.data, m.dtype, m.step, count);
        for (int64_t i = 0; i < pitch; i += OF_LANES) v_store(to + i, v_load(to + i) * factor);
    }
}

/* From rows as `read_rows` leaves them. */
GEMM_OUTLINE void write_rows(matrix m, const float *from, int64_t rows, int64_t count) {
    const bool is_dense = m.step == 1 && count % OF_LANES == 0;
    for (; rows--; m.data += m.row_bytes, from += whole_vectors(count)) {
        if (is_dense && m.dtype == OF_FLOAT32) gemm_copy((float *)m.data, from, count);
        else if (is_dense && m.dtype == OF_BFLOAT16)
            for (int64_t i = 0; i < count; i += OF_LANES)
                v_store_bfloat16((of_bfloat16 *)m.data + i, v_load(from + i));
        else of_convert(m.data, m.dtype, m.step, from, OF_FLOAT32, 1, count);
    }
}

OF_INLINE void fill_floats(float *to, int64_t count, float value) {
    for (int64_t i = 0; i < count; i += OF_LANES) v_store(to + i, v_splat(value));
}

/* Of the lanes of `a` and then `b`. */
OF_INLINE of_vec even_lanes(of_vec a, of_vec b) {
    return gemm_sort_lanes(GEMM_MIX(a, b, GEMM_LOOSE_EVEN));
}
OF_INLINE of_vec odd_lanes(of_vec a, of_vec b) {
    return gemm_sort_lanes(GEMM_MIX(a, b, GEMM_LOOSE_ODD));
}

/* NaN wins. */
OF_INLINE float largest_lane(of_vec x) {
    GEMM_UNROLL for (int lanes = OF_LANES; lanes > 1; lanes /= 2) x =
        v_max(even_lanes(x, x), odd_lanes(x, x));
    return x[0];
}

#endif
