#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

/* Workers spin this long for the next call before they sleep. Waking one takes about as long. */
enum { SPIN_NANOSECONDS = 100000, STACK_BYTES = 2 << 20 };

/* `gate` holds the job's number, whether workers may still join it, and how many are in it. */
#define INSIDE 0xffffull
#define OPEN 0x10000ull
#define NEXT_JOB 0x20000ull

typedef struct {
    _Alignas(64) _Atomic int64_t next;
    int64_t stop;
} share;

static struct {
    _Alignas(64) _Atomic uint64_t gate;
    of_task task;
    void *closure;
    int threads;
    _Alignas(64) atomic_int sleepers;
    atomic_bool busy;
    int started;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    share shares[OF_MAX_THREADS];
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* A thread finishes its own share, then takes from the others', so a late one delays nobody. */
static void work(int worker) {
    for (int turn = 0; turn < pool.threads; turn++) {
        share *s = &pool.shares[(worker + turn) % pool.threads];
        while (atomic_load_explicit(&s->next, memory_order_relaxed) < s->stop) {
            int64_t index = atomic_fetch_add_explicit(&s->next, 1, memory_order_relaxed);
            if (index < s->stop) pool.task(pool.closure, index, worker);
        }
    }
}

static uint64_t await_job_after(uint64_t job) {
    uint64_t gate;
    const int64_t deadline = now() + SPIN_NANOSECONDS;
    for (int spins = 1; spins % 64 || now() < deadline; spins++) {
        if ((gate = atomic_load(&pool.gate)) / NEXT_JOB != job) return gate;
        relax();
    }
    pthread_mutex_lock(&pool.lock);
    atomic_fetch_add(&pool.sleepers, 1);
    while ((gate = atomic_load(&pool.gate)) / NEXT_JOB == job)
        pthread_cond_wait(&pool.wake, &pool.lock);
    atomic_fetch_sub(&pool.sleepers, 1);
    pthread_mutex_unlock(&pool.lock);
    return gate;
}

static void *serve(void *number) {
    const int worker = (int)(intptr_t)number;
    for (uint64_t job = 0;;) {
        uint64_t gate = await_job_after(job);
        while (gate & OPEN && !atomic_compare_exchange_weak(&pool.gate, &gate, gate + 1)) relax();
        job = gate / NEXT_JOB;
        if (!(gate & OPEN)) continue;
        if (worker < pool.threads) work(worker);
        atomic_fetch_sub(&pool.gate, 1);
    }
    return NULL;
}

static void forget_workers(void) {
    pool.started = 0;
    atomic_store(&pool.gate, 0);
    atomic_store(&pool.sleepers, 0);
    atomic_store(&pool.busy, false);
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.wake, NULL);
}

__attribute__((constructor)) static void prepare_for_fork(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

/* If the system refuses a thread, the others take its share. Signals stay with Python's threads. */
static void start_workers(int count) {
    sigset_t all, before;
    pthread_attr_t attributes;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    while (pool.started < count)
        pthread_create(&thread, &attributes, serve, (void *)(intptr_t)++pool.started);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void of_pool_run(void *threads, of_task task, void *closure, int64_t count) {
    if (atomic_exchange(&pool.busy, true)) {
        for (int64_t index = 0; index < count; index++) task(closure, index, 0);
        return;
    }
    const int n = (int)of_min(*(int *)threads, count);
    if (pool.started < n - 1) start_workers(n - 1);
    pool.task = task, pool.closure = closure, pool.threads = n;
    for (int worker = 0; worker < n; worker++) {
        atomic_store_explicit(&pool.shares[worker].next, count * worker / n, memory_order_relaxed);
        pool.shares[worker].stop = count * (worker + 1) / n;
    }
    atomic_fetch_add(&pool.gate, NEXT_JOB | OPEN);
    if (atomic_load(&pool.sleepers)) {
        pthread_mutex_lock(&pool.lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    work(0);
    atomic_fetch_and(&pool.gate, ~OPEN);
    for (int spins = 0; atomic_load(&pool.gate) & INSIDE; spins++) {
        if (spins < 4096) relax();
        else sched_yield();
    }
    atomic_store(&pool.busy, false);
}
