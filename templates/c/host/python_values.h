/* Python objects as kernel arguments, and results as arrays. Part of dispatch.c.
 *
 * Only plain values are read here. For anything else a reader returns false, and
 * core/binding.py either makes the value plain or says what is wrong with it. */

/* In the order of generator.schema.Kind. */
enum { BOOL, INT, FLOAT, SCALAR, STR, DTYPE, INTS, TENSOR, TENSORS, FLOATS };
/* What else a parameter takes, in the order of runner.backends.native._options. */
enum {
    OPTIONAL = 1,
    HOLES = 2,
    TRUTHS = 4,
    COMPLEX = 8,
    WRITTEN = 16,
    ONE_NUMBER = 32,
    SEED = 64,
    FLOAT8 = 128
};

typedef struct {
    PyObject *name;     /* interned */
    PyObject *fallback; /* the default, or NotImplemented */
    int kind;
    int options;
} param;

enum { MOST_PARAMS = 64 };
enum { ARENA_BYTES = 8192 };

static PyArray_Descr *descriptors[OF_DTYPE_COUNT];
static PyObject *dtype_names, *dtype_for;

/* Borrowed, or NULL on an error. One from ml_dtypes costs an import, so it waits until it is met.
 */
static PyArray_Descr *descriptor_of(of_dtype dtype) {
    PyObject *name = descriptors[dtype] ? NULL : PyTuple_GetItem(dtype_names, dtype);
    if (name) descriptors[dtype] = (PyArray_Descr *)PyObject_CallOneArg(dtype_for, name);
    return descriptors[dtype];
}

/* Memory for one call: on the stack while it lasts, then in a chain of allocations. */
typedef struct {
    size_t used;
    void **overflow;
    int64_t elements; /* in the largest tensor seen */
    struct held {
        PyObject *object;
        struct held *next;
    } *held, *written; /* those are torch tensors, and are borrowed */
    bool gives_torch;  /* what is written is returned, so it must be of the results' kind */
    _Alignas(16) char bytes[ARENA_BYTES];
} arena;

static void arena_start(arena *a) {
    a->used = 0, a->overflow = NULL, a->elements = 0, a->held = a->written = NULL;
    a->gives_torch = false;
}

static void *arena_take(arena *a, size_t bytes) {
    if (bytes <= ARENA_BYTES - a->used) return a->bytes + (a->used += bytes) - bytes;
    void **link = PyMem_Malloc(sizeof *link + bytes);
    if (!link) return NULL;
    *link = a->overflow;
    a->overflow = link;
    return link + 1;
}

static void arena_free(arena *a) {
    for (struct held *h = a->held; h; h = h->next) Py_DECREF(h->object);
    for (void **link = a->overflow, **next; link; link = next) {
        next = *link;
        PyMem_Free(link);
    }
}

/* A list's items, which last as long as the arena: another thread could empty the list. */
static PyObject *const *held_items(PyObject *list, arena *a, Py_ssize_t *count) {
    struct held *h = arena_take(a, sizeof *h);
    if (!h || !(h->object = PySequence_Tuple(list))) return NULL;
    h->next = a->held, a->held = h;
    *count = PyTuple_GET_SIZE(h->object);
    return PySequence_Fast_ITEMS(h->object);
}

static inline bool takes_dtype(int options, of_dtype dtype) {
    return (options & COMPLEX || !of_is_complex(dtype)) &&
           (options & FLOAT8 || !of_is_float8(dtype));
}

static inline bool read_descriptor(PyArray_Descr *descriptor, int options, of_dtype *dtype) {
    if (PyTypeNum_ISUSERDEF(descriptor->type_num))
        for (of_dtype each = 0; each < OF_DTYPE_COUNT; each++)
            if (!descriptor_of(each)) return false;
    for (*dtype = OF_DTYPE_COUNT - 1; *dtype >= 0; --*dtype)
        if (descriptors[*dtype] && descriptors[*dtype]->type_num == descriptor->type_num)
            return PyArray_ISNBO(descriptor->byteorder) && takes_dtype(options, *dtype);
    return false;
}

