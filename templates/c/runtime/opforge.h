/* The calling convention of every opforge kernel. C11 or C++11, no heap, no global state. */
#ifndef OPFORGE_H
#define OPFORGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Goes up when these types change, so that exports which disagree on them cannot be mixed. */
#define OF_CONVENTION 1

#define OF_MAX_RANK 16
#define OF_MAX_TENSORS 10000
#define OF_SCRATCH_ALIGNMENT 64

/* Dtypes are macros, so that `#if OF_COMPUTE == OF_FLOAT32` works. Their order means nothing: ask
 * OF_IS_IN for a dtype's kind. Only parameters whose type says Complex or Float8 take those. */
/* clang-format off */
/* Generated from core/dtypes.py by `make generate`. Do not edit. */
#define OF_BOOL 0
#define OF_UINT8 1
#define OF_INT8 2
#define OF_INT16 3
#define OF_INT32 4
#define OF_INT64 5
#define OF_FLOAT16 6
#define OF_BFLOAT16 7
#define OF_FLOAT32 8
#define OF_FLOAT64 9
#define OF_COMPLEX64 10
#define OF_COMPLEX128 11
#define OF_FLOAT8_E4M3FN 12
#define OF_FLOAT8_E5M2 13
#define OF_DTYPE_COUNT 14

/* Sets of dtypes, a bit each, for OF_IS_IN. */
#define OF_SET_UNSIGNED 0x2
#define OF_SET_SIGNED 0x3c
#define OF_SET_FLOATS 0x3c0
#define OF_SET_NARROW_FLOATS 0xc0
#define OF_SET_COMPLEX 0xc00
#define OF_SET_FLOAT8 0x3000
#define OF_SET_NOT_IN_NUMPY 0x3080

/* Two bits for each dtype but the complex ones: log2 of its size in bytes. */
#define OF_LOG_SIZES 0xe5e40u

/* X(dtype, name, C type of its bits, largest value). Arithmetic is in float32. */
#define OF_EACH_NARROW_FLOAT(X) \
    X(OF_FLOAT16, float16, uint16_t, 65504.0) \
    X(OF_BFLOAT16, bfloat16, uint16_t, 3.3895313892515355e+38)
#define OF_EACH_FLOAT8(X) \
    X(OF_FLOAT8_E4M3FN, float8_e4m3fn, uint8_t, 448.0) \
    X(OF_FLOAT8_E5M2, float8_e5m2, uint8_t, 57344.0)

/* X(dtype, C type, unsigned C type) */
#define OF_EACH_INTEGER(X) \
    X(OF_UINT8, uint8_t, uint8_t) \
    X(OF_INT8, int8_t, uint8_t) \
    X(OF_INT16, int16_t, uint16_t) \
    X(OF_INT32, int32_t, uint32_t) \
    X(OF_INT64, int64_t, uint64_t)

/* X(a, b, result), where two of one category do not promote to the later one, b. */
#define OF_EACH_PROMOTION(X) \
    X(OF_UINT8, OF_INT8, OF_INT16) \
    X(OF_FLOAT16, OF_BFLOAT16, OF_FLOAT32)

/* X(name, size in bytes, ScalarType of PyTorch and ExecuTorch), by of_dtype. */
#define OF_EACH_DTYPE(X) \
    X(bool, 1, Bool) \
    X(uint8, 1, Byte) \
    X(int8, 1, Char) \
    X(int16, 2, Short) \
    X(int32, 4, Int) \
    X(int64, 8, Long) \
    X(float16, 2, Half) \
    X(bfloat16, 2, BFloat16) \
    X(float32, 4, Float) \
    X(float64, 8, Double) \
    X(complex64, 8, ComplexFloat) \
    X(complex128, 16, ComplexDouble) \
    X(float8_e4m3fn, 1, Float8_e4m3fn) \
    X(float8_e5m2, 1, Float8_e5m2)
/* End of the generated part. */
/* clang-format on */

#define OF_IS_IN(set, dtype) ((set) >> (dtype) & 1)
#define OF_SIZE_OF(dtype) (1 << (OF_LOG_SIZES >> 2 * (dtype) & 3))
#define OF_ANY_DTYPE (-1)
typedef int of_dtype;

/* The dtypes that tensors can have, a bit each. An export narrows it, to leave out code. */
#ifndef OF_DTYPES
#define OF_DTYPES ((1 << OF_DTYPE_COUNT) - 1)
#endif
#define OF_HAS(dtype) OF_IS_IN(OF_DTYPES, dtype)

