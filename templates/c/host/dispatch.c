/* The Python extension that calls generated kernels: read the arguments, plan, allocate, run.
 * runner/backends/native.py builds and drives it. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/ndarrayobject.h>

#include "blocks.h"
#include "opforge.h"
#include "pool.h"

#include "guards.h"
#include "python_values.h"

enum { MOST_PARAMS = 64, FEW_RESULTS = 4 };
/* Other Python threads may run during a call with a tensor this large. */
enum { UNLOCKED_ELEMENTS = 16384 };
#define CHECKED_BYTES 0x1p26

static PyObject *op_error, *check_fits;

typedef struct {
    PyObject *name;
    PyObject *fallback; /* the default, or NotImplemented */
    int kind;
    int options;
} param;

typedef struct {
    of_entry_point plan, run;
} build;

typedef struct {
    PyObject *description; /* owns the objects below */
    PyObject *name;
    int positional, param_count, returns_list, threads;
    param params[MOST_PARAMS];
    build builds[OF_DTYPE_COUNT];
    build latest;
} kernel;

/* Fills `given` with one borrowed object for each parameter. */
static bool match_arguments(const kernel *k, PyObject *args, PyObject *kwargs, PyObject **given) {
    const Py_ssize_t count = PyTuple_GET_SIZE(args);
    Py_ssize_t unused = PyDict_GET_SIZE(kwargs);
    if (count > k->positional) return false;
    for (int i = 0; i < k->param_count; i++) {
        if (i < count) given[i] = PyTuple_GET_ITEM(args, i);
        else if (unused && (given[i] = PyDict_GetItem(kwargs, k->params[i].name))) unused--;
        else if ((given[i] = k->params[i].fallback) == Py_NotImplemented) return false;
    }
    return unused == 0;
}

/* Leaves the status OF_WRONG_BUILD when the build that the call needs is not loaded. */
static void plan(kernel *k, const of_value *values, of_call *call, arena *a) {
    for (;;) {
        k->latest.plan(values, call);
        if (call->status == OF_WRONG_BUILD && k->builds[call->compute].plan) {
            k->latest = k->builds[call->compute];
        } else if (call->status == OF_NEED_ROOM) {
            call->output_capacity *= 8;
            call->outputs = arena_take(a, (size_t)call->output_capacity * sizeof *call->outputs);
            if (!call->outputs) return;
        } else {
            return;
        }
    }
}

static PyObject *refuse(const kernel *k, const of_call *call) {
    return PyErr_Format(op_error, "%U: %s", k->name, call->message);
}

static bool has_room(const kernel *k, const of_call *call, arena *a) {
    double bytes = (double)call->scratch_bytes;
    for (int64_t i = 0; i < call->output_count; i++) {
        const int64_t elements = of_numel(&call->outputs[i]);
        bytes += (double)(elements * of_item_size(call->outputs[i].dtype));
        a->elements = of_max(a->elements, elements);
    }
    if (bytes < CHECKED_BYTES) return true;
    PyObject *what = PyUnicode_FromFormat("%U: the call", k->name);
    PyObject *none =
        what ? PyObject_CallFunction(check_fits, "NN", PyLong_FromDouble(bytes), what) : NULL;
    Py_XDECREF(none);
    return none;
}

static bool check_memory(PyObject *damage, const of_call *call, PyObject *results, void *scratch,
                         size_t scratch_bytes) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(results); i++) {
        PyArrayObject *array = (PyArrayObject *)PyList_GET_ITEM(results, i);
        char name[32];
        snprintf(name, sizeof name, "result %zd", i);
        if (!check_guards(damage, name, PyArray_DATA(array), (size_t)PyArray_NBYTES(array),
                          poison_for(call->outputs[i].dtype)))
            return false;
    }
    return !scratch || check_guards(damage, "the scratch", scratch, scratch_bytes, NAN_POISON);
}

/* Returns the new results in a list. With a list for `damage`, their memory is guarded. */
static PyObject *run(const kernel *k, const of_value *values, of_call *call, arena *a,
                     PyObject *damage) {
    const of_entry_point entry_point = k->latest.run;
    PyObject *results = has_room(k, call, a) ? PyList_New(call->output_count) : NULL;
    for (int64_t i = 0; results && i < call->output_count; i++) {
        PyObject *array = new_array(&call->outputs[i], damage);
        if (array) PyList_SET_ITEM(results, i, array);
        else Py_CLEAR(results);
    }
    if (!results) return NULL;
    const size_t bytes = (size_t)call->scratch_bytes;
    void *scratch = !bytes ? NULL : damage ? guarded_take(bytes, NAN_POISON) : of_block_take(bytes);
    call->context.scratch = scratch;
    if (bytes && !scratch) {
        Py_DECREF(results);
        return PyErr_NoMemory();
    }
    PyThreadState *state = a->elements >= UNLOCKED_ELEMENTS ? PyEval_SaveThread() : NULL;
    entry_point(values, call);
    if (state) PyEval_RestoreThread(state);
    const bool noted = !damage || check_memory(damage, call, results, scratch, bytes);
    if (scratch) (damage ? guarded_give : of_block_give)(scratch);
    if (noted && call->status == OF_OK) return results;
    Py_DECREF(results);
    return noted ? refuse(k, call) : NULL;
}

static PyObject *shaped_as_schema(const kernel *k, PyObject *results) {
    if (k->returns_list) return Py_NewRef(results);
    if (PyList_GET_SIZE(results) == 1) return Py_NewRef(PyList_GET_ITEM(results, 0));
    return PyList_AsTuple(results);
}

