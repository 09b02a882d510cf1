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

GEMM_OUTLINE void gemm_read_bias(of_real *to, const of_tensor *bias, int64_t first, int64_t count) {
    of_convert(to, OF_COMPUTE, 1, of_address(bias, first * bias->strides[0]), bias->dtype,
               bias->strides[0], count);
}

GEMM_OUTLINE void gemm_write(const of_tensor *out, int64_t offset, const of_real *from,
                             int64_t count) {
    of_convert(of_address(out, offset), out->dtype, 1, from, OF_COMPUTE, 1, count);
}

static inline void gemm_clear(of_real *to, int64_t count) {
    memset(to, 0, (size_t)count * sizeof(of_real));
}

/* Rounds a count of elements up, so that what follows them in scratch stays aligned. */
static inline int64_t gemm_aligned(int64_t count) {
    return (count + GEMM_LINE - 1) & -(int64_t)GEMM_LINE;
}

#if GEMM_TUNED_FLOAT32
#if OF_LANES == 4
#define GEMM_EACH_LANE(f) f(0), f(1), f(2), f(3)
#elif OF_LANES == 8
#define GEMM_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define GEMM_EACH_LANE(f)                           \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), \
    f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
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

/* The address of a column in the first row of its panel. With one row, panels are a plain array. */
OF_INLINE of_real *gemm_column(of_real *panels, int64_t depth, int64_t column) {
    uint64_t within = (uint64_t)column % GEMM_COLUMNS;
    return panels + (column - (int64_t)within) * depth + within;
}

typedef struct {
    int64_t low, high;
} gemm_range;

/* `repeats` runs of elements, and how they are laid out on both sides. */
typedef struct {
    const gemm_source *source;
    int64_t stride; /* within a run of the source */
    int64_t repeats, from_step, to_step;
    int64_t depth; /* of the panels */
} gemm_runs;

/* Fills lanes `low` up to `high` of one vector per run, for any dtype and stride. */
GEMM_OUTLINE void gemm_pack_lanes(const gemm_runs *runs, of_real *to, int64_t offset, int64_t low,
                                  int64_t high, bool keep) {
    const gemm_source *source = runs->source;
    const int64_t stride = runs->stride;
    for (int64_t i = 0; i < runs->repeats; i++) {
        of_real *vector = to + i * runs->to_step;
        const int64_t at = offset + i * runs->from_step;
        if (!keep) v_store(vector, v_splat(0));
        if (source->dtype != OF_COMPUTE) {
            if (low < high) gemm_read(vector + low, source, at, stride, high - low);
            continue;
        }
        for (int64_t j = 0; j < high - low; j++)
            vector[low + j] = gemm_reals(source)[at + j * stride];
    }
}

#if GEMM_TUNED_FLOAT32
/* Packs whole vectors one run at a time, which is quicker for a few long runs. */
GEMM_OUTLINE void gemm_pack_long_runs(const gemm_runs *runs, of_real *panels, gemm_span columns,
                                      const of_real *from) {
    const int64_t depth = runs->depth, stride = runs->stride;
    for (int64_t i = 0; i < runs->repeats; i++) {
        const of_real *run = from + i * runs->from_step;
        of_real *row = panels + i * runs->to_step;
        for (int64_t j = 0; j < columns.count; j += OF_LANES)
            v_store(gemm_column(row, depth, columns.first + j),
                    stride == 1 ? v_load(run + j) : gemm_load_every_other(run + 2 * j));
    }
}
#endif

/* Packs a span of columns in each run. Those `inside` the span come from `offset` on; the others,
 * and the rest of the last vector, become zero. Spans must therefore be packed left to right. */
