/* The gradients of a convolution. One that is not wanted is empty.
 * The input's is the opposite convolution of `grad_output`, with the same weights. */
#ifndef OF_CONVOLUTION_BACKWARD_H
#define OF_CONVOLUTION_BACKWARD_H

#include "convolution.h"
#include "convolution_backward_weight.h"
#include "pieces.h"
#include "shares.h"

typedef struct {
    const of_tensor *grad_bias;
    gemm_left channels;
    int64_t length;
} conv_bias_job;

static void conv_sum_channels(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const conv_bias_job *job = closure;
    of_real terms[PIECE];
    for (int64_t channel = first; channel < end; channel++) {
        piece_total total = 0;
        for (int64_t done = 0; done < job->length; done += PIECE) {
            const int64_t count = of_min(PIECE, job->length - done);
            gemm_pack_row(terms, &job->channels, channel * job->channels.row_stride,
                          (gemm_span){done, count});
            of_vec sums = v_splat(0);
            int64_t i = 0;
            for (; i + OF_LANES <= count; i += OF_LANES) sums = v_add(sums, v_load(terms + i));
            for (; i < count; i++) total = piece_add(total, terms[i]);
            total = piece_add_lanes(total, sums);
        }
        gemm_write(job->grad_bias, channel, &(of_real){(of_real)total}, 1);
    }
}

static void conv_zero(const of_tensor *t) {
    if (of_numel(t)) memset(t->data, 0, (size_t)(of_numel(t) * of_item_size(t->dtype)));
}

static int64_t
convolution_backward_scratch(int threads, const of_tensor *grad_input, const of_tensor *grad_weight,
                             const of_tensor *grad_bias, const of_tensor *grad_output,
                             const of_tensor *input, const of_tensor *weight, of_ints stride,
                             of_ints padding, of_ints dilation, bool transposed, int64_t groups) {
    (void)grad_bias;
    const of_tensor no_bias = {.origin = OF_ABSENT};
    if (!of_numel(input) || !of_numel(grad_output)) return 0;
    const int64_t bytes = convolution_scratch(threads, grad_input, grad_output, weight, &no_bias,
                                              stride, padding, dilation, !transposed, groups);
    if (!of_numel(grad_weight)) return bytes;
    conv_shape shape;
    conv_describe(&shape, transposed ? input : grad_output, transposed ? grad_output : input,
                  grad_weight, &no_bias, stride, padding, dilation, false, groups);
    return of_max(bytes, conv_weight_scratch(threads, &shape));
}

static void convolution_backward_run(const of_context *context, const of_tensor *grad_input,
                                     const of_tensor *grad_weight, const of_tensor *grad_bias,
                                     const of_tensor *grad_output, const of_tensor *input,
                                     const of_tensor *weight, of_ints stride, of_ints padding,
                                     of_ints dilation, bool transposed, int64_t groups) {
    const of_tensor no_bias = {.origin = OF_ABSENT};
    if (!of_numel(input) || !of_numel(grad_output)) {
        conv_zero(grad_input), conv_zero(grad_weight), conv_zero(grad_bias);
        return;
    }
    convolution_run(context, grad_input, grad_output, weight, &no_bias, stride, padding, dilation,
                    !transposed, groups);
    if (of_numel(grad_weight)) {
        conv_shape shape;
        conv_describe(&shape, transposed ? input : grad_output, transposed ? grad_output : input,
                      grad_weight, &no_bias, stride, padding, dilation, false, groups);
        conv_run_weight(context, &shape);
    }
    const conv_bias_job job = {grad_bias, conv_channel_rows(grad_output),
                               of_numel(grad_output) / grad_output->shape[1]};
    of_share(context, of_numel(grad_bias), (double)job.length, conv_sum_channels, &job);
}

#endif
