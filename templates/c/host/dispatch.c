/* The Python extension that calls generated kernels. runner/backends/cpu/backend.py builds it, and
 * runner/catalog.py tells it which kernel a name means. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>
#include <sys/random.h>

#include "blocks.h"
#include "opforge.h"
#include "pool.h"

/* Each of these needs the ones before it. */
#include "guards.h"

#include "torch_tensors.h"

#include "python_values.h"

#include "overlap.h"

#include "plans.h"

#include "programs.h"

#include "dim_orders.h"

#include "kernel.h"

#include "delivery.h"

static PyObject *backend_name, *default_backend;

static kernel *kernel_of(PyObject *shortcut) {
    if (PyCFunction_Check(shortcut))
        return PyCapsule_GetPointer(PyCFunction_GET_SELF(shortcut), NULL);
    PyErr_SetString(PyExc_TypeError, "expected what new_kernel returned");
    return NULL;
}

static bool add_keyword(request *r, PyObject *name, PyObject *value) {
    if (!PyUnicode_Check(name) || r->keyword_count == MOST_PARAMS) return false;
    if (is_name(name, out_name)) r->out = value == Py_None ? NULL : value;
    else if (is_name(name, seed_name)) r->seed = value == Py_None ? NULL : value;
    else r->names[r->keyword_count] = name, r->keywords[r->keyword_count++] = value;
    return true;
}

static void start_request(request *r, PyObject *const *args, Py_ssize_t count) {
    r->args = args, r->count = count, r->keyword_count = 0;
    r->out = r->seed = r->damage = NULL;
    r->is_separated = r->gives_torch = false;
}

static bool read_request(request *r, PyObject *args, PyObject *kwargs) {
    start_request(r, PySequence_Fast_ITEMS(args), PyTuple_GET_SIZE(args));
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(kwargs, &at, &name, &value);)
        if (!add_keyword(r, name, value)) return false;
    return true;
}

/* shortcut(args, kwargs, damage=None, is_separated=False) */
static PyObject *call_shortcut(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    if (count < 2 || !PyTuple_Check(args[0]) || !PyDict_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected a tuple and a dict");
    kernel *k = PyCapsule_GetPointer(capsule, NULL);
    request r;
    if (!read_request(&r, args[0], args[1])) Py_RETURN_NOTIMPLEMENTED;
    if (count > 2 && PyList_Check(args[2])) r.damage = args[2];
    r.is_separated = count > 3 && args[3] == Py_True;
    matched m;
    if (!match_arguments(k, &r, &m)) Py_RETURN_NOTIMPLEMENTED;
    return call_kernel(k, &r, &m);
}

static PyObject *type_or_none(PyObject *object) {
    return object ? (PyObject *)Py_TYPE(object) : Py_None;
}

/* A form is how many arguments came by position, then the type of `out` and of each argument. */
static bool has_form(PyObject *form, const kernel *k, const request *r, const matched *m) {
    if (form == Py_None) return true;
    PyObject **entries = PySequence_Fast_ITEMS(form);
    bool same = PyLong_AsSsize_t(entries[0]) == r->count && entries[1] == type_or_none(m->buffers);
    for (int i = 0; same && i < k->param_count; i++)
        same = entries[2 + i] == type_or_none(m->given[i]);
    return same;
}

/* `routes` maps a backend, and then a name, to a tuple of (shortcut, form or None). */
static PyObject *follow_routes(PyObject *routes, bool gives_torch, PyObject *const *args,
                               Py_ssize_t count, PyObject *names) {
    if (count == 0 || !PyUnicode_CheckExact(args[0]) || (gives_torch && !torch.exchange))
        Py_RETURN_NOTIMPLEMENTED;
    PyObject *backend = default_backend;
    request r;
    start_request(&r, args + 1, count - 1);
    r.gives_torch = gives_torch;
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); i++) {
        PyObject *name = PyTuple_GET_ITEM(names, i);
        if (is_name(name, backend_name)) backend = args[count + i];
        else if (!add_keyword(&r, name, args[count + i])) Py_RETURN_NOTIMPLEMENTED;
    }
    PyObject *ops = PyUnicode_CheckExact(backend) ? PyDict_GetItemWithError(routes, backend) : NULL;
    PyObject *choices = ops ? PyDict_GetItemWithError(ops, args[0]) : NULL;
    if (!choices) Py_RETURN_NOTIMPLEMENTED;
    Py_INCREF(choices); /* another thread may replace it meanwhile */
    PyObject *result = Py_NewRef(Py_NotImplemented);
    for (Py_ssize_t i = 0; result == Py_NotImplemented && i < PyTuple_GET_SIZE(choices); i++) {
        PyObject *route = PyTuple_GET_ITEM(choices, i);
        kernel *k = kernel_of(PyTuple_GET_ITEM(route, 0));
        matched m;
        if (!k) Py_CLEAR(result);
        else if (match_arguments(k, &r, &m) && has_form(PyTuple_GET_ITEM(route, 1), k, &r, &m))
            Py_SETREF(result, call_kernel(k, &r, &m));
    }
    Py_DECREF(choices);
    return result;
}

