/* out = self, then out[indices] = values or out[indices] += values. `out` may be `self`.
 * OF_COMPUTE is the dtype that sums are made in. Each place gets its values in row-major order. */
#ifndef OF_INDEX_PUT_H
#define OF_INDEX_PUT_H

#include "copy.h"
#include "index_plan.h"
#include "vec.h"

enum {
    INDEX_PUT_LONG_SUM = 256, /* a float32 sum of more terms might drift */
    INDEX_PUT_PICKS_PER_BUCKET = 64
};

typedef union {
    float floats[WALK_BLOCK];
    double doubles[WALK_BLOCK];
} index_put_buffer;

OF_INLINE of_real index_put_sum(of_real a, of_real b) {
#if OF_IS_FLOAT
    return a + b;
#elif OF_COMPUTE == OF_BOOL
    return a || b;
#else
    return (of_real)((uint64_t)a + (uint64_t)b);
#endif
}

OF_INLINE void index_put_add_row(of_real *to, int64_t to_step, const of_real *from,
                                 int64_t from_step, int64_t length) {
    int64_t i = 0;
    if (to_step == 1 && (from_step == 1 || from_step == 0))
        for (; i + OF_LANES <= length; i += OF_LANES)
            v_store(to + i, v_add(v_load(to + i), from_step ? v_load(from + i) : v_splat(*from)));
    for (; i < length; i++) to[i * to_step] = index_put_sum(to[i * to_step], from[i * from_step]);
}

static void index_put_add(const void *closure, const index_block *block) {
    const index_pair *pair = closure;
    const index_block b = *block;
    of_real *sums = pair->target->data;
    const of_real *values = pair->source->data;
    if (b.length == 1) {
        INDEX_EACH_ROW(b, sums[indexed] = index_put_sum(sums[indexed], values[listed]))
        return;
    }
    INDEX_EACH_ROW(b, {
        INDEX_PREFETCH(sums + INDEX_COMING_ROW(b));
        index_put_add_row(sums + indexed, b.step[INDEXED], values + listed, b.step[LISTED],
                          b.length);
    })
}

static inline bool index_put_is_narrow(const of_tensor *out) {
    return OF_COMPUTE == OF_FLOAT32 && out->dtype != OF_FLOAT32;
}

