/* The whole of the scatter family, for every dtype. */
#ifndef OF_SCATTER_H
#define OF_SCATTER_H

#include "opforge.h"

/* Sums of 16-bit floats are made in float32, and long sums in float64. */
int64_t of_scatter_add_scratch(int threads, const of_tensor *to, int64_t dim,
                               const of_tensor *index);

/* Copies `onto` into `to`, then sets or adds each element of `from` where `index`, which is in
 * range, says along `dim`. One thread walks each line along `dim`, in order. */
void of_scatter(const of_context *context, const of_tensor *to, const of_tensor *onto,
                const of_tensor *from, int64_t dim, const of_tensor *index, bool add);

#endif
