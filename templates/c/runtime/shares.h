/* Shares a number of equal units of work among as many threads as pay. */
#ifndef OF_SHARES_H
#define OF_SHARES_H

#include "opforge.h"

/* Does units `first` to `stop`. `worker` picks the task's part of the scratch. */
typedef void (*of_share_task)(const void *closure, int64_t first, int64_t stop, int worker);

typedef struct {
    of_share_task task;
    const void *closure;
    int64_t units, shares;
} of_sharing;

static inline void of_run_share(void *closure, int64_t index, int worker) {
    const of_sharing *s = closure;
    const int64_t each = s->units / s->shares, extra = s->units % s->shares;
    const int64_t first = index * each + of_min(index, extra);
    s->task(s->closure, first, first + each + (index < extra), worker);
}

/* `cost` is the time of one unit, in vectorised additions. */
static inline void of_share(const of_context *context, int64_t units, double cost,
                            of_share_task task, const void *closure) {
    enum { WORK_PER_SHARE = 32768 };
    if (units == 0) return;
    const double worthwhile = (double)units * cost / WORK_PER_SHARE;
    int64_t shares = context->threads > 1 ? of_min(units, 4 * context->threads) : 1;
    if (worthwhile < (double)shares) shares = of_max((int64_t)worthwhile, 1);
    if (shares > context->threads) shares -= shares % context->threads;
    of_sharing sharing = {task, closure, units, shares};
    of_parallel(context, of_run_share, &sharing, shares);
}

#endif
