/* The p-norm distance between each pair of rows, in the order (0, 1), (0, 2) ... (1, 2) ...
 * The rows are first copied to scratch, padded with zeros to whole vectors. Short ones are
 * transposed too, so that each lane has a pair of its own. */
#ifndef OF_PDIST_H
#define OF_PDIST_H

#include "copy.h"
#include "maths.h"
#include "pieces.h"
#include "shares.h"

enum {
    PDIST_BAND = 16,             /* rows that meet each later row while it is in the cache */
    PDIST_SHORT_ROW = 256,       /* features whose plain sum is accurate enough */
    PDIST_BLOCK = 64 * OF_LANES, /* features between additions in float64 */
    PDIST_TOGETHER = 4           /* independent sums, which hide the latency of adding */
};

typedef enum { PDIST_COUNT, PDIST_SUM, PDIST_SQUARES, PDIST_LARGEST, PDIST_POWERS } pdist_norm;

typedef struct {
    const of_tensor *out;
    of_real *copy;
    int64_t rows, features, pitch;
    bool transposed;
    pdist_norm norm;
    double p;
} pdist_job;

typedef struct {
    of_vec sums[PDIST_TOGETHER];
} pdist_sums;

#define PDIST_EACH_STEP(combine)                                                                \
    for (int64_t i = 0; i < steps; i++) {                                                       \
        const of_vec x = job->transposed ? v_splat(one[i * step]) : v_load(one + i * step);     \
        const of_real *y = others + i * step;                                                   \
        const of_vec d0 = x - v_load(y), d1 = x - v_load(y + apart);                            \
        const of_vec d2 = x - v_load(y + 2 * apart), d3 = x - v_load(y + 3 * apart);            \
        s0 = combine(s0, d0), s1 = combine(s1, d1), s2 = combine(s2, d2), s3 = combine(s3, d3); \
    }                                                                                           \
    break
#define PDIST_ADD_COUNT(sum, d) (sum + v_at_most(v_ceil(v_abs(d)), v_splat(1)))
#define PDIST_ADD_SIZE(sum, d) (sum + v_abs(d))
#define PDIST_ADD_SQUARE(sum, d) (sum + d * d)
#define PDIST_KEEP_LARGEST(sum, d) v_max(sum, v_abs(d))
#define PDIST_ADD_POWER(sum, d) (sum + pdist_power(v_abs(d), (of_real)job->p))

#ifndef OF_PORTABLE
__attribute__((noinline))
#endif
static of_vec pdist_power(of_vec x, of_real p) {
    return v_pow(x, v_splat(p));
}

/* Compares `one` with PDIST_TOGETHER others, which lie `apart`. */
static pdist_sums pdist_compare(const pdist_job *job, const of_real *one, const of_real *others,
                                int64_t apart, int64_t steps, int64_t step) {
    of_vec s0 = v_splat(0), s1 = s0, s2 = s0, s3 = s0;
    switch (job->norm) {
    case PDIST_COUNT: PDIST_EACH_STEP(PDIST_ADD_COUNT);
    case PDIST_SUM: PDIST_EACH_STEP(PDIST_ADD_SIZE);
    case PDIST_SQUARES: PDIST_EACH_STEP(PDIST_ADD_SQUARE);
    case PDIST_LARGEST: PDIST_EACH_STEP(PDIST_KEEP_LARGEST);
    case PDIST_POWERS: PDIST_EACH_STEP(PDIST_ADD_POWER);
    }
    return (pdist_sums){{s0, s1, s2, s3}};
}

/* Writes the distances from row `i` to those of the `count` rows from `j` on that follow it. */
static void pdist_write(const pdist_job *job, int64_t i, int64_t j, const of_real *distances,
                        int64_t count) {
    const int64_t first = of_max(j, i + 1), end = of_min(j + count, job->rows);
    const int64_t at = i * job->rows - i * (i + 1) / 2 + first - i - 1;
    if (first < end)
        of_convert(of_address(job->out, at), job->out->dtype, 1, distances + (first - j),
                   OF_COMPUTE, 1, end - first);
}

