/* Reading the data of integer arguments, in row-major order. Part of rules.h. */

int64_t of_any_item(of_call *call, const of_tensor *t, int64_t index);

/* Rules may loop over every element, so the usual case is inline. */
static inline int64_t of_item(of_call *call, const of_tensor *t, int64_t index) {
    if (t->rank == 1 && t->data && (uint64_t)index < (uint64_t)t->shape[0] && of_ok(call)) {
        if (t->dtype == OF_INT64) return ((const int64_t *)t->data)[index * t->strides[0]];
        if (t->dtype == OF_INT32) return ((const int32_t *)t->data)[index * t->strides[0]];
    }
    return of_any_item(call, t, index);
}

/* Counted from `start`; -1 when all of the elements are within [low, high]. */
int64_t of_first_outside(of_call *call, const of_tensor *t, int64_t start, int64_t stop,
                         int64_t low, int64_t high);

/* The same for the elements of a span of `table` that a span of `indices` picks. */
int64_t of_first_taken_outside(of_call *call, const of_tensor *table, int64_t table_start,
                               int64_t table_stop, const of_tensor *indices, int64_t start,
                               int64_t stop, int64_t low, int64_t high);

bool of_all_distinct(of_call *call, const of_tensor *t);

/* The lowest position that lies in two of the spans; -1 if none does. */
int64_t of_first_shared(of_call *call, const of_tensor *starts, const of_tensor *counts);
