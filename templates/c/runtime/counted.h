/* For kernels that move elements as bytes. */
#ifndef OF_COUNTED_H
#define OF_COUNTED_H

#include "convert.h"

typedef struct {
    of_tensor tensor;
    float element;
} of_counted;

/* A Python float counts as float32 but is held as float64, so its bytes cannot just be moved. */
static inline const of_tensor *of_as_counted(const of_tensor *t, of_counted *room) {
    if (t->origin != OF_NUMBER || t->dtype != OF_FLOAT64) return t;
    of_convert(&room->element, OF_FLOAT32, 1, t->data, OF_FLOAT64, 1, 1);
    room->tensor = *t;
    room->tensor.data = &room->element, room->tensor.dtype = OF_FLOAT32;
    return &room->tensor;
}

#endif
