/* Depthwise convolution of a channels-last input, in place. Lanes are channels, and a strip of
 * positions shares each load of weights. A table gives the pixel under each tap of each position,
 * so padding, strides and dilation cost nothing in the loop over channels. */
#ifndef OF_CONVOLUTION_CHANNELS_H
#define OF_CONVOLUTION_CHANNELS_H

#include "convolution_shape.h"
#include "copy.h"
#include "narrow.h"
#include "rectangle.h"

enum {
    CHANNELS_STRIP = 8,
    CHANNELS_MAX_TILE = 128,
    CHANNELS_MAX_TAPS = 128,
    CHANNELS_COST = 4 /* of a multiply-add, in those of a register tile */
};

typedef struct {
    const conv_shape *shape;
    int64_t tile;                       /* positions that are written together */
    int64_t tiles, threads, tasks;      /* `tiles` counts those of one image */
    int64_t pitch;                      /* of a row of channels in the scratch */
    float *weights;                     /* a row for each tap, then the bias, then zeros */
    conv_point taps[CHANNELS_MAX_TAPS]; /* from a window's corner */
    int64_t offsets[CHANNELS_MAX_TAPS]; /* the same in bytes, if a whole window can be inside */
} channels_job;

typedef const char *channels_table[CHANNELS_MAX_TAPS][CHANNELS_STRIP];

static inline bool channels_takes(const conv_shape *shape) {
    return shape->inputs == 1 && shape->outputs == 1 && shape->groups >= OF_LANES &&
           shape->input->strides[1] == 1 && shape->x.input_stride != 1 &&
           shape->taps <= CHANNELS_MAX_TAPS;
}

/* Returns the bytes of scratch. */
GEMM_SETUP int64_t channels_plan(channels_job *job, const conv_shape *shape, int threads) {
    const double work = CHANNELS_COST * (double)of_numel(shape->out) * (double)shape->taps;
    job->shape = shape;
    job->threads = gemm_useful_threads(threads, work);
    const int64_t share = of_ceil_div(shape->positions, of_ceil_div(job->threads, shape->images));
    job->tile =
        of_min(of_ceil_div(of_max(share, 1), CHANNELS_STRIP) * CHANNELS_STRIP, CHANNELS_MAX_TILE);
    job->tiles = of_ceil_div(shape->positions, job->tile);
    job->tasks = of_min(shape->images * job->tiles, job->threads == 1 ? 1 : 4 * job->threads);
    job->pitch = gemm_aligned(shape->groups);
    return (shape->taps + 2) * job->pitch * OF_REAL_BYTES +
           gemm_scratch_bytes(threads, job->threads, job->tile * job->pitch);
}

static inline bool channels_fits(const conv_axis *axis, int64_t start) {
    return start >= 0 && start < axis->in - (axis->taps - 1) * axis->dilation;
}

/* Fills column `i` of the table, for the output at `at`. */
static inline void channels_locate(const channels_job *job, channels_table table, int i,
                                   const char *image, conv_point at) {
    const conv_shape *shape = job->shape;
    const conv_axis *z = &shape->z, *y = &shape->y, *x = &shape->x;
    const int64_t size = of_item_size(shape->input->dtype), taps = shape->taps;
    const conv_point corner = {at.z * z->stride - z->padding, at.y * y->stride - y->padding,
                               at.x * x->stride - x->padding};
#define CHANNELS_PIXEL(p) \
    (image + (p.z * z->input_stride + p.y * y->input_stride + p.x * x->input_stride) * size)
    if (channels_fits(x, corner.x) && channels_fits(y, corner.y) && channels_fits(z, corner.z)) {
        const char *first = CHANNELS_PIXEL(corner);
        for (int64_t t = 0; t < taps; t++) table[t][i] = first + job->offsets[t];
        return;
    }
    const char *zeros = (const char *)(job->weights + (taps + 1) * job->pitch);
    for (int64_t t = 0; t < taps; t++) {
        const conv_point tap = job->taps[t];
        const conv_point p = {corner.z + tap.z, corner.y + tap.y, corner.x + tap.x};
        const bool is_inside = (uint64_t)p.z < (uint64_t)z->in && (uint64_t)p.y < (uint64_t)y->in &&
                               (uint64_t)p.x < (uint64_t)x->in;
        table[t][i] = is_inside ? CHANNELS_PIXEL(p) : zeros;
    }
#undef CHANNELS_PIXEL
}

