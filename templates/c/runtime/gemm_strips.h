/* Multiplies one packed block of the right operand by the left, a strip of rows at a time. */
#ifndef OF_GEMM_STRIPS_H
#define OF_GEMM_STRIPS_H

#include "gemm_pack.h"
#include "gemm_words.h"

enum { GEMM_MAX_DOTS = OF_LANES / 2 }; /* columns past the last whole vector that become dots */

/* Packed columns of the right operand, and the rows that meet them. */
typedef struct {
    const gemm_left *left;
    int64_t left_offset, rows;
    const of_tensor *bias; /* one per row, or NULL */
    int64_t first_bias;
    gemm_span depth;
    of_real *panels;
    int64_t columns;
    of_real *spare;         /* gemm_spare_count elements */
    gemm_unpacked unpacked; /* if set, the first strip packs the whole panels */
    bool looks_ahead;
    gemm_errand next;       /* all of the next block's rows, if the strips are to pack them */
    gemm_word_block *words; /* if set, the panels hold words */
    const of_tensor *out;   /* if set, each strip's sums are then rounded into it */
    int64_t out_offset, out_row_stride;
} gemm_block;

static inline int64_t gemm_spare_count(int64_t depth) {
    return (GEMM_ROWS + GEMM_MAX_DOTS) * gemm_aligned(depth);
}

static inline int64_t gemm_strip_rows(int64_t remaining) {
    return remaining > GEMM_ROWS && remaining <= 2 * GEMM_SHORT_ROWS ? GEMM_SHORT_ROWS
                                                                     : of_min(remaining, GEMM_ROWS);
}

static void gemm_take_strip(gemm_strip *strip, const gemm_block *block, int64_t row) {
    const gemm_left *left = block->left;
    const of_tensor *bias = block->bias;
    const int64_t remaining = block->rows - row;
    const bool in_place = gemm_is_in_place(left);
    const of_real *first = block->spare;
    int64_t offset = block->left_offset + row * left->row_stride;
    int64_t stride = gemm_aligned(block->depth.count);
    strip->rows = gemm_strip_rows(remaining);
    if (in_place) {
        first = gemm_reals(&left->source) + offset + block->depth.first;
        stride = left->row_stride;
    }
    strip->next_bytes =
        in_place && remaining > strip->rows ? strip->rows * stride * OF_REAL_BYTES : 0;
    if (!in_place) gemm_pack_left(block->spare, stride, left, offset, strip->rows, block->depth);
    for (int64_t r = 0; r < GEMM_ROWS; r++)
        strip->a[r] = first + (r < strip->rows ? r * stride : 0);
    if (bias) gemm_read_bias(strip->bias, bias, block->first_bias + row, strip->rows);
}

GEMM_OUTLINE void gemm_run_tiles(const gemm_strip *strip, of_real *b, int64_t panels,
                                 int64_t vectors, const gemm_target *target) {
    gemm_choose_tiles(GEMM_PLAIN, strip, b, panels, vectors, target);
}

/* The same for whole panels, which it packs as it goes. */
GEMM_OUTLINE void gemm_run_packing_tiles(const gemm_strip *strip, of_real *b, int64_t panels,
                                         const gemm_target *target, gemm_unpacked from) {
    gemm_tiles(GEMM_ROWS, GEMM_VECTORS, strip, b, panels, target, GEMM_PACKING,
               &(gemm_errand){.from = from});
}

/* The same for whole panels, with an errand of at most a quarter as many rows as the depth. */
GEMM_OUTLINE void gemm_run_tiles_looking_ahead(const gemm_strip *strip, of_real *b, int64_t panels,
                                               const gemm_target *target,
                                               const gemm_errand *errand) {
    gemm_tiles(GEMM_ROWS, GEMM_VECTORS, strip, b, panels, target, GEMM_LOOKING_AHEAD, errand);
}

/* How many of the next block's rows each strip must pack. The first strip may be busy packing its
 * own, and the last two may be short. */
static inline int64_t gemm_errand_rows(const gemm_block *block) {
    const int64_t strips = (block->rows - 3) / GEMM_ROWS - (block->unpacked.corner != NULL);
    return of_ceil_div(block->next.rows, strips);
}

/* Where the sums of the strip at `row` go. Those that are rounded at once share one place. */
static inline of_real *gemm_strip_sums(const gemm_block *block, gemm_target target, int64_t row) {
    return target.c + (block->out && !target.accumulate ? 0 : row * target.row_stride);
}

GEMM_OUTLINE void gemm_round_strip(const gemm_block *block, gemm_target target, int64_t row,
                                   int64_t rows) {
    const int64_t stride = block->out_row_stride, together = stride == block->columns ? rows : 1;
    const of_real *sums = gemm_strip_sums(block, target, row);
#if GEMM_TUNED_FLOAT32 && defined(GEMM_STORE_FLOAT16)
    if (block->out->dtype == OF_FLOAT16) {
        of_round_to_float16((uint16_t *)block->out->data + block->out_offset + row * stride, stride,
                            sums, target.row_stride, rows, block->columns);
        return;
    }
#endif
    for (int64_t r = 0; r < rows; r += together)
        gemm_write(block->out, block->out_offset + (row + r) * stride, sums + r * target.row_stride,
                   together * block->columns);
}