static PyObject *call_by_name(PyObject *state, PyObject *const *args, Py_ssize_t count,
                              PyObject *names) {
    const bool gives_torch = PyTuple_GET_ITEM(state, 2) == Py_True;
    PyObject *result = follow_routes(PyTuple_GET_ITEM(state, 0), gives_torch, args, count, names);
    if (result != Py_NotImplemented) return result;
    Py_DECREF(result);
    return PyObject_Vectorcall(PyTuple_GET_ITEM(state, 1), args, (size_t)count, names);
}

/* new_router(routes, what to call when none of them takes a call, gives_torch) -> call */
static PyObject *new_router(PyObject *module, PyObject *args) {
    static PyMethodDef method = {"call", (PyCFunction)(void (*)(void))call_by_name,
                                 METH_FASTCALL | METH_KEYWORDS, NULL};
    PyObject *routes, *otherwise, *gives_torch;
    if (!PyArg_ParseTuple(args, "O!OO", &PyDict_Type, &routes, &otherwise, &gives_torch))
        return NULL;
    return PyCFunction_NewEx(&method, args, module);
}

static void free_kernel(PyObject *capsule) {
    kernel *k = PyCapsule_GetPointer(capsule, NULL);
    forget_plans(&k->plans);
    Py_DECREF(k->description);
    Py_DECREF(k->orders);
    PyMem_Free(k);
}

/* new_kernel(name, params, positional, returned, returns_list, shapes_read_data, trims, threads,
 * programs) */
static PyObject *new_kernel(PyObject *module, PyObject *args) {
    static PyMethodDef method = {"shortcut", (PyCFunction)(void (*)(void))call_shortcut,
                                 METH_FASTCALL, NULL};
    kernel k = {.description = args};
    PyObject *params;
    if (!PyArg_ParseTuple(args, "UO!iipppiO", &k.name, &PyTuple_Type, &params, &k.positional,
                          &k.returned, &k.returns_list, &k.shapes_read_data, &k.trims, &k.threads,
                          &k.programs))
        return NULL;
    if ((k.param_count = (int)PyTuple_GET_SIZE(params)) > MOST_PARAMS)
        return PyErr_Format(op_error, "%U has more than %d parameters (a limit)", k.name,
                            MOST_PARAMS);
    k.threads = (int)of_min(k.threads, OF_MAX_THREADS);
    for (param *p = k.params; p < k.params + k.param_count; p++) {
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(params, p - k.params), "UOii", &p->name,
                              &p->fallback, &p->kind, &p->options))
            return NULL;
        k.writes_in_place |= (p->options & WRITTEN) != 0;
    }
    if (!(k.orders = PyDict_New())) return NULL;
    kernel *copy = PyMem_Malloc(sizeof k);
    if (!copy) return Py_DecRef(k.orders), PyErr_NoMemory();
    *copy = k;
    Py_INCREF(args);
    PyObject *capsule = PyCapsule_New(copy, NULL, free_kernel);
    PyObject *call = capsule ? PyCFunction_NewEx(&method, capsule, module) : NULL;
    Py_XDECREF(capsule);
    return call;
}

/* add_build(shortcut, compute dtype, plan's address, run's address) */
static PyObject *add_build(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *shortcut;
    unsigned char dtype;
    unsigned long long plan_address, run_address;
    if (!PyArg_ParseTuple(args, "ObKK", &shortcut, &dtype, &plan_address, &run_address))
        return NULL;
    kernel *k = kernel_of(shortcut);
    if (!k) return NULL;
    k->latest =
        (build){(of_entry_point)(uintptr_t)plan_address, (of_entry_point)(uintptr_t)run_address};
    k->builds[dtype % OF_DTYPE_COUNT] = k->latest;
    Py_RETURN_NONE;
}