typedef enum {
    OF_STORED,   /* ordinary data */
    OF_NUMBER,   /* a 0-d bool, int64 or float64 that promotes as a Python number does */
    OF_POSITION, /* no data: an element follows from its offset, as `key` describes */
    OF_ABSENT    /* an optional tensor that was not given */
} of_origin;

/* `data` is aligned to the element size. Strides count elements and may be zero or negative. */
typedef struct {
    void *data;
    of_dtype dtype;
    of_origin origin;
    int64_t rank;
    int64_t shape[OF_MAX_RANK];
    int64_t strides[OF_MAX_RANK];
    /* For OF_POSITION alone. An int64 element is its offset, a bool is whether that is at most
     * `key`, and a float32 is noise with `key` as its seed. */
    int64_t key, word;
} of_tensor;

typedef struct {
    const int64_t *items;
    int64_t count;
} of_ints;

typedef struct {
    const double *items;
    int64_t count;
} of_floats;

typedef struct {
    const of_tensor *items;
    int64_t count;
} of_tensors;

/* `dtype` is OF_BOOL or OF_INT64 for `integer`, and OF_FLOAT64 for `real`. */
typedef struct {
    of_dtype dtype;
    int64_t integer;
    double real;
} of_scalar;

/* One argument. The op's schema says which member is set; a tensor that is None is also `none`. */
typedef struct {
    bool none;
    union {
        bool flag;
        int64_t integer;
        double real;
        of_scalar scalar;
        const char *text;
        of_dtype dtype;
        of_ints ints;
        of_floats floats;
        const of_tensor *tensor;
        of_tensors tensors;
    } as;
} of_value;

/* `worker` is below the context's `threads`, and no two running tasks share one. */
typedef void (*of_task)(void *closure, int64_t index, int worker);

typedef struct {
    int threads;
    /* Runs tasks 0 to count - 1 and waits for them. May be NULL when `threads` is 1. */
    void (*parallel)(void *pool, of_task task, void *closure, int64_t count);
    void *pool;
    void *scratch; /* as many bytes as `plan` asked for, aligned to OF_SCRATCH_ALIGNMENT */
} of_context;

typedef enum {
    OF_OK,
    OF_INVALID,     /* the call is refused; `message` says why; nothing has been written */
    OF_NEED_ROOM,   /* there are more results than `output_capacity` */
    OF_WRONG_BUILD, /* internal: this object was not compiled with OF_COMPUTE set to `compute` */
    OF_UNSUPPORTED  /* the call needs a dtype that was not exported; `message` says which */
} of_status;

/* The taps of one output position along one axis: `start + k * step` for k below `count`. */
typedef struct {
    int64_t start, count, step;
    double divisor;
} of_window;

/* `plan` describes the results in `outputs`. The caller sets each one's `data`, provides scratch,
 * and passes the same call to `run`. Results must not overlap the arguments. */
typedef struct {
    of_context context;
    of_tensor *outputs;
    int64_t output_capacity;
    int64_t output_count;
    int64_t scratch_bytes;
    int64_t scratch_capacity; /* exported code alone: the scratch's size, or 0 for "as planned" */
    of_dtype compute;
    bool running;
    bool any_layout; /* the kernel's own: it takes results with other strides than planned */
    of_status status;
    char message[512];
    /* The kernel's own, while it runs. */
    int64_t reserved; /* the scratch that the rules have taken; while running, what is left */
    of_window *windows;
    double *weights;
    int64_t window_count, weight_count;
} of_call;

typedef of_status (*of_entry_point)(const of_value *args, of_call *call);

#define OF_ITEM_SIZE(name, size, scalar_type) size,
static inline int64_t of_item_size(of_dtype dtype) {
    static const uint8_t sizes[] = {OF_EACH_DTYPE(OF_ITEM_SIZE)};
    return sizes[dtype];
}
#undef OF_ITEM_SIZE

static inline bool of_is_float(of_dtype dtype) {
    return OF_IS_IN(OF_SET_FLOATS | (OF_SET_FLOAT8 & OF_DTYPES), dtype);
}
static inline bool of_is_float8(of_dtype dtype) {
    return OF_IS_IN(OF_SET_FLOAT8 & OF_DTYPES, dtype);
}
static inline bool of_is_complex(of_dtype dtype) { return OF_IS_IN(OF_SET_COMPLEX, dtype); }
static inline int64_t of_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t of_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t of_ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
static inline bool of_absent(const of_tensor *t) { return t->origin == OF_ABSENT; }

static inline int64_t of_numel(const of_tensor *t) {
    int64_t count = 1;
    for (int d = 0; d < (int)t->rank; d++) count *= t->shape[d];
    return count;
}

