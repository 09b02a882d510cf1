/* The order in memory of results for PyTorch, which follows that of the arguments. Part of
 * dispatch.c. runner/frontends/torch_formats.py decides it, once for each key: for each result in
 * turn, a byte for how many dims it lists, and then those, outermost first. With none, it stays as
 * planned. */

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

/* False if Python must decide. `*found` is a new reference, or NULL if all stay as planned. */
static bool take_orders(PyObject *orders, const of_value *values, const param *params, int count,
                        PyObject **found) {
    if (all_have_usual_strides(values, params, count)) return true;
    PyObject *key = order_key(values, params, count);
    PyObject *known = key ? PyDict_GetItemWithError(orders, key) : NULL;
    Py_XDECREF(key);
    if (known && PyBytes_GET_SIZE(known)) *found = Py_NewRef(known);
    return known;
}

static void put_in_order(of_tensor *results, int64_t count, PyObject *orders) {
    const char *next = PyBytes_AS_STRING(orders), *end = next + PyBytes_GET_SIZE(orders);
    for (of_tensor *t = results; t < results + count && next < end; t++, next += 1 + *next)
        for (int64_t d = *next, step = 1; d > 0; d--)
            t->strides[(int)next[d]] = step, step *= of_max(t->shape[(int)next[d]], 1);
}
