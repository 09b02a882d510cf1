/* What the routines with prepared weights share. Each computes a float32 [rows, columns] result
 * from rows of an input that is read in place, and applies a formula to each part as it ends.
 * runner/backends/cpu/gemm.py makes their arguments. */
#ifndef OF_ROWS_H
#define OF_ROWS_H

#include "gemm_grid.h"
#include "map.h"

/* A formula whose first operand is the sum. The others are [rows, columns] too. */
typedef struct {
    void (*kernel)(const of_stream *streams, int64_t rows, int64_t count, const void *uniforms);
    const void *uniforms;
    of_tensors operands;
} rows_epilogue;

typedef struct {
    float *out;
    int64_t rows, columns, row_stride;
    const of_tensor *starts; /* its elements, in row-major order, are the first of each row */
    float *weights;
    of_ints runs; /* where each dense run of a row begins, counted from its start */
    int64_t run_length;
    rows_epilogue epilogue;
} rows_problem;

static inline rows_problem rows_problem_of(const of_value *args) {
    const of_tensor *out = args[0].as.tensor;
    rows_problem problem = {out->data,       out->shape[0],      out->shape[1],
                            out->strides[0], args[1].as.tensor,  args[2].as.tensor->data,
                            args[3].as.ints, args[4].as.integer, {0}};
    if (args[5].none) return problem;
    memcpy(&problem.epilogue.kernel, &args[5].as.integer, sizeof problem.epilogue.kernel);
    problem.epilogue.uniforms = args[6].as.tensor->data;
    problem.epilogue.operands = args[7].as.tensors;
    return problem;
}

/* Of weights that are packed in panels. */
static inline int64_t rows_packed_width(int64_t columns) {
    return of_ceil_div(columns, GEMM_COLUMNS) * GEMM_COLUMNS;
}

static inline void rows_locate(const float **to, const of_tensor *starts, int64_t first,
                               int64_t count) {
    const int64_t inner = starts->rank - 1, length = starts->shape[inner];
    while (count) {
        int64_t at = first % length, offset = 0;
        for (int64_t d = inner - 1, rest = first / length; d >= 0; rest /= starts->shape[d--])
            offset += rest % starts->shape[d] * starts->strides[d];
        for (; count && at < length; count--, first++, at++)
            *to++ = (const float *)starts->data + (offset + at * starts->strides[inner]);
    }
}

/* `columns` is at least OF_LANES. */
static inline void rows_finish(const rows_problem *problem, int64_t row, int64_t rows,
                               int64_t column, int64_t columns) {
    const rows_epilogue *epilogue = &problem->epilogue;
    if (!epilogue->kernel) return;
    of_stream streams[OF_MAX_OPERANDS];
    streams[0] = streams[1] =
        (of_stream){(char *)(problem->out + row * problem->row_stride + column),
                    problem->row_stride * OF_REAL_BYTES, 1};
    for (int64_t k = 0; k < epilogue->operands.count; k++) {
        const of_tensor *t = &epilogue->operands.items[k];
        streams[2 + k] = (of_stream){of_address(t, row * t->strides[0] + column * t->strides[1]),
                                     t->strides[0] * of_item_size(t->dtype), t->strides[1]};
    }
    epilogue->kernel(streams, rows, columns, epilogue->uniforms);
}

#endif
