/* What generated reduction kernels are made of: lines, accumulators and results. */
#ifndef OF_REDUCERS_H
#define OF_REDUCERS_H

#include "lanes.h"
#include "reduce.h"

#ifdef OF_PORTABLE
#define OF_LIKELY(pointer) (pointer)
#else
#define OF_LIKELY(pointer) __builtin_expect((pointer) != NULL, 1)
#endif

/* Lines. A kernel may touch a whole vector of one, however short it is. */

#define OF_DEFINE_LINES(line, type)                                                               \
    OF_INLINE type *line##_in_place(const of_reduction *problem, int k, int64_t at, int64_t n) {  \
        return problem->in_place[k] && n >= OF_LANES ? (type *)problem->in_place[k] + at : NULL;  \
    }                                                                                             \
    OF_INLINE const type *line##_in(const of_reduction *problem, int k, int64_t offset,           \
                                    int64_t start, int64_t n, type *buffer) {                     \
        const type *place = line##_in_place(problem, k, offset + start, n);                       \
        return place ? place : of_fetch_line(problem, k, offset, start, n, buffer);               \
    }                                                                                             \
    OF_INLINE type *line##_out(const of_reduction *problem, int k, int64_t offset, int64_t start, \
                               int64_t n, type *buffer) {                                         \
        type *place = line##_in_place(problem, k, offset + start, n);                             \
        return place ? place : buffer;                                                            \
    }                                                                                             \
    OF_INLINE void line##_done(const of_reduction *problem, int k, int64_t offset, int64_t start, \
                               int64_t n, type *buffer) {                                         \
        if (!line##_in_place(problem, k, offset + start, n))                                      \
            of_move_line(problem, k, offset, start, n, buffer, true);                             \
    }
OF_DEFINE_LINES(of_line, of_real)

OF_INLINE int64_t of_step_offset(const of_reduction *problem, int k, int64_t step) {
    if (problem->reduced.rank <= 1) return step * problem->reduced.strides[0][k];
    int64_t offsets[OF_MAX_OPERANDS];
    of_loop_offsets(&problem->reduced, 0, step, offsets);
    return offsets[k];
}

/* The length of the line at `start`, in a pass that ends lines with their runs. */
OF_INLINE int64_t of_line_within_run(const of_reduction *problem, int64_t start, int64_t stop) {
    const int64_t n = of_min(stop - start, OF_LINE), run = problem->run;
    return run && run < problem->count ? of_min(n, run - start % run) : n;
}

/* In such a pass, 0 for an operand that is one value all along a line, and otherwise 1. */
OF_INLINE int64_t of_step_within_run(const of_reduction *problem, int k) {
    return problem->run ? problem->reduced.strides[0][k] != 0 : !(problem->still_bits >> k & 1);
}

/* How many steps across rows may be taken at once: one, unless all of these operands' lines lie
 * in place. They keep to one run, where they are evenly apart, and to one OF_COLUMN_BLOCK. */
OF_INLINE int64_t of_steps_at_once(const of_reduction *problem, unsigned operands, int64_t n,
                                   int64_t step) {
    if (n < OF_LANES || (operands & ~problem->in_place_bits)) return 1;
    const int64_t most = n * OF_REAL_BYTES > 512 ? 8 : 16, run = problem->reduced.shape[0];
    if (problem->reduced.rank <= 1) return most;
    return of_min(most - (step & (most - 1)), run - step % run);
}

/* Rows are taken a few at a time, and what is worked out for each has one lane. A batch stays in
 * the first cache from pass to pass. A row of more than one line is a batch of its own. */
enum { OF_BATCH_ROWS = OF_LANES < 8 ? OF_LANES : 8, OF_BATCH = 3 * OF_LINE };

OF_INLINE int64_t of_batch_rows(int64_t count, int passes) {
    if (count > OF_LINE) return 1;
    return passes == 1 || count * OF_BATCH_ROWS <= OF_BATCH ? OF_BATCH_ROWS : OF_BATCH / count;
}

static inline void of_batch_results(const of_reduction *problem, int k, int64_t offset,
                                    int64_t rows, of_vec values) {
    const of_tensor *t = problem->operands[k].tensor;
    const int64_t stride = problem->row_strides[k];
    of_real lanes[OF_LANES];
    v_store(lanes, values);
    if (t->dtype == OF_COMPUTE && stride == 1 && rows == OF_BATCH_ROWS)
        memcpy((of_real *)t->data + offset, lanes, OF_BATCH_ROWS * sizeof *lanes);
    else of_convert(of_address(t, offset), t->dtype, stride, lanes, OF_COMPUTE, 1, rows);
}

/* The results of rows `start` on, out of `n`. */
OF_INLINE void of_row_results(const of_reduction *problem, int k, int64_t offset, int64_t start,
                              int64_t n, of_vec values) {
    of_real buffer[OF_LANES];
    v_store(of_line_out(problem, k, offset, start, n, buffer), values);
    of_line_done(problem, k, offset, start, of_min(n, OF_LANES), buffer);
}

/* Lanes */

OF_INLINE of_vec v_lane_numbers(void) {
    of_real numbers[OF_LANES];
    for (int lane = 0; lane < OF_LANES; lane++) numbers[lane] = (of_real)lane;
    return v_load(numbers);
}

OF_INLINE of_mask v_lanes_between(int64_t first, int64_t stop) {
    const of_vec lanes = v_lane_numbers();
    return v_and(v_ge(lanes, v_splat((of_real)first)), v_lt(lanes, v_splat((of_real)stop)));
}

/* Of the vector that ends `count` elements, the lanes that no whole vector before it has held. */
OF_INLINE of_mask v_fresh_lanes(int64_t count) {
    const int64_t n = (count - 1) % OF_LINE + 1, rest = n % OF_LANES;
    return n < OF_LANES ? v_lanes_between(0, n) : v_lanes_between(OF_LANES - rest, OF_LANES);
}

/* FIRST, as a maximum: what the vector at position `at` of a row contributes. */
OF_INLINE of_vec v_first(of_vec v, int64_t at) { return v_splat(at ? OF_LOWEST : OF_LANE(v, 0)); }

/* v_select for bits of any meaning. AVX2 has one instruction for it, which gcc does not find. */
OF_INLINE of_mask v_blend(of_mask m, of_mask a, of_mask b) {
#if !defined(OF_PORTABLE) && OF_VECTOR_BYTES == 32 && defined(__AVX2__) && !defined(__clang__)
    __asm__("vpblendvb %3, %2, %1, %0" : "=x"(b) : "x"(b), "xm"(a), "x"(m));
    return b;
#else
    return (m & a) | (~m & b);
#endif
}

OF_INLINE of_vec v_blend_values(of_mask m, of_vec a, of_vec b) {
#ifdef OF_PORTABLE
    return v_select(m, a, b);
#else
    return (of_vec)v_blend(m, (of_mask)a, (of_mask)b);
#endif
}

#define OF_EIGHT_FROM(i) i, i + 1, i + 2, i + 3, i + 4, i + 5, i + 6, i + 7

/* Each lane's number, as a constant. */
OF_INLINE of_mask v_lane_order(void) {
    static const union {
        of_signed numbers[64];
        of_mask first;
    } order = {{OF_EIGHT_FROM(0), OF_EIGHT_FROM(8), OF_EIGHT_FROM(16), OF_EIGHT_FROM(24),
                OF_EIGHT_FROM(32), OF_EIGHT_FROM(40), OF_EIGHT_FROM(48), OF_EIGHT_FROM(56)}};
    return order.first;
}

/* Each lane trades places with the one `distance` away. */
OF_INLINE of_vec v_swap_lanes(of_vec v, int distance) {
#if defined(OF_PORTABLE) || defined(__clang__)
    of_vec swapped = v;
    for (int lane = 0; lane < OF_LANES; lane++)
        OF_LANE(swapped, lane) = OF_LANE(v, lane ^ distance);
    return swapped;
#else
    return __builtin_shuffle(v, v_lane_order() ^ (of_signed)distance);
#endif
}

/* Of each two lanes that are `distance` apart, the first or the second: a's, then b's. */
OF_INLINE of_vec v_pair_up(of_vec a, of_vec b, int distance, bool second) {
#if defined(OF_PORTABLE) || defined(__clang__)
    of_vec paired = a;
#ifdef __clang__
#pragma unroll
#endif
    for (int lane = 0; lane < OF_LANES; lane++) {
        const int from = second ? lane | distance : lane & ~distance;
        OF_LANE(paired, lane) = lane & distance ? OF_LANE(b, from) : OF_LANE(a, from);
    }
    return paired;
#else
    const of_mask lanes = v_lane_order(), in_b = (lanes & (of_signed)distance) != 0;
    const of_mask from = second ? lanes | (of_signed)distance : lanes & (of_signed)~distance;
    return __builtin_shuffle(a, b, from + (in_b & OF_LANES));
#endif
}

/* Accumulators. Long float32 sums are made in blocks, and the blocks are added in float64. */

#if OF_IS_FLOAT
typedef double of_wide;
#else
typedef of_real of_wide;
#endif

/* What a part of a row leaves for the passes after it. */
typedef struct {
    of_wide value;
    int64_t position;
} of_total;

OF_INLINE of_total *of_part_totals(const of_part *part, int reducer) {
    return (of_total *)part->totals + reducer * OF_MAX_PARTS;
}

/* Four vectors take turns, so that no step waits for the one before. */
typedef struct {
    of_vec next, second, third, fourth;
} of_partial;

OF_INLINE of_partial of_partial_from(of_real identity) {
    const of_vec v = v_splat(identity);
    return (of_partial){v, v, v, v};
}

#define OF_ACCUMULATE(p, combine, value) \
    (p = (of_partial){p.second, p.third, p.fourth, combine(p.next, value)})

#define OF_HALVE(v, combine, distance) \
    if (OF_LANES > distance) v = combine(v, v_swap_lanes(v, distance % OF_LANES))

/* Row i of a batch, and two vectors' lanes combined in pairs. A batch may have fewer than 8 rows.
 */
#define OF_ROW(i) rows[(i) % OF_BATCH_ROWS]
#define OF_DEFINE_PAIRING(name, combine)                                                   \
    OF_INLINE of_vec of_pair_##name(of_vec a, of_vec b, int distance) {                    \
        if (distance >= OF_LANES) return a;                                                \
        return combine(v_pair_up(a, b, distance, false), v_pair_up(a, b, distance, true)); \
    }                                                                                      \
    OF_INLINE of_vec of_four_##name(const of_vec *rows, int i) {                           \
        return of_pair_##name(of_pair_##name(OF_ROW(i), OF_ROW(i + 1), 1),                 \
                              of_pair_##name(OF_ROW(i + 2), OF_ROW(i + 3), 1), 2);         \
    }

