#include "nest_tiles.h"

#include "copy.h"

enum {
    ENOUGH_TILES = 16,
    WORK_FOR_OWNERS = 1 << 17 /* less is done sooner by one thread */
};

of_tiling of_tiling_of(of_call *call, of_ints sizes, double cost, int64_t multiple, double wanted) {
    of_tiling tiling;
    if (cost < 0) cost = 0; /* of a loop whose bound is negative */
    if (wanted < 0) wanted = 0;
    tiling.block = tiling.count = tiling.owners = 1, tiling.cost = cost;
    for (int64_t d = 0; d < sizes.count; d++) {
        tiling.sizes[d] = sizes.items[d];
        if (sizes.items[d] <= 0) tiling.count = 0;
    }
    if (!sizes.count || !tiling.count) return tiling;
    for (int64_t d = 0; d < sizes.count - 1; d++)
        tiling.count = of_multiply(call, tiling.count, sizes.items[d]);
    const int64_t size = sizes.items[sizes.count - 1];
    const int64_t most = of_ceil_div(size, of_ceil_div(ENOUGH_TILES, of_max(tiling.count, 1)));
    const bool is_small = (double)size * (double)tiling.count * cost < WORK_FOR_OWNERS / 4;
    const int64_t block = of_min((int64_t)(wanted / (cost + 1)) + 1, is_small ? size : most);
    tiling.block = of_min(of_ceil_div(block, multiple) * multiple, size);
    tiling.count = of_multiply(call, tiling.count, of_ceil_div(size, tiling.block));
    tiling.cost = cost * (double)tiling.block;
    return tiling;
}

void of_add_owners(of_tiling *tiling, int threads) {
    if (tiling->count >= threads || tiling->cost < WORK_FOR_OWNERS) return;
    tiling->owners = threads;
    tiling->cost /= threads;
}

static int64_t describe(of_call *call, of_tensor *memory, of_dtype dtype, of_ints shape) {
    memory->dtype = dtype, memory->origin = OF_STORED, memory->rank = 0, memory->key = 0;
    if (!of_valid_shape(call, shape, of_item_size(dtype))) return 0;
    of_make_dense(memory, shape, OF_NO_INTS);
    return of_numel(memory) * of_item_size(dtype);
}

const of_tensor *of_temporary(of_call *call, of_tensor *memory, of_dtype dtype, of_ints shape,
                              const of_tensor *home, bool is_dense) {
    if (home && home->origin == OF_STORED && home->dtype == dtype &&
        of_same_ints(of_shape(home), shape) && (!is_dense || of_is_row_major(home)))
        return home;
    memory->data = of_reserve(call, describe(call, memory, dtype, shape));
    return memory;
}

const of_tensor *of_workers_temporary(of_call *call, of_tensor *memory, of_dtype dtype,
                                      of_ints shape) {
    /* Far enough apart that one core's prefetcher does not take another's lines. */
    const int64_t bytes = of_add(call, describe(call, memory, dtype, shape), 255) & -(int64_t)128;
    memory->data = of_reserve(call, of_multiply(call, bytes, call->context.threads));
    memory->key = bytes / of_item_size(dtype);
    return memory;
}

const of_tensor *of_tile_buffer(of_call *call, of_tensor *memory, of_dtype dtype,
                                const of_tensor *t, unsigned shared, int dim, int64_t block) {
    if (of_is_dense_along(t, dtype, dim)) return NULL;
    int64_t shape[OF_MAX_RANK] = {0}, stride = block;
    for (int d = 0; d < t->rank; d++)
        shape[d] = d == dim ? block : shared >> d & 1 ? 1 : t->shape[d];
    /* Converting and transposing are each quick only apart, so there may be a second tile. */
    const bool needs_two = t->dtype != dtype && !of_is_dense_along(t, t->dtype, dim);
    shape[dim] *= 1 + needs_two;
    of_workers_temporary(call, memory, dtype, (of_ints){shape, t->rank});
    memory->word = needs_two && of_ok(call) ? of_numel(memory) / 2 : 0;
    memory->shape[dim] = block;
    for (int d = (int)t->rank - 1; d >= 0 && of_ok(call); d--) {
        memory->strides[d] = d == dim ? 1 : shared >> d & 1 ? 0 : stride;
        if (d != dim) stride *= shape[d];
    }
    return memory;
}

void of_move_tile(const of_tensor *t, const of_tensor *buffer, int worker, of_ints corner, int dim,
                  int64_t count, bool is_outward) {
    of_tensor tile = *t, held = *buffer;
    held.shape[dim] = count;
    if (!of_numel(&held)) return;
    held.data = of_address(&held, worker * held.key);
    for (int d = 0; d < t->rank; d++) {
        tile.data = of_address(&tile, corner.items[d] * t->strides[d]);
        tile.shape[d] = held.shape[d];
    }
    of_tensor between = held; /* has `dim` outermost, as a tensor that needs it mostly does */
    between.data = of_address(&held, held.word);
    for (int d = 0; d < t->rank; d++) between.strides[d] /= buffer->shape[dim];
    between.strides[dim] = of_numel(&held) / count;
    const of_tensor *from = is_outward ? &held : &tile, *to = is_outward ? &tile : &held;
    const of_context alone = {.threads = 1};
    if (held.word) of_copy(&alone, &between, from);
    of_copy(&alone, to, held.word ? &between : from);
}
