/* Turns operands of any layout into words, and finds their least bfloat16. Part of gemm_words.c. */
#include "convert.h"
#include "gemm_dot.h"
#include "gemm_grid.h"
#include "gemm_shuffle.h"

/* In each half of a word, twice the least magnitude seen, less one. Zero thus counts as highest. */
typedef gemm_words word_least;
OF_INLINE word_least no_terms(void) { return ~(gemm_words){0}; }

#define WATCHES_DENORMALS GEMM_HAS_BFLOAT16
#if WATCHES_DENORMALS
typedef uint16_t word_halves __attribute__((vector_size(OF_VECTOR_BYTES)));

OF_INLINE word_least least_with(word_least least, gemm_words words) {
    const word_halves doubled = (word_halves)words + (word_halves)words - 1;
#ifdef __aarch64__
    __asm__("umin %0.8h, %0.8h, %1.8h" : "+w"(least) : "w"(doubled));
#else
    __asm__("vpminuw %1, %0, %0" : "+v"(least) : "v"(doubled));
#endif
    return least;
}

static int least_exponent(word_least least) {
    uint16_t halves[2 * OF_LANES], lowest = UINT16_MAX;
    memcpy(halves, &least, sizeof least);
    for (int i = 0; i < 2 * OF_LANES; i++) lowest = halves[i] < lowest ? halves[i] : lowest;
    return (lowest + 1) >> 8;
}
#else
OF_INLINE word_least least_with(word_least least, gemm_words words) { return (void)words, least; }
static int least_exponent(word_least least) { return (void)least, 256; }
#endif

OF_INLINE void store_words(void *to, gemm_words words) { memcpy(to, &words, sizeof words); }

typedef struct {
    const float *first;
    int64_t pitch, depth;
    bool is_padded; /* with zeros, to whole vectors */
} word_rows;

/* Pairs of int8 as pairs of bfloat16. */
OF_INLINE gemm_words widen_pairs(const void *from) {
    const gemm_words pairs = (gemm_words)gemm_load_bits(OF_BFLOAT16, from);
    const gemm_floats low = GEMM_CONVERT((gemm_ints)(pairs << 24) >> 24, gemm_floats);
    const gemm_floats high = GEMM_CONVERT((gemm_ints)(pairs << 16) >> 24, gemm_floats);
    return gemm_as_words(low) >> 16 | gemm_as_words(high);
}

/* The matrix's own rows if they are whole words of `dtype`, and otherwise a copy in `room`. */
GEMM_OUTLINE word_rows as_words(const gemm_matrix *from, of_dtype dtype, bool flips, bool copies,
                                float *room) {
    const int64_t size = of_item_size(from->source->dtype),
                  bytes = from->columns * of_item_size(dtype);
    const int64_t depth = (bytes + 3) / 4, row_bytes = from->row_stride * size;
    const char *first = from->source->data + from->offset * size;
    if (from->source->dtype == dtype && !flips && !copies && depth >= OF_LANES &&
        ((uintptr_t)first | (uintptr_t)bytes | (uintptr_t)row_bytes) % 4 == 0)
        return (word_rows){(const void *)first, row_bytes / 4, depth, false};
    const int64_t padded = (depth + OF_LANES - 1) & -(int64_t)OF_LANES;
    const of_dtype given = from->source->dtype;
    const bool widens = given == OF_INT8 && dtype == OF_BFLOAT16;
    const int64_t whole = given == dtype || widens ? bytes / 4 & -(int64_t)OF_LANES : 0;
    const int64_t done = whole * (dtype == OF_BFLOAT16 ? 2 : 4), ahead = from->rows * row_bytes;
    const uint32_t flip = flips ? 0x80808080u : 0;
    for (int64_t r = 0; r < from->rows; r++) {
        const char *terms = first + r * row_bytes;
        float *row = room + r * padded;
        for (int64_t k = 0; !widens && k < whole; k += OF_LANES) {
            GEMM_PREFETCH(terms + 4 * k, ahead);
            store_words(row + k, gemm_load_words(terms + 4 * k) ^ flip);
        }
        for (int64_t k = 0; widens && k < whole; k += OF_LANES) {
            GEMM_PREFETCH(terms + 2 * k, ahead);
            store_words(row + k, widen_pairs(terms + 2 * k));
        }
        if (whole == padded) continue;
        v_store(row + padded - OF_LANES, v_splat(0));
        of_convert(row + whole, dtype, 1, terms + done * size, given, 1, from->columns - done);
        for (int64_t k = whole; flips && k < padded; k += OF_LANES)
            store_words(row + k, gemm_load_words(row + k) ^ flip);
    }
    return (word_rows){room, padded, depth, true};
}