static void pdist_short_rows(const pdist_job *job, int64_t i, int64_t j) {
    const pdist_sums found =
        pdist_compare(job, job->copy + i, job->copy + j, OF_LANES, job->features, job->pitch);
    of_real distances[PDIST_TOGETHER * OF_LANES];
    for (int n = 0; n < PDIST_TOGETHER; n++) {
        of_vec sum = found.sums[n];
        if (job->norm == PDIST_SQUARES) sum = v_sqrt(sum);
        if (job->norm == PDIST_POWERS) sum = pdist_power(sum, (of_real)(1 / job->p));
        v_store(distances + n * OF_LANES, sum);
    }
    pdist_write(job, i, j, distances, PDIST_TOGETHER * OF_LANES);
}

static double pdist_fold(const pdist_job *job, double total, of_vec sums) {
    if (job->norm != PDIST_LARGEST) return total + piece_add_lanes(0, sums);
    for (int lane = 0; lane < OF_LANES; lane++) {
        const of_real size = OF_LANE(sums, lane);
        if (size > total || size != size) total = size;
    }
    return total;
}

static void pdist_long_rows(const pdist_job *job, int64_t i, int64_t j) {
    double totals[PDIST_TOGETHER] = {0};
    of_real distances[PDIST_TOGETHER];
    for (int64_t done = 0; done < job->pitch; done += PDIST_BLOCK) {
        const pdist_sums found =
            pdist_compare(job, job->copy + i * job->pitch + done, job->copy + j * job->pitch + done,
                          job->pitch, of_min(PDIST_BLOCK, job->pitch - done) / OF_LANES, OF_LANES);
        for (int n = 0; n < PDIST_TOGETHER; n++)
            totals[n] = pdist_fold(job, totals[n], found.sums[n]);
    }
    for (int n = 0; n < PDIST_TOGETHER; n++) {
        if (job->norm == PDIST_SQUARES) totals[n] = sqrt(totals[n]);
        if (job->norm == PDIST_POWERS) totals[n] = pow(totals[n], 1 / job->p);
        distances[n] = (of_real)totals[n];
    }
    pdist_write(job, i, j, distances, PDIST_TOGETHER);
}

static inline int64_t pdist_group(const pdist_job *job) {
    return PDIST_TOGETHER * (job->transposed ? OF_LANES : 1);
}

/* Early bands have the most pairs, so they alternate with late ones. */
static void pdist_bands(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const pdist_job *job = closure;
    const int64_t bands = of_ceil_div(job->rows, PDIST_BAND), group = pdist_group(job);
    for (int64_t turn = first; turn < end; turn++) {
        const int64_t top = (turn % 2 ? bands - 1 - turn / 2 : turn / 2) * PDIST_BAND;
        for (int64_t j = top / group * group; j < job->rows; j += group) {
            const int64_t bottom = of_min(top + PDIST_BAND, of_min(j + group, job->rows) - 1);
            for (int64_t i = top; i < bottom; i++)
                (job->transposed ? pdist_short_rows : pdist_long_rows)(job, i, j);
        }
    }
}

/* Returns the size of the copy in bytes. A broadcast `self` may be too large for any memory. */
static int64_t pdist_plan(pdist_job *job, const of_tensor *out, const of_tensor *self, double p) {
    *job = (pdist_job){.out = out, .rows = self->shape[0], .features = self->shape[1], .p = p};
    if (of_numel(self) > 1LL << 52) return 1LL << 60;
    job->norm = p == 0     ? PDIST_COUNT
                : p == 1   ? PDIST_SUM
                : p == 2   ? PDIST_SQUARES
                : isinf(p) ? PDIST_LARGEST
                           : PDIST_POWERS;
    job->transposed = job->features <= of_min(PDIST_SHORT_ROW, 4 * job->rows);
    const int64_t rows = of_ceil_div(job->rows, pdist_group(job)) * pdist_group(job);
    /* The extra vector keeps the features of a group out of a single cache set. */
    job->pitch =
        job->transposed ? rows + OF_LANES : of_ceil_div(job->features, OF_LANES) * OF_LANES;
    return (job->transposed ? job->features : rows) * job->pitch * OF_REAL_BYTES;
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
    of_tensor copy = *self;
    copy.data = job.copy = memset(context->scratch, 0, (size_t)bytes);
    copy.dtype = OF_COMPUTE;
    copy.strides[job.transposed] = job.pitch;
    copy.strides[!job.transposed] = 1;
    of_copy(context, &copy, self);
    of_share(context, of_ceil_div(job.rows, PDIST_BAND), PDIST_BAND * (double)of_numel(self),
             pdist_bands, &job);
}

#endif
