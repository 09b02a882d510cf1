/* The p-norm distance from each row of `x1` to each row of `x2`, over broadcast batches. A unit of
 * work is a band of the first against a block of the second, which stays in the cache. */
#ifndef OF_CDIST_H
#define OF_CDIST_H

#include "distances.h"
#include "loops.h"

enum { CDIST_BLOCK = 32768 /* elements */, CDIST_ALIGNMENT = OF_SCRATCH_ALIGNMENT / OF_REAL_BYTES };

typedef struct {
    distance_job distances;
    const of_tensor *out, *x1, *x2;
    int64_t rows, columns, block; /* `block` counts rows of x2 */
    int64_t bands, blocks, band_pitch, band_at, per_worker;
    of_real *scratch;
} cdist_job;

/* So many rows of one batch, from `first` on. */
static of_tensor cdist_rows(const of_tensor *t, const of_tensor *out, int64_t batch, int64_t first,
                            int64_t rows) {
    const int64_t row_dim = t->rank - 2;
    int64_t offset = first * t->strides[row_dim];
    for (int64_t d = out->rank - 3; d >= 0; batch /= out->shape[d--])
        offset += batch % out->shape[d] * of_broadcast_stride(t, out->rank, d);
    of_tensor part = of_dense(of_address(t, offset), t->dtype, 2,
                              (const int64_t[]){rows, t->shape[row_dim + 1]});
    part.strides[0] = t->strides[row_dim], part.strides[1] = t->strides[row_dim + 1];
    return part;
}

static void cdist_units(const void *closure, int64_t first, int64_t end, int worker) {
    const cdist_job *job = closure;
    const distance_job *d = &job->distances;
    const of_context alone = {.threads = 1};
    const int64_t group = distance_group(d);
    of_real *const copy = job->scratch + worker * job->per_worker, *const band =
                                                                       copy + job->band_at;
    memset(copy, 0, (size_t)job->per_worker * sizeof *copy);
    for (int64_t unit = first; unit < end; unit++) {
        const int64_t top = unit % job->bands * DISTANCE_BAND,
                      batch = unit / job->bands / job->blocks;
        const int64_t left = unit / job->bands % job->blocks * job->block;
        const int64_t rows = of_min(DISTANCE_BAND, job->rows - top);
        const int64_t columns = of_min(job->block, job->columns - left);
        if (unit == first || top == 0) {
            const of_tensor from = cdist_rows(job->x2, job->out, batch, left, columns);
            const of_tensor to = distance_copy(d, copy, columns);
            of_copy(&alone, &to, &from);
        }
        const of_tensor from = cdist_rows(job->x1, job->out, batch, top, rows);
        of_tensor to = of_dense(band, OF_COMPUTE, 2, from.shape);
        to.strides[0] = job->band_pitch;
        of_copy(&alone, &to, &from);
        for (int64_t j = 0; j < columns; j += group) {
            for (int64_t i = 0; i < rows; i++) {
                of_real distances[DISTANCE_TOGETHER * OF_LANES];
                const int64_t at = (batch * job->rows + top + i) * job->columns + left + j;
                distances_to_group(d, distances, band + i * job->band_pitch, 1, copy, j);
                of_convert(of_address(job->out, at), job->out->dtype, 1, distances, OF_COMPUTE, 1,
                           of_min(group, columns - j));
            }
        }
    }
}

/* Returns the bytes of scratch for one worker. Broadcast rows may be too long for any memory. */
static int64_t cdist_plan(cdist_job *job, const of_tensor *out, const of_tensor *x1,
                          const of_tensor *x2, double p) {
    enum { WIDEST_GROUP = DISTANCE_TOGETHER * OF_LANES };
    const int64_t features = x1->shape[x1->rank - 1];
    *job = (cdist_job){.out = out, .x1 = x1, .x2 = x2};
    if (features > 1LL << 40) return 1LL << 48;
    job->rows = out->shape[out->rank - 2], job->columns = out->shape[out->rank - 1];
    const int64_t group = features <= DISTANCE_SHORT_ROW ? WIDEST_GROUP : DISTANCE_TOGETHER;
    job->block =
        of_min(of_ceil_div(CDIST_BLOCK, of_max(features, 1) * group) * group, job->columns);
    job->bands = of_ceil_div(job->rows, DISTANCE_BAND);
    job->blocks = of_ceil_div(job->columns, job->block);
    job->band_at = distance_plan(&job->distances, job->block, features, p);
    job->band_pitch = of_ceil_div(features, OF_LANES) * OF_LANES;
    const int64_t elements = job->band_at + of_min(DISTANCE_BAND, job->rows) * job->band_pitch;
    job->per_worker = of_ceil_div(elements, CDIST_ALIGNMENT) * CDIST_ALIGNMENT;
    return job->per_worker * OF_REAL_BYTES;
}

static int64_t cdist_scratch(int threads, const of_tensor *out, const of_tensor *x1,
                             const of_tensor *x2, double p) {
    cdist_job job;
    return of_numel(out) ? threads * cdist_plan(&job, out, x1, x2, p) : 0;
}

static void cdist_run(const of_context *context, const of_tensor *out, const of_tensor *x1,
                      const of_tensor *x2, double p) {
    if (of_numel(out) == 0) return;
    cdist_job job;
    if (cdist_plan(&job, out, x1, x2, p) == 0) { /* there are no features */
        memset(out->data, 0, (size_t)(of_numel(out) * of_item_size(out->dtype)));
        return;
    }
    job.scratch = context->scratch;
    const int64_t batches = of_numel(out) / job.rows / job.columns;
    const double cost =
        (double)(of_min(DISTANCE_BAND, job.rows) * job.block) * (double)job.distances.features;
    of_share(context, batches * job.blocks * job.bands, cost, cdist_units, &job);
}

#endif
