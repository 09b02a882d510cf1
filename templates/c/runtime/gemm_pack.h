/* Copies operands of any layout and dtype into the dense forms that the tiles read. */
#ifndef OF_GEMM_PACK_H
#define OF_GEMM_PACK_H

#include "convert.h"
#include "gemm_shuffle.h"
#include "gemm_widen.h"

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
    const bool by_vectors =
        (source->dtype == OF_COMPUTE || gemm_widens(source->dtype)) && (stride == 1 || stride == 2);
#endif
    for (; at < end; at += OF_LANES) {
        of_real *to = gemm_column(panels, depth, at);
        const int64_t first = of_max(low - at, 0), last = of_min(high - at, OF_LANES);
        const bool keep = at < columns.first;
#if GEMM_TUNED_FLOAT32
        const int64_t start = by_vectors && first < last ? offset + (at - low) * stride : INT64_MIN;
        if (start >= lowest && start <= highest) {
            if (source->dtype != OF_COMPUTE) {
                const gemm_matrix narrow = {source, start, from_step, stride, repeats, OF_LANES};
                of_widen_lanes(to, to_step, &narrow, first, last, keep);
                continue;
            }
            const of_real *from = gemm_reals(source) + start;
            const int64_t whole = (high - at) & -(int64_t)OF_LANES;
            if (!first && whole > repeats * OF_LANES && start + whole * stride <= highest) {
                gemm_pack_long_runs(runs, panels, (gemm_span){at, whole}, from);
                at += whole - OF_LANES;
                continue;
            }
            const of_mask mask = gemm_lane_mask(first, last);
#define GEMM_EACH_RUN(value)                       \
    for (int64_t i = 0; i < repeats; i++) {        \
        const of_real *run = from + i * from_step; \
        v_store(to + i * to_step, value);          \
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
#if GEMM_TUNED_FLOAT32
    if (gemm_widens(source->dtype) && (stride == 1 || row_stride == 1)) {
        of_widen_panels(panels, &(gemm_matrix){source, offset, row_stride, stride, depth, columns});
        return;
    }
#endif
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
    else if (native && row_stride == 1 && depth >= 4) {
        for (; done + OF_LANES <= columns; done += OF_LANES)
            gemm_transpose(gemm_column(panels, depth, done), GEMM_COLUMNS,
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

static inline bool gemm_has_dense_rows(const gemm_left *left) {
    return left->rank == 1 && left->strides[0] == 1;
}

static inline bool gemm_is_in_place(const gemm_left *left) {
    return left->source.dtype == OF_COMPUTE && gemm_has_dense_rows(left);
}

/* Where element `index` of a row lies. */
static inline int64_t gemm_depth_offset(const gemm_left *left, int64_t index) {
    int64_t offset = 0;
    for (int d = left->rank - 1; d > 0; index /= left->shape[d--])
        offset += index % left->shape[d] * left->strides[d];
    return offset + index * left->strides[0];
}

/* Copies a span of the row at `offset` into dense `to`. */
GEMM_OUTLINE void gemm_pack_row(of_real *to, const gemm_left *left, int64_t offset,
                                gemm_span depth) {
    const int inner = left->rank - 1;
    for (int64_t done = 0, count; done < depth.count; done += count) {
        const int64_t index = depth.first + done;
        count = of_min(depth.count - done, left->shape[inner] - index % left->shape[inner]);
        gemm_read(to + done, &left->source, offset + gemm_depth_offset(left, index),
                  left->strides[inner], count);
    }
}

/* The same for several rows, which end up `pitch` apart. */
GEMM_OUTLINE void gemm_pack_left(of_real *to, int64_t pitch, const gemm_left *left, int64_t offset,
                                 int64_t rows, gemm_span depth) {
#if GEMM_TUNED_FLOAT32
    if (gemm_widens(left->source.dtype) && left->rank == 1 && rows <= GEMM_ROWS &&
        pitch % OF_LANES == 0 && (left->strides[0] == 1 || left->row_stride == 1)) {
        const int64_t stride = left->strides[0];
        of_widen_strip(to, pitch,
                       &(gemm_matrix){&left->source, offset + depth.first * stride,
                                      left->row_stride, stride, rows, depth.count});
        return;
    }
    if (left->source.dtype == OF_COMPUTE && left->rank == 1 && left->row_stride == 1 && rows >= 4 &&
        depth.count >= OF_LANES) {
        for (int64_t done = 0; done < depth.count; done += OF_LANES) {
            const int64_t k = of_min(done, depth.count - OF_LANES), stride = left->strides[0];
            gemm_transpose(to + k, pitch,
                           gemm_reals(&left->source) + offset + (depth.first + k) * stride, stride,
                           rows);
        }
        return;
    }
#endif
    for (int64_t r = 0; r < rows; r++)
        gemm_pack_row(to + r * pitch, left, offset + r * left->row_stride, depth);
}

#endif
