/* Rows that a kernel cannot use in place are copied to and from dense ones, a batch at a time. They
 * are then converted once, not in every pass, and a transposition is made in tiles. Part of
 * reduce.c. */

#include "rectangle.h"

enum { STAGE_BYTES = 74 * 1024, CACHED_BYTES = 16384, TURNED_ROWS = 16, LEAST_TURNED_ROWS = 4 };

static bool is_output(const reducing *r, int k) { return k >= r->job->input_count; }

static int64_t staged_row_bytes(const reducing *r, int k) {
    return r->problem.count * of_item_size(r->job->operands[k].dtype);
}

/* Such an input is staged once. */
static bool is_shared(const reducing *r, int k) { return r->kept.strides[0][k] == 0; }

/* Sets `staged` and `staged_rows`, and says whether they would be worth it for lanes along rows. */
static bool plan_stage(reducing *r) {
    const of_reduce_job *job = r->job;
    const of_loop *reduced = &r->problem.reduced;
    if (reduced->total < job->lanes || reduced->total > STAGE_BYTES) return false;
    int64_t room = STAGE_BYTES, per_row = 0;
    bool turns = false;
    r->staged = 0;
    for (int k = 0; k < job->operand_count; k++) {
        const int64_t step = reduced->strides[0][k];
        if (step == 0 || (is_dense(reduced, k) && of_needs_no_conversion(&job->operands[k])))
            continue;
        r->staged |= 1u << k;
        turns |= step != 1 && r->kept.strides[0][k] == 1;
        room -= OF_SCRATCH_ALIGNMENT + (is_shared(r, k) ? staged_row_bytes(r, k) : 0);
        per_row += is_shared(r, k) ? 0 : staged_row_bytes(r, k);
    }
    if (!r->staged || room < per_row) return false;
    const int64_t wanted = of_max(CACHED_BYTES / of_max(per_row, 1), turns ? TURNED_ROWS : 1);
    r->staged_rows = of_min(wanted, room / of_max(per_row, 1));
    if (r->staged_rows > 8) r->staged_rows -= r->staged_rows % 8; /* kernels take 8 together */
    if (turns) return r->staged_rows >= LEAST_TURNED_ROWS;
    return job->passes > 1 || reduced->total < OF_LINE;
}

static void move_rows(const reducing *r, int k, int64_t offset, int64_t rows, char *stage) {
    const of_operand *operand = &r->job->operands[k];
    const of_tensor *t = operand->tensor;
    const int64_t count = r->problem.count, row_step = r->kept.strides[0][k];
    if (r->problem.reduced.rank > 1 || t->origin == OF_POSITION ||
        (operand->through != operand->dtype && operand->through != t->dtype)) {
        for (int64_t row = 0; row < rows; row++)
            of_move_line(&r->problem, k, offset + row * row_step, 0, count,
                         stage + row * staged_row_bytes(r, k), is_output(r, k));
        return;
    }
    const of_rectangle dense = {stage, operand->dtype, 1, count};
    const of_rectangle stored = {of_address(t, offset), t->dtype, r->problem.reduced.strides[0][k],
                                 row_step};
    if (is_output(r, k)) of_copy_rectangle(stored, dense, rows, count);
    else of_copy_rectangle(dense, stored, rows, count);
}

static void visit_staged(const void *closure, const int64_t *first, int64_t lines, int64_t rows) {
    const reducing *r = closure;
    const of_reduce_job *job = r->job;
    _Alignas(OF_SCRATCH_ALIGNMENT) char stage[STAGE_BYTES];
    int64_t row_strides[OF_MAX_OPERANDS], offsets[OF_MAX_OPERANDS], places[OF_MAX_OPERANDS];
    int64_t held[OF_MAX_OPERANDS], held_rows[OF_MAX_OPERANDS] = {0};
    of_tensor tensors[OF_MAX_OPERANDS];
    of_operand operands[OF_MAX_OPERANDS];
    of_reduction problem = r->problem;
    problem.operands = operands, problem.line = &problem.reduced, problem.row_strides = row_strides;
    problem.in_place_bits |= r->staged;
    for (int k = 0, used = 0; k < job->operand_count; k++) {
        row_strides[k] = r->kept.strides[0][k];
        operands[k] = job->operands[k];
        if (!(r->staged >> k & 1)) continue;
        problem.in_place[k] = tensors[k].data = stage + used;
        tensors[k].dtype = operands[k].through = operands[k].dtype, tensors[k].origin = OF_STORED;
        operands[k].tensor = &tensors[k];
        for (int64_t d = 0, step = 1; d < problem.reduced.rank; step *= problem.reduced.shape[d++])
            problem.reduced.strides[d][k] = step;
        if (!is_shared(r, k)) row_strides[k] = problem.count;
        used += (int)(staged_row_bytes(r, k) * (is_shared(r, k) ? 1 : r->staged_rows));
        used += -used & (OF_SCRATCH_ALIGNMENT - 1);
    }
    for (int64_t line = 0; line < lines; line++) {
        for (int64_t row = 0; row < rows; row += r->staged_rows) {
            const int64_t n = of_min(r->staged_rows, rows - row);
            for (int k = 0; k < job->operand_count; k++) {
                places[k] = first[k] + line * r->kept.strides[1][k] + row * r->kept.strides[0][k];
                offsets[k] = r->staged >> k & 1 ? 0 : places[k];
                const int64_t needed = is_shared(r, k) ? 1 : n;
                if (!(r->staged >> k & 1) || is_output(r, k)) continue;
                if (held_rows[k] == needed && held[k] == places[k]) continue;
                move_rows(r, k, places[k], needed, problem.in_place[k]);
                held[k] = places[k], held_rows[k] = needed;
            }
            job->along(&problem, offsets, n, NULL, job->uniforms);
            for (int k = job->input_count; k < job->operand_count; k++)
                if (r->staged >> k & 1) move_rows(r, k, places[k], n, problem.in_place[k]);
        }
    }
}