static bool read_dtype(PyObject *object, int options, of_dtype *dtype) {
    const bool is_spelled = PyUnicode_CheckExact(object) || PyType_CheckExact(object) ||
                            Py_IS_TYPE(object, torch.dtype);
    PyObject *found = is_spelled ? PyObject_CallOneArg(dtype_for, object) : Py_NewRef(object);
    const bool is_read = found && PyArray_DescrCheck(found) &&
                         read_descriptor((PyArray_Descr *)found, options, dtype);
    Py_XDECREF(found);
    return is_read;
}

/* NumPy's own number types, unlike their subclasses, convert without running Python code. */
static bool read_numpy_scalar(PyObject *object, of_scalar *scalar) {
    if (!PyArray_CheckAnyScalarExact(object)) return false;
    if (PyArray_IsScalar(object, Bool)) {
        *scalar = (of_scalar){OF_BOOL, PyArrayScalar_VAL(object, Bool) != 0, 0};
    } else if (PyArray_IsScalar(object, Integer) && !PyArray_IsScalar(object, Timedelta)) {
        *scalar = (of_scalar){OF_INT64, PyLong_AsLongLong(object), 0};
    } else if (PyArray_IsScalar(object, Floating) && !PyArray_IsScalar(object, LongDouble)) {
        *scalar = (of_scalar){OF_FLOAT64, 0, PyFloat_AsDouble(object)};
    } else {
        return false;
    }
    return !PyErr_Occurred();
}

static inline bool read_scalar(PyObject *object, of_scalar *scalar) {
    int overflow = 0;
    if (PyLong_CheckExact(object))
        *scalar = (of_scalar){OF_INT64, PyLong_AsLongLongAndOverflow(object, &overflow), 0};
    else if (PyFloat_CheckExact(object))
        *scalar = (of_scalar){OF_FLOAT64, 0, PyFloat_AS_DOUBLE(object)};
    else if (PyBool_Check(object)) *scalar = (of_scalar){OF_BOOL, object == Py_True, 0};
    else return read_numpy_scalar(object, scalar);
    return !overflow;
}

/* `dtype` is OF_BOOL or OF_INT64: neither stands for the other. */
static bool read_whole(PyObject *object, of_dtype dtype, int64_t *value) {
    of_scalar scalar;
    if (!read_scalar(object, &scalar)) return false;
    *value = scalar.integer;
    return scalar.dtype == dtype;
}

static bool read_real(PyObject *object, double *value) {
    of_scalar scalar;
    if (!read_scalar(object, &scalar)) return false;
    *value = scalar.dtype == OF_FLOAT64 ? scalar.real : (double)scalar.integer;
    return scalar.dtype != OF_BOOL;
}

/* From the system, so that a forked child does not repeat its parent. */
static bool draw_seed(int64_t *seed) {
    if (getentropy(seed, sizeof *seed)) return false;
    *seed &= INT64_MAX;
    return true;
}

static bool note_written(PyObject *tensor, arena *a) {
    struct held *h = arena_take(a, sizeof *h);
    if (h) *h = (struct held){tensor, a->written}, a->written = h;
    return h;
}

static bool read_tensor(PyObject *object, int options, of_tensor *t, arena *a) {
    if (object == Py_None && options & HOLES) {
        *t = (of_tensor){.dtype = OF_BOOL, .origin = OF_ABSENT, .rank = 1};
        return true;
    }
    if (options & WRITTEN && is_torch_tensor(object) != a->gives_torch) return false;
    if (is_torch_tensor(object)) {
        if (!read_torch_tensor(object, options & WRITTEN, t)) return false;
        a->elements = of_max(a->elements, of_numel(t));
        return takes_dtype(options, t->dtype) && (!(options & WRITTEN) || note_written(object, a));
    }
    if (!PyArray_CheckExact(object)) {
        of_scalar *number = arena_take(a, sizeof *number);
        if (!number || options & WRITTEN || !read_scalar(object, number)) return false;
        t->origin = OF_NUMBER, t->dtype = number->dtype, t->rank = 0;
        t->data = number->dtype == OF_FLOAT64 ? (void *)&number->real : &number->integer;
        if (number->dtype == OF_BOOL) *(uint8_t *)t->data = number->integer != 0;
        return true;
    }
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_NDIM(array) > OF_MAX_RANK ||
        !read_descriptor(PyArray_DESCR(array), options, &t->dtype))
        return false;
    if (options & WRITTEN && !PyArray_ISWRITEABLE(array)) return false;
    const int shift = __builtin_ctzll((unsigned long long)of_item_size(t->dtype));
    int64_t elements = 1;
    uintptr_t low_bits = (uintptr_t)PyArray_DATA(array);
    t->origin = OF_STORED, t->data = PyArray_DATA(array), t->rank = PyArray_NDIM(array);
    for (int d = 0; d < t->rank; d++) {
        elements *= t->shape[d] = PyArray_DIM(array, d);
        t->strides[d] = PyArray_STRIDE(array, d) >> shift;
        if (t->shape[d] > 1) low_bits |= (uintptr_t)PyArray_STRIDE(array, d);
    }
    a->elements = of_max(a->elements, elements);
    return elements == 0 || !(low_bits & ((1u << shift) - 1));
}

