/* Depthwise 3x3 convolution with stride 1 or 2, in float32. A strip one vector wide walks down the
 * input in place, and uses each row for every output that it touches. Masks are the padding. */
#ifndef OF_CONVOLUTION_DEPTHWISE3X3_H
#define OF_CONVOLUTION_DEPTHWISE3X3_H

#include "convolution_depthwise.h"

#if GEMM_TUNED_FLOAT32

enum {
    WINDOW3_CHUNK = 2048, /* input elements walked together, so that all strips find them in L1 */
    WINDOW3_MIN_ROWS = 8,
    WINDOW3_MAX_WIDTH = 4096,
    WINDOW3_MAX_PADDING = 2,
    WINDOW3_MARGIN = 2 * OF_LANES + 4 /* how far a load may pass either end of a row */
};

/* A chunk is several whole planes, or a band of rows in one plane. */
typedef struct {
    const conv_shape *shape;
    int64_t planes, height, plane_parts, y_parts, chunks, threads, tasks;
    int64_t sums_at, weights_at, biases_at, per_worker;
    gemm_source input;
    gemm_left weights;
    of_real *scratch;
} window3_job;

/* Says whether this path takes the call. */
GEMM_SETUP bool window3_plan(window3_job *job, const conv_shape *shape, int threads) {
    const conv_axis *y = &shape->y, *x = &shape->x;
    if (shape->inputs > 1 || shape->outputs > DEPTHWISE_MAX_OUTPUTS || shape->taps != 9 ||
        y->taps != 3 || x->taps != 3 || y->dilation > 1 || x->dilation > 1 || x->stride > 2 ||
        y->stride != x->stride || of_max(y->padding, x->padding) > WINDOW3_MAX_PADDING ||
        shape->z.out > 1 || shape->z.padding || x->in > WINDOW3_MAX_WIDTH)
        return false;
    *job = (window3_job){.shape = shape, .planes = 1};
    job->height = of_min(y->out, of_max(WINDOW3_CHUNK / (x->in * y->stride), WINDOW3_MIN_ROWS));
    job->y_parts = of_ceil_div(y->out, job->height);
    if (job->y_parts == 1 && shape->outputs == 1)
        job->planes = of_min(shape->groups, of_max(1, WINDOW3_CHUNK / (y->in * x->in + 16)));
    job->plane_parts = of_ceil_div(shape->out->shape[1], job->planes);
    job->chunks = shape->images * job->plane_parts * job->y_parts;
    job->threads = depthwise_threads(shape, threads);
    job->tasks = of_min(job->chunks, job->threads == 1 ? 1 : 2 * job->threads);
    job->sums_at =
        gemm_aligned(job->planes * (job->height * y->stride + 2) * x->in + 2 * WINDOW3_MARGIN);
    job->weights_at = job->sums_at + gemm_aligned(job->planes * job->height * x->out + OF_LANES);
    job->biases_at = job->weights_at + gemm_aligned(9 * job->planes);
    job->per_worker = job->biases_at + gemm_aligned(job->planes);
    return true;
}

typedef struct {
    const of_real *input, *weights, *biases; /* `input` is the first row that is not padding */
    of_real *out;
    int64_t planes, plane_stride, row_stride;
    int64_t top, input_rows; /* rows of padding, and then of input */
    int64_t height;          /* of the output */
} window3_chunk;

/* With stride 2 the lanes are loose, and are sorted once per output rather than once per tap. */
typedef struct {
    of_vec taps[3];
} window3_row;

OF_INLINE window3_row window3_load(const int stride, const of_real *from, const of_mask *masks) {
    window3_row row;
    GEMM_PREFETCH(from, WINDOW3_CHUNK * sizeof *from);
    if (stride == 1) {
        GEMM_UNROLL for (int i = 0; i < 3; i++) row.taps[i] = v_load(from + i);
    } else {
        of_vec low = v_load(from), high = v_load(from + OF_LANES);
        GEMM_KEEP_IN_REGISTER(low);
        GEMM_KEEP_IN_REGISTER(high);
        row.taps[0] = GEMM_SHUFFLE(of_mask, low, high, GEMM_EACH_LANE(GEMM_LOOSE_EVEN));
        row.taps[1] = GEMM_SHUFFLE(of_mask, low, high, GEMM_EACH_LANE(GEMM_LOOSE_ODD));
        row.taps[2] = GEMM_SHUFFLE(of_mask, v_load(from + 2), v_load(from + 2 + OF_LANES),
                                   GEMM_EACH_LANE(GEMM_LOOSE_EVEN));
    }
    GEMM_UNROLL for (int i = 0; i < 3; i++) row.taps[i] = gemm_masked(row.taps[i], masks[i]);
    return row;
}

