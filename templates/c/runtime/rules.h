/* What the generated checks call. core/checks.py does the same, in the same words.
 *
 * A function that takes `call` may refuse it. Only the first refusal is kept, and every function
 * then returns something harmless, so generated code need not test after each step. */
#ifndef OF_RULES_H
#define OF_RULES_H

#include <math.h>
#include <string.h>

#include "opforge.h"

/* Storage for a list with an entry per dim. */
typedef struct {
    int64_t count;
    int64_t items[OF_MAX_RANK];
} of_dims;

#define OF_INTS(...) \
    ((of_ints){(const int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)})
#define OF_NO_INTS ((of_ints){NULL, 0})
#define OF_NO_FLOATS ((of_floats){NULL, 0})
#define OF_NO_TENSORS ((of_tensors){NULL, 0})
#define OF_CONSTANT(value) \
    (&(of_tensor){.data = &(double){value}, .dtype = OF_FLOAT64, .origin = OF_NUMBER})
#define OF_WHOLE_CONSTANT(value) \
    (&(of_tensor){.data = &(int64_t){value}, .dtype = OF_INT64, .origin = OF_NUMBER})

extern const of_tensor of_no_tensor;

static inline bool of_ok(const of_call *call) { return call->status == OF_OK; }
of_status of_evaluate(of_entry_point rules, const of_value *args, of_call *call, bool running);

/* Takes bytes from the front of the scratch. NULL while planning, and after a refusal. */
void *of_reserve(of_call *call, int64_t bytes);
/* Refuses a running call that needs more scratch than is left, as when data has changed. */
bool of_has_scratch(of_call *call, int64_t bytes);

#include "rules_messages.h"

/* Numbers. Integers are checked, and divide as Python's do. */
int64_t of_overflow(of_call *call);
static inline int64_t of_add(of_call *call, int64_t a, int64_t b) {
    const uint64_t sum = (uint64_t)a + (uint64_t)b;
    return (((uint64_t)a ^ sum) & ((uint64_t)b ^ sum)) >> 63 ? of_overflow(call) : a + b;
}
static inline int64_t of_subtract(of_call *call, int64_t a, int64_t b) {
    const uint64_t difference = (uint64_t)a - (uint64_t)b;
    return ((uint64_t)(a ^ b) & ((uint64_t)a ^ difference)) >> 63 ? of_overflow(call) : a - b;
}
int64_t of_multiply(of_call *call, int64_t a, int64_t b);
int64_t of_floor_divide(of_call *call, int64_t a, int64_t b);
int64_t of_modulo(of_call *call, int64_t a, int64_t b);
int64_t of_truncate(of_call *call, of_scalar value);
int64_t of_ceil(of_call *call, double value);
int64_t of_floor(of_call *call, double value);
of_scalar of_negate_scalar(of_scalar value);
/* Out of line, so that no compiler fuses it with an addition, as Python would not. */
double of_times(double a, double b);
static inline double of_single(double value) { return (float)value; }
static inline double of_divide(double a, double b) { return a / b; }
static inline double of_scalar_value(of_scalar value) {
    return value.dtype == OF_FLOAT64 ? value.real : (double)value.integer;
}

/* dtypes */
static inline of_dtype of_dtype_of(const of_tensor *t) {
    return t->origin == OF_NUMBER && t->dtype == OF_FLOAT64 ? OF_FLOAT32 : t->dtype;
}
bool of_can_cast(of_dtype source, of_dtype target);
bool of_fits(of_scalar value, of_dtype dtype);

/* The highest category wins; within it, tensors with dims, then 0-d tensors, then numbers. */
static inline int of_category(of_dtype dtype) { return of_is_float(dtype) ? 2 : dtype != OF_BOOL; }
static inline int of_vote(of_dtype dtype, int standing) {
    if (of_is_float8(dtype)) dtype = OF_FLOAT32;
    return (of_category(dtype) * 3 + standing) * 16 + dtype;
}
static inline int of_dtype_vote(of_dtype dtype) { return of_vote(dtype, 2); }
static inline int of_scalar_vote(of_scalar value) {
    return of_vote(value.dtype == OF_FLOAT64 ? OF_FLOAT32 : value.dtype, 0);
}
int of_tensor_vote(const of_tensor *t);
int of_join_votes(int a, int b);
static inline of_dtype of_elected(int vote) { return vote & 15; }

/* Lists */
static inline of_ints of_list(const of_dims *dims) { return (of_ints){dims->items, dims->count}; }
static inline of_ints of_shape(const of_tensor *t) { return (of_ints){t->shape, t->rank}; }
static inline int64_t of_bound(int64_t index, int64_t length) {
    return of_min(of_max(index < 0 ? index + length : index, 0), length);
}
of_ints of_sublist(of_ints list, int64_t start, int64_t stop);
bool of_same_ints(of_ints a, of_ints b);
bool of_contains(of_ints list, int64_t value);
int64_t of_position(of_call *call, int64_t index, int64_t length);
static inline int64_t of_int_at(of_call *call, of_ints list, int64_t index) {
    if ((uint64_t)index >= (uint64_t)list.count) index = of_position(call, index, list.count);
    return of_ok(call) ? list.items[index] : 0;
}
double of_float_at(of_call *call, of_floats list, int64_t index);
const of_tensor *of_tensor_at(of_call *call, of_tensors list, int64_t index);
void of_too_many_dims(of_call *call);
void of_push(of_call *call, of_dims *dims, int64_t value);
void of_extend(of_call *call, of_dims *dims, of_ints values);
int64_t of_axis(of_call *call, const char *name, int64_t dim, int64_t rank);
of_dims of_axes(of_call *call, const char *name, of_ints dims, int64_t rank);

#include "rules_data.h"
#include "rules_views.h"

#include "rules_tensors.h"

#endif
