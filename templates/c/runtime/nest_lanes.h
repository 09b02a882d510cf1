/* Masks, integers and reductions across the lanes of a loop nest. Part of nest.h.
 *
 * `of_smalls` holds the low 32 bits of an integer in each lane. The generator uses it where those
 * are the whole value, or all that is needed of it, and `of_integers` elsewhere. */

#ifdef OF_PORTABLE
typedef int32_t of_smalls;
typedef uint32_t of_small_bits;
#define OF_CONVERTED(value, type) ((type)(value))
#define OF_SMALL_TEST(comparison) OF_MASK(comparison)
#else
typedef int32_t of_smalls __attribute__((vector_size(4 * OF_LANES)));
typedef uint32_t of_small_bits __attribute__((vector_size(4 * OF_LANES)));
#define OF_CONVERTED __builtin_convertvector
#define OF_SMALL_TEST(comparison) OF_CONVERTED((of_smalls)(comparison), of_mask)
#endif

OF_INLINE of_smalls v_small_splat(int64_t x) { return (of_smalls){0} + (int32_t)(uint32_t)x; }
OF_INLINE of_smalls v_small_order(void) { return OF_CONVERTED(v_lane_order(), of_smalls); }

#define OF_SMALL_PAIR(name, sign)                                   \
    OF_INLINE of_smalls v_small_##name(of_smalls a, of_smalls b) {  \
        return (of_smalls)((of_small_bits)a sign(of_small_bits) b); \
    }
OF_SMALL_PAIR(add, +)
OF_SMALL_PAIR(sub, -)
OF_SMALL_PAIR(mul, *)
OF_SMALL_PAIR(bit_and, &)
OF_SMALL_PAIR(bit_or, |)
OF_SMALL_PAIR(bit_xor, ^)
OF_SMALL_PAIR(shift_left, <<) /* a count is from 0 to 31 */
OF_INLINE of_smalls v_small_shift_right(of_smalls a, of_smalls count) { return a >> count; }
OF_INLINE of_smalls v_small_neg(of_smalls a) { return v_small_sub(v_small_splat(0), a); }
OF_INLINE of_smalls v_small_bit_not(of_smalls a) { return ~a; }

OF_INLINE of_mask v_small_eq(of_smalls a, of_smalls b) { return OF_SMALL_TEST(a == b); }
OF_INLINE of_mask v_small_ne(of_smalls a, of_smalls b) { return OF_SMALL_TEST(a != b); }
OF_INLINE of_mask v_small_lt(of_smalls a, of_smalls b) { return OF_SMALL_TEST(a < b); }
OF_INLINE of_mask v_small_le(of_smalls a, of_smalls b) { return OF_SMALL_TEST(a <= b); }
OF_INLINE of_mask v_small_gt(of_smalls a, of_smalls b) { return OF_SMALL_TEST(a > b); }
OF_INLINE of_mask v_small_ge(of_smalls a, of_smalls b) { return OF_SMALL_TEST(a >= b); }
OF_INLINE of_mask v_small_nonzero(of_smalls a) { return v_small_ne(a, v_small_splat(0)); }

OF_INLINE of_smalls v_small_select(of_mask m, of_smalls a, of_smalls b) {
    const of_smalls chosen = OF_CONVERTED(m, of_smalls);
    return (chosen & a) | (~chosen & b);
}
OF_INLINE of_smalls v_small_min(of_smalls a, of_smalls b) {
    return v_small_select(v_small_lt(b, a), b, a);
}
OF_INLINE of_smalls v_small_max(of_smalls a, of_smalls b) {
    return v_small_select(v_small_gt(b, a), b, a);
}
OF_INLINE of_smalls v_small_abs(of_smalls a) { return v_small_max(a, v_small_neg(a)); }
OF_INLINE of_vec v_small_real(of_smalls a) { return OF_CONVERTED(a, of_vec); }

OF_INLINE of_integers v_widened(of_smalls a) {
    int32_t lanes[OF_LANES];
    of_integers wide;
    memcpy(lanes, &a, sizeof a);
    OF_EACH_LANE wide.lane[i] = lanes[i];
    return wide;
}

OF_INLINE of_smalls v_narrowed(of_integers wide) {
    uint32_t lanes[OF_LANES];
    of_smalls a;
    OF_EACH_LANE lanes[i] = (uint32_t)wide.lane[i];
    memcpy(&a, lanes, sizeof a);
    return a;
}

