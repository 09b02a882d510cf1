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

static gemm_kind kind_of(const gemm_word_block *block) {
    if (block->format.terms == 4) return GEMM_BYTES;
    return block->keeps_denormals ? GEMM_BFLOAT16_DENORMAL : GEMM_BFLOAT16;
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

/* If the last digits of two terms multiply to 2^-126 or more, no sum is denormal. */
static void note_right(gemm_word_block *block, word_least least) {
    if (!WATCHES_DENORMALS || kind_of(block) != GEMM_BFLOAT16) return;
    const int exponent = least_exponent(least);
    block->lowest_exponent = (int)of_max(1, 2 * (127 + 7) - 126 - exponent);
    block->may_have_flushed |= exponent == 0;
}

static void note_left(gemm_word_block *block, word_rows rows, int64_t count, const float *bias) {
    if (!WATCHES_DENORMALS || kind_of(block) != GEMM_BFLOAT16) return;
    const word_least least = least_in_rows(no_terms(), rows, count);
    block->may_have_flushed |= least_exponent(least) < block->lowest_exponent;
    for (int64_t r = 0; bias && r < count; r++)
        block->may_have_flushed |= bias[r] != 0 && fabsf(bias[r]) < 0x1p-119f;
}

void of_pack_words(gemm_word_block *block, const gemm_matrix *right) {
    if (block->has_few_rows && right && has_dense_columns(right) &&
        block->format.right != OF_UINT8) {
        block->unpacked = *right;
        return;
    }
    note_right(block, pack_block(block, right));
    if (flips_left(block->format)) find_offsets(block);
}

static void store_dot(gemm_format format, uint32_t total, const float *bias, void *to,
                      bool accumulate) {
    uint32_t before = 0;
    float real, earlier;
    if (accumulate) memcpy(&before, to, sizeof before);
    memcpy(&real, &total, sizeof real), memcpy(&earlier, &before, sizeof earlier);
    if (format.terms == 4) real = (float)(int32_t)total;
    total += before, real = (bias ? real + *bias : real) + earlier;
    memcpy(to, format.sums == OF_FLOAT32 ? (void *)&real : &total, sizeof total);
}

/* For so few rows, packing would take longer than multiplying. `left` is padded. */
static void run_dots(gemm_word_block *block, word_rows left, int64_t rows, const float *bias,
                     const gemm_word_target *target) {
    const gemm_format format = block->format;
    const gemm_matrix *right = &block->unpacked;
    const gemm_kind kind = kind_of(block);
    const bool flips = flips_left(format), pads = block->depth % (format.terms * OF_LANES) != 0;
    _Alignas(64) float room[DOT_COLUMNS * GEMM_MAX_DEPTH], zeros[GEMM_MAX_DEPTH];
    const float *a[GEMM_FEW_ROWS + DOT_ROWS], *b[DOT_COLUMNS];
    memset(zeros, flips ? 0x80 : 0, (size_t)left.pitch * sizeof *zeros); /* as in `find_offsets` */
    for (int r = 0; r < GEMM_FEW_ROWS + DOT_ROWS; r++)
        a[r] = r < rows ? left.first + r * left.pitch : zeros;
    word_least least = no_terms();
    for (int64_t j = 0; j < right->columns; j += DOT_COLUMNS) {
        const int64_t count = of_min(DOT_COLUMNS, right->columns - j);
        const gemm_matrix columns = gemm_columns_of(right, j, count);
        const word_rows lines = as_words(&columns, format.right, false, pads, room);
        const int64_t ahead = lines.is_padded ? 0 : DOT_COLUMNS * lines.pitch * 4;
        uint32_t totals[GEMM_FEW_ROWS + DOT_ROWS][DOT_COLUMNS];
        for (int i = 0; i < DOT_COLUMNS; i++)
            b[i] = lines.first + (i < count ? i * lines.pitch : 0);
        for (int64_t r = 0; r < rows + flips; r += DOT_ROWS)
            word_dots(kind, totals + r, a + r, b, left.pitch, ahead);
        if (kind == GEMM_BFLOAT16) least = least_in_rows(least, lines, count);
        for (int64_t r = 0; r < rows; r++)
            for (int64_t i = 0; i < count; i++)
                store_dot(format, totals[r][i] - (flips ? totals[rows][i] : 0),
                          bias ? bias + r : NULL, (float *)target->sums + r * target->pitch + j + i,
                          target->accumulate);
    }
    note_right(block, least);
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
    const gemm_kind kind = kind_of(block);
    const bool flips_right = format.right == OF_UINT8, by_dots = block->unpacked.source != NULL;
    _Alignas(64) float room[GEMM_ROWS * GEMM_MAX_DEPTH];
    const word_rows rows =
        as_words(left, format.left, flips_left(format), flips_right || by_dots, room);
    word_strip strip = {.rows = left->rows, .depth = rows.depth, .bias = bias};
    for (int64_t r = 0; r < GEMM_ROWS; r++)
        strip.a[r] = rows.first + (r < left->rows ? r * rows.pitch : 0);
    gemm_word_target target = *given;
    if (!ROUNDS_IN_TILES || kind != GEMM_BFLOAT16 || by_dots) target.rounded = NULL;
    if (by_dots) {
        run_dots(block, rows, left->rows, bias, &target);
    } else if (kind == GEMM_BYTES) {
        uint32_t offsets[GEMM_ROWS];
        for (int r = 0; flips_right && r < GEMM_ROWS; r++)
            offsets[r] = row_offset(strip.a[r], rows.depth, format.left);
        strip.row_offsets = flips_right ? offsets : NULL;
        strip.column_offsets = flips_left(format) ? block->offsets : NULL;
        strip.gives_reals = format.sums == OF_FLOAT32;
        run_strip(byte_tiles, block, &strip, &target);
    } else if (TAKES_BFLOAT16) {
        run_strip(kind == GEMM_BFLOAT16 ? bfloat16_tiles : denormal_tiles, block, &strip, &target);
    }
    note_left(block, rows, left->rows, bias);
    return target.rounded != NULL;
}

#endif
