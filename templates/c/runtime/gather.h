/* The whole of the gather family's data movement. */
#ifndef OF_GATHER_H
#define OF_GATHER_H

#include "opforge.h"

/* target[p] = source[p, with `dim` replaced by index[p]]. Both are aligned to the target from the
 * right. The rules have checked the indices; a stray one is clamped, never followed. */
void of_gather(const of_context *context, const of_tensor *target, const of_tensor *source,
               int64_t dim, const of_tensor *index);

#endif
