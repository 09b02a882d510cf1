/* Quick tests that memory which a kernel writes is nobody else's. Part of dispatch.c.
 * They go by bounds alone. What they cannot clear, core/overlap.py settles exactly. */

enum { MOST_WRITTEN = 64 }; /* in a list; each is compared with every other tensor */

static bool same_form(const of_tensor *a, const of_tensor *b) {
    bool same = a->dtype == b->dtype && a->rank == b->rank;
    for (int64_t d = 0; same && d < a->rank; d++) same = a->shape[d] == b->shape[d];
    return same;
}

static bool same_strides(const of_tensor *a, const of_tensor *b) {
    for (int64_t d = 0; d < a->rank; d++)
        if (a->shape[d] > 1 && a->strides[d] != b->strides[d]) return false;
    return true;
}

typedef struct {
    uintptr_t low, high;
} bounds;

static bounds bounds_of(const of_tensor *t) {
    if (t->origin != OF_STORED || of_numel(t) == 0) return (bounds){0, 0};
    const uintptr_t size = (uintptr_t)of_item_size(t->dtype);
    bounds b = {(uintptr_t)t->data, (uintptr_t)t->data + size};
    for (int64_t d = 0; d < t->rank; d++) {
        const uintptr_t reach = (uintptr_t)(t->shape[d] - 1) * (uintptr_t)t->strides[d] * size;
        *(t->strides[d] < 0 ? &b.low : &b.high) += reach;
    }
    return b;
}

/* Whether each dim steps over all of the smaller ones, as any slice or transpose does. */
static bool nests(const of_tensor *t) {
    for (int64_t d = 0; d < t->rank; d++) {
        if (t->shape[d] < 2) continue;
        uint64_t reach = 0, step = (uint64_t)llabs(t->strides[d]);
        for (int64_t e = 0; e < t->rank; e++) {
            const uint64_t other = (uint64_t)llabs(t->strides[e]);
            if (e != d && t->shape[e] > 1 && other <= step)
                reach += other * (uint64_t)(t->shape[e] - 1);
        }
        if (step <= reach) return false;
    }
    return true;
}

/* `t` may itself be one of `others`. */
static bool is_apart(const of_tensor *t, of_tensors others) {
    const bounds mine = bounds_of(t);
    for (int64_t i = 0; i < others.count; i++) {
        const bounds theirs = bounds_of(&others.items[i]);
        if (&others.items[i] != t && theirs.low < mine.high && mine.low < theirs.high) return false;
    }
    return true;
}

static of_tensors tensors_in(const of_value *value, const param *p) {
    if (value->none || (p->kind != TENSOR && p->kind != TENSORS)) return (of_tensors){NULL, 0};
    return p->kind == TENSOR ? (of_tensors){value->as.tensor, 1} : value->as.tensors;
}

static bool is_apart_from_arguments(const of_tensor *t, const of_value *values, const param *params,
                                    int count) {
    for (int i = 0; i < count; i++)
        if (!is_apart(t, tensors_in(&values[i], &params[i]))) return false;
    return true;
}

static bool is_apart_from_written(const of_tensor *t, const of_value *values, const param *params,
                                  int count) {
    for (int i = 0; i < count; i++)
        if (params[i].options & WRITTEN && !is_apart(t, tensors_in(&values[i], &params[i])))
            return false;
    return true;
}

static bool written_are_apart(const of_value *values, const param *params, int count) {
    for (int i = 0; i < count; i++) {
        if (!(params[i].options & WRITTEN)) continue;
        const of_tensors written = tensors_in(&values[i], &params[i]);
        if (written.count > MOST_WRITTEN) return false;
        for (const of_tensor *t = written.items; t && t < written.items + written.count; t++)
            if (!nests(t) || !is_apart_from_arguments(t, values, params, count)) return false;
    }
    return true;
}
