#include "map.h"

#include <string.h>

#include "convert.h"
#include "rectangle.h"

#ifdef OF_PORTABLE
#include "map_compact.h"
#else

/* Operands that the kernel cannot read in place pass through blocks. Where one is transposed, a
 * block is a tile of rows, so that its cache lines are used whole. */
enum { BLOCK_BYTES = 4096, TILE_ROWS = 16, FEW = 16 };

typedef struct {
    const of_map_job *job;
    of_loop loop;
    bool in_place[OF_MAX_OPERANDS];
    bool is_single[OF_MAX_OPERANDS];
    int64_t singles[OF_MAX_OPERANDS]; /* one-element operands, converted once */
    bool all_in_place, transposes;
    int64_t block; /* in elements */
} mapping;

static of_stream stream_in_place(const mapping *m, int k, int64_t offset) {
    const of_tensor *t = m->job->operands[k].tensor;
    if (m->is_single[k]) return (of_stream){(char *)&m->singles[k], 0, 0};
    int64_t row_bytes = m->loop.strides[1][k] * of_item_size(t->dtype);
    return (of_stream){of_address(t, offset), row_bytes, m->loop.strides[0][k] != 0};
}

/* Moves a rectangle between a tensor and a dense block. */
static void transfer(const mapping *m, int k, char *block, int64_t offset, int64_t rows,
                     int64_t count) {
    const of_operand *operand = &m->job->operands[k];
    const of_tensor *t = operand->tensor;
    const int64_t size = of_item_size(operand->dtype);
    const int64_t step = m->loop.strides[0][k], row_step = m->loop.strides[1][k];
    const bool is_plain = t->origin != OF_POSITION &&
                          (operand->through == operand->dtype || operand->through == t->dtype);
    if (row_step == step * count) count *= rows, rows = 1;
    if (!is_plain && k >= m->job->output_count) {
        for (int64_t row = 0; row < rows; row++)
            of_read(block + row * count * size, operand->dtype, operand->through, t,
                    offset + row * row_step, step, count);
        return;
    }
    const of_rectangle packed = {block, operand->dtype, 1, count};
    const of_rectangle stored = of_loop_rectangle(&m->loop, k, t, offset);
    if (k < m->job->output_count) of_copy_rectangle(stored, packed, rows, count);
    else of_copy_rectangle(packed, stored, rows, count);
}

static void visit_in_blocks(const mapping *m, const int64_t *offsets, int64_t all_rows,
                            int64_t all_columns) {
    const of_map_job *job = m->job;
    _Alignas(64) int64_t blocks[OF_MAX_OPERANDS][BLOCK_BYTES / 8];
    int64_t at[OF_MAX_OPERANDS];
    struct {
        int64_t offset, rows, count;
    } held[OF_MAX_OPERANDS] = {{0}};
    of_stream streams[OF_MAX_OPERANDS];
    bool packed[OF_MAX_OPERANDS];
    const int64_t width = m->block / (m->transposes ? of_min(TILE_ROWS, all_rows) : 1);
    int64_t band = m->block / of_min(width, all_columns);
    if (band > TILE_ROWS) band -= band % TILE_ROWS; /* joined rows then fill whole vectors */
    for (int64_t row = 0; row < all_rows; row += band) {
        for (int64_t column = 0; column < all_columns; column += width) {
            int64_t rows = of_min(band, all_rows - row),
                    count = of_min(width, all_columns - column);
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
                /* An input that is constant along a row is converted once for it. */
                const bool is_steady = step == 0 && k >= job->output_count && !joined;
                const int64_t length = is_steady ? 1 : count;
                streams[k] = (of_stream){block, length * size, !is_steady};
                /* An operand that repeats from band to band is packed once. */
                bool is_held =
                    held[k].offset == at[k] && held[k].rows == rows && held[k].count == count;
                if (k < job->output_count || is_held) continue;
                if (padded) memset(block, 0, (size_t)(job->lanes * size));
                transfer(m, k, block, at[k], rows, length);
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

/* Most small calls are one row for one thread, and would spend longer arranging a loop. */
static bool map_one_row(const of_map_job *job, int64_t count) {
    of_stream streams[OF_MAX_OPERANDS];
    int64_t singles[OF_MAX_OPERANDS];
    for (int k = 0; k < job->operand_count; k++) {
        const of_operand *operand = &job->operands[k];
        const int64_t length = of_run_length(operand->tensor);
        if (length == count && of_needs_no_conversion(operand)) {
            streams[k] = (of_stream){operand->tensor->data, 0, 1};
            continue;
        }
        if (length != 1 || k < job->output_count) return false;
        of_read(&singles[k], operand->dtype, operand->through, operand->tensor, 0, 1, 1);
        streams[k] = (of_stream){(char *)&singles[k], 0, 0};
    }
    job->kernel(streams, 1, count, job->uniforms);
    return true;
}

typedef struct {
    of_tensor tensor;
    int64_t items[FEW];
} converted;

/* An input of a few elements is converted once, so that it need not pass through blocks. */
static of_operand converted_if_few(of_operand input, converted *room) {
    const int64_t length = of_run_length(input.tensor);
    if (length < 2 || length > FEW || of_needs_no_conversion(&input)) return input;
    of_read(room->items, input.dtype, input.through, input.tensor, 0, 1, length);
    room->tensor = *input.tensor;
    room->tensor.data = room->items, room->tensor.dtype = input.dtype;
    room->tensor.origin = OF_STORED;
    return (of_operand){&room->tensor, input.dtype, input.dtype};
}

void of_map(const of_context *context, const of_map_job *job) {
    const of_tensor *domain = job->operands[0].tensor;
    const int64_t total = of_numel(domain);
    if (total == 0) return;
    const bool is_brief = total < 2 * OF_WORK_PER_TASK && total * job->cost < 2 * OF_WORK_PER_TASK;
    if (is_brief && total >= job->lanes && map_one_row(job, total)) return;
    converted rooms[OF_MAX_OPERANDS];
    of_operand operands[OF_MAX_OPERANDS];
    for (int k = 0; k < job->operand_count; k++)
        operands[k] = k < job->output_count ? job->operands[k]
                                            : converted_if_few(job->operands[k], &rooms[k]);
    of_map_job prepared = *job;
    prepared.operands = operands;
    mapping m;
    m.job = job = &prepared;
    of_loop_start(&m.loop, job->operand_count);
    for (int64_t d = 0; d < domain->rank; d++) {
        int64_t strides[OF_MAX_OPERANDS];
        for (int k = 0; k < job->operand_count; k++)
            strides[k] = of_broadcast_stride(job->operands[k].tensor, domain->rank, d);
        of_loop_add(&m.loop, domain->shape[d], strides);
    }
    of_loop_finish(&m.loop);
    m.all_in_place = true, m.transposes = false, m.block = BLOCK_BYTES;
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
        m.transposes |=
            step > 1 && m.loop.strides[1][k] == 1 && operand->tensor->origin == OF_STORED;
        m.block =
            of_min(m.block, of_item_size(operand->dtype) > 4 ? BLOCK_BYTES / 8 : BLOCK_BYTES / 4);
    }
    of_loop_run(context, &m.loop, job->cost + (m.all_in_place ? 0 : 3), visit, &m);
}

#endif
