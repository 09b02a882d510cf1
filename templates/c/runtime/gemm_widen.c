#undef OF_COMPUTE /* every op shares the one build, in float32 */
#include "gemm_widen.h"

#include "gemm_grid.h"
#include "gemm_shuffle.h"

#if GEMM_TUNED_FLOAT32

/* The next as many rows are fetched. */
OF_INLINE void widen_rows_of(const of_dtype dtype, float *to, int64_t pitch, gemm_matrix from) {
    const int64_t size = OF_SIZE_OF(dtype), rest = from.columns & (OF_LANES - 1);
    const int64_t whole = from.columns - rest, row_bytes = from.row_stride * size;
    const int64_t ahead = from.rows * row_bytes;
    const gemm_source source = *from.source;
    const char *const corner = source.data + from.offset * size;
    for (int64_t r = 0; whole && r < from.rows; r++) {
        const char *row = corner + r * row_bytes;
        float *reals = to + r * pitch;
        int64_t j = 0;
        for (; j + 2 * OF_LANES <= whole; j += 2 * OF_LANES) {
            GEMM_PREFETCH(row + j * size, ahead + 63);
            v_store(reals + j, gemm_load_as(dtype, row + j * size));
            v_store(reals + j + OF_LANES, gemm_load_as(dtype, row + (j + OF_LANES) * size));
        }
        if (j < whole) v_store(reals + j, gemm_load_as(dtype, row + j * size));
    }
    if (!rest) return;
    const of_mask mask = gemm_lane_mask(0, rest);
    const int64_t last = from.offset + whole + of_max(0, (from.rows - 1) * from.row_stride);
    const bool is_inside = last + OF_LANES - 1 <= source.highest;
    for (int64_t r = 0; is_inside && r < from.rows; r++)
        v_store(to + r * pitch + whole,
                gemm_masked(gemm_load_as(dtype, corner + r * row_bytes + whole * size), mask));
    for (int64_t r = 0; !is_inside && r < from.rows; r++) {
        of_vec room;
        const char *place =
            gemm_padded(&source, size, from.offset + r * from.row_stride + whole, rest, &room);
        v_store(to + r * pitch + whole, gemm_masked(gemm_load_as(dtype, place), mask));
    }
}

GEMM_OUTLINE void widen_rows(float *to, int64_t pitch, const gemm_matrix *from) {
#define CASE(each, is_taken) \
    if ((is_taken) && from->source->dtype == (each)) widen_rows_of(each, to, pitch, *from);
    GEMM_EACH_WIDENED(CASE)
#undef CASE
}

/* A vector's worth of dense columns, from `first` on. */
static void widen_columns(float *to, int64_t pitch, const gemm_matrix *from, int64_t first) {
    _Alignas(64) float lines[OF_LANES * GEMM_MAX_DEPTH];
    const int64_t count = of_min(OF_LANES, from->columns - first);
    const int64_t length = gemm_aligned(from->rows);
    const gemm_matrix columns = gemm_columns_of(from, first, count);
    widen_rows(lines, length, &columns);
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

#ifdef GEMM_STORE_FLOAT16
void of_round_to_float16(uint16_t *to, int64_t row_stride, const float *from, int64_t pitch,
                         int64_t rows, int64_t columns) {
    const int64_t last = columns - OF_LANES; /* which may overlap the vector before it */
    for (int64_t r = 0; r < rows; r++, to += row_stride, from += pitch) {
        uint16_t few[OF_LANES];
        for (int64_t j = 0; j < last; j += OF_LANES) GEMM_STORE_FLOAT16(to + j, v_load(from + j));
        GEMM_STORE_FLOAT16(last < 0 ? few : to + last, v_load(from + of_max(last, 0)));
        if (last < 0) memcpy(to, few, (size_t)columns * sizeof *to);
    }
}

void of_run_rounding_tiles(const gemm_strip *strip, float *panels, int64_t columns) {
    gemm_strip moved = *strip;
    for (int64_t done = 0, count; done < columns; done += count, moved.halves += count) {
        const int64_t whole = (columns - done) / GEMM_COLUMNS;
        count = whole ? whole * GEMM_COLUMNS : columns - done;
        gemm_choose_tiles(GEMM_ROUNDING, &moved, panels + done * moved.depth, of_max(whole, 1),
                          whole ? GEMM_VECTORS : count / OF_LANES, &(gemm_target){0});
    }
}
#endif

#endif
