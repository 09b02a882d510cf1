/* Bounds on a subscript. core/estimates.py is the twin, and says what each function means. */
#ifndef OF_NEST_ESTIMATES_H
#define OF_NEST_ESTIMATES_H

#include "opforge.h"

typedef struct {
    int64_t low, high;
} of_span;

static inline of_span of_exactly(int64_t x) { return (of_span){x, x}; }
static inline of_span of_span_anything(void) { return (of_span){INT64_MIN, INT64_MAX}; }
static inline bool of_is_below(of_span a, int64_t size) { return a.low >= 0 && a.high < size; }

/* Whether `first`, and what it becomes by a `step` for each later turn of a loop, are all from 0 to
 * below `size`. The loop is not empty. */
static inline bool of_is_ramp_below(int64_t start, int64_t stop, int64_t first, int64_t step,
                                    int64_t size) {
    if ((uint64_t)first >= (uint64_t)size) return false;
    const uint64_t room = (uint64_t)(step < 0 ? first : size - 1 - first);
    const uint64_t stride = step < 0 ? -(uint64_t)step : (uint64_t)step;
    return !stride || (uint64_t)stop - (uint64_t)start - 1 <= room / stride;
}

/* Of all that a tensor of integers holds. */
of_span of_span_of(const of_tensor *t);
/* Of those elements of a vector whose positions are in a span. `scanned` counts the elements that
 * such calls have read: once that is a few times the vector's length, they read no more. */
of_span of_span_of_part(const of_tensor *t, of_span positions, int64_t *scanned);

/* Estimates have many parts in common, which a compiler may then work out once. */
#ifdef __GNUC__
#define OF_PURE __attribute__((const))
#else
#define OF_PURE
#endif

OF_PURE of_span of_span_add(of_span a, of_span b);
OF_PURE of_span of_span_mul(of_span a, of_span b);
OF_PURE of_span of_span_neg(of_span a);
OF_PURE of_span of_span_floor_div(of_span a, of_span b);

static inline of_span of_span_sub(of_span a, of_span b) { return of_span_add(a, of_span_neg(b)); }
static inline of_span of_span_between(of_span a, of_span b) { return (of_span){a.low, b.high}; }

static inline of_span of_span_either(of_span a, of_span b) {
    return (of_span){of_min(a.low, b.low), of_max(a.high, b.high)};
}
static inline of_span of_span_at_least(of_span a, of_span b) {
    return (of_span){of_max(a.low, b.low), a.high};
}
static inline of_span of_span_at_most(of_span a, of_span b) {
    return (of_span){a.low, of_min(a.high, b.high)};
}
static inline of_span of_span_min(of_span a, of_span b) {
    return (of_span){of_min(a.low, b.low), of_min(a.high, b.high)};
}
static inline of_span of_span_max(of_span a, of_span b) {
    return (of_span){of_max(a.low, b.low), of_max(a.high, b.high)};
}
static inline of_span of_span_mod(of_span a, of_span b) {
    return (void)a, b.low > 0 && b.high > 0 ? (of_span){0, b.high - 1} : of_span_anything();
}
static inline of_span of_span_bit_and(of_span a, of_span b) {
    return (void)a, b.low >= 0 ? (of_span){0, b.high} : of_span_anything();
}

#endif
