/* Winograd's method on a channels-last input, with weights that were transformed at load.
 *
 * The arguments are those of the direct product, but for the weights, which are laid out by
 * runner/backends/cpu/winograd.py: the planes, the kernels for direct sums, and the bias. */

#include "rows.h"
#include "winograd.h"

enum {
    PACKED_NEAR_BYTES = 360 * 1024, /* weights this small stay in L2, beside a few tiles */
    PACKED_FEW_TILES = 4 * GEMM_ROWS,
    PACKED_MAX_TILES = 11 * GEMM_ROWS,
    PACKED_MAX_COLUMNS = 128
};

typedef struct {
    winograd_job job;
    rows_problem problem;
    int64_t plane_size;
    const float *kernels, *bias;
} packed_winograd;

static const packed_winograd *packed_of(const winograd_part *part) {
    return (const void *)part->job;
}

static int64_t packed_first_row(const winograd_job *job, const winograd_band *band) {
    return (band->image * job->height + band->y) * job->width + band->x;
}

static void packed_open_band(const winograd_part *part, winograd_band *band) {
    const rows_problem *problem = &packed_of(part)->problem;
    const int64_t row = packed_first_row(part->job, band);
    rows_locate(&band->input, problem->starts, row, 1);
    band->input_pitch = problem->starts->strides[1];
    band->out = problem->out + row * problem->row_stride;
    band->out_step = problem->row_stride, band->out_pitch = part->job->width * problem->row_stride;
}

static winograd_weights packed_weights(const winograd_part *part, gemm_span columns) {
    const packed_winograd *self = packed_of(part);
    const int64_t following = (columns.first + columns.count) % self->job.columns;
    float *planes = self->problem.weights;
    return (winograd_weights){planes + columns.first * self->job.channels, self->plane_size,
                              planes + following * self->job.channels, self->bias + columns.first,
                              columns.first};
}

static const float *packed_kernels(const winograd_part *part, int64_t column) {
    return packed_of(part)->kernels + column * 9 * part->job->channels;
}

static void packed_close_band(const winograd_part *part, const winograd_band *band,
                              gemm_span columns) {
    for (int64_t i = 0; i < band->height; i++)
        rows_finish(&packed_of(part)->problem,
                    packed_first_row(part->job, band) + i * part->job->width, band->width,
                    columns.first, columns.count);
}

static packed_winograd packed_winograd_of(const of_value *args, int threads) {
    static const winograd_layout layout = {packed_open_band,  packed_weights,        packed_kernels,
                                           packed_close_band, WINOGRAD_ROUNDED_ONCE, false};
    const rows_problem problem = rows_problem_of(args);
    const int64_t *shape = problem.starts->shape, channels = problem.run_length / 3;
    packed_winograd self = {.job = {&layout, .groups = 1, .images = shape[0], .height = shape[1],
                                    .width = shape[2], .channels = channels,
                                    .columns = problem.columns},
                            .problem = problem,
                            .plane_size = channels * rows_packed_width(problem.columns)};
    self.kernels = problem.weights + WINOGRAD_PLANES * self.plane_size;
    self.bias = self.kernels + 9 * channels * problem.columns;
    const bool is_near = WINOGRAD_PLANES * self.plane_size * OF_REAL_BYTES <= PACKED_NEAR_BYTES;
    winograd_plan(&self.job, threads,
                  (gemm_limits){is_near ? PACKED_FEW_TILES : PACKED_MAX_TILES, PACKED_MAX_COLUMNS,
                                .is_prepacked = true});
    return self;
}

/* In float64, which leaves fewer outputs in doubt when there are few channels. */
static void packed_transform_taps(of_vec *planes, const of_vec *taps) {
    typedef double wide __attribute__((vector_size(2 * OF_VECTOR_BYTES)));
    wide wide_taps[9], wide_planes[16];
    for (int t = 0; t < 9; t++) wide_taps[t] = __builtin_convertvector(taps[t], wide);
    WINOGRAD_TRANSFORM_TAPS(wide, wide_planes, wide_taps);
    for (int p = 0; p < 16; p++) planes[p] = __builtin_convertvector(wide_planes[p], of_vec);
}

/* Fills the planes from dense [columns, channels, 3, 3] weights. */
void of_winograd_pack(float *to, const float *weights, int64_t channels, int64_t columns) {
    uint16_t order[WINOGRAD_MAX_CHANNELS];
    winograd_shuffle(order, channels);
    winograd_pack(packed_transform_taps, to, channels * rows_packed_width(columns),
                  (winograd_kernels){weights, 9 * channels, 9, false}, order, channels, columns);
}

of_status of_winograd_plan(const of_value *args, of_call *call) {
    const packed_winograd self = packed_winograd_of(args, call->context.threads);
    call->scratch_bytes = winograd_scratch_bytes(&self.job, call->context.threads);
    return OF_OK;
}

of_status of_winograd_run(const of_value *args, of_call *call) {
    packed_winograd self = packed_winograd_of(args, call->context.threads);
    winograd_run(&call->context, &self.job);
    return OF_OK;
}
