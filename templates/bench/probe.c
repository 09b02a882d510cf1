// Measures what a machine can do at best: multiply-adds in registers, and moving bytes.

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

// There are enough independent sums to hide the latency of every unit, and no more than fit.
#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, SUMS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, SUMS = 12 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, SUMS = 24 };
#else
enum { VECTOR_BYTES = 16, SUMS = 12 };
#endif

enum { MULTIPLY_ADD, READ, WRITE, COPY };
enum { MOST_THREADS = 256, STEPS = 1024, STREAMS = 4 };

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES), may_alias));

typedef struct {
    int kind, rounds;
    int64_t bytes, repeats;
    atomic_int threads, arrivals;
} Job;

typedef struct {
    Job *job;
    char *memory;
    double best;
} Part;

static void keep(const void *memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

static void multiply_add(void) {
    volatile float unknown = 0.5f;
    floats half = (floats){0} + unknown, sums[SUMS], total = {0};
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) sums[i] = half + (float)i;
    for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 24
        for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * half + half;
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) total += sums[i];
    keep(&total);
}

// Several streams at once, which prefetchers serve faster than one.
static void read_all(const words *from, int64_t count) {
    words sums[STREAMS] = {{0}};
    int64_t length = count / STREAMS;
    for (int64_t i = 0; i < length; i++)
#pragma GCC unroll 4
        for (int stream = 0; stream < STREAMS; stream++) sums[stream] ^= from[stream * length + i];
    words total = sums[0] ^ sums[1] ^ sums[2] ^ sums[3];
    keep(&total);
}

// The C library wins at some sizes and a plain loop at others, so rounds take turns.
static void work(int kind, char *memory, int64_t bytes, int uses_libc) {
    words *vectors = (words *)memory;
    int64_t count = bytes / VECTOR_BYTES;
    if (kind == MULTIPLY_ADD) multiply_add();
    else if (kind == READ) read_all(vectors, count);
    else if (kind == WRITE && uses_libc) memset(memory, 1, (size_t)bytes);
    else if (kind == WRITE)
        for (int64_t i = 0; i < count; i++) vectors[i] = (words){1, 2};
    else if (uses_libc) memcpy(memory + bytes / 2, memory, (size_t)bytes / 2);
    else
        for (int64_t i = 0; i < count / 2; i++) vectors[count / 2 + i] = ~vectors[i];
    keep(memory);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void meet(Job *job, int meeting) {
    job->arrivals++;
    while (job->arrivals < meeting * job->threads) sched_yield();
}

static void *take_part(void *argument) {
    Part *part = argument;
    Job *job = part->job;
    for (int round = 0; round < job->rounds; round++) {
        // Timed from before the first meeting, or others could be done before the clock starts.
        double start = now();
        meet(job, 2 * round + 1);
        for (int64_t repeat = 0; repeat < job->repeats; repeat++)
            work(job->kind, part->memory, job->bytes, round % 2);
        meet(job, 2 * round + 2);
        double seconds = now() - start;
        if (round == 0 || seconds < part->best) part->best = seconds;
    }
    return 0;
}

// Operations or bytes a second in the best round, or 0 if the threads cannot be had. Each thread
// has `bytes` of `memory` to itself; both are multiples of 256.
double of_probe(int kind, int threads, char *memory, int64_t bytes, int64_t repeats, int rounds) {
    if (threads > MOST_THREADS) return 0;
    Job job = {kind, rounds, bytes, repeats, threads, 0};
    Part parts[MOST_THREADS] = {{&job, memory, 0}};
    pthread_t others[MOST_THREADS];
    int started = 1;
    for (; started < threads; started++) {
        parts[started] = (Part){&job, memory + started * bytes, 0};
        if (pthread_create(&others[started], 0, take_part, &parts[started])) break;
    }
    job.threads = started;
    take_part(&parts[0]);
    for (int i = 1; i < started; i++) pthread_join(others[i], 0);
    double each = kind == MULTIPLY_ADD ? 2.0 * STEPS * SUMS * VECTOR_BYTES / 4 : (double)bytes;
    return started == threads ? each * (double)repeats * threads / parts[0].best : 0;
}
