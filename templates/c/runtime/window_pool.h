/* Sums, maxima and minima of windows: picks the strategy that suits the tables and the layout. */
#ifndef OF_WINDOW_POOL_H
#define OF_WINDOW_POOL_H

#include "window_columns.h"
#include "window_points.h"

#if OF_IS_FLOAT && !OF_WINDOW_WEIGHTED && !defined(OF_PORTABLE)
#include "window_small.h"
_Static_assert(sizeof(small_scratch) <= sizeof(column_tile), "they share the scratch");
#else
#define pool_small(context, w, taps) false
#endif

static inline int64_t of_window_scratch(int threads) {
    return threads * (int64_t)sizeof(column_tile);
}

static bool columns_pay(const of_windows *w, const int64_t *taps) {
    if (!taps[OF_DEPTH] || !taps[OF_HEIGHT] || !taps[OF_WIDTH]) return false;
    if (!OF_WINDOW_SUMS) return true;
    /* Wide plain sums fill the lanes along the window, and integers divide one at a time. */
    const bool is_wide = w->axes[OF_WIDTH].outputs == 1 || taps[OF_WIDTH] > 32;
    return OF_IS_FLOAT && (OF_WINDOW_WEIGHTED || !is_wide);
}

/* False, with nothing written, if the results are neither row-major nor channels-last as the input
 * is. */
static bool of_window_pool(const of_call *call, const of_tensor *to, const of_tensor *positions,
                           const of_tensor *from, int64_t axes) {
    if (of_numel(to) == 0) return true;
    of_windows w;
    of_describe_windows(&w, call, to, positions, from, axes, OF_WINDOW_WEIGHTED);
    int64_t taps[OF_AXES];
    double most_taps = 1, plane = 1;
    for (int a = 0; a < OF_AXES; a++) {
        taps[a] = of_most_taps(&w.axes[a]);
        most_taps *= (double)taps[a];
        plane *= (double)w.axes[a].size;
    }
    const bool lanes_hold_positions = OF_REAL_BYTES == 8 || plane <= INT32_MAX;
    const bool is_row_major = of_run_length(to) >= 0;
    for (int64_t d = 0; w.positions && d < to->rank; d++)
        if (to->shape[d] > 1 && positions->strides[d] != to->strides[d]) return false;
    if (is_row_major && lanes_hold_positions && pool_small(&call->context, &w, taps)) return true;
    const bool across = lanes_hold_positions && of_planes_interleave(&w) &&
                        w.planes.shape[0] >= of_max(OF_LANES, 8);
    if (!is_row_major && !(across && of_results_interleave(&w))) return false;
    column_plan plan;
    if (lanes_hold_positions && !across && columns_pay(&w, taps) && plan_columns(&plan, &w, taps))
        pool_by_columns(&call->context, &plan);
    else pool_by_points(&call->context, &w, most_taps, across);
    return true;
}

#endif
