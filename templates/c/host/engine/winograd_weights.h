/* Lays out the weights that winograd.h reads, once, when a program is loaded. */
#ifndef OF_ENGINE_WINOGRAD_WEIGHTS_H
#define OF_ENGINE_WINOGRAD_WEIGHTS_H

#include "own/convolution_winograd_bound.h"

typedef double winograd_wide __attribute__((vector_size(2 * OF_VECTOR_BYTES)));

static void winograd_spread_wide(winograd_wide *to, const winograd_wide *taps, int step) {
    const winograd_wide ends = taps[0] + taps[2 * step];
    to[0] = taps[0], to[3 * step] = taps[2 * step];
    to[step] = (ends + taps[step]) / 2, to[2 * step] = (ends - taps[step]) / 2;
}

/* Each element of the transform is rounded once. */
static void winograd_planes_of(of_vec *planes, const of_vec *taps) {
    winograd_wide wide[9], rows[12], row[4];
    GEMM_UNROLL for (int t = 0; t < 9; t++) wide[t] =
        __builtin_convertvector(taps[t], winograd_wide);
    for (int j = 0; j < 3; j++) winograd_spread_wide(rows + j, wide + j, 3);
    for (int i = 0; i < 4; i++) {
        winograd_spread_wide(row, rows + 3 * i, 1);
        for (int j = 0; j < 4; j++) planes[4 * i + j] = __builtin_convertvector(row[j], of_vec);
    }
    winograd_bound_kernel(planes, taps);
}

/* Fills [plane][panel][channels, shuffled][GEMM_COLUMNS] from [columns, 3, 3, channels] kernels.
 * The last panel is completed with zeros. */
void of_winograd_pack(float *to, const float *kernels, int64_t channels, int64_t columns) {
    const int64_t width = of_ceil_div(columns, GEMM_COLUMNS) * GEMM_COLUMNS;
    uint16_t order[WINOGRAD_MAX_CHANNELS];
    winograd_shuffle(order, channels);
    for (int64_t panel = 0; panel < width; panel += GEMM_COLUMNS) {
        for (int64_t k = 0; k < channels; k++) {
            for (int64_t c = panel; c < panel + GEMM_COLUMNS; c += OF_LANES, to += OF_LANES) {
                of_vec taps[9] = {0}, planes[WINOGRAD_PLANES];
                for (int lane = 0; lane < of_min(OF_LANES, columns - c); lane++)
                    for (int t = 0; t < 9; t++)
                        taps[t][lane] = kernels[((c + lane) * 9 + t) * channels + order[k]];
                winograd_planes_of(planes, taps);
                for (int p = 0; p < WINOGRAD_PLANES; p++)
                    v_store(to + p * channels * width, planes[p]);
            }
        }
    }
}

#endif