/* The last vector overlaps the one before. */
OF_INLINE void channels_strip(const of_dtype dtype, const channels_job *job, channels_table table,
                              float *out, int64_t out_pitch) {
    const int64_t channels = job->shape->groups, taps = job->shape->taps, pitch = job->pitch;
    for (int64_t done = 0; done < channels; done += OF_LANES) {
        const int64_t c = of_min(done, channels - OF_LANES);
        const float *weight = job->weights + c;
        of_vec sums[CHANNELS_STRIP];
        GEMM_UNROLL for (int i = 0; i < CHANNELS_STRIP; i++) sums[i] = v_splat(0);
        for (int64_t t = 0; t < taps; t++, weight += pitch) {
            const of_vec factor = v_load(weight);
            GEMM_UNROLL for (int i = 0; i < CHANNELS_STRIP; i++) sums[i] =
                gemm_fma(v_load_as(dtype, table[t][i], c), factor, sums[i]);
        }
        const of_vec bias = v_load(weight);
        GEMM_UNROLL for (int i = 0; i < CHANNELS_STRIP; i++)
            v_store(out + i * out_pitch + c, sums[i] + bias);
    }
}

static void channels_task(void *closure, int64_t task, int worker) {
    const channels_job *job = closure;
    const conv_shape *shape = job->shape;
    const of_tensor *input = shape->input, *out = shape->out;
    const int64_t step = of_merged_stride(out, 2);
    const gemm_span tiles = gemm_share(shape->images * job->tiles, 1, job->tasks, task);
    float *const tile = job->weights + (shape->taps + 2 + worker * job->tile) * job->pitch;
    channels_table table;
    for (int64_t index = tiles.first; index < tiles.first + tiles.count; index++) {
        const int64_t image = index / job->tiles, first = index % job->tiles * job->tile;
        const int64_t count = of_min(job->tile, shape->positions - first);
        const char *pixels = of_address(input, image * input->strides[0]);
        char *const target = of_address(out, image * out->strides[0] + first * step);
        const bool is_direct =
            out->dtype == OF_FLOAT32 && out->strides[1] == 1 && count % CHANNELS_STRIP == 0;
        const int64_t pitch = is_direct ? step : job->pitch;
        conv_point at = conv_unravel(first, shape->y.out, shape->x.out);
        for (int64_t done = 0; done < count; done += CHANNELS_STRIP) {
            for (int i = 0; i < CHANNELS_STRIP; i++) {
                channels_locate(job, table, i, pixels, at);
                if (done + i + 1 >= count) continue; /* a short strip repeats its last position */
                if (++at.x == shape->x.out) at.x = 0, at.y++;
                if (at.y == shape->y.out) at.y = 0, at.z++;
            }
            float *sums = (is_direct ? (float *)target : tile) + done * pitch;
            switch (input->dtype) {
            case OF_FLOAT16: channels_strip(OF_FLOAT16, job, table, sums, pitch); break;
            case OF_BFLOAT16: channels_strip(OF_BFLOAT16, job, table, sums, pitch); break;
            default: channels_strip(OF_FLOAT32, job, table, sums, pitch);
            }
        }
        if (is_direct) continue;
        of_copy_rectangle((of_rectangle){target, out->dtype, out->strides[1], step},
                          (of_rectangle){(char *)tile, OF_FLOAT32, 1, pitch}, count, shape->groups);
    }
}

/* The result's spatial dims must have a merged stride. */
GEMM_SETUP void channels_run(const of_context *context, const conv_shape *shape) {
    const conv_axis *z = &shape->z, *y = &shape->y, *x = &shape->x;
    channels_job job;
    channels_plan(&job, shape, context->threads);
    job.weights = context->scratch;
    const of_tensor *weight = shape->weight, *bias = shape->bias;
    of_tensor rows = of_dense(job.weights, OF_FLOAT32, (int)weight->rank, weight->shape);
    for (int64_t d = 1; d < rows.rank; d++) rows.strides[d] *= job.pitch;
    rows.strides[0] = 1;
    of_copy(context, &rows, weight);
    float *const last_rows = job.weights + shape->taps * job.pitch;
    gemm_clear(last_rows, 2 * job.pitch);
    if (bias)
        of_convert(last_rows, OF_FLOAT32, 1, bias->data, bias->dtype, bias->strides[0],
                   shape->groups);
    const bool has_room = channels_fits(z, 0) && channels_fits(y, 0) && channels_fits(x, 0);
    for (int64_t t = 0; t < shape->taps; t++) {
        const conv_point tap = conv_unravel(t, y->taps, x->taps);
        const conv_point p = {tap.z * z->dilation, tap.y * y->dilation, tap.x * x->dilation};
        job.taps[t] = p;
        if (has_room)
            job.offsets[t] =
                (p.z * z->input_stride + p.y * y->input_stride + p.x * x->input_stride) *
                of_item_size(shape->input->dtype);
    }
    gemm_dispatch(context, job.threads, channels_task, &job, job.tasks);
}

#endif
