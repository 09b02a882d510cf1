/* What stands between a caller and an op's rules: is each argument well formed, of a dtype that
 * was exported, and which build of the kernel does the call need? */
#ifndef OF_ENTRY_H
#define OF_ENTRY_H

#include "rules.h"

/* A set of dtypes, and what else a parameter allows. */
#define OF_BIT(dtype) (1u << (dtype))
#define OF_MAY_BE_COMPLEX OF_BIT(OF_DTYPE_COUNT)
#define OF_IS_WRITTEN OF_BIT(OF_DTYPE_COUNT + 1)
#define OF_MAY_BE_ABSENT OF_BIT(OF_DTYPE_COUNT + 2)
#define OF_PLAN_READS_DATA OF_BIT(OF_DTYPE_COUNT + 3)
#define OF_MAY_BE_FLOAT8 OF_BIT(OF_DTYPE_COUNT + 4)

/* Each of these may refuse the call. `options` holds the dtypes that were left out. */
void of_check_call(of_call *call, bool running);
void of_check_given(of_call *call, const char *name, const of_value *value);
void of_check_tensor(of_call *call, const char *name, const of_tensor *t, unsigned options);
void of_check_tensors(of_call *call, const char *name, of_tensors list, unsigned options);
void of_check_dtype(of_call *call, const char *name, of_dtype dtype, unsigned options);
void of_check_scalar(of_call *call, const char *name, const of_scalar *scalar);
void of_check_list(of_call *call, const char *name, const void *items, int64_t count);
void of_check_truths(of_call *call, const char *name, of_ints list);
void of_check_text(of_call *call, const char *name, const char *text);

/* The `plan` or `run` of the build for `compute`, or of any build if there is none for it. */
typedef of_entry_point (*of_builds)(of_dtype compute, bool running);
of_status of_dispatch(of_builds builds, const of_value *args, of_call *call);

#endif
