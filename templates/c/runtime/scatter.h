/* The whole of the scatter family, for every dtype. */
#ifndef OF_SCATTER_H
#define OF_SCATTER_H

#include "opforge.h"

/* The values of `combine`, as in core/plan.py. */
enum { OF_SCATTER_SET, OF_SCATTER_ADD, OF_SCATTER_MUL, OF_SCATTER_MAX, OF_SCATTER_MIN };

/* 16-bit floats are combined in float32, and long sums are made in float64. */
int64_t of_scatter_scratch(int threads, const of_tensor *to, int64_t dim, const of_tensor *index,
                           int64_t combine);

/* Copies `onto` into `to`, then sets or combines each element of `from` where `index`, which is in
 * range, says along `dim`. One thread walks each line along `dim`, in order. */
void of_scatter(const of_context *context, const of_tensor *to, const of_tensor *onto,
                const of_tensor *from, int64_t dim, const of_tensor *index, int64_t combine);

#endif
