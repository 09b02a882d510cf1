/* What the routines with prepared weights share. Each computes [rows, columns] sums from rows of an
 * input that is read in place, and applies a formula to each part as it ends. They are compiled
 * once for each dtype of the input. runner/backends/cpu/launches.py makes their arguments. */
#ifndef OF_ROWS_H
#define OF_ROWS_H

#include "gemm_grid.h"
#include "map.h"

#ifndef ROWS_INPUT
#define ROWS_INPUT OF_FLOAT32
#endif

/* A formula whose first operand is the sum. The others have the shape of the result. */
typedef struct {
    void (*kernel)(const of_stream *streams, int64_t rows, int64_t count, const void *uniforms);
    const void *uniforms;
    of_tensors operands;
} rows_epilogue;

typedef struct {
    const of_tensor *result; /* its last dim is the columns, and the others count the rows */
    float *out;              /* the result, if the sums can be made in it; otherwise NULL */
    int64_t rows, columns, row_stride;
    const of_tensor *starts; /* its elements, in row-major order, are the first of each row */
    float *weights;
    of_ints runs; /* where each dense run of a row begins, counted from its start */
    int64_t run_length;
    rows_epilogue epilogue;
} rows_problem;

enum { ROWS_ARGUMENTS = 8 };

static inline rows_problem rows_problem_of(const of_value *args) {
    const of_tensor *result = args[0].as.tensor, *starts = args[1].as.tensor;
    const bool holds_sums = result->dtype == OF_FLOAT32 && result->rank == 2;
    rows_problem problem = {.result = result,
                            .out = holds_sums ? result->data : NULL,
                            .rows = of_numel(starts),
                            .columns = result->shape[result->rank - 1],
                            .row_stride = result->strides[0],
                            .starts = starts,
                            .weights = args[2].as.tensor->data,
                            .runs = args[3].as.ints,
                            .run_length = args[4].as.integer};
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
        const int64_t some = of_min(count, length - at);
        const uintptr_t apart = (uintptr_t)starts->strides[inner] * OF_SIZE_OF(ROWS_INPUT);
        uintptr_t start = (uintptr_t)starts->data + (uintptr_t)offset * OF_SIZE_OF(ROWS_INPUT) +
                          (uintptr_t)at * apart;
        for (int64_t i = 0; i < some; i++, start += apart) *to++ = (const float *)start;
        count -= some, first += some;
    }
}

static inline of_stream rows_stream(const of_tensor *t, const int64_t *index) {
    int64_t offset = 0;
    for (int64_t d = 0; d < t->rank; d++) offset += index[d] * t->strides[d];
    return (of_stream){of_address(t, offset), t->strides[t->rank - 2] * of_item_size(t->dtype),
                       t->strides[t->rank - 1]};
}

/* Turns a rectangle of sums into the result's. `columns` is at least OF_LANES. */
static inline void rows_deliver(const rows_problem *problem, float *sums, int64_t sums_stride,
                                gemm_span rows, gemm_span columns) {
    const rows_epilogue *epilogue = &problem->epilogue;
    const of_tensor *result = problem->result;
    const int64_t inner = result->rank - 2;
    int64_t index[OF_MAX_RANK];
    index[inner + 1] = columns.first;
    while (rows.count) {
        int64_t rest = rows.first;
        for (int64_t d = inner; d > 0; rest /= result->shape[d--])
            index[d] = rest % result->shape[d];
        index[0] = rest;
        const int64_t count = of_min(rows.count, result->shape[inner] - index[inner]);
        of_stream streams[OF_MAX_OPERANDS];
        streams[0] = rows_stream(result, index);
        streams[1] = (of_stream){(char *)sums, sums_stride * OF_REAL_BYTES, 1};
        for (int64_t k = 0; k < epilogue->operands.count; k++)
            streams[2 + k] = rows_stream(&epilogue->operands.items[k], index);
        if (epilogue->kernel) epilogue->kernel(streams, count, columns.count, epilogue->uniforms);
        else if (streams[0].data != streams[1].data)
            for (int64_t r = 0; r < count; r++)
                gemm_copy(of_stream_row(&streams[0], r), sums + r * sums_stride, columns.count);
        rows.first += count, rows.count -= count, sums += count * sums_stride;
    }
}

/* For sums that were made in the result. */
static inline void rows_finish(const rows_problem *problem, int64_t row, int64_t rows,
                               int64_t column, int64_t columns) {
    if (!problem->epilogue.kernel) return;
    rows_deliver(problem, problem->out + row * problem->row_stride + column, problem->row_stride,
                 (gemm_span){row, rows}, (gemm_span){column, columns});
}

#endif
