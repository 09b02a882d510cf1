/* A product, and then a formula on it: one part at a time, while that is in the thread's cache. */
#ifndef OF_GEMM_EPILOGUE_H
#define OF_GEMM_EPILOGUE_H

#include "gemm.h"
#include "map.h"

static void gemm_map_part(const void *closure, const gemm_part *part) {
    const of_map_job *whole = closure;
    const gemm_span spans[] = {part->columns, part->rows, {part->batch, 1}};
    of_tensor views[OF_MAX_OPERANDS];
    of_operand operands[OF_MAX_OPERANDS];
    of_map_job job = *whole;
    for (int k = 0; k < job.operand_count; k++) {
        of_tensor *view = &views[k];
        operands[k] = whole->operands[k];
        *view = *operands[k].tensor;
        operands[k].tensor = view;
        for (int64_t i = 0, d = view->rank - 1; i < 3 && d >= 0; i++, d--) {
            if (view->shape[d] == 1) continue;
            view->data = of_address(view, spans[i].first * view->strides[d]);
            view->shape[d] = spans[i].count;
        }
    }
    job.operands = operands;
    of_map(&(of_context){.threads = 1}, &job);
}

/* As `of_gemm` and then `of_map`, whose results have the shape of `c`. */
static inline void of_gemm_then_map(const of_context *context, const of_tensor *c,
                                    const of_tensor *a, const of_tensor *b, const of_map_job *map) {
    bool by_parts = gemm_is_blocked(c, a);
    for (int k = 0; k < map->operand_count; k++)
        by_parts &= map->operands[k].tensor->origin != OF_POSITION;
    gemm_multiply(context, c, a, b, by_parts ? gemm_map_part : NULL, map);
    if (!by_parts) of_map(context, map);
}

#endif
