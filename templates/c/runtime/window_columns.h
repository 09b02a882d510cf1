/* Windows of modest size, as two separable passes with lanes across output columns.
 *
 * For a tile of columns, the tables are first turned into a recipe: how to load each tap of each
 * vector of outputs. Regular windows become plain or even-lane loads there, and borders and
 * resampling become shuffles and masks, so the passes themselves know no special case. */
#ifndef OF_WINDOW_COLUMNS_H
#define OF_WINDOW_COLUMNS_H

#include "shares.h"
#include "window_lanes.h"

enum {
    TILE_COLUMNS = 256,
    TILE_VECTORS = TILE_COLUMNS / OF_LANES,
    RECIPE_TAPS = 512,
    MIDDLE_VECTORS = 8192 / OF_LANES,
    STAGED_ELEMENTS = 16384,
    BAND_ROWS = 128,
    ROWS_AT_ONCE = 4,
};

typedef enum { LOAD_DENSE, LOAD_EVEN, LOAD_ONE, LOAD_TWO, LOAD_LANES } load_kind;

/* One tap of a vector of outputs. `order` picks from the vectors at `first` and `second`. */
typedef struct {
    of_mask order, valid;
#if OF_WINDOW_SUMS
    of_vec weight;
#else
    of_mask column;
#endif
    int64_t first, second;
    load_kind kind;
} tap_load;

typedef struct {
    tap_load loads[RECIPE_TAPS];
    of_vec divisors[TILE_VECTORS];
    of_mask has_taps[TILE_VECTORS];
    of_vec middle[MIDDLE_VECTORS]; /* between the passes */
    of_mask middle_columns[OF_WINDOW_LOCATES ? MIDDLE_VECTORS : 1];
    of_real staged[STAGED_ELEMENTS + OF_LANES];
    int64_t first, count, vectors; /* the tile's outputs */
    of_window_span span;           /* the input columns that it reads */
    bool divides;
} column_tile;

typedef struct {
    const of_windows *w;
    int64_t taps, tile, band, bands;
    bool in_place;   /* input rows are dense, at least a vector wide, and need no conversion */
    bool rows_first; /* sums that shrink the height are cheaper in that order */
} column_plan;

/* The last vector of a line overlaps the one before. */
OF_INLINE int64_t vector_start(int64_t j, int64_t count) {
    return of_min(j * OF_LANES, of_max(count - OF_LANES, 0));
}

/* `columns` count from the start of a row of which `readable` elements may be loaded. */
static void choose_load(tap_load *load, const int64_t *columns, int64_t readable) {
    int64_t low = INT64_MAX, high = 0;
    for (int lane = 0; lane < OF_LANES; lane++) {
        if (!OF_LANE(load->valid, lane)) continue;
        low = of_min(low, columns[lane]);
        high = of_max(high, columns[lane]);
    }
    load->first = of_min(low, readable - OF_LANES);
    load->second = of_min(load->first + OF_LANES, readable - OF_LANES);
    const bool fits_two = high < load->second + OF_LANES;
    bool dense = true, even = fits_two;
    for (int lane = 0; lane < OF_LANES; lane++) {
        const bool valid = OF_LANE(load->valid, lane);
        int64_t at = valid ? columns[lane] - load->first : 0;
        if (fits_two && at >= OF_LANES) at = OF_LANES + columns[lane] - load->second;
        OF_LANE(load->order, lane) = (of_signed)at;
        dense &= !valid || at == lane;
        even &= !valid || at == 2 * lane;
    }
    if (dense) load->kind = LOAD_DENSE;
    else if (high < load->first + OF_LANES) load->kind = LOAD_ONE;
    else load->kind = even ? LOAD_EVEN : fits_two ? LOAD_TWO : LOAD_LANES;
}

