/* Convolution and its transpose, over 1 to 3 spatial dims. This file picks the path.
 * The registry entry has checked the arguments. `out` is dense and row-major; the other tensors
 * have its dtype and any strides. */
#ifndef OF_CONVOLUTION_H
#define OF_CONVOLUTION_H

#include "convolution_depthwise.h"
#include "convolution_depthwise3x3.h"
#include "convolution_forward.h"
#include "convolution_transposed.h"

/* Bytes of scratch for `convolution_run`. Reads no data. */
static int64_t convolution_scratch(int threads, const of_tensor *out, const of_tensor *input,
                                   const of_tensor *weight, const of_tensor *bias, of_ints stride,
                                   of_ints padding, of_ints dilation, bool transposed,
                                   int64_t groups) {
    conv_shape shape;
    if (!out->shape[0]) return 0;
    conv_describe(&shape, out, input, weight, bias, stride, padding, dilation, transposed, groups);
    if (transposed) {
        conv_transposed job;
        conv_plan_transposed(&job, &shape, threads);
        return gemm_scratch_bytes(threads, job.threads, job.per_worker);
    }
#if GEMM_TUNED_FLOAT32
    window3_job window3;
    if (window3_plan(&window3, &shape, threads))
        return gemm_scratch_bytes(threads, window3.threads, window3.per_worker);
#endif
    depthwise_job depthwise;
    if (depthwise_plan(&depthwise, &shape, threads))
        return gemm_scratch_bytes(threads, depthwise.threads, depthwise.per_worker);
    const gemm_plan plan = conv_plan_forward(&shape, threads);
    return gemm_scratch_bytes(threads, plan.threads, plan.per_worker);
}

static void convolution_run(const of_context *context, const of_tensor *out, const of_tensor *input,
                            const of_tensor *weight, const of_tensor *bias, of_ints stride,
                            of_ints padding, of_ints dilation, bool transposed, int64_t groups) {
    conv_shape shape;
    if (!out->shape[0]) return;
    conv_describe(&shape, out, input, weight, bias, stride, padding, dilation, transposed, groups);
    if (transposed) {
        conv_run_transposed(context, &shape);
        return;
    }
#if GEMM_TUNED_FLOAT32
    window3_job window3;
    if (window3_plan(&window3, &shape, context->threads)) {
        window3_run(context, &window3);
        return;
    }
#endif
    depthwise_job depthwise;
    if (depthwise_plan(&depthwise, &shape, context->threads)) depthwise_run(context, &depthwise);
    else conv_run_forward(context, &shape);
}

#endif
