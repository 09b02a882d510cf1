/* `sum(t.data)` in rules. */
#ifndef OF_TOTAL_H
#define OF_TOTAL_H

#include "rules.h"

enum { OF_TOTAL_GROUP = 64 };

/* Adds up leading groups of small counts, which cannot overflow, and returns how many elements
 * those were. A fixed count and no early exit let the compiler use vectors. */
#define OF_DEFINE_SMALL_TOTAL(name, Unsigned)                                           \
    static inline int64_t name(const Unsigned *values, int64_t count, int64_t *total) { \
        int64_t done = 0;                                                               \
        for (; done + OF_TOTAL_GROUP <= count; done += OF_TOTAL_GROUP) {                \
            Unsigned sum = 0, bits = 0;                                                 \
            for (int i = 0; i < OF_TOTAL_GROUP; i++)                                    \
                sum += values[done + i], bits |= values[done + i];                      \
            if (bits >> 24 || *total >> 62) break;                                      \
            *total += (int64_t)sum;                                                     \
        }                                                                               \
        return done;                                                                    \
    }
OF_DEFINE_SMALL_TOTAL(of_small_total_32, uint32_t)
OF_DEFINE_SMALL_TOTAL(of_small_total_64, uint64_t)

static inline int64_t of_data_total(of_call *call, const of_tensor *t) {
    const int64_t count = of_numel(t);
    int64_t total = 0, i = 0;
    if (of_ok(call) && t->data && of_is_row_major(t)) {
        if (t->dtype == OF_INT32) i = of_small_total_32(t->data, count, &total);
        if (t->dtype == OF_INT64) i = of_small_total_64(t->data, count, &total);
    }
    for (; i < count && of_ok(call); i++) total = of_add(call, total, of_item(call, t, i));
    return total;
}

#endif
