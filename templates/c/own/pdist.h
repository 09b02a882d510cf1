/* The p-norm distance between each pair of rows, in the order (0, 1), (0, 2) ... (1, 2) ... */
#ifndef OF_PDIST_H
#define OF_PDIST_H

#include "distances.h"

typedef struct {
    distance_job distances;
    const of_tensor *out;
    of_real *copy;
    int64_t rows;
} pdist_job;

/* Writes the distances from row `i` to those rows of the group at `j` that follow it. */
static void pdist_group(const pdist_job *job, int64_t i, int64_t j) {
    const distance_job *d = &job->distances;
    of_real distances[DISTANCE_TOGETHER * OF_LANES];
    if (d->transposed) distances_to_group(d, distances, job->copy + i, d->pitch, job->copy, j);
    else distances_to_group(d, distances, job->copy + i * d->pitch, 1, job->copy, j);
    const int64_t first = of_max(j, i + 1), end = of_min(j + distance_group(d), job->rows);
    const int64_t at = i * job->rows - i * (i + 1) / 2 + first - i - 1;
    if (first < end)
        of_convert(of_address(job->out, at), job->out->dtype, 1, distances + (first - j),
                   OF_COMPUTE, 1, end - first);
}

/* Early bands have the most pairs, so they alternate with late ones. */
static void pdist_bands(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const pdist_job *job = closure;
    const int64_t bands = of_ceil_div(job->rows, DISTANCE_BAND),
                  group = distance_group(&job->distances);
    for (int64_t turn = first; turn < end; turn++) {
        const int64_t top = (turn % 2 ? bands - 1 - turn / 2 : turn / 2) * DISTANCE_BAND;
        for (int64_t j = top / group * group; j < job->rows; j += group) {
            const int64_t bottom = of_min(top + DISTANCE_BAND, of_min(j + group, job->rows) - 1);
            for (int64_t i = top; i < bottom; i++) pdist_group(job, i, j);
        }
    }
}

/* Returns the size of the copy in bytes. A broadcast `self` may be too large for any memory. */
static int64_t pdist_plan(pdist_job *job, const of_tensor *out, const of_tensor *self, double p) {
    *job = (pdist_job){.out = out, .rows = self->shape[0]};
    if (of_numel(self) > 1LL << 52) return 1LL << 60;
    return distance_plan(&job->distances, job->rows, self->shape[1], p) * OF_REAL_BYTES;
}

static int64_t pdist_scratch(int threads, const of_tensor *out, const of_tensor *self, double p) {
    (void)threads;
    pdist_job job;
    return of_numel(out) ? pdist_plan(&job, out, self, p) : 0;
}

static void pdist_run(const of_context *context, const of_tensor *out, const of_tensor *self,
                      double p) {
    if (of_numel(out) == 0) return;
    if (self->shape[1] == 0) {
        memset(out->data, 0, (size_t)(of_numel(out) * of_item_size(out->dtype)));
        return;
    }
    pdist_job job;
    const int64_t bytes = pdist_plan(&job, out, self, p);
    job.copy = memset(context->scratch, 0, (size_t)bytes);
    const of_tensor copy = distance_copy(&job.distances, job.copy, job.rows);
    of_copy(context, &copy, self);
    of_share(context, of_ceil_div(job.rows, DISTANCE_BAND), DISTANCE_BAND * (double)of_numel(self),
             pdist_bands, &job);
}

#endif
