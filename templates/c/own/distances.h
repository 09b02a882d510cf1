/* The p-norm distances from one row to a group of others. The others have been copied to scratch,
 * padded with zeros to whole vectors and groups. Short ones are transposed too, so that each lane
 * has a pair of its own. */
#ifndef OF_DISTANCES_H
#define OF_DISTANCES_H

#include "copy.h"
#include "maths.h"
#include "pieces.h"
#include "shares.h"

enum {
    DISTANCE_BAND = 16,             /* rows that meet each other row while it is in the cache */
    DISTANCE_SHORT_ROW = 256,       /* features whose plain sum is accurate enough */
    DISTANCE_BLOCK = 64 * OF_LANES, /* features between additions in float64 */
    DISTANCE_TOGETHER = 4           /* independent sums, which hide the latency of adding */
};

typedef enum {
    DISTANCE_COUNT,
    DISTANCE_SUM,
    DISTANCE_SQUARES,
    DISTANCE_LARGEST,
    DISTANCE_POWERS
} distance_norm;

typedef struct {
    int64_t features, pitch; /* of the copy of the others */
    bool transposed;
    distance_norm norm;
    double p;
} distance_job;

typedef struct {
    of_vec sums[DISTANCE_TOGETHER];
} distance_sums;

#define DISTANCE_EACH_STEP(combine)                                                             \
    for (int64_t i = 0; i < steps; i++) {                                                       \
        const of_vec x =                                                                        \
            job->transposed ? v_splat(one[i * one_step]) : v_load(one + i * one_step);          \
        const of_real *y = others + i * step;                                                   \
        const of_vec d0 = x - v_load(y), d1 = x - v_load(y + apart);                            \
        const of_vec d2 = x - v_load(y + 2 * apart), d3 = x - v_load(y + 3 * apart);            \
        s0 = combine(s0, d0), s1 = combine(s1, d1), s2 = combine(s2, d2), s3 = combine(s3, d3); \
    }                                                                                           \
    break
#define DISTANCE_ADD_COUNT(sum, d) (sum + v_at_most(v_ceil(v_abs(d)), v_splat(1)))
#define DISTANCE_ADD_SIZE(sum, d) (sum + v_abs(d))
#define DISTANCE_ADD_SQUARE(sum, d) (sum + d * d)
#define DISTANCE_KEEP_LARGEST(sum, d) v_max(sum, v_abs(d))
#define DISTANCE_ADD_POWER(sum, d) (sum + distance_power(v_abs(d), (of_real)job->p))

#ifndef OF_PORTABLE
__attribute__((noinline))
#endif
static of_vec distance_power(of_vec x, of_real p) {
    return v_pow(x, v_splat(p));
}

/* Compares `one` with DISTANCE_TOGETHER others, which lie `apart`. */
static distance_sums distance_compare(const distance_job *job, const of_real *one,
                                      const of_real *others, int64_t apart, int64_t steps,
                                      int64_t step, int64_t one_step) {
    of_vec s0 = v_splat(0), s1 = s0, s2 = s0, s3 = s0;
    switch (job->norm) {
    case DISTANCE_COUNT: DISTANCE_EACH_STEP(DISTANCE_ADD_COUNT);
    case DISTANCE_SUM: DISTANCE_EACH_STEP(DISTANCE_ADD_SIZE);
    case DISTANCE_SQUARES: DISTANCE_EACH_STEP(DISTANCE_ADD_SQUARE);
    case DISTANCE_LARGEST: DISTANCE_EACH_STEP(DISTANCE_KEEP_LARGEST);
    case DISTANCE_POWERS: DISTANCE_EACH_STEP(DISTANCE_ADD_POWER);
    }
    return (distance_sums){{s0, s1, s2, s3}};
}

static double distance_fold(const distance_job *job, double total, of_vec sums) {
    if (job->norm != DISTANCE_LARGEST) return total + piece_add_lanes(0, sums);
    for (int lane = 0; lane < OF_LANES; lane++) {
        const of_real size = OF_LANE(sums, lane);
        if (size > total || size != size) total = size;
    }
    return total;
}

static inline int64_t distance_group(const distance_job *job) {
    return DISTANCE_TOGETHER * (job->transposed ? OF_LANES : 1);
}

/* Fills `distances` for the group from row `first` of the copy. The features of `one` are
 * `one_step` apart. If the copy is not transposed, that is 1, and they are padded as its rows are.
 */
static void distances_to_group(const distance_job *job, of_real *distances, const of_real *one,
                               int64_t one_step, const of_real *copy, int64_t first) {
    if (job->transposed) {
        const distance_sums found =
            distance_compare(job, one, copy + first, OF_LANES, job->features, job->pitch, one_step);
        for (int n = 0; n < DISTANCE_TOGETHER; n++) {
            of_vec sum = found.sums[n];
            if (job->norm == DISTANCE_SQUARES) sum = v_sqrt(sum);
            if (job->norm == DISTANCE_POWERS) sum = distance_power(sum, (of_real)(1 / job->p));
            v_store(distances + n * OF_LANES, sum);
        }
        return;
    }
    double totals[DISTANCE_TOGETHER] = {0};
    for (int64_t done = 0; done < job->pitch; done += DISTANCE_BLOCK) {
        const int64_t steps = of_min(DISTANCE_BLOCK, job->pitch - done) / OF_LANES;
        const distance_sums found =
            distance_compare(job, one + done, copy + first * job->pitch + done, job->pitch, steps,
                             OF_LANES, OF_LANES);
        for (int n = 0; n < DISTANCE_TOGETHER; n++)
            totals[n] = distance_fold(job, totals[n], found.sums[n]);
    }
    for (int n = 0; n < DISTANCE_TOGETHER; n++) {
        if (job->norm == DISTANCE_SQUARES) totals[n] = sqrt(totals[n]);
        if (job->norm == DISTANCE_POWERS) totals[n] = pow(totals[n], 1 / job->p);
        distances[n] = (of_real)totals[n];
    }
}

/* Returns how many elements the copy of so many rows has. */
static int64_t distance_plan(distance_job *job, int64_t rows, int64_t features, double p) {
    *job = (distance_job){.features = features, .p = p};
    job->norm = p == 0     ? DISTANCE_COUNT
                : p == 1   ? DISTANCE_SUM
                : p == 2   ? DISTANCE_SQUARES
                : isinf(p) ? DISTANCE_LARGEST
                           : DISTANCE_POWERS;
    job->transposed = job->features <= of_min(DISTANCE_SHORT_ROW, 4 * rows);
    rows = of_ceil_div(rows, distance_group(job)) * distance_group(job);
    /* The extra vector keeps the features of a group out of a single cache set. */
    job->pitch =
        job->transposed ? rows + OF_LANES : of_ceil_div(job->features, OF_LANES) * OF_LANES;
    return (job->transposed ? job->features : rows) * job->pitch;
}

/* Where the copy of `rows` rows lies. */
static of_tensor distance_copy(const distance_job *job, of_real *data, int64_t rows) {
    of_tensor copy = of_dense(data, OF_COMPUTE, 2, (const int64_t[]){rows, job->features});
    copy.strides[job->transposed] = job->pitch;
    copy.strides[!job->transposed] = 1;
    return copy;
}

#endif
