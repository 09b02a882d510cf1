/* The lines and results of reducers.h, for a formula's integers. */
#ifndef OF_REDUCE_INTEGERS_H
#define OF_REDUCE_INTEGERS_H

#include "integers.h"
#include "reducers.h"

OF_DEFINE_LINES(of_integer_line, of_integer)

static inline void of_batch_integers(const of_reduction *problem, int k, int64_t offset,
                                     int64_t rows, of_integers values) {
    const of_tensor *t = problem->operands[k].tensor;
    of_convert(of_address(t, offset), t->dtype, problem->row_strides[k], values.lane, OF_INTEGER, 1,
               rows);
}

OF_INLINE void of_row_integers(const of_reduction *problem, int k, int64_t offset, int64_t start,
                               int64_t n, of_integers values) {
    of_move_line(problem, k, offset, start, of_min(n, OF_LANES), values.lane, true);
}

#if OF_INTEGER == OF_INT64 /* as it is wherever integers are reduced */
OF_INLINE of_integers v_int_first(of_integers v, int64_t at) {
    return v_int_splat(at ? INT64_MIN : v.lane[0]);
}
#endif

#endif
