/* The rest of a planned call: find memory for its results, run it, and hand them over in the wanted
 * layout. Part of dispatch.c. */

/* The caller's `out` arrays, one for each result. */
typedef struct {
    PyObject *const *arrays;
    of_tensor *tensors;
    bool are_apart; /* from every argument */
} buffers;

/* False unless they are plain, apart from all else that is written, and of the results' shapes and
 * dtypes. A result gets a buffer's address if it has the same layout, and no argument lies near it.
 */
static bool take_buffers(const kernel *k, PyObject *const *out, const of_value *values,
                         of_call *call, arena *a, buffers *b) {
    Py_ssize_t count = 1;
    b->arrays = out;
    if (PyList_CheckExact(*out) || PyTuple_CheckExact(*out))
        b->arrays = held_items(*out, a, &count);
    if (!b->arrays || k->returned >= 0 || count != call->output_count || count > MOST_WRITTEN)
        return false;
    if (!(b->tensors = arena_take(a, (size_t)count * sizeof *b->tensors))) return false;
    b->are_apart = true;
    for (Py_ssize_t i = 0; i < count; i++) {
        of_tensor *t = &b->tensors[i], *result = &call->outputs[i];
        if (!read_tensor(b->arrays[i], WRITTEN | COMPLEX | FLOAT8, t, a) || !same_form(t, result) ||
            !nests(t) || !is_apart(t, (of_tensors){b->tensors, i}) ||
            !is_apart_from_written(t, values, k->params, k->param_count))
            return false;
        if (!is_apart_from_arguments(t, values, k->params, k->param_count)) b->are_apart = false;
        else if (same_strides(t, result)) result->data = t->data;
    }
    return true;
}

static PyObject *refuse(const kernel *k, const of_call *call) {
    return PyErr_Format(op_error, "%U: %s", k->name, call->message);
}

static bool has_room(const kernel *k, const of_call *call, arena *a) {
    unsigned __int128 bytes = (uint64_t)call->scratch_bytes;
    for (int64_t i = 0; i < call->output_count; i++) {
        const int64_t elements = of_numel(&call->outputs[i]);
        if (!call->outputs[i].data)
            bytes += (uint64_t)(elements * of_item_size(call->outputs[i].dtype));
        a->elements = of_max(a->elements, elements);
    }
    if (bytes < CHECKED_BYTES) return true;
    PyObject *what = PyUnicode_FromFormat("%U: the call", k->name);
    PyObject *none =
        what ? PyObject_CallFunction(check_fits, "NN", PyLong_FromDouble((double)bytes), what)
             : NULL;
    Py_XDECREF(none);
    return none;
}

static bool check_memory(PyObject *damage, const of_call *call, PyObject *const *results,
                         int64_t count, void *scratch, size_t scratch_bytes) {
    for (int64_t i = 0; i < count; i++) {
        PyArrayObject *array = (PyArrayObject *)results[i];
        char name[32];
        snprintf(name, sizeof name, "result %d", (int)i);
        if (!check_guards(damage, name, PyArray_DATA(array), (size_t)PyArray_NBYTES(array),
                          poison_for(call->outputs[i].dtype)))
            return false;
    }
    return !scratch || check_guards(damage, "the scratch", scratch, scratch_bytes, NAN_POISON);
}

/* False on an error of Python's. A refusal is left in the call. */
static bool attempt(const kernel *k, of_entry_point run, const of_value *values, of_call *call,
                    const arena *a, PyObject *const *results, PyObject *damage) {
    const int64_t count = call->output_count;
    const size_t bytes = (size_t)call->scratch_bytes;
    void *scratch = !bytes ? NULL : damage ? guarded_take(bytes, NAN_POISON) : of_block_take(bytes);
    if (bytes && !scratch) return PyErr_NoMemory();
    call->context.scratch = scratch;
    PyThreadState *state = a->elements >= UNLOCKED_ELEMENTS ? PyEval_SaveThread() : NULL;
    const bool rehearses = damage && scratch && !k->writes_in_place;
    const uint64_t rehearsed = rehearses ? rehearse(run, values, call) : 0;
    run(values, call);
    if (state) PyEval_RestoreThread(state);
    bool noted = !damage || check_memory(damage, call, results, count, scratch, bytes);
    if (noted && rehearses && call->status == OF_OK && rehearsed != digest_of_results(call))
        noted = note(damage, PyUnicode_FromString("the result depends on what the scratch held"));
    if (scratch) (damage ? guarded_give : of_block_give)(scratch);
    return noted;
}

static bool compute(const kernel *k, of_entry_point run, const of_value *values, of_call *call,
                    const arena *a, PyObject *const *results, PyObject *damage) {
    return attempt(k, run, values, call, a, results, damage) &&
           (call->status == OF_OK || refuse(k, call));
}

static bool all_have_data(const of_call *call) {
    for (int64_t i = 0; i < call->output_count; i++)
        if (!call->outputs[i].data) return false;
    return true;
}

