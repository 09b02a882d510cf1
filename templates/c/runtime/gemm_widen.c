#undef OF_COMPUTE /* every op shares the one build, in float32 */
#include "gemm_widen.h"

#include "gemm_grid.h"
#include "gemm_shuffle.h"

#if GEMM_TUNED_FLOAT32

/* The next as many rows are fetched. */
OF_INLINE void widen_rows_of(const of_dtype dtype, float *to, int64_t pitch, gemm_matrix from) {
    const int64_t size = OF_SIZE_OF(dtype), rest = from.columns % OF_LANES;
    const int64_t whole = from.columns - rest, ahead = from.rows * from.row_stride * size;
    const gemm_source source = *from.source;
    for (int64_t r = 0, at = from.offset; r < from.rows; r++, at += from.row_stride, to += pitch) {
        const char *row = source.data + at * size;
        int64_t j = 0;
        for (; j + 2 * OF_LANES <= whole; j += 2 * OF_LANES) {
            GEMM_PREFETCH(row + j * size, ahead);
            v_store(to + j, gemm_load_as(dtype, row + j * size));
            v_store(to + j + OF_LANES, gemm_load_as(dtype, row + (j + OF_LANES) * size));
        }
        GEMM_PREFETCH(row, (from.columns - 1) * size + ahead);
        if (j < whole) v_store(to + j, gemm_load_as(dtype, row + j * size));
        if (!rest) continue;
        of_vec room;
        const of_vec last =
            gemm_load_as(dtype, gemm_padded(&source, size, at + whole, rest, &room));
        v_store(to + whole, gemm_masked(last, gemm_lane_mask(0, rest)));
    }
}

GEMM_OUTLINE void widen_rows(float *to, int64_t pitch, const gemm_matrix *from) {
#define CASE(each, is_taken) \
    if ((is_taken) && from->source->dtype == (each)) widen_rows_of(each, to, pitch, *from);
    GEMM_EACH_WIDENED(CASE)
#undef CASE
}

/* Takes a vector's worth of dense columns at a time, and gives each at least four rows. */
static void widen_columns(float *to, int64_t pitch, const gemm_matrix *from, int64_t first) {
    _Alignas(64) float lines[OF_LANES * GEMM_MAX_DEPTH];
    const int64_t count = of_min(OF_LANES, from->columns - first);
    const int64_t length = gemm_aligned(from->rows);
    widen_rows(lines, length,
               &(gemm_matrix){from->source, from->offset + first * from->stride, from->stride, 1,
                              count, from->rows});
    if (count < OF_LANES)
        memset(lines + count * length, 0, (size_t)((OF_LANES - count) * length) * sizeof *lines);
    gemm_transpose_lines(to, pitch, lines, length, from->rows);
}

void of_widen_panels(float *panels, const gemm_matrix *right) {
    const int64_t depth = right->rows;
    if (right->stride != 1) {
        for (int64_t j = 0; j < right->columns; j += OF_LANES)
            widen_columns(gemm_column(panels, depth, j), GEMM_COLUMNS, right, j);
        return;
    }
    gemm_matrix piece = *right;
    for (int64_t k = 0; k < depth; k += GEMM_PACKED_TOGETHER) {
        piece.rows = of_min(GEMM_PACKED_TOGETHER, depth - k);
        for (int64_t j = 0; j < right->columns; j += GEMM_COLUMNS) {
            piece.offset = right->offset + k * right->row_stride + j;
            piece.columns = of_min(GEMM_COLUMNS, right->columns - j);
            widen_rows(panels + j * depth + k * GEMM_COLUMNS, GEMM_COLUMNS, &piece);
        }
    }
}

void of_widen_strip(float *to, int64_t pitch, const gemm_matrix *left) {
    if (left->stride == 1) widen_rows(to, pitch, left);
    else
        for (int64_t k = 0; k < left->columns; k += OF_LANES) widen_columns(to + k, pitch, left, k);
}

OF_INLINE void widen_lanes_of(const of_dtype dtype, float *to, int64_t pitch, gemm_matrix runs,
                              of_mask mask, bool keep) {
    const int64_t size = OF_SIZE_OF(dtype);
    const char *const first = runs.source->data + runs.offset * size;
    for (int64_t r = 0; r < runs.rows; r++, to += pitch) {
        const char *run = first + r * runs.row_stride * size;
        of_vec reals = gemm_load_as(dtype, run);
        if (runs.stride == 2) {
            const of_vec more = gemm_load_as(dtype, run + OF_LANES * size);
            reals = gemm_sort_lanes(GEMM_MIX(reals, more, GEMM_LOOSE_EVEN));
        }
        v_store(to, keep ? v_select(mask, reals, v_load(to)) : gemm_masked(reals, mask));
    }
}

void of_widen_lanes(float *to, int64_t pitch, const gemm_matrix *runs, int64_t first, int64_t last,
                    bool keep) {
    const of_mask mask = gemm_lane_mask(first, last);
#define CASE(each, is_taken)                         \
    if ((is_taken) && runs->source->dtype == (each)) \
        widen_lanes_of(each, to, pitch, *runs, mask, keep);
    GEMM_EACH_WIDENED(CASE)
#undef CASE
}

#endif