OF_INLINE of_vec window3_add(of_vec sum, window3_row row, const of_vec *weights) {
    GEMM_UNROLL for (int i = 0; i < 3; i++) sum = gemm_fma(row.taps[i], weights[i], sum);
    return sum;
}

/* An output narrower than a vector spills into what follows it. */
OF_INLINE void window3_strip(const int stride, const window3_chunk *chunk, const conv_axis *x,
                             int64_t column) {
    static const of_real zeros[WINDOW3_MARGIN];
    const of_mask order = {GEMM_EACH_LANE(GEMM_LOOSE_EVEN)}, lanes = {GEMM_EACH_LANE(GEMM_SAME)};
    const int64_t left = column * stride - x->padding, width = x->out, step = chunk->row_stride;
    const int64_t height = chunk->height;
    const uint64_t input_rows = (uint64_t)chunk->input_rows;
    of_real *to = chunk->out + column;
    of_mask masks[3];
    GEMM_UNROLL for (int i = 0; i < 3; i++) {
        const of_mask at = (stride == 1 ? lanes : order) + (of_signed)(left + i);
        masks[i] = (at >= 0) & (at < (of_signed)x->in);
    }
    for (int64_t plane = 0; plane < chunk->planes; plane++) {
        const of_real *input = chunk->input + plane * chunk->plane_stride + left;
        const of_vec bias = v_splat(chunk->biases[plane]);
        of_vec w[9];
        GEMM_UNROLL for (int i = 0; i < 9; i++) w[i] = v_splat(chunk->weights[9 * plane + i]);
        int64_t y = -chunk->top - 1;
#define WINDOW3_NEXT_ROW() \
    (y++, window3_load(stride, (uint64_t)y < input_rows ? input + y * step : zeros, masks))
        window3_row row = WINDOW3_NEXT_ROW();
        of_vec one_row = window3_add(bias, row, w), two_rows = one_row;
        if (stride == 1) {
            row = WINDOW3_NEXT_ROW();
            two_rows = window3_add(one_row, row, w + 3);
            one_row = window3_add(bias, row, w);
        }
        for (int64_t i = 0; i < height; i++, to += width) {
            if (stride == 2) two_rows = window3_add(one_row, WINDOW3_NEXT_ROW(), w + 3);
            row = WINDOW3_NEXT_ROW();
            of_vec sum = window3_add(two_rows, row, w + 6);
            if (stride == 1) two_rows = window3_add(one_row, row, w + 3);
            else sum = gemm_sort_lanes(sum);
            one_row = window3_add(bias, row, w);
            v_store(to, sum);
        }
#undef WINDOW3_NEXT_ROW
    }
}

/* The last strip moves left to end with the row, and repeats a few columns. */
GEMM_OUTLINE void window3_strips(const window3_chunk *chunk, const conv_axis *x) {
    const int64_t last = of_max(0, x->out - OF_LANES);
    for (int64_t column = 0; column < x->out; column += OF_LANES) {
        if (x->stride == 1) window3_strip(1, chunk, x, of_min(column, last));
        else window3_strip(2, chunk, x, of_min(column, last));
    }
}

/* Points the chunk at its input. That is copied first if it cannot be read as it is, or if a load
 * could pass an end of the tensor. */
