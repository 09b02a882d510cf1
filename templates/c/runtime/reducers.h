/* What generated reduction kernels are made of: lines, accumulators and results. */
#ifndef OF_REDUCERS_H
#define OF_REDUCERS_H

#include "lanes.h"
#include "reduce.h"

/* Lines. A kernel may touch a whole vector of one, however short it is. */

OF_INLINE of_real *of_line_in_place(const of_reduction *problem, int k, int64_t at, int64_t n) {
    return problem->in_place[k] && n >= OF_LANES ? (of_real *)problem->in_place[k] + at : NULL;
}

OF_INLINE const of_real *of_line_in(const of_reduction *problem, int k, int64_t offset,
                                    int64_t start, int64_t n, of_real *buffer) {
    const of_real *line = of_line_in_place(problem, k, offset + start, n);
    return line ? line : of_fetch_line(problem, k, offset, start, n, buffer);
}

OF_INLINE of_real *of_line_out(const of_reduction *problem, int k, int64_t offset, int64_t start,
                               int64_t n, of_real *buffer) {
    of_real *line = of_line_in_place(problem, k, offset + start, n);
    return line ? line : buffer;
}

OF_INLINE void of_line_done(const of_reduction *problem, int k, int64_t offset, int64_t start,
                            int64_t n, of_real *buffer) {
    if (!of_line_in_place(problem, k, offset + start, n))
        of_move_line(problem, k, offset, start, n, buffer, true);
}

OF_INLINE int64_t of_step_offset(const of_reduction *problem, int k, int64_t step) {
    if (problem->reduced.rank <= 1) return step * problem->reduced.strides[0][k];
    int64_t offsets[OF_MAX_OPERANDS];
    of_loop_offsets(&problem->reduced, 0, step, offsets);
    return offsets[k];
}

OF_INLINE void of_row_result(const of_reduction *problem, int k, int64_t offset, of_vec value) {
    const of_tensor *t = problem->operands[k].tensor;
    const of_real first = OF_LANE(value, 0);
    if (t->dtype == OF_COMPUTE) ((of_real *)t->data)[offset] = first;
    else of_convert(of_address(t, offset), t->dtype, 1, &first, OF_COMPUTE, 1, 1);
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

/* Each lane trades places with the one `distance` away. */
OF_INLINE of_vec v_swap_lanes(of_vec v, int distance) {
#if defined(OF_PORTABLE) || defined(__clang__)
    of_vec swapped = v;
    for (int lane = 0; lane < OF_LANES; lane++)
        OF_LANE(swapped, lane) = OF_LANE(v, lane ^ distance);
    return swapped;
#else
    of_mask order;
#pragma GCC unroll 64
    for (int lane = 0; lane < OF_LANES; lane++) order[lane] = (of_signed)(lane ^ distance);
    return __builtin_shuffle(v, order);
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

/* of_finish_* reduces a partial to one value, and of_fold_* adds that to a total. */
#define OF_DEFINE_REDUCER(name, combine, wide_result)                              \
    OF_INLINE of_real of_finish_##name(of_partial p) {                             \
        of_vec v = combine(combine(p.next, p.second), combine(p.third, p.fourth)); \
        OF_HALVE(v, combine, 32);                                                  \
        OF_HALVE(v, combine, 16);                                                  \
        OF_HALVE(v, combine, 8);                                                   \
        OF_HALVE(v, combine, 4);                                                   \
        OF_HALVE(v, combine, 2);                                                   \
        OF_HALVE(v, combine, 1);                                                   \
        return OF_LANE(v, 0);                                                      \
    }                                                                              \
    OF_INLINE of_wide of_fold_##name(of_wide total, of_wide x) {                   \
        if (OF_IS_FLOAT) return (of_wide)(wide_result);                            \
        of_vec v = combine(v_splat((of_real)total), v_splat((of_real)x));          \
        return OF_LANE(v, 0);                                                      \
    }
OF_DEFINE_REDUCER(sum, v_add, (double)total + (double)x)
OF_DEFINE_REDUCER(prod, v_mul, (double)total *(double)x)
OF_DEFINE_REDUCER(max, v_max, x > total || isnan((double)x) ? x : total)
OF_DEFINE_REDUCER(min, v_min, x < total || isnan((double)x) ? x : total)

/* Sums across rows are carried into `totals` every so many steps, and handed back at the end. */
OF_INLINE void of_carry_columns(of_wide *totals, of_vec *sums, int64_t vectors, int64_t step,
                                int64_t count) {
    enum { BLOCK = 128 };
    const bool is_last = step == count - 1;
    if (!OF_IS_FLOAT || count <= BLOCK || !(is_last || step % BLOCK == BLOCK - 1)) return;
    for (int64_t j = 0; j < vectors; j++, totals += OF_LANES) {
        of_real lanes[OF_LANES];
        v_store(lanes, sums[j]);
        for (int lane = 0; lane < OF_LANES; lane++) {
            totals[lane] = (of_wide)((step < BLOCK ? 0 : totals[lane]) + lanes[lane]);
            lanes[lane] = is_last ? (of_real)totals[lane] : 0;
        }
        sums[j] = v_load(lanes);
    }
}

#endif
