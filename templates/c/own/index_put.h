/* out = self, then out[indices] = values or out[indices] += values. `out` may be `self`.
 * OF_COMPUTE is the dtype that sums are made in. Each place gets its values in row-major order. */
#ifndef OF_INDEX_PUT_H
#define OF_INDEX_PUT_H

#include "copy.h"
#include "index_plan.h"
#include "vec.h"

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

/* As index_put_add, for 16-bit values. */
static void index_put_add_narrow(const void *closure, const index_block *block) {
    const index_pair *pair = closure;
    const of_tensor *values = pair->source;
    const index_block b = *block;
    of_real *sums = pair->target->data, wide[WALK_BLOCK];
    INDEX_EACH_ROW(b, {
        if (b.length == 1) {
            if (pick == 0)
                of_convert(wide, OF_COMPUTE, 1, of_address(values, listed), values->dtype,
                           b.pick_step, b.picks);
            sums[indexed] = index_put_sum(sums[indexed], wide[pick]);
            continue;
        }
        for (int64_t i = 0; i < b.length; i += WALK_BLOCK) {
            const int64_t count = of_min(b.length - i, WALK_BLOCK);
            of_convert(wide, OF_COMPUTE, 1, of_address(values, listed + i * b.step[LISTED]),
                       values->dtype, b.step[LISTED], count);
            index_put_add_row(sums + indexed + i * b.step[INDEXED], b.step[INDEXED], wide, 1,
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
    float before[WALK_BLOCK], after[WALK_BLOCK];
    const of_tensor taken = {.data = before, .dtype = source->dtype};
    const of_tensor converted = {.data = after, .dtype = target->dtype};
    b.sheets = 1, b.start[LISTED] = 0, b.pick_step = 1;
    for (int64_t sheet = 0; sheet < block->sheets; sheet++) {
        index_take(&(index_pair){&taken, source}, &b);
        of_convert(after, target->dtype, 1, before, source->dtype, 1, b.picks);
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

/* 16-bit floats are summed in a float32 twin of `out`, so that they are rounded once. Only the
 * picked places of the twin are ever touched. */
static int64_t index_put_scratch(int threads, const of_tensor *out, const of_tensor *self,
                                 of_tensors indices, const of_tensor *values, bool accumulate) {
    (void)threads, (void)self, (void)indices, (void)values;
    if (!accumulate || !index_put_is_narrow(out) || of_numel(out) == 0) return 0;
    const int64_t span = index_put_reach(out, -1) + 1 + index_put_reach(out, 1);
    return of_min(span, (int64_t)1 << 58) * (int64_t)sizeof(float);
}

static void index_put_run(const of_context *context, const of_tensor *out, const of_tensor *self,
                          of_tensors indices, const of_tensor *values, bool accumulate) {
    if (of_numel(out) == 0) return;
    if (out->data != self->data) of_copy(context, out, self);
    index_number number;
    values = index_as_counted(values, &number);
    index_plan plan;
    index_describe(context, &plan, out, indices, values);
    if (!accumulate || !index_put_is_narrow(out)) {
        index_visit(context, &plan, true, accumulate ? index_put_add : index_place,
                    &(index_pair){out, values});
        return;
    }
    const of_tensor twin = {.data = (float *)context->scratch + index_put_reach(out, -1),
                            .dtype = OF_FLOAT32};
    index_visit(context, &plan, true, index_put_convert, &(index_pair){&twin, out});
    index_visit(context, &plan, true, index_put_add_narrow, &(index_pair){&twin, values});
    index_visit(context, &plan, true, index_put_convert, &(index_pair){out, &twin});
}

#endif
