/* Moves rows between scattered places in one tensor and evenly spaced ones in another, as bytes. */
#ifndef OF_INDEX_MOVE_H
#define OF_INDEX_MOVE_H

#include <string.h>

#include "bytes.h"
#include "counted.h"
#include "index_walk.h"

#ifdef OF_PORTABLE
#define INDEX_PREFETCH(address) ((void)(address))
#else
#define INDEX_PREFETCH(address) __builtin_prefetch(address)
#endif

enum { INDEX_ROWS_AHEAD = 8 };

/* Element j of pick i of sheet s is at start + s * sheet_step + j * step on both sides, plus
 * found[i] in the indexed tensor and i * pick_step in the listed one. */
typedef struct {
    const int64_t *found;
    int64_t picks, pick_step;
    int64_t sheets, length;
    int64_t start[2], sheet_step[2], step[2];
} index_block;

typedef void (*index_visitor)(const void *closure, const index_block *block);

/* The closure of a visitor that moves data. */
typedef struct {
    const of_tensor *target, *source;
} index_pair;

/* Runs `statement` on the first element of each row, at offsets `indexed` and `listed`. */
#define INDEX_EACH_ROW(b, statement)                                                \
    for (int64_t sheet = 0; sheet < (b).sheets; sheet++) {                          \
        const int64_t base = (b).start[INDEXED] + sheet * (b).sheet_step[INDEXED];  \
        int64_t listed = (b).start[LISTED] + sheet * (b).sheet_step[LISTED];        \
        for (int64_t pick = 0; pick < (b).picks; pick++, listed += (b).pick_step) { \
            const int64_t indexed = base + (b).found[pick];                         \
            statement;                                                              \
        }                                                                           \
    }

/* Within INDEX_EACH_ROW: the offset of a row that will soon be needed. */
#define INDEX_COMING_ROW(b) (base + (b).found[of_min(pick + INDEX_ROWS_AHEAD, (b).picks - 1)])

/* For short runs, calling memcpy costs more than the copying. */
static inline void index_copy_bytes(char *to, const char *from, int64_t bytes) {
#define INDEX_BOTH_ENDS(piece) \
    memcpy(to, from, piece), memcpy(to + bytes - piece, from + bytes - piece, piece)
    if (bytes > 256) {
        of_copy_bytes(to, from, bytes);
    } else if (bytes >= 32) {
        for (int64_t i = 0; i < bytes - 32; i += 32) memcpy(to + i, from + i, 32);
        memcpy(to + bytes - 32, from + bytes - 32, 32);
    } else if (bytes >= 16) INDEX_BOTH_ENDS(16);
    else if (bytes >= 8) INDEX_BOTH_ENDS(8);
    else if (bytes >= 4) INDEX_BOTH_ENDS(4);
    else INDEX_BOTH_ENDS(2);
#undef INDEX_BOTH_ENDS
}

/* Defines a visitor of an index_pair. `to` and `from` are `indexed` and `listed`, in some order.
 * The block is copied, so that the compiler knows that no store changes it. */
#define INDEX_MOVER(name, to, TO, from, FROM)                                            \
    static inline void name(const void *closure, const index_block *block) {             \
        const of_tensor *target = ((const index_pair *)closure)->target;                 \
        const of_tensor *source = ((const index_pair *)closure)->source;                 \
        const index_block b = *block;                                                    \
        char *out = target->data;                                                        \
        const char *in = source->data, *scattered = TO == INDEXED ? out : in;            \
        const int64_t size = of_item_size(target->dtype), bytes = b.length * size;       \
        if (b.length == 1) {                                                             \
            switch (size) {                                                              \
            case 1: INDEX_EACH_ROW(b, out[to] = in[from]) return;                        \
            case 2: INDEX_EACH_ROW(b, memcpy(out + to * 2, in + from * 2, 2)) return;    \
            case 4: INDEX_EACH_ROW(b, memcpy(out + to * 4, in + from * 4, 4)) return;    \
            default: INDEX_EACH_ROW(b, memcpy(out + to * 8, in + from * 8, 8)) return;   \
            }                                                                            \
        }                                                                                \
        const bool is_dense = b.step[TO] == 1 && b.step[FROM] == 1;                      \
        INDEX_EACH_ROW(b, {                                                              \
            INDEX_PREFETCH(scattered + INDEX_COMING_ROW(b) * size);                      \
            if (is_dense) index_copy_bytes(out + to * size, in + from * size, bytes);    \
            else                                                                         \
                of_convert(out + to * size, target->dtype, b.step[TO], in + from * size, \
                           target->dtype, b.step[FROM], b.length);                       \
        })                                                                               \
    }
INDEX_MOVER(index_take, listed, LISTED, indexed, INDEXED)
INDEX_MOVER(index_place, indexed, INDEXED, listed, LISTED)

#endif
