/* For routines that work through a tensor a piece at a time: reading and writing in any dtype,
 * and totals that do not drift. */
#ifndef OF_PIECES_H
#define OF_PIECES_H

#include "convert.h"
#include "vec.h"

enum { PIECE = 512 }; /* elements */

/* Up to PIECE elements, rounded to `through`: where they lie if possible, or else in `buffer`. */
static inline const of_real *piece_read(of_real *buffer, const of_tensor *t, of_dtype through,
                                        int64_t offset, int64_t stride, int64_t count) {
    if (t->dtype == OF_COMPUTE && through == OF_COMPUTE && stride == 1)
        return (const of_real *)t->data + offset;
    of_read(buffer, OF_COMPUTE, through, t, offset, stride, count);
    return buffer;
}

/* Where to compute a piece of a dense result, before `piece_write`. */
static inline of_real *piece_target(of_real *buffer, const of_tensor *out, int64_t offset) {
    return out->dtype == OF_COMPUTE ? (of_real *)out->data + offset : buffer;
}

static inline void piece_write(const of_tensor *out, int64_t offset, const of_real *target,
                               int64_t count) {
    if (out->dtype != OF_COMPUTE)
        of_convert(of_address(out, offset), out->dtype, 1, target, OF_COMPUTE, 1, count);
}

/* The product of the sizes after `dim`. */
static inline int64_t piece_inner(const of_tensor *t, int64_t dim) {
    int64_t inner = 1;
    while (++dim < t->rank) inner *= t->shape[dim];
    return inner;
}

/* Floats are totalled in float64. Integers wrap, and for bool adding is "or". */
#if OF_IS_FLOAT
typedef double piece_total;
OF_INLINE double piece_add(double total, of_real x) { return total + x; }
#elif OF_COMPUTE == OF_BOOL
typedef of_real piece_total;
OF_INLINE of_real piece_add(of_real total, of_real x) { return total | x; }
#else
typedef of_real piece_total;
OF_INLINE of_real piece_add(of_real total, of_real x) {
    return (of_real)((uint64_t)total + (uint64_t)x);
}
#endif

OF_INLINE piece_total piece_add_lanes(piece_total total, of_vec v) {
    for (int lane = 0; lane < OF_LANES; lane++) total = piece_add(total, OF_LANE(v, lane));
    return total;
}

/* One register of totals, and as many elements. */
#if OF_COMPUTE == OF_FLOAT32 && !defined(OF_PORTABLE)
#define PIECE_LANES (OF_LANES / 2)
typedef double piece_totals __attribute__((vector_size(OF_VECTOR_BYTES)));
typedef float piece_reals __attribute__((vector_size(OF_VECTOR_BYTES / 2)));
#define PIECE_CONVERT(value, Type) __builtin_convertvector(value, Type)
#elif OF_COMPUTE == OF_FLOAT32
#define PIECE_LANES 1
typedef double piece_totals;
typedef float piece_reals;
#define PIECE_CONVERT(value, Type) ((Type)(value))
#else
#define PIECE_LANES OF_LANES
typedef of_vec piece_totals;
typedef of_vec piece_reals;
#define PIECE_CONVERT(value, Type) (value)
#endif

OF_INLINE piece_totals piece_widen(const of_real *from) {
    piece_reals reals;
    memcpy(&reals, from, sizeof reals);
    /* gcc would convert each half by itself. */
#if PIECE_LANES == 8 && OF_COMPUTE == OF_FLOAT32 && defined(__AVX512F__) && !defined(__clang__)
    return __builtin_ia32_cvtps2pd512_mask(reals, (piece_totals){0}, -1, 4);
#elif PIECE_LANES == 4 && OF_COMPUTE == OF_FLOAT32 && defined(__AVX__) && !defined(__clang__)
    return __builtin_ia32_cvtps2pd256(reals);
#else
    return PIECE_CONVERT(reals, piece_totals);
#endif
}

OF_INLINE void piece_narrow(of_real *to, piece_totals totals) {
    const piece_reals reals = PIECE_CONVERT(totals, piece_reals);
    memcpy(to, &reals, sizeof reals);
}

OF_INLINE piece_totals piece_load(const piece_total *from) {
    piece_totals totals;
    memcpy(&totals, from, sizeof totals);
    return totals;
}

OF_INLINE void piece_store(piece_total *to, piece_totals totals) {
    memcpy(to, &totals, sizeof totals);
}

#endif
