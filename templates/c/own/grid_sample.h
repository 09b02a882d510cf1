/* Samples images [N, C, H, W] at the points of a grid [N, H', W', 2], each an (x, y) in [-1, 1].
 * A block of points is turned into lists of taps once, and every channel then uses those. */
#ifndef OF_GRID_SAMPLE_H
#define OF_GRID_SAMPLE_H

#include "maths.h"
#include "pieces.h"
#include "shares.h"

enum { GRID_BILINEAR, GRID_NEAREST, GRID_BICUBIC };
enum { GRID_ZEROS, GRID_BORDER, GRID_REFLECTION };
enum { GRID_POINTS = 64, GRID_MOST_TAPS = 4, GRID_CHANNELS = 4, GRID_FEW_CHANNELS = 8 };

typedef struct {
    const of_tensor *out, *input, *grid;
    int64_t interpolation, padding;
    bool align_corners;
    int taps;               /* along one axis */
    int64_t points, blocks; /* of one image */
} grid_job;

/* The taps of a block along one axis. A place is a whole number, or -1 when outside. */
typedef struct {
    of_real places[GRID_MOST_TAPS][GRID_POINTS], weights[GRID_MOST_TAPS][GRID_POINTS];
} grid_axis;

/* The taps of a point that lie inside the image. */
typedef struct {
    int count;
    of_real start; /* 0, or NaN if a weight is */
    int64_t offsets[GRID_MOST_TAPS * GRID_MOST_TAPS];
    of_real weights[GRID_MOST_TAPS * GRID_MOST_TAPS];
} grid_point;

/* Brings coordinates inside, unless the padding is zeros. NaN becomes 0. */
static of_vec grid_pad(const grid_job *job, of_vec x, of_real size) {
    if (job->padding == GRID_ZEROS) return x;
    if (job->padding == GRID_REFLECTION) {
        const of_real edge = job->align_corners ? 0 : (of_real)0.5;
        const of_real period = 2 * (job->align_corners ? size - 1 : size);
        const of_vec distance = v_abs(x + edge);
        const of_vec within = distance - v_trunc(distance / period) * period;
        x = v_at_most(within, period - within) - edge;
    }
    return v_at_most(v_select(v_gt(x, v_splat(0)), x, v_splat(0)), v_splat(size - 1));
}

/* Keys' cubic with a = -0.75, at distances up to 1 and from 1 to 2. */
OF_INLINE of_vec grid_cubic_near(of_vec d) { return (d * 1.25f - 2.25f) * d * d + 1; }
OF_INLINE of_vec grid_cubic_far(of_vec d) { return (d - 1) * (d - 2) * (d - 2) * -0.75f; }

static void grid_find_taps(const grid_job *job, grid_axis *axis, const of_real *coordinates,
                           int64_t count, int64_t pixels) {
    const of_real size = (of_real)pixels, scale = (job->align_corners ? size - 1 : size) / 2;
    const of_real shift = job->align_corners ? 0 : (of_real)0.5;
    for (int64_t i = 0; i < count; i += OF_LANES) {
        of_vec x = (v_load(coordinates + i) + 1) * scale - shift;
        if (job->interpolation != GRID_BICUBIC) x = grid_pad(job, x, size);
        const of_vec whole = job->interpolation == GRID_NEAREST ? v_round(x) : v_floor(x);
        const of_vec t = x - whole;
        of_vec weights[GRID_MOST_TAPS] = {1 - t, t};
        if (job->interpolation == GRID_NEAREST) weights[0] = v_splat(1);
        if (job->interpolation == GRID_BICUBIC) {
            weights[0] = grid_cubic_far(t + 1);
            weights[1] = grid_cubic_near(t);
            weights[2] = grid_cubic_near(1 - t);
            weights[3] = grid_cubic_far(2 - t);
        }
        for (int tap = 0; tap < job->taps; tap++) {
            const of_vec place = job->interpolation == GRID_BICUBIC
                                     ? grid_pad(job, whole + (of_real)(tap - 1), size)
                                     : whole + (of_real)tap;
            const of_mask inside = v_ge(place, v_splat(0)) & v_le(place, v_splat(size - 1));
            v_store(axis->places[tap] + i, v_select(inside, place, v_splat(-1)));
            v_store(axis->weights[tap] + i, weights[tap]);
        }
    }
}

/* A large size rounds up as a float, so a place is bounded again as an integer. */
OF_INLINE int64_t grid_offset(const of_tensor *input, int dim, of_real place) {
    const int64_t last = input->shape[dim] - 1;
    return (place < (of_real)last ? (int64_t)place : last) * input->strides[dim];
}

