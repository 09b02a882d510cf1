/* What a loop nest decides while planning: its temporaries, and the tiles that threads share. */
#ifndef OF_NEST_TILES_H
#define OF_NEST_TILES_H

#include "rules.h"
#include "shares.h"

/* A tile has one value of each of the outer indices, and `block` values of the last. The results
 * do not depend on the thread count, and so nor does `block`. */
typedef struct {
    int64_t sizes[OF_MAX_RANK + 1];
    int64_t block, count;
    int64_t owners; /* of a scatter: each walks every tile, but writes only its own rows */
    double cost;    /* of one tile, in additions */
} of_tiling;

/* `cost` is that of one value of every index. `block` becomes a multiple of `multiple`, and a tile
 * costs about `wanted` unless that would leave too few. */
of_tiling of_tiling_of(of_call *call, of_ints sizes, double cost, int64_t multiple, double wanted);
/* Gives a scatter several owners, if it has too few tiles for the threads. */
void of_add_owners(of_tiling *tiling, int threads);

/* `at` gets each index's first value in the tile, and then the owner. */
static inline void of_find_tile(const of_tiling *tiling, int rank, int64_t tile, int64_t *at) {
    for (int d = rank - 1; d >= 0; d--) {
        const int64_t block = d == rank - 1 ? tiling->block : 1;
        const int64_t count = tile ? of_ceil_div(tiling->sizes[d], block) : 1;
        at[d] = tile ? tile % count * block : 0;
        tile = tile ? tile / count : 0;
    }
    at[rank] = tile;
}

static inline void of_next_tile(const of_tiling *tiling, int rank, int64_t *at) {
    int d = rank - 1;
    for (; d >= 0 && (at[d] += d == rank - 1 ? tiling->block : 1) >= tiling->sizes[d]; d--)
        at[d] = 0;
    if (d < 0) at[rank]++;
}

/* Where the rows of an owner begin, in a dim of that size. */
static inline int64_t of_owned_from(const of_tiling *tiling, int64_t owner, int64_t size) {
    return owner == tiling->owners ? size : size / tiling->owners * owner;
}

static inline void of_run_tiles(const of_context *context, const of_tiling *tiling,
                                of_share_task task, const void *frame) {
    of_share(context, tiling->count * tiling->owners, tiling->cost, task, frame);
}

/* A row-major temporary in scratch, described in `memory`. It is `home` instead, if that is given
 * and would serve: with that dtype and, if `is_dense`, row-major. */
const of_tensor *of_temporary(of_call *call, of_tensor *memory, of_dtype dtype, of_ints shape,
                              const of_tensor *home, bool is_dense);
/* One of that shape for each worker. Its `key` is the distance from one to the next. */
const of_tensor *of_workers_temporary(of_call *call, of_tensor *memory, of_dtype dtype,
                                      of_ints shape);

static inline bool of_is_dense_along(const of_tensor *t, of_dtype dtype, int dim) {
    return t->dtype == dtype && (t->strides[dim] == 1 || t->shape[dim] <= 1);
}

/* NULL if `t` is dense along `dim`. Otherwise each worker gets room for a tile of it that is: with
 * `block` positions of that dim, and one of each other dim that has its bit in `shared`. */
const of_tensor *of_tile_buffer(of_call *call, of_tensor *memory, of_dtype dtype,
                                const of_tensor *t, unsigned shared, int dim, int64_t block);
/* Copies the tile at `corner`, which has `count` positions along `dim`, to or from the buffer. */
void of_move_tile(const of_tensor *t, const of_tensor *buffer, int worker, of_ints corner, int dim,
                  int64_t count, bool is_outward);

#endif
