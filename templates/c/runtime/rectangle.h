/* Copies between two-dimensional layouts, on one thread. */
#ifndef OF_RECTANGLE_H
#define OF_RECTANGLE_H

#include "loops.h"

/* Steps count elements. */
typedef struct {
    char *data;
    of_dtype dtype;
    int64_t step, row_step;
} of_rectangle;

/* The two inner dims of a loop's operand k, which is `t`, from `offset` on. */
static inline of_rectangle of_loop_rectangle(const of_loop *loop, int k, const of_tensor *t,
                                             int64_t offset) {
    return (of_rectangle){of_address(t, offset), t->dtype, loop->strides[0][k],
                          loop->strides[1][k]};
}

/* Copies `rows` rows of `count` elements, converting as of_convert does. The two must not overlap.
 */
void of_copy_rectangle(of_rectangle to, of_rectangle from, int64_t rows, int64_t count);

#endif
