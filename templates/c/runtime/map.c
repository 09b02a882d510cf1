#include "map.h"

#include <string.h>

#include "convert.h"

/* Operands that the kernel cannot read in place pass through blocks of this many elements. */
enum { BLOCK = 512 };

typedef struct {
    const of_map_job *job;
    of_loop loop;
    bool in_place[OF_MAX_OPERANDS];
    bool is_single[OF_MAX_OPERANDS];
    int64_t singles[OF_MAX_OPERANDS]; /* one-element operands, converted once */
    bool all_in_place;
} mapping;

static of_stream stream_in_place(const mapping *m, int k, int64_t offset) {
    const of_tensor *t = m->job->operands[k].tensor;
    if (m->is_single[k]) return (of_stream){(char *)&m->singles[k], 0, false};
    int64_t row_bytes = m->loop.strides[1][k] * of_item_size(t->dtype);
    return (of_stream){of_address(t, offset), row_bytes, m->loop.strides[0][k] != 0};
}

/* Moves a rectangle between a tensor and a dense block, along whichever side is longer. */
static void transfer(const mapping *m, int k, char *block, int64_t offset, int64_t rows,
                     int64_t count) {
    const of_operand *operand = &m->job->operands[k];
    const of_tensor *t = operand->tensor;
    const int64_t size = of_item_size(operand->dtype);
    const int64_t step = m->loop.strides[0][k], row_step = m->loop.strides[1][k];
    const bool is_plain = t->origin != OF_POSITION &&
                          (operand->through == operand->dtype || operand->through == t->dtype);
    if (row_step == step * count) count *= rows, rows = 1;
    const bool by_columns = is_plain && rows > count;
    for (int64_t line = 0; line < (by_columns ? count : rows); line++) {
        char *packed = block + (by_columns ? line : line * count) * size;
        int64_t at = offset + line * (by_columns ? step : row_step);
        int64_t n = by_columns ? rows : count, stride = by_columns ? row_step : step;
        int64_t packed_stride = by_columns ? count : 1;
        if (k < m->job->output_count)
            of_convert(of_address(t, at), t->dtype, stride, packed, operand->dtype, packed_stride,
                       n);
        else if (is_plain)
            of_convert(packed, operand->dtype, packed_stride, of_address(t, at), t->dtype, stride,
                       n);
        else of_read(packed, operand->dtype, operand->through, t, at, stride, n);
    }
}

static void visit_in_blocks(const mapping *m, const int64_t *offsets, int64_t all_rows,
                            int64_t all_columns) {
    const of_map_job *job = m->job;
    int64_t blocks[OF_MAX_OPERANDS][BLOCK], at[OF_MAX_OPERANDS];
    struct {
        int64_t offset, rows, count;
    } held[OF_MAX_OPERANDS] = {{0}};
    of_stream streams[OF_MAX_OPERANDS];
    bool packed[OF_MAX_OPERANDS];
    const int64_t band = of_max(BLOCK / all_columns, 1);
    for (int64_t row = 0; row < all_rows; row += band) {
        for (int64_t column = 0; column < all_columns; column += BLOCK) {
            int64_t rows = of_min(band, all_rows - row),
                    count = of_min(BLOCK, all_columns - column);
            /* Rows shorter than a vector are joined into one, which is padded if still too short.
             */
            const bool joined = count < job->lanes, padded = rows * count < job->lanes;
            for (int k = 0; k < job->operand_count; k++) {
                const int64_t step = m->loop.strides[0][k], row_step = m->loop.strides[1][k];
                at[k] = offsets[k] + row * row_step + column * step;
                packed[k] = !m->is_single[k] &&
                            (!m->in_place[k] || padded || (joined && row_step != step * count));
                if (!packed[k]) {
                    streams[k] = stream_in_place(m, k, at[k]);
                    continue;
                }
                char *block = (char *)blocks[k];
                const int64_t size = of_item_size(job->operands[k].dtype);
                streams[k] = (of_stream){block, count * size, true};
                /* An operand that repeats from band to band is packed once. */
                bool is_held =
                    held[k].offset == at[k] && held[k].rows == rows && held[k].count == count;
                if (k < job->output_count || is_held) continue;
                if (padded) memset(block, 0, (size_t)(job->lanes * size));
                transfer(m, k, block, at[k], rows, count);
                held[k].offset = at[k], held[k].rows = rows, held[k].count = count;
            }
            if (joined) job->kernel(streams, 1, of_max(rows * count, job->lanes), job->uniforms);
            else job->kernel(streams, rows, count, job->uniforms);
            for (int k = 0; k < job->output_count; k++)
                if (packed[k]) transfer(m, k, (char *)blocks[k], at[k], rows, count);
        }
    }
}

static void visit(const void *closure, const int64_t *offsets, int64_t rows, int64_t count) {
    const mapping *m = closure;
    if (!m->all_in_place || count < m->job->lanes) {
        visit_in_blocks(m, offsets, rows, count);
        return;
    }
    of_stream streams[OF_MAX_OPERANDS];
    for (int k = 0; k < m->job->operand_count; k++) streams[k] = stream_in_place(m, k, offsets[k]);
    m->job->kernel(streams, rows, count, m->job->uniforms);
}

void of_map(const of_context *context, const of_map_job *job) {
    const of_tensor *domain = job->operands[0].tensor;
    if (of_numel(domain) == 0) return;
    mapping m;
    m.job = job;
    of_loop_start(&m.loop, job->operand_count);
    for (int64_t d = 0; d < domain->rank; d++) {
        int64_t strides[OF_MAX_OPERANDS];
        for (int k = 0; k < job->operand_count; k++)
            strides[k] = of_broadcast_stride(job->operands[k].tensor, domain->rank, d);
        of_loop_add(&m.loop, domain->shape[d], strides);
    }
    of_loop_finish(&m.loop);
    m.all_in_place = true;
    for (int k = 0; k < job->operand_count; k++) {
        const of_operand *operand = &job->operands[k];
        const bool is_input = k >= job->output_count;
        const int64_t step = m.loop.strides[0][k];
        m.is_single[k] = is_input && of_numel(operand->tensor) == 1;
        if (m.is_single[k])
            of_read(&m.singles[k], operand->dtype, operand->through, operand->tensor, 0, 1, 1);
        m.in_place[k] = m.is_single[k] ||
                        (of_needs_no_conversion(operand) && (step == 1 || (step == 0 && is_input)));
        m.all_in_place &= m.in_place[k];
    }
    of_loop_run(context, &m.loop, job->cost + (m.all_in_place ? 0 : 3), visit, &m);
}
