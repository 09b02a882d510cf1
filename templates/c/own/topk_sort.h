/* Keys in the order of the values, and their sort, for the routines that rank a row. */
#ifndef OF_TOPK_SORT_H
#define OF_TOPK_SORT_H

#include "pieces.h"

enum { TOPK_DIGITS = 256 };

typedef struct {
    of_bits key; /* lower is better */
    int64_t index;
} topk_entry;

typedef struct {
    topk_entry *entries, *spare;
    int64_t count;
    bool has_bar;
    of_bits bar; /* the key to beat */
} topk_pile;

#define TOPK_TOP_BIT ((of_bits)((of_bits)1 << (8 * OF_REAL_BYTES - 1)))

/* Unsigned integers in the order of the values. All NaNs are equal, and so are both zeros. */
OF_INLINE of_bits topk_rank(of_real x) {
    of_bits bits;
    memcpy(&bits, &x, sizeof bits);
#if OF_IS_FLOAT
    const of_bits size = bits & ~TOPK_TOP_BIT;
    if (x != x) return (of_bits)-1;
    const of_bits negative = (of_bits)0 - (bits >> (8 * OF_REAL_BYTES - 1)); /* with no branch */
    return TOPK_TOP_BIT + ((size ^ negative) - negative);
#else
    return OF_IS_SIGNED ? bits ^ TOPK_TOP_BIT : bits;
#endif
}

/* A stable radix sort, so that equal keys stay in the order of their indices. */
static void topk_sort(topk_pile *pile) {
    const int64_t count = pile->count;
    of_bits differing = 0;
    for (int64_t i = 0; i < count; i++) differing |= pile->entries[i].key ^ pile->entries[0].key;
    for (int shift = 0; shift < 8 * OF_REAL_BYTES; shift += 8) {
        if ((uint8_t)(differing >> shift) == 0) continue;
        topk_entry *from = pile->entries, *to = pile->spare;
        int64_t places[TOPK_DIGITS] = {0};
        for (int64_t i = 0; i < count; i++) places[(uint8_t)(from[i].key >> shift)]++;
        for (int64_t digit = 0, place = 0; digit < TOPK_DIGITS; digit++) {
            const int64_t equal = places[digit];
            places[digit] = place;
            place += equal;
        }
        for (int64_t i = 0; i < count; i++) to[places[(uint8_t)(from[i].key >> shift)]++] = from[i];
        pile->entries = to;
        pile->spare = from;
    }
}

static int64_t topk_row_offset(const of_tensor *source, int64_t dim, int64_t row) {
    int64_t offset = 0;
    for (int64_t d = source->rank - 1; row; d--) {
        if (d == dim) continue;
        offset += row % source->shape[d] * source->strides[d];
        row /= source->shape[d];
    }
    return offset;
}

#endif
