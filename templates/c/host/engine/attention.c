/* softmax(formula(q k')) v as one launch; see docs/attention.md. Its arguments are listed in
 * runner/backends/cpu/attention.py. */
#define ATTENTION_WORDS (GEMM_HAS_BFLOAT16 && ATTENTION_BFLOAT16)

#include "attention_panels.h"

enum { TASKS_PER_THREAD = 4, LEAST_SHARED_WORK = 1 << 16 /* in multiply-adds */ };

/* Returns the size of the scratch. */
GEMM_SETUP int64_t arrange(attention *a, const of_value *args, const of_context *context) {
    *a = (attention){
        .out = args[0].as.tensor,
        .q = args[1].as.tensor,
        .k = args[2].as.tensor,
        .v = args[3].as.tensor,
        .operands = args[4].as.tensors,
        .formula = (const attention_formula *)(intptr_t)args[5].as.integer,
        .uniforms = args[6].as.tensor->data,
        .q_factor = (float)args[7].as.real,
        .k_factor = (float)args[8].as.real,
        .weights = (of_dtype)args[9].as.integer,
        .is_guarded = args[10].as.flag,
        .group = args[11].as.integer,
        .reads_cache = args[12].as.flag && args[4].as.tensors.count,
        .scratch = context->scratch,
    };
    const int64_t rows = a->q->rank - 2;
    a->queries = a->q->shape[rows], a->depth = a->q->shape[rows + 1];
    a->keys = a->v->shape[rows], a->width = a->v->shape[rows + 1];
    a->heads = of_numel(a->q) / (a->queries * a->depth);

    /* A task reads all of its group's keys and values, so it takes as many items as it can. */
    const bool is_few = has_few_queries(a);
    const int64_t tasks =
        context->threads * (is_few || context->threads == 1 ? 1 : TASKS_PER_THREAD);
    a->items = a->group * (is_few ? a->queries : of_ceil_div(a->queries, PANEL_QUERIES));
    a->shares = of_max(of_ceil_div(a->items, is_few ? most_rows(a) : TASK_PANELS),
                       of_min(a->items, of_ceil_div(tasks, a->heads / a->group)));

    a->worker_bytes = row_memory_at(a, NULL, &(row_memory){0});
    if (!is_few)
        a->worker_bytes = of_max(a->worker_bytes, panel_memory_at(a, NULL, &(panel_task){0}));
    int64_t used = a->worker_bytes * context->threads;
    for (int64_t n = 0; n < a->operands.count; n++) {
        const int64_t count = range_table_of(&a->operands.items[n]).count;
        a->ranges[n] = (range *)take_floats(a->scratch, &used, 2 * count);
    }
    return used;
}

static void attend(void *closure, int64_t index, int worker) {
    const attention *a = closure;
    /* Under a causal mask the last queries take longest, so they go first. */
    const int64_t group = index / a->shares, share = a->shares - 1 - index % a->shares;
    const int64_t first = a->items * share / a->shares;
    const int64_t count = a->items * (share + 1) / a->shares - first;
    char *scratch = a->scratch + worker * a->worker_bytes;
    if (!has_few_queries(a)) {
        attend_panels(a, scratch, group, first, count);
        return;
    }
    attention filled = *a;
    float beyond = -INFINITY;
    const int64_t row = group * a->items + first;
    if (a->reads_cache) filled.keys = filled_keys(a, row, count, &beyond);
    if (!attend_rows(&filled, scratch, row, count, beyond))
        attend_rows(a, scratch, row, count, -INFINITY);
}

of_status of_attention_plan(const of_value *args, of_call *call) {
    attention a;
    call->scratch_bytes = arrange(&a, args, &call->context);
    return OF_OK;
}

of_status of_attention_run(const of_value *args, of_call *call) {
    attention a;
    of_context context = call->context, alone = call->context;
    arrange(&a, args, &context);
    alone.threads = 1;
    for (int64_t n = 0; n < a.operands.count && (a.reads_cache || !has_few_queries(&a)); n++) {
        range_table table = range_table_of(&a.operands.items[n]);
        const bool is_small = of_numel(&table.distinct) < LEAST_SHARED_WORK;
        table.ranges = a.ranges[n];
        of_parallel(is_small ? &alone : &context, find_ranges, &table, table.count / table.blocks);
    }
    const bool is_small = a.heads * a.queries * a.keys * (a.depth + a.width) < LEAST_SHARED_WORK;
    of_parallel(is_small ? &alone : &context, attend, &a, a.heads / a.group * a.shares);
    return OF_OK;
}
