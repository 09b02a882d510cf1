/* The formula on attention's scores, which each program compiles for itself, and the interval
 * arithmetic that bounds it over a block. */
#ifndef OF_ATTENTION_FORMULA_H
#define OF_ATTENTION_FORMULA_H

#include "lanes.h"
#include "narrow.h"

/* See MOST_OPERANDS in runner/passes/attention.py. A steady value is an operand or a step. */
enum { ATTENTION_OPERANDS = 8, ATTENTION_STEADY = 160 };

/* Both ends are NaN if a value may be. A truth is 0 or 1. */
typedef struct {
    float low, high;
} range;

/* Dot products become scores in place. `count` is a multiple of OF_LANES. */
typedef struct {
    void (*apply)(const void *uniforms, float *dots, const float *operands, int64_t pitch,
                  int64_t count);
    /* `given` starts with the range of the dots. Returns whether all that does not depend on them
     * is the same throughout the block. Then `steady` has those values, for `apply_steady`. */
    bool (*bound)(const void *uniforms, const range *given, range *scores, float *steady);
    void (*apply_steady)(const void *uniforms, float *dots, const float *steady, int64_t count);
} attention_formula;

#define RANGE_UNKNOWN ((range){NAN, NAN})
/* Dots whose keys have not been read are taken to lie in this. */
#define RANGE_UNREAD ((range){-0x1p80f, 0x1p80f})
#define VANISHING 128.0f /* exp of minus this is 0 */
#define RANGE_EITHER ((range){0, 1})
/* For a vector function that never falls. */
#define RANGE_RISING(function, a) \
    ((range){function(v_splat(a.low))[0], function(v_splat(a.high))[0]})

OF_INLINE range range_at(float x) { return (range){x, x}; }
OF_INLINE bool range_has_zero(range a) { return !(a.low > 0 || a.high < 0); }
OF_INLINE bool range_is_finite(range a) { return a.low > -INFINITY && a.high < INFINITY; }

OF_INLINE range range_union(range a, range b) {
    if (isunordered(a.low, b.low)) return RANGE_UNKNOWN;
    return (range){a.low < b.low ? a.low : b.low, a.high > b.high ? a.high : b.high};
}

#define RANGE_CORNERS(a, op, b)                                                   \
    range_union(range_union(range_at(a.low op b.low), range_at(a.low op b.high)), \
                range_union(range_at(a.high op b.low), range_at(a.high op b.high)))

OF_INLINE range range_add(range a, range b) { return RANGE_CORNERS(a, +, b); }
OF_INLINE range range_sub(range a, range b) { return RANGE_CORNERS(a, -, b); }
OF_INLINE range range_neg(range a) { return (range){-a.high, -a.low}; }
OF_INLINE range range_mul(range a, range b) {
    if ((range_has_zero(a) && !range_is_finite(b)) || (range_has_zero(b) && !range_is_finite(a)))
        return RANGE_UNKNOWN;
    return RANGE_CORNERS(a, *, b);
}
OF_INLINE range range_div(range a, range b) {
    return range_has_zero(b) ? RANGE_UNKNOWN : RANGE_CORNERS(a, /, b);
}
OF_INLINE range range_max(range a, range b) {
    if (isunordered(a.low, b.low)) return RANGE_UNKNOWN;
    return (range){a.low > b.low ? a.low : b.low, a.high > b.high ? a.high : b.high};
}
OF_INLINE range range_min(range a, range b) {
    return range_neg(range_max(range_neg(a), range_neg(b)));
}
OF_INLINE range range_abs(range a) { return range_max(range_max(a, range_neg(a)), range_at(0)); }

OF_INLINE range range_not(range a) { return (range){1 - a.high, 1 - a.low}; }
OF_INLINE range range_and(range a, range b) { return range_min(a, b); }
OF_INLINE range range_or(range a, range b) { return range_max(a, b); }
OF_INLINE range range_lt(range a, range b) { return (range){a.high < b.low, !(a.low >= b.high)}; }
OF_INLINE range range_le(range a, range b) { return (range){a.high <= b.low, !(a.low > b.high)}; }
OF_INLINE range range_gt(range a, range b) { return range_lt(b, a); }
OF_INLINE range range_ge(range a, range b) { return range_le(b, a); }
OF_INLINE range range_eq(range a, range b) { return range_and(range_le(a, b), range_ge(a, b)); }
OF_INLINE range range_ne(range a, range b) { return range_not(range_eq(a, b)); }
OF_INLINE range range_nonzero(range a) { return range_ne(a, range_at(0)); }
OF_INLINE range range_number(range a) { return a; }
OF_INLINE range range_select(range test, range a, range b) {
    return test.low ? a : test.high ? range_union(a, b) : b;
}

#endif
