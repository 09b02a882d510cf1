/* A loop nest over several tensors, reduced to as few dims as their strides allow. */
#ifndef OF_LOOPS_H
#define OF_LOOPS_H

#include "opforge.h"

#define OF_MAX_OPERANDS 12

/* A tensor as a kernel sees it: rounded to `through`, then converted to `dtype`. */
typedef struct {
    const of_tensor *tensor;
    of_dtype dtype;
    of_dtype through;
} of_operand;

/* Dim 0 is the innermost. Dims past `rank` have size 1, so the first two always exist. */
typedef struct {
    int operand_count;
    int rank;
    int64_t total;
    int64_t shape[OF_MAX_RANK + 1];
    int64_t strides[OF_MAX_RANK + 1][OF_MAX_OPERANDS];
} of_loop;

static inline bool of_needs_no_conversion(const of_operand *operand) {
    const of_tensor *t = operand->tensor;
    return t->origin != OF_POSITION && t->dtype == operand->dtype && t->dtype == operand->through;
}

/* The stride of `t` along dim `d` of a shape of `rank` dims that it is broadcast to. */
static inline int64_t of_broadcast_stride(const of_tensor *t, int64_t rank, int64_t d) {
    d -= rank - t->rank;
    return d < 0 || t->shape[d] == 1 ? 0 : t->strides[d];
}

/* How many elements `t` has if they lie in row-major order, and otherwise -1. */
static inline int64_t of_run_length(const of_tensor *t) {
    int64_t length = 1;
    for (int64_t d = t->rank - 1; d >= 0; length *= t->shape[d--])
        if (t->shape[d] != 1 && t->strides[d] != length) return -1;
    return length;
}

/* The stride with which the dims from `first` on can be walked as one, or 0 if they cannot. */
static inline int64_t of_merged_stride(const of_tensor *t, int64_t first) {
    int64_t stride = 1, length = 1;
    for (int64_t d = t->rank - 1; d >= first; length *= t->shape[d--]) {
        if (t->shape[d] == 1) continue;
        if (length == 1) stride = t->strides[d];
        if (t->strides[d] != stride * length) return 0;
    }
    return stride;
}

/* About 2.5 microseconds of work, in additions: a task shorter than that costs more to hand over
 * than it saves. */
#define OF_WORK_PER_TASK 16384

void of_loop_start(of_loop *loop, int operand_count);
/* Dims are kept in the order of the first operand's strides. */
void of_loop_add(of_loop *loop, int64_t size, const int64_t *strides);
/* Merges the neighbouring dims that every operand walks as one. */
void of_loop_finish(of_loop *loop);

void of_loop_swap(of_loop *loop, int first_dim, int second_dim);
/* If operand k has this stride in a dim from `place` outwards, moves that dim to `place`. */
bool of_loop_bring_in(of_loop *loop, int k, int64_t stride, int place);

/* Each operand's offset at position `index` of the dims from `first_dim` outwards. */
void of_loop_offsets(const of_loop *loop, int first_dim, int64_t index, int64_t *offsets);

/* Calls `visit` on rectangles of the two inner dims that together cover the loop, on as many
 * threads as pay. `cost` is the time per element, in additions. */
typedef void (*of_visitor)(const void *closure, const int64_t *offsets, int64_t rows,
                           int64_t count);
void of_loop_run(const of_context *context, const of_loop *loop, int64_t cost, of_visitor visit,
                 const void *closure);

/* The same, where no thread is given fewer than `least` elements at a time. */
void of_loop_run_coarsely(const of_context *context, const of_loop *loop, int64_t cost,
                          int64_t least, of_visitor visit, const void *closure);

#endif
