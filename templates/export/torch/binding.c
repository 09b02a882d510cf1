/* Calls a kernel on PyTorch's tensors. It reads them through Python's stable ABI, so it builds
 * without PyTorch, and one build serves every version of it. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <string.h>
#include <sys/mman.h>

#include "binding_ops.h"

enum { FEW_RESULTS = 4, STACK_BYTES = 8192 };

typedef void (*range_task)(int64_t begin, int64_t end, void *closure);
static int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, range_task, void *);
static PyObject *dtypes, *allocate, *refusal;
static PyObject *data_ptr_name, *dtype_name, *is_cpu_name, *shape_name, *stride_name;

/* Memory that lasts for one call. Each block from the heap starts with the one before. */
typedef struct {
    _Alignas(max_align_t) char stack[STACK_BYTES];
    size_t used;
    void *heap;
    Py_ssize_t position; /* of the argument that is being read, or -1 */
} arena;

/* Large blocks come fresh from the system, where a fault for each page costs more than a kernel. */
static void prefer_huge_pages(void *block, size_t bytes) {
#ifdef MADV_HUGEPAGE
    const size_t page = (size_t)2 << 20, skipped = -(uintptr_t)block % page;
    if (bytes >= 2 * page)
        madvise((char *)block + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#else
    (void)block, (void)bytes;
#endif
}

static void *take(arena *a, int64_t count, size_t size) {
    const size_t unit = sizeof(max_align_t), bytes = ((size_t)count * size / unit + 1) * unit;
    if (bytes <= STACK_BYTES - a->used) return a->stack + (a->used += bytes) - bytes;
    char *block = PyMem_Malloc(unit + bytes);
    if (!block) return PyErr_NoMemory();
    prefer_huge_pages(block, bytes);
    *(void **)block = a->heap;
    a->heap = block;
    return block + unit;
}

static void release(arena *a) {
    for (void *before; a->heap; a->heap = before) {
        before = *(void **)a->heap;
        PyMem_Free(a->heap);
    }
}

/* Takes over the reference to `cause`. */
static bool refuse(const arena *a, PyObject *cause) {
    PyObject *args = cause ? Py_BuildValue("nN", a->position, cause) : NULL;
    if (args) PyErr_SetObject(refusal, args);
    Py_XDECREF(args);
    return false;
}

/* Arguments */

/* The name of a dtype, layout, device or memory format, or else the string itself. */
static bool read_text(PyObject *object, const char **text, arena *a) {
    static const char prefix[] = "torch.";
    PyObject *shown = PyObject_Str(object);
    Py_ssize_t size = 0;
    const char *bytes = shown ? PyUnicode_AsUTF8AndSize(shown, &size) : NULL;
    char *copy = bytes ? take(a, size + 1, 1) : NULL;
    if (copy) memcpy(copy, bytes, (size_t)size + 1);
    Py_XDECREF(shown);
    if (!copy) return false;
    const bool has_prefix = !PyUnicode_Check(object) && !strncmp(copy, prefix, strlen(prefix));
    *text = copy + (has_prefix ? strlen(prefix) : 0);
    return strlen(copy) == (size_t)size || refuse(a, PyUnicode_FromString("holds a null byte"));
}

static bool read_dtype(PyObject *object, of_dtype *dtype, arena *a) {
    for (*dtype = 0; *dtype < OF_DTYPE_COUNT; ++*dtype)
        if (PyTuple_GetItem(dtypes, *dtype) == object) return true;
    const char *name;
    return read_text(object, &name, a) &&
           refuse(a, PyUnicode_FromFormat("is %s, which no kernel takes", name));
}

/* Takes over the reference to `tuple`, which may be NULL after an error. */
static bool read_dims(PyObject *tuple, int64_t *dims, int64_t *rank, arena *a) {
    if (!tuple) return false;
    *rank = PyTuple_Size(tuple);
    for (int64_t d = 0; d < of_min(*rank, OF_MAX_RANK); d++)
        dims[d] = PyLong_AsLongLong(PyTuple_GetItem(tuple, d));
    Py_DECREF(tuple);
    if (*rank <= OF_MAX_RANK) return !PyErr_Occurred();
    const char *format = "has %d dims, but the limit is rank %d";
    return refuse(a, PyUnicode_FromFormat(format, (int)*rank, OF_MAX_RANK));
}

static bool read_address(PyObject *tensor, void **data) {
    PyObject *address = PyObject_CallMethodObjArgs(tensor, data_ptr_name, NULL);
    if (!address) return false;
    *data = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    return *data || !PyErr_Occurred();
}

static bool read_tensor(PyObject *object, of_tensor *t, arena *a) {
    if (object == Py_None) {
        *t = (of_tensor){.origin = OF_ABSENT, .rank = 1};
        return true;
    }
    t->origin = OF_STORED;
    t->key = t->word = 0;
    PyObject *is_cpu = PyObject_GetAttr(object, is_cpu_name);
    PyObject *dtype = is_cpu ? PyObject_GetAttr(object, dtype_name) : NULL;
    const bool is_read =
        dtype && (is_cpu == Py_True || refuse(a, PyUnicode_FromString("is not on the CPU"))) &&
        read_dtype(dtype, &t->dtype, a) &&
        read_dims(PyObject_GetAttr(object, shape_name), t->shape, &t->rank, a) &&
        read_dims(PyObject_CallMethodObjArgs(object, stride_name, NULL), t->strides, &t->rank, a) &&
        read_address(object, &t->data);
    Py_XDECREF(is_cpu);
    Py_XDECREF(dtype);
    return is_read;
}

static bool read_scalar(PyObject *object, of_scalar *number, arena *a) {
    if (PyFloat_Check(object)) {
        *number = (of_scalar){OF_FLOAT64, 0, PyFloat_AsDouble(object)};
        return true;
    }
    int overflow = !PyLong_Check(object);
    const int64_t integer = overflow ? 0 : PyLong_AsLongLongAndOverflow(object, &overflow);
    *number = (of_scalar){PyBool_Check(object) ? OF_BOOL : OF_INT64, integer, 0};
    const char *format = "is %R, but must be a bool, a float, or an integer that fits int64";
    return !overflow || refuse(a, PyUnicode_FromFormat(format, object));
}

static bool read_list(PyObject *list, char kind, of_value *value, arena *a) {
    const Py_ssize_t count = PyList_Size(list);
    const size_t size = kind == 'T' ? sizeof(of_tensor) : sizeof(int64_t);
    void *items = count < 0 ? NULL : take(a, count, size);
    if (!items) return false;
    if (kind == 'I') value->as.ints = (of_ints){items, count};
    if (kind == 'F') value->as.floats = (of_floats){items, count};
    if (kind == 'T') value->as.tensors = (of_tensors){items, count};
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (kind == 'I') ((int64_t *)items)[i] = PyLong_AsLongLong(item);
        if (kind == 'F') ((double *)items)[i] = PyFloat_AsDouble(item);
        if (kind == 'T') read_tensor(item, (of_tensor *)items + i, a);
    }
    return !PyErr_Occurred();
}

