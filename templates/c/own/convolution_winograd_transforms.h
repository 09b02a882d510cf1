/* The transforms of Winograd's F(2x2, 3x3), for the op's kernel and for the engine. Squares are
 * row-major, and each lane is a kernel or a tile of its own. */
#ifndef OF_CONVOLUTION_WINOGRAD_TRANSFORMS_H
#define OF_CONVOLUTION_WINOGRAD_TRANSFORMS_H

#include "convolution_winograd_bound.h"

#if GEMM_TUNED_FLOAT32

OF_INLINE void winograd_spread_taps(of_vec *to, int step, of_vec a, of_vec b, of_vec c) {
    const of_vec ends = (a + c) * 0.5f;
    to[0] = a, to[step] = ends + b * 0.5f, to[2 * step] = ends - b * 0.5f, to[3 * step] = c;
}

/* Stores a vector in each plane, from 3x3 taps. */
OF_INLINE void winograd_store_kernel(float *to, int64_t plane_stride, const of_vec *taps) {
    of_vec rows[12], planes[WINOGRAD_PLANES];
    GEMM_UNROLL for (int j = 0; j < 3; j++)
        winograd_spread_taps(rows + j, 3, taps[j], taps[3 + j], taps[6 + j]);
    GEMM_UNROLL for (int i = 0; i < 4; i++)
        winograd_spread_taps(planes + 4 * i, 1, rows[3 * i], rows[3 * i + 1], rows[3 * i + 2]);
    GEMM_UNROLL for (int p = 0; p < 16; p++) v_store(to + p * plane_stride, planes[p]);
    winograd_bound_kernel(planes, taps);
    GEMM_UNROLL for (int p = 16; p < WINOGRAD_PLANES; p++)
        v_store(to + p * plane_stride, planes[p]);
}

OF_INLINE void winograd_spread_inputs(of_vec *to, const of_vec *d, int step) {
    to[0] = d[0] - d[2 * step], to[step] = d[step] + d[2 * step];
    to[2 * step] = d[2 * step] - d[step], to[3 * step] = d[step] - d[3 * step];
}

/* Stores a vector in each plane, from 4x4 inputs. */
OF_INLINE void winograd_store_input(float *to, int64_t plane_stride, const of_vec *inputs) {
    of_vec rows[16], planes[WINOGRAD_PLANES];
    GEMM_UNROLL for (int i = 0; i < 4; i++) winograd_spread_inputs(rows + 4 * i, inputs + 4 * i, 1);
    GEMM_UNROLL for (int j = 0; j < 4; j++) winograd_spread_inputs(planes + j, rows + j, 4);
    GEMM_UNROLL for (int p = 0; p < 16; p++) v_store(to + p * plane_stride, planes[p]);
    winograd_bound_input(planes, inputs);
    GEMM_UNROLL for (int p = 16; p < WINOGRAD_PLANES; p++)
        v_store(to + p * plane_stride, planes[p]);
}

/* Makes 2x2 outputs from a vector of each plane of sums, and returns their `winograd_doubts`. */
OF_INLINE uint64_t winograd_load_outputs(of_vec *outputs, const float *from, int64_t plane_stride,
                                         const winograd_bound *bound, of_vec bias) {
    of_vec sums[WINOGRAD_PLANES], rows[2][4];
    GEMM_UNROLL for (int p = 0; p < 16; p++) sums[p] = v_load(from + p * plane_stride);
    GEMM_UNROLL for (int p = 16; p < WINOGRAD_PLANES; p++) sums[p] =
        v_load(from + p * plane_stride);
    GEMM_UNROLL for (int j = 0; j < 4; j++) {
        rows[0][j] = sums[j] + (sums[4 + j] + sums[8 + j]);
        rows[1][j] = (sums[4 + j] - sums[8 + j]) - sums[12 + j];
    }
    GEMM_UNROLL for (int i = 0; i < 2; i++) {
        const of_vec *m = rows[i];
        outputs[2 * i] = m[0] + (m[1] + m[2]), outputs[2 * i + 1] = (m[1] - m[2]) - m[3];
    }
    return winograd_doubts(bound, sums, outputs, bias);
}

#endif
#endif
