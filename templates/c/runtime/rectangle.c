#include "rectangle.h"

#include <string.h>

#include "bytes.h"
#include "convert.h"

enum { TILE = 32, SHORT_ROW = 8, LONG_TILE = 256 };

/* Each run's last piece overlaps the one before. */
#define RUNS(piece)                                                                        \
    for (int64_t r = 0; r < rows; r++) {                                                   \
        char *out = to + r * to_row;                                                       \
        const char *in = from + r * from_row;                                              \
        for (int64_t i = 0; i < bytes - piece; i += piece) memcpy(out + i, in + i, piece); \
        memcpy(out + bytes - piece, in + bytes - piece, piece);                            \
    }                                                                                      \
    return

/* For short runs, calling memcpy costs more than the copying. */
static void copy_runs(char *to, int64_t to_row, const char *from, int64_t from_row, int64_t rows,
                      int64_t bytes) {
    enum { SHORT_RUN = 512 };
    switch (bytes > SHORT_RUN ? 0 : bytes >= 64 ? 64 : bytes >= 16 ? 16 : bytes >= 4 ? 4 : 0) {
    case 64: RUNS(64);
    case 16: RUNS(16);
    case 4: RUNS(4);
    }
    for (int64_t r = 0; r < rows; r++) of_copy_bytes(to + r * to_row, from + r * from_row, bytes);
}

#if defined(__has_builtin) && !defined(OF_PORTABLE)
#if __has_builtin(__builtin_shufflevector)
#define OF_HAS_SHUFFLES
#include "rectangle_words.h"
#endif
#endif

static of_rectangle turned(of_rectangle r) {
    return (of_rectangle){r.data, r.dtype, r.row_step, r.step};
}

/* The layouts that have a routine of their own. The target is dense along its rows. */
static bool copy_directly(of_rectangle to, of_rectangle from, int64_t rows, int64_t count) {
    const int64_t size = of_item_size(to.dtype);
    if (from.step == 1) {
        copy_runs(to.data, to.row_step * size, from.data, from.row_step * size, rows, count * size);
        return true;
    }
#ifdef OF_HAS_SHUFFLES
    if (size != 4) return false;
    word *out = (word *)to.data;
    const word *in = (const word *)from.data;
    if (from.row_step == 1 && (from.step != 0 || count < 2 * GROUP) &&
        shuffle_words(out, to.row_step, in, from.step, rows, count))
        return true;
    if (from.step == -1 && count >= GROUP) {
        reverse_words(out, to.row_step, in, from.row_step, rows, count);
        return true;
    }
    if (count >= 2 && count <= 4) {
        copy_narrow_words(out, to.row_step, in, from.row_step, from.step, rows, count);
        return true;
    }
#endif
    return false;
}

/* Tiles keep both sides in cache whenever one of them is walked against its grain. */
static void convert_tiles(of_rectangle to, of_rectangle from, int64_t rows, int64_t count,
                          int64_t height, int64_t width) {
    const int64_t to_size = of_item_size(to.dtype), from_size = of_item_size(from.dtype);
    for (int64_t top = 0; top < rows; top += height)
        for (int64_t c = 0; c < count; c += width)
            for (int64_t r = top; r < of_min(top + height, rows); r++)
                of_convert(to.data + (r * to.row_step + c * to.step) * to_size, to.dtype, to.step,
                           from.data + (r * from.row_step + c * from.step) * from_size, from.dtype,
                           from.step, of_min(width, count - c));
}

void of_copy_rectangle(of_rectangle to, of_rectangle from, int64_t rows, int64_t count) {
    if (to.dtype == from.dtype) {
        if (to.step == 1 && copy_directly(to, from, rows, count)) return;
        if (to.row_step == 1 && copy_directly(turned(to), turned(from), count, rows)) return;
    }
    const bool transposes = (from.row_step == 1 && from.step != 0 && from.step != 1) ||
                            (to.row_step == 1 && to.step != 1);
    if (count < SHORT_ROW && rows > count)
        convert_tiles(turned(to), turned(from), count, rows, count, LONG_TILE);
    else if (!transposes || rows == 1) convert_tiles(to, from, rows, count, rows, count);
    else convert_tiles(to, from, rows, count, TILE, rows < SHORT_ROW ? LONG_TILE : TILE);
}
