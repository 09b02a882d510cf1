/* Maps embedding indices through a table, in place, and counts how often each row is used.
 * OF_COMPUTE is the dtype of `values`. Features that share a table run in order on one thread, so
 * the float additions to a row always come in the same order. */
#ifndef OF_REMAP_H
#define OF_REMAP_H

#include "vec.h"

enum {
    REMAP_GROUPS = 64,          /* tasks, at most; a table belongs to one of them */
    REMAP_DENSE_RATIO = 16,     /* a table with more rows per index than this is hashed */
    REMAP_STREAM_RATIO = 4,     /* with more rows per index than this, most lines go unused */
    REMAP_BYTES_PER_INDEX = 64, /* the most scratch that either way of counting needs */
    REMAP_AHEAD = 256,          /* how many indices ahead a row is asked for */
    REMAP_NEAR = 64,            /* the same, where the rows must then stay in the first cache */
    REMAP_SAMPLES = 256,
    REMAP_ROWS_PER_LINE = 8,
    REMAP_THREADED_INDICES = 8192
};

#ifdef OF_PORTABLE
#define REMAP_PREFETCH(address) ((void)(address))
#else
#define REMAP_PREFETCH(address) __builtin_prefetch(address)
#endif

/* A 1-D run of int32 or int64 indices. */
typedef struct {
    const void *data;
    int64_t stride, count;
    bool wide;
} remap_indices;

typedef struct {
    int64_t row, count; /* the slot is free while `count` is 0 */
} remap_slot;

typedef struct {
    of_real *values;
    const int64_t *address;
    float *util;
    int64_t length, rows, value_stride, address_stride, util_stride;
    remap_indices counted; /* empty when the call does not update */
} remap_feature;

typedef struct {
    const of_tensor *values, *buffer_idx, *feature_lengths, *feature_offsets;
    const of_tensor *address_lookup, *row_util, *buffer_offsets;
    of_tensors full;
    bool update;
    int64_t first[REMAP_GROUPS], *next; /* each group's features, linked in order; -1 ends */
    char *counters;
    int64_t worker_bytes; /* each worker's share of `counters`, or 0 to go by `group_offset` */
    int64_t group_offset[REMAP_GROUPS];
} remap_job;

static inline int64_t remap_index(remap_indices indices, int64_t i) {
    if (indices.wide) return ((const int64_t *)indices.data)[i * indices.stride];
    return ((const int32_t *)indices.data)[i * indices.stride];
}

static inline remap_indices remap_indices_of(const of_tensor *t) {
    return (remap_indices){t->data, t->strides[0], t->shape[0], t->dtype == OF_INT64};
}

static inline int64_t remap_item(const of_tensor *t, int64_t i) {
    return remap_index(remap_indices_of(t), i);
}

static inline int64_t remap_aligned(int64_t bytes) {
    return of_ceil_div(bytes, OF_SCRATCH_ALIGNMENT) * OF_SCRATCH_ALIGNMENT;
}

/* Only for a feature that is not empty: the entries of the others mean nothing. */
static remap_feature remap_describe(const remap_job *job, int64_t f) {
    int64_t table = remap_item(job->buffer_idx, f), base = remap_item(job->buffer_offsets, table);
    int64_t start = remap_item(job->feature_offsets, f), stride = job->values->strides[0];
    remap_feature feature = {
        .values = (of_real *)job->values->data + start * stride,
        .address = (int64_t *)job->address_lookup->data + base * job->address_lookup->strides[0],
        .util = (float *)job->row_util->data + base * job->row_util->strides[0],
        .length = remap_item(job->feature_lengths, f),
        .rows = remap_item(job->buffer_offsets, table + 1) - base,
        .value_stride = stride,
        .address_stride = job->address_lookup->strides[0],
        .util_stride = job->row_util->strides[0]};
    remap_indices own = {feature.values, stride, feature.length, OF_COMPUTE == OF_INT64};
    if (job->update)
        feature.counted = job->full.count ? remap_indices_of(&job->full.items[f]) : own;
    return feature;
}

