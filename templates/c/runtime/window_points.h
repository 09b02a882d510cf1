/* Windows taken one output position at a time, which suits any geometry. Lanes run across
 * interleaved planes where there are enough, and otherwise along the window. */
#ifndef OF_WINDOW_POINTS_H
#define OF_WINDOW_POINTS_H

#include "rectangle.h"
#include "shares.h"
#include "window_lanes.h"

/* After window_lanes.h, which may change OF_COMPUTE. */
#include "narrow.h"

/* A unit of work is a run of outputs in each of a group of planes. */
enum { POINT_RUN = 32, GROUP_VECTORS = 4, POINT_GROUP = GROUP_VECTORS * OF_LANES };

typedef struct {
    const of_windows *w;
    int64_t group, groups; /* `groups` counts along the planes' innermost dim */
    int64_t run, runs;
    bool across;
} point_plan;

/* A window. One that covers whole dense rows is a single long row. */
typedef struct {
    of_taps z, y, x;
    int64_t first_position;
    double divisor;
} window_box;

/* Row (i, j) of a box. */
typedef struct {
    int64_t offset, position;
    of_real weight;
    bool skipped;
} box_row;

OF_INLINE window_box box_at(const of_window_axis *axes, of_taps z, of_taps y, int64_t x) {
    const of_window_axis *height = &axes[OF_HEIGHT], *width = &axes[OF_WIDTH];
    window_box b = {z, y, of_taps_at(width, x), 0, 1};
    b.divisor = b.z.divisor * b.y.divisor * b.x.divisor;
    if (!b.z.count || !b.y.count || !b.x.count) {
        b.z.count = 0;
        return b;
    }
    b.first_position =
        b.z.first * axes[OF_DEPTH].position_step + b.y.first * height->position_step + b.x.first;
    if (!OF_WINDOW_WEIGHTED && b.x.count == width->size && b.y.step == 1 &&
        height->stride == width->size * width->stride) {
        b.x.count *= b.y.count;
        b.y.count = 1;
    }
    return b;
}

OF_INLINE box_row row_of_box(const of_window_axis *axes, const window_box *b, int64_t i,
                             int64_t j) {
    const of_window_axis *depth = &axes[OF_DEPTH], *height = &axes[OF_HEIGHT];
    const int64_t z = b->z.first + i * b->z.step, y = b->y.first + j * b->y.step;
    const double z_weight = OF_WINDOW_WEIGHTED ? of_tap_weight(&b->z, i) : 1;
    const double y_weight = OF_WINDOW_WEIGHTED ? of_tap_weight(&b->y, j) : 1;
    return (box_row){
        z * depth->stride + y * height->stride + b->x.first * axes[OF_WIDTH].stride,
        z * depth->position_step + y * height->position_step + b->x.first,
        (of_real)(z_weight * y_weight),
        z_weight == 0 || y_weight == 0,
    };
}

/* Integer sums wrap to the result's dtype first, and divide towards zero. */
OF_INLINE of_real divided(of_wide sum, double divisor) {
#if OF_IS_FLOAT
    return (of_real)(sum / divisor);
#else
    int64_t whole = sum, by = fabs(divisor) < 0x1p63 ? (int64_t)divisor : 0;
    if (by == 0) of_convert(&by, OF_INT64, 1, &divisor, OF_FLOAT64, 1, 1);
    if (OF_WINDOW_BUILD != OF_COMPUTE) {
        of_real narrow;
        of_convert(&narrow, OF_WINDOW_BUILD, 1, &sum, OF_COMPUTE, 1, 1);
        of_convert(&whole, OF_INT64, 1, &narrow, OF_WINDOW_BUILD, 1, 1);
    }
    return (of_real)(by == 0 ? 0 : by == -1 ? (int64_t)(0 - (uint64_t)whole) : whole / by);
#endif
}

OF_INLINE const of_real *dense_taps(const of_tensor *from, int64_t offset, int64_t stride,
                                    int64_t n, of_real *buffer) {
    if (stride == 1 && from->dtype == OF_COMPUTE) return (const of_real *)from->data + offset;
    of_convert(buffer, OF_COMPUTE, 1, of_address(from, offset), from->dtype, stride, n);
    return buffer;
}

OF_INLINE of_wide sum_of_taps(const of_real *taps, int64_t n, const double *weights) {
    of_wide sum = 0;
    if (OF_WINDOW_WEIGHTED || n < OF_LANES) {
        for (int64_t i = 0; i < n; i++) {
            if (!OF_WINDOW_WEIGHTED) sum = of_fold_sum(sum, taps[i]);
            else if (weights[i] != 0) sum += (of_wide)(weights[i] * (double)taps[i]);
        }
        return sum;
    }
    of_partial partial = of_partial_from(0);
    int64_t i = 0;
    for (; i + OF_LANES <= n; i += OF_LANES) OF_ACCUMULATE(partial, v_add, v_load(taps + i));
    if (i < n) {
        const of_mask fresh = v_lanes_between(OF_LANES - (n - i), OF_LANES);
        OF_ACCUMULATE(partial, v_add, v_select(fresh, v_load(taps + n - OF_LANES), v_splat(0)));
    }
    return of_finish_sum(partial);
}

