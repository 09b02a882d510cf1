#include "window_pick.h"

#include <string.h>

#include "bytes.h"
#include "counted.h"
#include "shares.h"
#include "window.h"

/* A unit of work is a tile of columns by a band of rows, of planes that share cache lines. */
enum { TILE = 1024, BAND = 32, INTERLEAVED_PLANES = 16, GROUP_BYTES = 32 };

typedef struct {
    int64_t first, count;
    int64_t offsets[TILE]; /* in elements; those of columns outside the input are 0 */
    bool outside[TILE], any_outside;
    int repeats; /* 1 or 2 when each of a run of dense inputs is taken that often, and else 0 */
} columns;

typedef struct {
    of_windows w;
    int64_t group, groups, bands; /* `groups` counts along the planes' innermost dim */
} picking;

static void find_columns(columns *c, const of_window_axis *axis, int64_t first) {
    c->first = first;
    c->count = of_min(TILE, axis->outputs - first);
    c->any_outside = false;
    bool once = true, twice = true;
    for (int64_t i = 0; i < c->count; i++) {
        const of_taps taps = of_taps_at(axis, first + i);
        c->offsets[i] = taps.first * axis->stride;
        c->any_outside |= c->outside[i] = taps.count == 0;
        once &= c->offsets[i] == c->offsets[0] + i;
        twice &= c->offsets[i] == c->offsets[0] + i / 2;
    }
    c->repeats = once ? 1 : twice ? 2 : 0;
}

/* Doubling goes in groups that compilers turn into shuffles. */
#define ROW_PICKER(name, T)                                                              \
    static void name##_twice(char *restrict to, const char *restrict from) {             \
        for (size_t at = 0; at < GROUP_BYTES; at += sizeof(T)) {                         \
            T x;                                                                         \
            memcpy(&x, from + at, sizeof x);                                             \
            memcpy(to + 2 * at, &x, sizeof x);                                           \
            memcpy(to + 2 * at + sizeof x, &x, sizeof x);                                \
        }                                                                                \
    }                                                                                    \
    static void name(char *to, const char *from, const columns *c) {                     \
        enum { SIZE = sizeof(T), GROUP = 2 * GROUP_BYTES / SIZE };                       \
        const int64_t count = c->count;                                                  \
        int64_t i = 0;                                                                   \
        for (; c->repeats == 2 && i + GROUP <= count; i += GROUP)                        \
            name##_twice(to + i * SIZE, from + (c->offsets[0] + i / 2) * SIZE);          \
        for (; i + 4 <= count; i += 4) {                                                 \
            const int64_t *at = c->offsets + i;                                          \
            T out[4];                                                                    \
            memcpy(out, from + at[0] * SIZE, SIZE);                                      \
            memcpy(out + 1, from + at[1] * SIZE, SIZE);                                  \
            memcpy(out + 2, from + at[2] * SIZE, SIZE);                                  \
            memcpy(out + 3, from + at[3] * SIZE, SIZE);                                  \
            memcpy(to + i * SIZE, out, sizeof out);                                      \
        }                                                                                \
        for (; i < count; i++) memcpy(to + i * SIZE, from + c->offsets[i] * SIZE, SIZE); \
    }
ROW_PICKER(pick8, uint8_t)
ROW_PICKER(pick16, uint16_t)
ROW_PICKER(pick32, uint32_t)
ROW_PICKER(pick64, uint64_t)

static void pick_row(char *to, const char *from, const columns *c, int64_t size) {
    if (c->repeats == 1) memcpy(to, from + c->offsets[0] * size, (size_t)(c->count * size));
    else (size == 4 ? pick32 : size == 2 ? pick16 : size == 1 ? pick8 : pick64)(to, from, c);
    for (int64_t i = 0; c->any_outside && i < c->count; i++)
        if (c->outside[i]) memset(to + i * size, 0, (size_t)size);
}