static void write_recipe(column_tile *t, const column_plan *plan, int64_t first) {
    const of_window_axis *axis = &plan->w->axes[OF_WIDTH];
    t->first = first;
    t->count = of_min(plan->tile, axis->outputs - first);
    t->vectors = of_ceil_div(t->count, OF_LANES);
    t->span = of_window_span_of(axis, first, t->count);
    t->span.count = of_min(of_max(t->span.count, OF_LANES), axis->size);
    t->span.low = axis->size < OF_LANES ? 0 : of_min(t->span.low, axis->size - t->span.count);
    t->divides = false;
    for (int64_t j = 0; j < t->vectors; j++) {
        of_taps taps[OF_LANES];
        for (int lane = 0; lane < OF_LANES; lane++) {
            const int64_t output = vector_start(j, t->count) + lane;
            taps[lane] = output < t->count ? of_taps_at(axis, first + output) : (of_taps){0};
            const double divisor = OF_WINDOW_SUMS && taps[lane].count ? taps[lane].divisor : 1;
            OF_LANE(t->divisors[j], lane) = (of_real)divisor;
            OF_LANE(t->has_taps[j], lane) = taps[lane].count ? -1 : 0;
            t->divides |= divisor != 1;
        }
        for (int64_t k = 0; k < plan->taps; k++) {
            tap_load *load = &t->loads[j * plan->taps + k];
            int64_t columns[OF_LANES];
            for (int lane = 0; lane < OF_LANES; lane++) {
                const double weight = k < taps[lane].count ? of_tap_weight(&taps[lane], k) : 0;
                const int64_t column = weight != 0 ? taps[lane].first + k * taps[lane].step : 0;
                columns[lane] = column - t->span.low;
                OF_LANE(load->valid, lane) = weight != 0 ? -1 : 0;
#if OF_WINDOW_SUMS
                OF_LANE(load->weight, lane) = (of_real)weight;
#else
                OF_LANE(load->column, lane) = (of_signed)column;
#endif
            }
            choose_load(load, columns, of_max(t->span.count, OF_LANES));
        }
    }
}

OF_INLINE of_vec v_load_lanes(const of_real *from, const of_mask *order) {
    of_vec v = v_splat(0);
    OF_FULLY_UNROLLED
    for (int lane = 0; lane < OF_LANES; lane++) OF_LANE(v, lane) = from[OF_LANE(*order, lane)];
    return v;
}

/* The pass along the width, from `count` rows into the middle rows from `first_row` on. */
static void pool_columns(column_tile *t, int64_t taps, const of_real *from, int64_t pitch,
                         int64_t count, int64_t first_row) {
#define EACH_ROW OF_FULLY_UNROLLED for (int r = 0; r < ROWS_AT_ONCE; r++)
#if OF_WINDOW_SUMS
#define TAKE(x) EACH_ROW pooled[r] = v_pool(pooled[r], x, load->weight, load->valid, load->valid)
#define FIRST_TAP v_same_position(0)
#else
#define TAKE(x) EACH_ROW pooled[r] = v_pool(pooled[r], x, v_splat(1), load->column, load->valid)
#define FIRST_TAP load->column
#endif
    const int64_t vectors = t->vectors;
    for (int64_t row = 0; row < count; row += ROWS_AT_ONCE) {
        const of_real *rows[ROWS_AT_ONCE];
        EACH_ROW rows[r] = from + of_min(row + r, count - 1) * pitch;
        const tap_load *load = t->loads;
        for (int64_t j = 0; j < vectors; j++) {
            of_pooled pooled[ROWS_AT_ONCE];
            EACH_ROW pooled[r] = v_pool_start(FIRST_TAP);
            for (const tap_load *stop = load + taps; load < stop; load++) {
                const int64_t a = load->first, b = load->second;
                if (OF_LANES == 1 || load->kind == LOAD_DENSE) {
                    TAKE(v_load(rows[r] + a));
                } else if (load->kind == LOAD_EVEN) {
                    TAKE(v_even_lanes(v_load(rows[r] + a), v_load(rows[r] + b)));
                } else if (load->kind == LOAD_ONE) {
                    TAKE(v_shuffle(v_load(rows[r] + a), load->order));
                } else if (load->kind == LOAD_TWO) {
                    TAKE(v_shuffle_two(v_load(rows[r] + a), v_load(rows[r] + b), load->order));
                } else {
                    TAKE(v_load_lanes(rows[r] + a, &load->order));
                }
            }
            EACH_ROW {
                const int64_t at = (first_row + of_min(row + r, count - 1)) * vectors + j;
                t->middle[at] = pooled[r].value;
                if (OF_WINDOW_LOCATES) t->middle_columns[at] = pooled[r].position;
            }
        }
    }
#undef EACH_ROW
#undef TAKE
#undef FIRST_TAP
}

