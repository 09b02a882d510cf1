/* The process's worker threads. They survive fork by being started afresh in the child. */
#ifndef OF_POOL_H
#define OF_POOL_H

#include "opforge.h"

#define OF_MAX_THREADS 256

/* An of_context's `parallel`; `threads` points to its int. While another call has the workers,
 * the caller runs every task itself. */
void of_pool_run(void *threads, of_task task, void *closure, int64_t count);

#endif
