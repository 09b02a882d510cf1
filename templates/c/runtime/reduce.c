#include "reduce.h"

#include <string.h>

#include "bytes.h"
#include "convert.h"

/* Below this many elements in a row, lanes are better spent across rows. */
enum { SHORT_ROW = 8 };
/* A dim this long is worth walking on its own. */
enum { LONG_RUN = 128 };
/* The least work, in additions, that is made a part of its own. */
enum { WORK_PER_PART = 32768 };

typedef struct {
    const of_reduce_job *job;
    of_reduction problem;
    of_loop kept;
    bool across;
    int64_t parts; /* of each row */
    int pass;
    unsigned staged; /* a bit for each operand; see reduce_staged.h */
    int64_t staged_rows;
} reducing;

/* Whether operand k is one value all along a line. */
static bool stands_still(const of_loop *line, int k) {
    for (int d = 0; d < line->rank; d++)
        if (line->strides[d][k]) return false;
    return true;
}

static bool is_dense(const of_loop *line, int k) {
    bool dense = line->strides[0][k] == 1;
    for (int d = 1; d < line->rank; d++)
        dense &= line->strides[d][k] == line->strides[d - 1][k] * line->shape[d - 1];
    return dense;
}

/* A run is a stretch of a line's innermost dim. */
static inline void move_run(const of_operand *operand, int64_t offset, int64_t step, char *packed,
                            int64_t count, bool store) {
    const of_tensor *t = operand->tensor;
    if (step == 1 && of_needs_no_conversion(operand)) {
        char *place = of_address(t, offset);
        of_copy_bytes(store ? place : packed, store ? packed : place,
                      count * of_item_size(t->dtype));
    } else if (store) {
        of_convert(of_address(t, offset), t->dtype, step, packed, operand->dtype, 1, count);
    } else {
        of_read(packed, operand->dtype, operand->through, t, offset, step, count);
    }
}

void of_move_line(const of_reduction *problem, int k, int64_t offset, int64_t start, int64_t count,
                  void *buffer, bool store) {
    const of_loop *line = problem->line;
    const of_operand *operand = &problem->operands[k];
    const int64_t size = of_item_size(operand->dtype), step = line->strides[0][k];
    if (!store && count < problem->lanes) memset(buffer, 0, (size_t)(problem->lanes * size));
    if (count == 0) return;
    if (line->rank <= 1 || problem->still_bits >> k & 1) {
        move_run(operand, offset + start * step, step, buffer, count, store);
        return;
    }
    /* Runs may be short, so they follow each other along the second dim with nothing to divide. */
    const int64_t width = line->shape[0], height = line->shape[1];
    for (int64_t done = 0; done < count;) {
        int64_t offsets[OF_MAX_OPERANDS], run = (start + done) / width;
        of_loop_offsets(line, 1, run, offsets);
        int64_t at = offset + offsets[k], column = (start + done) % width;
        for (run %= height; run < height && done < count; run++, column = 0) {
            const int64_t n = of_min(count - done, width - column);
            move_run(operand, at + column * step, step, (char *)buffer + done * size, n, store);
            at += line->strides[1][k];
            done += n;
        }
    }
}

const void *of_fetch_line(const of_reduction *problem, int k, int64_t offset, int64_t start,
                          int64_t count, void *buffer) {
    const of_loop *line = problem->line;
    const of_operand *operand = &problem->operands[k];
    if (line->strides[0][k] == 1 && count >= problem->lanes && of_needs_no_conversion(operand) &&
        start % line->shape[0] + count <= line->shape[0]) {
        int64_t offsets[OF_MAX_OPERANDS];
        of_loop_offsets(line, 0, start, offsets);
        return of_address(operand->tensor, offset + offsets[k]);
    }
    of_move_line(problem, k, offset, start, count, buffer, false);
    return buffer;
}

static void visit(const void *closure, const int64_t *first, int64_t lines, int64_t rows) {
    const reducing *r = closure;
    const of_reduce_job *job = r->job;
    const int64_t batch = r->across ? OF_LINE : rows;
    int64_t offsets[OF_MAX_OPERANDS];
    for (int64_t line = 0; line < lines; line++) {
        for (int64_t row = 0; row < rows; row += batch) {
            for (int k = 0; k < job->operand_count; k++)
                offsets[k] = first[k] + line * r->kept.strides[1][k] + row * r->kept.strides[0][k];
            if (r->across)
                job->across(&r->problem, offsets, of_min(batch, rows - row), job->uniforms);
            else job->along(&r->problem, offsets, rows, NULL, job->uniforms);
        }
    }
}

#ifdef OF_PORTABLE
#define plan_stage(r) false
#define visit_staged visit
#else
#include "reduce_staged.h"
#endif

/* Whether some operand is dense along the rows, and would have to be gathered across them. */
static bool crosses_the_grain(const reducing *r) {
    for (int k = 0; k < r->job->operand_count; k++)
        if (r->problem.reduced.strides[0][k] == 1 && r->kept.strides[0][k] > 1) return true;
    return false;
}

static int64_t part_start(const reducing *r, int64_t part) {
    const int64_t count = r->problem.count;
    return part == r->parts ? count : count / OF_LINE * part / r->parts * OF_LINE;
}

