#include "rules.h"

/* Whether a product passes INT64_MAX. A 32-bit processor would need a library to divide. */
static bool is_vast(uint64_t a, uint64_t b) {
    const uint32_t a_high = (uint32_t)(a >> 32), b_high = (uint32_t)(b >> 32);
    const uint64_t middle = (uint64_t)a_high * (uint32_t)b + (uint64_t)b_high * (uint32_t)a;
    return (a_high && b_high) || (middle + ((uint64_t)(uint32_t)a * (uint32_t)b >> 32)) >> 31;
}

bool of_valid_shape(of_call *call, of_ints shape, int64_t item_size) {
    if (shape.count > OF_MAX_RANK) of_too_many_dims(call);
    if (!of_ok(call)) return false;
    const char *problem = NULL;
    uint64_t bytes = (uint64_t)item_size;
    for (int d = 0; d < (int)shape.count; d++) {
        const uint64_t size = (uint64_t)shape.items[d];
        if (shape.items[d] < 0) problem = "the shape %l has a negative size";
        else if (!problem && is_vast(bytes, size))
            problem = "the size of shape %l overflows 64 bits (a limit)";
        if (size) bytes *= size;
    }
    if (problem) of_refuse(call, problem, shape);
    return !problem;
}

bool of_valid_order(of_call *call, of_ints dims, int64_t rank) {
    bool valid = dims.count == rank;
    for (int64_t d = 0; valid && d < rank; d++) valid = of_contains(dims, d);
    if (!valid) of_refuse(call, "%l is not an order of %i dims", dims, rank);
    return of_ok(call);
}

void of_make_dense(of_tensor *t, of_ints shape, of_ints dim_order) {
    int64_t step = 1;
    t->rank = shape.count;
    for (int i = (int)shape.count - 1; i >= 0; i--) {
        const int d = dim_order.count ? (int)dim_order.items[i] : i;
        t->shape[d] = shape.items[d];
        t->strides[d] = step;
        if (t->shape[d]) step *= t->shape[d];
    }
}

bool of_is_row_major(const of_tensor *t) {
    int64_t step = 1;
    if (of_numel(t) == 0) return true;
    for (int64_t d = t->rank - 1; d >= 0; step *= t->shape[d--])
        if (t->shape[d] != 1 && t->strides[d] != step) return false;
    return true;
}

of_tensor of_permute(of_call *call, const of_tensor *t, of_ints dims) {
    if (of_absent(t) || !of_valid_order(call, dims, t->rank)) return of_no_tensor;
    of_tensor view = *t;
    for (int64_t d = 0; d < t->rank; d++) {
        view.shape[d] = t->shape[dims.items[d]];
        view.strides[d] = t->strides[dims.items[d]];
    }
    return view;
}

of_tensor of_reshape(of_call *call, const of_tensor *t, of_ints shape) {
    if (of_absent(t) || !of_valid_shape(call, shape, 8)) return of_no_tensor;
    of_tensor view = *t;
    of_make_dense(&view, shape, OF_NO_INTS);
    if (of_numel(&view) != of_numel(t)) of_refuse(call, "%t cannot be viewed as %l", t, shape);
    if (!of_ok(call)) return of_no_tensor;
    if (of_is_row_major(t)) return view;
    /* Any dim can be split, but only dims that continue each other can be merged. */
    int64_t step = 0, left = 1;
    for (int64_t d = view.rank - 1, from = t->rank - 1; d >= 0; d--) {
        for (; left % view.shape[d]; from--) {
            if (t->shape[from] == 1) continue;
            if (left > 1 && t->strides[from] != step * left) {
                of_refuse(call, "%t is not row-major, so it cannot be viewed as %l", t, shape);
                return of_no_tensor;
            }
            if (left == 1) step = t->strides[from];
            left *= t->shape[from];
        }
        view.strides[d] = view.shape[d] > 1 ? step : 0;
        step *= view.shape[d], left /= view.shape[d];
    }
    return view;
}

bool of_require_stored(of_call *call, const of_tensor *t) {
    if (t->origin == OF_POSITION)
        of_refuse(call, "a tensor with no data can only be permuted, reshaped or expanded");
    return of_ok(call);
}

of_tensor of_slice(of_call *call, const of_tensor *t, int64_t dim, int64_t start, int64_t count,
                   int64_t step) {
    if (of_absent(t)) return of_no_tensor;
    bool inside = 0 <= dim && dim < t->rank && start >= 0 && count >= 0 && step > 0;
    if (inside && count)
        inside = start < t->shape[dim] && count - 1 <= (t->shape[dim] - 1 - start) / step;
    if (!inside)
        of_refuse(call, "dim %i of %t has no %i elements from %i on", dim, t, count, start);
    if (!of_require_stored(call, t)) return of_no_tensor;
    of_tensor view = *t;
    view.shape[dim] = count;
    if (count > 1) view.strides[dim] *= step;
    /* A result has no data while planning. */
    if (t->data && of_numel(&view)) view.data = of_address(t, start * t->strides[dim]);
    return view;
}

of_tensor of_box(of_call *call, const of_tensor *t, of_ints starts, of_ints counts) {
    if (of_absent(t)) return of_no_tensor;
    if (starts.count != t->rank || counts.count != t->rank)
        of_refuse(call, "%t has no box of %l from %l on", t, counts, starts);
    of_tensor view = *t;
    for (int64_t d = 0; d < t->rank && of_ok(call); d++)
        if (starts.items[d] != 0 || counts.items[d] != t->shape[d])
            view = of_slice(call, &view, d, starts.items[d], counts.items[d], 1);
    return view;
}