/* first, first + step, and so on. */
OF_INLINE of_smalls v_small_ramp(int64_t first, int64_t step) {
    return v_small_add(v_small_splat(first), v_small_mul(v_small_splat(step), v_small_order()));
}

OF_INLINE of_integers v_int_ramp(int64_t first, int64_t step) {
    const of_integers steps = v_int_mul(v_int_splat(step), v_widened(v_small_order()));
    return v_int_add(v_int_splat(first), steps);
}

/* Whether a ramp from here stays far from wrapping. */
OF_INLINE bool of_is_moderate(int64_t x) { return ((uint64_t)x + (1ull << 60)) >> 61 == 0; }

/* `name` is a comparison, between a ramp with a step of 1 and one number. */
#define OF_RAMP_TEST(name)                                                 \
    OF_INLINE of_mask v_ramp_##name(int64_t first, int64_t bound) {        \
        if (!OF_USUALLY(of_is_moderate(first) && of_is_moderate(bound)))   \
            return v_int_##name(v_int_ramp(first, 1), v_int_splat(bound)); \
        const int64_t lane = of_min(of_max(bound - first, -1), OF_LANES);  \
        return v_small_##name(v_small_order(), v_small_splat(lane));       \
    }
OF_RAMP_TEST(eq)
OF_RAMP_TEST(ne)
OF_RAMP_TEST(lt)
OF_RAMP_TEST(le)
OF_RAMP_TEST(gt)
OF_RAMP_TEST(ge)

/* Sizes such as a group's are mostly powers of two, and a division takes many cycles. */
OF_INLINE bool of_is_power_of_two(int64_t x) { return x > 0 && !(x & (x - 1)); }

OF_INLINE int64_t of_quotient(int64_t a, int64_t b) {
#ifndef OF_PORTABLE
    if (OF_USUALLY(of_is_power_of_two(b))) return a >> __builtin_ctzll((uint64_t)b);
#endif
    return of_floor_div(a, b);
}

OF_INLINE int64_t of_remainder(int64_t a, int64_t b) {
    if (OF_USUALLY(of_is_power_of_two(b))) return a & (b - 1);
    return (uint64_t)a < (uint64_t)of_max(b, 0) ? a : of_mod(a, b);
}

/* Of a ramp with a step of 1, by a power of two. Where `first` is a multiple, it is a constant. */
OF_INLINE of_smalls v_small_remainders(int64_t first, int64_t divisor) {
    return v_small_ramp(first & (divisor - 1), 1) & v_small_splat(divisor - 1);
}

OF_INLINE int64_t of_integer_neg(int64_t a) { return of_integer_sub(0, a); }
OF_INLINE int64_t of_integer_abs(int64_t a) { return a < 0 ? of_integer_neg(a) : a; }
OF_INLINE int64_t of_integer_sign(int64_t a) { return (a > 0) - (a < 0); }
OF_INLINE int64_t of_integer_bit_not(int64_t a) { return ~a; }

/* Reals as integers. A float is truncated, it saturates, and NaN gives 0. */

OF_INLINE of_real v_first_lane(of_vec v) { return OF_LANE(v, 0); }

OF_INLINE int64_t of_integer_from(of_real x) {
    if (!OF_IS_FLOAT || OF_USUALLY(x > -0x1p63 && x < 0x1p63)) return (int64_t)x;
    return x > 0 ? INT64_MAX : x < 0 ? INT64_MIN : 0;
}

OF_INLINE of_mask v_mask_from(bool truth) { return (of_mask){0} - (of_signed)truth; }
OF_INLINE bool v_holds(of_mask m) { return OF_LANE(m, 0) != 0; }

OF_INLINE of_active v_active(of_mask m) {
#if defined(OF_NATIVE_ANY) && defined(__SSE2__)
    return (of_active)OF_NATIVE_ANY(m);
#else
    of_active bits = 0;
    for (int lane = 0; lane < OF_LANES; lane++) bits |= (of_active)(OF_LANE(m, lane) & 1) << lane;
    return bits;
#endif
}

OF_INLINE of_mask v_mask(of_active active) {
    const of_smalls bits = v_small_shift_left(v_small_splat(1), v_small_order());
    return v_small_nonzero(v_small_splat(active) & bits);
}

OF_SLOW_PATH of_integers v_saturated(of_vec v) {
    of_integers result;
    for (int lane = 0; lane < OF_LANES; lane++)
        result.lane[lane] = of_integer_from(OF_LANE(v, lane));
    return result;
}

