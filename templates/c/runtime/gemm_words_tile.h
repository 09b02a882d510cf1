/* The micro-kernels for words. Part of gemm_words.c. */
#include "gemm_dot.h"

/* Up to GEMM_ROWS rows of the left operand. The slots past `rows` repeat a real row. */
typedef struct {
    const float *a[GEMM_ROWS];
    int64_t rows, depth;
    const uint32_t *row_offsets,
        *column_offsets; /* if set, are added to and taken from bytes' sums */
    bool gives_reals;    /* those sums then become float32 */
    const float *bias;
} word_strip;

/* The instructions flush denormals too, so they are only for sums that are known to have none. */
#if GEMM_HAS_BFLOAT16 && OF_VECTOR_BYTES == 64
#define ROUNDS_IN_TILES 1
OF_INLINE void store_rounded(const int vectors, uint16_t *to, const gemm_words *sums) {
    GEMM_UNROLL for (int v = 0; v < vectors; v += 2) {
        gemm_words both;
        __asm__("vcvtne2ps2bf16 %1, %2, %0"
                : "=v"(both)
                : "v"(sums[v]), "v"(sums[v + 1 < vectors ? v + 1 : v]));
        typedef uint32_t half __attribute__((vector_size(32)));
        const half low = {both[0], both[1], both[2], both[3], both[4], both[5], both[6], both[7]};
        if (v + 1 < vectors) memcpy(to + v * OF_LANES, &both, sizeof both);
        else memcpy(to + v * OF_LANES, &low, sizeof low);
    }
}
#else
#define ROUNDS_IN_TILES 0
#define store_rounded(vectors, to, sums) ((void)0)
#endif

#define EACH_SUM(value)                                                   \
    GEMM_UNROLL for (int r = 0; r < rows; r++) {                          \
        GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = value; \
    }

OF_INLINE gemm_words add_reals(gemm_words a, gemm_words b) {
    return gemm_as_words(gemm_as_floats(a) + gemm_as_floats(b));
}

OF_INLINE void word_tiles(const gemm_kind kind, const int rows, const int vectors,
                          const word_strip *strip, const float *b, int64_t panels,
                          const gemm_word_target *target) {
    const float *a[GEMM_ROWS];
    GEMM_UNROLL for (int r = 0; r < rows; r++) a[r] = strip->a[r];
    for (int64_t column = 0; column < panels * GEMM_COLUMNS; column += GEMM_COLUMNS) {
        gemm_words sums[GEMM_ROWS][GEMM_VECTORS];
        EACH_SUM((gemm_words){0})
        b = gemm_dot_steps(kind, rows, vectors, sums, a, 0, strip->depth, b, NULL, 0);
        const bool are_reals = kind != GEMM_BYTES || strip->gives_reals;
        if (kind == GEMM_BYTES && strip->column_offsets)
            EACH_SUM(sums[r][v] - gemm_load_words(strip->column_offsets + column + v * OF_LANES))
        if (kind == GEMM_BYTES && strip->row_offsets) EACH_SUM(sums[r][v] + strip->row_offsets[r])
        if (kind == GEMM_BYTES && are_reals)
            EACH_SUM(gemm_as_words(GEMM_CONVERT((gemm_ints)sums[r][v], gemm_floats)))
        if (kind != GEMM_BYTES && strip->bias)
            EACH_SUM(add_reals(sums[r][v], gemm_splat_word(strip->bias + r)))
        const gemm_word_target to = *target;
        const int64_t stored_rows = strip->rows;
        GEMM_UNROLL for (int r = 0; r < rows; r++) {
            if (r && r >= stored_rows) break;
            float *c = (float *)to.sums + r * to.pitch + column;
            if (to.accumulate && are_reals) {
                GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] =
                    add_reals(sums[r][v], gemm_load_words(c + v * OF_LANES));
            } else if (to.accumulate) {
                GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] +=
                    gemm_load_words(c + v * OF_LANES);
            }
            if (ROUNDS_IN_TILES && kind == GEMM_BFLOAT16 && to.rounded) {
                store_rounded(vectors, to.rounded + r * to.rounded_pitch + column, sums[r]);
                continue;
            }
            GEMM_UNROLL for (int v = 0; v < vectors; v++) store_words(c + v * OF_LANES, sums[r][v]);
        }
    }
}

/* Multiplies a strip by the first `vectors` vectors of each of `panels` panels. */
typedef void word_kernel(const word_strip *strip, const float *b, int64_t panels, int64_t vectors,
                         const gemm_word_target *target);