static void pick_band(const of_windows *w, const columns *c, const int64_t *at, int64_t planes,
                      int64_t first_row, int64_t rows) {
    const of_window_axis *depth = &w->axes[OF_DEPTH], *height = &w->axes[OF_HEIGHT];
    const int64_t size = of_item_size(w->to->dtype), width = w->axes[OF_WIDTH].outputs;
    const int64_t *plane_steps = w->planes.strides[0];
    const size_t bytes = (size_t)(c->count * size);
    int64_t z = first_row / height->outputs, y = first_row % height->outputs, before = INT64_MIN;
    for (int64_t row = first_row; row < first_row + rows; row++) {
        const of_taps slab = of_taps_at(depth, z), line = of_taps_at(height, y);
        const bool inside = slab.count && line.count && w->axes[OF_WIDTH].size;
        const int64_t source = slab.first * depth->stride + line.first * height->stride;
        for (int64_t p = 0; p < planes; p++) {
            char *to = of_address(w->to, at[1] + p * plane_steps[1] + row * width + c->first);
            if (!inside) memset(to, 0, bytes);
            else if (source == before) memcpy(to, to - width * size, bytes);
            else pick_row(to, of_address(w->from, at[0] + p * plane_steps[0] + source), c, size);
        }
        before = inside ? source : INT64_MIN;
        if (++y == height->outputs) y = 0, z++;
    }
}

static void pick_units(const void *closure, int64_t first, int64_t stop, int worker) {
    (void)worker;
    const picking *p = closure;
    const of_windows *w = &p->w;
    const int64_t rows = w->outputs / w->axes[OF_WIDTH].outputs, inner = w->planes.shape[0];
    const int64_t groups = w->planes.total / inner * p->groups;
    columns c;
    c.first = -1;
    for (int64_t unit = first; unit < stop; unit++) {
        const int64_t row = unit % p->bands * BAND, group = unit / p->bands % groups;
        const int64_t column = unit / p->bands / groups * TILE,
                      plane = group % p->groups * p->group;
        if (column != c.first) find_columns(&c, &w->axes[OF_WIDTH], column);
        int64_t at[OF_MAX_OPERANDS];
        of_loop_offsets(&w->planes, 0, group / p->groups * inner + plane, at);
        pick_band(w, &c, at, of_min(p->group, inner - plane), row, of_min(BAND, rows - row));
    }
}

/* Each output is one run of neighbouring planes. A unit of work is a row of those. */
static void pick_pixels(const void *closure, int64_t first, int64_t stop, int worker) {
    (void)worker;
    const of_windows *w = closure;
    const of_window_axis *depth = &w->axes[OF_DEPTH], *height = &w->axes[OF_HEIGHT];
    const of_window_axis *width = &w->axes[OF_WIDTH];
    const int64_t size = of_item_size(w->to->dtype), bytes = w->planes.shape[0] * size;
    const int64_t rows = w->outputs / width->outputs, step = w->output_step * size;
    for (int64_t unit = first; unit < stop; unit++) {
        int64_t at[OF_MAX_OPERANDS];
        of_loop_offsets(&w->planes, 1, unit / rows, at);
        const of_taps slab = of_taps_at(depth, unit % rows / height->outputs);
        const of_taps line = of_taps_at(height, unit % height->outputs);
        const int64_t source = at[0] + slab.first * depth->stride + line.first * height->stride;
        char *to = of_address(w->to, at[1]) + unit % rows * width->outputs * step;
        for (int64_t x = 0; x < width->outputs; x++, to += step) {
            const of_taps taps = of_taps_at(width, x);
            if (!slab.count || !line.count || !taps.count) memset(to, 0, (size_t)bytes);
            else of_copy_line(to, of_address(w->from, source + taps.first * width->stride), bytes);
        }
    }
}

bool of_window_pick(const of_call *call, const of_tensor *to, const of_tensor *from, int64_t axes) {
    if (of_numel(to) == 0) return true;
    of_counted number;
    from = of_as_counted(from, &number);
    picking p;
    of_describe_windows(&p.w, call, to, &(of_tensor){.origin = OF_ABSENT}, from, axes, false);
    const int64_t width = p.w.axes[OF_WIDTH].outputs, inner = p.w.planes.shape[0];
    if (of_run_length(to) < 0) {
        const int64_t rows = of_numel(to) / inner / width;
        if (!of_results_interleave(&p.w)) return false;
        of_share(&call->context, rows, (double)(width * (inner + 16)), pick_pixels, &p.w);
        return true;
    }
    p.group = of_planes_interleave(&p.w) ? INTERLEAVED_PLANES : 1;
    p.groups = of_ceil_div(inner, p.group);
    p.bands = of_ceil_div(p.w.outputs / width, BAND);
    const int64_t units =
        of_ceil_div(width, TILE) * (p.w.planes.total / inner) * p.groups * p.bands;
    of_share(&call->context, units, 2 * (double)of_numel(to) / (double)units, pick_units, &p);
    return true;
}