/* `kind` is one of the letters in _cpu.py. */
static bool read_value(PyObject *object, char kind, of_value *value, arena *a) {
    *value = (of_value){.none = object == Py_None};
    if (kind == 't') {
        of_tensor *tensor = take(a, 1, sizeof *tensor);
        value->as.tensor = tensor;
        return tensor && read_tensor(object, tensor, a);
    }
    if (value->none) return true;
    switch (kind) {
    case 'b': value->as.flag = object == Py_True; return true;
    case 'i': value->as.integer = PyLong_AsLongLong(object); return !PyErr_Occurred();
    case 'f': value->as.real = PyFloat_AsDouble(object); return !PyErr_Occurred();
    case 'n': return read_scalar(object, &value->as.scalar, a);
    case 's': return read_text(object, &value->as.text, a);
    case 'd': return read_dtype(object, &value->as.dtype, a);
    default: return read_list(object, kind, value, a);
    }
}

/* Threads */

typedef struct {
    of_task task;
    void *closure;
    int64_t tasks, workers;
} shares;

static void run_shares(int64_t begin, int64_t end, void *closure) {
    const shares *s = closure;
    for (int64_t worker = begin; worker < end; worker++) {
        const int64_t stop = s->tasks * (worker + 1) / s->workers;
        for (int64_t index = s->tasks * worker / s->workers; index < stop; index++)
            s->task(s->closure, index, (int)worker);
    }
}

static void parallel(void *threads, of_task task, void *closure, int64_t count) {
    shares s = {task, closure, count, of_min(count, *(int *)threads)};
    torch_parallel_for(0, s.workers, 1, run_shares, &s);
}

/* Calls */