static void reduce_part(void *closure, int64_t index, int worker) {
    (void)worker;
    const reducing *r = closure;
    const int64_t at = index % r->parts;
    const of_part part = {
        .pass = r->pass,
        .start = part_start(r, at),
        .stop = part_start(r, at + 1),
        .first = index - at,
        .own = index,
        .count = r->parts,
        .totals = r->job->totals,
    };
    int64_t offsets[OF_MAX_OPERANDS];
    of_loop_offsets(&r->kept, 0, index / r->parts, offsets);
    r->job->along(&r->problem, offsets, 1, &part, r->job->uniforms);
}

static void reduce_in_parts(const of_context *context, reducing *r) {
    for (r->pass = 0; r->pass < r->job->passes; r->pass++)
        of_parallel(context, reduce_part, r, r->kept.total * r->parts);
    for (int64_t row = 0; r->job->per_row && row < r->kept.total; row++)
        reduce_part(r, row * r->parts, 0);
}

/* A power of two, so that the usual thread counts share the parts evenly. */
static int64_t parts_per_row(const reducing *r) {
    const int64_t least = of_max(WORK_PER_PART / r->job->cost, OF_LINE), rows = r->kept.total;
    if (r->across || rows == 0 || rows > OF_MAX_PARTS / 4) return 1;
    const int64_t most = of_min(r->problem.count / least, OF_MAX_PARTS / rows);
    int64_t parts = 1;
    while (2 * parts <= most) parts *= 2;
    return parts;
}

static void add_outermost(of_loop *loop, int64_t size, const int64_t *strides) {
    if (size == 1) return;
    memcpy(loop->strides[loop->rank], strides, (size_t)loop->operand_count * sizeof *strides);
    loop->shape[loop->rank++] = size;
    loop->total *= size;
}

static void split_dims(reducing *r) {
    const of_reduce_job *job = r->job;
    const of_tensor *domain = job->operands[0].tensor;
    of_loop_start(&r->kept, job->operand_count);
    of_loop_start(&r->problem.reduced, job->operand_count);
    int64_t row_result_stride = 1;
    for (int64_t d = domain->rank - 1; d >= 0; d--) {
        bool is_reduced = false;
        for (int64_t i = 0; i < job->over.count; i++) is_reduced |= job->over.items[i] == d;
        int64_t strides[OF_MAX_OPERANDS];
        for (int k = 0; k < job->operand_count; k++) {
            if (job->per_row >> k & 1) strides[k] = is_reduced ? 0 : row_result_stride;
            else strides[k] = of_broadcast_stride(job->operands[k].tensor, domain->rank, d);
        }
        if (is_reduced && job->in_order)
            add_outermost(&r->problem.reduced, domain->shape[d], strides);
        else of_loop_add(is_reduced ? &r->problem.reduced : &r->kept, domain->shape[d], strides);
        if (!is_reduced) row_result_stride *= domain->shape[d];
    }
    of_loop_finish(&r->kept);
    of_loop_finish(&r->problem.reduced);
}

void of_reduce(const of_context *context, const of_reduce_job *job) {
    reducing r;
    of_reduction *problem = &r.problem;
    r.job = job;
    split_dims(&r);
    const of_loop *reduced = &problem->reduced;
    if (reduced->total == 0 && !job->per_row) return;
    problem->operands = job->operands;
    problem->count = reduced->total;
    problem->lanes = job->lanes;
    problem->row_strides = r.kept.strides[0];

    const int64_t neighbours = r.kept.shape[0];
    const bool rows_interleave = r.kept.strides[0][0] == 1 && reduced->strides[0][0] != 1;
    const int64_t short_row = reduced->rank > 1 ? SHORT_ROW : of_max(job->lanes, SHORT_ROW);
    /* A line that is less than a vector would be fetched a step at a time. */
    const int64_t narrow_line = of_min(of_max(job->lanes, SHORT_ROW), 2 * SHORT_ROW);
    const bool may_stage = plan_stage(&r);
    r.across =
        (rows_interleave && neighbours >= narrow_line && !(may_stage && crosses_the_grain(&r))) ||
        (reduced->shape[0] < short_row && neighbours >= 2 * SHORT_ROW);
    problem->in_place_bits = problem->still_bits = 0;
    const of_loop *line = problem->line = r.across ? &r.kept : reduced;
    for (int k = 0; k < job->operand_count; k++) {
        const bool dense = r.across ? line->strides[0][k] == 1 : is_dense(line, k);
        const of_operand *operand = &job->operands[k];
        problem->in_place[k] =
            dense && of_needs_no_conversion(operand) ? operand->tensor->data : NULL;
        problem->in_place_bits |= (unsigned)(problem->in_place[k] != NULL) << k;
        problem->still_bits |= (unsigned)stands_still(line, k) << k;
    }
    problem->run = reduced->rank <= 1 || reduced->shape[0] >= LONG_RUN ? reduced->shape[0] : 0;
    r.parts = parts_per_row(&r);
    if (r.parts > 1) reduce_in_parts(context, &r);
    else {
        /* Narrow lines would have every thread walk all of the memory. */
        const int64_t width = of_max(of_min(neighbours / context->threads, OF_LINE / 2), 32);
        of_loop_run_coarsely(context, &r.kept, job->cost * of_min(problem->count + 16, 1 << 20),
                             r.across ? width : 1, may_stage && !r.across ? visit_staged : visit,
                             &r);
    }
}
