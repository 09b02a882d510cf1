#include "map.h"

#include <string.h>

#include "convert.h"
#include "rectangle.h"
#include "span.h"

#ifdef OF_PORTABLE
#include "map_compact.h"
#else

/* Operands that the kernel cannot read in place pass through blocks. Where one is transposed, a
 * block is a tile of rows, so that its cache lines are used whole. */
enum {
    BLOCK_BYTES = 4096,
    ALL_BLOCKS = OF_MAX_OPERANDS * BLOCK_BYTES,
    TILE_ROWS = 16,
    FEW = 16,
    MOST_LANES = 64
};

enum { NO_HALVES = OF_FLOAT32 };

typedef struct {
    const of_map_job *job;
    of_loop loop;
    bool in_place[OF_MAX_OPERANDS];
    bool is_single[OF_MAX_OPERANDS];
    int64_t singles[OF_MAX_OPERANDS]; /* one-element inputs and constant results, converted once */
    bool all_in_place, transposes;
    bool rows_in_place; /* only inputs that are one value along a row need a block */
    of_dtype halves;    /* for the job's `in_halves`, or else NO_HALVES */
    int64_t block, block_bytes, tile_rows; /* `block` counts elements */
} mapping;

static void run_kernel(const of_map_job *job, of_dtype halves, const of_stream *streams,
                       int64_t rows, int64_t count) {
    if (halves == NO_HALVES) job->kernel(streams, rows, count, job->uniforms);
    else job->in_halves(halves, streams, rows, count, job->uniforms);
}