/* add_copier(shortcut, the address of of_copy) */
static PyObject *add_copier(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *shortcut;
    unsigned long long address;
    kernel *k = PyArg_ParseTuple(args, "OK", &shortcut, &address) ? kernel_of(shortcut) : NULL;
    if (!k) return NULL;
    k->copy = (copier)(uintptr_t)address;
    Py_RETURN_NONE;
}

/* key_of(shortcut, plain arguments by name) -> the key of their program */
static PyObject *key_of(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *shortcut, *given;
    if (!PyArg_ParseTuple(args, "OO!", &shortcut, &PyDict_Type, &given)) return NULL;
    const kernel *k = kernel_of(shortcut);
    if (!k) return NULL;
    matched m;
    of_value values[MOST_PARAMS];
    arena a;
    arena_start(&a);
    for (int i = 0; i < k->param_count; i++) m.given[i] = PyDict_GetItem(given, k->params[i].name);
    PyObject *key = read_arguments(k, &m, values, &a)
                        ? program_key(values, k->params, k->param_count)
                        : PyErr_Format(PyExc_TypeError, "the arguments are not plain");
    arena_free(&a);
    return key;
}

/* note_order(shortcut, a call's args, its kwargs, the orders of its results' dims as bytes) */
static PyObject *note_order(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *shortcut, *positional, *named, *order;
    if (!PyArg_ParseTuple(args, "OO!O!S", &shortcut, &PyTuple_Type, &positional, &PyDict_Type,
                          &named, &order))
        return NULL;
    const kernel *k = kernel_of(shortcut);
    if (!k) return NULL;
    request r;
    matched m;
    of_value values[MOST_PARAMS];
    arena a;
    arena_start(&a);
    a.gives_torch = true;
    const bool is_plain = read_request(&r, positional, named) && match_arguments(k, &r, &m) &&
                          read_arguments(k, &m, values, &a);
    PyObject *key = is_plain ? order_key(values, k->params, k->param_count) : NULL;
    arena_free(&a);
    if (PyDict_GET_SIZE(k->orders) >= MOST_ORDERS) PyDict_Clear(k->orders);
    if (key) PyDict_SetItem(k->orders, key, order);
    Py_XDECREF(key);
    PyErr_Clear(); /* such a call goes on being Python's */
    Py_RETURN_NONE;
}

/* configure(the dtypes' names in order, the dtype for a name or a type, OpError, check_fits) */
static PyObject *configure(PyObject *module, PyObject *args) {
    (void)module;
    if (!PyArg_ParseTuple(args, "O!OOO", &PyTuple_Type, &dtype_names, &dtype_for, &op_error,
                          &check_fits))
        return NULL;
    Py_INCREF(args);
    for (of_dtype dtype = 0; dtype < OF_DTYPE_COUNT; dtype++)
        if (!OF_IS_IN(OF_SET_NOT_IN_NUMPY, dtype) && !descriptor_of(dtype)) return NULL;
    Py_RETURN_NONE;
}

PyMODINIT_FUNC PyInit_opforge_dispatch(void) {
    static PyMethodDef methods[] = {
        {"configure", configure, METH_VARARGS, NULL},
        {"new_kernel", new_kernel, METH_VARARGS, NULL},
        {"new_router", new_router, METH_VARARGS, NULL},
        {"add_build", add_build, METH_VARARGS, NULL},
        {"add_copier", add_copier, METH_VARARGS, NULL},
        {"key_of", key_of, METH_VARARGS, NULL},
        {"meet_torch", meet_torch, METH_VARARGS, NULL},
        {"note_order", note_order, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "opforge_dispatch", .m_size = -1,
                                 .m_methods = methods};
    import_array();
    if (!(out_name = PyUnicode_InternFromString("out")) ||
        !(seed_name = PyUnicode_InternFromString("seed")) ||
        !(backend_name = PyUnicode_InternFromString("backend")) ||
        !(default_backend = PyUnicode_InternFromString("cpu")))
        return NULL;
    return PyModule_Create(&module);
}
