/* Runs a model's list of steps.
 *
 * A step is a kernel and its arguments. An of_tensor takes 300 bytes, so the list holds arguments
 * as a few words each, and they are spelled out on the stack when their step's turn comes. */
#ifndef OF_REPLAY_H
#define OF_REPLAY_H

#include "opforge.h"
#include OF_MODEL_HEADER

typedef OF_WORD of_word;

/* What each argument's words start with. */
enum {
    OF_IS_END,
    OF_IS_NONE,
    OF_IS_INT,     /* the number */
    OF_IS_INTS,    /* a count, and the numbers */
    OF_IS_TENSOR,  /* a base, an offset in bytes, the dtype, the rank, the shape and the strides */
    OF_IS_TENSORS, /* a count, and so many tensors, values or nones */
    OF_IS_VALUE,   /* its place among the model's `values` */
    OF_IS_FORMULA, /* its place among the model's `formulas` */
    OF_IS_SEED,    /* the place of the value that seeds the first run */
    OF_IS_SCALAR,  /* a size */
    OF_IS_NUMBER,  /* a size, in the place of a tensor */
    OF_IS_RESULTS  /* as OF_IS_TENSORS, but they are the call's outputs */
};

/* Where a tensor lies. The model's inputs and results follow. */
enum { OF_NOWHERE, OF_ARENA, OF_WEIGHTS, OF_FIRST_GIVEN };

/* The lowest words stand for the sizes that a run has worked out from its dynamic dims. */
#define OF_FIRST_SIZE (-OF_WORD_MAX)

typedef struct {
    /* With no `run` it is a jump. Its words are then the step to go to and, if that is only for
     * when a bool is false, its base and offset. */
    of_entry_point run;
    of_entry_point plan; /* if `run` does not check the size of its scratch */
    const char *name;    /* if it may refuse */
    /* The step that undoes it if a later one refuses, or 0; the offset and the size of its scratch;
     * and its arguments. */
    const of_word *words;
} of_step;

typedef union {
    void (*function)(void);
    const void *object;
} of_formula;

/* A piece of the state, and where the weights have its first value. That is -1 for zeros. */
typedef struct {
    of_word offset, bytes, first;
} of_state;

/* A weights file starts with this. The sums are over all the 32-bit words after it. */
typedef struct {
    char mark[8];
    uint8_t identity[16];
    uint64_t bytes, sum, sum_of_sums;
} of_weights_header;
enum { OF_WEIGHTS_START = 64 };

typedef struct {
    const of_step *steps;
    const of_value *values;
    const of_formula *formulas;
    const of_state *state;
    int state_count;
    of_weights_header weights;
} of_model;

/* Shown each step once it has run. */
typedef void (*of_observer)(int step, const of_value *args, const of_tensor *results);

/* The start of an arena. The text of a refusal follows it. */
typedef struct {
    const of_model *model; /* which also tells an arena that has been readied */
    const void *weights;
    void (*parallel)(void *pool, of_task task, void *closure, int64_t count);
    void *pool;
    of_observer observer;
    uint64_t draw; /* which picks the seeds of the random steps */
    int threads, failed_step;
} of_arena;
enum { OF_ARENA_START = 64 };

extern const of_model of_the_model;

/* These return the statuses of the model's header. */
int of_check_weights(const void *weights, size_t bytes);
int of_start_arena(void *arena, const void *weights);
int of_reset_arena(void *arena);
int of_replay(void *arena, void **bases, const int64_t *sizes, int first, int end);

/* NULL unless it has been readied for this model. */
of_arena *of_arena_at(const void *arena);

/* Copies and converts the second tensor into the first. */
of_status of_copy_run(const of_value *args, of_call *call);

#endif
