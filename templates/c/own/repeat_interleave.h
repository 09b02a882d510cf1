/* Each position i of `repeats`, repeats[i] times over. Both tensors are int32 or int64. */
#ifndef OF_REPEAT_INTERLEAVE_H
#define OF_REPEAT_INTERLEAVE_H

#include "index_walk.h"

enum { REPEAT_CHUNKS = 64, REPEAT_BURST = 8 };

typedef struct {
    const of_tensor *out, *repeats;
    int64_t count, chunks, starts[REPEAT_CHUNKS + 1]; /* where each chunk's results go */
} repeat_job;

static inline int64_t repeat_times(const void *data, bool is_wide, int64_t offset) {
    return is_wide ? ((const int64_t *)data)[offset] : ((const int32_t *)data)[offset];
}

/* Declares what a task needs to read its chunk. Locals, since a store could change the job. */
#define REPEAT_CHUNK(job, chunk)                                                \
    const void *repeats = (job)->repeats->data;                                 \
    const bool is_wide = (job)->repeats->dtype == OF_INT64;                     \
    const int64_t step = (job)->repeats->rank ? (job)->repeats->strides[0] : 0; \
    const int64_t first = walk_cut((job)->count, chunk, (job)->chunks);         \
    const int64_t stop = walk_cut((job)->count, (chunk) + 1, (job)->chunks)

static void repeat_count_chunk(void *closure, int64_t chunk, int worker) {
    (void)worker;
    repeat_job *job = closure;
    REPEAT_CHUNK(job, chunk);
    int64_t total = 0;
    for (int64_t i = first; i < stop; i++) total += repeat_times(repeats, is_wide, i * step);
    job->starts[chunk + 1] = total;
}

/* Whole bursts are written while there is room, and the next position overwrites the excess. So
 * small counts cost no mispredicted branches. */
#define REPEAT_FILL(Index)                                                                \
    for (int64_t i = first; i < stop; i++) {                                              \
        const int64_t times = repeat_times(repeats, is_wide, i * step);                   \
        const int64_t next = at + of_min(of_max(times, 0), end - at);                     \
        if (end - next >= REPEAT_BURST) {                                                 \
            do {                                                                          \
                for (int j = 0; j < REPEAT_BURST; j++) ((Index *)out)[at + j] = (Index)i; \
            } while ((at += REPEAT_BURST) < next);                                        \
        } else {                                                                          \
            for (; at < next; at++) ((Index *)out)[at] = (Index)i;                        \
        }                                                                                 \
        at = next;                                                                        \
    }

static void repeat_fill_chunk(void *closure, int64_t chunk, int worker) {
    (void)worker;
    const repeat_job *job = closure;
    REPEAT_CHUNK(job, chunk);
    void *out = job->out->data;
    int64_t at = job->starts[chunk];
    const int64_t end = job->starts[chunk + 1];
    if (job->out->dtype == OF_INT64) {
        REPEAT_FILL(int64_t)
    } else {
        REPEAT_FILL(int32_t)
    }
}

static int64_t repeat_interleave_scratch(int threads, const of_tensor *out,
                                         const of_tensor *repeats) {
    (void)threads, (void)out, (void)repeats;
    return 0;
}

static void repeat_interleave_run(const of_context *context, const of_tensor *out,
                                  const of_tensor *repeats) {
    const int64_t total = of_numel(out);
    if (total == 0) return;
    repeat_job job = {.out = out, .repeats = repeats, .count = of_numel(repeats)};
    job.chunks = of_min(walk_tasks(context, (double)job.count + (double)total / 4), REPEAT_CHUNKS);
    if (job.chunks > 1) of_parallel(context, repeat_count_chunk, &job, job.chunks - 1);
    for (int64_t chunk = 1; chunk < job.chunks; chunk++)
        job.starts[chunk] = of_min(job.starts[chunk - 1] + of_max(job.starts[chunk], 0), total);
    job.starts[job.chunks] = total;
    of_parallel(context, repeat_fill_chunk, &job, job.chunks);
}

#endif
