/* The order that the steps of randperm make: by a first random key, then a second, then position.
 * An entry has its key above its position. Only ties need the second key. */
#ifndef OF_RANDPERM_H
#define OF_RANDPERM_H

#include "noise.h"
#include "pieces.h"

enum { RANDPERM_KEY = 24, RANDPERM_PLACE = 40, RANDPERM_FEW = 16, RANDPERM_WIDE = 12 };
#define RANDPERM_PLACES (((uint64_t)1 << RANDPERM_PLACE) - 1)

OF_INLINE uint64_t randperm_entry(float key, int64_t place) {
    return (uint64_t)(int32_t)(key * 0x1p24f) << RANDPERM_PLACE | (uint64_t)place;
}

static void randperm_entries(uint64_t *to, int64_t seed, int64_t first, int64_t place, int64_t n) {
    float keys[PIECE];
    for (int64_t at = 0; at < n; at += PIECE) {
        const int64_t count = of_min(PIECE, n - at);
        of_make_noise(keys, seed, 0, first + place + at, 1, count);
        if (count == PIECE) /* a fixed count lets the compiler use vectors */
            for (int64_t i = 0; i < PIECE; i++)
                to[at + i] = randperm_entry(keys[i], place + at + i);
        else
            for (int64_t i = 0; i < count; i++)
                to[at + i] = randperm_entry(keys[i], place + at + i);
    }
}

static void randperm_insert(uint64_t *entries, int64_t count) {
    for (int64_t i = 1, at; i < count; i++) {
        const uint64_t entry = entries[i];
        for (at = i; at && entries[at - 1] > entry; at--) entries[at] = entries[at - 1];
        entries[at] = entry;
    }
}

static int64_t randperm_scratch(int threads, const of_tensor *out, int64_t seed) {
    (void)threads, (void)seed;
    return 16 * of_numel(out) + (4 << RANDPERM_WIDE);
}

static void randperm_run(const of_context *context, const of_tensor *out, int64_t seed) {
    const int64_t n = of_numel(out);
    const int bits = n >> RANDPERM_WIDE ? RANDPERM_WIDE : 8, digits = 1 << bits;
    uint64_t *entries = context->scratch, *spare = entries + n;
    uint32_t *starts = (uint32_t *)(spare + n);
    if (out->dtype == OF_INT64 && bits == RANDPERM_WIDE) entries = out->data; /* and ends there */
    randperm_entries(entries, seed, 0, 0, n);
    if (n <= RANDPERM_FEW) randperm_insert(entries, n);
    for (int shift = RANDPERM_PLACE; n > RANDPERM_FEW && shift < 64; shift += bits) {
        const uint64_t *from = entries, mask = (uint64_t)digits - 1;
        memset(starts, 0, (size_t)digits * sizeof *starts);
        for (int64_t i = 0; i < n; i++) starts[from[i] >> shift & mask]++;
        for (uint32_t digit = 0, start = 0; digit <= mask; digit++)
            start += starts[digit], starts[digit] = start - starts[digit];
        for (int64_t i = 0; i < n; i++) spare[starts[from[i] >> shift & mask]++] = from[i];
        uint64_t *sorted = spare;
        spare = entries, entries = sorted;
    }
    const bool often_ties = n > (1 << RANDPERM_KEY) / OF_NOISE_RUN;
    if (often_ties) randperm_entries(spare, seed, n, 0, n);
    for (int64_t at = 0, end; at < n; at = end) {
        for (; at + 1 < n && (entries[at + 1] ^ entries[at]) > RANDPERM_PLACES; at++)
            entries[at] &= RANDPERM_PLACES;
        for (end = at + 1; end < n && (entries[end] ^ entries[at]) <= RANDPERM_PLACES;) end++;
        for (int64_t i = at; i < end; i++) {
            const int64_t place = (int64_t)(entries[i] & RANDPERM_PLACES);
            if (often_ties) entries[i] = spare[place];
            else randperm_entries(entries + i, seed, n, place, 1);
        }
        randperm_insert(entries + at, end - at);
        for (int64_t i = at; i < end; i++) entries[i] &= RANDPERM_PLACES;
    }
    if (n && entries != out->data) of_convert(out->data, out->dtype, 1, entries, OF_INT64, 1, n);
}

#endif
