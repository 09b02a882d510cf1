/* Walks a dim for a running product or extreme. The includer defines running_state, RUNNING_START
 * and running_step, which takes an element into a state and returns the result there. */
#ifndef OF_RUNNING_H
#define OF_RUNNING_H

#include "copy.h"
#include "rules.h"
#include "shares.h"

/* All are row-major [outer, length, inner]. `source` may be `out`. */
typedef struct {
    const of_tensor *out, *source;
    int64_t *places;
    int64_t length, inner, tiles;
    bool largest;
} running_job;

OF_INLINE void running_line(const running_job *job, int64_t start, bool largest) {
    of_real buffer[PIECE];
    running_state state = RUNNING_START(largest);
    for (int64_t done = 0; done < job->length; done += PIECE) {
        const int64_t at = start + done, count = of_min(PIECE, job->length - done);
        const of_real *from = piece_read(buffer, job->source, job->out->dtype, at, 1, count);
        of_real *to = piece_target(buffer, job->out, at);
        int64_t *places = job->places;
        for (int64_t i = 0; i < count; i++)
            to[i] = running_step(&state, from[i], done + i, places, at + i, largest);
        piece_write(job->out, at, to, count);
    }
}

OF_INLINE void running_columns(const running_job *job, int64_t at, int64_t width, bool largest) {
    of_real buffer[PIECE];
    running_state states[PIECE];
    for (int64_t i = 0; i < width; i++) states[i] = RUNNING_START(largest);
    for (int64_t row = 0; row < job->length; row++, at += job->inner) {
        const of_real *from = piece_read(buffer, job->source, job->out->dtype, at, 1, width);
        of_real *to = piece_target(buffer, job->out, at);
        int64_t *places = job->places;
        for (int64_t i = 0; i < width; i++)
            to[i] = running_step(&states[i], from[i], row, places, at + i, largest);
        piece_write(job->out, at, to, width);
    }
}

/* A tile is up to PIECE neighbouring columns. */
static void running_tiles(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const running_job *job = closure;
    for (int64_t tile = first; tile < end; tile++) {
        const int64_t column = tile % job->tiles * PIECE,
                      width = of_min(PIECE, job->inner - column);
        const int64_t at = tile / job->tiles * job->length * job->inner + column;
        if (job->inner > 1) running_columns(job, at, width, job->largest);
        else if (job->largest) running_line(job, at, true);
        else running_line(job, at, false);
    }
}

static void running_along(const of_context *context, const of_tensor *out, int64_t *places,
                          const of_tensor *source, int64_t dim, bool largest) {
    if (of_numel(out) == 0) return;
    if (!of_is_row_major(source)) {
        of_copy(context, out, source);
        source = out;
    }
    const int64_t length = out->shape[dim], inner = piece_inner(out, dim);
    const running_job job = {out,    source, places, length, inner, of_ceil_div(inner, PIECE),
                             largest};
    of_share(context, of_numel(out) / length / inner * job.tiles,
             16 * (double)(length * of_min(inner, PIECE)), running_tiles, &job);
}

#endif