OF_INLINE word_least least_in_rows(word_least least, word_rows rows, int64_t count) {
    const int64_t last = rows.is_padded ? rows.pitch - OF_LANES : rows.depth - OF_LANES;
    for (int64_t r = 0; WATCHES_DENORMALS && r < count; r++) {
        const float *row = rows.first + r * rows.pitch;
        for (int64_t k = 0; k < last; k += OF_LANES)
            least = least_with(least, gemm_load_words(row + k));
        least = least_with(least, gemm_load_words(row + last));
    }
    return least;
}

/* The bits of a vector of terms, in the low end of each lane. Reals are exact in the word's dtype.
 */
OF_INLINE gemm_words load_terms(const int terms, const bool are_reals, const void *from) {
    if (!are_reals) return (gemm_words)gemm_load_bits(terms == 2 ? OF_BFLOAT16 : OF_UINT8, from);
    if (terms == 2) return gemm_load_words(from) >> 16;
    return (gemm_words)GEMM_CONVERT(v_load(from), gemm_ints) & 0xffu;
}

/* Makes words of the dense rows of up to a panel. It may narrow a panel of reals in place. */
OF_INLINE word_least interleave_as(const int terms, const bool are_reals, word_least least,
                                   float *to, gemm_matrix from, uint32_t flip) {
    const gemm_source source = *from.source;
    const int64_t size = are_reals ? 4 : 4 / terms, row_bytes = from.row_stride * size;
    int64_t k = 0;
    for (; from.columns % OF_LANES == 0 && k + terms <= from.rows; k += terms, to += GEMM_COLUMNS) {
        const char *row = source.data + (from.offset + k * from.row_stride) * size;
        GEMM_UNROLL for (int j = 0; j < GEMM_COLUMNS; j += OF_LANES) {
            if (j >= from.columns) break;
            gemm_words words = {0};
            GEMM_UNROLL for (int i = 0; i < terms; i++) {
                const char *place = row + i * row_bytes + j * size;
                if (!are_reals && j * size % 64 == 0)
                    GEMM_PREFETCH(place, GEMM_PACKED_TOGETHER * row_bytes + 63);
                words |= load_terms(terms, are_reals, place) << 32 / terms * i;
            }
            if (terms == 2) least = least_with(least, words);
            store_words(to + j, terms == 2 ? words : words ^ flip);
        }
    }
    for (; k < from.rows; k += terms, to += GEMM_COLUMNS) {
        for (int64_t j = 0; j < from.columns; j += OF_LANES) {
            const int64_t count = of_min(OF_LANES, from.columns - j);
            gemm_words words = {0};
            for (int i = 0; i < terms && k + i < from.rows; i++) {
                of_vec room;
                const int64_t at = from.offset + (k + i) * from.row_stride + j;
                words |= load_terms(terms, are_reals, gemm_padded(&source, size, at, count, &room))
                         << 32 / terms * i;
            }
#if GEMM_TUNED_FLOAT32
            words &= (gemm_words)gemm_lane_mask(0, count);
#endif
            if (terms == 2) least = least_with(least, words);
            store_words(to + j, words ^ flip);
        }
    }
    return least;
}

GEMM_OUTLINE word_least interleave(of_dtype dtype, word_least least, float *to,
                                   const gemm_matrix *from) {
    const bool are_reals = from->source->dtype == OF_FLOAT32;
    const uint32_t flip = dtype == OF_UINT8 ? 0x80808080u : 0;
    if (OF_HAS(OF_BFLOAT16) && dtype == OF_BFLOAT16)
        return are_reals ? interleave_as(2, true, least, to, *from, 0)
                         : interleave_as(2, false, least, to, *from, 0);
    return are_reals ? interleave_as(4, true, least, to, *from, flip)
                     : interleave_as(4, false, least, to, *from, flip);
}

