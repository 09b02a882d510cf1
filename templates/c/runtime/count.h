/* For rules that count a tensor's elements, of any dtype. */
#ifndef OF_COUNT_H
#define OF_COUNT_H

#include "opforge.h"

int64_t of_count_nonzero(of_call *call, const of_tensor *t);
int64_t of_count_within(of_call *call, const of_tensor *t, double low, double high);

#endif
