#undef OF_COMPUTE /* every op shares the one build, in float32 */
#include "gemm_words.h"

#if GEMM_HAS_WORDS
#include "gemm_words_pack.h"
#include "gemm_words_tile.h"

#define TAKES_BFLOAT16 (OF_HAS(OF_BFLOAT16) && (GEMM_HAS_BFLOAT16 || GEMM_ALWAYS_WORDS))

static bool is_byte(of_dtype dtype) { return dtype == OF_INT8 || dtype == OF_UINT8; }

gemm_format of_word_format(of_dtype left, of_dtype right, of_dtype sums) {
    const bool takes_bytes = gemm_phases(GEMM_BYTES) <= 2 || GEMM_ALWAYS_WORDS;
    if (takes_bytes && is_byte(left) && is_byte(right)) return (gemm_format){4, left, right, sums};
    if (TAKES_BFLOAT16 && sums == OF_FLOAT32 && (left == OF_BFLOAT16 || is_byte(left)) &&
        (right == OF_BFLOAT16 || is_byte(right)))
        return (gemm_format){2, OF_BFLOAT16, OF_BFLOAT16, sums};
    return (gemm_format){1, sums, sums, sums};
}

/* Multiplies by a strip. A last vector that is partial goes through a tile on the stack. */
static void run_strip(word_kernel *kernel, const gemm_word_block *block, const word_strip *strip,
                      const gemm_word_target *target) {
    const int64_t rest = block->columns % GEMM_COLUMNS, whole = block->columns - rest;
    const float *last = (const float *)block->panels + whole * strip->depth;
    if (whole) kernel(strip, block->panels, whole / GEMM_COLUMNS, GEMM_VECTORS, target);
    if (!rest) return;
    word_strip shifted = *strip;
    gemm_word_target edge = *target;
    if (strip->column_offsets) shifted.column_offsets += whole;
    if (target->rounded) edge.rounded += whole;
    float *const sums = edge.sums = (float *)target->sums + whole;
    if (rest % OF_LANES == 0) {
        kernel(&shifted, last, 1, rest / OF_LANES, &edge);
        return;
    }
    _Alignas(64) float tile[GEMM_ROWS][GEMM_COLUMNS];
    _Alignas(64) uint16_t rounded[GEMM_ROWS][GEMM_COLUMNS];
    for (int64_t r = 0; target->accumulate && r < strip->rows; r++) {
        v_store(tile[r] + rest - rest % OF_LANES, v_splat(0));
        memcpy(tile[r], sums + r * edge.pitch, (size_t)rest * sizeof *sums);
    }
    kernel(&shifted, last, 1, of_ceil_div(rest, OF_LANES),
           &(gemm_word_target){tile, GEMM_COLUMNS, edge.accumulate,
                               edge.rounded ? rounded[0] : NULL, GEMM_COLUMNS});
    for (int64_t r = 0; r < strip->rows; r++) {
        if (edge.rounded)
            memcpy(edge.rounded + r * edge.rounded_pitch, rounded[r], (size_t)rest * 2);
        else memcpy(sums + r * edge.pitch, tile[r], (size_t)rest * sizeof *sums);
    }
}

static bool flips_left(gemm_format format) {
    return format.terms == 4 && gemm_byte_kind(format.left) == GEMM_FLIPPED_BYTES;
}

/* What a left operand of flipped zeros would add to each column is taken off again. */
static void find_offsets(gemm_word_block *block) {
    const int64_t depth = of_ceil_div(block->depth, 4);
    float zeros[GEMM_MAX_DEPTH];
    memset(zeros, 0x80, (size_t)depth * sizeof *zeros);
    word_strip strip = {.rows = 1, .depth = depth};
    gemm_word_block padded = *block;
    padded.columns = of_ceil_div(block->columns, OF_LANES) * OF_LANES;
    for (int r = 0; r < GEMM_ROWS; r++) strip.a[r] = zeros;
    run_strip(byte_tiles, &padded, &strip, &(gemm_word_target){.sums = block->offsets});
}

void of_pack_words(gemm_word_block *block, const gemm_matrix *right) {
    const word_least least = pack_block(block, right);
    if (flips_left(block->format)) find_offsets(block);
    if (!WATCHES_DENORMALS || block->format.terms != 2 || block->keeps_denormals) return;
    /* If the last digits of two terms multiply to 2^-126 or more, no sum is denormal. */
    const int exponent = least_exponent(least);
    block->lowest_exponent = (int)of_max(1, 2 * (127 + 7) - 126 - exponent);
    block->may_have_flushed |= exponent == 0;
}

/* Flipping the right's bytes took 128 from each, so 128 times a row's sum is added. */
static uint32_t row_offset(const float *row, int64_t depth, of_dtype dtype) {
    const int64_t padded = of_ceil_div(depth, OF_LANES) * OF_LANES;
    gemm_words sums = {0};
    for (int64_t k = 0; k < padded; k += OF_LANES) {
        const gemm_words ones = (gemm_words){0} + 0x01010101u;
        for (int phase = 0; phase < gemm_phases(GEMM_BYTES); phase++)
            sums = gemm_dot(GEMM_BYTES, sums,
                            gemm_phase(GEMM_BYTES, phase, true, gemm_load_words(row + k)),
                            gemm_phase(GEMM_BYTES, phase, false, ones));
    }
    uint32_t sum = (uint32_t)(-4 * padded * gemm_byte_shift(dtype));
    for (int lane = 0; lane < OF_LANES; lane++) sum += OF_LANE(sums, lane);
    return 128 * sum;
}

bool of_multiply_words(gemm_word_block *block, const gemm_matrix *left, const float *bias,
                       const gemm_word_target *given) {
    const gemm_format format = block->format;
    const bool flips_right = format.right == OF_UINT8;
    _Alignas(64) float room[GEMM_ROWS * GEMM_MAX_DEPTH];
    const word_rows rows = as_words(left, format.left, flips_left(format), flips_right, room);
    word_strip strip = {.rows = left->rows, .depth = rows.depth, .bias = bias};
    for (int64_t r = 0; r < GEMM_ROWS; r++)
        strip.a[r] = rows.first + (r < left->rows ? r * rows.pitch : 0);
    gemm_word_target target = *given;
    const bool is_quick = format.terms == 2 && !block->keeps_denormals;
    if (!ROUNDS_IN_TILES || !is_quick) target.rounded = NULL;
    if (format.terms == 4) {
        uint32_t offsets[GEMM_ROWS];
        for (int r = 0; flips_right && r < GEMM_ROWS; r++)
            offsets[r] = row_offset(strip.a[r], rows.depth, format.left);
        strip.row_offsets = flips_right ? offsets : NULL;
        strip.column_offsets = flips_left(format) ? block->offsets : NULL;
        strip.gives_reals = format.sums == OF_FLOAT32;
        run_strip(byte_tiles, block, &strip, &target);
    } else if (TAKES_BFLOAT16) {
        run_strip(is_quick ? bfloat16_tiles : denormal_tiles, block, &strip, &target);
    }
    if (WATCHES_DENORMALS && is_quick) {
        const word_least least = least_in_rows(no_terms(), rows, left->rows);
        block->may_have_flushed |= least_exponent(least) < block->lowest_exponent;
        for (int64_t r = 0; bias && r < left->rows; r++)
            block->may_have_flushed |= bias[r] != 0 && fabsf(bias[r]) < 0x1p-119f;
    }
    return target.rounded != NULL;
}

#endif
