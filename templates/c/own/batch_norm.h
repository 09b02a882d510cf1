/* Normalises each channel (dim 1), by the batch's statistics when training and otherwise by the
 * running ones. Statistics are float64 sums of deviations from a value near the mean. */
#ifndef OF_BATCH_NORM_H
#define OF_BATCH_NORM_H

#include "copy.h"
#include "pieces.h"
#include "rules.h"
#include "shares.h"

/* `input` and `out` are row-major [images, channels, inner]. They may be the same tensor. */
typedef struct {
    const of_tensor *out, *save_mean, *save_invstd, *input, *weight, *bias;
    const of_tensor *running_mean, *running_var;
    bool training;
    double momentum, eps;
    int64_t images, channels, inner;
    int64_t together; /* channels in a tile */
    int64_t columns;  /* of a tile for each channel; a longer plane wraps around them */
} norm_job;

typedef struct {
    int64_t first, channels;
    double mean[PIECE], squares[PIECE]; /* for each channel; squares of deviations, summed */
} norm_tile;

static double norm_get(const of_tensor *t, int64_t offset) {
    double value;
    of_convert(&value, OF_FLOAT64, 1, of_address(t, offset), t->dtype, 1, 1);
    return value;
}

static double norm_of_channel(const of_tensor *t, int64_t channel, double otherwise) {
    return of_absent(t) ? otherwise : norm_get(t, channel * t->strides[0]);
}

static void norm_set(const of_tensor *t, int64_t channel, double value) {
    of_convert(of_address(t, channel * t->strides[0]), t->dtype, 1, &value, OF_FLOAT64, 1, 1);
}

static void norm_blend(const norm_job *job, const of_tensor *running, int64_t channel, double x) {
    if (of_absent(running)) return;
    const double before = norm_of_channel(running, channel, 0);
    norm_set(running, channel, job->momentum * x + (1 - job->momentum) * before);
}

/* Takes the tile's means as guesses, and replaces them. */
static void norm_measure(const norm_job *job, norm_tile *tile) {
    const int64_t width = tile->channels * job->columns, length = tile->channels * job->inner;
    double guess[PIECE], sums[PIECE], squares[PIECE];
    of_real buffer[PIECE];
    for (int64_t c = 0, i = 0; c < tile->channels; c++)
        for (; i < (c + 1) * job->columns; i++) {
            guess[i] = isfinite(tile->mean[c]) ? tile->mean[c] : 0;
            sums[i] = squares[i] = 0;
        }
    for (int64_t image = 0; image < job->images; image++) {
        const int64_t start = (image * job->channels + tile->first) * job->inner;
        for (int64_t done = 0; done < length; done += width) {
            const int64_t count = of_min(width, length - done);
            const of_real *x = piece_read(buffer, job->input, OF_COMPUTE, start + done, 1, count);
            int64_t i = 0;
            for (; i + PIECE_LANES <= count; i += PIECE_LANES) {
                const piece_totals deviation = piece_widen(x + i) - piece_load(guess + i);
                piece_store(sums + i, piece_load(sums + i) + deviation);
                piece_store(squares + i, piece_load(squares + i) + deviation * deviation);
            }
            for (; i < count; i++) {
                const double deviation = x[i] - guess[i];
                sums[i] += deviation;
                squares[i] += deviation * deviation;
            }
        }
    }
    for (int64_t c = 0, i = 0; c < tile->channels; c++) {
        double sum = 0, square = 0;
        for (; i < (c + 1) * job->columns; i++) sum += sums[i], square += squares[i];
        const double error = sum / (double)(job->images * job->inner);
        tile->mean[c] = guess[i - 1] + error;
        tile->squares[c] = square < sum * error ? 0 : square - sum * error;
    }
}

/* Returns a channel's 1 / deviation, and records its statistics. */
static double norm_settle(const norm_job *job, norm_tile *tile, int64_t c) {
    const int64_t channel = tile->first + c;
    if (!job->training) {
        tile->mean[c] = norm_of_channel(job->running_mean, channel, 0);
        return 1 / sqrt(norm_of_channel(job->running_var, channel, 1) + job->eps);
    }
    const double count = (double)(job->images * job->inner), variance = tile->squares[c] / count;
    /* As in PyTorch, a channel with no spread and no eps becomes its bias, not NaN. */
    const double invstd = variance == 0 && job->eps == 0 ? 0 : 1 / sqrt(variance + job->eps);
    norm_set(job->save_mean, channel, tile->mean[c]);
    norm_set(job->save_invstd, channel, invstd);
    norm_blend(job, job->running_mean, channel, tile->mean[c]);
    norm_blend(job, job->running_var, channel, tile->squares[c] / (count - 1));
    return invstd;
}

