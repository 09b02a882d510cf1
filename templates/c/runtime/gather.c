#include "gather.h"

#include <string.h>

#include "bytes.h"
#include "convert.h"
#include "rectangle.h"

enum { TARGET, SOURCE, INDEX };
enum { BLOCK = 1024, LEAST_TURNED = 16 };

typedef struct {
    const of_tensor *target, *source, *index;
    of_loop loop;
    int64_t last, stride; /* of the gathered dim */
} gathering;

#define PICK(size, step, stride)                                                       \
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i++) {                      \
        const uint64_t index = (uint64_t)indices[i];                                   \
        const int64_t at = i * step + (int64_t)(index < last ? index : last) * stride; \
        memcpy(to + i * size, from + at * size, size);                                 \
    }                                                                                  \
    return
#define PICK_OF_SIZE(size)          \
    if (step == 0 && stride == 1) { \
        PICK(size, 0, 1);           \
    }                               \
    PICK(size, step, stride)

/* Fills dense `to`, in the source's dtype. */
static void pick(const gathering *g, char *to, const char *from, const int64_t *indices,
                 int64_t count) {
    const int64_t step = g->loop.strides[0][SOURCE], stride = g->stride;
    const uint64_t last = (uint64_t)g->last;
    switch (of_item_size(g->source->dtype)) {
    case 1: PICK_OF_SIZE(1);
    case 2: PICK_OF_SIZE(2);
    case 4: PICK_OF_SIZE(4);
    default: PICK_OF_SIZE(8);
    }
}

/* `count` indices along dim `d` of the loop: where they lie, or else in `buffer`. */
static const int64_t *read_indices(const gathering *g, int64_t *buffer, int d, int64_t offset,
                                   int64_t count) {
    const int64_t step = g->loop.strides[d][INDEX];
    if (g->index->origin == OF_STORED && g->index->dtype == OF_INT64 && step == 1)
        return (const int64_t *)g->index->data + offset;
    of_read(buffer, OF_INT64, OF_INT64, g->index, offset, step, count);
    return buffer;
}

/* Every row takes the same elements, of 4 bytes, so their places are worked out once. */
static void visit_alike(const void *closure, const int64_t *offsets, int64_t rows, int64_t count) {
    const gathering *g = closure;
    const int64_t *step = g->loop.strides[0], *row_step = g->loop.strides[1];
    int64_t places[BLOCK];
    for (int64_t start = 0; start < count; start += BLOCK) {
        const int64_t n = of_min(BLOCK, count - start);
        const int64_t *indices =
            read_indices(g, places, 0, offsets[INDEX] + start * step[INDEX], n);
        for (int64_t i = 0; i < n; i++)
            places[i] =
                (start + i) * step[SOURCE] + of_min(of_max(indices[i], 0), g->last) * g->stride;
        for (int64_t row = 0; row < rows; row++) {
            char *to = of_address(g->target, offsets[TARGET] + row * row_step[TARGET] + start);
            const char *from = of_address(g->source, offsets[SOURCE] + row * row_step[SOURCE]);
#pragma GCC unroll 8
            for (int64_t i = 0; i < n; i++) memcpy(to + 4 * i, from + 4 * places[i], 4);
        }
    }
}

/* One index picks a whole row. */
static void visit_rows(const void *closure, const int64_t *offsets, int64_t rows, int64_t count) {
    const gathering *g = closure;
    const of_tensor *target = g->target, *source = g->source;
    const int64_t *step = g->loop.strides[0], *row_step = g->loop.strides[1];
    const bool is_run = step[TARGET] == 1 && step[SOURCE] == 1 && target->dtype == source->dtype;
    const int64_t size = of_item_size(source->dtype), bytes = count * size, last = g->last;
    const int64_t to_row = row_step[TARGET] * of_item_size(target->dtype);
    const int64_t from_row = row_step[SOURCE] * size, stride = g->stride * size;
    int64_t buffer[BLOCK];
    for (int64_t first = 0; first < rows; first += BLOCK) {
        const int64_t n = of_min(BLOCK, rows - first);
        const int64_t *indices =
            read_indices(g, buffer, 1, offsets[INDEX] + first * row_step[INDEX], n);
        char *const to = of_address(target, offsets[TARGET]) + first * to_row;
        const char *const from = of_address(source, offsets[SOURCE]) + first * from_row;
#define PICKED(i) (from + (i * from_row + of_min(of_max(indices[i], 0), last) * stride))
        for (int64_t i = 0; is_run && i < n; i++) of_copy_line(to + i * to_row, PICKED(i), bytes);
        for (int64_t i = 0; !is_run && i < n; i++)
            of_convert(to + i * to_row, target->dtype, step[TARGET], PICKED(i), source->dtype,
                       step[SOURCE], count);
#undef PICKED
    }
}