/* The rows that one output row is made of. */
typedef struct {
    int64_t count;
    struct {
        int64_t offset;
        of_signed position;
        of_real weight;
    } rows[BAND_ROWS];
} row_taps;

/* Rows are `pitch` apart, counting from row `low`. Tap i of the depth starts at `i * slab`. */
OF_INLINE void list_rows(row_taps *list, const of_window_axis *axes, const of_taps *z,
                         const of_taps *y, int64_t slab, int64_t low, int64_t pitch) {
    int64_t count = 0;
    for (int64_t i = 0; i < z->count; i++) {
        for (int64_t j = 0; j < y->count; j++) {
            if (OF_WINDOW_WEIGHTED) {
                if (of_tap_weight(z, i) == 0 || of_tap_weight(y, j) == 0) continue;
                list->rows[count].weight = (of_real)(of_tap_weight(z, i) * of_tap_weight(y, j));
            }
            const int64_t row = y->first + j * y->step;
            if (OF_WINDOW_LOCATES)
                list->rows[count].position =
                    (of_signed)((z->first + i * z->step) * axes[OF_DEPTH].position_step +
                                row * axes[OF_HEIGHT].position_step);
            list->rows[count++].offset = i * slab + (row - low) * pitch;
        }
    }
    list->count = count;
}

/* The pass down the listed rows, for the two vectors at `a` and `b`. */
OF_INLINE void pool_rows(of_pooled *results, const row_taps *list, const of_real *from,
                         const of_signed *columns, int64_t a, int64_t b) {
    const of_mask all = v_same_position(-1);
    results[0] = results[1] = v_pool_start(v_same_position(0));
    for (int64_t k = 0; k < list->count; k++) {
        const of_vec weight = v_splat(OF_WINDOW_WEIGHTED ? list->rows[k].weight : 1);
        OF_FULLY_UNROLLED
        for (int v = 0; v < 2; v++) {
            const int64_t at = list->rows[k].offset + (v ? b : a);
            of_mask position = all;
            if (OF_WINDOW_LOCATES) {
                memcpy(&position, columns + at, sizeof position);
                position += list->rows[k].position;
            }
            const of_vec x = v_load(from + at);
            if (!OF_WINDOW_SUMS && k == 0) results[v] = (of_pooled){x, position};
            else results[v] = v_pool(results[v], x, weight, position, all);
        }
    }
}

/* Makes one row of results, at offset `at` of `to`, from the listed middle rows. */
OF_INLINE void finish_row(const of_windows *w, const column_tile *t, const row_taps *list,
                          double divisor, int64_t at) {
    of_real value_line[TILE_COLUMNS];
    int64_t position_line[OF_WINDOW_LOCATES ? TILE_COLUMNS : 1];
    const int64_t count = t->count, vectors = t->vectors;
    const bool is_wide = count >= OF_LANES, is_direct = is_wide && w->to->dtype == OF_COMPUTE;
    const bool divides = list->count && (t->divides || divisor != 1);
    of_real *values = is_direct ? (of_real *)w->to->data + at : value_line;
    int64_t *positions = is_wide && w->positions ? w->positions + at : position_line;
    for (int64_t j = 0; j < vectors; j += 2) {
        const int64_t pair[2] = {j, of_min(j + 1, vectors - 1)};
        of_pooled results[2];
        pool_rows(results, list, (const of_real *)t->middle, (const of_signed *)t->middle_columns,
                  pair[0] * OF_LANES, pair[1] * OF_LANES);
        OF_FULLY_UNROLLED
        for (int v = 0; v < 2; v++) {
            const int64_t i = vector_start(pair[v], count);
#if OF_IS_FLOAT && OF_WINDOW_SUMS
            if (divides) results[v].value /= t->divisors[pair[v]] * (of_real)divisor;
#else
            (void)divides;
#endif
            v_store(values + i, results[v].value);
            if (OF_WINDOW_LOCATES)
                v_store_positions(positions + i, results[v].position & t->has_taps[pair[v]]);
        }
    }
    if (!is_direct)
        of_convert(of_address(w->to, at), w->to->dtype, 1, values, OF_COMPUTE, 1, count);
    if (OF_WINDOW_LOCATES && !is_wide && w->positions)
        memcpy(w->positions + at, positions, (size_t)count * sizeof *positions);
}

