#include "steps.h"

#include "copy.h"

/* opforge's own callers plan every call. Others may not, and a refusal must find nothing written.
 */
#ifdef OF_EXPORTED
enum { IS_EXPORTED = true };
#else
enum { IS_EXPORTED = false };
#endif

bool of_next_pass(of_call *call, of_steps *steps) {
    const bool was_dry = steps->passes > 0 && steps->is_dry;
    if (was_dry && !call->running) call->scratch_bytes = steps->most;
    if (was_dry && call->running) of_has_scratch(call, steps->most);
    if (!of_ok(call) || (steps->passes > 0 && !(was_dry && call->running))) return false;
    steps->is_dry = steps->passes++ == 0 && (IS_EXPORTED || !call->running);
    steps->used = 0;
    return true;
}

/* Python then compiles what is missing, fuses the steps, or reports the entry's mistake. No build
 * computes in a complex dtype, so the dispatcher tries no other. */
static void leave_to_python(of_call *call) {
    if (of_ok(call)) call->status = OF_WRONG_BUILD, call->compute = OF_COMPLEX64;
}

/* Where the unused scratch starts, if it has that many bytes. NULL in a dry pass. */
static void *spare(of_call *call, of_steps *steps, int64_t bytes) {
    const int64_t end = of_add(call, steps->used, bytes);
    steps->most = of_max(steps->most, end);
    if (steps->is_dry || !of_has_scratch(call, end) || !call->context.scratch) return NULL;
    return (char *)call->context.scratch + steps->used;
}

static void *take(of_call *call, of_steps *steps, const of_tensor *t) {
    /* An empty tensor gets an address too, which kernels may add 0 to. */
    const int64_t size = of_max(of_numel(t) * of_item_size(t->dtype), 1);
    const int64_t bytes = of_add(call, size, OF_SCRATCH_ALIGNMENT - 1) & -OF_SCRATCH_ALIGNMENT;
    void *data = spare(call, steps, bytes);
    steps->used = of_add(call, steps->used, bytes);
    return data;
}

static void refuse_list(of_call *call) {
    of_refuse(call, "a list that steps make may have at most %i tensors (a limit)",
              (int64_t)OF_MAX_LISTED);
}

static void pass_on(of_call *call, const of_callee *op, const of_call *inner) {
    if (inner->status == OF_OK || !of_ok(call)) return;
    if (inner->status == OF_NEED_ROOM) {
        refuse_list(call);
    } else if (inner->status != OF_WRONG_BUILD) {
        of_refuse(call, "%s: %s", op->name, inner->message);
        call->status = inner->status;
    } else if (IS_EXPORTED) {
        of_refuse_dtype(call, op->name, inner->compute);
    } else {
        leave_to_python(call);
    }
}

/* Gives the function that runs the step. Any build says which one is needed. */
static of_entry_point plan(const of_callee *op, const of_value *args, of_call *inner) {
    inner->status = OF_WRONG_BUILD, inner->compute = OF_FLOAT32;
    for (of_dtype each = 0; each < OF_DTYPE_COUNT && !op->builds[inner->compute].plan; each++)
        if (op->builds[each].plan) inner->compute = each;
    for (int tries = 0; tries < 2 && op->builds[inner->compute].plan; tries++) {
        const of_dtype build = inner->compute;
        if (op->builds[build].plan(args, inner) != OF_WRONG_BUILD) return op->builds[build].run;
    }
    return NULL;
}

static bool has_form_of(const of_tensor *t, const of_tensor *other) {
    return !of_absent(other) && t->dtype == other->dtype &&
           of_same_ints(of_shape(t), of_shape(other)) &&
           of_same_ints((of_ints){t->strides, t->rank}, (of_ints){other->strides, other->rank});
}

of_tensors of_step(of_call *call, of_steps *steps, int callee, const of_value *args,
                   of_tensors room, of_tensors into) {
    if (!of_ok(call)) return OF_NO_TENSORS;
    const of_callee *op = &steps->callees[callee];
    of_call inner;
    inner.context = call->context;
    inner.outputs = (of_tensor *)(uintptr_t)room.items, inner.output_capacity = room.count;
    inner.scratch_capacity = 0;
    const of_entry_point run = plan(op, args, &inner);
    pass_on(call, op, &inner);
    for (int64_t i = 0; of_ok(call) && i < inner.output_count; i++) {
        of_tensor *result = &inner.outputs[i];
        const bool is_ours = i < into.count && has_form_of(result, &into.items[i]);
        result->data = is_ours ? into.items[i].data : take(call, steps, result);
        if (of_numel(result) >= steps->fused_from) leave_to_python(call);
    }
    if (of_ok(call)) inner.context.scratch = spare(call, steps, inner.scratch_bytes);
    if (of_ok(call) && !steps->is_dry) {
        run(args, &inner);
        pass_on(call, op, &inner);
    }
    return of_ok(call) ? (of_tensors){room.items, inner.output_count} : OF_NO_TENSORS;
}

const of_tensor *of_step_number(of_tensor *room, of_scalar value) {
    /* A number has no use for `key`, so its value lives there. */
    room->data = &room->key, room->dtype = value.dtype, room->origin = OF_NUMBER;
    if (value.dtype == OF_BOOL) *(uint8_t *)room->data = value.integer != 0;
    if (value.dtype == OF_INT64) room->key = value.integer;
    if (value.dtype == OF_FLOAT64) memcpy(room->data, &value.real, sizeof value.real);
    return room;
}

of_tensors of_step_appended(of_call *call, of_steps *steps, of_tensors list, const of_tensor *t) {
    (void)steps;
    if (list.count == OF_MAX_LISTED) refuse_list(call);
    else ((of_tensor *)(uintptr_t)list.items)[list.count++] = *t;
    return list;
}

of_tensor of_step_stored(of_call *call, of_steps *steps, const of_tensor *t) {
    const bool is_made_up = t->origin == OF_POSITION || (t->origin == OF_NUMBER && t->rank > 0);
    return is_made_up ? of_step_copy(call, steps, t) : *t;
}

of_tensor of_step_copy(of_call *call, of_steps *steps, const of_tensor *t) {
    of_tensor copy = {.dtype = of_dtype_of(t), .origin = OF_STORED};
    if (of_absent(t) || !of_valid_shape(call, of_shape(t), of_item_size(copy.dtype)))
        return of_no_tensor;
    of_make_dense(&copy, of_shape(t), OF_NO_INTS);
    copy.data = take(call, steps, &copy);
    if (copy.data) of_copy(&call->context, &copy, t);
    return of_ok(call) ? copy : of_no_tensor;
}

void of_step_expect(of_call *call, of_steps *steps, const char *name, int64_t wanted,
                    int64_t count) {
    (void)steps;
    if (count == wanted) return;
    if (!IS_EXPORTED) leave_to_python(call);
    of_refuse(call, "the steps give %i tensors for %s, but there must be %i", count, name, wanted);
}

void of_step_deliver(of_call *call, of_steps *steps, const char *name, const of_tensor *target,
                     const of_tensor *source) {
    if (of_absent(target)) return;
    if (of_absent(source) || !of_same_ints(of_shape(source), of_shape(target))) {
        if (!IS_EXPORTED) leave_to_python(call);
        of_refuse(call, "the steps give %s as %t, but the rules make it %t", name, source, target);
    }
    if (of_ok(call) && !steps->is_dry && source->data != target->data)
        of_copy(&call->context, target, source);
}
