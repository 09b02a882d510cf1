/* Winograd's method for one call: a part's input is copied channels-last, the weights are
 * transformed as they are wanted, and the outputs are turned back to row-major.
 *
 * It gives up at a sum that is not finite, which may be an infinite weight times padding that a
 * transposed convolution does not have. The caller then starts again. */
#ifndef OF_CONVOLUTION_WINOGRAD_H
#define OF_CONVOLUTION_WINOGRAD_H

#include "convolution_shape.h"
#include "winograd.h"

#if GEMM_TUNED_FLOAT32

enum {
    WINOGRAD_MIN_INPUTS = 128, /* with fewer, the direct sums take the time that was saved */
    WINOGRAD_MIN_TILES = 64,   /* in a part, for each of which the weights are transformed anew */
    WINOGRAD_MAX_TILES = 200,
    WINOGRAD_PLANE = 32768, /* elements of the input's transform that a plane aims for */
    WINOGRAD_COLUMNS = 64   /* that meet a plane while it is in cache */
};

typedef struct {
    winograd_job job;
    const conv_shape *shape;
    bool transposed;
    gemm_source input;
    int64_t plane_stride, kernels_at, bias_at, pixels_at, out_at; /* the planes come first */
} conv_winograd;

static inline const conv_winograd *conv_winograd_of(const winograd_part *part) {
    return (const void *)part->job;
}

/* Copies `count` pixels of a row of the input, from `at` on. */
static void conv_winograd_read(const conv_winograd *self, float *to, int64_t at, int64_t count) {
    const conv_shape *shape = self->shape;
    const int64_t channels = shape->inputs, stride = shape->input->strides[1];
    if (shape->x.input_stride != 1 || count < 4) {
        for (int64_t x = 0; x < count; x++)
            gemm_read(to + x * channels, &self->input, at + x * shape->x.input_stride, stride,
                      channels);
        return;
    }
    for (int64_t done = 0; done < channels; done += OF_LANES) {
        const int64_t c = of_min(done, channels - OF_LANES);
        gemm_transpose(to + c, channels, gemm_reals(&self->input) + at + c * stride, stride, count);
    }
}

/* A band shares two rows of its padded input with one that is right above it. */
static void conv_winograd_open_band(const winograd_part *part, winograd_band *band) {
    const conv_winograd *self = conv_winograd_of(part);
    const conv_axis *y = &self->shape->y, *x = &self->shape->x;
    const int64_t *strides = self->shape->input->strides, channels = self->job.channels;
    const int64_t pitch = band->input_pitch = (band->width + 2) * channels;
    float *to = part->own + self->pixels_at;
    int64_t row = 0;
    if (band > part->bands) {
        const winograd_band *above = band - 1;
        to = (float *)above->input + (above->height + 2) * above->input_pitch;
        if (above->image == band->image && above->width == band->width && above->x == band->x)
            row = 2;
    }
    band->input = to - row * pitch;
    const int64_t top = band->y - (self->transposed ? 2 - y->padding : y->padding);
    const int64_t left = band->x - (self->transposed ? 2 - x->padding : x->padding);
    const int64_t origin = band->image * strides[0] + part->group * channels * strides[1];
    for (; row < band->height + 2; row++, to += pitch) {
        gemm_range inside = conv_inside(left, 1, band->width + 2, x->in);
        if (top + row < 0 || top + row >= y->in) inside.high = inside.low;
        gemm_clear(to, inside.low * channels);
        gemm_clear(to + inside.high * channels, pitch - inside.high * channels);
        conv_winograd_read(self, to + inside.low * channels,
                           origin + (top + row) * y->input_stride +
                               (left + inside.low) * x->input_stride,
                           inside.high - inside.low);
    }
    band->out_step = self->job.sum_pitch, band->out_pitch = band->width * band->out_step;
    band->out = part->own + self->out_at + 4 * band->tile * band->out_step;
}

static inline winograd_kernels conv_winograd_source(const winograd_part *part, int64_t column) {
    const conv_shape *shape = conv_winograd_of(part)->shape;
    const bool transposed = conv_winograd_of(part)->transposed;
    const int64_t *strides = shape->weight->strides;
    const int64_t group = part->group * (transposed ? shape->inputs : shape->outputs) * strides[0];
    return (winograd_kernels){(const float *)shape->weight->data + group +
                                  column * strides[transposed],
                              strides[transposed], strides[!transposed], transposed};
}

GEMM_OUTLINE winograd_weights conv_winograd_weights(const winograd_part *part, gemm_span columns) {
    const conv_winograd *self = conv_winograd_of(part);
    const of_tensor *bias = self->shape->bias;
    float *biases = part->own + self->bias_at;
    winograd_pack(winograd_transform_taps, part->own, self->plane_stride,
                  conv_winograd_source(part, columns.first), self->job.order, self->job.channels,
                  columns.count);
    if (bias)
        gemm_read_bias(biases, bias, part->group * self->job.columns + columns.first,
                       columns.count);
    else gemm_clear(biases, columns.count);
    return (winograd_weights){part->own, self->plane_stride, part->own, biases, 0};
}