static inline bool remap_is_dense(const remap_feature *feature) {
    int64_t count = feature->counted.count;
    return count <= INT32_MAX && feature->rows <= REMAP_DENSE_RATIO * count;
}

/* Half the counters' memory keeps them in the cache beside the table. */
static inline bool remap_is_narrow(const remap_feature *feature) {
    return feature->counted.count <= UINT16_MAX;
}

OF_INLINE void remap_tally(void *counts, bool narrow, int64_t row) {
    if (narrow) ((uint16_t *)counts)[row]++;
    else ((int32_t *)counts)[row]++;
}

/* log2 of the hash table's size: two to four slots for each row that might be used. */
static int remap_slot_bits(const remap_feature *feature) {
    int bits = 1;
    while ((int64_t)1 << (bits - 1) < of_min(feature->counted.count, feature->rows)) bits++;
    return bits;
}

static int64_t remap_counter_bytes(const remap_feature *feature) {
    if (feature->counted.count == 0) return 0;
    if (remap_is_dense(feature)) return remap_aligned(feature->rows * (int64_t)sizeof(int32_t));
    return remap_aligned((int64_t)sizeof(remap_slot) << remap_slot_bits(feature));
}

/* Returns how many rows it has done. An unused row keeps its bits, which adding 0 would not. */
static int64_t remap_add_vectors(float *util, const void *counts, bool narrow, int64_t rows) {
    int64_t row = 0;
#ifdef OF_PORTABLE
    (void)util, (void)counts, (void)narrow, (void)rows;
#else
    typedef float floats __attribute__((vector_size(OF_VECTOR_BYTES), aligned(4)));
    typedef int32_t ints __attribute__((vector_size(OF_VECTOR_BYTES), aligned(4)));
    typedef uint16_t shorts __attribute__((vector_size(OF_VECTOR_BYTES / 2), aligned(2)));
    for (; row + OF_VECTOR_BYTES / 4 <= rows; row += OF_VECTOR_BYTES / 4) {
        REMAP_PREFETCH(util + of_min(row + 2 * REMAP_AHEAD, rows));
        ints count =
            narrow
                ? __builtin_convertvector(*(const shorts *)((const uint16_t *)counts + row), ints)
                : *(const ints *)((const int32_t *)counts + row);
        ints unused = count == 0;
        floats before = *(floats *)(util + row);
        floats after = before + __builtin_convertvector(count, floats);
        *(ints *)(util + row) = (unused & (ints)before) | (~unused & (ints)after);
    }
#endif
    return row;
}

static void remap_add_counts(const remap_feature *feature, const void *counts) {
    const bool narrow = remap_is_narrow(feature);
    int64_t rows = feature->rows, stride = feature->util_stride;
    int64_t row = stride == 1 ? remap_add_vectors(feature->util, counts, narrow, rows) : 0;
    for (; row < rows; row++) {
        const int32_t count =
            narrow ? ((const uint16_t *)counts)[row] : ((const int32_t *)counts)[row];
        if (count) feature->util[row * stride] += (float)count;
    }
}

