#include "rectangle.h"

#include <string.h>

#include "bytes.h"
#include "convert.h"

enum { TILE = 32, SHORT_ROW = 8, LONG_TILE = 256 };

static void copy_runs(char *to, int64_t to_row, const char *from, int64_t from_row, int64_t rows,
                      int64_t bytes) {
    for (int64_t r = 0; r < rows; r++) of_copy_line(to + r * to_row, from + r * from_row, bytes);
}

#if defined(__has_builtin) && !defined(OF_PORTABLE)
#if __has_builtin(__builtin_shufflevector)
#define OF_HAS_SHUFFLES
#include "rectangle_sizes.h"
#endif
#endif

static of_rectangle turned(of_rectangle r) {
    return (of_rectangle){r.data, r.dtype, r.row_step, r.step};
}

static of_rectangle moved(of_rectangle r, int64_t row, int64_t column) {
    r.data += (row * r.row_step + column * r.step) * of_item_size(r.dtype);
    return r;
}

#ifdef OF_HAS_SHUFFLES
/* `to` is dense along its rows, and `from` along its columns. It goes by tiles, down strips of the
 * target. A tile's columns are first copied to a buffer if so many are read at once, and
 * so far apart, that they compete for the sets of the first cache. */
static void transpose(of_rectangle to, of_rectangle from, int64_t rows, int64_t count) {
    enum {
        LINE = 64,
        COLUMN_BYTES = 256,
        PITCH = COLUMN_BYTES + LINE,
        COLUMNS = 64,
        HALF_PAGE = 2048
    };
    _Alignas(64) char buffer[COLUMNS * PITCH];
    const int64_t size = of_item_size(to.dtype);
    const int64_t side = 16 / size, height = COLUMN_BYTES / size;
    const bool buffered = size < 4 && from.step * size % HALF_PAGE == 0;
    const shuffles *const by = shuffles_of(size);
    for (int64_t left = 0; left < count; left += COLUMNS) {
        const int64_t c = of_min(left, count - side), n = of_min(COLUMNS, count - c);
        for (int64_t top = 0; top < rows; top += height) {
            const int64_t r = of_min(top, rows - side), m = of_min(height, rows - r);
            const char *in = moved(from, r, c).data;
            if (buffered) {
                const of_rectangle held = {buffer, to.dtype, 1, PITCH / size};
                of_copy_rectangle(held, turned(moved(from, r, c)), n, m);
            }
            by->transpose(moved(to, r, c).data, to.row_step, buffered ? buffer : in,
                          buffered ? PITCH / size : from.step, m, n);
        }
    }
}
#endif

/* A tile at a time, as a transposition and a conversion of dense runs. Those run along the longer
 * side, or if both are long, so that the narrower dtype is the one to be turned. */
static bool convert_transposed(of_rectangle to, of_rectangle from, int64_t rows, int64_t count) {
#ifdef OF_HAS_SHUFFLES
    enum { BYTES = 16384, LONG = 64 };
    if (from.row_step != 1 || from.step == 0 || from.step == 1 || rows == 1 || count == 1)
        return false;
    _Alignas(64) char buffer[BYTES];
    const bool turns_first = of_min(rows, count) < LONG
                                 ? count > rows
                                 : of_item_size(from.dtype) <= of_item_size(to.dtype);
    const of_dtype held = turns_first ? from.dtype : to.dtype;
    const int64_t area = BYTES / of_item_size(held);
    const int64_t height = turns_first ? of_min(rows, LONG) : area / of_min(count, LONG);
    const int64_t width = turns_first ? area / height : of_min(count, LONG);
    for (int64_t c = 0; c < count; c += width) {
        for (int64_t r = 0; r < rows; r += height) {
            const int64_t m = of_min(height, rows - r), n = of_min(width, count - c);
            const of_rectangle tile = {buffer, held, turns_first ? 1 : m, turns_first ? n : 1};
            of_copy_rectangle(tile, moved(from, r, c), m, n);
            of_copy_rectangle(moved(to, r, c), tile, m, n);
        }
    }
    return true;
#else
    return (void)to, (void)from, (void)rows, (void)count, false;
#endif
}

/* The layouts that have a routine of their own. The target is dense along its rows. */
static bool copy_directly(of_rectangle to, of_rectangle from, int64_t rows, int64_t count) {
    const int64_t size = of_item_size(to.dtype);
    if (to.dtype != from.dtype) return convert_transposed(to, from, rows, count);
    if (from.step == 1) {
        copy_runs(to.data, to.row_step * size, from.data, from.row_step * size, rows, count * size);
        return true;
    }
#ifdef OF_HAS_SHUFFLES
    if (size > 8) return false;
    const shuffles *const by = shuffles_of(size);
    if (from.row_step == 1 && from.step != 1 && (from.step != 0 || count < 16)) {
        if (by->transpose_thin(to.data, to.row_step, from.data, from.step, rows, count))
            return true;
        if (of_min(rows, count) * size >= 16) return transpose(to, from, rows, count), true;
    }
    if (from.step == -1 && count * size >= GROUP_BYTES) {
        by->reverse(to.data, to.row_step, from.data, from.row_step, rows, count);
        return true;
    }
    if (count >= 2 && count <= 4) {
        by->copy_thin(to.data, to.row_step, from.data, from.row_step, from.step, rows, count);
        return true;
    }
#endif
    return false;
}

/* Tiles keep both sides in cache whenever one of them is walked against its grain. */
static void convert_tiles(of_rectangle to, of_rectangle from, int64_t rows, int64_t count,
                          int64_t height, int64_t width) {
    for (int64_t top = 0; top < rows; top += height)
        for (int64_t c = 0; c < count; c += width)
            for (int64_t r = top; r < of_min(top + height, rows); r++)
                of_convert(moved(to, r, c).data, to.dtype, to.step, moved(from, r, c).data,
                           from.dtype, from.step, of_min(width, count - c));
}

void of_copy_rectangle(of_rectangle to, of_rectangle from, int64_t rows, int64_t count) {
    if (to.row_step == to.step * count && from.row_step == from.step * count)
        count *= rows, rows = 1;
    if (to.step == 1 && copy_directly(to, from, rows, count)) return;
    if (to.row_step == 1 && copy_directly(turned(to), turned(from), count, rows)) return;
    if (to.row_step == 1 && from.row_step == 1 && rows >= SHORT_ROW) {
        convert_tiles(turned(to), turned(from), count, rows, count, rows);
        return;
    }
    const bool transposes = (from.row_step == 1 && from.step != 0 && from.step != 1) ||
                            (to.row_step == 1 && to.step != 1);
    if (count < SHORT_ROW && rows > count)
        convert_tiles(turned(to), turned(from), count, rows, count, LONG_TILE);
    else if (!transposes || rows == 1) convert_tiles(to, from, rows, count, rows, count);
    else convert_tiles(to, from, rows, count, TILE, rows < SHORT_ROW ? LONG_TILE : TILE);
}
