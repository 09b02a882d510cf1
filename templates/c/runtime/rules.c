#include "rules.h"

#include <float.h>

const of_tensor of_no_tensor = {.dtype = OF_BOOL, .origin = OF_ABSENT, .rank = 1};

of_status of_evaluate(of_entry_point rules, const of_value *args, of_call *call, bool running) {
    void *const scratch = call->context.scratch;
    const int64_t planned = running ? call->scratch_bytes : 0;
    call->running = running;
#ifndef OF_EXPORTED
    call->any_layout = false;
#endif
    call->status = OF_OK;
    call->message[0] = '\0';
    call->output_count = 0;
    call->scratch_bytes = 0;
    call->compute = OF_ANY_DTYPE;
    call->reserved = planned;
    call->window_count = call->weight_count = 0;
    call->windows = NULL, call->weights = NULL;
    rules(args, call);
    call->context.scratch = scratch;
    call->scratch_bytes = running ? planned : of_add(call, call->scratch_bytes, call->reserved);
    return call->status;
}

bool of_has_scratch(of_call *call, int64_t bytes) {
    if (bytes > call->reserved) of_refuse(call, "the call needs more scratch than was planned");
    return of_ok(call);
}

void *of_reserve(of_call *call, int64_t bytes) {
    bytes = of_add(call, bytes, OF_SCRATCH_ALIGNMENT - 1) & -OF_SCRATCH_ALIGNMENT;
    if (!call->running) call->reserved = of_add(call, call->reserved, bytes);
    if (!call->running || !of_has_scratch(call, bytes) || !bytes) return NULL;
    call->reserved -= bytes;
    char *taken = call->context.scratch;
    call->context.scratch = taken + bytes;
    return taken;
}

/* Numbers */

int64_t of_overflow(of_call *call) {
    of_refuse(call, "a size or an integer overflows 64 bits (a limit)");
    return 0;
}

int64_t of_multiply(of_call *call, int64_t a, int64_t b) {
    uint64_t x = a < 0 ? -(uint64_t)a : (uint64_t)a, y = b < 0 ? -(uint64_t)b : (uint64_t)b;
    uint64_t limit = (uint64_t)INT64_MAX + ((a < 0) != (b < 0));
    return (x | y) >> 31 && x && y > limit / x ? of_overflow(call) : a * b;
}

static bool can_divide(of_call *call, int64_t divisor) {
    if (divisor == 0) of_refuse(call, "a rule divides by zero");
    return divisor != 0;
}