GEMM_OUTLINE void gemm_pack_runs(const gemm_runs *runs, of_real *panels, gemm_span columns,
                                 gemm_range inside, int64_t offset) {
    const int64_t low = columns.first + inside.low, high = columns.first + inside.high;
    const int64_t end = columns.first + columns.count, stride = runs->stride, depth = runs->depth;
    int64_t at = columns.first & -(int64_t)OF_LANES;
#if GEMM_TUNED_FLOAT32
    const gemm_source *source = runs->source;
    const int64_t repeats = runs->repeats, from_step = runs->from_step, to_step = runs->to_step;
    const int64_t reach = (repeats - 1) * from_step;
    const int64_t lowest = source->lowest - of_min(reach, 0);
    const int64_t highest = source->highest - of_max(reach, 0) + 1 - stride * OF_LANES;
    const bool by_vectors = source->dtype == OF_COMPUTE && (stride == 1 || stride == 2);
#endif
    for (; at < end; at += OF_LANES) {
        of_real *to = gemm_column(panels, depth, at);
        const int64_t first = of_max(low - at, 0), last = of_min(high - at, OF_LANES);
        const bool keep = at < columns.first;
#if GEMM_TUNED_FLOAT32
        const int64_t start = by_vectors && first < last ? offset + (at - low) * stride : INT64_MIN;
        if (start >= lowest && start <= highest) {
            const of_real *from = gemm_reals(source) + start;
            const int64_t whole = (high - at) & -(int64_t)OF_LANES;
            if (!first && whole > repeats * OF_LANES && start + whole * stride <= highest) {
                gemm_pack_long_runs(runs, panels, (gemm_span){at, whole}, from);
                at += whole - OF_LANES;
                continue;
            }
            const of_mask mask = gemm_lane_mask(first, last);
#define GEMM_EACH_RUN(value)                           \
    for (int64_t i = 0; i < repeats; i++) {            \
        const of_real *run = from + i * from_step;     \
        v_store(to + i * to_step, value);              \
    }
            if (keep) {
                GEMM_EACH_RUN(v_select(mask, stride == 1 ? v_load(run) : gemm_load_every_other(run),
                                       v_load(to + i * to_step)))
            } else if (stride == 1) {
                GEMM_EACH_RUN(gemm_masked(v_load(run), mask))
            } else {
                GEMM_EACH_RUN(gemm_masked(gemm_load_every_other(run), mask))
            }
#undef GEMM_EACH_RUN
            continue;
        }
#endif
        if (first < last)
            gemm_pack_lanes(runs, to, offset + (at + first - low) * stride, first, last, keep);
        else if (!keep) gemm_pack_lanes(runs, to, 0, 0, 0, false);
    }
}

#if GEMM_TUNED_FLOAT32
/* Packs four dense columns, `stride` apart, by transposing 4x4 blocks. */
static void gemm_pack_four_columns(of_real *to, const of_real *from, int64_t stride,
                                   int64_t depth) {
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

/* Panels often lie a power of two apart, so one row at a time would write to a single cache set. */
enum { GEMM_MAX_COLUMNS = 512, GEMM_PACKED_TOGETHER = 8 };

GEMM_OUTLINE void gemm_pack_rows(of_real *panels, int64_t depth, const of_real *from,
                                 int64_t row_stride, int64_t rows, int64_t columns) {
    for (int64_t j = 0; j < columns; j += GEMM_COLUMNS) {
        for (int64_t r = 0; r < rows; r++) {
            const of_real *row = from + r * row_stride + j;
            GEMM_UNROLL for (int v = 0; v < GEMM_COLUMNS; v += OF_LANES) {
                if (v % GEMM_LINE == 0) GEMM_PREFETCH(row + v, rows * row_stride * OF_REAL_BYTES);
                v_store(panels + j * depth + r * GEMM_COLUMNS + v, v_load(row + v));
            }
        }
    }
}

/* Packs a matrix of `depth` rows and at most GEMM_MAX_COLUMNS columns into panels.
 * The last vector is completed with zeros. */
GEMM_OUTLINE void gemm_pack_matrix(of_real *panels, const gemm_source *source, int64_t offset,
                                   int64_t row_stride, int64_t stride, int64_t depth,
                                   int64_t columns) {
    const bool native = source->dtype == OF_COMPUTE;
    int64_t done = 0;
    if (native && stride == 1) {
        done = columns - columns % GEMM_COLUMNS;
        for (int64_t k = 0; done && k < depth; k += GEMM_PACKED_TOGETHER)
            gemm_pack_rows(panels + k * GEMM_COLUMNS, depth,
                           gemm_reals(source) + offset + k * row_stride, row_stride,
                           of_min(GEMM_PACKED_TOGETHER, depth - k), done);
    } else if (!native && columns >= GEMM_COLUMNS) {
        of_real converted[GEMM_MAX_COLUMNS];
        done = columns - columns % GEMM_COLUMNS;
        for (int64_t k = 0; k < depth; k++) {
            gemm_read(converted, source, offset + k * row_stride, stride, done);
            gemm_pack_rows(panels + k * GEMM_COLUMNS, depth, converted, 0, 1, done);
        }
    }
#if GEMM_TUNED_FLOAT32
    else if (native && row_stride == 1) {
        for (; done < columns - columns % OF_LANES; done += 4)
            gemm_pack_four_columns(gemm_column(panels, depth, done),
                                   gemm_reals(source) + offset + done * stride, stride, depth);
    }
#endif
    if (done < columns)
        gemm_pack_runs(&(gemm_runs){source, stride, depth, row_stride, GEMM_COLUMNS, depth}, panels,
                       (gemm_span){done, columns - done}, (gemm_range){0, columns - done},
                       offset + done * stride);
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
