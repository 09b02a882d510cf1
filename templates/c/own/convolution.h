/* Convolution and its transpose, over 1 to 3 spatial dims. This file picks the path.
 * The registry entry has checked the arguments. `out` is row-major, unless `convolution_writes`
 * takes it. The other tensors have its dtype and any strides. */
#ifndef OF_CONVOLUTION_H
#define OF_CONVOLUTION_H

#include "convolution_depthwise.h"
#include "convolution_depthwise3x3.h"
#include "convolution_forward.h"
#include "convolution_transposed.h"
#include "convolution_winograd.h"
#include "copy.h"
#include "loops.h"

#if GEMM_TUNED_FLOAT32
#include "convolution_channels.h"
#else
#define channels_takes(shape) false
#endif

GEMM_SETUP int64_t conv_plain_scratch(int threads, const conv_shape *shape) {
#if GEMM_TUNED_FLOAT32
    window3_job window3;
    if (window3_plan(&window3, shape, threads))
        return gemm_scratch_bytes(threads, window3.threads, window3.per_worker);
#endif
    depthwise_job depthwise;
    if (depthwise_plan(&depthwise, shape, threads))
        return gemm_scratch_bytes(threads, depthwise.threads, depthwise.per_worker);
    const gemm_plan plan = conv_plan_forward(shape, threads);
    return gemm_scratch_bytes(threads, plan.grid.threads, plan.per_worker);
}

GEMM_SETUP void conv_run_plain(const of_context *context, const conv_shape *shape) {
#if GEMM_TUNED_FLOAT32
    window3_job window3;
    if (window3_plan(&window3, shape, context->threads)) {
        window3_run(context, &window3);
        return;
    }
#endif
    depthwise_job depthwise;
    if (depthwise_plan(&depthwise, shape, context->threads)) depthwise_run(context, &depthwise);
    else conv_run_forward(context, shape);
}

/* A transposed depthwise convolution of stride 1 is a plain one with mirrored weights, provided
 * that they are finite: the plain one multiplies them by its padding. */
GEMM_SETUP bool conv_mirror(conv_shape *plain, of_tensor *weight, const conv_shape *shape) {
    conv_axis *axes[] = {&plain->x, &plain->y, &plain->z};
    if (shape->inputs > 1 || shape->outputs > 1) return false;
    *plain = *shape;
    for (int i = 0; i < 3; i++) {
        conv_axis *axis = axes[i];
        if (axis->stride > 1 || axis->dilation > 1 || axis->padding >= axis->taps ||
            axis->out != axis->in + axis->taps - 1 - 2 * axis->padding)
            return false;
        axis->padding = axis->taps - 1 - axis->padding;
    }
    *weight = *shape->weight;
    plain->weight = weight;
    return true;
}

/* Turns the weights round, and says whether they are finite. */
GEMM_SETUP bool conv_mirror_weights(of_tensor *weight, const conv_shape *shape) {
    const gemm_left rows = conv_weight_rows(shape);
    of_real taps[64], zero = 0;
    for (int64_t group = 0; group < shape->groups; group++) {
        for (int64_t done = 0; done < shape->taps; done += 64) {
            const int64_t count = of_min(64, shape->taps - done);
            gemm_pack_row(taps, &rows, group * rows.row_stride, (gemm_span){done, count});
            for (int64_t i = 0; i < count; i++) zero = gemm_add(zero, gemm_mul(taps[i], 0));
        }
    }
    for (int64_t d = 2; d < weight->rank; d++) {
        if (weight->shape[d] == 1) continue;
        weight->data = of_address(weight, (weight->shape[d] - 1) * weight->strides[d]);
        weight->strides[d] = -weight->strides[d];
    }
    return zero == 0;
}

/* Reads no data, so it allows for every path that the data may choose. */
GEMM_SETUP int64_t conv_paths_scratch(int threads, const conv_shape *shape, bool transposed) {
    conv_shape plain;
    of_tensor mirrored;
    conv_transposed job;
    int64_t bytes = 0;
#if GEMM_TUNED_FLOAT32
    channels_job channels;
    if (!transposed && channels_takes(shape)) return channels_plan(&channels, shape, threads);
    conv_winograd winograd;
    if (conv_plan_winograd(&winograd, shape, transposed, threads))
        bytes = winograd_scratch_bytes(&winograd.job, threads);
#endif
    if (!transposed) return of_max(bytes, conv_plain_scratch(threads, shape));
    if (GEMM_TUNED_FLOAT32 && conv_mirror(&plain, &mirrored, shape))
        bytes = conv_plain_scratch(threads, &plain);
    conv_plan_transposed(&job, shape, threads);
    return of_max(bytes, gemm_scratch_bytes(threads, job.threads, job.per_worker));
}

