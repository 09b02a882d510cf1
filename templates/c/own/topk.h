/* The k best elements of each row, best first. NaN is the largest, and ties go to the lower index.
 * A scan skips the vectors that cannot beat the k-th best so far. For a small k the others are
 * inserted in order. Otherwise they pile up, and the pile is sorted and cut to k when it is full,
 * which takes linear time on any input. */
#ifndef OF_TOPK_H
#define OF_TOPK_H

#include "maths_native.h"
#include "shares.h"
#include "topk_sort.h"

enum { TOPK_MOST_INSERTED = 32, TOPK_LEAST_PILE = 256 };
enum { TOPK_SHORT_WORK = 256 }; /* the most that k times a short row's length is */

typedef struct {
    const of_tensor *values, *indices, *source;
    int64_t dim, k, length, inner, rows;
    int workers;
    int64_t capacity; /* of a pile, or 0 when entries are inserted */
    bool largest;
    topk_entry *scratch;
} topk_job;

OF_INLINE of_real topk_value_of(of_bits rank) {
    of_real x;
#if OF_IS_FLOAT
    const of_bits bits = rank >= TOPK_TOP_BIT ? rank - TOPK_TOP_BIT : (of_bits)0 - rank;
#else
    const of_bits bits = OF_IS_SIGNED ? rank ^ TOPK_TOP_BIT : rank;
#endif
    memcpy(&x, &bits, sizeof x);
    return x;
}

OF_INLINE bool topk_any(of_mask m) {
#if defined(OF_PORTABLE)
    return m != 0;
#elif defined(OF_NATIVE_ANY)
    return OF_NATIVE_ANY(m) != 0;
#else
    uint64_t words[sizeof m / 8], any = 0;
    memcpy(words, &m, sizeof m);
    for (size_t i = 0; i < sizeof m / 8; i++) any |= words[i];
    return any != 0;
#endif
}

/* The first vector from `i` on that may hold something better than `bar`, or else the tail. */
static inline int64_t topk_skip(const of_real *from, int64_t i, int64_t count, of_vec bar,
                                bool largest) {
    if (largest)
        while (i + OF_LANES <= count && !topk_any(v_not(v_le(v_load(from + i), bar))))
            i += OF_LANES;
    else
        while (i + OF_LANES <= count && !topk_any(v_not(v_ge(v_load(from + i), bar))))
            i += OF_LANES;
    return i;
}

static inline void topk_admit(const topk_job *job, topk_pile *pile, topk_entry entry) {
    if (job->capacity) {
        pile->entries[pile->count++] = entry;
        if (pile->count < job->capacity) return;
        topk_sort(pile);
    } else {
        int64_t at = of_min(pile->count++, job->k - 1);
        for (; at > 0 && pile->entries[at - 1].key > entry.key; at--)
            pile->entries[at] = pile->entries[at - 1];
        pile->entries[at] = entry;
        if (pile->count < job->k) return;
    }
    pile->count = job->k;
    pile->has_bar = true;
    pile->bar = pile->entries[job->k - 1].key;
}

static void topk_scan(const topk_job *job, topk_pile *pile, int64_t offset) {
    const int64_t stride = job->source->strides[job->dim];
    const of_bits flip = job->largest ? (of_bits)-1 : 0;
    of_real buffer[PIECE];
    for (int64_t done = 0; done < job->length; done += PIECE) {
        const int64_t count = of_min(PIECE, job->length - done);
        const of_real *from =
            piece_read(buffer, job->source, OF_COMPUTE, offset + done * stride, stride, count);
        for (int64_t i = 0; i < count;) {
            if (pile->has_bar)
                i = topk_skip(from, i, count, v_splat(topk_value_of(pile->bar ^ flip)),
                              job->largest);
            for (const int64_t end = of_min(i + OF_LANES, count); i < end; i++) {
                const of_bits key = topk_rank(from[i]) ^ flip;
                if (key < pile->bar || !pile->has_bar)
                    topk_admit(job, pile, (topk_entry){key, done + i});
            }
        }
    }
    if (job->capacity && (pile->count > job->k || !pile->has_bar)) topk_sort(pile);
}

