/* What generated loop nests (`indexed` and `scan`) are made of: arrays, tiles and vector loops.
 * The op's file defines OF_NEST_RANK, the most dims that any of its arrays has. */
#ifndef OF_NEST_H
#define OF_NEST_H

#define OF_INTEGER OF_INT64
#include "integers.h"
#include "nest_tiles.h"
#include "reducers.h"

#ifdef OF_PORTABLE
#define OF_NEST_TUNED 0
#define OF_SLOW_PATH static inline
#define OF_USUALLY(condition) (condition)
#define OF_UNROLL_VECTORS
#else
#define OF_NEST_TUNED 1
#define OF_SLOW_PATH static __attribute__((noinline, unused))
#define OF_USUALLY(condition) __builtin_expect(condition, 1)
#ifdef __clang__
#define OF_UNROLL_VECTORS _Pragma("unroll")
#else
#define OF_UNROLL_VECTORS _Pragma("GCC unroll 8")
#endif
#endif

#ifdef __GNUC__
#define OF_MAYBE_UNUSED __attribute__((unused))
#else
#define OF_MAYBE_UNUSED
#endif

/* A tensor as one function sees it. Where that is inlined for plain operands, the dtype and the
 * last stride are constants. Offsets wrap, as those of lanes that are switched off mean nothing. */
typedef struct {
    const of_tensor *tensor;
    uintptr_t data;
    of_dtype dtype;    /* OF_ANY_DTYPE if it has no data */
    unsigned possible; /* a bit for each dtype that it may have */
    bool is_stored;    /* is known to have data, of int32 or int64 */
    uint64_t origin;   /* added to every offset */
    uint64_t passed;   /* the offset that `data` points at */
    uint64_t strides[OF_NEST_RANK];
} of_array;

/* `dtype` is OF_ANY_DTYPE unless it is known, and `is_dense` says that the last stride is 1. */
OF_INLINE of_array of_open(const of_tensor *t, int rank, unsigned possible, of_dtype dtype,
                           bool is_dense) {
    of_array a = {t, (uintptr_t)t->data, dtype, possible, false, 0, 0, {0}};
    if (dtype == OF_ANY_DTYPE && t->origin != OF_POSITION) a.dtype = t->dtype;
    OF_UNROLL_VECTORS for (int d = 0; d < rank; d++) a.strides[d] = (uint64_t)t->strides[d];
    if (is_dense) a.strides[rank - 1] = 1;
    return a;
}

/* Opens a tensor of int32 or int64. A plain one has data, so that loops need no slow path for it.
 */
OF_INLINE of_array of_open_indices(const of_tensor *t, int rank, bool is_plain, bool is_dense) {
    of_array a = of_open(t, rank, 1u << OF_INT32 | 1u << OF_INT64, OF_ANY_DTYPE, is_dense);
    a.is_stored = is_plain;
    return a;
}

/* Opens a tensor of reals with `dim` moved to the end, or its buffer if it has one. */
OF_INLINE of_array of_open_along(const of_tensor *t, const of_tensor *buffer, int rank, int dim) {
    of_array a = of_open(buffer ? buffer : t, rank, 1u << OF_COMPUTE, OF_COMPUTE, false);
    OF_UNROLL_VECTORS for (int d = dim; d < rank; d++) a.strides[d] =
        d + 1 < rank ? a.strides[d + 1] : 1;
    return a;
}

/* Whether `of_open` may be told that dtype, and that it is dense. */
static inline bool of_is_plain(const of_tensor *t, of_dtype dtype, bool is_dense) {
    if (of_absent(t)) return true;
    if (dtype != OF_ANY_DTYPE && (t->dtype != dtype || t->origin == OF_POSITION)) return false;
    return !is_dense || t->strides[t->rank - 1] == 1 || t->shape[t->rank - 1] <= 1;
}

OF_INLINE bool of_holds(const of_array *a, of_dtype dtype) {
    return OF_IS_IN(a->possible, dtype) && a->dtype == dtype;
}

OF_INLINE void *of_place(const of_array *a, uint64_t offset, of_dtype dtype) {
    return (void *)(a->data + (uintptr_t)((a->origin + offset - a->passed) * OF_SIZE_OF(dtype)));
}