static bool has_dense_columns(const gemm_matrix *m) { return m->row_stride == 1 && m->stride != 1; }

/* Each column is dense, so its words are there already. */
static word_least pack_columns(const gemm_word_block *block, const gemm_matrix *right) {
    const of_dtype dtype = block->format.right;
    _Alignas(64) float room[OF_LANES * GEMM_MAX_DEPTH];
    /* Such columns share a few cache sets, which cannot hold a line of each. */
    const bool collide = right->stride * of_item_size(dtype) % 2048 == 0;
    word_least least = no_terms();
    for (int64_t j = 0; j < right->columns; j += OF_LANES) {
        const int64_t count = of_min(OF_LANES, right->columns - j);
        const gemm_matrix columns = gemm_columns_of(right, j, count);
        const word_rows lines =
            as_words(&columns, dtype, dtype == OF_UINT8, collide || count < OF_LANES, room);
        if (count < OF_LANES)
            memset(room + count * lines.pitch, 0, (size_t)((OF_LANES - count) * lines.pitch) * 4);
        gemm_transpose_lines(gemm_column(block->panels, lines.depth, j), GEMM_COLUMNS, lines.first,
                             lines.pitch, lines.depth);
        if (dtype == OF_BFLOAT16) least = least_in_rows(least, lines, count);
    }
    return least;
}

static word_least pack_rows(const gemm_word_block *block, const gemm_matrix *right) {
    const of_dtype dtype = block->format.right, given = right->source->dtype;
    const int64_t terms = block->format.terms, depth = of_ceil_div(right->rows, terms);
    uint16_t room[GEMM_PACKED_TOGETHER * GEMM_MAX_COLUMNS];
    const int64_t pitch = right->columns, size = of_item_size(dtype);
    gemm_source converted = {(const char *)room, dtype, 0, 0};
    word_least least = no_terms();
    for (int64_t k = 0; k < right->rows; k += GEMM_PACKED_TOGETHER) {
        gemm_matrix piece = *right;
        piece.offset += k * right->row_stride;
        piece.rows = of_min(GEMM_PACKED_TOGETHER, right->rows - k);
        if (given != dtype || right->stride != 1) {
            for (int64_t r = 0; r < piece.rows; r++)
                of_convert((char *)room + r * pitch * size, dtype, 1,
                           right->source->data +
                               (piece.offset + r * piece.row_stride) * of_item_size(given),
                           given, right->stride, pitch);
            converted.highest = piece.rows * pitch - 1;
            piece = (gemm_matrix){&converted, 0, pitch, 1, piece.rows, 0};
        }
        float *to = (float *)block->panels + (k >> terms / 2) * GEMM_COLUMNS;
        for (int64_t j = 0; j < right->columns; j += GEMM_COLUMNS, piece.offset += GEMM_COLUMNS) {
            piece.columns = of_min(GEMM_COLUMNS, right->columns - j);
            least = interleave(dtype, least, to + j * depth, &piece);
        }
    }
    return least;
}

static word_least pack_block(const gemm_word_block *block, const gemm_matrix *right) {
    if (right && has_dense_columns(right)) return pack_columns(block, right);
    if (right) return pack_rows(block, right);
    const int64_t depth = of_ceil_div(block->depth, block->format.terms);
    const gemm_source reals = {block->panels, OF_FLOAT32, 0, INT64_MAX};
    word_least least = no_terms();
    for (int64_t j = 0; j < block->columns; j += GEMM_COLUMNS) {
        const int64_t columns = of_min(GEMM_COLUMNS, block->columns - j);
        const gemm_matrix panel = {&reals, j * block->depth, GEMM_COLUMNS,
                                   1,      block->depth,     columns};
        least = interleave(block->format.right, least, (float *)block->panels + j * depth, &panel);
    }
    return least;
}
