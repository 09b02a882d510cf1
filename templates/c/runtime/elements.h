/* The elements and rows of a tensor of any dtype and strides, for a registry's own routines.
 * A position counts elements in row-major order. */
#ifndef OF_ELEMENTS_H
#define OF_ELEMENTS_H

#include "convert.h"
#include "rules.h"
#include "vec.h"

static inline int64_t of_offset_at(const of_tensor *t, int64_t position) {
    int64_t offset = 0;
    for (int64_t d = t->rank - 1; d > 0; position /= t->shape[d--])
        offset += position % t->shape[d] * t->strides[d];
    return t->rank ? offset + position * t->strides[0] : 0;
}

static inline of_real of_get(const of_tensor *t, int64_t position) {
    const int64_t offset = of_offset_at(t, position);
    if (t->dtype == OF_COMPUTE && t->origin != OF_POSITION && OF_COMPUTE != OF_BOOL)
        return ((const of_real *)t->data)[offset];
    of_real value;
    of_read(&value, OF_COMPUTE, OF_COMPUTE, t, offset, 1, 1);
    return value;
}

static inline void of_set(const of_tensor *t, int64_t position, of_real value) {
    const int64_t offset = of_offset_at(t, position);
    if (t->dtype == OF_COMPUTE) {
        ((of_real *)t->data)[offset] = value;
    } else {
        of_convert(of_address(t, offset), t->dtype, 1, &value, OF_COMPUTE, 1, 1);
    }
}

static inline int64_t of_get_int(const of_tensor *t, int64_t position) {
    int64_t value;
    of_read(&value, OF_INT64, OF_INT64, t, of_offset_at(t, position), 1, 1);
    return value;
}

static inline void of_set_int(const of_tensor *t, int64_t position, int64_t value) {
    of_convert(of_address(t, of_offset_at(t, position)), t->dtype, 1, &value, OF_INT64, 1, 1);
}

static inline int64_t of_row_stride(const of_tensor *t) {
    return t->rank ? t->strides[t->rank - 1] : 1;
}

/* `count` elements along the last dim, side by side: the tensor's own memory where they lie so,
 * and otherwise `spare`, which is filled. */
static inline const of_real *of_get_row(const of_tensor *t, int64_t position, int64_t count,
                                        of_real *spare) {
    if (count <= 0) return spare;
    const int64_t offset = of_offset_at(t, position), stride = of_row_stride(t);
    if (t->dtype == OF_COMPUTE && t->origin != OF_POSITION && OF_COMPUTE != OF_BOOL && stride == 1)
        return (const of_real *)t->data + offset;
    of_read(spare, OF_COMPUTE, OF_COMPUTE, t, offset, stride, count);
    return spare;
}

static inline void of_set_row(const of_tensor *t, int64_t position, int64_t count,
                              const of_real *values) {
    if (count <= 0) return;
    char *first = of_address(t, of_offset_at(t, position));
    of_convert(first, t->dtype, of_row_stride(t), values, OF_COMPUTE, 1, count);
}

/* Generated code calls this with what a routine returns, for each result under `trim`. */
static inline void of_trim(of_call *call, of_tensor *result, int64_t length) {
    if (length < 0 || length > result->shape[0]) {
        of_refuse(call, "its routine returned the length %i, but had room for %i", length,
                  result->shape[0]);
    } else {
        result->shape[0] = length;
    }
}

#endif
