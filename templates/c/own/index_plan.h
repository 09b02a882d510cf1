/* Advanced indexing, as three nested walks: the dims that come before the picks in the result,
 * the picks (the indices' broadcast shape), and the dims after them. The picks' offsets are worked
 * out a block at a time, so no scratch is needed. */
#ifndef OF_INDEX_PLAN_H
#define OF_INDEX_PLAN_H

#include "index_mask.h"
#include "loops.h"

enum { INDEX_SHARED_ROW_BYTES = 256, INDEX_LEAST_CUT_BYTES = 1024 };

/* One of the indices. An integer one uses `scan.dims` to walk its own elements, broadcast. */
typedef struct {
    mask_scan scan;
    bool is_mask;
    int64_t size, stride; /* of the indexed dim; a mask's size is how many it has set */
} index_entry;

typedef struct {
    index_entry entries[OF_MAX_RANK];
    int entry_count;
    walk outer, picks, inner;
    int64_t start;        /* the offset that masks with one element set add to every pick */
    int64_t lowest, span; /* the range of the offsets that the entries can give */
    int64_t item_size;
    bool may_repeat; /* two picks may be the same place */

    int64_t outer_parts, pick_parts, inner_parts;
    int64_t owners; /* tasks that see the same picks, and each keep a range of offsets */
    index_visitor visit;
    const void *closure;
} index_plan;

static inline bool index_is_mask(const of_tensor *t) {
    return t->dtype == OF_BOOL || t->dtype == OF_UINT8;
}

/* Broadcasts `shape`, which is aligned to the right, with a size `from_right` dims from its end. */
static inline void index_broadcast(int64_t *shape, int64_t from_right, int64_t size) {
    if (size != 1) shape[OF_MAX_RANK - 1 - from_right] = size;
}

static inline void index_add_mask(const of_context *context, index_plan *p, const of_tensor *mask,
                                  const int64_t *strides, int64_t *shape) {
    index_entry *entry = &p->entries[p->entry_count];
    entry->is_mask = true;
    mask_start(&entry->scan, mask, strides);
    entry->size = mask_count(context, &entry->scan, entry->scan.dims.total / (8 * WALK_BLOCK));
    index_broadcast(shape, 0, entry->size);
    if (entry->size != 1) {
        p->entry_count++;
        return;
    }
    int64_t found[WALK_BLOCK];
    walk_cursor c;
    mask_seek(&entry->scan, &c, 0, found);
    if (mask_find(&entry->scan, &c, found, 1)) p->start += found[0];
}

static inline void index_add_integers(index_plan *p, const of_tensor *index, int64_t size,
                                      int64_t stride, int64_t *shape) {
    index_entry *entry = &p->entries[p->entry_count++];
    entry->scan.tensor = index, entry->is_mask = false, entry->size = size, entry->stride = stride;
    for (int64_t d = 0; d < index->rank; d++)
        index_broadcast(shape, index->rank - 1 - d, index->shape[d]);
}

