/* The sums over channels of a Winograd convolution: a plane's product, and one output directly.
 *
 * A plane's sum is larger than the outputs that are left when it cancels, so it must round less
 * than a plain product does. Short blocks stop equal terms from all rounding one way, and a
 * shuffled order stops the partial sums from growing when the channels of one sign lie together. */
#ifndef OF_WINOGRAD_SUMS_H
#define OF_WINOGRAD_SUMS_H

#include "gemm_shuffle.h"

#if GEMM_TUNED_FLOAT32

enum {
    WINOGRAD_BLOCK = GEMM_SHUFFLED_BLOCK,
    WINOGRAD_MAX_CHANNELS = 512 /* beyond this the error grows, and the tolerance hardly does */
};

/* The same order at every call. */
static inline void winograd_shuffle(uint16_t *order, int64_t channels) {
    uint64_t state = 1;
    for (int64_t i = 0; i < channels; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        const uint64_t j = (state >> 32) * (uint64_t)(i + 1) >> 32;
        order[i] = (uint16_t)i;
        order[i] = order[j], order[j] = (uint16_t)i;
    }
}

typedef struct {
    const uint16_t *order;
    int64_t channels;
    const float *left; /* a row has the channels in their own order */
    int64_t rows, left_pitch;
    float *panels;   /* [panel][channels, shuffled][GEMM_COLUMNS] */
    int64_t columns; /* the last vector is computed whole */
    float *sums;
    int64_t sum_pitch;
    const float *following; /* the next product's panels, which this one fetches */
} winograd_product;

GEMM_OUTLINE void winograd_run_tiles(const gemm_strip *strip, float *b, int64_t panels,
                                     int64_t vectors, const gemm_target *target) {
    gemm_choose_tiles(GEMM_SHUFFLED, strip, b, panels, vectors, target);
}

/* One panel at a time, which all the strips then find in L1. */
GEMM_OUTLINE void winograd_multiply(const winograd_product *product) {
    const int64_t strips = of_ceil_div(product->rows, GEMM_ROWS), channels = product->channels;
    const int64_t low = product->rows / strips, tall = product->rows % strips;
    gemm_stream stream = {.pace = gemm_pace(strips), .order = product->order};
    gemm_strip strip = {.depth = channels, .stream = &stream};
    for (int64_t column = 0; column < product->columns; column += GEMM_COLUMNS) {
        const int64_t rest = product->columns - column;
        float *panel = product->panels + column * channels;
        stream.ahead =
            (uintptr_t)(rest > GEMM_COLUMNS ? panel + GEMM_COLUMNS * channels : product->following);
        for (int64_t i = 0, row = 0; i < strips; i++, row += strip.rows) {
            strip.rows = low + (i < tall);
            for (int64_t r = 0; r < GEMM_ROWS; r++)
                strip.a[r] = product->left + (row + (r < strip.rows ? r : 0)) * product->left_pitch;
            winograd_run_tiles(&strip, panel, 1, of_min(of_ceil_div(rest, OF_LANES), GEMM_VECTORS),
                               &(gemm_target){product->sums + row * product->sum_pitch + column,
                                              product->sum_pitch, false});
        }
    }
}

/* One output, from [3, 3, channels] weights and a channels-last window. */
GEMM_OUTLINE float winograd_direct_sum(const float *weights, const float *window,
                                       int64_t row_stride, int64_t channels) {
    const int64_t length = 3 * channels, rest = length % OF_LANES;
    of_vec total = v_splat(0);
    for (int64_t k = 0; k < length - rest;) {
        of_vec sums[3] = {0};
        for (const int64_t end = of_min(k + WINOGRAD_BLOCK * OF_LANES, length - rest); k < end;
             k += OF_LANES) {
            GEMM_UNROLL for (int i = 0; i < 3; i++) sums[i] = gemm_fma(
                v_load(weights + i * length + k), v_load(window + i * row_stride + k), sums[i]);
        }
        total += sums[0] + sums[1] + sums[2];
    }
    /* The last vector overlaps the one before. */
    const of_mask is_new = gemm_lane_mask(OF_LANES - rest, OF_LANES);
    for (int64_t i = 0, k = length - OF_LANES; rest && i < 3; i++) {
        const of_vec terms = v_load(weights + i * length + k) * v_load(window + i * row_stride + k);
        total += v_select(is_new, terms, v_splat(0));
    }
    return gemm_sum_lanes(total);
}

#endif
#endif
