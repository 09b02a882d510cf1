/* The coordinates of the elements that are not zero, a row for each. */
#ifndef OF_NONZERO_H
#define OF_NONZERO_H

#include "index_mask.h"

/* The coordinates are packed into one offset, a field of bits for each dim, so that no division is
 * needed to get them back. When rows are short, or the fields do not fit, the offset is instead the
 * row-major position, which lets the scan merge dims. */
typedef struct {
    const of_tensor *out, *self;
    bool is_packed;
    int bits[OF_MAX_RANK];
} nonzero_job;

enum { NONZERO_LONG_ROW = 32 };

static void nonzero_write(const void *closure, const index_block *block) {
    const nonzero_job *job = closure;
    const int64_t rank = job->self->rank, count = block->picks;
    int64_t *out = (int64_t *)job->out->data + block->start[LISTED] * rank, rest[WALK_BLOCK];
    const int64_t *found = block->found;
    for (int64_t d = rank - 1; d > 0; d--, found = rest) {
        const int64_t size = job->self->shape[d], bits = job->bits[d];
        if (job->is_packed || size == (int64_t)1 << bits) {
            for (int64_t i = 0; i < count; i++) {
                const int64_t offset = found[i];
                out[i * rank + d] = offset & (((int64_t)1 << bits) - 1);
                rest[i] = offset >> bits;
            }
            continue;
        }
        for (int64_t i = 0; i < count; i++) {
            const int64_t offset = found[i], above = offset / size;
            out[i * rank + d] = offset - above * size;
            rest[i] = above;
        }
    }
    if (rank == 1) memcpy(out, found, (size_t)count * sizeof *out);
    else
        for (int64_t i = 0; i < count; i++) out[i * rank] = found[i];
}

static int64_t nonzero_scratch(int threads, const of_tensor *out, const of_tensor *self) {
    (void)threads, (void)out, (void)self;
    return 0;
}

static void nonzero_run(const of_context *context, const of_tensor *out, const of_tensor *self) {
    if (of_numel(out) == 0) return;
    nonzero_job job = {.out = out, .self = self};
    int all_bits = 0;
    for (int64_t d = 0; d < self->rank; d++) {
        while (job.bits[d] < 62 && (int64_t)1 << job.bits[d] < self->shape[d]) job.bits[d]++;
        all_bits += job.bits[d];
    }
    job.is_packed = all_bits < 62 && self->shape[self->rank - 1] >= NONZERO_LONG_ROW;
    int64_t strides[OF_MAX_RANK];
    for (int64_t d = self->rank - 1, stride = 1; d >= 0; d--) {
        strides[d] = stride;
        stride *= job.is_packed ? (int64_t)1 << job.bits[d] : self->shape[d];
    }
    mask_visit(context, self, strides, out->shape[0], false, nonzero_write, &job);
}

#endif
