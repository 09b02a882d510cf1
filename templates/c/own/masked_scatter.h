/* out = self, but where `mask` is set it gets the elements of `source`, in row-major order. */
#ifndef OF_MASKED_SCATTER_H
#define OF_MASKED_SCATTER_H

#include "copy.h"
#include "index_mask.h"

typedef struct {
    index_pair pair;
    walk source;
} masked_scatter_job;

/* Turns the block's positions in the source into offsets. */
static void masked_scatter_place(const void *closure, const index_block *block) {
    const masked_scatter_job *job = closure;
    index_block b = *block;
    b.step[LISTED] = walk_step(&job->source, LISTED);
    b.pick_step *= b.step[LISTED];
    walk_cursor c;
    for (walk_seek(&job->source, &c, b.start[LISTED], b.picks * b.length); c.left;) {
        b.picks = walk_run(&job->source, &c) / b.length;
        b.start[LISTED] = c.offsets[LISTED];
        index_place(&job->pair, &b);
        b.found += b.picks;
        walk_advance(&job->source, &c, b.picks * b.length);
    }
}

static int64_t masked_scatter_scratch(int threads, const of_tensor *out, const of_tensor *self,
                                      const of_tensor *mask, const of_tensor *source) {
    (void)threads, (void)out, (void)self, (void)mask, (void)source;
    return 0;
}

static void masked_scatter_run(const of_context *context, const of_tensor *out,
                               const of_tensor *self, const of_tensor *mask,
                               const of_tensor *source) {
    of_copy(context, out, self);
    if (of_numel(source) == 0) return;
    of_counted number;
    source = of_as_counted(source, &number);
    masked_scatter_job job;
    job.pair = (index_pair){out, source};
    walk_start(&job.source);
    for (int64_t d = 0; d < source->rank; d++)
        walk_add(&job.source, source->shape[d], 0, source->strides[d]);
    /* A row could straddle two runs of the source, unless it has only one. */
    mask_visit(context, mask, out->strides, job.source.total, job.source.last == 0,
               masked_scatter_place, &job);
}

#endif
