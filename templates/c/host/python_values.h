/* Python objects as kernel arguments, and results as arrays. Part of dispatch.c.
 *
 * Only plain values are read here. For anything else a reader returns false, and
 * runner/binding.py either makes the value plain or says what is wrong with it. */

/* In the order of generator.schema.Kind. */
enum { BOOL, INT, FLOAT, SCALAR, STR, DTYPE, INTS, TENSOR, TENSORS, FLOATS };
/* What else a parameter takes, in the order of runner.backends.native._options. */
enum { OPTIONAL = 1, HOLES = 2, TRUTHS = 4, COMPLEX = 8 };

enum { ARENA_BYTES = 8192, POOLED_BYTES = 16384 };

static PyArray_Descr *descriptors[OF_DTYPE_COUNT];

/* Memory for one call: on the stack while it lasts, then in a chain of allocations. */
typedef struct {
    size_t used;
    void **overflow;
    int64_t elements; /* in the largest tensor seen */
    _Alignas(16) char bytes[ARENA_BYTES];
} arena;

static void *arena_take(arena *a, size_t bytes) {
    if (bytes <= ARENA_BYTES - a->used) return a->bytes + (a->used += bytes) - bytes;
    void **link = PyMem_Malloc(sizeof *link + bytes);
    if (!link) return NULL;
    *link = a->overflow;
    a->overflow = link;
    return link + 1;
}

static void arena_free(arena *a) {
    for (void **link = a->overflow, **next; link; link = next) {
        next = *link;
        PyMem_Free(link);
    }
}

static bool read_dtype(PyArray_Descr *descriptor, int options, of_dtype *dtype) {
    for (*dtype = options & COMPLEX ? OF_COMPLEX128 : OF_FLOAT64; *dtype >= 0; --*dtype)
        if (descriptors[*dtype]->type_num == descriptor->type_num)
            return PyArray_ISNBO(descriptor->byteorder);
    return false;
}

static bool read_integer(PyObject *object, int64_t *value) {
    int overflow = 1;
    if (PyLong_CheckExact(object)) *value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow;
}

static bool read_scalar(PyObject *object, of_scalar *scalar) {
    *scalar = (of_scalar){OF_BOOL, object == Py_True, 0};
    if (PyBool_Check(object)) return true;
    scalar->dtype = PyFloat_CheckExact(object) ? OF_FLOAT64 : OF_INT64;
    if (scalar->dtype == OF_INT64) return read_integer(object, &scalar->integer);
    scalar->real = PyFloat_AS_DOUBLE(object);
    return true;
}

static bool read_tensor(PyObject *object, int options, of_tensor *t, arena *a) {
    if (object == Py_None && options & HOLES) {
        *t = (of_tensor){.dtype = OF_BOOL, .origin = OF_ABSENT, .rank = 1};
        return true;
    }
    if (!PyArray_CheckExact(object)) {
        of_scalar *number = arena_take(a, sizeof *number);
        if (!number || !read_scalar(object, number)) return false;
        t->origin = OF_NUMBER, t->dtype = number->dtype, t->rank = 0;
        t->data = number->dtype == OF_FLOAT64 ? (void *)&number->real : &number->integer;
        if (number->dtype == OF_BOOL) *(uint8_t *)t->data = object == Py_True;
        return true;
    }
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_NDIM(array) > OF_MAX_RANK || !read_dtype(PyArray_DESCR(array), options, &t->dtype))
        return false;
    const int shift = __builtin_ctzll((unsigned long long)of_item_size(t->dtype));
    uintptr_t low_bits = (uintptr_t)PyArray_DATA(array);
    t->origin = OF_STORED, t->data = PyArray_DATA(array), t->rank = PyArray_NDIM(array);
    for (int d = 0; d < t->rank; d++) {
        t->shape[d] = PyArray_DIM(array, d);
        t->strides[d] = PyArray_STRIDE(array, d) >> shift;
        if (t->shape[d] > 1) low_bits |= (uintptr_t)PyArray_STRIDE(array, d);
    }
    a->elements = of_max(a->elements, of_numel(t));
    return of_numel(t) == 0 || !(low_bits & ((1u << shift) - 1));
}