static void window3_find_input(const window3_job *job, window3_chunk *chunk, int64_t offset,
                               of_real *stage) {
    const conv_axis *x = &job->shape->x;
    const int64_t planes = (chunk->planes - 1) * chunk->plane_stride;
    const int64_t rows = (chunk->input_rows - 1) * chunk->row_stride;
    const int64_t lowest = offset + of_min(planes, 0) + of_min(rows, 0) - WINDOW3_MAX_PADDING;
    const int64_t highest = offset + of_max(planes, 0) + of_max(rows, 0) + x->in + WINDOW3_MARGIN;
    if (job->input.dtype == OF_COMPUTE && x->input_stride == 1 && lowest >= job->input.lowest &&
        highest <= job->input.highest) {
        chunk->input = gemm_reals(&job->input) + offset;
        return;
    }
    const int64_t area = chunk->input_rows * x->in;
    const int64_t run = chunk->row_stride == x->in * x->input_stride ? area : x->in;
    stage += WINDOW3_MARGIN;
    for (int64_t plane = 0; plane < chunk->planes; plane++)
        for (int64_t y = 0; y * run < area; y++)
            gemm_read(stage + plane * area + y * run, &job->input,
                      offset + plane * chunk->plane_stride + y * chunk->row_stride, x->input_stride,
                      run);
    chunk->input = stage;
    chunk->plane_stride = area;
    chunk->row_stride = x->in;
}

typedef struct {
    int64_t image;
    gemm_span channels, rows;
    int64_t first, count; /* of the output's elements */
} window3_place;

GEMM_OUTLINE window3_place window3_locate(const window3_job *job, int64_t index) {
    const conv_shape *shape = job->shape;
    const int64_t channels = shape->out->shape[1];
    const conv_point part = conv_unravel(index, job->plane_parts, job->y_parts);
    window3_place place = {part.z, gemm_share(channels, 1, job->plane_parts, part.y),
                           gemm_share(shape->y.out, 1, job->y_parts, part.x), 0, 0};
    place.first = (place.image * channels + place.channels.first) * shape->positions +
                  place.rows.first * shape->x.out;
    place.count = place.channels.count * place.rows.count * shape->x.out;
    return place;
}

static void window3_task(void *closure, int64_t task, int worker) {
    const window3_job *job = closure;
    const conv_shape *shape = job->shape;
    const conv_axis *y = &shape->y;
    const int64_t *strides = shape->input->strides;
    const gemm_span chunks = gemm_share(job->chunks, 1, job->tasks, task);
    const window3_place last = window3_locate(job, chunks.first + chunks.count - 1);
    const int64_t spill = of_max(0, OF_LANES - shape->x.out);
    const bool dense_weights = gemm_is_in_place(&job->weights) && job->weights.row_stride == 9;
    of_real *stage = job->scratch + worker * job->per_worker, *sums = stage + job->sums_at;
    of_real *weights = stage + job->weights_at, *biases = stage + job->biases_at;
    gemm_clear(biases, job->planes);
    for (int64_t i = chunks.first; i < chunks.first + chunks.count; i++) {
        const window3_place place = window3_locate(job, i);
        const int64_t channel = place.channels.first,
                      top = place.rows.first * y->stride - y->padding;
        const gemm_range rows = conv_inside(top, 1, (place.rows.count - 1) * y->stride + 3, y->in);
        /* A spill must not reach another task's part of the output. */
        const bool in_place = shape->out->dtype == OF_COMPUTE &&
                              place.first + place.count + spill <= last.first + last.count;
        window3_chunk chunk = {
            .weights = dense_weights ? gemm_reals(&job->weights.source) + 9 * channel : weights,
            .biases = biases,
            .out = in_place ? (of_real *)shape->out->data + place.first : sums,
            .planes = place.channels.count,
            .plane_stride = strides[1],
            .row_stride = y->input_stride,
            .top = rows.low,
            .input_rows = rows.high - rows.low,
            .height = place.rows.count,
        };
        window3_find_input(job, &chunk,
                           place.image * strides[0] + channel / shape->outputs * strides[1] +
                               (top + rows.low) * y->input_stride,
                           stage);
        if (shape->bias) gemm_read_bias(biases, shape->bias, channel, chunk.planes);
        for (int64_t c = 0; !dense_weights && c < chunk.planes; c++)
            gemm_pack_row(weights + 9 * c, &job->weights, (channel + c) * job->weights.row_stride,
                          (gemm_span){0, 9});
        window3_strips(&chunk, &shape->x);
        if (!in_place) gemm_write(shape->out, place.first, sums, place.count);
    }
}

static void window3_run(const of_context *context, window3_job *job) {
    job->input = gemm_source_of(job->shape->input);
    job->weights = conv_weight_rows(job->shape);
    job->scratch = context->scratch;
    gemm_dispatch(context, job->threads, window3_task, job, job->tasks);
}

#endif
#endif
