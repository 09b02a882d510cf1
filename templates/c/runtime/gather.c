#include "gather.h"

#include <string.h>

#include "convert.h"
#include "loops.h"

enum { TARGET, SOURCE, INDEX };
enum { BLOCK = 1024 };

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

/* Fills dense `to`, in the source's dtype. */
static void pick(const gathering *g, char *to, const char *from, const int64_t *indices,
                 int64_t count) {
    const int64_t step = g->loop.strides[0][SOURCE], stride = g->stride;
    const uint64_t last = (uint64_t)g->last;
    switch (of_item_size(g->source->dtype)) {
    case 1: PICK(1, step, stride);
    case 2: PICK(2, step, stride);
    case 4:
        if (step == 0 && stride == 1) {
            PICK(4, 0, 1);
        }
        PICK(4, step, stride);
    default: PICK(8, step, stride);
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

static void visit(const void *closure, const int64_t *offsets, int64_t rows, int64_t count) {
    const gathering *g = closure;
    const of_tensor *target = g->target, *source = g->source;
    const int64_t *step = g->loop.strides[0], *row_step = g->loop.strides[1];
    const bool is_direct = step[TARGET] == 1 && target->dtype == source->dtype;
    int64_t buffer[BLOCK], picked[BLOCK];
    const int64_t *indices = NULL;
    for (int64_t row = 0; row < rows; row++) {
        int64_t to = offsets[TARGET] + row * row_step[TARGET];
        int64_t from = offsets[SOURCE] + row * row_step[SOURCE];
        int64_t index_at = offsets[INDEX] + row * row_step[INDEX];
        if (step[INDEX] == 0) { /* one index picks the whole row */
            if (row % BLOCK == 0)
                indices = read_indices(g, buffer, 1, index_at, of_min(BLOCK, rows - row));
            from += of_min(of_max(indices[row % BLOCK], 0), g->last) * g->stride;
            of_convert(of_address(target, to), target->dtype, step[TARGET],
                       of_address(source, from), source->dtype, step[SOURCE], count);
            continue;
        }
        for (int64_t i = 0; i < count; i += BLOCK) {
            const int64_t n = of_min(BLOCK, count - i);
            char *out = of_address(target, to + i * step[TARGET]);
            indices = read_indices(g, buffer, 0, index_at + i * step[INDEX], n);
            pick(g, is_direct ? out : (char *)picked, of_address(source, from + i * step[SOURCE]),
                 indices, n);
            if (!is_direct)
                of_convert(out, target->dtype, step[TARGET], picked, source->dtype, 1, n);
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
    const bool rows_are_alike = step[INDEX] != 0 && g.loop.rank > 1 &&
                                g.loop.strides[1][INDEX] == 0 && step[TARGET] == 1 &&
                                target->dtype == source->dtype && of_item_size(source->dtype) == 4;
    of_loop_run(context, &g.loop, step[INDEX] ? 5 : 1, rows_are_alike ? visit_alike : visit, &g);
}
