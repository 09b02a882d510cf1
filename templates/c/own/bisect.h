/* Where each key goes in its sorted row, by PyTorch's bisection. A few keys take each step
 * together, with no branch, so that their loads overlap. */
#ifndef OF_BISECT_H
#define OF_BISECT_H

#include "pieces.h"
#include "shares.h"

enum { BISECT_TOGETHER = 4 };

#ifdef OF_PORTABLE
#define BISECT_EACH for (int k = 0; k < BISECT_TOGETHER; k++)
#else
#define BISECT_EACH _Pragma("GCC unroll 4") for (int k = 0; k < BISECT_TOGETHER; k++)
#endif

/* All are row-major matrices. The rows are in the compute dtype, and in order. */
typedef struct {
    const of_tensor *out, *keys;
    const of_real *rows;
    int64_t length, pieces;
    of_dtype common;
    bool passes_equals;
} bisect_job;

/* `left` elements from `low` on are undecided. If there are none, `held` may be anything. */
OF_INLINE void bisect_step(int64_t *low, int64_t *left, of_real held, of_real key,
                           bool passes_equals) {
    const int64_t goes_on = !(passes_equals ? held > key : held >= key);
    *low += ((*left >> 1) + 1) & -goes_on;
    *left = (*left - goes_on) >> 1;
}

/* Every search takes the same steps, but for a last one. */
OF_INLINE void bisect_keys(int64_t *found, const of_real *row, int64_t length, const of_real *keys,
                           int64_t count, bool passes_equals) {
    for (int64_t i = 0; i < count; i += BISECT_TOGETHER) {
        int64_t low[BISECT_TOGETHER], left[BISECT_TOGETHER];
        of_real key[BISECT_TOGETHER];
        BISECT_EACH low[k] = 0, left[k] = length, key[k] = keys[of_min(i + k, count - 1)];
        for (int64_t fewest = length; fewest > 0; fewest = (fewest - 1) >> 1)
            BISECT_EACH bisect_step(low + k, left + k, row[low[k] + (left[k] >> 1)], key[k],
                                    passes_equals);
        BISECT_EACH {
            const int64_t undecided = left[k], before = low[k];
            bisect_step(low + k, left + k, row[of_min(before, length - 1)], key[k], passes_equals);
            found[i + k] = before + ((low[k] - before) & undecided);
        }
    }
}

static void bisect_pieces(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const bisect_job *job = closure;
    const int64_t width = job->out->shape[1], length = job->length;
    of_real buffer[PIECE];
    int64_t low[PIECE];
    for (int64_t piece = first; piece < end; piece++) {
        const int64_t row = piece / job->pieces, column = piece % job->pieces * PIECE;
        const int64_t at = row * width + column, count = of_min(PIECE, width - column);
        const of_real *keys = piece_read(buffer, job->keys, job->common, at, 1, count);
        if (length == 0) memset(low, 0, sizeof low);
        else if (job->passes_equals)
            bisect_keys(low, job->rows + row * length, length, keys, count, true);
        else bisect_keys(low, job->rows + row * length, length, keys, count, false);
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