/* `keep` takes a reference to each tensor: another thread could empty the list meanwhile. */
static bool read_list(PyObject *object, int kind, int options, of_value *value, arena *a,
                      PyObject **keep) {
    if (!PyList_CheckExact(object) && !PyTuple_CheckExact(object)) return false;
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(object);
    PyObject **items = PySequence_Fast_ITEMS(object);
    if (kind == INTS) {
        int64_t *ints = arena_take(a, (size_t)count * sizeof *ints);
        for (Py_ssize_t i = 0; ints && i < count; i++) {
            ints[i] = items[i] == Py_True;
            if (!(options & TRUTHS ? PyBool_Check(items[i]) : read_integer(items[i], &ints[i])))
                return false;
        }
        value->as.ints = (of_ints){ints, count};
        return ints;
    }
    if (kind == FLOATS) {
        double *floats = arena_take(a, (size_t)count * sizeof *floats);
        for (Py_ssize_t i = 0; floats && i < count; i++) {
            if (!PyFloat_CheckExact(items[i])) return false;
            floats[i] = PyFloat_AS_DOUBLE(items[i]);
        }
        value->as.floats = (of_floats){floats, count};
        return floats;
    }
    of_tensor *tensors =
        count > OF_MAX_TENSORS ? NULL : arena_take(a, (size_t)count * sizeof *tensors);
    if (!tensors || !(*keep = PySequence_Tuple(object))) return false;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!read_tensor(PyTuple_GET_ITEM(*keep, i), options, &tensors[i], a)) return false;
    value->as.tensors = (of_tensors){tensors, count};
    return true;
}

static bool read_value(PyObject *object, int kind, int options, of_value *value, arena *a,
                       PyObject **keep) {
    switch (kind) {
    case BOOL: value->as.flag = object == Py_True; return PyBool_Check(object);
    case INT: return read_integer(object, &value->as.integer);
    case SCALAR: return read_scalar(object, &value->as.scalar);
    case FLOAT:
        if (!PyFloat_CheckExact(object)) return false;
        value->as.real = PyFloat_AS_DOUBLE(object);
        return true;
    case STR: {
        Py_ssize_t length;
        if (!PyUnicode_CheckExact(object)) return false;
        value->as.text = PyUnicode_AsUTF8AndSize(object, &length);
        return value->as.text && strlen(value->as.text) == (size_t)length;
    }
    case DTYPE:
        return PyArray_DescrCheck(object) &&
               read_dtype((PyArray_Descr *)object, 0, &value->as.dtype);
    case TENSOR: {
        of_tensor *t = arena_take(a, sizeof *t);
        value->as.tensor = t;
        return t && read_tensor(object, options, t, a);
    }
    default: return read_list(object, kind, options, value, a, keep);
    }
}

static void give_back(PyObject *capsule) { of_block_give(PyCapsule_GetPointer(capsule, NULL)); }

static void give_back_guarded(PyObject *capsule) {
    guarded_give(PyCapsule_GetPointer(capsule, NULL));
}

/* Allocates a planned result, and sets its `data`. */
static PyObject *new_array(of_tensor *t, bool guarded) {
    const int64_t size = of_item_size(t->dtype), bytes = of_numel(t) * size;
    npy_intp shape[OF_MAX_RANK], strides[OF_MAX_RANK];
    for (int d = 0; d < t->rank; d++) shape[d] = t->shape[d], strides[d] = t->strides[d] * size;
    PyObject *owner = NULL;
    if (guarded || bytes >= POOLED_BYTES) {
        t->data = guarded ? guarded_take((size_t)bytes, poison_for(t->dtype))
                          : of_block_take((size_t)bytes);
        if (!t->data) return PyErr_NoMemory();
        if (!(owner = PyCapsule_New(t->data, NULL, guarded ? give_back_guarded : give_back))) {
            (guarded ? guarded_give : of_block_give)(t->data);
            return NULL;
        }
    }
    Py_INCREF(descriptors[t->dtype]);
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, descriptors[t->dtype], (int)t->rank, shape, strides,
                             t->data, owner ? NPY_ARRAY_WRITEABLE : 0, NULL);
    if (!array) Py_XDECREF(owner);
    else if (owner && PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) Py_CLEAR(array);
    else t->data = PyArray_DATA((PyArrayObject *)array);
    return array;
}
