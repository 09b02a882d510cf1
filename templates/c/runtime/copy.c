#include "copy.h"

#include <string.h>

#include "convert.h"
#include "loops.h"

enum { TARGET, SOURCE };
enum { TILE = 32, SHORT_ROW = 8, LONG_TILE = 256 };

typedef struct {
    const of_tensor *target, *source;
    of_loop loop;
    bool transposes; /* the source is dense along dim 1, and the target along dim 0 */
} copying;

#if defined(__has_builtin) && !defined(OF_PORTABLE)
#if __has_builtin(__builtin_shufflevector)
#define OF_HAS_SHUFFLES
#endif
#endif

#ifdef OF_HAS_SHUFFLES
typedef uint32_t quad __attribute__((vector_size(16), aligned(4), may_alias));

/* Both sides are multiples of four. */
static void transpose_words(uint32_t *to, int64_t to_row, const uint32_t *from, int64_t from_row,
                            int64_t rows, int64_t count) {
    for (int64_t r = 0; r < rows; r += 4) {
        for (int64_t c = 0; c < count; c += 4) {
            const uint32_t *in = from + c * from_row + r;
            uint32_t *out = to + r * to_row + c;
            quad a = *(const quad *)in, b = *(const quad *)(in + from_row);
            quad x = *(const quad *)(in + 2 * from_row), y = *(const quad *)(in + 3 * from_row);
            quad ab0 = __builtin_shufflevector(a, b, 0, 4, 1, 5);
            quad ab1 = __builtin_shufflevector(a, b, 2, 6, 3, 7);
            quad xy0 = __builtin_shufflevector(x, y, 0, 4, 1, 5);
            quad xy1 = __builtin_shufflevector(x, y, 2, 6, 3, 7);
            *(quad *)out = __builtin_shufflevector(ab0, xy0, 0, 1, 4, 5);
            *(quad *)(out + to_row) = __builtin_shufflevector(ab0, xy0, 2, 3, 6, 7);
            *(quad *)(out + 2 * to_row) = __builtin_shufflevector(ab1, xy1, 0, 1, 4, 5);
            *(quad *)(out + 3 * to_row) = __builtin_shufflevector(ab1, xy1, 2, 3, 6, 7);
        }
    }
}
#endif

/* For short runs, calling memcpy costs more than the copying. */
static void copy_bytes(char *to, const char *from, int64_t bytes) {
    enum { PIECE = 32, SHORT_RUN = 512 };
    if (bytes < PIECE || bytes > SHORT_RUN) {
        memcpy(to, from, (size_t)bytes);
        return;
    }
    for (int64_t i = 0; i < bytes - PIECE; i += PIECE) memcpy(to + i, from + i, PIECE);
    memcpy(to + bytes - PIECE, from + bytes - PIECE, PIECE);
}

/* Copies a rectangle in lines along `dim`. */
static void copy_lines(const copying *c, int64_t to, int64_t from, int dim, int64_t lines,
                       int64_t length) {
    const int64_t *along = c->loop.strides[dim], *across = c->loop.strides[1 - dim];
    const of_tensor *target = c->target, *source = c->source;
    const bool is_stored = source->origin != OF_POSITION;
    if (is_stored && target->dtype == source->dtype && along[TARGET] == 1 && along[SOURCE] == 1) {
        const int64_t size = of_item_size(target->dtype);
        const int64_t to_step = across[TARGET] * size, from_step = across[SOURCE] * size;
        char *out = of_address(target, to);
        const char *in = of_address(source, from);
        for (int64_t line = 0; line < lines; line++)
            copy_bytes(out + line * to_step, in + line * from_step, length * size);
        return;
    }
    for (int64_t line = 0; line < lines; line++, to += across[TARGET], from += across[SOURCE]) {
        if (is_stored)
            of_convert(of_address(target, to), target->dtype, along[TARGET],
                       of_address(source, from), source->dtype, along[SOURCE], length);
        for (int64_t i = 0; !is_stored && i < length; i++)
            of_read(of_address(target, to + i * along[TARGET]), target->dtype, target->dtype,
                    source, from + i * along[SOURCE], 1, 1);
    }
}

static void copy_tile(const copying *c, int64_t to, int64_t from, int64_t rows, int64_t count) {
#ifdef OF_HAS_SHUFFLES
    const of_dtype dtype = c->target->dtype;
    if (c->transposes && dtype == c->source->dtype && of_item_size(dtype) == 4 &&
        !((rows | count) & 3)) {
        transpose_words((uint32_t *)c->target->data + to, c->loop.strides[1][TARGET],
                        (const uint32_t *)c->source->data + from, c->loop.strides[0][SOURCE], rows,
                        count);
        return;
    }
#endif
    if (count < SHORT_ROW && rows > count) copy_lines(c, to, from, 1, count, rows);
    else copy_lines(c, to, from, 0, rows, count);
}

static void visit(const void *closure, const int64_t *offsets, int64_t rows, int64_t count) {
    const copying *c = closure;
    const int64_t *step = c->loop.strides[0], *row_step = c->loop.strides[1];
    /* Tiles keep both sides in cache whenever one of them is walked against its grain. */
    const int64_t width = c->transposes && rows >= SHORT_ROW ? TILE
                          : c->transposes                    ? LONG_TILE
                                                             : count;
    const int64_t height = count < SHORT_ROW ? LONG_TILE : c->transposes ? TILE : rows;
    for (int64_t r = 0; r < rows; r += height)
        for (int64_t i = 0; i < count; i += width)
            copy_tile(c, offsets[TARGET] + r * row_step[TARGET] + i * step[TARGET],
                      offsets[SOURCE] + r * row_step[SOURCE] + i * step[SOURCE],
                      of_min(height, rows - r), of_min(width, count - i));
}

/* Makes the source's dense dim the second innermost, so that `visit` sees the transposition. */
static bool arrange_transposition(of_loop *loop) {
    if (loop->strides[0][TARGET] != 1 || loop->strides[0][SOURCE] == 0) return false;
    for (int d = 1; d < loop->rank; d++) {
        if (loop->strides[d][SOURCE] != 1 || loop->strides[0][SOURCE] == 1) continue;
        int64_t size = loop->shape[d], target_step = loop->strides[d][TARGET];
        loop->shape[d] = loop->shape[1];
        memmove(loop->strides[d], loop->strides[1], sizeof loop->strides[d]);
        loop->shape[1] = size;
        loop->strides[1][TARGET] = target_step;
        loop->strides[1][SOURCE] = 1;
        return true;
    }
    return false;
}

void of_copy(const of_context *context, const of_tensor *target, const of_tensor *source) {
    if (of_numel(target) == 0) return;
    copying c;
    c.target = target;
    c.source = source;
    of_loop_start(&c.loop, 2);
    for (int64_t d = 0; d < target->rank; d++) {
        const int64_t strides[] = {target->strides[d],
                                   of_broadcast_stride(source, target->rank, d)};
        of_loop_add(&c.loop, target->shape[d], strides);
    }
    of_loop_finish(&c.loop);
    c.transposes = source->origin != OF_POSITION && arrange_transposition(&c.loop);
    of_loop_run(context, &c.loop, c.transposes || target->dtype != source->dtype ? 3 : 1, visit,
                &c);
}
