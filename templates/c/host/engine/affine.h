/* The epilogue of most convolutions, `clamp((sum + centre) * scale + shift + residual)`. It is
 * short enough to apply in registers, so that a result is stored once, while the next sums are
 * made. runner/backends/cpu/affine.py makes its table, which takes the place of a formula's
 * uniforms. */
#ifndef OF_AFFINE_H
#define OF_AFFINE_H

#include "maths.h"
#include "rows.h"

typedef struct {
    const float *table; /* centres, scales and shifts, each `pitch` long, then the two limits */
    int64_t pitch;
    const of_tensor *residual; /* or NULL */
} affine;

typedef struct {
    of_vec centre, scale, shift, low, high;
} affine_terms;

static inline affine affine_of(const of_value *args) {
    const of_tensor *table = args[6].as.tensor;
    const of_tensors operands = args[7].as.tensors;
    return (affine){table->data, table->shape[0] / 3, operands.count ? operands.items : NULL};
}

OF_INLINE affine_terms affine_terms_at(const affine *a, int64_t column) {
    const float *at = a->table + column, *limits = a->table + 3 * a->pitch;
    return (affine_terms){v_load(at), v_load(at + a->pitch), v_load(at + 2 * a->pitch),
                          v_splat(limits[0]), v_splat(limits[1])};
}

OF_INLINE of_vec affine_scaled(const affine_terms *t, of_vec sum) {
    return gemm_fma(sum + t->centre, t->scale, t->shift);
}

OF_INLINE of_vec affine_clamped(const affine_terms *t, of_vec x) {
    return v_at_most(v_at_least(x, t->low), t->high);
}

/* Where each of these rows starts in a float32 tensor of the result's shape. */
static inline void affine_locate(const float **to, const of_tensor *t, gemm_span rows) {
    of_tensor starts = *t;
    starts.rank--;
    rows_locate(to, &starts, rows.first, rows.count);
}

#endif
