/* `sum`, `max` and `ascending` of a tensor's data, in rules. */
#ifndef OF_TOTAL_H
#define OF_TOTAL_H

#include "rules.h"

enum { OF_TOTAL_GROUP = 64 };

/* Adds up leading groups of small counts, which cannot overflow, and returns how many elements
 * those were. A fixed count and no early exit let the compiler use vectors. */
#define OF_DEFINE_SMALL_TOTAL(name, Unsigned)                                           \
    static inline int64_t name(const Unsigned *values, int64_t count, int64_t *total) { \
        int64_t done = 0;                                                               \
        for (; done + OF_TOTAL_GROUP <= count; done += OF_TOTAL_GROUP) {                \
            Unsigned sum = 0, bits = 0;                                                 \
            for (int i = 0; i < OF_TOTAL_GROUP; i++)                                    \
                sum += values[done + i], bits |= values[done + i];                      \
            if (bits >> 24 || *total >> 62) break;                                      \
            *total += (int64_t)sum;                                                     \
        }                                                                               \
        return done;                                                                    \
    }
OF_DEFINE_SMALL_TOTAL(of_small_total_32, uint32_t)
OF_DEFINE_SMALL_TOTAL(of_small_total_64, uint64_t)

static inline bool of_is_dense_data(of_call *call, const of_tensor *t, of_dtype dtype) {
    return of_ok(call) && t->data && t->dtype == dtype && of_is_row_major(t);
}

static inline int64_t of_data_total(of_call *call, const of_tensor *t, int64_t start,
                                    int64_t stop) {
    int64_t total = 0, i = start;
    if (stop - start >= OF_TOTAL_GROUP && of_is_dense_data(call, t, OF_INT32))
        i += of_small_total_32((const void *)of_address(t, start), stop - start, &total);
    if (stop - start >= OF_TOTAL_GROUP && of_is_dense_data(call, t, OF_INT64))
        i += of_small_total_64((const void *)of_address(t, start), stop - start, &total);
    for (; i < stop && of_ok(call); i++) total = of_add(call, total, of_item(call, t, i));
    return total;
}

/* The same for the entries that indices pick, which are all inside the table. */
#define OF_ADD_SMALL_TAKEN(Entry, Index)                                \
    for (; i + OF_TOTAL_GROUP <= count; i += OF_TOTAL_GROUP) {          \
        const Index *picks = (const Index *)indices->data + i;          \
        Entry sum = 0, bits = 0;                                        \
        for (int k = 0; k < OF_TOTAL_GROUP; k++) {                      \
            const Entry entry = ((const Entry *)table->data)[picks[k]]; \
            sum += entry, bits |= entry;                                \
        }                                                               \
        if (bits >> 24 || total >> 62) break;                           \
        total += (int64_t)sum;                                          \
    }

static inline int64_t of_taken_total(of_call *call, const of_tensor *table,
                                     const of_tensor *indices) {
    const int64_t count = of_numel(indices);
    int64_t total = 0, i = 0;
    if (of_first_outside(call, indices, 0, count, 0, of_numel(table) - 1) < 0 &&
        of_is_dense_data(call, indices, OF_INT32)) {
        if (of_is_dense_data(call, table, OF_INT32)) OF_ADD_SMALL_TAKEN(uint32_t, int32_t)
        if (of_is_dense_data(call, table, OF_INT64)) OF_ADD_SMALL_TAKEN(uint64_t, int32_t)
    }
    for (; i < count && of_ok(call); i++)
        total = of_add(call, total, of_item(call, table, of_item(call, indices, i)));
    return total;
}

/* How many leading elements are each at most the next, in whole groups. */
#define OF_DEFINE_RISE(name, Type)                                         \
    static inline int64_t name(const Type *values, int64_t count) {        \
        int64_t done = 0;                                                  \
        for (; done + OF_TOTAL_GROUP < count; done += OF_TOTAL_GROUP) {    \
            Type falls = 0;                                                \
            for (int i = 0; i < OF_TOTAL_GROUP; i++)                       \
                falls |= -(Type)(values[done + i] > values[done + i + 1]); \
            if (falls) break;                                              \
        }                                                                  \
        return done;                                                       \
    }
OF_DEFINE_RISE(of_rise_32, int32_t)
OF_DEFINE_RISE(of_rise_64, int64_t)

static inline bool of_ascends(of_call *call, const of_tensor *t) {
    const int64_t count = of_numel(t);
    int64_t i = 0, previous = INT64_MIN;
    if (of_is_dense_data(call, t, OF_INT32)) i = of_rise_32(t->data, count);
    if (of_is_dense_data(call, t, OF_INT64)) i = of_rise_64(t->data, count);
    for (; i < count && of_ok(call); i++) {
        const int64_t current = of_item(call, t, i);
        if (current < previous) return false;
        previous = current;
    }
    return true;
}

/* INT64_MIN if it has no elements. Only a group that holds something larger is read one by one. */
static inline int64_t of_highest(of_call *call, const of_tensor *t) {
    const int64_t count = of_numel(t);
    int64_t highest = INT64_MIN;
    for (int64_t i = 0; i < count && of_ok(call);) {
        for (const int64_t end = of_min(i + 8 * OF_TOTAL_GROUP, count); i < end; i++)
            highest = of_max(highest, of_item(call, t, i));
        const int64_t within = of_first_outside(call, t, i, count, INT64_MIN, highest);
        i = within < 0 ? count : i + within;
    }
    return highest;
}

#endif
