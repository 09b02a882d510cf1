/* Tensors that can be walked as one run of memory, whatever the order of their dims. */
#ifndef OF_SPAN_H
#define OF_SPAN_H

#include "opforge.h"

/* Whether all of its n elements lie within the n places from its first, as a transpose's do. */
static inline bool of_fills_its_span(const of_tensor *t) {
    int64_t span = 1;
    for (int64_t d = 0; d < t->rank; d++) {
        if (t->shape[d] > 1 && t->strides[d] < 0) return false;
        span += (t->shape[d] - 1) * t->strides[d];
    }
    return span == of_numel(t);
}

#endif