OF_INLINE void grid_list_taps(const of_tensor *input, grid_point *point, const grid_axis *x,
                              const grid_axis *y, int64_t i, int taps) {
    int64_t columns[GRID_MOST_TAPS];
    int count = 0;
    for (int a = 0; a < taps; a++) columns[a] = grid_offset(input, 3, x->places[a][i]);
    for (int b = 0; b < taps; b++) {
        if (y->places[b][i] < 0) continue;
        const int64_t row = grid_offset(input, 2, y->places[b][i]);
        for (int a = 0; a < taps; a++) {
            point->offsets[count] = row + columns[a];
            point->weights[count] = y->weights[b][i] * x->weights[a][i];
            count += x->places[a][i] >= 0;
        }
    }
    point->count = count;
    point->start = x->weights[0][i] * y->weights[0][i] * 0 + 0;
}

static void grid_locate(const grid_job *job, grid_axis *axes, int64_t image, int64_t first,
                        int64_t count) {
    const of_tensor *grid = job->grid, *input = job->input;
    const int64_t width = grid->shape[2], *strides = grid->strides;
    for (int axis = 0; axis < 2; axis++) {
        of_real coordinates[GRID_POINTS] = {0};
        for (int64_t done = 0, run; done < count; done += run) {
            const int64_t row = (first + done) / width, column = (first + done) % width;
            run = of_min(width - column, count - done);
            of_read(coordinates + done, OF_COMPUTE, OF_COMPUTE, grid,
                    image * strides[0] + row * strides[1] + column * strides[2] + axis * strides[3],
                    strides[2], run);
        }
        grid_find_taps(job, &axes[axis], coordinates, count, input->shape[3 - axis]);
    }
}

static void grid_describe(const grid_job *job, grid_point *points, const grid_axis *axes,
                          int64_t count) {
    const of_tensor *input = job->input;
    for (int64_t i = 0; i < count; i++) {
        if (job->taps == 2) grid_list_taps(input, points + i, &axes[0], &axes[1], i, 2);
        else grid_list_taps(input, points + i, &axes[0], &axes[1], i, job->taps);
    }
}

/* A few planes at a time share the loads of a tap. Past the last, that plane is done again. */
static void grid_sample_planes(const grid_job *job, const grid_point *points, int64_t count,
                               int64_t from, int64_t to) {
    const int64_t channels = job->input->shape[1], stride = job->input->strides[1];
    for (int64_t c = 0; c < channels; c += GRID_CHANNELS) {
        const of_real *in[GRID_CHANNELS];
        of_real *out[GRID_CHANNELS];
        for (int64_t j = 0; j < GRID_CHANNELS; j++) {
            const int64_t channel = of_min(c + j, channels - 1);
            in[j] = (const of_real *)job->input->data + from + channel * stride;
            out[j] = (of_real *)job->out->data + to + channel * job->points;
        }
        for (int64_t i = 0; i < count; i++) {
            const grid_point *point = points + i;
            of_real s0 = point->start, s1 = s0, s2 = s0, s3 = s0;
            for (int tap = 0; tap < point->count; tap++) {
                const int64_t at = point->offsets[tap];
                const of_real weight = point->weights[tap];
                s0 += weight * in[0][at], s1 += weight * in[1][at];
                s2 += weight * in[2][at], s3 += weight * in[3][at];
            }
            out[0][i] = s0, out[1][i] = s1, out[2][i] = s2, out[3][i] = s3;
        }
    }
}

/* Lanes run along the channels, for images that keep those together or need converting. */
static void grid_sample_pixels(const grid_job *job, const grid_point *points, int64_t count,
                               int64_t from, int64_t to) {
    const of_tensor *input = job->input, *out = job->out;
    const int64_t channels = input->shape[1], stride = input->strides[1];
    of_real buffer[PIECE], sums[PIECE];
    for (int64_t c = 0; c < channels; c += PIECE) {
        const int64_t width = of_min(PIECE, channels - c);
        for (int64_t i = 0; i < count; i++) {
            const grid_point *point = points + i;
            for (int64_t j = 0; j < width; j += OF_LANES) v_store(sums + j, v_splat(point->start));
            for (int tap = 0; tap < point->count; tap++) {
                const of_real weight = point->weights[tap];
                const of_real *pixel =
                    piece_read(buffer, input, OF_COMPUTE, from + c * stride + point->offsets[tap],
                               stride, width);
                int64_t j = 0;
                for (; j + OF_LANES <= width; j += OF_LANES)
                    v_store(sums + j, v_load(sums + j) + v_load(pixel + j) * weight);
                for (; j < width; j++) sums[j] += pixel[j] * weight;
            }
            of_convert(of_address(out, to + c * job->points + i), out->dtype, job->points, sums,
                       OF_COMPUTE, 1, width);
        }
    }
}

/* Whether lanes should run across points: lists of taps do not pay for a few channels. Offsets
 * are then worked out as floats, so they must be small enough to be exact. */
