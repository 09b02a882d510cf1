#include "loops.h"

#include <string.h>

enum { CUT_ALIGNMENT = 64 };

void of_loop_start(of_loop *loop, int operand_count) {
    loop->operand_count = operand_count;
    loop->rank = 0;
    loop->total = 1;
}

static int64_t magnitude(int64_t stride) { return stride < 0 ? -stride : stride; }

void of_loop_add(of_loop *loop, int64_t size, const int64_t *strides) {
    if (size == 1) return;
    int d = loop->rank++;
    for (; d > 0 && magnitude(loop->strides[d - 1][0]) >= magnitude(strides[0]); d--) {
        loop->shape[d] = loop->shape[d - 1];
        memcpy(loop->strides[d], loop->strides[d - 1], sizeof loop->strides[d]);
    }
    loop->shape[d] = size;
    for (int k = 0; k < loop->operand_count; k++) loop->strides[d][k] = strides[k];
    loop->total *= size;
}

void of_loop_finish(of_loop *loop) {
    int kept = 0;
    for (int d = 0; d < loop->rank; d++) {
        bool merges = kept > 0;
        for (int k = 0; merges && k < loop->operand_count; k++)
            merges = loop->strides[d][k] == loop->strides[kept - 1][k] * loop->shape[kept - 1];
        if (merges) {
            loop->shape[kept - 1] *= loop->shape[d];
            continue;
        }
        loop->shape[kept] = loop->shape[d];
        memmove(loop->strides[kept++], loop->strides[d], sizeof loop->strides[d]);
    }
    loop->rank = kept;
    for (; kept < 2; kept++) {
        loop->shape[kept] = 1;
        memset(loop->strides[kept], 0, sizeof loop->strides[kept]);
    }
}

void of_loop_swap(of_loop *loop, int first_dim, int second_dim) {
    const int64_t size = loop->shape[first_dim];
    loop->shape[first_dim] = loop->shape[second_dim], loop->shape[second_dim] = size;
    for (int k = 0; k < loop->operand_count; k++) {
        const int64_t stride = loop->strides[first_dim][k];
        loop->strides[first_dim][k] = loop->strides[second_dim][k];
        loop->strides[second_dim][k] = stride;
    }
}

bool of_loop_bring_in(of_loop *loop, int k, int64_t stride, int place) {
    for (int d = place; d < loop->rank; d++)
        if (loop->strides[d][k] == stride) return of_loop_swap(loop, place, d), true;
    return false;
}

void of_loop_offsets(const of_loop *loop, int first_dim, int64_t index, int64_t *offsets) {
    for (int k = 0; k < loop->operand_count; k++) offsets[k] = 0;
    for (int d = first_dim; d < loop->rank && index; d++) {
        const int64_t at = index % loop->shape[d];
        index /= loop->shape[d];
        for (int k = 0; k < loop->operand_count; k++) offsets[k] += at * loop->strides[d][k];
    }
}

typedef struct {
    const of_loop *loop;
    of_visitor visit;
    const void *closure;
    int64_t share;
} walk;

static void walk_share(void *closure, int64_t index, int worker) {
    (void)worker;
    const walk *w = closure;
    const of_loop *loop = w->loop;
    const int64_t width = loop->shape[0], height = loop->shape[1];
    int64_t at = index * w->share, stop = at + of_min(w->share, loop->total - at);
    int64_t offsets[OF_MAX_OPERANDS];
    while (at < stop) {
        int64_t column = at % width, count = of_min(width - column, stop - at), rows = 1;
        if (count == width) rows = of_min(height - at / width % height, (stop - at) / width);
        of_loop_offsets(loop, 0, at, offsets);
        /* Whole rectangles follow each other along the third dim, with nothing to divide. */
        const int64_t area = rows * count;
        int64_t left = 1;
        if (area == width * height && loop->rank > 2)
            left = of_min(loop->shape[2] - at / area % loop->shape[2], (stop - at) / area);
        at += left * area;
        for (;;) {
            w->visit(w->closure, offsets, rows, count);
            if (--left == 0) break;
            for (int k = 0; k < loop->operand_count; k++) offsets[k] += loop->strides[2][k];
        }
    }
}

void of_loop_run(const of_context *context, const of_loop *loop, int64_t cost, of_visitor visit,
                 const void *closure) {
    of_loop_run_coarsely(context, loop, cost, 1, visit, closure);
}

void of_loop_run_coarsely(const of_context *context, const of_loop *loop, int64_t cost,
                          int64_t least, of_visitor visit, const void *closure) {
    if (loop->total == 0) return;
    const bool is_brief = loop->total < OF_WORK_PER_TASK && cost < OF_WORK_PER_TASK &&
                          loop->total * cost < 2 * OF_WORK_PER_TASK;
    if (loop->rank <= 2 && (is_brief || context->threads == 1)) {
        const int64_t origin[OF_MAX_OPERANDS] = {0};
        visit(closure, origin, loop->shape[1], loop->shape[0]);
        return;
    }
    least = of_max(least, of_ceil_div(OF_WORK_PER_TASK, of_max(cost, 1)));
    int64_t tasks = context->threads > 1 ? of_min(loop->total / least, 4 * context->threads) : 1;
    if (tasks > context->threads) tasks -= tasks % context->threads;
    walk w = {loop, visit, closure, loop->total};
    if (tasks > 1) {
        /* Cut between rows when there are enough, and else between cache lines. */
        int64_t unit = loop->total / loop->shape[0] >= 4 * tasks ? loop->shape[0] : CUT_ALIGNMENT;
        w.share = of_ceil_div(loop->total, tasks);
        if (w.share > unit) w.share = of_ceil_div(w.share, unit) * unit;
    }
    of_parallel(context, walk_share, &w, of_ceil_div(loop->total, w.share));
}