/* Adds `count` dense values of the twin's dtype to evenly spaced places of it. */
OF_INLINE void index_put_add_wide(const of_tensor *twin, int64_t at, int64_t step, const void *wide,
                                  int64_t first, int64_t count) {
    if (twin->dtype == OF_COMPUTE) {
        index_put_add_row((of_real *)twin->data + at, step, (const of_real *)wide + first, 1,
                          count);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        ((double *)twin->data)[at + i * step] += ((const double *)wide)[first + i];
}

/* As index_put_add, into a twin that is wider than the values. */
static void index_put_add_to_twin(const void *closure, const index_block *block) {
    const of_tensor *twin = ((const index_pair *)closure)->target;
    const of_tensor *values = ((const index_pair *)closure)->source;
    const index_block b = *block;
    index_put_buffer wide;
    INDEX_EACH_ROW(b, {
        if (b.length == 1) {
            if (pick == 0)
                of_convert(&wide, twin->dtype, 1, of_address(values, listed), values->dtype,
                           b.pick_step, b.picks);
            index_put_add_wide(twin, indexed, 1, &wide, pick, 1);
            continue;
        }
        for (int64_t i = 0; i < b.length; i += WALK_BLOCK) {
            const int64_t count = of_min(b.length - i, WALK_BLOCK);
            of_convert(&wide, twin->dtype, 1, of_address(values, listed + i * b.step[LISTED]),
                       values->dtype, b.step[LISTED], count);
            index_put_add_wide(twin, indexed + i * b.step[INDEXED], b.step[INDEXED], &wide, 0,
                               count);
        }
    })
}

/* Converts the picked places between two tensors of the same layout. */
static void index_put_convert(const void *closure, const index_block *block) {
    const of_tensor *target = ((const index_pair *)closure)->target;
    const of_tensor *source = ((const index_pair *)closure)->source;
    index_block b = *block;
    if (b.length > 1) {
        INDEX_EACH_ROW(b, of_convert(of_address(target, indexed), target->dtype, b.step[INDEXED],
                                     of_address(source, indexed), source->dtype, b.step[INDEXED],
                                     b.length))
        return;
    }
    index_put_buffer before, after;
    const of_tensor taken = {.data = &before, .dtype = source->dtype};
    const of_tensor converted = {.data = &after, .dtype = target->dtype};
    b.sheets = 1, b.start[LISTED] = 0, b.pick_step = 1;
    for (int64_t sheet = 0; sheet < block->sheets; sheet++) {
        index_take(&(index_pair){&taken, source}, &b);
        of_convert(&after, target->dtype, 1, &before, source->dtype, 1, b.picks);
        index_place(&(index_pair){target, &converted}, &b);
        b.start[INDEXED] += b.sheet_step[INDEXED];
    }
}

/* How far a tensor's elements reach before its first (`sign` -1) or after it (1). */
static int64_t index_put_reach(const of_tensor *t, int sign) {
    int64_t reach = 0;
    for (int64_t d = 0; d < t->rank; d++)
        reach += of_max((t->shape[d] - 1) * t->strides[d] * sign, 0);
    return reach;
}

static int64_t index_put_span(const of_tensor *t) {
    return of_min(index_put_reach(t, -1) + 1 + index_put_reach(t, 1), (int64_t)1 << 58);
}

/* From shapes alone. A mask never picks a place twice, so only the integer indices count. */
static bool index_put_may_drift(of_tensors indices) {
    int64_t terms = 1;
    for (const of_tensor *t = indices.items; t < indices.items + indices.count; t++)
        if (!of_absent(t) && !index_is_mask(t) && terms <= INDEX_PUT_LONG_SUM)
            terms *= of_min(of_numel(t), INDEX_PUT_LONG_SUM + 1);
    return OF_COMPUTE == OF_FLOAT32 && terms > INDEX_PUT_LONG_SUM;
}

typedef struct {
    uint16_t *counts;
    uint64_t buckets;
    bool *is_long;
} index_put_census;

static void index_put_count(const void *closure, const index_block *block) {
    const index_put_census census = *(const index_put_census *)closure;
    bool is_long = false;
    for (int64_t i = 0; i < block->picks; i++) {
        const uint64_t hash = (uint64_t)block->found[i] * 0x9e3779b97f4a7c15u >> 32;
        is_long |= ++census.counts[hash * census.buckets >> 32] > INDEX_PUT_LONG_SUM;
    }
    *census.is_long |= is_long;
}

/* Counts the picks in hashed buckets, so it may err, but only by saying yes. */
static bool index_put_has_long_sum(const of_context *context, index_plan *plan, int64_t span) {
    const int64_t buckets = of_min(plan->picks.total / INDEX_PUT_PICKS_PER_BUCKET + 1, INT32_MAX);
    bool is_long = false;
    const index_put_census census = {context->scratch, (uint64_t)of_min(buckets, 4 * span),
                                     &is_long};
    memset(census.counts, 0, census.buckets * sizeof *census.counts);
    const walk outer = plan->outer, inner = plan->inner;
    walk_start(&plan->outer), walk_start(&plan->inner);
    index_visit(&(of_context){.threads = 1}, plan, true, index_put_count, &census);
    plan->outer = outer, plan->inner = inner;
    return is_long;
}

/* 16-bit floats are summed in a float32 twin of `out`, so that they are rounded once, and long sums
 * in a float64 one. Only the picked places of a twin are ever touched. */
static int64_t index_put_scratch(int threads, const of_tensor *out, const of_tensor *self,
                                 of_tensors indices, const of_tensor *values, bool accumulate) {
    (void)threads, (void)self, (void)values;
    if (!accumulate || of_numel(out) == 0) return 0;
    if (index_put_may_drift(indices)) return index_put_span(out) * (int64_t)sizeof(double);
    return index_put_is_narrow(out) ? index_put_span(out) * (int64_t)sizeof(float) : 0;
}

static void index_put_run(const of_context *context, const of_tensor *out, const of_tensor *self,
                          of_tensors indices, const of_tensor *values, bool accumulate) {
    if (of_numel(out) == 0) return;
    if (out->data != self->data) of_copy(context, out, self);
    of_counted number;
    values = of_as_counted(values, &number);
    index_plan plan;
    index_describe(context, &plan, out, indices, values);
    const bool is_long = accumulate && index_put_may_drift(indices) &&
                         index_put_has_long_sum(context, &plan, index_put_span(out));
    if (!is_long && !(accumulate && index_put_is_narrow(out))) {
        index_visit(context, &plan, true, accumulate ? index_put_add : index_place,
                    &(index_pair){out, values});
        return;
    }
    of_tensor twin = {.data = context->scratch, .dtype = is_long ? OF_FLOAT64 : OF_FLOAT32};
    twin.data = of_address(&twin, index_put_reach(out, -1));
    index_visit(context, &plan, true, index_put_convert, &(index_pair){&twin, out});
    index_visit(context, &plan, true, index_put_add_to_twin, &(index_pair){&twin, values});
    index_visit(context, &plan, true, index_put_convert, &(index_pair){out, &twin});
}

#endif