/* The same array, in which the elements near `offset` are addressed from one register. gcc would
 * rather keep a register for each vector of a row, and run out of them. */
OF_INLINE of_array of_pinned(of_array a, uint64_t offset) {
#ifndef OF_PORTABLE
    if (!__builtin_constant_p(a.dtype) || a.dtype == OF_ANY_DTYPE) return a;
    a.data = (uintptr_t)of_place(&a, offset, a.dtype), a.passed = a.origin + offset;
    __asm__("" : "+r"(a.data));
#endif
    return (void)offset, a;
}

/* A worker's own part of a temporary, which holds one tile from `first` on along `dim`. */
OF_INLINE void of_take_part(of_array *a, int worker, int dim, int64_t first) {
    a->origin = (uint64_t)(worker * a->tensor->key);
    if (dim >= 0) a->origin -= (uint64_t)first * a->strides[dim];
}

/* The lanes that take part, a bit each. Nothing is read or written for the others. */
typedef uint32_t of_active;
#define OF_ALL_LANES ((of_active)((1u << OF_LANES) - 1))

OF_INLINE of_active of_first_lanes(uint64_t count) {
    return count >= OF_LANES ? OF_ALL_LANES : (1u << count) - 1;
}

/* A vector loop works on `vectors` vectors at a time, so a value in it is a small array. */
#define OF_EACH(...) OF_UNROLL_VECTORS for (int u = 0; u < vectors; u++) __VA_ARGS__
#define OF_LET(type, name, ...) \
    type name[vectors];         \
    OF_EACH(name[u] = __VA_ARGS__)
/* The index in the first lane of vector `u`. */
#define OF_LEAD(index) of_integer_add(index, u *OF_LANES)

#define OF_STEPS(condition, count, lanes, index, ...)                                          \
    for (; condition; index = of_integer_add(index, count * OF_LANES),                         \
                      the_rest -= the_rest < count * OF_LANES ? the_rest : count * OF_LANES) { \
        enum { vectors = count };                                                              \
        const of_active active = lanes;                                                        \
        (void)active;                                                                          \
        __VA_ARGS__                                                                            \
    }
#ifdef OF_PORTABLE
#define OF_WHOLE(count, index, ...)
#else
#define OF_WHOLE(count, index, ...) \
    OF_STEPS(is_plain && (the_rest >= count * OF_LANES), count, OF_ALL_LANES, index, __VA_ARGS__)
#endif
#define OF_ALONG(whole, index, start, stop, ...)                                         \
    {                                                                                    \
        int64_t index = start;                                                           \
        uint64_t the_rest = index < stop ? (uint64_t)(stop) - (uint64_t)index : 0;       \
        whole OF_STEPS(the_rest, 1, OF_LANES == 1 ? 1 : of_first_lanes(the_rest), index, \
                       __VA_ARGS__)                                                      \
    }

/* Runs the statements for each vector of a range, up to 1, 2, 4 or 8 vectors at a time if the
 * operands are plain. */
#define OF_ALONG_1(index, start, stop, ...) OF_ALONG(, index, start, stop, __VA_ARGS__)
#define OF_ALONG_2(index, start, stop, ...) \
    OF_ALONG(OF_WHOLE(2, index, __VA_ARGS__), index, start, stop, __VA_ARGS__)
#define OF_ALONG_4(index, start, stop, ...) \
    OF_ALONG(OF_WHOLE(4, index, __VA_ARGS__), index, start, stop, __VA_ARGS__)
#define OF_ALONG_8(index, start, stop, ...)                                  \
    OF_ALONG(OF_WHOLE(8, index, __VA_ARGS__) OF_WHOLE(4, index, __VA_ARGS__) \
                 OF_WHOLE(2, index, __VA_ARGS__),                            \
             index, start, stop, __VA_ARGS__)

OF_INLINE bool of_any_lane(const of_active *active, int vectors) {
    of_active any = 0;
    OF_EACH(any |= active[u]);
    return any != 0;
}

#include "nest_lanes.h"

#include "nest_memory.h"

#include "nest_access.h"

#include "nest_packed.h"

#endif