static void remap_count_hashed(const remap_feature *feature, remap_slot *slots) {
    remap_indices indices = feature->counted;
    int bits = remap_slot_bits(feature);
    uint64_t size = (uint64_t)1 << bits;
    memset(slots, 0, size * sizeof *slots);
    for (int64_t i = 0; i < indices.count; i++) {
        int64_t row = remap_index(indices, i);
        /* Two rounds, since one product piles up rows that are a Fibonacci number apart. */
        uint64_t hash = (uint64_t)row * 0x9e3779b97f4a7c15u;
        uint64_t at = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15u >> (64 - bits);
        while (slots[at].count && slots[at].row != row) at = (at + 1) & (size - 1);
        slots[at].row = row;
        slots[at].count++;
    }
    /* Packed first, so that no mispredicted branch stands between the cache misses below. */
    int64_t used = 0;
    for (uint64_t at = 0; at < size; at++) {
        remap_slot slot = slots[at];
        slots[used] = slot;
        used += slot.count != 0;
    }
    float *util = feature->util;
    int64_t stride = feature->util_stride;
    for (int64_t i = 0; i < used; i++) {
        if (i + REMAP_AHEAD < used) REMAP_PREFETCH(util + slots[i + REMAP_AHEAD].row * stride);
        util[slots[i].row * stride] += (float)slots[i].count;
    }
}

/* Whether a sample of the values says that they will touch most cache lines of their table. */
static bool remap_is_spread(const remap_feature *feature) {
    if (feature->length < 16 * REMAP_SAMPLES || feature->address_stride != 1) return false;
    if (feature->rows > REMAP_STREAM_RATIO * feature->length) return false;
    bool seen[8 * REMAP_SAMPLES] = {0};
    int repeats = 0;
    for (int64_t i = 0; i < REMAP_SAMPLES; i++) {
        size_t line = (size_t)feature->values[i * feature->value_stride] / REMAP_ROWS_PER_LINE;
        repeats += seen[line % sizeof seen];
        seen[line % sizeof seen] = true;
    }
    return repeats < REMAP_SAMPLES * 2 / 5;
}

/* Reading a table in order, as several streams, beats fetching most of it line by line. */
static void remap_warm(const remap_feature *feature) {
    const volatile int64_t *address = feature->address;
    const int64_t streams = 8, part = feature->rows / streams;
    for (int64_t row = 0; row < part; row += REMAP_ROWS_PER_LINE)
        for (int64_t stream = 0; stream < streams; stream++) (void)address[stream * part + row];
}

/* Also counts the values, given `counts`: that is nearly free while waiting for the table. */
static void remap_look_up(const remap_feature *feature, char *counts) {
    of_real *values = feature->values;
    const int64_t *address = feature->address;
    const int64_t stride = feature->value_stride, address_stride = feature->address_stride;
    const bool narrow = remap_is_narrow(feature);
    for (int64_t i = 0, length = feature->length; i < length; i++) {
        if (i + REMAP_NEAR < length) {
            const int64_t coming = values[(i + REMAP_NEAR) * stride];
            REMAP_PREFETCH(address + coming * address_stride);
            if (counts) REMAP_PREFETCH(counts + coming * (narrow ? 2 : 4));
        }
        int64_t row = values[i * stride];
        if (counts) remap_tally(counts, narrow, row);
        values[i * stride] = (of_real)address[row * address_stride];
    }
}

static void remap_one(const remap_feature *feature, bool counts_itself, void *counters) {
    if (remap_is_spread(feature)) remap_warm(feature);
    remap_indices counted = feature->counted;
    const bool narrow = remap_is_narrow(feature);
    void *counts = NULL;
    if (remap_is_dense(feature)) {
        counts = memset(counters, 0, (size_t)feature->rows * (narrow ? 2 : 4));
        for (int64_t i = 0; !counts_itself && i < counted.count; i++)
            remap_tally(counts, narrow, remap_index(counted, i));
    } else if (counted.count) {
        remap_count_hashed(feature, counters);
    }
    remap_look_up(feature, counts_itself ? counts : NULL);
    if (counts) remap_add_counts(feature, counts);
}

static void remap_group(void *closure, int64_t group, int worker) {
    const remap_job *job = closure;
    int64_t offset = job->worker_bytes ? worker * job->worker_bytes : job->group_offset[group];
    for (int64_t f = job->first[group]; f >= 0; f = job->next[f]) {
        remap_feature feature = remap_describe(job, f);
        remap_one(&feature, job->full.count == 0, job->counters + offset);
    }
}

