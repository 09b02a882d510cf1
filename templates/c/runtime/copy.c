#include "copy.h"

#include "bytes.h"
#include "convert.h"
#include "loops.h"
#include "rectangle.h"

enum { TARGET, SOURCE };
enum { LINE = 16, BAND_ROWS = 512, SHORT_RUN_BYTES = 64 };

typedef struct {
    const of_tensor *target, *source;
    of_loop loop;
    int64_t run; /* in bytes, if the loop moves whole runs */
} copying;

static void visit_stored(const void *closure, const int64_t *offsets, int64_t rows, int64_t count) {
    const copying *c = closure;
    of_copy_rectangle(of_loop_rectangle(&c->loop, TARGET, c->target, offsets[TARGET]),
                      of_loop_rectangle(&c->loop, SOURCE, c->source, offsets[SOURCE]), rows, count);
}

static void visit_made_up(const void *closure, const int64_t *offsets, int64_t rows,
                          int64_t count) {
    const copying *c = closure;
    const int64_t *step = c->loop.strides[0], *row_step = c->loop.strides[1];
    const of_dtype dtype = c->target->dtype;
    for (int64_t r = 0; r < rows; r++)
        for (int64_t i = 0; i < count; i++)
            of_read(
                of_address(c->target, offsets[TARGET] + r * row_step[TARGET] + i * step[TARGET]),
                dtype, dtype, c->source, offsets[SOURCE] + r * row_step[SOURCE] + i * step[SOURCE],
                1, 1);
}

/* Makes the source's dense dim the second innermost, so that a rectangle holds the transposition.
 */
static bool arrange_transposition(of_loop *loop) {
    const int64_t *step = loop->strides[0];
    return step[TARGET] == 1 && step[SOURCE] != 0 && step[SOURCE] != 1 &&
           of_loop_bring_in(loop, SOURCE, 1, 1);
}

/* A transposition of short runs, in tiles that use the cache lines of both sides whole. */
static void visit_runs(const void *closure, const int64_t *offsets, int64_t rows, int64_t count) {
    enum { TILE = 16 };
    const copying *c = closure;
    const int64_t size = of_item_size(c->target->dtype), run = c->run;
    const int64_t step = c->loop.strides[0][SOURCE] * size;
    const int64_t row_step = c->loop.strides[1][TARGET] * size;
    char *const to = of_address(c->target, offsets[TARGET]);
    char *const from = of_address(c->source, offsets[SOURCE]);
    const of_dtype whole = run == 2 ? OF_INT16 : run == 4 ? OF_INT32 : OF_INT64;
    if (run == of_item_size(whole) && step % run == 0 && row_step % run == 0) {
        of_copy_rectangle((of_rectangle){to, whole, 1, row_step / run},
                          (of_rectangle){from, whole, step / run, 1}, rows, count);
        return;
    }
    for (int64_t left = 0; left < count; left += TILE)
        for (int64_t r = 0; r < rows; r++)
            for (int64_t i = left; i < of_min(left + TILE, count); i++)
                of_copy_line(to + r * row_step + i * run, from + i * step + r * run, run);
}

/* If short runs stay whole but trade places, takes them out of the loop and returns their bytes. */
static int64_t arrange_runs(of_loop *loop, int64_t size) {
    const int64_t length = loop->shape[0];
    if (loop->strides[0][TARGET] != 1 || loop->strides[0][SOURCE] != 1 ||
        length * size >= SHORT_RUN_BYTES || loop->strides[1][TARGET] != length ||
        !of_loop_bring_in(loop, SOURCE, length, 2))
        return 0;
    for (int d = 1; d < loop->rank; d++) of_loop_swap(loop, d - 1, d);
    loop->rank--, loop->total /= length;
    return length * size;
}

void of_copy(const of_context *context, const of_tensor *target, const of_tensor *source) {
    const int64_t total = of_numel(target);
    if (total == 0) return;
    const bool is_stored = source->origin != OF_POSITION;
    if (total < 2 * OF_WORK_PER_TASK && is_stored && source->dtype == target->dtype &&
        of_run_length(target) == total && of_run_length(source) == total) {
        of_copy_bytes(target->data, source->data, total * of_item_size(target->dtype));
        return;
    }
    copying c;
    c.target = target;
    c.source = source;
    of_loop_start(&c.loop, 2);
    for (int64_t d = 0; d < target->rank; d++) {
        const int64_t strides[] = {target->strides[d],
                                   of_broadcast_stride(source, target->rank, d)};
        of_loop_add(&c.loop, target->shape[d], strides);
    }
    of_loop_finish(&c.loop);
    const bool is_plain = is_stored && source->dtype == target->dtype;
    c.run = is_plain ? arrange_runs(&c.loop, of_item_size(target->dtype)) : 0;
    const bool transposes = c.run || (is_stored && arrange_transposition(&c.loop));
    /* A border's cost is in its cache lines. Sharing it out finds them on the core that wrote the
     * rest of them. */
    const int64_t *shape = c.loop.shape;
    const bool is_border =
        c.loop.strides[0][TARGET] >= LINE ||
        (shape[0] <= LINE / 2 && c.loop.strides[1][TARGET] >= LINE && !transposes);
    const int64_t cost = is_border ? LINE : transposes || target->dtype != source->dtype ? 2 : 1;
    /* Thin bands of a transposition would read the source in scraps. */
    const int64_t band =
        transposes ? of_min(c.loop.total / context->threads, shape[0] * of_min(shape[1], BAND_ROWS))
                   : 1;
    of_loop_run_coarsely(context, &c.loop, cost, band,
                         c.run       ? visit_runs
                         : is_stored ? visit_stored
                                     : visit_made_up,
                         &c);
}
