/* `sum(t.data)` in rules. */
#ifndef OF_TOTAL_H
#define OF_TOTAL_H

#include "rules.h"

static inline int64_t of_data_total(of_call *call, const of_tensor *t) {
    int64_t total = 0;
    for (int64_t i = 0, count = of_numel(t); i < count && of_ok(call); i++)
        total = of_add(call, total, of_item(call, t, i));
    return total;
}

#endif