static inline of_scalar of_bool_scalar(bool value) {
    const of_scalar scalar = {OF_BOOL, value, 0};
    return scalar;
}

static inline of_scalar of_int_scalar(int64_t value) {
    const of_scalar scalar = {OF_INT64, value, 0};
    return scalar;
}

static inline of_scalar of_float_scalar(double value) {
    const of_scalar scalar = {OF_FLOAT64, 0, value};
    return scalar;
}

/* A row-major tensor, which is how results are laid out. */
static inline of_tensor of_dense(const void *data, of_dtype dtype, int rank, const int64_t *shape) {
    of_tensor t = {(void *)(uintptr_t)data, dtype, OF_STORED, rank, {0}, {0}, 0, 0};
    uint64_t step = 1; /* a rank or a size out of bounds is left for the op to refuse */
    for (int d = rank <= OF_MAX_RANK ? rank - 1 : -1; d >= 0; d--) {
        t.shape[d] = shape[d], t.strides[d] = (int64_t)step;
        step *= (uint64_t)of_max(shape[d], 1);
    }
    return t;
}

/* None, as an entry of a list of tensors. */
static inline of_tensor of_none(void) {
    const of_tensor t = {NULL, OF_BOOL, OF_ABSENT, 1, {0}, {0}, 0, 0};
    return t;
}

/* Readies a call for one thread. It serves any number of calls, one at a time. */
static inline void of_start_call(of_call *call, void *scratch, int64_t scratch_bytes) {
    const of_context context = {1, NULL, NULL, scratch_bytes > 0 ? scratch : NULL};
    call->context = context;
    call->outputs = NULL;
    call->output_capacity = 0;
    call->scratch_bytes = 0;
    call->scratch_capacity = scratch_bytes;
    call->compute = OF_ANY_DTYPE;
}

/* The address `offset` elements after a tensor's first. */
static inline char *of_address(const of_tensor *t, int64_t offset) {
    return (char *)t->data + offset * of_item_size(t->dtype);
}

/* A thread's floating-point control registers, and their bits that change results: rounding,
 * flush-to-zero and denormals-are-zero. Traps and status flags stay the thread's own. */
#if defined(__GNUC__) && defined(__SSE__)
#define OF_FLOAT_MODE 0x0f000000e040u /* the x87 control word above MXCSR */
static inline uint64_t of_float_control(void) {
    uint32_t sse;
    uint16_t x87;
    __asm__ volatile("stmxcsr %0\n\tfnstcw %1" : "=m"(sse), "=m"(x87));
    return (uint64_t)x87 << 32 | sse;
}
static inline void of_set_float_control(uint64_t control) {
    const uint32_t sse = (uint32_t)control;
    const uint16_t x87 = (uint16_t)(control >> 32);
    __asm__ volatile("ldmxcsr %0\n\tfldcw %1" : : "m"(sse), "m"(x87) : "memory");
}
#elif defined(__GNUC__) && defined(__aarch64__)
#define OF_FLOAT_MODE 0x07c80007u /* FPCR: AHP, DN, FZ, RMode, FZ16, NEP, AH, FIZ */
static inline uint64_t of_float_control(void) {
    uint64_t control;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    return control;
}
static inline void of_set_float_control(uint64_t control) {
    __asm__ volatile("msr fpcr, %0" : : "r"(control) : "memory");
}
#else
#define OF_FLOAT_MODE 0u
static inline uint64_t of_float_control(void) { return 0; }
static inline void of_set_float_control(uint64_t control) { (void)control; }
#endif

typedef struct {
    of_task task;
    void *closure;
    uint64_t control; /* of the calling thread */
} of_lent_task;

/* The pool may be the application's, so each thread gets its own mode back. */
static inline void of_run_in_callers_mode(void *closure, int64_t index, int worker) {
    const of_lent_task *lent = (const of_lent_task *)closure;
    const uint64_t own = of_float_control(), change = (own ^ lent->control) & OF_FLOAT_MODE;
    if (change) of_set_float_control(own ^ change);
    lent->task(lent->closure, index, worker);
    if (change) of_set_float_control(own);
}

/* Workers take neighbouring tasks, so equal calls find their data in the same core's cache. */
static inline void of_parallel(const of_context *context, of_task task, void *closure,
                               int64_t count) {
    if (context->threads > 1 && count > 1) {
        of_lent_task lent = {task, closure, of_float_control()};
        context->parallel(context->pool, of_run_in_callers_mode, &lent, count);
        return;
    }
    for (int64_t index = 0; index < count; index++) task(closure, index, 0);
}

#endif