static const float *conv_winograd_kernels(const winograd_part *part, int64_t column) {
    const winograd_kernels from = conv_winograd_source(part, column);
    const int64_t channels = part->job->channels;
    float *to = part->own + conv_winograd_of(part)->kernels_at;
    for (int64_t j = 0; j < OF_LANES; j++) {
        for (int64_t done = 0; done < channels; done += OF_LANES) {
            const int64_t c = of_min(done, channels - OF_LANES);
            of_vec taps[9];
            winograd_load_taps(taps, from.first + j * from.column_stride + c * from.channel_stride,
                               from.channel_stride, from.flipped);
            GEMM_UNROLL for (int t = 0; t < 9; t++)
                v_store(to + (9 * j + t) * channels + c, taps[t]);
        }
    }
    return to;
}

static void conv_winograd_close_band(const winograd_part *part, const winograd_band *band,
                                     gemm_span columns) {
    const conv_shape *shape = conv_winograd_of(part)->shape;
    const float *biases = part->own + conv_winograd_of(part)->bias_at;
    const int64_t plane =
        (band->image * shape->groups + part->group) * shape->outputs + columns.first;
    const int64_t positions = shape->positions;
    float *out = (float *)shape->out->data + plane * positions + band->y * shape->x.out + band->x;
    float turned[(WINOGRAD_COLUMNS + OF_LANES) * OF_LANES];
    for (int64_t i = 0; i < band->height; i++) {
        for (int64_t x = 0; x < band->width; x += OF_LANES) {
            const int64_t count = of_min(OF_LANES, band->width - x);
            gemm_transpose(turned, OF_LANES, band->out + i * band->out_pitch + x * band->out_step,
                           band->out_step, columns.count);
            for (int64_t c = 0; c < columns.count; c++) {
                float *sums = turned + c * OF_LANES;
                v_store(sums, v_load(sums) + biases[c]);
                gemm_copy(out + c * positions + i * shape->x.out + x, sums, count);
            }
        }
    }
}

static inline bool conv_winograd_takes(const conv_axis *axis) {
    return axis->taps == 3 && axis->stride == 1 && axis->dilation == 1 && axis->padding <= 2 &&
           axis->out >= 4;
}

/* Says whether this path takes the call. */
GEMM_SETUP bool conv_plan_winograd(conv_winograd *self, const conv_shape *shape, bool transposed,
                                   int threads) {
    static const winograd_layout layout = {conv_winograd_open_band,   conv_winograd_weights,
                                           conv_winograd_kernels,     conv_winograd_close_band,
                                           WINOGRAD_ROUNDED_IN_STEPS, true};
    const of_tensor *weight = shape->weight;
    const int64_t channels = shape->inputs;
    if (weight->dtype != OF_COMPUTE || weight->rank != 4 || !conv_winograd_takes(&shape->y) ||
        !conv_winograd_takes(&shape->x) || weight->strides[2] != 3 || weight->strides[3] != 1 ||
        channels < WINOGRAD_MIN_INPUTS || channels > WINOGRAD_MAX_CHANNELS ||
        shape->outputs < OF_LANES ||
        of_ceil_div(shape->y.out, 2) * of_ceil_div(shape->x.out, 2) < 2 * OF_LANES)
        return false;
    *self = (conv_winograd){.job = {&layout, shape->groups, shape->images, shape->y.out,
                                    shape->x.out, .channels = channels, .columns = shape->outputs},
                            .shape = shape,
                            .transposed = transposed,
                            .input = gemm_source_of(shape->input)};
    winograd_job *job = &self->job;
    const int64_t tiles =
        of_max(WINOGRAD_MIN_TILES, of_min(WINOGRAD_MAX_TILES, WINOGRAD_PLANE / channels));
    winograd_plan(job, threads, (gemm_limits){.rows = tiles, .columns = WINOGRAD_COLUMNS});
    self->plane_stride =
        winograd_spaced(channels * of_ceil_div(job->sum_pitch, GEMM_COLUMNS) * GEMM_COLUMNS);
    self->kernels_at = WINOGRAD_PLANES * self->plane_stride;
    self->bias_at = self->kernels_at + gemm_aligned(OF_LANES * 9 * channels);
    self->pixels_at = self->bias_at + job->sum_pitch;
    self->out_at =
        self->pixels_at + gemm_aligned(8 * (job->most_tiles + job->most_bands) * channels);
    /* A transpose reads a whole vector of outputs. */
    job->own_count = self->out_at + (4 * job->most_tiles + OF_LANES) * job->sum_pitch;
    return true;
}

#endif
#endif
