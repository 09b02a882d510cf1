#include "nest_tiles.h"

enum {
    ENOUGH_TILES = 16,
    WORK_FOR_OWNERS = 1 << 17 /* less is done sooner by one thread */
};

of_tiling of_tiling_of(of_call *call, of_ints sizes, double cost, int64_t multiple, double wanted) {
    of_tiling tiling;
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
