/* Moves a row-major convolution's operands into vectors for Winograd's transforms. The lanes are
 * tiles for an input, and input channels for the weights. */
#ifndef OF_CONVOLUTION_WINOGRAD_PATCH_H
#define OF_CONVOLUTION_WINOGRAD_PATCH_H

#include "convolution_winograd_transforms.h"
#include "gemm_pack.h"

#if GEMM_TUNED_FLOAT32

enum { WINOGRAD_MARGIN = 2 * OF_LANES + 2 }; /* how far a load may pass the end of a row */

/* One output channel's kernels. */
typedef struct {
    const float *first;
    int64_t stride, channels;
    bool flipped;
} winograd_kernels;

OF_INLINE void winograd_load_taps(of_vec *taps, const winograd_kernels *kernels, int64_t channel) {
    const float *from = kernels->first + channel * kernels->stride;
    gemm_load_transposed(taps + 5, from + 5, kernels->stride);
    gemm_load_transposed(taps + 4, from + 4, kernels->stride);
    gemm_load_transposed(taps, from, kernels->stride);
    if (!kernels->flipped) return;
    GEMM_UNROLL for (int t = 0; t < 4; t++) {
        const of_vec tap = taps[t];
        taps[t] = taps[8 - t], taps[8 - t] = tap;
    }
}

/* Transforms the kernels into a row of each plane. */
GEMM_OUTLINE void winograd_transform_kernels(float *to, int64_t plane_stride,
                                             winograd_kernels kernels) {
    for (int64_t done = 0; done < kernels.channels; done += OF_LANES) {
        const int64_t c = of_min(done, kernels.channels - OF_LANES);
        of_vec taps[9];
        GEMM_UNROLL for (int i = 0; i < (9 * OF_LANES + 15) / 16; i++) GEMM_PREFETCH(
            kernels.first + c * kernels.stride, (9 * kernels.channels + 16 * i) * OF_REAL_BYTES);
        winograd_load_taps(taps, &kernels, c);
        winograd_store_kernel(to + c, plane_stride, taps);
    }
}

/* Copies them as [3, 3, channels], for direct sums. */
GEMM_OUTLINE void winograd_copy_kernels(float *to, winograd_kernels kernels) {
    for (int64_t done = 0; done < kernels.channels; done += OF_LANES) {
        const int64_t c = of_min(done, kernels.channels - OF_LANES);
        of_vec taps[9];
        winograd_load_taps(taps, &kernels, c);
        GEMM_UNROLL for (int t = 0; t < 9; t++) v_store(to + t * kernels.channels + c, taps[t]);
    }
}

/* A rectangle of tiles. */
typedef struct {
    int64_t height, width;
    float *halves; /* [column of a tile, even or odd row, half_stride], with `width` to a row */
    int64_t half_stride;
} winograd_patch;

/* Deals one padded channel of the input into the halves. The last vector of a row spills into the
 * next row, so it goes first. */
GEMM_OUTLINE void winograd_deal_input(winograd_patch patch, const float *input) {
    const int64_t width = patch.width, half = patch.half_stride;
    for (int64_t x = (width - 1) & -(int64_t)OF_LANES; x >= 0; x -= OF_LANES) {
        for (int64_t y = 0; y < 2 * patch.height + 2; y++) {
            const float *from = input + y * (2 * width + 2) + 2 * x;
            float *to = patch.halves + (y & 1) * half + (y >> 1) * width + x;
            of_vec d[4];
            gemm_load_pairs(d, from);
            gemm_load_pairs(d + 2, from + 2);
            GEMM_UNROLL for (int j = 0; j < 4; j++) v_store(to + 2 * j * half, d[j]);
        }
    }
}

/* Transforms the halves into one row of the panels of each plane. */
GEMM_OUTLINE void winograd_transform_input(winograd_patch patch, float *panels, int64_t depth,
                                           int64_t plane_stride) {
    for (int64_t t = 0; t < patch.height * patch.width; t += OF_LANES) {
        of_vec inputs[16];
        GEMM_UNROLL for (int p = 0; p < 16; p++) {
            const int i = p / 4, j = p % 4;
            inputs[p] = v_load(patch.halves + (2 * j + i % 2) * patch.half_stride +
                               i / 2 * patch.width + t);
        }
        winograd_store_input(gemm_column(panels, depth, t), plane_stride, inputs);
    }
}

#endif
#endif
