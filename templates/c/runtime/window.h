/* The geometry of the window family, the same for every dtype.
 *
 * Every problem is seen as planes of depth x height x width. An axis that the op lacks has no
 * table, and maps each position to itself. */
#ifndef OF_WINDOW_H
#define OF_WINDOW_H

#include "loops.h"

enum { OF_DEPTH, OF_HEIGHT, OF_WIDTH, OF_AXES };

typedef struct {
    const of_window *windows;
    const double *weights;
    int64_t size, stride;  /* of the input */
    int64_t position_step; /* what one step along the input adds to a reported position */
    int64_t outputs;
} of_window_axis;

typedef struct {
    const of_tensor *from, *to;
    int64_t *positions; /* NULL when they are not wanted */
    of_window_axis axes[OF_AXES];
    of_loop planes;      /* operand 0 is `from`, and operand 1 is `to` */
    int64_t outputs;     /* in a plane */
    int64_t output_step; /* between them; 0 if they are not evenly apart */
    void *scratch;
} of_windows;

/* The taps of a window that lie inside the input. */
typedef struct {
    int64_t first, count, step;
    const double *weights;
    double divisor;
} of_taps;

/* `to` must not be empty, since the tables are then not filled. */
void of_describe_windows(of_windows *w, const of_call *call, const of_tensor *to,
                         const of_tensor *positions, const of_tensor *from, int64_t axes,
                         bool weighted);

of_taps of_clipped_taps(const of_window_axis *axis, int64_t output);

static inline of_taps of_taps_at(const of_window_axis *axis, int64_t output) {
    if (!axis->windows) return (of_taps){output, 1, 1, NULL, 1};
    const of_window *w = &axis->windows[output];
    if (w->step != 1 || w->start < 0 || w->count <= 0 || w->count > axis->size - w->start)
        return of_clipped_taps(axis, output);
    const double *weights = axis->weights ? axis->weights + output * w->count : NULL;
    return (of_taps){w->start, w->count, 1, weights, w->divisor};
}

static inline double of_tap_weight(const of_taps *taps, int64_t k) {
    return taps->weights ? taps->weights[k] : 1;
}

/* The inputs from `low` to `low + count` hold every tap of some outputs. */
typedef struct {
    int64_t low, count;
} of_window_span;

of_window_span of_window_span_of(const of_window_axis *axis, int64_t first_output, int64_t outputs);
/* The longest span, when outputs are taken `group` at a time. */
int64_t of_longest_span(const of_window_axis *axis, int64_t group);
int64_t of_most_taps(const of_window_axis *axis);

/* Evenly spaced windows of adjacent taps, of which the first starts `padding` before the input. */
typedef struct {
    int64_t taps, stride, padding;
} of_window_pattern;

/* Whether each window has taps, and they are those of the pattern that lie inside the input. */
bool of_follows_pattern(const of_window_axis *axis, of_window_pattern pattern);

/* Whether neighbouring planes lie side by side in the input, as channels-last ones do. */
static inline bool of_planes_interleave(const of_windows *w) {
    return w->planes.strides[0][0] == 1 && w->axes[OF_WIDTH].stride != 1;
}

/* Whether they do in the result too, where `output_step` then spans them. */
static inline bool of_results_interleave(const of_windows *w) {
    return of_planes_interleave(w) && w->planes.strides[0][1] == 1 && w->output_step;
}

#endif
