/* The whole of the copy family's data movement. */
#ifndef OF_COPY_H
#define OF_COPY_H

#include "opforge.h"

/* Broadcasts and converts `source` into `target`. They must not overlap. */
void of_copy(const of_context *context, const of_tensor *target, const of_tensor *source);

#endif
