/* Drives the thread pool for ThreadSanitizer: jobs of every size, from callers that compete, with
 * pauses in which the workers fall asleep. Tasks use plain memory, so only the pool orders them. */
#include <pthread.h>
#include <stdio.h>
#include <time.h>

#include "pool.h"

enum { CALLERS = 3, JOBS = 300, MOST_TASKS = 41, MOST_THREADS = 5 };

typedef struct {
    int number;
    int seen[MOST_TASKS];
    int64_t tasks_by_worker[MOST_THREADS];
} job;

static void task(void *closure, int64_t index, int worker) {
    job *j = closure;
    j->seen[index] += j->number;
    j->tasks_by_worker[worker]++;
    /* Or on a busy machine the caller would do everything before a worker woke. */
    if (index == 0 && j->number % 8 == 0) nanosleep(&(struct timespec){0, 200000}, NULL);
}

typedef struct {
    int64_t mistakes, helped;
} outcome;

static void *call(void *result) {
    outcome *o = result;
    for (int number = 1; number <= JOBS; number++) {
        job j = {.number = number};
        int threads = 2 + number % (MOST_THREADS - 1);
        const int64_t count = 2 + number * 7 % (MOST_TASKS - 1);
        of_pool_run(&threads, task, &j, count);
        for (int i = 0; i < MOST_TASKS; i++) o->mistakes += j.seen[i] != (i < count ? number : 0);
        for (int w = threads; w < MOST_THREADS; w++) o->mistakes += j.tasks_by_worker[w];
        o->helped += count - j.tasks_by_worker[0];
        if (number % 50 == 0) nanosleep(&(struct timespec){0, 2000000}, NULL);
    }
    return NULL;
}

int main(void) {
    outcome alone = {0}, rivals[CALLERS] = {{0}};
    pthread_t callers[CALLERS];
    call(&alone);
    for (int i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call, &rivals[i]);
    for (int i = 0; i < CALLERS; i++) {
        pthread_join(callers[i], NULL);
        alone.mistakes += rivals[i].mistakes;
    }
    printf("%lld mistakes; workers %s\n", (long long)alone.mistakes,
           alone.helped ? "helped" : "idled");
    return 0;
}
