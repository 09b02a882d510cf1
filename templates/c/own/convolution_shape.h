/* A convolution's geometry, always in three spatial dims: depth, height and width. */
#ifndef OF_CONVOLUTION_SHAPE_H
#define OF_CONVOLUTION_SHAPE_H

#include "gemm_blocks.h"

typedef struct {
    int64_t in, out, taps, stride, padding, dilation;
    int64_t input_stride;
} conv_axis;

typedef struct {
    const of_tensor *out, *input, *weight, *bias; /* `bias` may be NULL */
    int64_t images, groups, inputs, outputs;      /* channels are counted per group */
    int64_t taps, positions;                      /* of one window, and one output channel */
    conv_axis z, y, x;
} conv_shape;

/* A step that is never taken may be huge, so it is replaced with 1. */
GEMM_SETUP void conv_describe(conv_shape *shape, const of_tensor *out, const of_tensor *input,
                              const of_tensor *weight, const of_tensor *bias, of_ints stride,
                              of_ints padding, of_ints dilation, bool transposed, int64_t groups) {
    conv_axis *axes[] = {&shape->x, &shape->y, &shape->z};
    int used = 0;
    *shape = (conv_shape){.out = out, .input = input, .weight = weight, .groups = groups};
    shape->bias = of_absent(bias) ? NULL : bias;
    shape->images = input->shape[0];
    shape->inputs = input->shape[1] / groups;
    shape->outputs = out->shape[1] / groups;
    shape->x = shape->y = shape->z = (conv_axis){1, 1, 1, 1, 0, 1, 0};
    for (int64_t d = input->rank - 1; d >= 2; d--) {
        conv_axis axis = {input->shape[d],     out->shape[d],        weight->shape[d],
                          stride.items[d - 2], padding.items[d - 2], dilation.items[d - 2],
                          input->strides[d]};
        if ((transposed ? axis.in : axis.out) == 1) axis.stride = 1;
        if (axis.taps == 1) axis.dilation = 1;
        if (axis.in == 1) axis.input_stride = 1;
        if (axis.in > 1 || axis.out > 1 || axis.taps > 1 || axis.padding) *axes[used++] = axis;
    }
    shape->taps = shape->z.taps * shape->y.taps * shape->x.taps;
    shape->positions = shape->z.out * shape->y.out * shape->x.out;
}

/* The weights as a matrix, with one row for each index of their first dim. */
GEMM_SETUP gemm_left conv_weight_rows(const conv_shape *shape) {
    const of_tensor *weight = shape->weight;
    gemm_left rows = gemm_left_of(weight, weight->strides[0], 1, 1);
    for (int64_t d = 1; d < weight->rank; d++)
        gemm_extend_depth(&rows, weight->shape[d], weight->strides[d]);
    return rows;
}

/* The `i` below `count` for which `start + i * step` lies in [0, size). `low <= high`. */
GEMM_OUTLINE gemm_range conv_inside(int64_t start, int64_t step, int64_t count, int64_t size) {
    int64_t low = of_max(0, -start), high = start < size ? size - start : 0;
    if (step > 1) {
        low = of_ceil_div(low, step);
        high = of_ceil_div(high, step);
    }
    high = of_min(high, count);
    return (gemm_range){of_min(low, high), high};
}

/* Where a tap falls for the first window. It may lie in the padding. */
static inline int64_t conv_tap_start(const conv_axis *axis, int64_t tap) {
    return tap * axis->dilation - axis->padding;
}

/* The input stride between windows. It goes unused when only one of them can be inside. */
static inline int64_t conv_window_stride(const conv_axis *axis) {
    return axis->stride < axis->in ? axis->stride * axis->input_stride : 1;
}

typedef struct {
    int64_t z, y, x;
} conv_point;

GEMM_OUTLINE conv_point conv_unravel(int64_t index, int64_t height, int64_t width) {
    if (height == 1 && width == 1) return (conv_point){index, 0, 0};
    return (conv_point){index / width / height, index / width % height, index % width};
}

#endif