/* call(args, kwargs[, damage]). NotImplemented means that Python must bind them, or build. */
static PyObject *call_kernel(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    kernel *k = PyCapsule_GetPointer(capsule, NULL);
    PyObject *damage = count == 3 && PyList_Check(args[2]) ? args[2] : NULL;
    if (count != (damage ? 3 : 2) || !PyTuple_Check(args[0]) || !PyDict_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected a tuple, a dict and perhaps a list");
    PyObject *given[MOST_PARAMS], *kept[MOST_PARAMS], *result = NULL;
    of_value values[MOST_PARAMS];
    of_tensor outputs[FEW_RESULTS];
    arena a;
    a.used = 0, a.overflow = NULL, a.elements = 0;
    bool plain = k->latest.plan && match_arguments(k, args[0], args[1], given);
    for (int i = 0; i < k->param_count; i++) {
        kept[i] = NULL;
        values[i].none = plain && given[i] == Py_None && k->params[i].options & OPTIONAL;
        plain =
            plain && (values[i].none || read_value(given[i], k->params[i].kind,
                                                   k->params[i].options, &values[i], &a, &kept[i]));
    }
    of_call call;
    call.context = (of_context){k->threads, of_pool_run, &k->threads, NULL};
    call.outputs = outputs, call.output_capacity = FEW_RESULTS;
    if (plain) plan(k, values, &call, &a);
    if (!plain || call.status == OF_WRONG_BUILD) {
        PyErr_Clear();
        result = Py_NewRef(Py_NotImplemented);
    } else if (call.status == OF_OK) {
        PyObject *results = run(k, values, &call, &a, damage);
        if (results) result = shaped_as_schema(k, results);
        Py_XDECREF(results);
    } else {
        result = call.status == OF_NEED_ROOM ? PyErr_NoMemory() : refuse(k, &call);
    }
    if (!result && PyErr_ExceptionMatches(PyExc_MemoryError))
        PyErr_Format(op_error, "%U: the call needs more memory than is available (a limit)",
                     k->name);
    for (int i = 0; i < k->param_count; i++) Py_XDECREF(kept[i]);
    arena_free(&a);
    return result;
}

static void free_kernel(PyObject *capsule) {
    kernel *k = PyCapsule_GetPointer(capsule, NULL);
    Py_DECREF(k->description);
    PyMem_Free(k);
}

/* new_kernel(name, params, positional, returns_list, threads) -> call */
static PyObject *new_kernel(PyObject *module, PyObject *args) {
    static PyMethodDef method = {"call", (PyCFunction)(void (*)(void))call_kernel, METH_FASTCALL,
                                 NULL};
    kernel k = {.description = args};
    PyObject *params;
    if (!PyArg_ParseTuple(args, "UO!ipi", &k.name, &PyTuple_Type, &params, &k.positional,
                          &k.returns_list, &k.threads))
        return NULL;
    if ((k.param_count = (int)PyTuple_GET_SIZE(params)) > MOST_PARAMS)
        return PyErr_Format(op_error, "%U has more than %d parameters (a limit)", k.name,
                            MOST_PARAMS);
    k.threads = (int)of_min(k.threads, OF_MAX_THREADS);
    for (param *p = k.params; p < k.params + k.param_count; p++)
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(params, p - k.params), "UOii", &p->name,
                              &p->fallback, &p->kind, &p->options))
            return NULL;
    kernel *copy = PyMem_Malloc(sizeof k);
    if (!copy) return PyErr_NoMemory();
    *copy = k;
    Py_INCREF(args);
    PyObject *capsule = PyCapsule_New(copy, NULL, free_kernel);
    PyObject *call = capsule ? PyCFunction_NewEx(&method, capsule, module) : NULL;
    Py_XDECREF(capsule);
    return call;
}

/* add_build(call, compute dtype, plan's address, run's address) */
static PyObject *add_build(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *call;
    unsigned char compute;
    unsigned long long plan_address, run_address;
    if (!PyArg_ParseTuple(args, "O!bKK", &PyCFunction_Type, &call, &compute, &plan_address,
                          &run_address))
        return NULL;
    kernel *k = PyCapsule_GetPointer(PyCFunction_GET_SELF(call), NULL);
    if (!k) return NULL;
    k->latest =
        (build){(of_entry_point)(uintptr_t)plan_address, (of_entry_point)(uintptr_t)run_address};
    k->builds[compute % OF_DTYPE_COUNT] = k->latest;
    Py_RETURN_NONE;
}

/* configure(the NumPy dtypes in order, OpError, check_fits) */
static PyObject *configure(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *dtypes;
    if (!PyArg_ParseTuple(args, "O!OO", &PyTuple_Type, &dtypes, &op_error, &check_fits))
        return NULL;
    Py_INCREF(args);
    for (int i = 0; i < OF_DTYPE_COUNT; i++)
        if (!(descriptors[i] = (PyArray_Descr *)PyTuple_GetItem(dtypes, i))) return NULL;
    Py_RETURN_NONE;
}

PyMODINIT_FUNC PyInit_opforge_dispatch(void) {
    static PyMethodDef methods[] = {
        {"configure", configure, METH_VARARGS, NULL},
        {"new_kernel", new_kernel, METH_VARARGS, NULL},
        {"add_build", add_build, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "opforge_dispatch", .m_size = -1,
                                 .m_methods = methods};
    import_array();
    return PyModule_Create(&module);
}