/* `indexed` is not empty. `listed` broadcasts to the shape that indexing it gives. */
static inline void index_describe(const of_context *context, index_plan *p,
                                  const of_tensor *indexed, of_tensors indices,
                                  const of_tensor *listed) {
    int64_t shape[OF_MAX_RANK], pick_rank = 0, used = 0, first = -1, stop = 0, picked_dims = 0;
    bool is_picked[OF_MAX_RANK] = {0};
    for (int d = 0; d < OF_MAX_RANK; d++) shape[d] = 1;
    p->entry_count = 0, p->start = p->lowest = 0, p->span = 1;
    p->item_size = of_item_size(indexed->dtype);
    for (int64_t k = 0; k < indices.count; k++) {
        const of_tensor *t = &indices.items[k];
        if (of_absent(t)) {
            used++;
            continue;
        }
        const bool is_mask = index_is_mask(t);
        if (is_mask) index_add_mask(context, p, t, indexed->strides + used, shape);
        else index_add_integers(p, t, indexed->shape[used], indexed->strides[used], shape);
        pick_rank = of_max(pick_rank, is_mask ? 1 : t->rank);
        if (first < 0) first = used;
        for (stop = used + (is_mask ? t->rank : 1); used < stop; used++, picked_dims++) {
            const int64_t reach = (indexed->shape[used] - 1) * indexed->strides[used];
            p->lowest += of_min(reach, 0), p->span += of_max(reach, -reach);
            is_picked[used] = true;
        }
    }
    /* Picks from dims that are not neighbours come first in the result. */
    if (stop - first != picked_dims) first = 0;

    const int64_t rank = indexed->rank - picked_dims + pick_rank;
    walk_start(&p->outer), walk_start(&p->picks), walk_start(&p->inner);
    for (int64_t d = 0, kept = 0; d < indexed->rank; d++) {
        if (is_picked[d]) continue;
        const int64_t at = kept++ + (d < first ? 0 : pick_rank);
        walk_add(d < first ? &p->outer : &p->inner, indexed->shape[d], indexed->strides[d],
                 of_broadcast_stride(listed, rank, at));
    }
    const int64_t *sizes = shape + OF_MAX_RANK - pick_rank;
    for (int64_t d = 0; d < pick_rank; d++)
        walk_add(&p->picks, sizes[d], 0, of_broadcast_stride(listed, rank, first + d));

    p->may_repeat = true;
    for (index_entry *entry = p->entries; entry < p->entries + p->entry_count; entry++) {
        if (entry->is_mask) {
            if (entry->size == p->picks.total) p->may_repeat = false;
            continue;
        }
        walk_start(&entry->scan.dims);
        for (int64_t d = 0; d < pick_rank; d++)
            walk_add(&entry->scan.dims, sizes[d], 0,
                     of_broadcast_stride(entry->scan.tensor, pick_rank, d));
    }
}

/* The rules have checked the indices; a stray one is clamped, never followed. */
#define INDEX_ADD_OFFSETS(Index, step)                                  \
    for (int64_t i = 0; i < run; i++) {                                 \
        const int64_t given = ((const Index *)from)[i * (step)];        \
        const uint64_t at = (uint64_t)(given + (given < 0 ? size : 0)); \
        found[i] += (int64_t)(at < (uint64_t)size ? at : 0) * stride;   \
    }

static inline void index_locate_integers(const index_entry *entry, walk_cursor *c,
                                         int64_t *restrict found, int64_t count) {
    const walk *dims = &entry->scan.dims;
    const int64_t size = entry->size, stride = entry->stride, step = walk_step(dims, LISTED);
    for (int64_t run; count; found += run, count -= run) {
        run = of_min(walk_run(dims, c), count);
        const void *from = of_address(entry->scan.tensor, c->offsets[LISTED]);
        if (entry->scan.tensor->dtype == OF_INT32) {
            INDEX_ADD_OFFSETS(int32_t, step)
        } else if (step == 1) {
            INDEX_ADD_OFFSETS(int64_t, 1)
        } else {
            INDEX_ADD_OFFSETS(int64_t, step)
        }
        walk_advance(dims, c, run);
    }
}

/* A mask runs along the picks' last dim, and starts again with each of their rows. */
static inline void index_locate_mask(const index_entry *entry, walk_cursor *c, int64_t first,
                                     int64_t *found, int64_t count) {
    int64_t offsets[WALK_BLOCK];
    for (int64_t run, rank = first % entry->size; count; found += run, count -= run, rank = 0) {
        if (rank == 0) mask_seek(&entry->scan, c, 0, offsets);
        run = of_min(entry->size - rank, count);
        const int64_t kept = mask_find(&entry->scan, c, offsets, run);
        for (int64_t i = 0; i < kept; i++) found[i] += offsets[i];
    }
}

/* Visits `block`'s picks for one share of the outer and the inner dims. */
static inline void index_visit_picks(const index_plan *p, index_block *block, int64_t listed,
                                     const walk_cursor *outer_share,
                                     const walk_cursor *inner_share) {
    for (walk_cursor outer = *outer_share; outer.left;) {
        block->sheets = walk_run(&p->outer, &outer);
        for (walk_cursor inner = *inner_share; inner.left;) {
            block->length = walk_run(&p->inner, &inner);
            block->start[INDEXED] = p->start + outer.offsets[INDEXED] + inner.offsets[INDEXED];
            block->start[LISTED] = listed + outer.offsets[LISTED] + inner.offsets[LISTED];
            p->visit(p->closure, block);
            walk_advance(&p->inner, &inner, block->length);
        }
        walk_advance(&p->outer, &outer, block->sheets);
    }
}

