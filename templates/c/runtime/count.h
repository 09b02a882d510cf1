/* For rules whose results' shapes depend on data. */
#ifndef OF_COUNT_H
#define OF_COUNT_H

#include "opforge.h"

int64_t of_count_nonzero(of_call *call, const of_tensor *t);

#endif
