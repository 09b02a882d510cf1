/* Results and scratch for a call that is being checked: full of poison, between guard bytes.
 * Part of dispatch.c. checker/guards.py does the same for the arguments. */

/* A sanitizer's own guards show reads too, so ours must not stand in their way. */
enum { GUARD_BYTES = OF_IS_SANITIZED ? 0 : 8 * OF_SCRATCH_ALIGNMENT };
enum { NAN_POISON = 0xFF, INTEGER_POISON = 0xA5, MILD_POISON = 0x3F /* about 0.75 */ };

static int poison_for(of_dtype dtype) {
    return of_is_float(dtype) || of_is_complex(dtype) ? NAN_POISON : INTEGER_POISON;
}

/* NULL when there is no memory. */
static void *guarded_take(size_t bytes, int poison) {
    void *block;
    const size_t total = bytes + 2 * GUARD_BYTES;
    if (posix_memalign(&block, OF_SCRATCH_ALIGNMENT, total ? total : 1)) return NULL;
    return (char *)memset(block, poison, total) + GUARD_BYTES;
}

static void guarded_give(void *data) { free((char *)data - GUARD_BYTES); }

static uint64_t digest_of_results(const of_call *call) {
    uint64_t digest = 0;
    for (const of_tensor *t = call->outputs; t < call->outputs + call->output_count; t++)
        for (int64_t i = 0, bytes = of_numel(t) * of_item_size(t->dtype); i < bytes; i++)
            digest = digest * 0x100000001b3u + ((const uint8_t *)t->data)[i];
    return digest;
}

/* A kernel that turns to a slower method when it meets NaN would hide a read of poisoned scratch.
 * So a call is first made with ordinary numbers there, and must give the same bits. */
static uint64_t rehearse(of_entry_point run, const of_value *values, const of_call *call) {
    int64_t lengths[call->output_count + 1]; /* as planned, since a kernel may trim its results */
    for (int64_t i = 0; i < call->output_count; i++) lengths[i] = call->outputs[i].shape[0];
    of_call copy = *call;
    memset(call->context.scratch, MILD_POISON, (size_t)call->scratch_bytes);
    run(values, &copy);
    memset(call->context.scratch, NAN_POISON, (size_t)call->scratch_bytes);
    const uint64_t digest = digest_of_results(call);
    for (int64_t i = 0; i < call->output_count; i++) call->outputs[i].shape[0] = lengths[i];
    return digest;
}

/* Takes over `text`, which is NULL if it could not be made. */
static bool note(PyObject *damage, PyObject *text) {
    const bool noted = text && PyList_Append(damage, text) == 0;
    Py_XDECREF(text);
    return noted;
}

/* Appends a sentence to the list `damage` for each guard that has changed. */
static bool check_guards(PyObject *damage, const char *name, const void *data, size_t bytes,
                         int poison) {
    const unsigned char *start = data;
    for (int after = 0; after < 2; after++) {
        const unsigned char *guard = after ? start + bytes : start - GUARD_BYTES;
        int i = 0;
        while (i < GUARD_BYTES && guard[i] == poison) i++;
        if (i == GUARD_BYTES) continue;
        const char *side = after ? "after" : "before";
        if (!note(damage, PyUnicode_FromFormat("memory %s %s was written", side, name)))
            return false;
    }
    return true;
}
