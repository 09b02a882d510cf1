#include "gather.h"

#include <string.h>

#include "convert.h"
#include "loops.h"

enum { TARGET, SOURCE, INDEX };
enum { BLOCK = 256 };

typedef struct {
    const of_tensor *target, *source, *index;
    of_loop loop;
    int64_t last, stride; /* of the gathered dim */
} gathering;

#define PICK(size)                                                                             \
    for (int64_t i = 0; i < count; i++) memcpy(to + i * size, from + offsets[i] * size, size); \
    return

static void pick(char *to, const char *from, const int64_t *offsets, int64_t size, int64_t count) {
    switch (size) {
    case 1: PICK(1);
    case 2: PICK(2);
    case 4: PICK(4);
    default: PICK(8);
    }
}

/* The source offsets of `count` positions along dim `d` of the loop. */
static void locate(const gathering *g, int64_t *found, int d, int64_t from, int64_t index_at,
                   int64_t count) {
    const int64_t *step = g->loop.strides[d];
    of_read(found, OF_INT64, OF_INT64, g->index, index_at, step[INDEX], count);
    for (int64_t i = 0; i < count; i++)
        found[i] = from + i * step[SOURCE] + of_min(of_max(found[i], 0), g->last) * g->stride;
}

static void visit(const void *closure, const int64_t *offsets, int64_t rows, int64_t count) {
    const gathering *g = closure;
    const of_tensor *target = g->target, *source = g->source;
    const int64_t *step = g->loop.strides[0], *row_step = g->loop.strides[1];
    int64_t found[BLOCK], picked[BLOCK];
    for (int64_t row = 0; row < rows; row++) {
        int64_t to = offsets[TARGET] + row * row_step[TARGET];
        int64_t from = offsets[SOURCE] + row * row_step[SOURCE];
        int64_t index_at = offsets[INDEX] + row * row_step[INDEX];
        if (step[INDEX] == 0) { /* one index picks the whole row */
            if (row % BLOCK == 0) locate(g, found, 1, from, index_at, of_min(BLOCK, rows - row));
            of_convert(of_address(target, to), target->dtype, step[TARGET],
                       of_address(source, found[row % BLOCK]), source->dtype, step[SOURCE], count);
            continue;
        }
        for (int64_t i = 0; i < count; i += BLOCK) {
            int64_t n = of_min(BLOCK, count - i);
            locate(g, found, 0, from + i * step[SOURCE], index_at + i * step[INDEX], n);
            pick((char *)picked, source->data, found, of_item_size(source->dtype), n);
            of_convert(of_address(target, to + i * step[TARGET]), target->dtype, step[TARGET],
                       picked, source->dtype, 1, n);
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
    of_loop_run(context, &g.loop, g.loop.strides[0][INDEX] ? 8 : 1, visit, &g);
}
