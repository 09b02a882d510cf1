/* Copies operands of any layout and dtype into the dense forms that the tiles read. */
#ifndef OF_GEMM_PACK_H
#define OF_GEMM_PACK_H

#include "convert.h"
#include "gemm_tile.h"

typedef struct {
    int64_t first, count;
} gemm_span;

/* A tensor's memory. A vector load may take in more than it needs, but only from
 * `lowest` to `highest`, the offsets of the tensor's outermost elements. */
typedef struct {
    const char *data;
    of_dtype dtype;
    int64_t lowest, highest;
} gemm_source;

GEMM_OUTLINE gemm_source gemm_source_of(const of_tensor *t) {
    gemm_source source = {t->data, t->dtype, 0, 0};
    for (int64_t d = 0; d < t->rank; d++) {
        int64_t reach = (t->shape[d] - 1) * t->strides[d];
        *(reach < 0 ? &source.lowest : &source.highest) += reach;
    }
    return source;
}

OF_INLINE const of_real *gemm_reals(const gemm_source *source) {
    return (const of_real *)(const void *)source->data;
}

GEMM_OUTLINE void gemm_read(of_real *to, const gemm_source *source, int64_t offset, int64_t stride,
                            int64_t count) {
    of_convert(to, OF_COMPUTE, 1, source->data + offset * of_item_size(source->dtype),
               source->dtype, stride, count);
}

static inline void gemm_clear(of_real *to, int64_t count) {
    memset(to, 0, (size_t)count * sizeof(of_real));
}

/* Rounds a count of elements up, so that what follows them in scratch stays aligned. */
static inline int64_t gemm_aligned(int64_t count) {
    const int64_t line = OF_SCRATCH_ALIGNMENT / OF_REAL_BYTES;
    return (count + line - 1) / line * line;
}

#if GEMM_TUNED_FLOAT32
#if OF_LANES == 4
#define GEMM_EACH_LANE(f) f(0), f(1), f(2), f(3)
#elif OF_LANES == 8
#define GEMM_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define GEMM_EACH_LANE(f) \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#endif
#define GEMM_SAME(lane) (lane)
#define GEMM_TWICE(lane) (2 * (lane))

/* Selects the lanes from `low` up to `high`. */
OF_INLINE of_mask gemm_lane_mask(int64_t low, int64_t high) {
    const of_mask lanes = {GEMM_EACH_LANE(GEMM_SAME)};
    return (lanes >= (of_signed)low) & (lanes < (of_signed)high);
}

OF_INLINE of_vec gemm_masked(of_vec v, of_mask mask) { return (of_vec)((of_mask)v & mask); }

/* Touches 2 * OF_LANES elements. */
OF_INLINE of_vec gemm_load_every_other(const of_real *from) {
    return GEMM_SHUFFLE(of_mask, v_load(from), v_load(from + OF_LANES), GEMM_EACH_LANE(GEMM_TWICE));
}
#endif

/* `repeats` runs of elements, and how they are laid out on both sides. */
typedef struct {
    const gemm_source *source;
    int64_t stride; /* within a run of the source */
    int64_t repeats, from_step, to_step;
} gemm_runs;

/* Fills lanes `low` up to `high` of one vector per run, from `offset` on.
 * The other lanes keep their values if `keep`, and become zero if not. */
GEMM_OUTLINE void gemm_pack_lanes(const gemm_runs *runs, of_real *to, int64_t offset, int64_t low,
                                  int64_t high, bool keep) {
    const gemm_source *source = runs->source;
    const int64_t stride = runs->stride, repeats = runs->repeats;
    const int64_t from_step = runs->from_step, to_step = runs->to_step;
    const of_real *from = gemm_reals(source);
    int64_t i = 0;
    while (i < repeats) {
#if GEMM_TUNED_FLOAT32
        if (source->dtype == OF_COMPUTE && (stride == 1 || stride == 2)) {
            const of_mask mask = gemm_lane_mask(low, high);
            const int64_t lowest = source->lowest, last = source->highest + 1 - stride * OF_LANES;
            int64_t at = offset + i * from_step - low * stride;
            for (; i < repeats && at >= lowest && at <= last; i++, at += from_step) {
                of_vec v = stride == 1 ? v_load(from + at) : gemm_load_every_other(from + at);
                of_real *vector = to + i * to_step;
                v_store(vector, keep ? v_select(mask, v, v_load(vector)) : gemm_masked(v, mask));
            }
            if (i == repeats) return;
        }
#endif
        of_real *vector = to + i * to_step;
        int64_t at = offset + i++ * from_step;
        if (!keep) v_store(vector, v_splat(0));
        if (source->dtype != OF_COMPUTE) gemm_read(vector + low, source, at, stride, high - low);
        else for (int64_t j = 0; j < high - low; j++) vector[low + j] = from[at + j * stride];
    }
}

/* The address of a column in the first row of its panel. */
OF_INLINE of_real *gemm_column(of_real *panels, int64_t depth, int64_t column) {
    uint64_t within = (uint64_t)column % GEMM_COLUMNS;
    return panels + (column - (int64_t)within) * depth + within;
}