#if GEMM_HAS_WORDS
static inline void gemm_run_word_strips(const gemm_block *block, gemm_target target) {
    const gemm_left *left = block->left;
    const of_tensor *out = block->out;
    const int64_t depth = block->depth.count, pitch = gemm_aligned(depth);
    const gemm_source spare = {(const char *)block->spare, OF_COMPUTE, 0, GEMM_ROWS * pitch - 1};
    of_real bias[GEMM_ROWS] = {0};
    for (int64_t row = 0, rows; row < block->rows; row += rows) {
        rows = gemm_strip_rows(block->rows - row);
        const int64_t at = block->left_offset + row * left->row_stride;
        gemm_matrix strip = {&left->source, at + block->depth.first, left->row_stride, 1, rows,
                             depth};
        if (!gemm_has_dense_rows(left)) {
            gemm_pack_left(block->spare, pitch, left, at, rows, block->depth);
            strip = (gemm_matrix){&spare, 0, pitch, 1, rows, depth};
        }
        if (block->bias) gemm_read_bias(bias, block->bias, block->first_bias + row, rows);
        gemm_word_target to = {gemm_strip_sums(block, target, row), target.row_stride,
                               target.accumulate, NULL, block->out_row_stride};
        if (out && out->dtype == OF_BFLOAT16)
            to.rounded = (uint16_t *)out->data + block->out_offset + row * block->out_row_stride;
        if (!of_multiply_words(block->words, &strip, block->bias ? (void *)bias : NULL, &to) && out)
            gemm_round_strip(block, target, row, rows);
    }
}
#endif

GEMM_OUTLINE void gemm_run_block(const gemm_block *block, const gemm_target sums) {
#if GEMM_HAS_WORDS
    if (block->words) {
        gemm_run_word_strips(block, sums);
        return;
    }
#endif
    const int64_t depth = block->depth.count, pitch = gemm_aligned(depth);
    /* A few odd columns, as in a 7x7 or 14x14 image, would waste most of a vector. */
    int64_t dots = block->columns % OF_LANES;
    if (dots > GEMM_MAX_DOTS || depth < 16 * dots || depth < OF_LANES) dots = 0;
    const int64_t tiled = block->columns - dots, whole = tiled - tiled % GEMM_COLUMNS;
    of_real *dot_columns = block->spare + GEMM_ROWS * pitch;
    for (int64_t j = 0; j < dots; j++) {
        const of_real *column = gemm_column(block->panels, depth, tiled + j);
        for (int64_t k = 0; k < depth; k++) dot_columns[j * pitch + k] = column[k * GEMM_COLUMNS];
    }
    gemm_strip strip = {.has_bias = block->bias != NULL, .depth = depth};
    const int64_t errand_rows = block->next.rows ? gemm_errand_rows(block) : 0;
    for (int64_t row = 0, packed = 0; row < block->rows; row += strip.rows) {
        gemm_take_strip(&strip, block, row);
#if GEMM_TUNED_FLOAT32 && defined(GEMM_STORE_FLOAT16)
        if (block->out && block->out->dtype == OF_FLOAT16 && !sums.accumulate &&
            block->columns % OF_LANES == 0 && !block->unpacked.corner && !block->looks_ahead) {
            strip.halves_stride = block->out_row_stride;
            strip.halves =
                (uint16_t *)block->out->data + block->out_offset + row * strip.halves_stride;
            of_run_rounding_tiles(&strip, block->panels, block->columns);
            continue;
        }
#endif
        gemm_target target = {gemm_strip_sums(block, sums, row), sums.row_stride, sums.accumulate};
        int64_t done = whole;
        if (GEMM_TUNED_FLOAT32 && row == 0 && block->unpacked.corner) {
            gemm_run_packing_tiles(&strip, block->panels, whole / GEMM_COLUMNS, &target,
                                   block->unpacked);
        } else if (GEMM_TUNED_FLOAT32 && block->looks_ahead && whole &&
                   strip.rows > GEMM_SHORT_ROWS) {
            gemm_errand errand = block->next;
            errand.rows = of_min(errand_rows, errand.rows - packed);
            if (errand.rows) {
                errand.from.corner += packed * errand.from.row_stride;
                errand.to += packed * GEMM_COLUMNS;
                packed += errand.rows;
            }
            gemm_run_tiles_looking_ahead(&strip, block->panels, whole / GEMM_COLUMNS, &target,
                                         &errand);
        } else {
            done = 0;
        }
        target.c += done;
        gemm_run_strip(gemm_run_tiles, &strip, block->panels + done * depth, tiled - done, target);
        target.c += tiled - done;
        for (int64_t j = 0; j < dots; j++, target.c++)
            gemm_run_dots(&strip, dot_columns + j * pitch, &target);
        if (block->out) gemm_round_strip(block, sums, row, strip.rows);
    }
}

#endif