/* Offers the kernel results in a layout that it did not plan. If it cannot write that, it refuses
 * before it writes anything. `call` is left as it was. */
static bool writes_directly(const kernel *k, of_entry_point run, const of_value *values,
                            const of_call *call, const arena *a, of_tensor *results) {
    of_call offer = *call;
    offer.outputs = results, offer.output_capacity = call->output_count;
    if (!attempt(k, run, values, &offer, a, NULL, NULL)) return PyErr_Clear(), false;
    return offer.status == OF_OK;
}

/* Results that have no address are computed in blocks of their own, and copied to `wanted`. */
static bool compute_and_copy(const kernel *k, of_entry_point run, const of_value *values,
                             of_call *call, const arena *a, const of_tensor *wanted) {
    const int64_t count = call->output_count;
    of_tensor *const results = call->outputs;
    bool done = true;
    for (of_tensor *t = results; done && t < results + count; t++)
        if (!t->data && !(t->data = of_block_take((size_t)(of_numel(t) * of_item_size(t->dtype)))))
            done = PyErr_NoMemory() != NULL;
    done = done && compute(k, run, values, call, a, NULL, NULL);
    PyThreadState *state = a->elements >= UNLOCKED_ELEMENTS ? PyEval_SaveThread() : NULL;
    for (int64_t i = 0; done && i < count; i++)
        if (results[i].data != wanted[i].data) k->copy(&call->context, &wanted[i], &results[i]);
    if (state) PyEval_RestoreThread(state);
    for (int64_t i = 0; i < count; i++)
        if (results[i].data && results[i].data != wanted[i].data) of_block_give(results[i].data);
    return done;
}

static PyObject *shaped_as_schema(const kernel *k, const matched *m, PyObject *const *results,
                                  int64_t count) {
    if (k->returned >= 0) {
        PyObject *written = m->given[k->returned] ? m->given[k->returned] : Py_None;
        return PyList_Check(written) || PyTuple_Check(written) ? PySequence_List(written)
                                                               : Py_NewRef(written);
    }
    if (count == 1 && !k->returns_list) return Py_NewRef(results[0]);
    PyObject *all = k->returns_list ? PyList_New(count) : PyTuple_New(count);
    for (int64_t i = 0; all && i < count; i++)
        PySequence_Fast_ITEMS(all)[i] = Py_NewRef(results[i]);
    return all;
}

/* Replaces `*result` by the buffer, if there is one, and by its first rows, if the kernel has
 * trimmed it. */
static bool finish(PyObject **result, const of_tensor *t, PyObject *buffer) {
    const bool is_trimmed = t->rank && PyArray_DIM((PyArrayObject *)*result, 0) != t->shape[0];
    const bool is_copied = buffer && buffer != *result;
    if (is_trimmed) {
        PyObject *rows = PySequence_GetSlice(*result, 0, t->shape[0]);
        if (!rows) return false;
        Py_SETREF(*result, rows);
    }
    if (!is_copied) return true;
    PyObject *to = is_trimmed ? PySequence_GetSlice(buffer, 0, t->shape[0]) : Py_NewRef(buffer);
    if (!to) return false;
    const bool done = PyArray_CopyInto((PyArrayObject *)to, (PyArrayObject *)*result) == 0;
    Py_SETREF(*result, to);
    return done;
}

/* Kernels refuse before they write, and a buffer that they may not write is filled afterwards. */
static PyObject *deliver(const kernel *k, const matched *m, of_entry_point run,
                         const of_value *values, of_call *call, arena *a, const buffers *given,
                         PyObject *damage) {
    const int64_t count = call->output_count;
    PyObject *const *out = given->arrays;
    PyObject **results = arena_take(a, (size_t)count * sizeof *results);
    if (!results) return PyErr_NoMemory();
    if (!has_room(k, call, a)) return NULL;
    if (given->are_apart && !all_have_data(call) &&
        writes_directly(k, run, values, call, a, given->tensors))
        return shaped_as_schema(k, m, out, count);
    int64_t made = 0;
    for (; made < count; made++) {
        of_tensor *t = &call->outputs[made];
        if (!(results[made] = t->data ? Py_NewRef(out[made]) : new_array(t, damage))) break;
    }
    bool done = made == count && compute(k, run, values, call, a, results, damage);
    for (int64_t i = 0; done && i < count; i++)
        done = finish(&results[i], &call->outputs[i], out ? out[i] : NULL);
    PyObject *result = done ? shaped_as_schema(k, m, results, count) : NULL;
    while (made) Py_DECREF(results[--made]);
    return result;
}

