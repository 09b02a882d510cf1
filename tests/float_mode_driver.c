/* Runs tasks in each floating-point mode on workers that began in each other one. Prints how many
 * tasks computed what the caller would not, and how many left their thread in a foreign mode. */
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "pool.h"

enum { THREADS = 3, ROUNDINGS = 4 };

#ifdef __aarch64__
enum { FLUSHINGS = 2 };
static void set_flushing(int flushing) {
    uint64_t fpcr;
    __asm__ volatile("mrs %0, fpcr" : "=r"(fpcr));
    __asm__ volatile("msr fpcr, %0" : : "r"((fpcr & ~(1u << 24)) | (uint64_t)flushing << 24));
}
#else
#include <pmmintrin.h>
enum { FLUSHINGS = 4 };
static void set_flushing(int flushing) {
    _MM_SET_FLUSH_ZERO_MODE(flushing & 1 ? _MM_FLUSH_ZERO_ON : _MM_FLUSH_ZERO_OFF);
    _MM_SET_DENORMALS_ZERO_MODE(flushing & 2 ? _MM_DENORMALS_ZERO_ON : _MM_DENORMALS_ZERO_OFF);
}
#endif

enum { MODES = ROUNDINGS * FLUSHINGS };

static void set_mode(int mode) {
    fesetround((int[]){FE_TONEAREST, FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO}[mode % ROUNDINGS]);
    set_flushing(mode / ROUNDINGS);
}

/* Differs between any two modes. */
typedef struct {
    float results[4];
    int rounding;
} symptoms;

static symptoms observe(void) {
    volatile float one = 1, minus_one = -1, three = 3, small = 1e-30f, denormal = 1e-40f;
    return (symptoms){{one / three, minus_one / three, small * 1e-10f, denormal * 1e10f},
                      fegetround()};
}

static bool same(symptoms a, symptoms b) { return !memcmp(&a, &b, sizeof a); }

static symptoms wanted;
static atomic_int arrived, wrong, disturbed;

/* Waits for the others, so that each thread must take one. */
static void task(void *closure, int64_t index, int worker) {
    (void)closure, (void)index, (void)worker;
    wrong += !same(observe(), wanted);
    for (arrived++; arrived < THREADS;) sched_yield();
}

/* An application's pool, whose threads are in the mode that `pool` points to. */
typedef struct {
    of_task task;
    void *closure;
    int index, mode;
} errand;

static void *serve(void *argument) {
    const errand *e = argument;
    set_mode(e->mode);
    const symptoms own = observe();
    e->task(e->closure, e->index, e->index);
    disturbed += !same(observe(), own);
    return NULL;
}

static void foreign_pool(void *pool, of_task run, void *closure, int64_t count) {
    pthread_t threads[THREADS];
    errand errands[THREADS];
    for (int i = 0; i < count; i++) {
        errands[i] = (errand){run, closure, i, *(int *)pool};
        pthread_create(&threads[i], NULL, serve, &errands[i]);
    }
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

static void call_in_each_mode(of_context context) {
    for (int mode = MODES - 1; mode >= 0; mode--) {
        set_mode(mode);
        wanted = observe(), arrived = 0;
        of_parallel(&context, task, NULL, THREADS);
        disturbed += !same(observe(), wanted);
    }
}

int main(void) {
    call_in_each_mode((of_context){THREADS, of_pool_run, &(int){THREADS}, NULL});
    for (int mode = 0; mode < MODES; mode++)
        call_in_each_mode((of_context){THREADS, foreign_pool, &mode, NULL});
    printf("%d wrong, %d disturbed\n", wrong, disturbed);
    return 0;
}
