/* The elements of `source` where `mask`, of the same shape, is set. */
#ifndef OF_MASKED_SELECT_H
#define OF_MASKED_SELECT_H

#include "index_mask.h"

static int64_t masked_select_scratch(int threads, const of_tensor *out, const of_tensor *source,
                                     const of_tensor *mask) {
    (void)threads, (void)out, (void)source, (void)mask;
    return 0;
}

static void masked_select_run(const of_context *context, const of_tensor *out,
                              const of_tensor *source, const of_tensor *mask) {
    of_counted number;
    source = of_as_counted(source, &number);
    mask_visit(context, mask, source->strides, of_numel(out), true, index_take,
               &(index_pair){out, source});
}

#endif
