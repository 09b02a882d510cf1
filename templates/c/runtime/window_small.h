/* The pooling that most networks use, in one pass over a row-major input: unweighted windows two
 * or three columns wide, and one or two columns apart. Lanes run across output columns. */
#ifndef OF_WINDOW_SMALL_H
#define OF_WINDOW_SMALL_H

#include "rules.h"
#include "shares.h"
#include "window_lanes.h"

enum { SMALL_ROWS = 3, SMALL_COLUMNS = 2048, SMALL_LINE = 2 * (SMALL_COLUMNS + OF_LANES) };

typedef struct {
    const of_windows *w;
    of_window_pattern pattern;
    int64_t reach; /* how many elements a row's loads cover, from its padding on */
} small_plan;

typedef struct {
    of_real divisors[SMALL_COLUMNS + OF_LANES];
    of_pooled carried[SMALL_COLUMNS / OF_LANES]; /* the last row, pooled along the width */
    of_real staged[SMALL_ROWS][SMALL_LINE];
} small_scratch;

/* What one row of results is made from. The rows start at their padding. */
typedef struct {
    const of_real *rows[SMALL_ROWS];
    of_signed positions[SMALL_ROWS];
    int count;
    bool carries; /* before these rows comes the last one of the line above */
    of_real divisor;
} small_line;

/* Taps that are two apart are gathered in whichever order is quickest, and results put right. */
OF_INLINE of_vec v_small_tap(const of_real *row, int k, int stride) {
    if (stride == 1) return v_load(row + k);
    const of_real *pair = row + k - k % 2;
    return v_every_other(v_load(pair), v_load(pair + OF_LANES), k % 2);
}

/* A lane outside the row loads from a neighbouring one, and is masked. */
OF_INLINE void pool_small_line(const small_plan *plan, const small_line *line,
                               small_scratch *scratch, of_real *values, int64_t *positions,
                               int taps, int stride) {
    const of_window_axis *width = &plan->w->axes[OF_WIDTH];
    const int64_t last = of_max(width->outputs - OF_LANES, 0);
    const of_mask size = v_same_position(width->size), all = v_same_position(-1);
    of_mask starts = v_lane_positions();
    if (stride == 2)
        starts = (of_mask)v_every_other((of_vec)starts, (of_vec)(starts + OF_LANES), 0);
    starts -= (of_signed)plan->pattern.padding;
    of_pooled *carried = scratch->carried;
    for (int64_t i = 0;; i = of_min(i + OF_LANES, last), carried++) {
        const of_mask column = starts + (of_signed)(i * stride), is_padding = column < 0;
        const of_mask valid[] = {~is_padding, column + 1 < size, column + 2 < size};
        of_pooled all_rows = v_pool_start(column - is_padding + line->positions[0]);
        if (line->carries) {
            all_rows.value = OF_WINDOW_SUMS ? all_rows.value + carried->value : carried->value;
            if (OF_WINDOW_LOCATES) all_rows.position = carried->position;
        }
        for (int r = 0; r < line->count; r++) {
            const of_real *row = line->rows[r] + i * stride;
            of_pooled one = {v_blend_values(is_padding, v_splat(of_window_identity()),
                                            v_small_tap(row, 0, stride)),
                             column - is_padding};
            OF_FULLY_UNROLLED
            for (int k = 1; k < taps; k++)
                one = v_pool(one, v_small_tap(row, k, stride), v_splat(1), column + (of_signed)k,
                             valid[k]);
            one.position += line->positions[r];
            all_rows = v_pool(all_rows, one.value, v_splat(1), one.position, all);
            if (taps == 3) carried->value = one.value;
            if (taps == 3 && OF_WINDOW_LOCATES) carried->position = one.position;
        }
        if (stride == 2) {
            all_rows.value = v_in_order(all_rows.value);
            all_rows.position = (of_mask)v_in_order((of_vec)all_rows.position);
        }
        if (OF_WINDOW_SUMS) all_rows.value /= v_load(scratch->divisors + i) * line->divisor;
        v_store(values + i, all_rows.value);
        if (OF_WINDOW_LOCATES) v_store_positions(positions + i, all_rows.position);
        if (i == last) return;
    }
}

