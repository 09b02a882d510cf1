/* PyTorch's tensors, through DLPack's C exchange API. Part of dispatch.c. Nothing of PyTorch's is
 * compiled in: Python hands over what is needed, once the caller has imported it. */

/* The layouts of DLPack 1.x. */
typedef struct {
    uint8_t code, bits;
    uint16_t lanes;
} dl_dtype;

typedef struct {
    void *data;
    int32_t device_type, device_id, rank;
    dl_dtype dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_managed {
    uint32_t major, minor;
    void *context;
    void (*release)(struct dl_managed *);
    uint64_t flags;
    dl_tensor tensor;
} dl_managed;

typedef struct dl_exchange {
    uint32_t major, minor;
    const struct dl_exchange *older;
    void *allocate, *export_managed;
    int (*import_managed)(dl_managed *, void **object);
    int (*describe)(void *object, dl_tensor *);
} dl_exchange;

enum { DL_MAJOR = 1, DL_CPU = 1, TORCH_ALIGNMENT = 64 };

static struct {
    const dl_exchange *exchange; /* NULL until `meet_torch` */
    PyTypeObject *tensor, *parameter, *dtype;
    PyObject *is_neg, *is_conj, *requires_grad, *bump_versions;
    dl_dtype dtypes[OF_DTYPE_COUNT];
} torch;

/* Any other subclass may keep its elements elsewhere. */
static inline bool is_torch_tensor(PyObject *object) {
    return Py_IS_TYPE(object, torch.tensor) || Py_IS_TYPE(object, torch.parameter);
}

static inline bool is_false(PyObject *answer) {
    Py_XDECREF(answer);
    return answer == Py_False;
}

/* False for all that is not just strided memory on the CPU. Autograd's rules on writing are left to
 * core/torch_tensors.py. */
static bool read_torch_tensor(PyObject *object, bool is_written, of_tensor *t) {
    dl_tensor given;
    if (!is_false(PyObject_CallOneArg(torch.is_neg, object)) ||
        (is_written && !is_false(PyObject_GetAttr(object, torch.requires_grad))) ||
        torch.exchange->describe(object, &given) || given.device_type != DL_CPU ||
        given.rank > OF_MAX_RANK || (given.rank && !given.strides))
        return false;
    for (t->dtype = 0; memcmp(&torch.dtypes[t->dtype], &given.dtype, sizeof given.dtype);)
        if (++t->dtype == OF_DTYPE_COUNT) return false;
    t->origin = OF_STORED, t->rank = given.rank;
    for (int d = 0; d < given.rank; d++)
        t->shape[d] = given.shape[d], t->strides[d] = given.strides[d];
    t->data = given.data ? (char *)given.data + given.byte_offset : NULL;
    /* Python gives an empty tensor an address, which kernels may add 0 to. */
    return t->data && (uintptr_t)t->data % (uintptr_t)of_item_size(t->dtype) == 0 &&
           (!of_is_complex(t->dtype) || is_false(PyObject_CallOneArg(torch.is_conj, object)));
}

static bool bump_version(PyObject *tensor) {
    PyObject *tensors = PyTuple_Pack(1, tensor);
    PyObject *none = tensors ? PyObject_CallOneArg(torch.bump_versions, tensors) : NULL;
    Py_XDECREF(tensors);
    Py_XDECREF(none);
    return none;
}

/* PyTorch may free a tensor on any thread, with or without Python's lock. */
static void release_result(dl_managed *managed) {
    if (managed->context && Py_IsInitialized()) {
        const PyGILState_STATE state = PyGILState_Ensure();
        of_block_give(managed->context);
        PyGILState_Release(state);
    }
    free(managed);
}

/* Allocates a planned result, and sets its `data`. A small one lies after its description. */
static dl_managed *new_torch_result(of_tensor *t) {
    const size_t bytes = (size_t)(of_numel(t) * of_item_size(t->dtype));
    const size_t head = sizeof(dl_managed) + 2 * (size_t)t->rank * sizeof *t->shape;
    const bool is_pooled = bytes >= POOLED_BYTES;
    dl_managed *managed = malloc(head + (is_pooled ? 0 : TORCH_ALIGNMENT + bytes));
    void *block = managed && is_pooled ? of_block_take(bytes) : NULL;
    if (!managed || (is_pooled && !block)) return free(managed), NULL;
    char *after = (char *)managed + head;
    t->data = is_pooled ? block : after + (-(uintptr_t)after & (TORCH_ALIGNMENT - 1));
    int64_t *shape = (int64_t *)(managed + 1);
    const dl_tensor tensor = {.data = t->data,
                              .device_type = DL_CPU,
                              .rank = (int32_t)t->rank,
                              .dtype = torch.dtypes[t->dtype],
                              .shape = shape,
                              .strides = shape + t->rank};
    *managed = (dl_managed){DL_MAJOR, 0, block, release_result, 0, tensor};
    return managed;
}

/* Takes `managed` over. */
static PyObject *as_torch_tensor(dl_managed *managed, const of_tensor *t) {
    for (int d = 0; d < t->rank; d++)
        managed->tensor.shape[d] = t->shape[d], managed->tensor.strides[d] = t->strides[d];
    void *object = NULL;
    return torch.exchange->import_managed(managed, &object) ? NULL : object;
}

/* meet_torch(the API's capsule, Tensor, Parameter, dtype, a function that bumps versions, a tensor
 * of each of our dtypes) */
static PyObject *meet_torch(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule, *tensor, *parameter, *dtype, *samples;
    if (!PyArg_ParseTuple(args, "OO!O!O!OO!", &capsule, &PyType_Type, &tensor, &PyType_Type,
                          &parameter, &PyType_Type, &dtype, &torch.bump_versions, &PyTuple_Type,
                          &samples))
        return NULL;
    Py_INCREF(args);
    const dl_exchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!exchange) return NULL;
    while (exchange && exchange->major != DL_MAJOR) exchange = exchange->older;
    if (!exchange || !exchange->describe) Py_RETURN_NONE;
    for (of_dtype each = 0; each < OF_DTYPE_COUNT; each++) {
        PyObject *sample = PyTuple_GetItem(samples, each);
        dl_tensor described;
        if (!sample || exchange->describe(sample, &described)) return NULL;
        torch.dtypes[each] = described.dtype;
    }
    if (!(torch.is_neg = PyObject_GetAttrString(tensor, "is_neg")) ||
        !(torch.is_conj = PyObject_GetAttrString(tensor, "is_conj")) ||
        !(torch.requires_grad = PyUnicode_InternFromString("requires_grad")))
        return NULL;
    torch.exchange = exchange, torch.dtype = (PyTypeObject *)dtype;
    torch.tensor = (PyTypeObject *)tensor, torch.parameter = (PyTypeObject *)parameter;
    Py_RETURN_NONE;
}