/* Copies the tile's part of some input rows to `staged`, `span.count` apart. */
static void stage_rows(column_tile *t, const of_windows *w, int64_t offset, int64_t rows) {
    const int64_t step = w->axes[OF_WIDTH].stride, pitch = w->axes[OF_HEIGHT].stride;
    const int64_t n = t->span.count, together = pitch == n * step ? rows : 1;
    for (int64_t row = 0; row < rows; row += together)
        of_convert(t->staged + row * n, OF_COMPUTE, 1, of_address(w->from, offset + row * pitch),
                   w->from->dtype, step, together * n);
    v_store(t->staged + rows * n, v_splat(0));
}

/* Output rows `first` to `first + count`, at depth `slab` of the plane whose offsets are `at`. */
static void pool_band(column_tile *t, const column_plan *plan, const int64_t *at, int64_t slab,
                      int64_t first, int64_t count) {
    const of_windows *w = plan->w;
    const of_window_axis *depth = &w->axes[OF_DEPTH], *height = &w->axes[OF_HEIGHT],
                         *width = &w->axes[OF_WIDTH];
    const of_taps z = of_taps_at(depth, slab);
    const int64_t corner = at[0] + z.first * depth->stride + t->span.low * width->stride;
    const int64_t n = t->span.count, pitch = t->vectors * OF_LANES;
    const bool rows_first = OF_WINDOW_SUMS && plan->rows_first;
    const of_window_span rows =
        rows_first ? (of_window_span){0, 0} : of_window_span_of(height, first, count);
    row_taps list;
    for (int64_t row = 0; rows_first && row < count; row++) {
        const of_taps y = of_taps_at(height, first + row);
        list_rows(&list, w->axes, &z, &y, z.step * depth->stride, 0, height->stride);
        for (int64_t i = 0; i < n; i += 2 * OF_LANES) {
            const int64_t a = of_min(i, n - OF_LANES), b = of_min(i + OF_LANES, n - OF_LANES);
            of_pooled sums[2];
            pool_rows(sums, &list, (const of_real *)w->from->data + corner, NULL, a, b);
            v_store(t->staged + row * n + a, sums[0].value);
            v_store(t->staged + row * n + b, sums[1].value);
        }
    }
    if (rows_first) pool_columns(t, plan->taps, t->staged, n, count, 0);
    for (int64_t i = 0; rows.count && i < z.count; i++) {
        const int64_t offset = corner + i * z.step * depth->stride + rows.low * height->stride;
        if (!plan->in_place) stage_rows(t, w, offset, rows.count);
        pool_columns(t, plan->taps,
                     plan->in_place ? (const of_real *)w->from->data + offset : t->staged,
                     plan->in_place ? height->stride : n, rows.count, i * rows.count);
    }
    for (int64_t row = 0; row < count; row++) {
        const of_taps y = of_taps_at(height, first + row);
        if (rows_first) {
            list.count = z.count && y.count;
            list.rows[0].offset = row * pitch;
            list.rows[0].weight = 1;
        } else {
            list_rows(&list, w->axes, &z, &y, rows.count * pitch, rows.low, pitch);
        }
        const int64_t line = slab * height->outputs + first + row;
        finish_row(w, t, &list, z.divisor * y.divisor, at[1] + line * width->outputs + t->first);
    }
}

