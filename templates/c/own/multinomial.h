/* Draws positions in proportion to weights. With replacement, each draw is looked up among the
 * row's running sums. Without, the positions race, and topk finds the winners. */
#ifndef OF_MULTINOMIAL_H
#define OF_MULTINOMIAL_H

#include "maths.h"
#include "noise.h"
#include "topk.h"

enum { MULTINOMIAL_IS_WIDE = OF_COMPUTE == OF_FLOAT64 };

typedef struct {
    const of_tensor *out, *weights;
    int64_t seed;
    void *scratch; /* a row of sums for each worker, or else the scores of all rows */
} multinomial_job;

/* What `rand` makes from position `first` on, in whole vectors. */
static void multinomial_uniform(of_real *to, int64_t seed, int64_t first, int64_t count) {
    float words[PIECE];
    for (int word = 0; word <= MULTINOMIAL_IS_WIDE; word++) {
        of_make_noise(words, seed, word, first, 1, count);
        for (int64_t i = 0; i < of_ceil_div(count, OF_LANES) * OF_LANES; i++)
            to[i] = word ? to[i] + words[i] * (of_real)0x1p-24 : words[i];
    }
}

static const of_real *multinomial_piece(of_real *buffer, const of_tensor *weights, int64_t row,
                                        int64_t done) {
    const int64_t step = weights->strides[1], count = of_min(PIECE, weights->shape[1] - done);
    return piece_read(buffer, weights, OF_COMPUTE, row * weights->strides[0] + done * step, step,
                      count);
}

/* Weights are divided by this where their sums or scores could overflow. */
static of_real multinomial_largest(const of_tensor *weights, int64_t row) {
    of_real buffer[PIECE], largest = 0;
    for (int64_t done = 0; done < weights->shape[1]; done += PIECE) {
        const of_real *from = multinomial_piece(buffer, weights, row, done);
        for (int64_t i = 0; i < of_min(PIECE, weights->shape[1] - done); i++)
            largest = from[i] > largest ? from[i] : largest;
    }
    return largest;
}

static void multinomial_look_up(const void *closure, int64_t first, int64_t end, int worker) {
    const multinomial_job *job = closure;
    const int64_t length = job->weights->shape[1], draws = job->out->shape[1];
    double *sums = (double *)job->scratch + worker * length;
    of_real buffer[PIECE];
    for (int64_t row = first; row < end; row++) {
        const double unit = MULTINOMIAL_IS_WIDE ? multinomial_largest(job->weights, row) : 1;
        double total = 0;
        for (int64_t done = 0; done < length; done += PIECE) {
            const of_real *from = multinomial_piece(buffer, job->weights, row, done);
            const int64_t count = of_min(PIECE, length - done);
            double *to = sums + done;
            int64_t i = 0;
            for (; i + 4 <= count; i += 4) { /* only every fourth addition waits for the total */
                const double a = from[i] / unit, b = a + from[i + 1] / unit;
                const double c = b + from[i + 2] / unit, d = c + from[i + 3] / unit;
                to[i] = total + a, to[i + 1] = total + b, to[i + 2] = total + c;
                to[i + 3] = total += d;
            }
            for (; i < count; i++) to[i] = total += from[i] / unit;
        }
        for (int64_t draw = 0; draw < draws; draw++) {
            const int64_t at = row * draws + draw;
            if (draw % PIECE == 0)
                multinomial_uniform(buffer, job->seed, at, of_min(PIECE, draws - draw));
            const double mark = buffer[draw % PIECE] * total;
            int64_t low = 0;
            for (int64_t left = length; left > 1; left -= left / 2)
                low += sums[low + left / 2 - 1] <= mark ? left / 2 : 0;
            ((int64_t *)job->out->data)[at] = low;
        }
    }
}

static void multinomial_race(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const multinomial_job *job = closure;
    const int64_t length = job->weights->shape[1];
    const of_vec least = v_splat((of_real)(MULTINOMIAL_IS_WIDE ? 0x1p-49 : 0x1p-25));
    of_real buffer[PIECE], waits[PIECE];
    for (int64_t row = first; row < end; row++) {
        const of_real largest = multinomial_largest(job->weights, row);
        for (int64_t done = 0; done < length; done += PIECE) {
            const int64_t at = row * length + done, count = of_min(PIECE, length - done);
            const of_real *from = multinomial_piece(buffer, job->weights, row, done);
            multinomial_uniform(waits, job->seed, at, count);
            for (int64_t i = 0; i < count; i += OF_LANES)
                v_store(waits + i, -v_log1p(-v_max(v_load(waits + i), least)));
            for (int64_t i = 0; i < count; i++)
                ((of_real *)job->scratch)[at + i] = from[i] / largest / waits[i];
        }
    }
}

/* The bytes of a row-major copy in the compute dtype. No larger one has room. */
static int64_t multinomial_room(const of_tensor *t) {
    return (of_min(of_numel(t), 1LL << 54) * (int64_t)sizeof(of_real) + 63) / 64 * 64;
}

static int64_t multinomial_scratch(int threads, const of_tensor *out, const of_tensor *weights,
                                   bool replaces, int64_t seed) {
    (void)seed;
    if (replaces) return of_min(threads, out->shape[0]) * of_min(weights->shape[1], 1LL << 44) * 8;
    return multinomial_room(weights) + multinomial_room(out) +
           topk_scratch(threads, out, out, weights, 1, true);
}

static void multinomial_run(const of_context *context, const of_tensor *out,
                            const of_tensor *weights, bool replaces, int64_t seed) {
    if (of_numel(out) == 0) return;
    const multinomial_job job = {out, weights, seed, context->scratch};
    of_context few = *context; /* only so many have scratch */
    few.threads = (int)of_min(few.threads, out->shape[0]);
    of_share(&few, out->shape[0], 16 * (double)(weights->shape[1] + out->shape[1]),
             replaces ? multinomial_look_up : multinomial_race, &job);
    if (replaces) return;
    const of_tensor scores = of_dense(job.scratch, OF_COMPUTE, 2, weights->shape);
    const of_tensor best =
        of_dense((char *)job.scratch + multinomial_room(weights), OF_COMPUTE, 2, out->shape);
    few.scratch = (char *)best.data + multinomial_room(out);
    topk_run(&few, &best, out, &scores, 1, true);
}

#endif
