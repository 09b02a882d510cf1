/* What the window kernels do to a vector of taps. The op's file sets OF_WINDOW to OF_WINDOW_SUM,
 * OF_WINDOW_MAX or OF_WINDOW_MIN, and OF_WINDOW_WEIGHTED and OF_WINDOW_LOCATES to 0 or 1. */
#ifndef OF_WINDOW_LANES_H
#define OF_WINDOW_LANES_H

#include "convert.h"
#include "window.h"

#ifndef OF_COMPUTE
#define OF_COMPUTE OF_FLOAT32
#endif
enum { OF_WINDOW_BUILD = OF_COMPUTE };
/* Narrow integers are widened, so that a lane can also hold a position. */
#if OF_SIZE_OF(OF_COMPUTE) < 4
#undef OF_COMPUTE
#define OF_COMPUTE OF_INT32
#endif

#include "reducers.h"

#define OF_WINDOW_SUM 0
#define OF_WINDOW_MAX 1
#define OF_WINDOW_MIN 2
#define OF_WINDOW_SUMS (OF_WINDOW == OF_WINDOW_SUM)

/* A sum, or an extreme and where it is. */
typedef struct {
    of_vec value;
    of_mask position;
} of_pooled;

/* The result of a window with no taps. */
OF_INLINE of_real of_window_identity(void) {
    if (OF_WINDOW_SUMS) return 0;
    const bool is_max = OF_WINDOW == OF_WINDOW_MAX;
    if (OF_WINDOW_BUILD == OF_COMPUTE) return is_max ? OF_LOWEST : OF_HIGHEST;
    const int is_signed = OF_IS_IN(OF_SET_SIGNED, OF_WINDOW_BUILD);
    const int bits = OF_WINDOW_BUILD == OF_BOOL ? 1 : 8 * (int)of_item_size(OF_WINDOW_BUILD);
    const int64_t highest = INT64_MAX >> (63 + is_signed - bits);
    return (of_real)(!is_max ? highest : is_signed ? -highest - 1 : 0);
}

OF_INLINE of_mask v_same_position(int64_t position) { return (of_mask){0} + (of_signed)position; }

/* `first_tap` is reported if no tap beats the identity. */
OF_INLINE of_pooled v_pool_start(of_mask first_tap) {
    return (of_pooled){v_splat(of_window_identity()), first_tap};
}

/* Takes in one tap, in the lanes that are `valid`. */
OF_INLINE of_pooled v_pool(of_pooled so_far, of_vec x, of_vec weight, of_mask position,
                           of_mask valid) {
    if (OF_WINDOW_SUMS) {
        x = v_select(valid, x, v_splat(0));
        so_far.value = OF_WINDOW_WEIGHTED ? v_fma(x, weight, so_far.value) : v_add(so_far.value, x);
        return so_far;
    }
    const of_mask better =
        OF_WINDOW == OF_WINDOW_MAX ? v_gt(x, so_far.value) : v_lt(x, so_far.value);
    const of_mask takes = v_and(v_or(better, v_isnan(x)), valid);
    so_far.value = v_blend_values(takes, x, so_far.value);
    if (OF_WINDOW_LOCATES) so_far.position = v_blend(takes, position, so_far.position);
    return so_far;
}

/* Lane i of the result is lane `order[i]` of `a` followed by `b`. */
OF_INLINE of_vec v_shuffle_two(of_vec a, of_vec b, of_mask order) {
#if defined(OF_PORTABLE) || defined(__clang__)
    of_vec from_a = a, from_b = b;
    for (int lane = 0; lane < OF_LANES; lane++) {
        OF_LANE(from_a, lane) = OF_LANE(a, OF_LANE(order, lane) & (OF_LANES - 1));
        OF_LANE(from_b, lane) = OF_LANE(b, OF_LANE(order, lane) & (OF_LANES - 1));
    }
    return v_select(OF_MASK(order < OF_LANES), from_a, from_b);
#else
    return __builtin_shuffle(a, b, order);
#endif
}

OF_INLINE of_vec v_shuffle(of_vec a, of_mask order) {
#if defined(OF_PORTABLE) || defined(__clang__)
    return v_shuffle_two(a, a, order);
#else
    return __builtin_shuffle(a, order);
#endif
}

#ifdef __GNUC__
#define OF_FULLY_UNROLLED _Pragma("GCC unroll 16")
#else
#define OF_FULLY_UNROLLED
#endif

OF_INLINE of_mask v_lane_positions(void) {
    of_mask numbers = {0};
    OF_FULLY_UNROLLED
    for (int lane = 0; lane < OF_LANES; lane++) OF_LANE(numbers, lane) = lane;
    return numbers;
}

/* `v_every_other` gives the even or the odd lanes of `a` followed by `b`, in an order that
 * `v_in_order` puts right. On AVX2, shuffles across the halves are the slow kind. */
#if !defined(OF_PORTABLE) && OF_VECTOR_BYTES == 32 && OF_LANES == 8 && defined(__AVX2__) && \
    !defined(__clang__)
OF_INLINE of_vec v_every_other(of_vec a, of_vec b, int odd) {
    return __builtin_shuffle(a, b, (of_mask){0, 2, 8, 10, 4, 6, 12, 14} + odd);
}

OF_INLINE of_vec v_in_order(of_vec v) {
    typedef int64_t pairs __attribute__((vector_size(32)));
    return (of_vec)__builtin_shuffle((pairs)v, (pairs){0, 2, 1, 3});
}
#else
OF_INLINE of_vec v_every_other(of_vec a, of_vec b, int odd) {
    return v_shuffle_two(a, b, v_lane_positions() * 2 + odd);
}

OF_INLINE of_vec v_in_order(of_vec v) { return v; }
#endif

OF_INLINE of_vec v_even_lanes(of_vec a, of_vec b) { return v_in_order(v_every_other(a, b, 0)); }

/* Positions are never negative, so they widen by taking turns with zeros. */
OF_INLINE void v_store_positions(int64_t *to, of_mask positions) {
#if defined(OF_PORTABLE) || defined(__clang__) || OF_REAL_BYTES == 8 || \
    __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
    for (int lane = 0; lane < OF_LANES; lane++) to[lane] = OF_LANE(positions, lane);
#else
    of_mask order = {0};
    OF_FULLY_UNROLLED
    for (int lane = 0; lane < OF_LANES; lane++) order[lane] = lane / 2 + lane % 2 * OF_LANES;
    const of_mask low = __builtin_shuffle(positions, (of_mask){0}, order);
    const of_mask high = __builtin_shuffle(positions, (of_mask){0}, order + OF_LANES / 2);
    memcpy(to, &low, sizeof low);
    memcpy(to + OF_LANES / 2, &high, sizeof high);
#endif
}

#endif