static void pool_small_lines(const void *closure, int64_t first, int64_t stop, int worker) {
    const small_plan plan = *(const small_plan *)closure;
    const of_windows *w = plan.w;
    const of_window_axis *height = &w->axes[OF_HEIGHT], *width = &w->axes[OF_WIDTH];
    const int64_t count = width->outputs, padding = plan.pattern.padding;
    const int64_t last_start = of_numel(w->from) - plan.reach;
    small_scratch *scratch = (small_scratch *)w->scratch + worker;
    for (int64_t i = 0; OF_WINDOW_SUMS && i < of_max(count, OF_LANES); i++)
        scratch->divisors[i] = i < count ? (of_real)width->windows[i].divisor : 1;
    int64_t plane = first / height->outputs, y = first % height->outputs, last_row = -1;
    for (int64_t at = first * count; at < stop * count; at += count) {
        of_taps taps = of_taps_at(height, y);
        small_line line = {.divisor = (of_real)taps.divisor};
        line.carries = plan.pattern.taps == 3 && taps.first == last_row;
        last_row = taps.first + (taps.count - 1) * taps.step;
        if (line.carries) taps.first += taps.step, taps.count--;
        line.count = (int)taps.count;
        for (int r = 0; r < line.count; r++) {
            const int64_t row = taps.first + r * taps.step;
            const int64_t start = (plane * height->size + row) * width->size - padding;
            line.positions[r] = (of_signed)(row * height->position_step);
            if (start >= 0 && start <= last_start) {
                line.rows[r] = (const of_real *)w->from->data + start;
                continue;
            }
            /* At either end of the tensor, there is no neighbour to load from. */
            line.rows[r] = memset(scratch->staged[r], 0, (size_t)plan.reach * sizeof(of_real));
            memcpy(scratch->staged[r] + padding, of_address(w->from, start + padding),
                   (size_t)of_min(width->size, plan.reach - padding) * sizeof(of_real));
        }
        of_real few_values[OF_LANES];
        int64_t few_positions[OF_LANES];
        const bool is_narrow = count < OF_LANES;
        of_real *values = is_narrow ? few_values : (of_real *)w->to->data + at;
        int64_t *positions = is_narrow || !OF_WINDOW_LOCATES ? few_positions : w->positions + at;
        if (plan.pattern.stride == 1)
            pool_small_line(&plan, &line, scratch, values, positions, 3, 1);
        else if (plan.pattern.taps == 2)
            pool_small_line(&plan, &line, scratch, values, positions, 2, 2);
        else pool_small_line(&plan, &line, scratch, values, positions, 3, 2);
        if (is_narrow) memcpy(of_address(w->to, at), values, (size_t)count * sizeof *values);
        if (is_narrow && OF_WINDOW_LOCATES)
            memcpy(w->positions + at, positions, (size_t)count * sizeof *positions);
        if (++y == height->outputs) y = 0, plane++, last_row = -1;
    }
}

/* False, with nothing done, if the call is not of this kind. */
static bool pool_small(const of_context *context, const of_windows *w, const int64_t *taps) {
    const of_window_axis *height = &w->axes[OF_HEIGHT], *width = &w->axes[OF_WIDTH];
    if (w->from->dtype != OF_COMPUTE || !of_is_row_major(w->from) || !of_is_row_major(w->to) ||
        w->axes[OF_DEPTH].windows || (OF_WINDOW_LOCATES && !w->positions) ||
        taps[OF_HEIGHT] > SMALL_ROWS || width->outputs > SMALL_COLUMNS || width->outputs < 4)
        return false;
    for (int64_t y = 0; y < height->outputs; y++)
        if (of_taps_at(height, y).count == 0) return false;
    static const of_window_pattern patterns[] = {{3, 2, 1}, {3, 2, 0}, {2, 2, 0},
                                                 {2, 2, 1}, {3, 1, 1}, {3, 1, 0}};
    for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++) {
        if (!of_follows_pattern(width, patterns[i])) continue;
        const small_plan plan = {w, patterns[i],
                                 of_max(width->outputs, OF_LANES) * patterns[i].stride + 2};
        of_share(context, of_numel(w->to) / width->outputs,
                 (double)((width->outputs + OF_LANES) * taps[OF_HEIGHT] * (OF_WINDOW_SUMS ? 2 : 4)),
                 pool_small_lines, &plan);
        return true;
    }
    return false;
}

#endif
