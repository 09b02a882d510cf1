/* The one view that may need a copy. */
#ifndef OF_FLAT_H
#define OF_FLAT_H

#include "copy.h"
#include "rules.h"

/* The elements in row-major order, as one dim. They are copied into scratch unless they lie so. */
static inline of_tensor of_flat(of_call *call, const of_tensor *t) {
    if (of_absent(t) || !of_require_stored(call, t)) return of_no_tensor;
    of_tensor dense = *t;
    if (!of_is_row_major(t)) {
        of_make_dense(&dense, of_shape(t), OF_NO_INTS);
        dense.data = of_reserve(call, of_multiply(call, of_numel(t), of_item_size(t->dtype)));
        if (dense.data) of_copy(&call->context, &dense, t);
    }
    of_make_dense(&dense, OF_INTS(of_numel(t)), OF_NO_INTS);
    return dense;
}

#endif
