/* Calls of a composed op whose steps Python has fused, each for one key. Part of dispatch.c.
 *
 * A kernel's `programs` maps a key to a list of the programs that no thread is running. Their
 * values between launches lie in the call's scratch, so an idle one holds no large memory. */

/* runner/backends/cpu/composed.py lays this out. */
typedef struct {
    int (*run)(void *replay, char *const *arrays, double *seconds); /* of_replay_run */
    void *replay;
    void **launch_scratch; /* these two point into the replay */
    const char *message;
    const char *const *names; /* how each launch's refusals start */
    of_tensors results;
    int64_t input_count, arena_bytes, scratch_bytes;
    bool may_refuse; /* perhaps after a result has been written */
} program;

typedef struct {
    PyObject *idle, *owner;
    const program *program;
    char **arrays; /* the inputs, the results and the arena */
} borrowed_program;

/* A plan's key, and each number that stands for a tensor, which fusion makes a constant. */
static void add_to_program_key(plan_key *key, const of_value *value, const param *p) {
    key_add_value(key, value, p);
    const of_tensors tensors = tensors_in(value, p);
    for (int64_t i = 0; i < tensors.count; i++) {
        const of_tensor *t = &tensors.items[i];
        int64_t bits = 0;
        if (t->origin != OF_NUMBER) continue;
        memcpy(&bits, t->data, (size_t)of_item_size(t->dtype));
        key_add(key, bits);
    }
}

static PyObject *program_key(const of_value *values, const param *params, int count) {
    plan_key counted = {.capacity = 0};
    for (int i = 0; i < count; i++) add_to_program_key(&counted, &values[i], &params[i]);
    plan_key key = {.capacity = counted.count};
    if (!(key.words = PyMem_Calloc((size_t)key.capacity, sizeof *key.words)))
        return PyErr_NoMemory();
    for (int i = 0; i < count; i++) add_to_program_key(&key, &values[i], &params[i]);
    PyObject *bytes = PyBytes_FromStringAndSize((char *)key.words, key.count * sizeof *key.words);
    PyMem_Free(key.words);
    return bytes;
}

/* False if there is none for these arguments, or all are in use. */
static bool borrow_program(PyObject *programs, const of_value *values, const param *params,
                           int count, borrowed_program *b) {
    PyObject *key = PyDict_GET_SIZE(programs) ? program_key(values, params, count) : NULL;
    PyObject *idle = key ? PyDict_GetItemWithError(programs, key) : NULL;
    Py_XDECREF(key);
    const Py_ssize_t last = idle ? PyList_GET_SIZE(idle) - 1 : -1;
    Py_buffer view;
    if (last < 0 || PyObject_GetBuffer(PyList_GET_ITEM(idle, last), &view, PyBUF_SIMPLE) < 0) {
        PyErr_Clear();
        return false;
    }
    *b = (borrowed_program){Py_NewRef(idle), Py_NewRef(view.obj), view.buf, NULL};
    PyBuffer_Release(&view);
    PyList_SetSlice(idle, last, last + 1, NULL);
    return true;
}

static void return_program(borrowed_program *b) {
    PyObject *type, *error, *trace;
    PyErr_Fetch(&type, &error, &trace);
    PyList_Append(b->idle, b->owner); /* if that fails, Python makes another */
    Py_DECREF(b->idle);
    Py_DECREF(b->owner);
    PyErr_Restore(type, error, trace);
}

/* Has an op's calling convention. The program follows the last possible argument. */
static of_status run_program(const of_value *args, of_call *call) {
    const borrowed_program *b = (const borrowed_program *)args[MOST_PARAMS].as.text;
    const program *p = b->program;
    char **results = b->arrays + p->input_count, *scratch = call->context.scratch;
    for (int64_t i = 0; i < p->results.count; i++) results[i] = call->outputs[i].data;
    results[p->results.count] = scratch;
    *p->launch_scratch = scratch + p->arena_bytes;
    const int refused = p->run(p->replay, b->arrays, NULL);
    if (refused < 0) return call->status = OF_OK;
    snprintf(call->message, sizeof call->message, "%s%s", p->names[refused], p->message);
    return call->status = OF_INVALID;
}

/* Does what an op's `plan` does. */
static of_entry_point plan_program(borrowed_program *b, of_value *values, const param *params,
                                   int count, of_call *call, arena *a) {
    const program *p = b->program;
    const size_t results = (size_t)p->results.count * sizeof *call->outputs;
    b->arrays = arena_take(a, (size_t)(p->input_count + p->results.count + 1) * sizeof *b->arrays);
    call->outputs = arena_take(a, results);
    call->status = b->arrays && call->outputs ? OF_OK : OF_NEED_ROOM;
    if (call->status != OF_OK) return NULL;
    memcpy(call->outputs, p->results.items, results);
    call->output_count = call->output_capacity = p->results.count;
    call->scratch_bytes = p->arena_bytes + p->scratch_bytes;
    char **input = b->arrays;
    for (int i = 0; i < count; i++) {
        const of_tensors tensors = tensors_in(&values[i], &params[i]);
        for (int64_t j = 0; j < tensors.count; j++)
            if (tensors.items[j].origin == OF_STORED) *input++ = tensors.items[j].data;
    }
    values[MOST_PARAMS].as.text = (const char *)b;
    return run_program;
}