static void visit(const void *closure, const int64_t *offsets, int64_t rows, int64_t count) {
    const gathering *g = closure;
    const of_tensor *target = g->target, *source = g->source;
    const int64_t *step = g->loop.strides[0], *row_step = g->loop.strides[1];
    const bool is_direct = step[TARGET] == 1 && target->dtype == source->dtype;
    int64_t buffer[BLOCK], picked[BLOCK];
    for (int64_t row = 0; row < rows; row++) {
        int64_t to = offsets[TARGET] + row * row_step[TARGET];
        int64_t from = offsets[SOURCE] + row * row_step[SOURCE];
        int64_t index_at = offsets[INDEX] + row * row_step[INDEX];
        for (int64_t i = 0; i < count; i += BLOCK) {
            const int64_t n = of_min(BLOCK, count - i);
            char *out = of_address(target, to + i * step[TARGET]);
            const int64_t *indices = read_indices(g, buffer, 0, index_at + i * step[INDEX], n);
            pick(g, is_direct ? out : (char *)picked, of_address(source, from + i * step[SOURCE]),
                 indices, n);
            if (!is_direct)
                of_convert(out, target->dtype, step[TARGET], picked, source->dtype, 1, n);
        }
    }
}

/* The indices are dense along the rows, and the target across them, so tiles are turned. */
static void visit_turned(const void *closure, const int64_t *offsets, int64_t rows, int64_t count) {
    enum { HEIGHT = 16, WIDTH = BLOCK / HEIGHT };
    const gathering *g = closure;
    const int64_t *step = g->loop.strides[0], *row_step = g->loop.strides[1];
    const int64_t size = of_item_size(g->source->dtype);
    int64_t buffer[WIDTH], tile[BLOCK];
    for (int64_t left = 0; left < count; left += WIDTH) {
        for (int64_t top = 0; top < rows; top += HEIGHT) {
            const int64_t n = of_min(WIDTH, count - left), m = of_min(HEIGHT, rows - top);
            int64_t at[3];
            for (int k = 0; k < 3; k++) at[k] = offsets[k] + top * row_step[k] + left * step[k];
            for (int64_t r = 0; r < m; r++)
                pick(g, (char *)tile + r * WIDTH * size,
                     of_address(g->source, at[SOURCE] + r * row_step[SOURCE]),
                     read_indices(g, buffer, 0, at[INDEX] + r * row_step[INDEX], n), n);
            of_copy_rectangle(of_loop_rectangle(&g->loop, TARGET, g->target, at[TARGET]),
                              (of_rectangle){(char *)tile, g->source->dtype, 1, WIDTH}, m, n);
        }
    }
}

void of_gather(const of_context *context, const of_tensor *target, const of_tensor *source,
               int64_t dim, const of_tensor *index) {
    if (of_numel(target) == 0 || source->shape[dim] == 0) return;
    gathering g;
    g.target = target, g.source = source, g.index = index;
    g.last = source->shape[dim] - 1, g.stride = source->strides[dim];
    of_loop_start(&g.loop, 3);
    for (int64_t d = 0, rank = target->rank; d < rank; d++) {
        const bool is_gathered = d == rank - source->rank + dim;
        const int64_t strides[] = {target->strides[d],
                                   is_gathered ? 0 : of_broadcast_stride(source, rank, d),
                                   of_broadcast_stride(index, rank, d)};
        of_loop_add(&g.loop, target->shape[d], strides);
    }
    of_loop_finish(&g.loop);
    const int64_t *step = g.loop.strides[0];
    if (step[INDEX] > 1 && index->origin == OF_STORED && of_loop_bring_in(&g.loop, INDEX, 1, 1) &&
        g.loop.shape[1] >= LEAST_TURNED) {
        of_loop_swap(&g.loop, 0, 1);
        of_loop_run(context, &g.loop, 5, visit_turned, &g);
        return;
    }
    const bool rows_are_alike = step[INDEX] != 0 && g.loop.rank > 1 &&
                                g.loop.strides[1][INDEX] == 0 && step[TARGET] == 1 &&
                                target->dtype == source->dtype && of_item_size(source->dtype) == 4;
    if (step[INDEX] == 0) of_loop_run(context, &g.loop, 1, visit_rows, &g);
    else of_loop_run(context, &g.loop, 5, rows_are_alike ? visit_alike : visit, &g);
}
