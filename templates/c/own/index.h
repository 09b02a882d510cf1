/* self[indices], with PyTorch's advanced indexing. */
#ifndef OF_INDEX_H
#define OF_INDEX_H

#include "index_plan.h"

static int64_t index_scratch(int threads, const of_tensor *out, const of_tensor *self,
                             of_tensors indices) {
    (void)threads, (void)out, (void)self, (void)indices;
    return 0;
}

static void index_run(const of_context *context, const of_tensor *out, const of_tensor *self,
                      of_tensors indices) {
    if (of_numel(out) == 0 || of_numel(self) == 0) return;
    index_plan plan;
    index_describe(context, &plan, self, indices, out);
    index_visit(context, &plan, false, index_take, &(index_pair){out, self});
}

#endif
