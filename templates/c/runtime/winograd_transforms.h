/* The transforms of Winograd's F(2x2, 3x3). Squares are row-major, and each lane is a channel. */
#ifndef OF_WINOGRAD_TRANSFORMS_H
#define OF_WINOGRAD_TRANSFORMS_H

#include "winograd_bound.h"

#if GEMM_TUNED_FLOAT32

#define WINOGRAD_SPREAD_TAPS(Vector, to, step, a, b, c)                       \
    do {                                                                      \
        const Vector ends = ((a) + (c)) * 0.5f;                               \
        (to)[0] = (a), (to)[3 * (step)] = (c);                                \
        (to)[step] = ends + (b) * 0.5f, (to)[2 * (step)] = ends - (b) * 0.5f; \
    } while (0)

/* Makes 16 planes from 3x3 taps, in vectors of any type. */
#define WINOGRAD_TRANSFORM_TAPS(Vector, planes, taps)                                     \
    do {                                                                                  \
        Vector rows[12], *row = rows;                                                     \
        GEMM_UNROLL for (int j = 0; j < 3; j++)                                           \
            WINOGRAD_SPREAD_TAPS(Vector, rows + j, 3, taps[j], taps[3 + j], taps[6 + j]); \
        GEMM_UNROLL for (int i = 0; i < 4; i++, row += 3)                                 \
            WINOGRAD_SPREAD_TAPS(Vector, planes + 4 * i, 1, row[0], row[1], row[2]);      \
    } while (0)

static inline void winograd_transform_taps(of_vec *planes, const of_vec *taps) {
    WINOGRAD_TRANSFORM_TAPS(of_vec, planes, taps);
}

OF_INLINE void winograd_store_planes(float *to, int64_t plane_stride, const of_vec *planes) {
    GEMM_UNROLL for (int p = 0; p < 16; p++) v_store(to + p * plane_stride, planes[p]);
    GEMM_UNROLL for (int p = 16; p < WINOGRAD_PLANES; p++)
        v_store(to + p * plane_stride, planes[p]);
}

/* Weights whose 3x3 taps are dense. */
typedef struct {
    const float *first;
    int64_t column_stride, channel_stride; /* between output channels, and input channels */
    bool flipped;
} winograd_kernels;

/* The lanes are kernels that lie `stride` apart. */
OF_INLINE void winograd_load_taps(of_vec *taps, const float *from, int64_t stride, bool flipped) {
    gemm_load_transposed(taps + 5, from + 5, stride);
    gemm_load_transposed(taps + 4, from + 4, stride);
    gemm_load_transposed(taps, from, stride);
    if (!flipped) return;
    GEMM_UNROLL for (int t = 0; t < 4; t++) {
        const of_vec tap = taps[t];
        taps[t] = taps[8 - t], taps[8 - t] = tap;
    }
}

/* Fills each plane with [panel][channels, shuffled][GEMM_COLUMNS]. The last vector is completed
 * with zeros. */
OF_INLINE void winograd_pack(void (*transform)(of_vec *planes, const of_vec *taps), float *to,
                             int64_t plane_stride, winograd_kernels kernels, const uint16_t *order,
                             int64_t channels, int64_t columns) {
    uint16_t places[WINOGRAD_MAX_CHANNELS];
    for (int64_t k = 0; k < channels; k++) places[order[k]] = (uint16_t)k;
    float few[9 * OF_LANES] = {0};
    for (int64_t c = 0; c < columns; c += OF_LANES) {
        const float *first = kernels.first + c * kernels.column_stride;
        for (int64_t k = 0; k < channels; k++) {
            const float *from = first + k * kernels.channel_stride;
            int64_t stride = kernels.column_stride;
            /* The next vector of columns is fetched in order, whichever dim is the inner one. */
            const int64_t ahead = OF_LANES * (stride + (stride == 9 ? 0 : 9 * k));
            GEMM_UNROLL for (int i = 0; i < 9 * OF_LANES; i += GEMM_LINE)
                GEMM_PREFETCH_TO_L2(stride == 9 ? from : first, (ahead + i) * OF_REAL_BYTES);
            if (columns - c < OF_LANES) {
                for (int64_t j = 0; j < columns - c; j++)
                    memcpy(few + 9 * j, from + j * stride, 9 * sizeof *few);
                from = few, stride = 9;
            }
            of_vec taps[9], planes[WINOGRAD_PLANES];
            winograd_load_taps(taps, from, stride, kernels.flipped);
            transform(planes, taps);
            winograd_bound_kernel(planes, taps);
            winograd_store_planes(gemm_column(to, channels, c) + places[k] * GEMM_COLUMNS,
                                  plane_stride, planes);
        }
    }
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
    winograd_bound_input(planes, inputs);
    winograd_store_planes(to, plane_stride, planes);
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
