#include "replay.h"

#include <string.h>

#include "copy.h"

_Static_assert(sizeof(of_arena) <= OF_ARENA_START, "pointers have at most 64 bits");

/* A step's arguments, as they are spelled out. */
typedef struct {
    const of_word *next;
    void *const *bases;
    const int64_t *sizes;
    of_tensor *free_tensor;
    int64_t *free_number;
    of_value args[OF_MOST_ARGUMENTS];
    of_tensor tensors[OF_MOST_TENSORS];
    int64_t numbers[OF_MOST_NUMBERS];
} reader;

static int64_t number(reader *r) {
    const of_word word = *r->next++;
    return OF_SIZE_COUNT && word < OF_FIRST_SIZE + OF_SIZE_COUNT ? r->sizes[word - OF_FIRST_SIZE]
                                                                 : word;
}

static void *address(reader *r) {
    char *base = r->bases[*r->next++];
    const ptrdiff_t offset = (ptrdiff_t)number(r);
    return base ? base + offset : NULL;
}

static of_tensor *tensor(reader *r) {
    of_tensor *t = r->free_tensor++;
    t->data = address(r), t->origin = OF_STORED, t->key = t->word = 0;
    t->dtype = (of_dtype)*r->next++, t->rank = *r->next++;
    for (int d = 0; d < (int)t->rank; d++) t->shape[d] = number(r);
    for (int d = 0; d < (int)t->rank; d++) t->strides[d] = number(r);
    return t;
}

static of_tensor *size_as_tensor(reader *r) {
    *r->free_number = number(r);
    *r->free_tensor = (of_tensor){.data = r->free_number++, .dtype = OF_INT64, .origin = OF_NUMBER};
    return r->free_tensor++;
}

static of_tensors tensors(reader *r) {
    const of_tensors list = {r->free_tensor, *r->next++};
    for (int i = 0; i < (int)list.count; i++) {
        const of_word kind = *r->next++;
        if (kind == OF_IS_TENSOR) tensor(r);
        else if (OF_SIZE_COUNT && kind == OF_IS_NUMBER) size_as_tensor(r);
        else if (kind == OF_IS_NONE) *r->free_tensor++ = of_none();
        else *r->free_tensor++ = *of_the_model.values[*r->next++].as.tensor;
    }
    return list;
}

/* The twin of `seed_in` in core/seeds.py. */
static int64_t seed_in(uint64_t draw, int64_t seed) {
    uint64_t mixed = (uint64_t)seed + draw * 0x9E3779B97F4A7C15u;
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9u;
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EBu;
    return draw ? (int64_t)((mixed ^ mixed >> 31) >> 1) : seed;
}

static void read_arguments(reader *r, of_call *call, uint64_t draw) {
    r->free_tensor = r->tensors, r->free_number = r->numbers;
    call->outputs = NULL, call->output_capacity = 0;
    for (of_value *arg = r->args; *r->next != OF_IS_END; arg++) {
        const of_word kind = *r->next++;
        if (kind == OF_IS_RESULTS) {
            call->outputs = r->free_tensor, call->output_capacity = tensors(r).count;
            return;
        }
        arg->none = kind == OF_IS_NONE, arg->as.integer = 0;
        if (kind == OF_IS_INT) arg->as.integer = number(r);
        if (kind == OF_IS_TENSOR) arg->as.tensor = tensor(r);
        if (kind == OF_IS_TENSORS) arg->as.tensors = tensors(r);
        if (kind == OF_IS_VALUE) *arg = of_the_model.values[*r->next++];
        if (kind == OF_IS_FORMULA)
            memcpy(&arg->as.integer, &of_the_model.formulas[*r->next++], sizeof(of_formula));
        if (OF_IS_RANDOM && kind == OF_IS_SEED)
            arg->as.integer = seed_in(draw, of_the_model.values[*r->next++].as.integer);
        if (OF_SIZE_COUNT && kind == OF_IS_SCALAR) arg->as.scalar = of_int_scalar(number(r));
        if (OF_SIZE_COUNT && kind == OF_IS_NUMBER) arg->as.tensor = size_as_tensor(r);
        if (kind == OF_IS_INTS) {
            arg->as.ints = (of_ints){r->free_number, *r->next++};
            for (int i = 0; i < (int)arg->as.ints.count; i++) *r->free_number++ = number(r);
        }
    }
}

static int refused(of_arena *a, const of_step *step, const char *why, int status) {
    char *to = (char *)a + OF_ARENA_START;
    const char *const parts[] = {step->name ? step->name : "a step", ": ", why};
    int length = 0;
    a->failed_step = (int)(step - of_the_model.steps);
    if (!OF_MESSAGE_BYTES) return status;
    for (int part = 0; part < 3; part++)
        for (const char *from = parts[part]; *from && length + 1 < OF_MESSAGE_BYTES; from++)
            to[length++] = *from;
    to[length] = '\0';
    return status;
}