#define TILES(kind, rows, vectors) word_tiles(kind, rows, vectors, strip, b, panels, target)
#if OF_VECTOR_REGISTERS > 16
#define NARROW_TILES(kind)                     \
    vectors == 3   ? TILES(kind, GEMM_ROWS, 3) \
    : vectors == 2 ? TILES(kind, GEMM_ROWS, 2) \
                   : TILES(kind, GEMM_ROWS, 1)
#else
#define NARROW_TILES(kind) TILES(kind, GEMM_ROWS, 1)
#endif
#define WORD_KERNEL(name, kind)                                                              \
    GEMM_OUTLINE void name(const word_strip *strip, const float *b, int64_t panels,          \
                           int64_t vectors, const gemm_word_target *target) {                \
        if (vectors < GEMM_VECTORS) NARROW_TILES(kind);                                      \
        else if (strip->rows <= 2) TILES(kind, 2, GEMM_VECTORS);                             \
        else if (strip->rows <= GEMM_SHORT_ROWS) TILES(kind, GEMM_SHORT_ROWS, GEMM_VECTORS); \
        else TILES(kind, GEMM_ROWS, GEMM_VECTORS);                                           \
    }
WORD_KERNEL(bfloat16_tiles, GEMM_BFLOAT16)
WORD_KERNEL(byte_tiles, GEMM_BYTES)

enum { DOT_ROWS = 2, DOT_COLUMNS = 4 };

OF_INLINE uint32_t add_lanes(const gemm_kind kind, gemm_words sums) {
    uint32_t total = 0;
    if (kind != GEMM_BYTES) {
        const float real = gemm_sum_lanes(gemm_as_floats(sums));
        memcpy(&total, &real, sizeof total);
    }
    for (int lane = 0; kind == GEMM_BYTES && lane < OF_LANES; lane++) total += OF_LANE(sums, lane);
    return total;
}

/* Multiplies dense rows by dense columns, with the lanes along the depth, which is whole vectors.
 */
OF_INLINE void word_dots_of(const gemm_kind kind, uint32_t totals[][DOT_COLUMNS],
                            const float *const *a, const float *const *b, int64_t depth,
                            int64_t ahead) {
    const int rows = DOT_ROWS, vectors = DOT_COLUMNS;
    gemm_words sums[DOT_ROWS][DOT_COLUMNS];
    EACH_SUM((gemm_words){0})
    for (int64_t k = 0; k < depth; k += OF_LANES) {
        GEMM_UNROLL for (int v = 0; v < vectors; v++) GEMM_PREFETCH(b[v] + k, ahead);
        GEMM_UNROLL for (int phase = 0; phase < gemm_phases(kind); phase++) {
            gemm_words left[DOT_ROWS], right[DOT_COLUMNS];
            GEMM_UNROLL for (int r = 0; r < rows; r++) left[r] =
                gemm_phase(kind, phase, true, gemm_load_words(a[r] + k));
            GEMM_UNROLL for (int v = 0; v < vectors; v++) right[v] =
                gemm_phase(kind, phase, false, gemm_load_words(b[v] + k));
            EACH_SUM(gemm_dot(kind, sums[r][v], left[r], right[v]))
        }
    }
    GEMM_UNROLL for (int r = 0; r < rows; r++) {
        GEMM_UNROLL for (int v = 0; v < vectors; v++) totals[r][v] = add_lanes(kind, sums[r][v]);
    }
}

GEMM_OUTLINE void word_dots(gemm_kind kind, uint32_t totals[][DOT_COLUMNS], const float *const *a,
                            const float *const *b, int64_t depth, int64_t ahead) {
    if (kind == GEMM_BYTES) word_dots_of(GEMM_BYTES, totals, a, b, depth, ahead);
    else if (kind == GEMM_BFLOAT16) word_dots_of(GEMM_BFLOAT16, totals, a, b, depth, ahead);
    else word_dots_of(GEMM_BFLOAT16_DENORMAL, totals, a, b, depth, ahead);
}

/* It is seldom needed, so it has just two shapes of tile. */
GEMM_OUTLINE void denormal_tiles(const word_strip *strip, const float *b, int64_t panels,
                                 int64_t vectors, const gemm_word_target *whole) {
    gemm_word_target each = *whole, *target = &each;
    if (vectors == GEMM_VECTORS) TILES(GEMM_BFLOAT16_DENORMAL, GEMM_ROWS, GEMM_VECTORS);
    else
        for (int64_t v = 0; v < vectors; v++, b += OF_LANES) {
            each.sums = (float *)whole->sums + v * OF_LANES;
            TILES(GEMM_BFLOAT16_DENORMAL, GEMM_ROWS, 1);
        }
}