/* Enough for every group to have counters of its own. A group needs what one of its features
 * does, and no two groups share a table, so both the indices and the rows bound the total. */
static int64_t remap_scratch(int threads, const of_tensor *values, const of_tensor *buffer_idx,
                             const of_tensor *feature_lengths, const of_tensor *feature_offsets,
                             const of_tensor *address_lookup, const of_tensor *row_util,
                             const of_tensor *buffer_offsets, of_tensors full, bool update) {
    (void)threads, (void)feature_lengths, (void)feature_offsets, (void)row_util;
    (void)buffer_offsets;
    /* Broadcast tensors can have any size. No real table is this large, and nothing overflows. */
    const int64_t most = (int64_t)1 << 55;
    int64_t links = remap_aligned(of_min(of_numel(buffer_idx), most) * (int64_t)sizeof(int64_t));
    if (!update) return links;
    int64_t indices = full.count ? 0 : of_min(of_numel(values), most);
    for (int64_t f = 0; f < full.count; f++)
        indices = of_min(indices + of_min(of_numel(&full.items[f]), most), most);
    /* Hashing never takes more than a counter per row, unless it is there for its wide counts. */
    int64_t row_bytes = indices <= INT32_MAX ? (int64_t)sizeof(int32_t) : REMAP_BYTES_PER_INDEX;
    int64_t rows = of_min(of_numel(address_lookup), most);
    return links + of_min(indices * REMAP_BYTES_PER_INDEX, rows * row_bytes) +
           REMAP_GROUPS * OF_SCRATCH_ALIGNMENT;
}

static void remap_run(const of_context *context, const of_tensor *values,
                      const of_tensor *buffer_idx, const of_tensor *feature_lengths,
                      const of_tensor *feature_offsets, const of_tensor *address_lookup,
                      const of_tensor *row_util, const of_tensor *buffer_offsets, of_tensors full,
                      bool update) {
    int64_t features = buffer_idx->shape[0];
    remap_job job = {.values = values,
                     .buffer_idx = buffer_idx,
                     .feature_lengths = feature_lengths,
                     .feature_offsets = feature_offsets,
                     .address_lookup = address_lookup,
                     .row_util = row_util,
                     .buffer_offsets = buffer_offsets,
                     .full = full,
                     .update = update,
                     .next = context->scratch,
                     .counters = (char *)context->scratch +
                                 remap_aligned(features * (int64_t)sizeof(int64_t))};

    int64_t bytes[REMAP_GROUPS] = {0}, work = 0;
    for (int group = 0; group < REMAP_GROUPS; group++) job.first[group] = -1;
    for (int64_t f = features - 1; f >= 0; f--) {
        if (remap_item(feature_lengths, f) == 0) continue;
        remap_feature feature = remap_describe(&job, f);
        int64_t group = (update ? remap_item(buffer_idx, f) : f) % REMAP_GROUPS;
        job.next[f] = job.first[group];
        job.first[group] = f;
        bytes[group] = of_max(bytes[group], remap_counter_bytes(&feature));
        work = of_min(work + of_max(feature.length, feature.counted.count), REMAP_THREADED_INDICES);
    }

    int64_t groups = 0, total_bytes = 0;
    for (int group = 0; group < REMAP_GROUPS; group++) {
        if (job.first[group] < 0) continue;
        job.first[groups] = job.first[group];
        job.group_offset[groups++] = total_bytes;
        total_bytes += bytes[group];
        job.worker_bytes = of_max(job.worker_bytes, bytes[group]);
    }
    of_context workers = *context;
    if (work < REMAP_THREADED_INDICES) workers.threads = 1;
    /* Counters that a worker reuses stay in its cache, so that is the choice when it fits. */
    if (job.worker_bytes > total_bytes / workers.threads) job.worker_bytes = 0;
    of_parallel(&workers, remap_group, &job, groups);
}

#endif