static int run_step(of_arena *a, const of_step *step, reader *r, of_call *call, uint64_t draw) {
    const int64_t room = step->words[2];
    r->next = step->words + 3;
    read_arguments(r, call, draw);
    call->context = (of_context){a->threads, a->parallel, a->pool, (char *)a + step->words[1]};
    call->scratch_bytes = room;
    if (step->plan && (step->plan(r->args, call) != OF_OK || call->scratch_bytes > room))
        return refused(a, step, "this build needs more scratch", OF_MODEL(WRONG_BUILD));
    if (step->run(r->args, call) == OF_OK) return OF_MODEL(OK);
    return refused(a, step, call->message, OF_MODEL(REFUSED));
}

int of_replay(void *arena, void **bases, const int64_t *sizes, int first, int end) {
    const of_step *steps = of_the_model.steps;
    of_arena *a = arena;
    reader r;
    of_call call;
    bases[OF_ARENA] = arena, bases[OF_WEIGHTS] = (void *)(uintptr_t)a->weights;
    r.bases = bases, r.sizes = sizes;
    const uint64_t draw = a->draw++;
    for (int turn = first; turn < end; turn++) {
        if (!steps[turn].run) {
            r.next = steps[turn].words + 1;
            const uint8_t *truth = address(&r);
            if (!truth || !*truth) turn = (int)steps[turn].words[0] - 1;
            continue;
        }
        const int status = run_step(a, &steps[turn], &r, &call, draw);
        if (status == OF_MODEL(OK)) {
            if (a->observer) a->observer(turn, r.args, call.outputs);
            continue;
        }
        while (--turn >= first)
            if (steps[turn].run && steps[turn].words[0])
                run_step(a, &steps[steps[turn].words[0]], &r, &call, draw);
        return status;
    }
    return OF_MODEL(OK);
}

static bool is_aligned(const void *start) {
    return start && (uintptr_t)start % OF_SCRATCH_ALIGNMENT == 0;
}

of_arena *of_arena_at(const void *arena) {
    of_arena *a = (of_arena *)(uintptr_t)arena;
    return is_aligned(a) && a->model == &of_the_model ? a : NULL;
}

int of_reset_arena(void *arena) {
    of_arena *a = of_arena_at(arena);
    if (!a) return OF_MODEL(BAD_ARENA);
    a->failed_step = -1, a->draw = 0;
    for (int i = 0; i < of_the_model.state_count; i++) {
        const of_state *piece = &of_the_model.state[i];
        char *to = (char *)arena + piece->offset;
        if (piece->first < 0) memset(to, 0, (size_t)piece->bytes);
        else memcpy(to, (const char *)a->weights + piece->first, (size_t)piece->bytes);
    }
    return OF_MODEL(OK);
}

/* With no weights, it is left so that a run is refused. */
int of_start_arena(void *arena, const void *weights) {
    if (!is_aligned(arena)) return OF_MODEL(BAD_ARENA);
    *(of_arena *)arena =
        (of_arena){.model = weights ? &of_the_model : NULL, .weights = weights, .threads = 1};
    return of_reset_arena(arena);
}

int of_check_weights(const void *weights, size_t bytes) {
    const of_weights_header *ours = &of_the_model.weights, *theirs = weights;
    if (!is_aligned(weights)) return OF_MODEL(BAD_POINTER);
    if (bytes < OF_WEIGHTS_START || memcmp(theirs->mark, ours->mark, sizeof ours->mark))
        return OF_MODEL(DAMAGED_WEIGHTS);
    if (memcmp(theirs->identity, ours->identity, sizeof ours->identity))
        return OF_MODEL(OTHER_WEIGHTS);
    if (bytes != ours->bytes || memcmp(theirs, ours, sizeof *ours))
        return OF_MODEL(DAMAGED_WEIGHTS);
    uint64_t sum = 0, sum_of_sums = 0;
    for (size_t at = sizeof *ours; at < bytes; at += 4) {
        uint32_t word;
        memcpy(&word, (const char *)weights + at, sizeof word);
        sum += word, sum_of_sums += sum;
    }
    return sum == ours->sum && sum_of_sums == ours->sum_of_sums ? OF_MODEL(OK)
                                                                : OF_MODEL(DAMAGED_WEIGHTS);
}

of_status of_copy_run(const of_value *args, of_call *call) {
    of_copy(&call->context, args[0].as.tensor, args[1].as.tensor);
    return OF_OK;
}