static bool grid_goes_by_lanes(const grid_job *job) {
    const of_tensor *input = job->input;
    const double reach = fabs((double)input->shape[2] * (double)input->strides[2]) +
                         fabs((double)input->shape[3] * (double)input->strides[3]);
    return job->taps <= 2 && input->dtype == OF_COMPUTE && input->shape[1] <= GRID_FEW_CHANNELS &&
           reach < 0x1p24 && of_numel(input) > 0;
}

/* A tap outside the image loads the first pixel, and is masked. */
static void grid_sample_lanes(const grid_job *job, const grid_axis *axes, int64_t count,
                              int64_t from, int64_t to) {
    const of_tensor *input = job->input;
    const grid_axis *x = &axes[0], *y = &axes[1];
    const int64_t channels = input->shape[1];
    const of_vec zero = v_splat(0);
    of_real sums[GRID_FEW_CHANNELS][GRID_POINTS];
    for (int64_t i = 0; i < count; i += OF_LANES) {
        const of_vec start = v_load(x->weights[0] + i) * v_load(y->weights[0] + i) * 0 + 0;
        for (int64_t c = 0; c < channels; c++) v_store(sums[c] + i, start);
        for (int tap = 0; tap < job->taps * job->taps; tap++) {
            const of_vec row = v_load(y->places[tap / 2] + i),
                         column = v_load(x->places[tap % 2] + i);
            const of_vec weight = v_load(y->weights[tap / 2] + i) * v_load(x->weights[tap % 2] + i);
            const of_mask inside = v_ge(row, zero) & v_ge(column, zero);
            of_real places[OF_LANES];
            int32_t offsets[OF_LANES];
            v_store(places,
                    v_select(inside,
                             row * (of_real)input->strides[2] + column * (of_real)input->strides[3],
                             zero));
            for (int lane = 0; lane < OF_LANES; lane++) offsets[lane] = (int32_t)places[lane];
            for (int64_t c = 0; c < channels; c++) {
                const of_real *plane = (const of_real *)input->data + from + c * input->strides[1];
                of_vec pixels = zero;
#ifdef __GNUC__
#pragma GCC unroll 16
#endif
                for (int lane = 0; lane < OF_LANES; lane++)
                    OF_LANE(pixels, lane) = plane[offsets[lane]];
                v_store(sums[c] + i, v_load(sums[c] + i) + weight * v_select(inside, pixels, zero));
            }
        }
    }
    for (int64_t c = 0; c < channels; c++)
        memcpy(of_address(job->out, to + c * job->points), sums[c],
               (size_t)count * sizeof(of_real));
}

static void grid_sample_blocks(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const grid_job *job = closure;
    const of_tensor *input = job->input;
    const bool by_pixels =
        input->dtype != OF_COMPUTE || (input->strides[1] == 1 && input->shape[1] >= 32);
    const bool by_lanes = grid_goes_by_lanes(job);
    grid_axis axes[2];
    grid_point points[GRID_POINTS];
    for (int64_t block = first; block < end; block++) {
        const int64_t image = block / job->blocks, start = block % job->blocks * GRID_POINTS;
        const int64_t count = of_min(GRID_POINTS, job->points - start);
        const int64_t from = image * input->strides[0];
        const int64_t to = image * input->shape[1] * job->points + start;
        grid_locate(job, axes, image, start, count);
        if (by_lanes) {
            grid_sample_lanes(job, axes, count, from, to);
            continue;
        }
        grid_describe(job, points, axes, count);
        (by_pixels ? grid_sample_pixels : grid_sample_planes)(job, points, count, from, to);
    }
}

static int64_t grid_sample_scratch(int threads, const of_tensor *out, const of_tensor *input,
                                   const of_tensor *grid, int64_t interpolation_mode,
                                   int64_t padding_mode, bool align_corners) {
    (void)threads, (void)out, (void)input, (void)grid;
    (void)interpolation_mode, (void)padding_mode, (void)align_corners;
    return 0;
}

static void grid_sample_run(const of_context *context, const of_tensor *out, const of_tensor *input,
                            const of_tensor *grid, int64_t interpolation_mode, int64_t padding_mode,
                            bool align_corners) {
    if (of_numel(out) == 0) return;
    const int taps = interpolation_mode == GRID_NEAREST ? 1 : interpolation_mode ? 4 : 2;
    const int64_t points = out->shape[2] * out->shape[3], blocks = of_ceil_div(points, GRID_POINTS);
    const grid_job job = {out,  input,  grid,  interpolation_mode, padding_mode, align_corners,
                          taps, points, blocks};
    of_share(context, out->shape[0] * blocks,
             2 * (double)of_min(points, GRID_POINTS) * (double)(out->shape[1] + 8) * taps * taps,
             grid_sample_blocks, &job);
}

#endif
