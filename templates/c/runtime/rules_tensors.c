#include "rules.h"

static bool is_as_planned(const of_tensor *t, const of_tensor *planned, bool any_layout) {
    bool matches = t->dtype == planned->dtype && t->origin == OF_STORED && t->rank == planned->rank;
    for (int d = 0; matches && d < (int)t->rank; d++)
        matches = t->shape[d] == planned->shape[d] &&
                  (any_layout || t->strides[d] == planned->strides[d]);
    return matches;
}

const of_tensor *of_new_in_order(of_call *call, of_ints shape, of_dtype dtype, of_ints dim_order) {
    const int count = (int)call->output_count;
    if (count == OF_MAX_TENSORS)
        of_refuse(call, "there would be more than %i results (a limit)", (int64_t)OF_MAX_TENSORS);
    of_valid_shape(call, shape, of_item_size(dtype));
    if (!OF_HAS(dtype)) of_refuse_dtype(call, "a result", dtype);
    if (of_ok(call) && count == call->output_capacity) {
        of_refuse(call, "outputs is too short");
        call->status = OF_NEED_ROOM;
    }
    if (!of_ok(call)) return &of_no_tensor;
    call->output_count = count + 1;
    of_tensor *result = &call->outputs[count], planned;
    of_tensor *described = call->running ? &planned : result;
    described->data = NULL;
    described->dtype = dtype;
    described->origin = OF_STORED;
    of_make_dense(described, shape, dim_order);
    if (!call->running) return result;
#ifdef OF_EXPORTED /* only opforge's own callers know that a result does not overlap itself */
    const bool any_layout = false;
#else
    const bool any_layout = call->any_layout;
#endif
    if (!is_as_planned(result, &planned, any_layout))
        of_refuse(call, "result %i must be a dense %t", (int64_t)count, &planned);
#ifdef OF_EXPORTED /* opforge's own callers make results that are sure to be sound */
    else of_require_data(call, "a result", result);
#endif
    return of_ok(call) ? result : &of_no_tensor;
}

void of_refuse_dtype(of_call *call, const char *name, of_dtype dtype) {
    if (!of_ok(call)) return;
    of_refuse(call, "%s needs %d, which was not exported", name, dtype);
    call->status = OF_UNSUPPORTED;
}

void of_require_data(of_call *call, const char *name, const of_tensor *t) {
    const uintptr_t address = (uintptr_t)t->data;
    const uintptr_t size = (uintptr_t)of_item_size(t->dtype) >> of_is_complex(t->dtype);
    if (of_numel(t) && (!address || address & (size - 1) & (_Alignof(double) - 1)))
        of_refuse(call, "%s has NULL or misaligned data", name);
}

of_tensors of_outputs_from(of_call *call, int64_t first) {
    return (of_tensors){call->outputs + first, call->output_count - first};
}

void of_compute_in(of_call *call, of_dtype dtype, bool needs_float) {
    if (OF_IS_IN(OF_SET_NARROW_FLOATS, dtype) || of_is_float8(dtype)) dtype = OF_FLOAT32;
    call->compute = needs_float && !of_is_float(dtype) ? OF_FLOAT64 : dtype;
}

bool of_built_for(of_call *call, of_dtype compiled) {
    if (of_ok(call) && call->compute != compiled) call->status = OF_WRONG_BUILD;
    return of_ok(call);
}

/* What kernels need */

void of_plan_copy(of_call *call, const of_tensor *source, const of_tensor *target) {
    if (of_numel(target)) of_require_broadcast(call, "the source", source, of_shape(target));
}

void of_require_gather(of_call *call, const of_tensor *source, int64_t dim, const of_tensor *index,
                       const of_tensor *target) {
    if (of_numel(target) == 0) return;
    of_require_broadcast(call, "the index", index, of_shape(target));
    int64_t lead = target->rank - source->rank;
    bool fits = lead >= 0 && 0 <= dim && dim < source->rank && !of_is_float(index->dtype);
    for (int64_t d = 0; fits && d < source->rank; d++)
        fits = d == dim || source->shape[d] >= target->shape[lead + d];
    if (!fits)
        of_refuse(call, "cannot gather %t along dim %i of %t by %t", target, dim, source, index);
}