GEMM_SETUP void conv_run_a_path(const of_context *context, const conv_shape *shape,
                                bool transposed) {
    conv_shape plain;
    of_tensor mirrored;
#if GEMM_TUNED_FLOAT32
    if (!transposed && channels_takes(shape)) {
        channels_run(context, shape);
        return;
    }
    conv_winograd winograd;
    if (conv_plan_winograd(&winograd, shape, transposed, context->threads) &&
        winograd_run(context, &winograd.job))
        return;
#endif
    if (!transposed) conv_run_plain(context, shape);
    else if (GEMM_TUNED_FLOAT32 && conv_mirror(&plain, &mirrored, shape) &&
             conv_mirror_weights(&mirrored, shape))
        conv_run_plain(context, &plain);
    else conv_run_transposed(context, shape);
}

/* Windows are read along rows, and each element several times. So an input or a weight whose dims
 * are in another order, such as channels-last, is first copied to the front of the scratch. */
typedef struct {
    conv_shape shape;
    of_tensor copies[2];
    int64_t bytes;
} conv_staged;

GEMM_SETUP const of_tensor *conv_stage(conv_staged *staged, const of_context *context,
                                       const of_tensor *t, of_tensor *copy) {
    bool is_turned = false;
    for (int64_t d = 0, has_unit = 0; d < t->rank; d++) {
        if (t->shape[d] == 1) continue;
        if (t->strides[d] == 0) return t; /* a copy could be far larger */
        is_turned = has_unit;
        has_unit |= t->strides[d] == 1;
    }
    if (!is_turned || !of_numel(t)) return t;
    char *place = context ? (char *)context->scratch + staged->bytes : NULL;
    *copy = of_dense(place, t->dtype, (int)t->rank, t->shape);
    staged->bytes += of_numel(t) * of_item_size(t->dtype);
    staged->bytes += -staged->bytes & (OF_SCRATCH_ALIGNMENT - 1);
    if (context) of_copy(context, copy, t);
    return copy;
}

/* With no context, nothing is copied. */
GEMM_SETUP void conv_prepare(conv_staged *staged, const of_context *context, const of_tensor *out,
                             const of_tensor *input, const of_tensor *weight, const of_tensor *bias,
                             of_ints stride, of_ints padding, of_ints dilation, bool transposed,
                             int64_t groups) {
    conv_shape *shape = &staged->shape;
    staged->bytes = 0;
    conv_describe(shape, out, input, weight, bias, stride, padding, dilation, transposed, groups);
#ifndef OF_PORTABLE
    if (shape->taps == 1 || (!transposed && channels_takes(shape))) return;
    input = conv_stage(staged, context, input, &staged->copies[0]);
    weight = conv_stage(staged, context, weight, &staged->copies[1]);
    conv_describe(shape, out, input, weight, bias, stride, padding, dilation, transposed, groups);
#else
    (void)context, (void)conv_stage;
#endif
}

GEMM_SETUP int64_t convolution_scratch(int threads, const of_tensor *out, const of_tensor *input,
                                       const of_tensor *weight, const of_tensor *bias,
                                       of_ints stride, of_ints padding, of_ints dilation,
                                       bool transposed, int64_t groups) {
    conv_staged staged;
    if (!out->shape[0]) return 0;
    conv_prepare(&staged, NULL, out, input, weight, bias, stride, padding, dilation, transposed,
                 groups);
    return staged.bytes + conv_paths_scratch(threads, &staged.shape, transposed);
}

#define CONVOLUTION_WRITES_OTHER_LAYOUTS
static inline bool convolution_writes(const of_tensor *out, const of_tensor *input,
                                      const of_tensor *weight, const of_tensor *bias,
                                      of_ints stride, of_ints padding, of_ints dilation,
                                      bool transposed, int64_t groups) {
    conv_shape shape;
    if (!of_numel(out) || of_run_length(out) >= 0) return true;
    conv_describe(&shape, out, input, weight, bias, stride, padding, dilation, transposed, groups);
    return !transposed && channels_takes(&shape) && of_merged_stride(out, 2);
}

GEMM_SETUP void convolution_run(const of_context *context, const of_tensor *out,
                                const of_tensor *input, const of_tensor *weight,
                                const of_tensor *bias, of_ints stride, of_ints padding,
                                of_ints dilation, bool transposed, int64_t groups) {
    conv_staged staged;
    if (!out->shape[0]) return;
    conv_prepare(&staged, context, out, input, weight, bias, stride, padding, dilation, transposed,
                 groups);
    of_context rest = *context;
    if (staged.bytes) rest.scratch = (char *)rest.scratch + staged.bytes;
    conv_run_a_path(&rest, &staged.shape, transposed);
}

#endif