#if GEMM_TUNED_FLOAT32
/* Packs four dense columns, `stride` apart, by transposing 4x4 blocks. */
static void gemm_pack_four_columns(of_real *to, const of_real *from, int64_t stride, int64_t depth) {
    typedef int32_t quad_mask __attribute__((vector_size(16), unused));
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) {
        gemm_quad in[4], out[4];
        GEMM_UNROLL for (int j = 0; j < 4; j++) memcpy(&in[j], from + j * stride + k, sizeof in[j]);
        GEMM_PREFETCH(from + k, (4 + k / 4 % 4) * stride * OF_REAL_BYTES);
        gemm_quad low01 = GEMM_SHUFFLE(quad_mask, in[0], in[1], 0, 4, 1, 5);
        gemm_quad low23 = GEMM_SHUFFLE(quad_mask, in[2], in[3], 0, 4, 1, 5);
        gemm_quad high01 = GEMM_SHUFFLE(quad_mask, in[0], in[1], 2, 6, 3, 7);
        gemm_quad high23 = GEMM_SHUFFLE(quad_mask, in[2], in[3], 2, 6, 3, 7);
        out[0] = GEMM_SHUFFLE(quad_mask, low01, low23, 0, 1, 4, 5);
        out[1] = GEMM_SHUFFLE(quad_mask, low01, low23, 2, 3, 6, 7);
        out[2] = GEMM_SHUFFLE(quad_mask, high01, high23, 0, 1, 4, 5);
        out[3] = GEMM_SHUFFLE(quad_mask, high01, high23, 2, 3, 6, 7);
        GEMM_UNROLL for (int j = 0; j < 4; j++)
            memcpy(to + (k + j) * GEMM_COLUMNS, &out[j], sizeof out[j]);
    }
    for (; k < depth; k++)
        for (int j = 0; j < 4; j++) to[k * GEMM_COLUMNS + j] = from[j * stride + k];
}
#endif

enum { GEMM_MAX_COLUMNS = 512, GEMM_ROWS_AHEAD = 8 };

/* Packs a matrix of `depth` rows and at most GEMM_MAX_COLUMNS columns into panels.
 * The last vector is completed with zeros. */
GEMM_OUTLINE void gemm_pack_matrix(of_real *panels, const gemm_source *source, int64_t offset,
                                   int64_t row_stride, int64_t stride, int64_t depth,
                                   int64_t columns) {
    const bool native = source->dtype == OF_COMPUTE;
    int64_t done = 0;
    if (columns >= GEMM_COLUMNS && (stride == 1 || !native)) {
        of_real converted[GEMM_MAX_COLUMNS];
        done = columns - columns % GEMM_COLUMNS;
        for (int64_t k = 0; k < depth; k++) {
            const of_real *row = native ? gemm_reals(source) + offset + k * row_stride : converted;
            const int64_t ahead = native ? GEMM_ROWS_AHEAD * row_stride * OF_REAL_BYTES : 0;
            of_real *to = panels + k * GEMM_COLUMNS;
            if (!native) gemm_read(converted, source, offset + k * row_stride, stride, done);
            for (int64_t j = 0; j < done; j += GEMM_COLUMNS) {
                GEMM_UNROLL for (int v = 0; v < GEMM_COLUMNS; v += OF_LANES) {
                    if (v * OF_REAL_BYTES % 64 == 0) GEMM_PREFETCH(row + j + v, ahead);
                    v_store(to + j * depth + v, v_load(row + j + v));
                }
            }
        }
    }
#if GEMM_TUNED_FLOAT32
    else if (native && row_stride == 1) {
        for (; done < columns - columns % OF_LANES; done += 4)
            gemm_pack_four_columns(gemm_column(panels, depth, done),
                                   gemm_reals(source) + offset + done * stride, stride, depth);
    }
#endif
    const gemm_runs runs = {source, stride, depth, row_stride, GEMM_COLUMNS};
    for (; done < columns; done += OF_LANES)
        gemm_pack_lanes(&runs, gemm_column(panels, depth, done), offset + done * stride, 0,
                        of_min(OF_LANES, columns - done), false);
}

/* A left operand. Its depth runs over up to four dims, as a convolution's weights do. */
typedef struct {
    gemm_source source;
    int64_t row_stride;
    int rank;
    int64_t shape[4], strides[4];
} gemm_left;

/* Appends an inner dim to the depth, merging it with the one before when the strides allow. */
static inline void gemm_extend_depth(gemm_left *left, int64_t size, int64_t stride) {
    int last = left->rank - 1;
    if (size == 1) return;
    if (left->shape[last] != 1 && left->strides[last] != size * stride) left->shape[++last] = 1;
    left->shape[last] *= size;
    left->strides[last] = stride;
    left->rank = last + 1;
}

static inline gemm_left gemm_left_of(const of_tensor *t, int64_t row_stride, int64_t depth,
                                     int64_t stride) {
    return (gemm_left){gemm_source_of(t), row_stride, 1, {depth}, {depth == 1 ? 1 : stride}};
}

static inline bool gemm_is_in_place(const gemm_left *left) {
    return left->source.dtype == OF_COMPUTE && left->rank == 1 && left->strides[0] == 1;
}

/* Copies a span of the row at `offset` into dense `to`. */
GEMM_OUTLINE void gemm_pack_row(of_real *to, const gemm_left *left, int64_t offset,
                                gemm_span depth) {
    const int inner = left->rank - 1;
    for (int64_t done = 0, count; done < depth.count; done += count) {
        int64_t rest = depth.first + done, at = offset;
        count = of_min(depth.count - done, left->shape[inner] - rest % left->shape[inner]);
        for (int d = inner; d > 0; rest /= left->shape[d--])
            at += rest % left->shape[d] * left->strides[d];
        gemm_read(to + done, &left->source, at + rest * left->strides[0], left->strides[inner],
                  count);
    }
}

#endif
