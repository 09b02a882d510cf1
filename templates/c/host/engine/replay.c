/* Runs a program's launches in order. runner/backends/cpu/workspace.py lays these structures out.
 */
#define _POSIX_C_SOURCE 200809L /* for the clock, under -std=c11 too */

#include <string.h>
#include <time.h>

#include "copy.h"

typedef struct {
    of_entry_point plan, run; /* `plan` is NULL if no scratch is needed */
    const of_value *args;
    of_tensor *outputs;
    int64_t output_count, scratch_bytes;
} launch;

/* A tensor that lies in one of a run's arrays: an input, a result or the arena. */
typedef struct {
    of_tensor *tensor;
    int64_t array, offset;
} patch;

typedef struct {
    launch *launches;
    int64_t launch_count;
    const patch *patches;
    int64_t patch_count;
    int threads;
    void (*parallel)(void *pool, of_task task, void *closure, int64_t count);
    void *scratch;
    int64_t scratch_bytes;
    char message[sizeof((of_call *)0)->message];
} replay;

static bool enter(replay *r, const launch *l, of_entry_point function, of_call *call) {
    call->context = (of_context){r->threads, r->parallel, &r->threads, r->scratch};
    call->outputs = l->outputs, call->output_capacity = l->output_count;
    call->scratch_bytes = l->scratch_bytes;
    if (function(l->args, call) == OF_OK) return true;
    memcpy(r->message, call->message, sizeof r->message);
    return false;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* A field of an argument that depends on a model's dynamic dims. */
typedef struct {
    int64_t *field, size;
} slot;

void of_replay_resize(const slot *slots, int64_t count, const int64_t *sizes) {
    for (int64_t i = 0; i < count; i++)
        memcpy(slots[i].field, &sizes[slots[i].size], sizeof *sizes);
}

/* Sizes the scratch. This and the next return the number of the launch that refused, or -1. */
int of_replay_plan(replay *r) {
    of_call call = {0};
    r->scratch_bytes = 0;
    for (launch *l = r->launches; l < r->launches + r->launch_count; l++) {
        if (!l->plan) continue;
        if (!enter(r, l, l->plan, &call)) return (int)(l - r->launches);
        l->scratch_bytes = call.scratch_bytes;
        r->scratch_bytes = of_max(r->scratch_bytes, call.scratch_bytes);
    }
    return -1;
}

/* `seconds` may be NULL. */
int of_replay_run(replay *r, char *const *arrays, double *seconds) {
    of_call call = {0};
    for (const patch *p = r->patches; p < r->patches + r->patch_count; p++)
        p->tensor->data = arrays[p->array] + p->offset;
    for (int i = 0; i < r->launch_count; i++) {
        const double start = seconds ? now() : 0;
        if (!enter(r, &r->launches[i], r->launches[i].run, &call)) return i;
        if (seconds) seconds[i] = now() - start;
    }
    return -1;
}

/* After a run, a launch that is not among its own, and needs no scratch. */
void of_replay_one(replay *r, const launch *l) { enter(r, l, l->run, &(of_call){0}); }

of_status of_copy_run(const of_value *args, of_call *call) {
    of_copy(&call->context, args[0].as.tensor, args[1].as.tensor);
    return OF_OK;
}