/* A short row is passed over k times, which has no branch to mispredict. A key and its index
 * share a word, and those already taken wrap around to be the largest. */
static void topk_select(const topk_job *job, topk_entry *entries, int64_t offset) {
    const of_bits flip = job->largest ? (of_bits)-1 : 0;
    of_real buffer[TOPK_SHORT_WORK];
    uint64_t words[TOPK_SHORT_WORK], next = 0;
    const of_real *from = piece_read(buffer, job->source, OF_COMPUTE, offset,
                                     job->source->strides[job->dim], job->length);
    for (int64_t i = 0; i < job->length; i++)
        words[i] = (uint64_t)(of_bits)(topk_rank(from[i]) ^ flip) << 32 | (uint64_t)i;
    for (int64_t j = 0; j < job->k; j++) {
        uint64_t least = UINT64_MAX;
        for (int64_t i = 0; i < job->length; i++)
            least = words[i] - next < least ? words[i] - next : least;
        entries[j].index = (uint32_t)(next + least);
        next += least + 1;
    }
}

static void topk_rows(const void *closure, int64_t first, int64_t end, int worker) {
    const topk_job *job = closure;
    const int64_t stride = job->source->strides[job->dim];
    topk_entry inserted[TOPK_MOST_INSERTED];
    topk_entry *entries = job->capacity ? job->scratch + 2 * worker * job->capacity : inserted;
    const bool is_short = OF_REAL_BYTES <= 4 && job->length <= TOPK_SHORT_WORK / job->k;
    for (int64_t row = first; row < end; row++) {
        topk_pile pile = {.entries = entries, .spare = entries + job->capacity};
        const int64_t offset = topk_row_offset(job->source, job->dim, row);
        if (is_short) topk_select(job, entries, offset);
        else topk_scan(job, &pile, offset);
        int64_t at = row / job->inner * job->k * job->inner + row % job->inner;
        for (int64_t i = 0; i < job->k; i++, at += job->inner) {
            const int64_t index = pile.entries[i].index;
            const char *value = of_address(job->source, offset + index * stride);
            ((int64_t *)job->indices->data)[at] = index;
            char *to = of_address(job->values, at);
            if (job->source->dtype == OF_COMPUTE) memcpy(to, value, sizeof(of_real));
            else of_convert(to, job->values->dtype, 1, value, job->source->dtype, 1, 1);
        }
    }
}

/* The results must not be empty. */
static topk_job topk_plan(int threads, const of_tensor *values, const of_tensor *indices,
                          const of_tensor *source, int64_t dim, bool largest) {
    topk_job job = {.values = values, .indices = indices, .source = source, .dim = dim};
    job.largest = largest;
    job.k = values->shape[dim];
    job.length = source->shape[dim];
    job.inner = piece_inner(values, dim);
    job.rows = of_numel(values) / job.k;
    job.workers = (int)of_min(threads, job.rows);
    /* No result of 2^50 elements can be allocated, and nothing overflows. */
    if (job.k > TOPK_MOST_INSERTED)
        job.capacity = of_min(job.length, of_max(2 * of_min(job.k, 1LL << 50), TOPK_LEAST_PILE));
    return job;
}

static int64_t topk_scratch(int threads, const of_tensor *values, const of_tensor *indices,
                            const of_tensor *source, int64_t dim, bool largest) {
    if (of_numel(values) == 0) return 0;
    const topk_job job = topk_plan(threads, values, indices, source, dim, largest);
    return of_min(job.workers * job.capacity, 1LL << 56) * 2 * (int64_t)sizeof(topk_entry);
}

static void topk_run(const of_context *context, const of_tensor *values, const of_tensor *indices,
                     const of_tensor *source, int64_t dim, bool largest) {
    if (of_numel(values) == 0) return;
    topk_job job = topk_plan(context->threads, values, indices, source, dim, largest);
    job.scratch = context->scratch;
    of_context few = *context; /* only so many have a pile */
    few.threads = job.workers;
    of_share(&few, job.rows, 2 * (double)job.length + 64 * (double)job.k, topk_rows, &job);
}

#endif