static inline void index_task(void *closure, int64_t task, int worker) {
    (void)worker;
    const index_plan *p = closure;
    walk_cursor outer, picks, inner, cursors[OF_MAX_RANK];
    const int64_t owner = task % p->owners;
    walk_seek_share(&p->inner, &inner, (task /= p->owners) % p->inner_parts, p->inner_parts);
    const int64_t pick_part = (task /= p->inner_parts) % p->pick_parts;
    walk_seek_share(&p->picks, &picks, pick_part, p->pick_parts);
    walk_seek_share(&p->outer, &outer, task / p->pick_parts, p->outer_parts);
    const int64_t low = p->lowest + walk_cut(p->span, owner, p->owners);
    const int64_t high = p->lowest + walk_cut(p->span, owner + 1, p->owners);

    int64_t found[WALK_BLOCK], first = walk_cut(p->picks.total, pick_part, p->pick_parts);
    for (int e = 0; e < p->entry_count; e++) {
        const index_entry *entry = &p->entries[e];
        if (entry->is_mask) mask_seek(&entry->scan, &cursors[e], first % entry->size, found);
        else walk_seek(&entry->scan.dims, &cursors[e], first, picks.left);
    }
    index_block block = {.pick_step = walk_step(&p->picks, LISTED)};
    for (int side = INDEXED; side <= LISTED; side++) {
        block.sheet_step[side] = walk_step(&p->outer, side);
        block.step[side] = walk_step(&p->inner, side);
    }
    for (int64_t count; picks.left; first += count) {
        count = of_min(picks.left, WALK_BLOCK);
        memset(found, 0, (size_t)count * sizeof *found);
        for (int e = 0; e < p->entry_count; e++) {
            const index_entry *entry = &p->entries[e];
            if (entry->is_mask) index_locate_mask(entry, &cursors[e], first, found, count);
            else index_locate_integers(entry, &cursors[e], found, count);
        }
        for (int64_t i = 0, run; i < count; i += run) {
            run = of_min(walk_run(&p->picks, &picks), count - i);
            const bool is_own = p->owners == 1 || (found[i] >= low && found[i] < high);
            for (int64_t j = 1; p->owners > 1 && j < run; j++)
                if ((found[i + j] >= low && found[i + j] < high) != is_own) run = j;
            block.found = found + i, block.picks = run;
            if (is_own) index_visit_picks(p, &block, picks.offsets[LISTED], &outer, &inner);
            walk_advance(&p->picks, &picks, run);
        }
    }
}

/* With `writes`, all the picks of any one place are visited by the same task, in order. */
static inline void index_visit(const of_context *context, index_plan *p, bool writes,
                               index_visitor visit, const void *closure) {
    if (p->picks.total == 0) return;
    const int64_t row_bytes = of_min(p->inner.total, INT32_MAX) * p->item_size;
    const double rows = (double)p->outer.total * (double)p->picks.total;
    int64_t tasks = walk_tasks(context, rows * (1 + walk_row_work(p->inner.total, p->item_size)));
    const bool is_ordered = writes && p->may_repeat;
    p->outer_parts = of_min(tasks, p->outer.total);
    tasks = of_ceil_div(tasks, p->outer_parts);
    p->pick_parts = is_ordered ? 1 : of_min(tasks, p->picks.total);
    tasks = of_ceil_div(tasks, p->pick_parts);
    if (is_ordered) tasks = of_min(tasks, of_ceil_div(context->threads, p->outer_parts));
    p->inner_parts = of_max(of_min(tasks, row_bytes / INDEX_LEAST_CUT_BYTES), 1);
    /* Every owner works out all the offsets, which pays only when rows are the larger cost. */
    p->owners = is_ordered && row_bytes >= INDEX_SHARED_ROW_BYTES ? tasks / p->inner_parts : 1;
    p->visit = visit, p->closure = closure;
    of_parallel(context, index_task, p,
                p->outer_parts * p->pick_parts * p->inner_parts * p->owners);
}

#endif
