/* The sums over channels of a Winograd convolution: a plane's product, and one output directly.
 *
 * A plane's sum is larger than the outputs that are left when it cancels, so it must round less
 * than a plain product does. Short blocks stop equal terms from all rounding one way, and a
 * shuffled order stops the partial sums from growing when the channels of one sign lie together. */
#ifndef OF_CONVOLUTION_WINOGRAD_SUMS_H
#define OF_CONVOLUTION_WINOGRAD_SUMS_H

#include "gemm_step.h"

#if GEMM_TUNED_FLOAT32

enum {
    WINOGRAD_BLOCK = 16,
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
    const float *panels; /* [panel][channels, shuffled][GEMM_COLUMNS] */
    int64_t columns;     /* the last vector is computed whole */
    float *sums;
    int64_t sum_pitch;
    const float *following; /* the next product's panels, which this one fetches */
} winograd_product;

/* A few rows by one panel. */
typedef struct {
    const winograd_product *product;
    const float *a[GEMM_ROWS]; /* the slots past `rows` repeat a real row */
    const float *panel;
    float *sums;
    int64_t rows;
    uintptr_t ahead, pace; /* this many bytes are fetched for every four steps */
} winograd_strip;

OF_INLINE void winograd_strip_sums(const int rows, const int vectors, const winograd_strip *strip) {
    const uint16_t *const first = strip->product->order, *order = first;
    const uint16_t *const last = first + strip->product->channels;
    const float *a[GEMM_ROWS], *b = strip->panel;
    uintptr_t ahead = strip->ahead;
    GEMM_UNROLL for (int r = 0; r < rows; r++) a[r] = strip->a[r];
    while (order < last) {
        const bool accumulate = order > first;
        const uint16_t *const end = order + of_min(WINOGRAD_BLOCK, last - order);
        of_vec sums[GEMM_ROWS][GEMM_VECTORS];
        GEMM_UNROLL for (int r = 0; r < rows; r++) {
            GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = v_splat(0);
        }
        for (; end - order >= 4; ahead += strip->pace) {
            GEMM_UNROLL for (int line = 0; line < GEMM_COLUMNS; line += GEMM_LINE)
                GEMM_PREFETCH_TO_L2(ahead, line * OF_REAL_BYTES);
            GEMM_UNROLL for (int i = 0; i < 4; i++, b += GEMM_COLUMNS)
                gemm_step(rows, vectors, sums, a, *order++, b);
        }
        for (; order < end; b += GEMM_COLUMNS) gemm_step(rows, vectors, sums, a, *order++, b);
        const int64_t pitch = strip->product->sum_pitch, stored_rows = strip->rows;
        float *c = strip->sums;
        GEMM_UNROLL for (int r = 0; r < rows; r++) {
            if (r && r >= stored_rows) break;
            if (r) c += pitch;
            if (accumulate) {
                GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] +=
                    v_load(c + v * OF_LANES);
            }
            GEMM_UNROLL for (int v = 0; v < vectors; v++) v_store(c + v * OF_LANES, sums[r][v]);
        }
    }
}

GEMM_OUTLINE void winograd_run_strip(const winograd_strip *strip, int64_t vectors) {
    if (vectors >= GEMM_VECTORS) {
        if (strip->rows == 6) winograd_strip_sums(6, GEMM_VECTORS, strip);
        else if (strip->rows == 5) winograd_strip_sums(5, GEMM_VECTORS, strip);
        else winograd_strip_sums(4, GEMM_VECTORS, strip);
#if OF_VECTOR_REGISTERS > 16
    } else if (vectors == 3) {
        winograd_strip_sums(GEMM_ROWS, 3, strip);
    } else if (vectors == 2) {
        winograd_strip_sums(GEMM_ROWS, 2, strip);
#endif
    } else {
        winograd_strip_sums(GEMM_ROWS, 1, strip);
    }
}

GEMM_OUTLINE void winograd_multiply(const winograd_product *product) {
    const int64_t strips = of_ceil_div(product->rows, GEMM_ROWS), channels = product->channels;
    const int64_t low = product->rows / strips, tall = product->rows % strips;
    const int64_t row_bytes = GEMM_COLUMNS * OF_REAL_BYTES;
    const int64_t pace = of_min(of_ceil_div(4 * row_bytes, strips), row_bytes);
    winograd_strip strip = {.product = product, .pace = (uintptr_t)pace};
    for (int64_t column = 0; column < product->columns; column += GEMM_COLUMNS) {
        strip.panel = product->panels + column * channels;
        strip.ahead = (uintptr_t)(column + GEMM_COLUMNS < product->columns
                                      ? strip.panel + GEMM_COLUMNS * channels
                                      : product->following);
        for (int64_t i = 0, row = 0; i < strips; i++, row += strip.rows) {
            strip.rows = low + (i < tall);
            strip.sums = product->sums + row * product->sum_pitch + column;
            for (int64_t r = 0; r < GEMM_ROWS; r++)
                strip.a[r] = product->left + (row + (r < strip.rows ? r : 0)) * product->left_pitch;
            winograd_run_strip(&strip, of_ceil_div(product->columns - column, OF_LANES));
            strip.ahead += (uintptr_t)(pace * (channels / 4));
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
    of_mask lanes = {0};
    GEMM_UNROLL for (int lane = 0; lane < OF_LANES; lane++) lanes[lane] = lane;
    /* The last vector overlaps the one before. */
    const of_mask is_new = lanes >= (of_signed)(OF_LANES - rest);
    for (int64_t i = 0, k = length - OF_LANES; rest && i < 3; i++) {
        const of_vec terms = v_load(weights + i * length + k) * v_load(window + i * row_stride + k);
        total += v_select(is_new, terms, v_splat(0));
    }
    return gemm_sum_lanes(total);
}

#endif
#endif
