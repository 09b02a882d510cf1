/* Conversion between any two dtypes, shared by every kernel. */
#ifndef OF_CONVERT_H
#define OF_CONVERT_H

#include "opforge.h"

/* Strides count elements. Floats round to nearest even and integers wrap. A float becomes an
 * integer by truncating to int64 (saturating, NaN gives 0) and then wrapping. */
void of_convert(void *to, of_dtype to_dtype, int64_t to_stride, const void *from,
                of_dtype from_dtype, int64_t from_stride, int64_t count);

/* Reads `count` elements of `t`, from `offset` on, into dense `to`. They are rounded to `through`
 * on the way, which matters when that is narrower than both ends. */
void of_read(void *to, of_dtype to_dtype, of_dtype through, const of_tensor *t, int64_t offset,
             int64_t stride, int64_t count);

#endif