static void pool_bands(const void *closure, int64_t first, int64_t stop, int worker) {
    const column_plan *plan = closure;
    const of_windows *w = plan->w;
    const int64_t slabs = w->axes[OF_DEPTH].outputs, rows = w->axes[OF_HEIGHT].outputs;
    column_tile *t = (column_tile *)w->scratch + worker;
    int64_t band = first % plan->bands, rest = first / plan->bands, slab = rest % slabs;
    int64_t plane = rest / slabs % w->planes.total, tile = rest / slabs / w->planes.total;
    int64_t at[OF_MAX_OPERANDS];
    t->first = -1;
    for (int64_t unit = first; unit < stop; unit++) {
        if (t->first != tile * plan->tile) write_recipe(t, plan, tile * plan->tile);
        of_loop_offsets(&w->planes, 0, plane, at);
        const int64_t row = band * plan->band;
        pool_band(t, plan, at, slab, row, of_min(plan->band, rows - row));
        if (++band == plan->bands) band = 0, slab++;
        if (slab == slabs) slab = 0, plane++;
        if (plane == w->planes.total) plane = 0, tile++;
    }
}

/* Finds the widest tile, and then the tallest band, that the scratch holds. False if none does. */
static bool plan_columns(column_plan *plan, const of_windows *w, const int64_t *taps) {
    const of_window_axis *height = &w->axes[OF_HEIGHT], *width = &w->axes[OF_WIDTH];
    if (taps[OF_WIDTH] > RECIPE_TAPS || taps[OF_DEPTH] * taps[OF_HEIGHT] > BAND_ROWS) return false;
    *plan = (column_plan){.w = w, .taps = taps[OF_WIDTH]};
    plan->in_place = width->stride == 1 && width->size >= OF_LANES && w->from->dtype == OF_COMPUTE;
    plan->rows_first = OF_WINDOW_SUMS && plan->in_place && height->outputs < height->size;
    const int64_t slabs = plan->rows_first ? 1 : taps[OF_DEPTH];
    const int64_t one_output = plan->rows_first ? 1 : of_longest_span(height, 1);
    /* Rows that two bands share are pooled twice, so a band should hold several windows. */
    const int64_t enough = of_min(4 * one_output, height->size),
                  all = of_ceil_div(width->outputs, OF_LANES);
    int64_t vectors =
                of_ceil_div(all, of_ceil_div(all, of_min(TILE_VECTORS, RECIPE_TAPS / plan->taps))),
            room;
    for (;; vectors /= 2) {
        const int64_t span = of_max(of_longest_span(width, vectors * OF_LANES), OF_LANES);
        room = of_min(MIDDLE_VECTORS / vectors / slabs, STAGED_ELEMENTS / span);
        if (room >= enough || vectors == 1) break;
    }
    if (room < one_output) return false;
    plan->tile = vectors * OF_LANES;
    plan->band = of_min(height->outputs, plan->rows_first ? of_min(room, BAND_ROWS) : BAND_ROWS);
    while (!plan->rows_first && of_longest_span(height, plan->band) > room)
        plan->band = plan->band * 3 / 4;
    plan->bands = of_ceil_div(height->outputs, plan->band);
    return true;
}

static void pool_by_columns(const of_context *context, const column_plan *plan) {
    const of_windows *w = plan->w;
    const int64_t tiles = of_ceil_div(w->axes[OF_WIDTH].outputs, plan->tile);
    const int64_t units = tiles * w->planes.total * w->axes[OF_DEPTH].outputs * plan->bands;
    const double elements = (double)of_numel(w->from) + (double)of_numel(w->to);
    of_share(context, units, elements * (OF_WINDOW_SUMS ? 2 : 4) / (double)units, pool_bands, plan);
}

#endif
