#include "entry.h"

static void reject(of_call *call, const char *name, const char *what) {
    of_refuse(call, "%s has a bad %s", name, what);
}

static bool is_aligned(const void *scratch) {
    return scratch && (uintptr_t)scratch % OF_SCRATCH_ALIGNMENT == 0;
}

static bool is_number_dtype(of_dtype dtype) {
    return dtype == OF_BOOL || dtype == OF_INT64 || dtype == OF_FLOAT64;
}

void of_check_call(of_call *call, bool running) {
    const of_context *context = &call->context;
    call->running = running;
    call->status = OF_OK;
    call->message[0] = '\0';
    if (running && call->scratch_capacity > 0) call->scratch_bytes = call->scratch_capacity;
    if (context->threads < 1 || (context->threads > 1 && !context->parallel))
        reject(call, "the call", "thread count");
    else if (running && call->scratch_bytes && !is_aligned(context->scratch))
        reject(call, "scratch", "address");
    of_check_list(call, "outputs", call->outputs, call->output_capacity);
}

void of_check_given(of_call *call, const char *name, const of_value *value) {
    if (value->none) of_refuse(call, "%s is None", name);
}

void of_check_dtype(of_call *call, const char *name, of_dtype dtype, unsigned options) {
    const bool is_known = (unsigned)dtype < OF_DTYPE_COUNT;
    /* A small export, with no float8 at all, has no room for a message about it. */
    const unsigned bad = (OF_DTYPES & OF_SET_FLOAT8 ? 0 : OF_SET_FLOAT8) |
                         (options & OF_MAY_BE_COMPLEX ? 0 : OF_SET_COMPLEX);
    if (!is_known || OF_IS_IN(bad, dtype)) reject(call, name, "dtype");
    else if (OF_DTYPES & OF_SET_FLOAT8 && OF_IS_IN(OF_SET_FLOAT8, dtype) &&
             !(options & OF_MAY_BE_FLOAT8))
        of_refuse(call, "%s is %d, which is only for storage: cast with _to_copy", name, dtype);
    else if (options & OF_BIT(dtype)) of_refuse_dtype(call, name, dtype);
}

void of_check_tensor(of_call *call, const char *name, const of_tensor *t, unsigned options) {
    if (!of_ok(call)) return;
    const bool is_number = t && t->origin == OF_NUMBER && t->rank == 0 &&
                           is_number_dtype(t->dtype) && !(options & OF_IS_WRITTEN);
    const char *fault = NULL;
    if (!t) fault = "address";
    else if (t->origin != OF_STORED && !is_number) fault = "origin";
    else if ((uint64_t)t->rank > OF_MAX_RANK) fault = "rank";
    if (fault) reject(call, name, fault);
    else if (!is_number) of_check_dtype(call, name, t->dtype, options);
    if (!of_ok(call) || !of_valid_shape(call, of_shape(t), of_item_size(t->dtype))) return;
    if (call->running || options & OF_PLAN_READS_DATA) of_require_data(call, name, t);
}

void of_check_tensors(of_call *call, const char *name, of_tensors list, unsigned options) {
    of_check_list(call, name, list.items, list.count);
    for (int64_t i = 0; i < list.count && of_ok(call); i++) {
        const of_tensor *t = &list.items[i];
        if (!of_absent(t) || !(options & OF_MAY_BE_ABSENT)) of_check_tensor(call, name, t, options);
        else if (t->dtype != OF_BOOL || t->rank != 1 || t->shape[0]) reject(call, name, "None");
    }
}

void of_check_scalar(of_call *call, const char *name, const of_scalar *scalar) {
    if (!is_number_dtype(scalar->dtype)) reject(call, name, "dtype");
}

void of_check_list(of_call *call, const char *name, const void *items, int64_t count) {
    if (count < 0 || (count && !items)) reject(call, name, "count");
}

void of_check_truths(of_call *call, const char *name, of_ints list) {
    of_check_list(call, name, list.items, list.count);
    for (int64_t i = 0; i < list.count && of_ok(call); i++)
        if ((uint64_t)list.items[i] > 1) reject(call, name, "bool");
}

void of_check_text(of_call *call, const char *name, const char *text) {
    if (!text) reject(call, name, "address");
}

of_status of_dispatch(of_builds builds, const of_value *args, of_call *call) {
    /* The first try is usually right. If not, it says which build to take. */
    for (int tries = 0; tries < 2 && of_ok(call); tries++) {
        if (builds(call->compute, call->running)(args, call) != OF_WRONG_BUILD) return call->status;
        call->status = OF_OK;
    }
    of_refuse_dtype(call, "the call", call->compute);
    return call->status;
}
