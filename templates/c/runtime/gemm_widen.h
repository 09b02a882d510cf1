/* Packs 16-bit floats and int8 as float32, for the dtypes that `gemm_widens`, and rounds sums to
 * float16. */
#ifndef OF_GEMM_WIDEN_H
#define OF_GEMM_WIDEN_H

#include "gemm_tile.h"

#if GEMM_TUNED_FLOAT32
/* These take a block or a strip with dense rows or dense columns, and complete vectors with zeros.
 */
void of_widen_panels(float *panels, const gemm_matrix *right);
void of_widen_strip(float *to, int64_t pitch, const gemm_matrix *left);

/* Sets lanes `first` up to `last` of a vector for each row, whose stride is 1 or 2. The other lanes
 * are kept or cleared, but are read too. */
void of_widen_lanes(float *to, int64_t pitch, const gemm_matrix *runs, int64_t first, int64_t last,
                    bool keep);

/* The way back, where there is GEMM_STORE_FLOAT16. A row of `from` has room for a whole vector. */
void of_round_to_float16(uint16_t *to, int64_t row_stride, const float *from, int64_t pitch,
                         int64_t rows, int64_t columns);

/* Multiplies a strip by whole vectors of columns, into its `halves`. */
void of_run_rounding_tiles(const gemm_strip *strip, float *panels, int64_t columns);
#endif

#endif