/* The 16-bit dtype that all float operands share, leaving out those in `still_bits`. */
static of_dtype shared_halves(const of_map_job *job, unsigned still_bits) {
    of_dtype shared = NO_HALVES;
    for (int k = 0; job->in_halves && k < job->operand_count; k++) {
        const of_operand *operand = &job->operands[k];
        const of_dtype dtype = operand->tensor->dtype;
        if (still_bits >> k & 1 || operand->dtype != OF_FLOAT32) continue;
        if ((dtype != OF_FLOAT16 && dtype != OF_BFLOAT16) ||
            (shared != NO_HALVES && dtype != shared) ||
            (operand->through != dtype && operand->through != OF_FLOAT32))
            return NO_HALVES;
        shared = dtype;
    }
    return shared;
}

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
    if (!is_plain && k >= m->job->output_count) {
        if (row_step == step * count) count *= rows, rows = 1;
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
    _Alignas(64) char blocks[ALL_BLOCKS];
    int64_t at[OF_MAX_OPERANDS];
    struct {
        int64_t offset, rows, count;
    } held[OF_MAX_OPERANDS] = {{0}};
    of_stream streams[OF_MAX_OPERANDS];
    bool packed[OF_MAX_OPERANDS];
    int64_t width = m->block / (m->transposes ? of_min(m->tile_rows, all_rows) : 1);
    int64_t band = m->block / of_min(width, all_columns);
    if (m->rows_in_place && all_columns >= job->lanes) width = all_columns, band = m->block;
    if (band > TILE_ROWS) band -= band % TILE_ROWS; /* joined rows then fill whole vectors */
    for (int64_t row = 0; row < all_rows; row += band) {
        for (int64_t column = 0, count; column < all_columns; column += count) {
            const int64_t rows = of_min(band, all_rows - row), rest = all_columns - column;
            /* A wide row never ends in less than a vector. */
            count = rest <= width            ? rest
                    : width < 2 * job->lanes ? width
                                             : of_min(width, rest - job->lanes);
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
                char *block = blocks + k * m->block_bytes;
                const int64_t size = of_item_size(job->operands[k].dtype);
                /* An input that is constant along a row is converted once for it. */
                const bool is_steady =
                    step == 0 && k >= job->output_count && (!joined || rows == 1);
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
            if (joined) run_kernel(job, m->halves, streams, 1, of_max(rows * count, job->lanes));
            else run_kernel(job, m->halves, streams, rows, count);
            for (int k = 0; k < job->output_count; k++)
                if (packed[k]) transfer(m, k, blocks + k * m->block_bytes, at[k], rows, count);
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
    run_kernel(m->job, m->halves, streams, rows, count);
}

/* If no input varies, one vector is computed, and the results are filled. */
static void compute_constants(mapping *m) {
    const of_map_job *job = m->job;
    int64_t vectors[OF_MAX_OPERANDS][MOST_LANES];
    of_stream streams[OF_MAX_OPERANDS];
    for (int k = 0; k < job->operand_count; k++)
        streams[k] = k < job->output_count ? (of_stream){(char *)vectors[k], 0, 1}
                                           : stream_in_place(m, k, 0);
    job->kernel(streams, 1, job->lanes, job->uniforms);
    for (int k = 0; k < job->output_count; k++)
        of_convert(&m->singles[k], job->operands[k].tensor->dtype, 1, vectors[k],
                   job->operands[k].dtype, 1, 1);
}

static void visit_constants(const void *closure, const int64_t *offsets, int64_t rows,
                            int64_t count) {
    const mapping *m = closure;
    for (int k = 0; k < m->job->output_count; k++) {
        const of_tensor *t = m->job->operands[k].tensor;
        of_copy_rectangle(of_loop_rectangle(&m->loop, k, t, offsets[k]),
                          (of_rectangle){(char *)&m->singles[k], t->dtype, 0, 0}, rows, count);
    }
}

/* If an operand is transposed, its dense dim becomes one of the two inner ones. Rows then run along
 * whichever of those leaves fewer operands to be turned. */
static bool arrange_transposition(of_loop *loop, const of_map_job *job) {
    bool transposes = false;
    int votes = 0;
    for (int k = 0; k < job->operand_count && !transposes; k++)
        transposes = loop->strides[0][k] > 1 && job->operands[k].tensor->origin == OF_STORED &&
                     of_loop_bring_in(loop, k, 1, 1);
    for (int k = 0; k < job->operand_count && transposes; k++) {
        const int64_t step = loop->strides[0][k], row_step = loop->strides[1][k];
        if (job->operands[k].tensor->origin != OF_STORED) return true; /* it is made by rows */
        votes += (step > 1 && row_step == 1) - (step == 1 && row_step > 1);
    }
    if (votes > 0 && loop->shape[1] >= job->lanes) of_loop_swap(loop, 0, 1);
    return transposes;
}

static bool has_layout_of(const of_tensor *t, const of_tensor *model) {
    bool same = t->rank == model->rank;
    for (int64_t d = 0; same && d < t->rank; d++)
        same = t->shape[d] == model->shape[d] &&
               (t->shape[d] == 1 || t->strides[d] == model->strides[d]);
    return same;
}

/* Most small calls are one row for one thread, and would spend longer arranging a loop. */
static bool map_one_row(const of_map_job *job, int64_t count) {
    of_stream streams[OF_MAX_OPERANDS];
    int64_t singles[OF_MAX_OPERANDS];
    unsigned single_bits = 0;
    bool converts = false;
    const of_tensor *domain = job->operands[0].tensor;
    const bool is_row_major = of_run_length(domain) == count;
    if (!is_row_major && !of_fills_its_span(domain)) return false;
    for (int k = 0; k < job->operand_count; k++) {
        const of_operand *operand = &job->operands[k];
        const int64_t length = of_run_length(operand->tensor);
        const bool is_alike =
            is_row_major ? length == count : has_layout_of(operand->tensor, domain);
        if (is_alike && (operand->dtype == OF_FLOAT32 || of_needs_no_conversion(operand))) {
            converts |= !of_needs_no_conversion(operand);
            streams[k] = (of_stream){operand->tensor->data, 0, 1};
            continue;
        }
        if (length != 1 || k < job->output_count) return false;
        of_read(&singles[k], operand->dtype, operand->through, operand->tensor, 0, 1, 1);
        streams[k] = (of_stream){(char *)&singles[k], 0, 0};
        single_bits |= 1u << k;
    }
    const of_dtype halves = converts ? shared_halves(job, single_bits) : NO_HALVES;
    if (converts && halves == NO_HALVES) return false;
    run_kernel(job, halves, streams, 1, count);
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
    m.transposes = arrange_transposition(&m.loop, job);
    unsigned still_bits = 0;
    for (int k = job->output_count; k < job->operand_count; k++)
        still_bits |= (unsigned)(m.loop.strides[0][k] == 0) << k;
    /* Rows shorter than a vector are joined, and no operand is then one value along them. */
    m.halves = m.loop.shape[0] >= job->lanes ? shared_halves(job, still_bits) : NO_HALVES;
    for (int k = 0; m.halves != NO_HALVES && k < job->operand_count; k++)
        if (!(still_bits >> k & 1) && operands[k].dtype == OF_FLOAT32)
            operands[k].dtype = operands[k].through = m.halves;
    m.all_in_place = m.rows_in_place = true;
    bool is_constant = true;
    int64_t widest = 2, narrowest = 4;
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
        m.rows_in_place &= m.in_place[k] || (step == 0 && is_input);
        is_constant &= m.is_single[k] || !is_input;
        if (m.is_single[k]) continue;
        widest = of_max(widest, of_item_size(operand->dtype));
        narrowest = of_min(narrowest, of_item_size(operand->tensor->dtype));
    }
    if (is_constant && !m.all_in_place && m.halves == NO_HALVES) {
        compute_constants(&m);
        of_loop_run(context, &m.loop, 1, visit_constants, &m);
        return;
    }
    m.block_bytes =
        2 * BLOCK_BYTES * job->operand_count <= ALL_BLOCKS / 2 ? 2 * BLOCK_BYTES : BLOCK_BYTES;
    m.block = m.block_bytes / widest;
    m.tile_rows = narrowest < 4 ? 2 * TILE_ROWS : TILE_ROWS;
    of_loop_run(context, &m.loop, job->cost + (m.all_in_place ? 0 : 3), visit, &m);
}

#endif