of_tensor of_flip(of_call *call, const of_tensor *t, of_ints dims) {
    if (of_absent(t) || !of_require_stored(call, t)) return of_no_tensor;
    of_tensor view = *t;
    for (int64_t d = 0; d < t->rank; d++) {
        if (t->shape[d] < 2 || !of_contains(dims, d)) continue;
        if (t->data && of_numel(t))
            view.data = of_address(&view, (t->shape[d] - 1) * t->strides[d]);
        view.strides[d] = -t->strides[d];
    }
    return view;
}

void of_require_broadcast(of_call *call, const char *name, const of_tensor *t, of_ints shape) {
    const int rank = (int)t->rank, lead = (int)shape.count - rank;
    bool fits = lead >= 0;
    for (int d = 0; fits && d < rank; d++)
        fits = t->shape[d] == 1 || t->shape[d] == shape.items[lead + d];
    if (!fits) of_refuse(call, "%s is %t, which does not broadcast to %l", name, t, shape);
}

of_tensor of_expand(of_call *call, const of_tensor *t, of_ints shape) {
    if (of_absent(t) || !of_valid_shape(call, shape, 8)) return of_no_tensor;
    of_require_broadcast(call, "the tensor to expand", t, shape);
    if (!of_ok(call)) return of_no_tensor;
    of_tensor view = *t;
    view.rank = shape.count;
    for (int64_t d = 0, from = t->rank - shape.count; d < shape.count; d++, from++) {
        view.shape[d] = shape.items[d];
        view.strides[d] = from >= 0 && t->shape[from] != 1 ? t->strides[from] : 0;
    }
    return view;
}

of_tensor of_strided(of_call *call, const of_tensor *t, of_ints shape, of_ints strides,
                     int64_t offset) {
    if (of_absent(t) || !of_require_stored(call, t) || !of_valid_shape(call, shape, 8))
        return of_no_tensor;
    of_tensor view = *t;
    of_make_dense(&view, shape, OF_NO_INTS);
    const bool is_empty = of_numel(&view) == 0;
    bool fits = t->rank == 1 && strides.count == shape.count && offset >= 0;
    int64_t room = fits ? t->shape[0] - 1 - offset : 0;
    fits &= is_empty || room >= 0;
    for (int64_t d = 0; fits && d < shape.count; d++) {
        const int64_t last = is_empty ? 0 : shape.items[d] - 1, step = last ? strides.items[d] : 0;
        fits = strides.items[d] >= 0 && (!last || step <= room / last);
        if (fits) room -= last * step, view.strides[d] = step * t->strides[0];
    }
    if (!fits) {
        of_refuse(call, "%t has no %l with strides %l from %i on", t, shape, strides, offset);
        return of_no_tensor;
    }
    if (t->data && !is_empty) view.data = of_address(t, offset * t->strides[0]);
    return view;
}

of_tensor of_parts(of_call *call, const of_tensor *t) {
    const bool is_complex = of_is_complex(t->dtype);
    of_dims shape = {0};
    of_extend(call, &shape, of_shape(t));
    of_push(call, &shape, is_complex ? 2 : 1);
    if (!is_complex) return of_reshape(call, t, of_list(&shape));
    if (!of_valid_shape(call, of_list(&shape), 1)) return of_no_tensor;
    of_tensor view = *t;
    view.dtype = t->dtype == OF_COMPLEX64 ? OF_FLOAT32 : OF_FLOAT64;
    for (int64_t d = 0; d < t->rank; d++) view.strides[d] *= 2;
    view.shape[view.rank] = 2, view.strides[view.rank++] = 1;
    return view;
}

/* The value lives in scratch, so that a def can return the tensor. */
of_tensor of_number(of_call *call, of_scalar value) {
    void *data = of_reserve(call, sizeof value.integer);
    if (data && value.dtype == OF_BOOL) *(uint8_t *)data = value.integer != 0;
    if (data && value.dtype == OF_INT64) *(int64_t *)data = value.integer;
    if (data && value.dtype == OF_FLOAT64) *(double *)data = value.real;
    return (of_tensor){.data = data, .dtype = value.dtype, .origin = OF_NUMBER};
}

of_tensor of_at_most(of_call *call, of_ints shape, of_ints weights, int64_t limit) {
    of_tensor t = {.dtype = OF_BOOL, .origin = OF_POSITION, .key = limit};
    if (of_valid_shape(call, shape, 1) && weights.count != shape.count)
        of_refuse(call, "the shape %l needs a weight for each dim, not %l", shape, weights);
    for (int64_t d = 0, reach = 0; d < shape.count && of_ok(call); d++) {
        const int64_t weight = of_max(weights.items[d], of_subtract(call, 0, weights.items[d]));
        reach = of_add(call, reach, of_multiply(call, shape.items[d], weight));
        t.shape[d] = shape.items[d], t.strides[t.rank++] = weights.items[d];
    }
    return t;
}

of_tensor of_noise(of_call *call, of_ints shape, int64_t seed, int64_t word) {
    of_tensor t = {.dtype = OF_FLOAT32, .origin = OF_POSITION, .key = seed, .word = word};
    if (of_valid_shape(call, shape, 4)) of_make_dense(&t, shape, OF_NO_INTS);
    if (word != 0 && word != 1) of_refuse(call, "noise has words 0 and 1, not %i", word);
    return t;
}

of_tensor of_positions(of_call *call, of_ints shape) {
    of_tensor t = {.dtype = OF_INT64, .origin = OF_POSITION};
    if (of_valid_shape(call, shape, 8)) of_make_dense(&t, shape, OF_NO_INTS);
    return t;
}