static bool read_list(PyObject *object, const param *p, of_value *value, arena *a) {
    Py_ssize_t count = 1;
    PyObject *const *items = &object;
    const bool is_size = p->kind == INTS && PyTuple_Check(object); /* such as a torch.Size */
    if (PyList_CheckExact(object) || PyTuple_CheckExact(object) || is_size)
        count = PySequence_Fast_GET_SIZE(object), items = PySequence_Fast_ITEMS(object);
    else if (!(p->options & ONE_NUMBER)) return false;
    if (p->kind == INTS) {
        int64_t *ints = arena_take(a, (size_t)count * sizeof *ints);
        for (Py_ssize_t i = 0; ints && i < count; i++)
            if (!read_whole(items[i], p->options & TRUTHS ? OF_BOOL : OF_INT64, &ints[i]))
                return false;
        value->as.ints = (of_ints){ints, count};
        return ints;
    }
    if (p->kind == FLOATS) {
        double *floats = arena_take(a, (size_t)count * sizeof *floats);
        for (Py_ssize_t i = 0; floats && i < count; i++)
            if (!read_real(items[i], &floats[i])) return false;
        value->as.floats = (of_floats){floats, count};
        return floats;
    }
    if (count > OF_MAX_TENSORS || !(items = held_items(object, a, &count))) return false;
    of_tensor *tensors = arena_take(a, (size_t)count * sizeof *tensors);
    for (Py_ssize_t i = 0; tensors && i < count; i++)
        if (!read_tensor(items[i], p->options, &tensors[i], a)) return false;
    value->as.tensors = (of_tensors){tensors, count};
    return tensors;
}

static inline bool read_value(PyObject *object, const param *p, of_value *value, arena *a) {
    value->none = false;
    if (p->options & SEED && (object == Py_None || object == Py_NotImplemented))
        return draw_seed(&value->as.integer);
    if (object == Py_None && p->options & OPTIONAL) return value->none = true;
    switch (p->kind) {
    case TENSOR: {
        of_tensor *t = arena_take(a, sizeof *t);
        value->as.tensor = t;
        return t && read_tensor(object, p->options, t, a);
    }
    case BOOL: value->as.flag = object == Py_True; return PyBool_Check(object);
    case INT: return read_whole(object, OF_INT64, &value->as.integer);
    case SCALAR: return read_scalar(object, &value->as.scalar);
    case FLOAT: return read_real(object, &value->as.real);
    case DTYPE: return read_dtype(object, p->options, &value->as.dtype);
    case STR: {
        Py_ssize_t length;
        if (!PyUnicode_CheckExact(object)) return false;
        value->as.text = PyUnicode_AsUTF8AndSize(object, &length);
        return value->as.text && strlen(value->as.text) == (size_t)length;
    }
    default: return read_list(object, p, value, a);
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
    bool is_row_major = bytes > 0; /* NumPy is quicker when it may work out the strides itself */
    for (int64_t d = t->rank - 1, step = 1; d >= 0; step *= t->shape[d--]) {
        shape[d] = t->shape[d], strides[d] = t->strides[d] * size;
        is_row_major &= t->strides[d] == step;
    }
    if (!descriptor_of(t->dtype)) return NULL;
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
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, descriptors[t->dtype], (int)t->rank,
                                           shape, is_row_major ? NULL : strides, t->data,
                                           owner ? NPY_ARRAY_WRITEABLE : 0, NULL);
    if (!array) Py_XDECREF(owner);
    else if (owner && PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) Py_CLEAR(array);
    else t->data = PyArray_DATA((PyArrayObject *)array);
    return array;
}
