/* What the generated steps of a `compose` body call. core/composed.py does the same in Python.
 *
 * The values between steps lie in scratch, one after another. Each step's own scratch follows the
 * values made so far. As in rules.h, every function is harmless once the call has been refused. */
#ifndef OF_STEPS_H
#define OF_STEPS_H

#include "rules.h"

enum { OF_MAX_LISTED = 64 }; /* MAX_LISTED in core/schema.py */

/* An op that steps call, with its entry points for each compute dtype that it was built for. */
typedef struct {
    const char *name;
    struct {
        of_entry_point plan, run;
    } builds[OF_DTYPE_COUNT];
} of_callee;

typedef struct {
    const of_callee *callees;
    int64_t fused_from; /* a step with a result this large is left to opforge, which fuses it */
    int passes;         /* that have begun */
    bool is_dry;        /* this pass only checks shapes, and measures the scratch */
    int64_t used, most; /* bytes of scratch */
} of_steps;

#ifndef OF_FUSED_FROM
#define OF_FUSED_FROM INT64_MAX
#endif
#define OF_STEPS(callees) \
    { callees, OF_FUSED_FROM, 0, true, 0, 0 }

/* Each of these lasts to the end of the block that it is written in. */
#define OF_VALUES(...) ((const of_value[]){__VA_ARGS__})
#define OF_PASS(member, value) ((of_value){.as.member = (value)})
#define OF_PASS_NONE ((of_value){.none = true})
#define OF_ROOM(count) ((of_tensors){(of_tensor[count]){{0}}, count})
#define OF_GROWING_LIST ((of_tensors){(of_tensor[OF_MAX_LISTED]){{0}}, 0})
#define OF_NUMBER_TENSOR(scalar) of_step_number(&(of_tensor){0}, scalar)
#define OF_LIST_OF(List, Item, ...) \
    ((List){(const Item[]){__VA_ARGS__}, sizeof((Item[]){__VA_ARGS__}) / sizeof(Item)})
#define OF_FLOATS(...) OF_LIST_OF(of_floats, double, __VA_ARGS__)
#define OF_TENSORS(...) OF_LIST_OF(of_tensors, of_tensor, __VA_ARGS__)

static inline of_value of_pass_if(bool is_given, of_value value) {
    value.none = !is_given;
    return value;
}

/* Whether to go through the steps, or through them again. */
bool of_next_pass(of_call *call, of_steps *steps);

/* Describes the results in `room`. One with the form of its partner in `into` is written there. */
of_tensors of_step(of_call *call, of_steps *steps, int callee, const of_value *args,
                   of_tensors room, of_tensors into);

const of_tensor *of_step_number(of_tensor *room, of_scalar value);
of_tensors of_step_appended(of_call *call, of_steps *steps, of_tensors list, const of_tensor *t);
/* The tensor, or a copy if it has no memory of its own. */
of_tensor of_step_stored(of_call *call, of_steps *steps, const of_tensor *t);
of_tensor of_step_copy(of_call *call, of_steps *steps, const of_tensor *t);
void of_step_expect(of_call *call, of_steps *steps, const char *name, int64_t wanted,
                    int64_t count);
void of_step_deliver(of_call *call, of_steps *steps, const char *name, const of_tensor *target,
                     const of_tensor *source);

#endif