/* of_merge_* reduces a partial to a vector, and of_finish_* to one value, which of_fold_* adds to a
 * total. of_finish_batch_* reduces vector i to lane i, in the same order for each. */
#define OF_DEFINE_REDUCER(name, combine, wide_result)                                   \
    OF_INLINE of_vec of_merge_##name(of_partial p) {                                    \
        return combine(combine(p.next, p.second), combine(p.third, p.fourth));          \
    }                                                                                   \
    OF_DEFINE_PAIRING(name, combine)                                                    \
    static inline of_vec of_finish_batch_##name(const of_vec *rows) {                   \
        of_vec v = of_pair_##name(of_four_##name(rows, 0), of_four_##name(rows, 4), 4); \
        OF_HALVE(v, combine, 8);                                                        \
        OF_HALVE(v, combine, 16);                                                       \
        OF_HALVE(v, combine, 32);                                                       \
        return v;                                                                       \
    }                                                                                   \
    OF_INLINE of_real of_finish_vector_##name(of_vec v) {                               \
        OF_HALVE(v, combine, 32);                                                       \
        OF_HALVE(v, combine, 16);                                                       \
        OF_HALVE(v, combine, 8);                                                        \
        OF_HALVE(v, combine, 4);                                                        \
        OF_HALVE(v, combine, 2);                                                        \
        OF_HALVE(v, combine, 1);                                                        \
        return OF_LANE(v, 0);                                                           \
    }                                                                                   \
    OF_INLINE of_real of_finish_##name(of_partial p) {                                  \
        return of_finish_vector_##name(of_merge_##name(p));                             \
    }                                                                                   \
    OF_INLINE of_wide of_fold_##name(of_wide total, of_wide x) {                        \
        if (OF_IS_FLOAT) return (of_wide)(wide_result);                                 \
        of_vec v = combine(v_splat((of_real)total), v_splat((of_real)x));               \
        return OF_LANE(v, 0);                                                           \
    }
