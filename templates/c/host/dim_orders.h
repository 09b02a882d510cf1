/* The order in memory of results for PyTorch, which follows that of the arguments. Part of
 * dispatch.c. runner/frontends/torch_formats.py decides it, once for each key.
 *
 * Kernels write row-major results. An elementwise op is therefore given its tensors with their dims
 * in the wanted order, outermost first. */

enum { MOST_ORDERS = 256 }; /* for each op */

/* A dim of size 1 counts too: PyTorch reads a format from its stride. */
static bool has_usual_strides(const of_tensor *t) {
    for (int64_t d = t->rank - 1, step = 1; t->origin == OF_STORED && d >= 0; step *= t->shape[d--])
        if (t->strides[d] != step) return false;
    return true;
}

static bool all_have_usual_strides(const of_value *values, const param *params, int count) {
    for (int i = 0; i < count; i++) {
        const of_tensors tensors = tensors_in(&values[i], &params[i]);
        for (int64_t j = 0; j < tensors.count; j++)
            if (!has_usual_strides(&tensors.items[j])) return false;
    }
    return true;
}

/* A plan's key, less the numbers that may change at every call. NULL if it is too long. */
static PyObject *order_key(const of_value *values, const param *params, int count) {
    int64_t words[KEY_WORDS];
    plan_key key = {0, KEY_WORDS, 0, words};
    for (int i = 0; i < count; i++)
        if (params[i].kind != SCALAR && params[i].kind != FLOAT && !(params[i].options & SEED))
            key_add_value(&key, &values[i], &params[i]);
    if (key.count > key.capacity) return NULL;
    return PyBytes_FromStringAndSize((char *)words, key.count * (Py_ssize_t)sizeof *words);
}

static void put_in_order(of_tensor *t, const char *order, int64_t rank) {
    if (t->origin != OF_STORED || t->rank == 0) return;
    const of_tensor given = *t;
    t->rank = rank;
    for (int64_t d = 0; d < rank; d++) {
        const int64_t from = order[d] - (rank - given.rank);
        t->shape[d] = from < 0 ? 1 : given.shape[from];
        t->strides[d] = from < 0 ? 0 : given.strides[from];
    }
}

/* False if Python must decide. `*order` becomes NULL if the results are right as they are planned.
 */
static bool take_order(PyObject *orders, const of_value *values, const param *params, int count,
                       arena *a, const char **order) {
    *order = NULL;
    if (all_have_usual_strides(values, params, count)) return true;
    PyObject *key = order_key(values, params, count);
    PyObject *found = key ? PyDict_GetItemWithError(orders, key) : NULL;
    Py_XDECREF(key);
    if (!found) return false;
    const int64_t rank = PyBytes_GET_SIZE(found);
    if (rank == 0) return true;
    char *kept = arena_take(a, OF_MAX_RANK);
    if (!kept) return false;
    *order = memcpy(kept, PyBytes_AS_STRING(found), (size_t)rank);
    for (int i = 0; i < count; i++) {
        const of_tensors tensors = tensors_in(&values[i], &params[i]);
        for (int64_t j = 0; j < tensors.count; j++)
            put_in_order((of_tensor *)&tensors.items[j], kept, rank);
    }
    return true;
}
