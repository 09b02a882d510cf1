/* Counts, or sums of weights, which are made in float64. */
#ifndef OF_BINCOUNT_H
#define OF_BINCOUNT_H

#include "pieces.h"

/* Each sum has a second number, for what its roundings have lost. */
static int64_t bincount_scratch(int threads, const of_tensor *out, const of_tensor *bins,
                                const of_tensor *weights) {
    (void)threads, (void)bins;
    return of_absent(weights) ? 0 : of_min(of_numel(out), 1LL << 56) * 2 * (int64_t)sizeof(double);
}

static void bincount_run(const of_context *context, const of_tensor *out, const of_tensor *bins,
                         const of_tensor *weights) {
    const int64_t size = of_numel(out), all = of_numel(bins), step = bins->strides[0];
    if (size == 0) return;
    const bool has_weights = !of_absent(weights);
    int64_t *counts = out->data, buffer[PIECE];
    double (*sums)[2] = context->scratch, terms[PIECE];
    if (has_weights) memset(sums, 0, (size_t)size * sizeof *sums);
    else memset(counts, 0, (size_t)size * sizeof *counts);
    for (int64_t at = 0; at < all; at += PIECE) {
        const int64_t count = of_min(PIECE, all - at), *bin = buffer;
        if (bins->dtype == OF_INT64 && step == 1) bin = (const int64_t *)bins->data + at;
        else of_read(buffer, OF_INT64, OF_INT64, bins, at * step, step, count);
        if (!has_weights) {
            for (int64_t i = 0; i < count; i++) counts[bin[i]]++;
            continue;
        }
        const int64_t stride = weights->strides[0];
        of_read(terms, OF_FLOAT64, OF_FLOAT64, weights, at * stride, stride, count);
        for (int64_t i = 0; i < count; i++) {
            double *sum = sums[bin[i]];
            const double total = sum[0] + terms[i];
            sum[1] += terms[i] - (total - sum[0]), sum[0] = total;
        }
    }
    if (!has_weights) return;
    for (int64_t b = 0; b < size; b++) sums[b][0] += isfinite(sums[b][1]) ? sums[b][1] : 0;
    of_convert(out->data, out->dtype, 1, sums, OF_FLOAT64, 2, size);
}

#endif
