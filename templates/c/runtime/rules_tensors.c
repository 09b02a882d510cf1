#include "rules.h"

static bool valid_shape(of_call *call, of_ints shape, int64_t item_size) {
    of_dims checked = {0};
    of_extend(call, &checked, shape);
    for (int64_t d = 0; d < checked.count; d++)
        if (shape.items[d] < 0) of_refuse(call, "the shape %l has a negative size", shape);
    int64_t bytes = item_size;
    for (int64_t d = 0; d < checked.count && of_ok(call); d++) {
        int64_t size = of_max(shape.items[d], 1);
        if ((size | bytes) >> 31 && size > INT64_MAX / bytes)
            of_refuse(call, "the size of shape %l overflows 64 bits (a limit)", shape);
        else bytes *= size;
    }
    return of_ok(call);
}

static bool valid_order(of_call *call, of_ints dims, int64_t rank) {
    bool valid = dims.count == rank;
    for (int64_t d = 0; valid && d < rank; d++) valid = of_contains(dims, d);
    if (!valid) of_refuse(call, "%l is not an order of %i dims", dims, rank);
    return of_ok(call);
}

/* `dim_order` lists the dims from outermost to innermost; when empty, row-major. */
static void make_dense(of_tensor *t, of_ints shape, of_ints dim_order) {
    int64_t step = 1;
    t->rank = shape.count;
    for (int64_t i = shape.count - 1; i >= 0; i--) {
        int64_t d = dim_order.count ? dim_order.items[i] : i;
        t->shape[d] = shape.items[d];
        t->strides[d] = step;
        step *= of_max(shape.items[d], 1);
    }
}

bool of_is_row_major(const of_tensor *t) {
    int64_t step = 1;
    if (of_numel(t) == 0) return true;
    for (int64_t d = t->rank - 1; d >= 0; step *= t->shape[d--])
        if (t->shape[d] != 1 && t->strides[d] != step) return false;
    return true;
}

/* Views */

of_tensor of_permute(of_call *call, const of_tensor *t, of_ints dims) {
    if (of_absent(t) || !valid_order(call, dims, t->rank)) return of_no_tensor;
    of_tensor view = *t;
    for (int64_t d = 0; d < t->rank; d++) {
        view.shape[d] = t->shape[dims.items[d]];
        view.strides[d] = t->strides[dims.items[d]];
    }
    return view;
}

of_tensor of_reshape(of_call *call, const of_tensor *t, of_ints shape) {
    if (of_absent(t) || !valid_shape(call, shape, 1)) return of_no_tensor;
    of_tensor view = *t;
    make_dense(&view, shape, OF_NO_INTS);
    if (of_numel(&view) != of_numel(t)) of_refuse(call, "%t cannot be viewed as %l", t, shape);
    if (!of_ok(call)) return of_no_tensor;
    if (of_is_row_major(t)) return view;
    for (int64_t d = 0, from = 0; d < view.rank; d++) {
        if (view.shape[d] == 1) continue;
        while (t->shape[from] == 1) from++;
        if (t->shape[from] != view.shape[d]) {
            of_refuse(call, "%t is not row-major, so it cannot be viewed as %l", t, shape);
            return of_no_tensor;
        }
        view.strides[d] = t->strides[from++];
    }
    return view;
}

of_tensor of_slice(of_call *call, const of_tensor *t, int64_t dim, int64_t start, int64_t count,
                   int64_t step) {
    if (of_absent(t)) return of_no_tensor;
    bool inside = 0 <= dim && dim < t->rank && start >= 0 && count >= 0 && step > 0;
    if (inside && count)
        inside = start < t->shape[dim] && count - 1 <= (t->shape[dim] - 1 - start) / step;
    if (!inside)
        of_refuse(call, "dim %i of %t has no %i elements from %i on", dim, t, count, start);
    if (t->origin == OF_POSITION) of_refuse(call, "positions cannot be sliced");
    if (!of_ok(call)) return of_no_tensor;
    of_tensor view = *t;
    view.shape[dim] = count;
    if (count > 1) view.strides[dim] *= step;
    /* A result has no data while planning. */
    if (t->data && of_numel(&view)) view.data = of_address(t, start * t->strides[dim]);
    return view;
}

of_tensor of_positions(of_call *call, of_ints shape) {
    of_tensor t = {.dtype = OF_INT64, .origin = OF_POSITION};
    if (valid_shape(call, shape, 8)) make_dense(&t, shape, OF_NO_INTS);
    return t;
}

/* Results */

const of_tensor *of_new(of_call *call, of_ints shape, of_dtype dtype, of_ints dim_order) {
    if (call->output_count == OF_MAX_TENSORS)
        of_refuse(call, "there would be more than %i results (a limit)", (int64_t)OF_MAX_TENSORS);
    if (!valid_shape(call, shape, of_item_size(dtype))) return &of_no_tensor;
    if (dim_order.count && !valid_order(call, dim_order, shape.count)) return &of_no_tensor;
    if (call->output_count == call->output_capacity) {
        call->status = OF_NEED_ROOM;
        return &of_no_tensor;
    }
    of_tensor *result = &call->outputs[call->output_count++], planned;
    planned.data = NULL;
    planned.dtype = dtype;
    planned.origin = OF_STORED;
    make_dense(&planned, shape, dim_order);
    if (!call->running) {
        *result = planned;
        return result;
    }
    bool matches = result->dtype == dtype && of_same_ints(of_shape(result), shape);
    for (int64_t d = 0; matches && d < shape.count; d++)
        matches = result->strides[d] == planned.strides[d];
    if (!matches)
        of_refuse(call, "result %i is not the %t that was planned", call->output_count - 1,
                  &planned);
    return matches ? result : &of_no_tensor;
}

of_tensors of_outputs_from(of_call *call, int64_t first) {
    return (of_tensors){call->outputs + first, call->output_count - first};
}

void of_compute_in(of_call *call, of_dtype dtype, bool needs_float) {
    if (dtype == OF_FLOAT16 || dtype == OF_BFLOAT16) dtype = OF_FLOAT32;
    call->compute = needs_float && !of_is_float(dtype) ? OF_FLOAT64 : dtype;
}

bool of_built_for(of_call *call, of_dtype compiled) {
    if (of_ok(call) && call->compute != compiled) call->status = OF_WRONG_BUILD;
    return of_ok(call);
}

/* What kernels need */

void of_require_broadcast(of_call *call, const char *name, const of_tensor *t, of_ints shape) {
    int64_t lead = shape.count - t->rank;
    bool fits = lead >= 0;
    for (int64_t d = 0; fits && d < t->rank; d++)
        fits = t->shape[d] == 1 || t->shape[d] == shape.items[lead + d];
    if (!fits) of_refuse(call, "%s is %t, which does not broadcast to %l", name, t, shape);
}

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
    bool is_half = result->dtype == OF_FLOAT16 || result->dtype == OF_BFLOAT16;
    *held = 0;
    if (result->dtype == call->compute || (may_round && is_half && call->compute == OF_FLOAT32))
        return product;
    int64_t bytes = of_multiply(call, of_numel(result), of_item_size(call->compute));
    *held = of_add(call, bytes, OF_SCRATCH_ALIGNMENT - 1) & -OF_SCRATCH_ALIGNMENT;
    product.dtype = call->compute;
    product.data = call->context.scratch;
    return product;
}