static void norm_apply(const norm_job *job, norm_tile *tile) {
    const int64_t width = tile->channels * job->columns, length = tile->channels * job->inner;
    of_real means[PIECE], scales[PIECE], shifts[PIECE], buffer[PIECE];
    for (int64_t c = 0, i = 0; c < tile->channels; c++) {
        const double scale =
            norm_settle(job, tile, c) * norm_of_channel(job->weight, tile->first + c, 1);
        const of_real mean = (of_real)tile->mean[c];
        /* What rounding takes from the mean goes into the shift. */
        const double lost = (tile->mean[c] - mean) * scale;
        const double shift =
            norm_of_channel(job->bias, tile->first + c, 0) - (isfinite(lost) ? lost : 0);
        for (; i < (c + 1) * job->columns; i++)
            means[i] = mean, scales[i] = (of_real)scale, shifts[i] = (of_real)shift;
    }
    for (int64_t image = 0; image < job->images; image++) {
        const int64_t start = (image * job->channels + tile->first) * job->inner;
        for (int64_t done = 0; done < length; done += width) {
            const int64_t count = of_min(width, length - done);
            const of_real *x = piece_read(buffer, job->input, OF_COMPUTE, start + done, 1, count);
            of_real *to = piece_target(buffer, job->out, start + done);
            int64_t i = 0;
            for (; i + OF_LANES <= count; i += OF_LANES)
                v_store(to + i, (v_load(x + i) - v_load(means + i)) * v_load(scales + i) +
                                    v_load(shifts + i));
            for (; i < count; i++) to[i] = (x[i] - means[i]) * scales[i] + shifts[i];
            piece_write(job->out, start + done, to, count);
        }
    }
}

static void norm_tiles(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const norm_job *job = closure;
    norm_tile tile;
    for (int64_t index = first; index < end; index++) {
        tile.first = index * job->together;
        tile.channels = of_min(job->together, job->channels - tile.first);
        if (job->training) {
            for (int64_t c = 0; c < tile.channels; c++)
                tile.mean[c] =
                    job->images ? norm_get(job->input, (tile.first + c) * job->inner) : 0;
            norm_measure(job, &tile);
            /* Only float64 data has no digits to spare for a poor first guess. */
            if (OF_COMPUTE == OF_FLOAT64) norm_measure(job, &tile);
        }
        norm_apply(job, &tile);
    }
}

static int64_t batch_norm_scratch(int threads, const of_tensor *out, const of_tensor *save_mean,
                                  const of_tensor *save_invstd, const of_tensor *input,
                                  const of_tensor *weight, const of_tensor *bias,
                                  const of_tensor *running_mean, const of_tensor *running_var,
                                  bool training, double momentum, double eps) {
    (void)threads, (void)out, (void)save_mean, (void)save_invstd, (void)input, (void)weight;
    (void)bias, (void)running_mean, (void)running_var, (void)training, (void)momentum, (void)eps;
    return 0;
}

static void batch_norm_run(const of_context *context, const of_tensor *out,
                           const of_tensor *save_mean, const of_tensor *save_invstd,
                           const of_tensor *input, const of_tensor *weight, const of_tensor *bias,
                           const of_tensor *running_mean, const of_tensor *running_var,
                           bool training, double momentum, double eps) {
    const bool empty = of_numel(out) == 0;
    if (empty && !training) return;
    if (!empty && !of_is_row_major(input)) {
        of_copy(context, out, input);
        input = out;
    }
    norm_job job = {out,          save_mean,   save_invstd, input,    weight,    bias,
                    running_mean, running_var, training,    momentum, .eps = eps};
    job.images = empty ? 0 : out->shape[0];
    job.channels = out->shape[1];
    job.inner = empty ? 1 : piece_inner(out, 1);
    /* Filling and adding up the columns must cost much less than the elements that use them. */
    job.together = of_max(1, PIECE / 4 / job.inner);
    job.columns = of_min(job.inner, job.images * job.inner >= 32 * PIECE ? PIECE : PIECE / 4);
    of_share(context, of_ceil_div(job.channels, job.together),
             (training ? 4 : 2) * (double)(job.images * job.together * job.inner), norm_tiles,
             &job);
}

#endif
