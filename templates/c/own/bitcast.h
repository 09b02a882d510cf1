/* The bytes of `self`, in row-major order, as the elements of `out`. */
#ifndef OF_BITCAST_H
#define OF_BITCAST_H

#include "copy.h"
#include "rules.h"

static int64_t bitcast_scratch(int threads, const of_tensor *out, const of_tensor *self) {
    (void)threads, (void)out, (void)self;
    return 0;
}

static void bitcast_run(const of_context *context, const of_tensor *out, const of_tensor *self) {
    of_tensor target = *out;
    target.dtype = self->dtype;
    of_make_dense(&target, of_shape(self), OF_NO_INTS);
    if (of_numel(out)) of_copy(context, &target, self);
}

#endif