static PyObject *tuple_of(const int64_t *dims, int64_t rank) {
    PyObject *tuple = PyTuple_New(rank);
    for (int64_t d = 0; tuple && d < rank; d++) {
        PyObject *number = PyLong_FromLongLong(dims[d]);
        if (!number || PyTuple_SetItem(tuple, d, number)) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *new_results(of_call *call) {
    PyObject *results = PyTuple_New(call->output_count);
    for (int64_t i = 0; results && i < call->output_count; i++) {
        of_tensor *t = &call->outputs[i];
        PyObject *tensor =
            PyObject_CallFunction(allocate, "NNO", tuple_of(t->shape, t->rank),
                                  tuple_of(t->strides, t->rank), PyTuple_GetItem(dtypes, t->dtype));
        if (!tensor || PyTuple_SetItem(results, i, tensor) || !read_address(tensor, &t->data))
            Py_CLEAR(results);
        else prefer_huge_pages(t->data, (size_t)(of_numel(t) * of_item_size(t->dtype)));
    }
    return results;
}

/* A kernel may shorten a result's first dim. `planned` has the lengths that they had. */
static bool trim(PyObject *results, const of_call *call, const int64_t *planned) {
    for (int64_t i = 0; i < call->output_count; i++) {
        const of_tensor *t = &call->outputs[i];
        if (!t->rank || t->shape[0] == planned[i]) continue;
        PyObject *same = PyObject_CallMethod(PyTuple_GetItem(results, i), "resize_", "(N)",
                                             tuple_of(t->shape, t->rank));
        if (!same) return false;
        Py_DECREF(same);
    }
    return true;
}

static bool is_accepted(const of_call *call, const arena *a) {
    const Py_ssize_t size = (Py_ssize_t)strlen(call->message);
    return call->status == OF_OK || refuse(a, PyUnicode_DecodeUTF8(call->message, size, "replace"));
}

static PyObject *call_kernel(size_t number, const of_value *values, int threads, arena *a) {
    of_call call = {.context = {threads, parallel, &threads, NULL}, .output_capacity = FEW_RESULTS};
    for (;; call.output_capacity *= 8) {
        if (!(call.outputs = take(a, call.output_capacity, sizeof *call.outputs))) return NULL;
        if (kernels[number].plan(values, &call) != OF_NEED_ROOM) break;
    }
    if (!is_accepted(&call, a)) return NULL;
    char *scratch = take(a, call.scratch_bytes + OF_SCRATCH_ALIGNMENT, 1);
    int64_t *planned = scratch ? take(a, call.output_count + 1, sizeof *planned) : NULL;
    PyObject *results = planned ? new_results(&call) : NULL;
    if (!results) return NULL;
    call.context.scratch = scratch + -(uintptr_t)scratch % OF_SCRATCH_ALIGNMENT;
    for (int64_t i = 0; i < call.output_count; i++)
        planned[i] = call.outputs[i].rank ? call.outputs[i].shape[0] : 0;
    PyThreadState *state = PyEval_SaveThread();
    kernels[number].run(values, &call);
    PyEval_RestoreThread(state);
    if (!is_accepted(&call, a) || !trim(results, &call, planned)) Py_CLEAR(results);
    return results;
}

static PyObject *run(PyObject *module, PyObject *args) {
    (void)module;
    Py_ssize_t number;
    const char *kinds;
    PyObject *objects, *results = NULL;
    int threads;
    if (!PyArg_ParseTuple(args, "nyO!i", &number, &kinds, &PyList_Type, &objects, &threads))
        return NULL;
    const Py_ssize_t count = PyList_Size(objects);
    if ((size_t)number >= sizeof kernels / sizeof *kernels || (size_t)count != strlen(kinds))
        return PyErr_Format(PyExc_RuntimeError, "the compiled kernels are of another export");
    arena a;
    a.used = 0, a.heap = NULL;
    of_value *values = take(&a, count, sizeof *values);
    for (Py_ssize_t i = 0; values && i < count; i++) {
        a.position = i;
        if (!read_value(PyList_GetItem(objects, i), kinds[i], &values[i], &a)) values = NULL;
    }
    a.position = -1;
    if (values) results = call_kernel((size_t)number, values, threads, &a);
    release(&a);
    return results;
}

static PyObject *start(PyObject *module, PyObject *args) {
    (void)module;
    unsigned long long address;
    if (!PyArg_ParseTuple(args, "OOOK", &dtypes, &allocate, &refusal, &address)) return NULL;
    Py_INCREF(args); /* its objects are used for good */
    memcpy(&torch_parallel_for, &(uintptr_t){address}, sizeof torch_parallel_for);
    const bool has_names = (data_ptr_name = PyUnicode_InternFromString("data_ptr")) &&
                           (dtype_name = PyUnicode_InternFromString("dtype")) &&
                           (is_cpu_name = PyUnicode_InternFromString("is_cpu")) &&
                           (shape_name = PyUnicode_InternFromString("shape")) &&
                           (stride_name = PyUnicode_InternFromString("stride"));
    return has_names ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"start", start, METH_VARARGS, "start(dtypes, allocate, refusal, parallel_for)"},
    {"run", run, METH_VARARGS, "run(number, kinds, values, threads) -> results"},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_binding", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__binding(void) { return PyModule_Create(&definition); }
