#include "window.h"

void of_describe_windows(of_windows *w, const of_call *call, const of_tensor *to,
                         const of_tensor *positions, const of_tensor *from, int64_t axes,
                         bool weighted) {
    w->from = from;
    w->to = to;
    w->positions = of_absent(positions) ? NULL : positions->data;
    w->scratch = call->context.scratch;
    for (int a = 0; a < OF_AXES; a++) w->axes[a] = (of_window_axis){.size = 1, .outputs = 1};

    int64_t leading = from->rank - axes;
    const of_window *windows = call->windows;
    const double *weights = weighted ? call->weights : NULL;
    for (int64_t d = leading; d < from->rank; d++) {
        w->axes[OF_AXES - from->rank + d] =
            (of_window_axis){windows, weights, from->shape[d], from->strides[d], 1, to->shape[d]};
        if (weighted) weights += to->shape[d] * windows->count;
        windows += to->shape[d];
    }
    for (int a = OF_HEIGHT; a >= OF_AXES - axes; a--)
        w->axes[a].position_step = w->axes[a + 1].position_step * w->axes[a + 1].size;

    /* Kernels take several rows at once, so a single axis borrows its rows from the planes. */
    if (axes == 1 && leading > 0 && from->strides[leading - 1] != 1) {
        const int64_t rows = from->shape[--leading];
        w->axes[OF_HEIGHT] = (of_window_axis){NULL, NULL, rows, from->strides[leading], 0, rows};
    }
    w->output_step = of_merged_stride(to, leading);
    w->outputs = 1;
    for (int a = 0; a < OF_AXES; a++) w->outputs *= w->axes[a].outputs;

    of_loop_start(&w->planes, 2);
    for (int64_t d = leading - 1; d >= 0; d--)
        of_loop_add(&w->planes, from->shape[d], (int64_t[]){from->strides[d], to->strides[d]});
    of_loop_finish(&w->planes);
}

/* No intermediate overflows, however far outside the input a window reaches. */
of_taps of_clipped_taps(const of_window_axis *axis, int64_t output) {
    const of_window *w = &axis->windows[output];
    of_taps taps = {0, 0, 1, NULL, w->divisor};
    int64_t first = w->start, count = w->count;
    if (first < 0) {
        const int64_t before = -(first + 1);
        if (before / w->step >= count) return taps;
        count -= before / w->step + 1;
        first = w->step - 1 - before % w->step;
    }
    if (count <= 0 || first >= axis->size) return taps;
    taps.first = first;
    taps.count = of_min(count, (axis->size - 1 - first) / w->step + 1);
    taps.step = taps.count > 1 ? w->step : 1;
    if (axis->weights) taps.weights = axis->weights + output * w->count + (w->count - count);
    return taps;
}

of_window_span of_window_span_of(const of_window_axis *axis, int64_t first_output,
                                 int64_t outputs) {
    if (!axis->windows) return (of_window_span){first_output, outputs};
    int64_t low = INT64_MAX, high = -1;
    for (int64_t output = first_output; output < first_output + outputs; output++) {
        const of_taps taps = of_taps_at(axis, output);
        if (taps.count == 0) continue;
        low = of_min(low, taps.first);
        high = of_max(high, taps.first + (taps.count - 1) * taps.step);
    }
    return high < 0 ? (of_window_span){0, 0} : (of_window_span){low, high - low + 1};
}

int64_t of_longest_span(const of_window_axis *axis, int64_t group) {
    if (!axis->windows) return of_min(group, axis->outputs);
    int64_t longest = 0;
    for (int64_t first = 0; first < axis->outputs; first += group)
        longest = of_max(
            longest, of_window_span_of(axis, first, of_min(group, axis->outputs - first)).count);
    return longest;
}

int64_t of_most_taps(const of_window_axis *axis) {
    if (!axis->windows) return 1;
    int64_t most = 0;
    for (int64_t output = 0; output < axis->outputs; output++)
        most = of_max(most, of_taps_at(axis, output).count);
    return most;
}

bool of_follows_pattern(const of_window_axis *axis, of_window_pattern pattern) {
    for (int64_t output = 0; output < axis->outputs; output++) {
        const of_taps taps = of_taps_at(axis, output);
        const int64_t start = output * pattern.stride - pattern.padding;
        if (taps.count == 0 || taps.step != 1 || taps.first != of_max(start, 0) ||
            taps.first + taps.count != of_min(start + pattern.taps, axis->size))
            return false;
    }
    return true;
}