OF_DEFINE_REDUCER(sum, v_add, (double)total + (double)x)
OF_DEFINE_REDUCER(prod, v_mul, (double)total *(double)x)
OF_DEFINE_REDUCER(max, v_max, x > total || isnan((double)x) ? x : total)
OF_DEFINE_REDUCER(min, v_min, x < total || isnan((double)x) ? x : total)

/* The same, for vectors that each hold one value. */
OF_INLINE of_vec v_keep(of_vec a, of_vec b) { return (void)b, a; }
OF_DEFINE_PAIRING(first, v_keep)
OF_INLINE of_vec of_finish_batch_first(const of_vec *rows) {
    return of_pair_first(of_four_first(rows, 0), of_four_first(rows, 4), 4);
}

enum { OF_COLUMN_BLOCK = 128 };

static inline void of_carry_block(of_wide *restrict totals, of_vec *restrict sums, int64_t vectors,
                                  bool is_first, bool is_last) {
    if (is_first) memset(totals, 0, (size_t)vectors * OF_LANES * sizeof *totals);
    for (int64_t j = 0; j < vectors; j++, totals += OF_LANES) {
        of_real lanes[OF_LANES];
        v_store(lanes, sums[j]);
        for (int lane = 0; lane < OF_LANES; lane++) {
            totals[lane] = (of_wide)(totals[lane] + lanes[lane]);
            lanes[lane] = (of_real)totals[lane];
        }
        sums[j] = is_last ? v_load(lanes) : v_splat(0);
    }
}

/* Sums across rows are carried into `totals` every so many steps, and handed back at the end. */
OF_INLINE void of_carry_columns(of_wide *totals, of_vec *sums, int64_t vectors, int64_t step,
                                int64_t count) {
    const bool is_last = step == count - 1;
    if (OF_IS_FLOAT && count > OF_COLUMN_BLOCK && (is_last || (step + 1) % OF_COLUMN_BLOCK == 0))
        of_carry_block(totals, sums, vectors, step < OF_COLUMN_BLOCK, is_last);
}

#endif
