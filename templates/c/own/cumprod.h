/* Running products along a dim. Floats are multiplied in float64, and integers wrap. */
#ifndef OF_CUMPROD_H
#define OF_CUMPROD_H

#include "pieces.h"

typedef piece_total running_state;
#define RUNNING_START(largest) 1

OF_INLINE of_real running_step(running_state *product, of_real x, int64_t position, int64_t *places,
                               int64_t at, bool largest) {
    (void)position, (void)places, (void)at, (void)largest;
    *product = OF_IS_FLOAT ? *product * x : (running_state)((uint64_t)*product * (uint64_t)x);
    return (of_real)*product;
}

#include "running.h"

static int64_t cumprod_scratch(int threads, const of_tensor *out, const of_tensor *source,
                               int64_t dim) {
    (void)threads, (void)out, (void)source, (void)dim;
    return 0;
}

static void cumprod_run(const of_context *context, const of_tensor *out, const of_tensor *source,
                        int64_t dim) {
    running_along(context, out, NULL, source, dim, false);
}

#endif
