#include "nest_estimates.h"

#include "loops.h"
#include "maths_int64.h"

enum { GROUP = 32 };

/* Groups of a fixed length become vector code. */
#define DEFINE_SCAN(name, Type, lowest, highest)                            \
    static of_span name(const Type *values, int64_t count) {                \
        Type lows[GROUP], highs[GROUP], low = highest, high = lowest;       \
        int64_t done = 0;                                                   \
        if (count >= 4 * GROUP) {                                           \
            for (int i = 0; i < GROUP; i++) lows[i] = low, highs[i] = high; \
            for (; done + GROUP <= count; done += GROUP)                    \
                _Pragma("GCC unroll 4") for (int i = 0; i < GROUP; i++) {   \
                    const Type x = values[done + i];                        \
                    lows[i] = x < lows[i] ? x : lows[i];                    \
                    highs[i] = x > highs[i] ? x : highs[i];                 \
                }                                                           \
            for (int i = 0; i < GROUP; i++) {                               \
                low = lows[i] < low ? lows[i] : low;                        \
                high = highs[i] > high ? highs[i] : high;                   \
            }                                                               \
        }                                                                   \
        for (; done < count; done++) {                                      \
            low = values[done] < low ? values[done] : low;                  \
            high = values[done] > high ? values[done] : high;               \
        }                                                                   \
        return (of_span){low, high};                                        \
    }
DEFINE_SCAN(scan_int32, int32_t, INT32_MIN, INT32_MAX)
DEFINE_SCAN(scan_int64, int64_t, INT64_MIN, INT64_MAX)

of_span of_span_of(const of_tensor *t) {
    const int64_t count = of_run_length(t);
    if (count <= 0 || t->origin == OF_POSITION || of_absent(t)) return of_span_anything();
    if (t->dtype == OF_INT32) return scan_int32(t->data, count);
    if (t->dtype == OF_INT64) return scan_int64(t->data, count);
    return t->dtype == OF_UINT8 ? (of_span){0, UINT8_MAX} : of_span_anything();
}

of_span of_span_of_part(const of_tensor *t, of_span positions, int64_t *scanned) {
    const int64_t first = of_max(positions.low, 0), last = of_min(positions.high, t->shape[0] - 1);
    if (of_absent(t) || t->origin != OF_STORED || t->strides[0] != 1 || *scanned / 8 > t->shape[0])
        return of_span_anything();
    if (first > last) return of_exactly(0); /* nothing is read, or another check refuses it */
    *scanned += last - first + 1;
    const void *start = of_address(t, first);
    if (t->dtype == OF_INT32) return scan_int32(start, last - first + 1);
    if (t->dtype == OF_INT64) return scan_int64(start, last - first + 1);
    return of_span_anything();
}

static bool is_within(of_span a, int64_t limit) {
    return of_min(a.low, a.high) > -limit && of_max(a.low, a.high) < limit;
}

/* What might wrap may be anything. */
of_span of_span_add(of_span a, of_span b) {
    if (!is_within(a, INT64_C(1) << 62) || !is_within(b, INT64_C(1) << 62))
        return of_span_anything();
    return (of_span){a.low + b.low, a.high + b.high};
}

of_span of_span_neg(of_span a) {
    return of_min(a.low, a.high) == INT64_MIN ? of_span_anything() : (of_span){-a.high, -a.low};
}

static of_span hull(int64_t a, int64_t b, int64_t c, int64_t d) {
    return (of_span){of_min(of_min(a, b), of_min(c, d)), of_max(of_max(a, b), of_max(c, d))};
}

of_span of_span_mul(of_span a, of_span b) {
    if (!is_within(a, INT64_C(1) << 31) || !is_within(b, INT64_C(1) << 31))
        return of_span_anything();
    return hull(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high);
}

of_span of_span_floor_div(of_span a, of_span b) {
    if (b.low <= 0 || b.high <= 0) return of_span_anything();
    return hull(of_floor_div(a.low, b.low), of_floor_div(a.low, b.high),
                of_floor_div(a.high, b.low), of_floor_div(a.high, b.high));
}