void of_require_scatter(of_call *call, const of_tensor *source, int64_t dim, const of_tensor *index,
                        const of_tensor *target) {
    of_require_broadcast(call, "the source", source, of_shape(index));
    bool fits = index->rank == target->rank && 0 <= dim && dim < target->rank &&
                (index->dtype == OF_INT32 || index->dtype == OF_INT64);
    for (int64_t d = 0; fits && of_numel(index) && d < index->rank; d++)
        fits = d == dim || index->shape[d] <= target->shape[d];
    if (!fits) of_refuse(call, "cannot scatter along dim %i of %t by %t", dim, target, index);
}

void of_plan_windows(of_call *call, const of_tensor *source, const of_tensor *target,
                     int64_t axes) {
    bool fits = 1 <= axes && axes <= of_min(source->rank, OF_MAX_WINDOW_AXES) &&
                target->rank == source->rank && of_dtype_of(source) == target->dtype;
    int64_t count = 0;
    for (int64_t d = 0; fits && d < source->rank; d++) {
        if (d < source->rank - axes) fits = source->shape[d] == target->shape[d];
        else if (of_numel(target)) count += target->shape[d];
    }
    if (!fits) of_refuse(call, "windows over %i dims of %t do not give %t", axes, source, target);
    call->windows = of_reserve(call, of_multiply(call, count, sizeof(of_window)));
}

/* Successive reservations are adjacent, so the first one's address serves for all the axes. */
void of_plan_weights(of_call *call, int64_t windows, int64_t count) {
    const int64_t total = of_multiply(call, windows, of_max(count, 0));
    double *weights = of_reserve(call, of_multiply(call, total, sizeof *weights));
    if (!call->weights) call->weights = weights;
}

void of_add_window(of_call *call, int64_t start, int64_t count, int64_t step, double divisor) {
    const int64_t far = (int64_t)1 << 61; /* kernels may add a few starts and steps */
    if (count < 0 || step < 1 || start <= -far || start >= far || step >= far)
        of_refuse(call, "a window cannot have %i taps from %i on, %i apart", count, start, step);
    if (of_ok(call)) call->windows[call->window_count++] = (of_window){start, count, step, divisor};
}

void of_require_product(of_call *call, const of_tensor *result, const of_tensor *a,
                        const of_tensor *b) {
    int64_t row = a->rank - 2, column = a->rank - 1;
    bool fits = (row == 0 || row == 1) && b->rank == a->rank && result->rank == a->rank &&
                (row == 0 || (a->shape[0] == b->shape[0] && a->shape[0] == result->shape[0])) &&
                a->shape[column] == b->shape[row] && result->shape[row] == a->shape[row] &&
                result->shape[column] == b->shape[column] && of_is_row_major(result) &&
                call->compute != OF_BOOL;
    if (!fits) of_refuse(call, "cannot multiply %t by %t into %t", a, b, result);
}

static int64_t count_of(const of_tensor *t, of_ints over, bool reduced) {
    int64_t count = 1;
    for (int64_t d = 0; d < t->rank; d++)
        if (of_contains(over, d) == reduced) count *= t->shape[d];
    return count;
}

int64_t of_reduced_count(const of_tensor *t, of_ints over) { return count_of(t, over, true); }

void of_require_row_result(of_call *call, const of_tensor *result, const of_tensor *t,
                           of_ints over) {
    if (of_numel(result) != count_of(t, over, false) || !of_is_row_major(result))
        of_refuse(call, "reducing %t over %l does not give %t", t, over, result);
}

of_tensor of_product_target(of_call *call, const of_tensor *result, bool may_round, int64_t *held) {
    of_tensor product = *result;
    bool is_narrow = OF_IS_IN(OF_SET_NARROW_FLOATS, result->dtype);
    *held = 0;
    if (result->dtype == call->compute || (may_round && is_narrow && call->compute == OF_FLOAT32))
        return product;
    int64_t bytes = of_multiply(call, of_numel(result), of_item_size(call->compute));
    *held = of_add(call, bytes, OF_SCRATCH_ALIGNMENT - 1) & -OF_SCRATCH_ALIGNMENT;
    product.dtype = call->compute;
    product.data = call->context.scratch;
    return product;
}
