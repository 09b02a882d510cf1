/* Where each key goes in its sorted row, by PyTorch's bisection. Keys take each step together, with
 * no branch, so that their loads overlap. */
#ifndef OF_BISECT_H
#define OF_BISECT_H

#include "pieces.h"
#include "shares.h"

/* All are row-major matrices. The rows are in the compute dtype, and in order. */
typedef struct {
    const of_tensor *out, *keys;
    const of_real *rows;
    int64_t length, pieces;
    of_dtype common;
    bool passes_equals;
} bisect_job;

/* A search that is over stays at `low`, which may be the row's end. */
OF_INLINE void bisect_step(int64_t *low, int64_t *left, const of_real *row, int64_t length,
                           const of_real *keys, int64_t count, bool passes_equals) {
    for (int64_t i = 0; i < count; i++) {
        const int64_t half = left[i] >> 1;
        const of_real held = row[of_min(low[i] + half, length - 1)];
        const int64_t goes_on = !(passes_equals ? held > keys[i] : held >= keys[i]) & (left[i] > 0);
        low[i] += (half + 1) & -goes_on;
        left[i] = (left[i] - goes_on) >> 1;
    }
}

static void bisect_pieces(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const bisect_job *job = closure;
    const int64_t width = job->out->shape[1], length = job->length;
    of_real buffer[PIECE];
    int64_t low[PIECE], left[PIECE];
    for (int64_t piece = first; piece < end; piece++) {
        const int64_t row = piece / job->pieces, column = piece % job->pieces * PIECE;
        const int64_t at = row * width + column, count = of_min(PIECE, width - column);
        const of_real *keys = piece_read(buffer, job->keys, job->common, at, 1, count);
        for (int64_t i = 0; i < count; i++) low[i] = 0, left[i] = length;
        for (int64_t most = length; most; most >>= 1) {
            const of_real *sorted = job->rows + row * length;
            if (job->passes_equals) bisect_step(low, left, sorted, length, keys, count, true);
            else bisect_step(low, left, sorted, length, keys, count, false);
        }
        of_convert(of_address(job->out, at), job->out->dtype, 1, low, OF_INT64, 1, count);
    }
}

static bool bisect_needs_copy(const of_tensor *rows, const of_tensor *order, of_dtype common) {
    return rows->dtype != OF_COMPUTE || common != OF_COMPUTE || !of_absent(order);
}

static int64_t bisect_scratch(int threads, const of_tensor *out, const of_tensor *rows,
                              const of_tensor *order, const of_tensor *keys, of_dtype common,
                              bool passes_equals) {
    (void)threads, (void)keys, (void)passes_equals;
    if (of_numel(out) == 0 || !bisect_needs_copy(rows, order, common)) return 0;
    return of_min(of_numel(rows), 1LL << 56) * (int64_t)sizeof(of_real);
}

static void bisect_run(const of_context *context, const of_tensor *out, const of_tensor *rows,
                       const of_tensor *order, const of_tensor *keys, of_dtype common,
                       bool passes_equals) {
    if (of_numel(out) == 0) return;
    const int64_t length = rows->shape[1], pieces = of_ceil_div(out->shape[1], PIECE);
    const bool copies = bisect_needs_copy(rows, order, common);
    of_real *copy = context->scratch;
    for (int64_t at = 0, count; copies && at < of_numel(rows); at += count) {
        const bool is_in_order = of_absent(order);
        const int64_t from =
            is_in_order ? at : at - at % length + ((const int64_t *)order->data)[at];
        count = is_in_order ? of_min(PIECE, of_numel(rows) - at) : 1;
        if (!is_in_order && rows->dtype == OF_COMPUTE && common == OF_COMPUTE)
            copy[at] = ((const of_real *)rows->data)[from];
        else of_read(copy + at, OF_COMPUTE, common, rows, from, 1, count);
    }
    const bisect_job job = {out,    keys,         copies ? copy : rows->data, length, pieces,
                            common, passes_equals};
    of_share(context, out->shape[0] * pieces, 64 * (double)of_min(out->shape[1], PIECE),
             bisect_pieces, &job);
}

#endif
