/* One element at a time, of a tensor of any dtype and strides, for a registry's own routines.
 * A position counts elements in row-major order. */
#ifndef OF_ELEMENTS_H
#define OF_ELEMENTS_H

#include "convert.h"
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

#endif
