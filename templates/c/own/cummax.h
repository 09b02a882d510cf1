/* The extreme so far along a dim, and its last position. NaN wins. */
#ifndef OF_CUMMAX_H
#define OF_CUMMAX_H

#include "pieces.h"

typedef struct {
    of_real best;
    int64_t place;
} running_state;
#define RUNNING_START(largest) (running_state){(largest) ? OF_LOWEST : OF_HIGHEST, 0}

OF_INLINE of_real running_step(running_state *state, of_real x, int64_t position, int64_t *places,
                               int64_t at, bool largest) {
    if ((OF_IS_FLOAT && isnan((double)x)) || (largest ? x >= state->best : x <= state->best))
        *state = (running_state){x, position};
    places[at] = state->place;
    return state->best;
}

#include "running.h"

static int64_t cummax_scratch(int threads, const of_tensor *values, const of_tensor *indices,
                              const of_tensor *source, int64_t dim, bool largest) {
    (void)threads, (void)values, (void)indices, (void)source, (void)dim, (void)largest;
    return 0;
}

static void cummax_run(const of_context *context, const of_tensor *values, const of_tensor *indices,
                       const of_tensor *source, int64_t dim, bool largest) {
    running_along(context, values, indices->data, source, dim, largest);
}

#endif