/* One plane. Long sums are made a line at a time, and the lines are added in float64: in blocks, if
 * that is no wider than the terms. */
OF_INLINE void pool_along(const of_windows *w, const window_box *b, int64_t plane, of_real *value,
                          int64_t *position) {
    enum { LINES_PER_BLOCK = 256, IN_BLOCKS = OF_COMPUTE == OF_FLOAT64 };
    const int64_t stride = b->x.step * w->axes[OF_WIDTH].stride;
    of_real buffer[OF_LINE], best = of_window_identity();
    of_wide sum = 0, blocks = 0;
    int64_t lines = 0;
    *position = b->first_position;
    for (int64_t i = 0; i < b->z.count; i++) {
        for (int64_t j = 0; j < b->y.count; j++) {
            const box_row row = row_of_box(w->axes, b, i, j);
            for (int64_t k = 0; k < b->x.count && !row.skipped; k += OF_LINE) {
                const int64_t n = of_min(OF_LINE, b->x.count - k);
                const of_real *taps =
                    dense_taps(w->from, plane + row.offset + k * stride, stride, n, buffer);
                if (OF_WINDOW_SUMS) {
                    const double *weights = OF_WINDOW_WEIGHTED ? b->x.weights + k : NULL;
                    sum = of_fold_sum(sum, row.weight * sum_of_taps(taps, n, weights));
                    if (IN_BLOCKS && ++lines % LINES_PER_BLOCK == 0) blocks += sum, sum = 0;
                    continue;
                }
                for (int64_t t = 0; t < n; t++) {
                    const of_real x = taps[t];
                    if ((OF_WINDOW == OF_WINDOW_MAX ? x > best : x < best) || isnan((double)x)) {
                        best = x;
                        *position = row.position + (k + t) * b->x.step;
                    }
                }
            }
        }
    }
    if (IN_BLOCKS) sum += blocks;
    *value = OF_WINDOW_SUMS && b->z.count ? divided(sum, b->divisor) : best;
}

/* n neighbouring planes, at least a vector of them. The last vector overlaps the one before. */
OF_INLINE void pool_across(const of_windows *w, const window_box *b, int64_t plane, int64_t n,
                           of_real *values, int64_t *positions) {
    enum { TAPS_PER_BLOCK = 128 };
    const int64_t stride = b->x.step * w->axes[OF_WIDTH].stride;
    const bool is_long = OF_WINDOW_SUMS && b->z.count * b->y.count * b->x.count > TAPS_PER_BLOCK;
#ifdef OF_READS_HALVES
    const of_dtype dtype = w->from->dtype;
#endif
    of_pooled pooled[GROUP_VECTORS];
    of_real buffer[POINT_GROUP];
    of_wide totals[POINT_GROUP];
    int64_t starts[GROUP_VECTORS], in_block = 0;
#define EACH_VECTOR \
    OF_FULLY_UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) if (v == 0 || v * OF_LANES < n)
    OF_FULLY_UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
        starts[v] = of_min(v * OF_LANES, n - OF_LANES);
        pooled[v] = v_pool_start(v_same_position(b->first_position));
    }
    if (is_long) memset(totals, 0, sizeof totals);
    for (int64_t i = 0; i < b->z.count; i++) {
        for (int64_t j = 0; j < b->y.count; j++) {
            const box_row row = row_of_box(w->axes, b, i, j);
            for (int64_t k = 0; k < b->x.count && !row.skipped; k++) {
                if (OF_WINDOW_WEIGHTED && b->x.weights[k] == 0) continue;
                const of_real weight =
                    OF_WINDOW_WEIGHTED ? row.weight * (of_real)b->x.weights[k] : 1;
                const int64_t at = plane + row.offset + k * stride;
                const of_mask position = v_same_position(row.position + k * b->x.step);
#define TAKE_IN(x) \
    EACH_VECTOR pooled[v] = v_pool(pooled[v], x, v_splat(weight), position, v_same_position(-1))
#ifdef OF_READS_HALVES
                if (dtype == OF_FLOAT16 || dtype == OF_BFLOAT16) {
                    TAKE_IN(v_load_halves(dtype, (const uint16_t *)w->from->data + at + starts[v]));
                } else
#endif
                {
                    const of_real *taps = dense_taps(w->from, at, 1, n, buffer);
                    TAKE_IN(v_load(taps + starts[v]));
                }
#undef TAKE_IN
                if (!is_long || ++in_block < TAPS_PER_BLOCK) continue;
                in_block = 0;
                EACH_VECTOR {
                    v_store(values + starts[v], pooled[v].value);
                    pooled[v].value = v_splat(0);
                }
                for (int64_t p = 0; p < n; p++) totals[p] = of_fold_sum(totals[p], values[p]);
            }
        }
    }
    const bool divides = OF_WINDOW_SUMS && b->z.count && b->divisor != 1;
    EACH_VECTOR {
#if OF_IS_FLOAT
        if (divides && !is_long)
            pooled[v].value = v_div(pooled[v].value, v_splat((of_real)b->divisor));
#endif
        v_store(values + starts[v], pooled[v].value);
        if (OF_WINDOW_LOCATES) v_store_positions(positions + starts[v], pooled[v].position);
    }
