/* Where a product's operands lie, and vector loads of those that are narrower than a real. */
#ifndef OF_GEMM_SOURCE_H
#define OF_GEMM_SOURCE_H

#include "gemm_step.h"

/* A tensor's memory. A vector load may take in more than it needs, but only from
 * `lowest` to `highest`, the offsets of the tensor's outermost elements. */
typedef struct {
    const char *data;
    of_dtype dtype;
    int64_t lowest, highest;
} gemm_source;

typedef struct {
    const gemm_source *source;
    int64_t offset, row_stride, stride, rows, columns;
} gemm_matrix;

/* Some of its columns, as rows. */
static inline gemm_matrix gemm_columns_of(const gemm_matrix *m, int64_t first, int64_t count) {
    return (gemm_matrix){m->source, m->offset + first * m->stride, m->stride, m->row_stride, count,
                         m->rows};
}

/* A block has at most so many columns. Its panels often lie a power of two apart, so packing one
 * row at a time would write to a single cache set. */
enum { GEMM_MAX_COLUMNS = 512, GEMM_PACKED_TOGETHER = 8 };

#if OF_REAL_BYTES == 4 && !defined(OF_PORTABLE) && defined(__AVX2__) && \
    (OF_VECTOR_BYTES <= 32 || defined(__AVX512F__))
/* gcc would widen bytes one at a time, and a wide vector by halves. */
#define GEMM_EXTEND(instruction, Type, to, from) \
    __asm__(instruction " %1, %0"                \
            : "=v"(to)                           \
            : "m"(*(const char (*)[sizeof(Type) * OF_LANES])(from)))
#ifdef __F16C__
#define GEMM_LOAD_FLOAT16(to, from) GEMM_EXTEND("vcvtph2ps", uint16_t, to, from)
#define GEMM_STORE_FLOAT16(to, reals) \
    __asm__("vcvtps2ph $0, %1, %0" : "=m"(*(uint16_t (*)[OF_LANES])(to)) : "v"(reals))
#endif
#elif OF_REAL_BYTES == 4 && !defined(OF_PORTABLE)
#define GEMM_EXTEND(instruction, Type, to, from)                                             \
    do {                                                                                     \
        Type __attribute__((vector_size(sizeof(Type) * OF_LANES))) narrow;                   \
        typedef int16_t shorts __attribute__((vector_size(2 * OF_LANES)));                   \
        memcpy(&narrow, from, sizeof narrow);                                                \
        if (sizeof(Type) == 2) to = __builtin_convertvector(narrow, of_mask);                \
        else to = __builtin_convertvector(__builtin_convertvector(narrow, shorts), of_mask); \
    } while (0)
#if defined(__aarch64__) && OF_VECTOR_BYTES == 16
#define GEMM_LOAD_FLOAT16(to, from)                             \
    do {                                                        \
        uint64_t halves;                                        \
        memcpy(&halves, from, sizeof halves);                   \
        __asm__("fcvtl %0.4s, %1.4h" : "=w"(to) : "w"(halves)); \
    } while (0)
#endif
#else
#define GEMM_EXTEND(instruction, Type, to, from) \
    for (int lane = 0; lane < OF_LANES; lane++)  \
    OF_LANE(to, lane) = (of_signed)((const Type *)(from))[lane]
#endif

#ifdef GEMM_LOAD_FLOAT16
#define GEMM_WIDENS_FLOAT16 GEMM_TUNED_FLOAT32
#else
#define GEMM_WIDENS_FLOAT16 0
#endif
#if OF_REAL_BYTES == 4 && !defined(OF_PORTABLE)
#define GEMM_WIDENS_BYTES 1
#else
#define GEMM_WIDENS_BYTES 0
#endif

/* X(dtype, whether `gemm_load_as` takes it in this build) */
#define GEMM_EACH_WIDENED(X)                                 \
    X(OF_BFLOAT16, GEMM_TUNED_FLOAT32 &&OF_HAS(OF_BFLOAT16)) \
    X(OF_FLOAT16, GEMM_WIDENS_FLOAT16 &&OF_HAS(OF_FLOAT16))  \
    X(OF_INT8, GEMM_WIDENS_BYTES &&OF_HAS(OF_INT8))

static inline bool gemm_widens(of_dtype dtype) {
#define GEMM_IS(each, is_taken) ((is_taken) && dtype == (each)) ||
    return GEMM_EACH_WIDENED(GEMM_IS) false;
#undef GEMM_IS
}

/* The bits of elements of 1 or 2 bytes, one to a lane. Only int8 has its sign extended. */
OF_INLINE of_mask gemm_load_bits(const of_dtype dtype, const void *from) {
    of_mask bits = {0};
    if (dtype == OF_INT8) GEMM_EXTEND("vpmovsxbd", int8_t, bits, from);
    else if (dtype == OF_UINT8) GEMM_EXTEND("vpmovzxbd", uint8_t, bits, from);
    else GEMM_EXTEND("vpmovzxwd", uint16_t, bits, from);
    return bits;
}

/* `dtype` is OF_COMPUTE, or one that is widened. */
OF_INLINE of_vec gemm_load_as(const of_dtype dtype, const void *from) {
#if GEMM_WIDENS_FLOAT16
    if (dtype == OF_FLOAT16) {
        of_vec reals;
        GEMM_LOAD_FLOAT16(reals, from);
        return reals;
    }
#endif
#if GEMM_WIDENS_BYTES
    if (dtype == OF_BFLOAT16) return (of_vec)((of_vec_bits)gemm_load_bits(dtype, from) << 16);
    if (dtype == OF_INT8) return __builtin_convertvector(gemm_load_bits(dtype, from), of_vec);
#endif
    return (void)dtype, v_load(from);
}

/* Where to load a whole vector that begins with the `count` elements at `offset`. They are copied
 * to `room` if it would pass the end of the source. */
OF_INLINE const char *gemm_padded(const gemm_source *source, const int64_t size, int64_t offset,
                                  int64_t count, of_vec *room) {
    const char *from = source->data + offset * size;
    if (offset + OF_LANES - 1 <= source->highest) return from;
    *room = v_splat(0);
    return memcpy(room, from, (size_t)(count * size));
}

#endif