/* `orders` is for new results; see dim_orders.h. */
static PyObject *deliver_to_torch(const kernel *k, const matched *m, of_entry_point run,
                                  const of_value *values, of_call *call, arena *a,
                                  const buffers *given, PyObject *orders, bool takes_offers) {
    const int64_t count = call->output_count;
    PyObject *const *out = given->arrays;
    PyObject **results = arena_take(a, (size_t)count * sizeof *results);
    dl_managed **memory = arena_take(a, (size_t)count * sizeof *memory);
    of_tensor *wanted = out      ? given->tensors
                        : orders ? arena_take(a, (size_t)count * sizeof *wanted)
                                 : call->outputs;
    if (!results || !memory || !wanted) return PyErr_NoMemory();
    if (!has_room(k, call, a)) return NULL;
    if (orders)
        put_in_order(memcpy(wanted, call->outputs, (size_t)count * sizeof *wanted), count, orders);
    int64_t taken = 0, made = 0;
    for (; !out && taken < count && (memory[taken] = new_torch_result(&wanted[taken])); taken++)
        if (same_strides(&wanted[taken], &call->outputs[taken]))
            call->outputs[taken].data = wanted[taken].data;
    bool done = out || taken == count || PyErr_NoMemory();
    if (done && all_have_data(call)) done = compute(k, run, values, call, a, NULL, NULL);
    else if (done && !(takes_offers && writes_directly(k, run, values, call, a, wanted)))
        done = compute_and_copy(k, run, values, call, a, wanted);
    for (struct held *h = a->written; done && h; h = h->next) done = bump_version(h->object);
    for (; done && made < count; made++) {
        results[made] = out ? Py_NewRef(out[made]) : as_torch_tensor(memory[made], &wanted[made]);
        done = results[made];
    }
    PyObject *result = done ? shaped_as_schema(k, m, results, count) : NULL;
    while (taken > made) release_result(memory[--taken]);
    for (int64_t i = 0; i < made; i++) Py_XDECREF(results[i]);
    return result;
}

/* NotImplemented means that nothing was done: Python must bind the arguments, or build. */
static PyObject *call_kernel(kernel *k, const request *r, const matched *m) {
    of_value values[MOST_PARAMS + 1];
    of_tensor outputs[FEW_RESULTS];
    of_entry_point run = NULL;
    buffers out = {NULL, NULL, false};
    arena a;
    arena_start(&a);
    a.gives_torch = r->gives_torch;
    of_call call;
    call.context = (of_context){k->threads, of_pool_run, &k->threads, NULL};
    call.outputs = outputs, call.output_capacity = FEW_RESULTS;
    bool is_stale = false;
    bool plain = k->latest.plan && read_arguments(k, m, values, &a) &&
                 (!k->writes_in_place || r->is_separated ||
                  written_are_apart(values, k->params, k->param_count));
    const bool has_buffers = m->buffers && (k->returned < 0 || m->buffers != m->given[k->returned]);
    PyObject *orders = NULL;
    if (plain && r->gives_torch && !has_buffers && k->returned < 0)
        plain = take_orders(k->orders, values, k->params, k->param_count, &orders);
    borrowed_program fused;
    const bool is_fused = plain && k->programs != Py_None &&
                          borrow_program(k->programs, values, k->params, k->param_count, &fused);
    if (is_fused) run = plan_program(&fused, values, k->params, k->param_count, &call, &a);
    else if (plain) run = plan(k, values, &call, &a, r->damage, &is_stale);
    if (plain && call.status == OF_OK && has_buffers)
        plain = !r->damage && take_buffers(k, &m->buffers, values, &call, &a, &out);
    for (int64_t i = 0; is_fused && run && fused.program->may_refuse && i < call.output_count; i++)
        call.outputs[i].data = NULL; /* the caller's buffers are then filled afterwards */
    /* A program has its results' strides built in, and a trimmed result changes its shape. */
    const bool is_rigid = is_fused || k->trims;
    out.are_apart &= !is_rigid;
    if (plain && call.status == OF_OK && r->gives_torch &&
        (orders || (out.arrays && !all_have_data(&call))))
        plain = k->copy && !k->trims;
    PyObject *result = NULL;
    if (is_stale && !note(r->damage, PyUnicode_FromString("the remembered plan was wrong"))) {
        result = NULL;
    } else if (!plain || call.status == OF_WRONG_BUILD) {
        PyErr_Clear();
        result = Py_NewRef(Py_NotImplemented);
    } else if (call.status == OF_OK && r->gives_torch) {
        result = deliver_to_torch(k, m, run, values, &call, &a, &out, orders,
                                  out.arrays ? out.are_apart : !is_rigid);
    } else if (call.status == OF_OK) {
        result = deliver(k, m, run, values, &call, &a, &out, r->damage);
    } else {
        result = call.status == OF_NEED_ROOM ? PyErr_NoMemory() : refuse(k, &call);
    }
    Py_XDECREF(orders);
    if (!result && PyErr_ExceptionMatches(PyExc_MemoryError))
        PyErr_Format(op_error, "%U: the call needs more memory than is available (a limit)",
                     k->name);
    if (is_fused) return_program(&fused);
    arena_free(&a);
    return result;
}