#undef EACH_VECTOR
    for (int64_t p = 0; (is_long || (divides && !OF_IS_FLOAT)) && p < n; p++)
        values[p] = divided(of_fold_sum(is_long ? totals[p] : 0, values[p]), b->divisor);
}

/* Results are gathered with planes innermost. */
static void write_points(const of_tensor *to, int64_t at, int64_t step, int64_t plane_step,
                         void *results, of_dtype dtype, int64_t planes, int64_t outputs) {
    of_copy_rectangle((of_rectangle){of_address(to, at), to->dtype, step, plane_step},
                      (of_rectangle){results, dtype, POINT_GROUP, 1}, planes, outputs);
}

static void pool_points(const void *closure, int64_t first, int64_t stop, int worker) {
    (void)worker;
    const point_plan *plan = closure;
    const of_windows *w = plan->w;
    const int64_t inner = w->planes.shape[0], *plane_steps = w->planes.strides[0];
    const int64_t width = w->axes[OF_WIDTH].outputs, height = w->axes[OF_HEIGHT].outputs;
    const of_tensor all_positions = {.data = w->positions, .dtype = OF_INT64};
    of_real values[POINT_RUN][POINT_GROUP];
    int64_t positions[POINT_RUN][POINT_GROUP], at[OF_MAX_OPERANDS];
    for (int64_t unit = first; unit < stop; unit++) {
        const int64_t group = unit / plan->runs, plane = group % plan->groups * plan->group;
        const int64_t planes = of_min(plan->group, inner - plane);
        const int64_t start = unit % plan->runs * plan->run;
        const int64_t outputs = of_min(plan->run, w->outputs - start);
        of_loop_offsets(&w->planes, 0, group / plan->groups * inner + plane, at);
        int64_t x = start % width, y = start / width % height, z = start / width / height;
        const int64_t step = w->output_step, place = at[1] + start * step;
        const bool is_direct = plane_steps[1] == 1 && w->to->dtype == OF_COMPUTE;
        for (int64_t i = 0; i < outputs; x = 0) {
            const of_taps slab = of_taps_at(&w->axes[OF_DEPTH], z);
            const of_taps line = of_taps_at(&w->axes[OF_HEIGHT], y);
            for (; i < outputs && x < width; i++, x++) {
                const window_box b = box_at(w->axes, slab, line, x);
                of_real *value = is_direct ? (of_real *)w->to->data + place + i * step : values[i];
                if (plan->across && planes >= OF_LANES) {
                    pool_across(w, &b, at[0], planes, value, positions[i]);
                    continue;
                }
                for (int64_t p = 0; p < planes; p++)
                    pool_along(w, &b, at[0] + p * plane_steps[0], &value[p], &positions[i][p]);
            }
            if (++y == height) y = 0, z++;
        }
        if (!is_direct)
            write_points(w->to, place, step, plane_steps[1], values, OF_COMPUTE, planes, outputs);
        if (OF_WINDOW_LOCATES && w->positions)
            write_points(&all_positions, place, step, plane_steps[1], positions, OF_INT64, planes,
                         outputs);
    }
}

/* `taps` is the most that a window has. */
static void pool_by_points(const of_context *context, const of_windows *w, double taps,
                           bool across) {
    const int64_t inner = w->planes.shape[0];
    point_plan plan = {.w = w, .across = across};
    plan.group = across || taps * (double)w->outputs < OF_LINE ? POINT_GROUP : 1;
    plan.groups = of_ceil_div(inner, plan.group);
    plan.run = taps < OF_LINE ? POINT_RUN : 1;
    plan.runs = of_ceil_div(w->outputs, plan.run);
    const int64_t units = w->planes.total / inner * plan.groups * plan.runs;
    const double cost = (taps + 16) * (double)of_numel(w->to) / (double)units;
    of_share(context, units, OF_WINDOW_SUMS ? cost : 3 * cost, pool_points, &plan);
}

#endif