int64_t of_floor_divide(of_call *call, int64_t a, int64_t b) {
    if (!can_divide(call, b)) return 0;
    return b == -1 ? of_subtract(call, 0, a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

int64_t of_modulo(of_call *call, int64_t a, int64_t b) {
    if (!can_divide(call, b) || b == -1) return 0;
    return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

int64_t of_truncate(of_call *call, of_scalar value) {
    if (value.dtype != OF_FLOAT64) return value.integer;
    return value.real >= -0x1p63 && value.real < 0x1p63 ? (int64_t)value.real : of_overflow(call);
}

int64_t of_ceil(of_call *call, double value) {
    return of_truncate(call, of_float_scalar(ceil(value)));
}

int64_t of_floor(of_call *call, double value) {
    return of_truncate(call, of_float_scalar(floor(value)));
}

double of_times(double a, double b) { return a * b; }

of_scalar of_negate_scalar(of_scalar value) {
    if (value.dtype == OF_FLOAT64) return of_float_scalar(-value.real);
    return of_int_scalar(value.integer == INT64_MIN ? INT64_MIN : -value.integer);
}

/* dtypes */

bool of_can_cast(of_dtype source, of_dtype target) {
    return of_category(source) <= of_category(target);
}

#define IS(each) ((OF_HAS(each) || !OF_IS_IN(OF_SET_FLOAT8, each)) && dtype == each)
#define LARGEST(each, name, Bits, value) IS(each) ? value:
/* 0 where every integer fits. */
#define LARGEST_INTEGER(each, name, Bits, value) IS(each) ? (int64_t)(value < 0x1p63 ? value : 0):

/* Sizes are compared as bits, since a processor with no doubles would need a library for it. */
static bool fits_float(of_scalar value, of_dtype dtype) {
    if (value.dtype != OF_FLOAT64) {
        const int64_t high =
            OF_EACH_NARROW_FLOAT(LARGEST_INTEGER) OF_EACH_FLOAT8(LARGEST_INTEGER) 0;
        return !high || (-high <= value.integer && value.integer <= high);
    }
    const double largest = OF_EACH_NARROW_FLOAT(LARGEST) OF_EACH_FLOAT8(LARGEST) FLT_MAX;
    uint64_t size, limit;
    memcpy(&size, &value.real, sizeof size), memcpy(&limit, &largest, sizeof limit);
    return dtype == OF_FLOAT64 || size << 1 <= limit << 1 || size << 1 >> 53 == 0x7ff;
}

bool of_fits(of_scalar value, of_dtype dtype) {
    const bool has_integers = OF_DTYPES & (OF_SET_UNSIGNED | OF_SET_SIGNED);
    if (of_is_float(dtype)) return fits_float(value, dtype);
    if (dtype == OF_BOOL || !has_integers) return true;
    const double real = value.real;
    const bool is_signed = OF_IS_IN(OF_SET_SIGNED, dtype);
    const int64_t high = INT64_MAX >> (63 + is_signed - 8 * of_item_size(dtype));
    const int64_t low = is_signed ? -high - 1 : 0;
    if (value.dtype == OF_FLOAT64)
        return (double)low <= real && real <= (double)high && real < 0x1p63;
    /* PyTorch lets a negative integer wrap into uint8. */
    return (low ? low : -high) <= value.integer && value.integer <= high;
}

int of_tensor_vote(const of_tensor *t) {
    return of_vote(of_dtype_of(t), t->origin == OF_NUMBER ? 0 : t->rank ? 2 : 1);
}

#define PROMOTE(a, b, result) \
    if (high - low == b - a && of_elected(low) == a) return high - b + result;

int of_join_votes(int a, int b) {
    const int low = a < b ? a : b, high = a < b ? b : a;
    OF_EACH_PROMOTION(PROMOTE)
    return high;
}

/* Lists */

of_ints of_sublist(of_ints list, int64_t start, int64_t stop) {
    return start < stop ? (of_ints){list.items + start, stop - start} : OF_NO_INTS;
}

bool of_same_ints(of_ints a, of_ints b) {
    bool same = a.count == b.count;
    for (int64_t i = 0; same && i < a.count; i++) same = a.items[i] == b.items[i];
    return same;
}

bool of_contains(of_ints list, int64_t value) {
    for (int64_t i = 0; i < list.count; i++)
        if (list.items[i] == value) return true;
    return false;
}

int64_t of_position(of_call *call, int64_t index, int64_t length) {
    if (-length <= index && index < length) return index < 0 ? index + length : index;
    of_refuse(call, "a rule reads entry %i of a list of %i", index, length);
    return 0;
}

double of_float_at(of_call *call, of_floats list, int64_t index) {
    index = of_position(call, index, list.count);
    return of_ok(call) ? list.items[index] : 0;
}

const of_tensor *of_tensor_at(of_call *call, of_tensors list, int64_t index) {
    index = of_position(call, index, list.count);
    return of_ok(call) ? &list.items[index] : &of_no_tensor;
}

void of_too_many_dims(of_call *call) {
    of_refuse(call, "a shape would have more than %i dims (a limit)", (int64_t)OF_MAX_RANK);
}

void of_push(of_call *call, of_dims *dims, int64_t value) {
    const int count = (int)dims->count;
    if (count < OF_MAX_RANK) dims->items[count] = value, dims->count = count + 1;
    else of_too_many_dims(call);
}

void of_extend(of_call *call, of_dims *dims, of_ints values) {
    for (int i = 0; i < values.count && i <= OF_MAX_RANK; i++) of_push(call, dims, values.items[i]);
}

/* A 0-d tensor counts as having one dim. */
int64_t of_axis(of_call *call, const char *name, int64_t dim, int64_t rank) {
    int64_t count = of_max(rank, 1);
    if (-count <= dim && dim < count) return dim < 0 ? dim + count : dim;
    of_refuse(call, "%s %i is out of range: it must be from %i to %i", name, dim, -count,
              count - 1);
    return 0;
}

of_dims of_axes(of_call *call, const char *name, of_ints dims, int64_t rank) {
    of_dims result = {0};
    for (int64_t i = 0; i < dims.count && of_ok(call); i++) {
        int64_t wrapped = of_axis(call, name, dims.items[i], rank);
        if (of_contains(of_list(&result), wrapped))
            of_refuse(call, "%s %l names dim %i twice", name, dims, wrapped);
        of_push(call, &result, wrapped);
    }
    return result;
}
