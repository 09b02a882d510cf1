/* One element of each row, and its position: that of a rank in topk's ascending order, the median,
 * the median of those that are not NaN, or the mode. */
#ifndef OF_PICK_H
#define OF_PICK_H

#include "shares.h"
#include "topk_sort.h"

enum { PICK_MOST_COUNTED = 32 }; /* in a row whose elements are all compared with each other */

typedef struct {
    const of_tensor *values, *indices, *source;
    int64_t dim, length, rank;
    bool is_median, skips_nan, is_mode;
    char *scratch;
    int64_t share; /* of the scratch, for each worker */
} pick_job;

OF_INLINE bool pick_is_nan(of_bits key) { return OF_IS_FLOAT && key == (of_bits)-1; }

/* Quickselect with no branch on a key. `spare` has room for twice the keys. */
static int64_t pick_ranked(const of_bits *keys, int64_t length, int64_t rank, of_bits *spare) {
    const of_bits *left = keys;
    of_bits *lower = spare, *higher = spare + length, pivot;
    uint64_t chance = 0;
    for (int64_t count = length;;) {
        chance = chance * 6364136223846793005u + 1442695040888963407u;
        pivot = left[(chance >> 16) % (uint64_t)count];
        int64_t below = 0, above = 0;
        for (int64_t i = 0; i < count; i++) {
            const of_bits key = left[i];
            lower[below] = higher[above] = key;
            below += key<pivot, above += key> pivot;
        }
        if (rank < below) left = lower, count = below;
        else if (rank >= count - above) left = higher, rank -= count - above, count = above;
        else {
            rank -= below;
            break;
        }
    }
    int64_t place = 0;
    while (keys[place] != pivot || rank--) place++;
    return place;
}

/* The last place of the lowest key among the commonest. No NaN equals another. */
static int64_t pick_commonest(const of_bits *keys, int64_t length, topk_entry *spare) {
    int64_t place = 0, most = 0;
    if (length <= PICK_MOST_COUNTED) {
        for (int64_t i = 0; i < length; i++) {
            int64_t count = 1;
            for (int64_t j = 0; j < i; j++) count += keys[j] == keys[i];
            if (pick_is_nan(keys[i])) count = 1;
            if (count > most || (count == most && keys[i] < keys[place])) most = count, place = i;
        }
        return place;
    }
    topk_pile pile = {.entries = spare, .spare = spare + length, .count = length};
    for (int64_t i = 0; i < length; i++) spare[i] = (topk_entry){keys[i], i};
    topk_sort(&pile);
    for (int64_t i = 0, count = 0; i < length; i++) {
        const topk_entry *entry = pile.entries + i;
        count = i && entry->key == entry[-1].key && !pick_is_nan(entry->key) ? count + 1 : 1;
        if (count > most) most = count, place = entry->index;
    }
    return place;
}

static void pick_rows(const void *closure, int64_t first, int64_t end, int worker) {
    const pick_job *job = closure;
    const int64_t length = job->length, stride = job->source->strides[job->dim];
    void *spare = job->scratch + worker * job->share;
    of_bits *keys = (of_bits *)((char *)spare + job->share) - length;
    of_real buffer[PIECE];
    for (int64_t row = first; row < end; row++) {
        const int64_t offset = topk_row_offset(job->source, job->dim, row);
        int64_t numbers = length;
        for (int64_t done = 0; done < length; done += PIECE) {
            const int64_t count = of_min(PIECE, length - done);
            const of_real *from =
                piece_read(buffer, job->source, OF_COMPUTE, offset + done * stride, stride, count);
            for (int64_t i = 0; i < count; i++)
                numbers -= pick_is_nan(keys[done + i] = topk_rank(from[i]));
        }
        const int64_t middle = numbers < length && !job->skips_nan ? numbers : (numbers - 1) / 2;
        const int64_t place =
            job->is_mode ? pick_commonest(keys, length, spare)
                         : pick_ranked(keys, length, job->is_median ? middle : job->rank, spare);
        ((int64_t *)job->indices->data)[row] = place;
        of_convert(of_address(job->values, row), job->values->dtype, 1,
                   of_address(job->source, offset + place * stride), job->source->dtype, 1, 1);
    }
}

/* No row of 2^44 elements has room for its keys, and nothing overflows. */
static int64_t pick_share(int64_t length, const char *rule) {
    const size_t each = strcmp(rule, "mode") ? sizeof(of_bits) : sizeof(topk_entry);
    return (of_min(length, 1LL << 44) * (int64_t)(2 * each + sizeof(of_bits)) + 63) / 64 * 64;
}

static int64_t pick_scratch(int threads, const of_tensor *values, const of_tensor *indices,
                            const of_tensor *source, int64_t dim, const char *rule, int64_t rank) {
    (void)indices, (void)rank;
    return of_min(threads, of_numel(values)) * pick_share(source->shape[dim], rule);
}

static void pick_run(const of_context *context, const of_tensor *values, const of_tensor *indices,
                     const of_tensor *source, int64_t dim, const char *rule, int64_t rank) {
    const int64_t length = source->shape[dim];
    const bool skips_nan = !strcmp(rule, "nanmedian");
    const pick_job job = {values,
                          indices,
                          source,
                          dim,
                          length,
                          rank,
                          skips_nan || !strcmp(rule, "median"),
                          skips_nan,
                          !strcmp(rule, "mode"),
                          context->scratch,
                          pick_share(length, rule)};
    of_context few = *context; /* only so many have scratch */
    few.threads = (int)of_min(few.threads, of_numel(values));
    of_share(&few, of_numel(values), 64 * (double)length, pick_rows, &job);
}

#endif
