/* Packs 16-bit floats and int8 as float32, for the dtypes that `gemm_widens`. */
#ifndef OF_GEMM_WIDEN_H
#define OF_GEMM_WIDEN_H

#include "gemm_source.h"

/* These take a block or a strip with dense rows or dense columns, and complete vectors with zeros.
 */
void of_widen_panels(float *panels, const gemm_matrix *right);
void of_widen_strip(float *to, int64_t pitch, const gemm_matrix *left);

/* Sets lanes `first` up to `last` of a vector for each row, whose stride is 1 or 2. The other lanes
 * are kept or cleared, but are read too. */
void of_widen_lanes(float *to, int64_t pitch, const gemm_matrix *runs, int64_t first, int64_t last,
                    bool keep);

#endif
