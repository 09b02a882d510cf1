/* Walks two tensors together in row-major order, and may stop and resume anywhere.
 * The order is part of the result in indexing, so an of_loop, which reorders dims, does not fit. */
#ifndef OF_INDEX_WALK_H
#define OF_INDEX_WALK_H

#include "opforge.h"

/* Offsets point into the INDEXED tensor. The LISTED one is read or written in order. */
enum { INDEXED, LISTED };

enum {
    WALK_BLOCK = 512,          /* offsets that are worked out at a time */
    WALK_WORK_PER_TASK = 16384 /* in moves of one element */
};

/* Dim `last` is the innermost, and always exists. */
typedef struct {
    int last;
    int64_t total;
    int64_t shape[OF_MAX_RANK], strides[OF_MAX_RANK][2];
} walk;

typedef struct {
    int64_t left; /* elements still to come */
    int64_t offsets[2], at[OF_MAX_RANK];
} walk_cursor;

static inline void walk_start(walk *w) {
    w->last = 0;
    w->total = w->shape[0] = 1;
    w->strides[0][INDEXED] = w->strides[0][LISTED] = 0;
}

/* Adds a dim inside the others, merging it with the one before where the strides allow. */
static inline void walk_add(walk *w, int64_t size, int64_t indexed, int64_t listed) {
    if (size == 1) return;
    const int64_t *before = w->strides[w->last];
    if (w->total != 1 && (before[INDEXED] != indexed * size || before[LISTED] != listed * size))
        w->shape[++w->last] = 1;
    w->shape[w->last] *= size;
    w->strides[w->last][INDEXED] = indexed;
    w->strides[w->last][LISTED] = listed;
    w->total *= size;
}

static inline int64_t walk_step(const walk *w, int side) { return w->strides[w->last][side]; }

/* Sets `c` to cover `count` elements from position `first` on. */
static inline void walk_seek(const walk *w, walk_cursor *c, int64_t first, int64_t count) {
    c->left = count;
    c->offsets[INDEXED] = c->offsets[LISTED] = 0;
    for (int d = w->last; d >= 0; d--) {
        c->at[d] = first ? first % w->shape[d] : 0;
        if (first) first /= w->shape[d];
        c->offsets[INDEXED] += c->at[d] * w->strides[d][INDEXED];
        c->offsets[LISTED] += c->at[d] * w->strides[d][LISTED];
    }
}

/* How many of the coming elements are evenly spaced. */
static inline int64_t walk_run(const walk *w, const walk_cursor *c) {
    return of_min(w->shape[w->last] - c->at[w->last], c->left);
}

/* `count` is at most walk_run(). */
static inline void walk_advance(const walk *w, walk_cursor *c, int64_t count) {
    c->left -= count;
    for (int d = w->last; d >= 0; d--, count = 1) {
        const bool wraps = c->at[d] + count == w->shape[d];
        const int64_t moved = wraps ? -c->at[d] : count;
        c->at[d] += moved;
        c->offsets[INDEXED] += moved * w->strides[d][INDEXED];
        c->offsets[LISTED] += moved * w->strides[d][LISTED];
        if (!wraps) return;
    }
}

/* Where share `part` of `parts` nearly equal ones starts. */
static inline int64_t walk_cut(int64_t total, int64_t part, int64_t parts) {
    return parts == 1 ? part * total : total / parts * part + of_min(part, total % parts);
}

static inline void walk_seek_share(const walk *w, walk_cursor *c, int64_t part, int64_t parts) {
    const int64_t first = walk_cut(w->total, part, parts);
    walk_seek(w, c, first, walk_cut(w->total, part + 1, parts) - first);
}

/* How many tasks `work` pays for. */
static inline int64_t walk_tasks(const of_context *context, double work) {
    const int64_t threads = context->threads, most = threads > 1 ? 4 * threads : 1;
    if (work >= (double)most * WALK_WORK_PER_TASK) return most;
    const int64_t tasks = of_max((int64_t)(work / WALK_WORK_PER_TASK), 1);
    return tasks > threads ? tasks - tasks % threads : tasks;
}

/* The work of moving a row, which is far less than that of moving its elements one by one. */
static inline double walk_row_work(int64_t length, int64_t item_size) {
    return 1 + (double)length * (double)item_size / 8;
}

#endif