OF_INLINE bool v_fits_32_bits(of_vec v) {
    return OF_IS_FLOAT && v_active(v_lt(v_abs(v), v_splat((of_real)0x1p31))) == OF_ALL_LANES;
}

OF_INLINE of_smalls v_small_int(of_vec v) {
    if (OF_USUALLY(v_fits_32_bits(v))) return OF_CONVERTED(v, of_smalls);
    return v_narrowed(v_saturated(v));
}

/* For reals that are NaN or else known to fit. */
OF_INLINE of_smalls v_small_fitting(of_vec v) {
    return OF_CONVERTED(v_select(v_isnan(v), v_splat(0), v), of_smalls);
}

OF_INLINE of_integers v_int_int(of_vec v) {
    return OF_USUALLY(v_fits_32_bits(v)) ? v_widened(OF_CONVERTED(v, of_smalls)) : v_saturated(v);
}

/* Reductions */

OF_INLINE of_vec v_where(of_active active, of_vec changed, of_vec kept) {
    return active == OF_ALL_LANES ? changed : v_select(v_mask(active), changed, kept);
}

OF_INLINE of_smalls v_small_where(of_active active, of_smalls changed, of_smalls kept) {
    return active == OF_ALL_LANES ? changed : v_small_select(v_mask(active), changed, kept);
}

OF_INLINE of_integers v_int_where(of_active active, of_integers changed, of_integers kept) {
    return active == OF_ALL_LANES ? changed : v_int_select(v_mask(active), changed, kept);
}

OF_INLINE of_partial of_partial_of(const of_vec *four) {
    return (of_partial){four[0], four[1], four[2], four[3]};
}

/* With one test for NaN, rather than one at each step. */
#if OF_IS_FLOAT && !defined(OF_PORTABLE)
#define OF_DEFINE_EXTREME(name, combine)                             \
    OF_INLINE of_real of_extreme_##name(of_vec v) {                  \
        if (!OF_USUALLY(!v_active(v_isnan(v)))) return (of_real)NAN; \
        OF_HALVE(v, combine, 8);                                     \
        OF_HALVE(v, combine, 4);                                     \
        OF_HALVE(v, combine, 2);                                     \
        OF_HALVE(v, combine, 1);                                     \
        return v_first_lane(v);                                      \
    }
OF_DEFINE_EXTREME(max, v_at_least)
OF_DEFINE_EXTREME(min, v_at_most)
#else
#define of_extreme_max of_finish_vector_max
#define of_extreme_min of_finish_vector_min
#endif

#define OF_DEFINE_INTEGER_FINISH(name, combine)                                           \
    OF_INLINE int64_t of_int_finish_##name(of_integers v) {                               \
        int64_t total = v.lane[0];                                                        \
        for (int lane = 1; lane < OF_LANES; lane++) total = combine(total, v.lane[lane]); \
        return total;                                                                     \
    }
OF_DEFINE_INTEGER_FINISH(sum, of_integer_add)
OF_DEFINE_INTEGER_FINISH(prod, of_integer_mul)
OF_DEFINE_INTEGER_FINISH(max, of_max)
OF_DEFINE_INTEGER_FINISH(min, of_min)

/* An argmax or argmin has this position until it has seen a term. */
#define OF_NOWHERE INT64_MAX

/* Where a term takes the place of the best so far. The first NaN wins. */
OF_INLINE of_mask v_beats_max(of_vec a, of_vec best) { return ~v_le(a, best) & ~v_isnan(best); }
OF_INLINE of_mask v_beats_min(of_vec a, of_vec best) { return ~v_ge(a, best) & ~v_isnan(best); }
#define v_int_beats_max v_int_gt
#define v_int_beats_min v_int_lt

OF_INLINE of_mask v_takes(of_active active, of_mask beats, of_integers places) {
    return v_mask(active) & (beats | v_int_eq(places, v_int_splat(OF_NOWHERE)));
}

OF_INLINE of_integers v_places_or(of_integers places, int64_t start) {
    return v_int_select(v_int_eq(places, v_int_splat(OF_NOWHERE)), v_int_splat(start), places);
}

/* The first of the places whose lanes hold the extreme, or `start` if there was no term. */
OF_INLINE int64_t of_first_place(of_mask is_extreme, of_integers places, int64_t start) {
    const int64_t first =
        of_int_finish_min(v_int_select(is_extreme, places, v_int_splat(OF_NOWHERE)));
    return first == OF_NOWHERE ? start : first;
}
