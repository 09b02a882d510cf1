/* The arithmetic on one block of scores. Lanes run along the queries, so a softmax never adds
 * across lanes, and keys and values are the left operands, which need no transposing. */
#ifndef OF_ATTENTION_TILES_H
#define OF_ATTENTION_TILES_H

#include "attention_job.h"

/* Rows that will be read next. Each tile fetches a few, so that no load waits for memory. */
typedef struct {
    uintptr_t row;
    int64_t row_bytes, bytes, rows, per_tile;
} lookahead;

OF_INLINE void fetch_some(lookahead *ahead) {
    for (int64_t n = of_min(ahead->per_tile, ahead->rows); n--; ahead->rows--) {
        for (int64_t i = 0; i < ahead->bytes; i += 64) GEMM_PREFETCH_TO_L2(ahead->row, i);
        ahead->row += (uintptr_t)ahead->row_bytes;
    }
}

/* `out` is [rows, lanes], and `right` is [depth, lanes]. */
typedef struct {
    float *out;
    const float *left, *right;
    int64_t rows, row_step, depth, depth_step; /* `rows` is even, and 4 or more */
    const of_vec *kept; /* what multiplies `out` before the product is added, or NULL to store it */
    float factor;       /* on a product of words that is stored */
    lookahead *ahead;
} block_product;

OF_INLINE void product_tile(const bool in_words, const int rows, const int vectors,
                            const block_product *p, int64_t first) {
    const int lanes = vectors * OF_LANES;
    const float *left[GEMM_ROWS], *right = p->right;
    of_vec sums[GEMM_ROWS][GEMM_VECTORS];
    gemm_words words[GEMM_ROWS][GEMM_VECTORS];
    GEMM_UNROLL for (int r = 0; r < rows; r++) {
        left[r] = p->left + (first + r) * p->row_step;
        GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = v_splat(0),
                                                      words[r][v] = (gemm_words){0};
    }
    fetch_some(p->ahead);
    const int64_t step = p->depth_step, end = p->depth * step;
    for (int64_t k = 0; k < end; k += step, right += lanes) {
        if (in_words) gemm_dot_step(GEMM_BFLOAT16, rows, vectors, words, left, k, right);
        else gemm_step(rows, vectors, sums, left, k, right);
    }
    float *out = p->out + first * lanes;
    GEMM_UNROLL for (int r = 0; r < rows * in_words; r++) {
        GEMM_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = gemm_as_floats(words[r][v]);
    }
    if (p->kept) {
        of_vec kept[GEMM_VECTORS];
        GEMM_UNROLL for (int v = 0; v < vectors; v++) kept[v] = p->kept[v];
        GEMM_UNROLL for (int r = 0; r < rows; r++) {
            GEMM_UNROLL for (int v = 0; v < vectors; v++, out += OF_LANES)
                v_store(out, gemm_fma(v_load(out), kept[v], sums[r][v]));
        }
        return;
    }
    const float factor = p->factor;
    __asm__("" : "+r"(out)); /* or gcc works out every address before the branch, and spills them */
    GEMM_UNROLL for (int r = 0; r < rows; r++) {
        GEMM_UNROLL for (int v = 0; v < vectors; v++, out += OF_LANES)
            v_store(out, in_words ? sums[r][v] * factor : sums[r][v]);
    }
}

OF_INLINE void product_tiles(const bool in_words, const int vectors, const block_product *p) {
    int64_t row = 0;
    for (; p->rows - row == GEMM_ROWS || p->rows - row > 2 * GEMM_SHORT_ROWS; row += GEMM_ROWS)
        product_tile(in_words, GEMM_ROWS, vectors, p, row);
    for (; row < p->rows; row += GEMM_SHORT_ROWS)
        product_tile(in_words, GEMM_SHORT_ROWS, vectors, p, row);
}

OF_INLINE void product_as(const bool in_words, int vectors, const block_product *p) {
    if (vectors == GEMM_VECTORS) product_tiles(in_words, GEMM_VECTORS, p);
    else if (GEMM_VECTORS > 3 && vectors == 3) product_tiles(in_words, 3, p);
    else if (GEMM_VECTORS > 2 && vectors == 2) product_tiles(in_words, 2, p);
    else product_tiles(in_words, 1, p);
}

GEMM_OUTLINE void multiply_block(bool in_words, int vectors, const block_product *p) {
    if (ATTENTION_WORDS && in_words) product_as(true, vectors, p);
    else product_as(false, vectors, p);
}

/* Two finite rows as one of words. Ties round away from zero. */
OF_INLINE of_vec paired(of_vec first, of_vec second) {
    return (of_vec)(((of_vec_bits)first + 0x8000) >> 16 |
                    (((of_vec_bits)second + 0x8000) & 0xffff0000));
}

/* exp(x) for x <= 0, in fewer steps than `v_exp`. Words need only a relative error of 1e-4. */
OF_INLINE of_vec weight_of(const bool in_words, of_vec x) {
#ifdef OF_NATIVE_SCALE
    x = v_at_least(x, v_splat(-176));
    const of_vec n = x * OF_LOG2_E + OF_ROUNDER - OF_ROUNDER;
    const of_vec r = OF_NATIVE_FMA(n, v_splat(-0.693147182f), x);
    return OF_NATIVE_SCALE(in_words ? 1 + r * (1.0001958f + r * (0.50413036f + r * 0.16517976f))
                                    : v_exp_near_zero(r),
                           n);
#else
    (void)in_words;
    return v_exp(x);
#endif
}

/* The running softmax of a panel: weights are exp(score - top), and `total` is their sum. */
typedef struct {
    of_vec top[GEMM_VECTORS], total[GEMM_VECTORS];
} running_softmax;

OF_INLINE void weigh_as(const bool in_words, running_softmax *s, float *scores, int64_t keys,
                        int vectors, of_vec *kept) {
    const int64_t lanes = vectors * OF_LANES;
    for (int v = 0; v < vectors; v++, scores += OF_LANES) {
        of_vec x[4] = {s->top[v], s->top[v], s->top[v], s->top[v]}, total = v_splat(0);
        for (int64_t j = 0; j < keys; j += 4) {
            GEMM_UNROLL for (int i = 0; i < 4; i++) x[i] =
                v_at_least(x[i], v_load(scores + (j + i) * lanes));
        }
        /* A NaN may be lost here, but not from the total. */
        const of_vec top = v_at_least(v_at_least(x[0], x[1]), v_at_least(x[2], x[3]));
        const of_vec shift = v_only_where(v_ne(top, v_splat(-INFINITY)), top);
        for (int64_t j = 0; j < keys; j += 4) {
            GEMM_UNROLL for (int i = 0; i < 4; i++) x[i] =
                weight_of(in_words, v_load(scores + (j + i) * lanes) - shift);
            total += (x[0] + x[1]) + (x[2] + x[3]);
            GEMM_UNROLL for (int i = 0; i < 4 >> in_words; i++) {
                if (in_words) v_store(scores + (j / 2 + i) * lanes, paired(x[2 * i], x[2 * i + 1]));
                else v_store(scores + (j + i) * lanes, x[i]);
            }
        }
        kept[v] = v_exp(s->top[v] - shift);
        s->total[v] = s->total[v] * kept[v] + total, s->top[v] = top;
    }
}

/* Turns scores into weights in place, for a multiple of 4 keys. `kept` gets the factor by which
 * the earlier weights shrink. */
OF_INTERLEAVED GEMM_OUTLINE void weigh_block(bool in_words, running_softmax *s, float *scores,
                                             int64_t keys, int vectors, of_vec *kept) {
    if (ATTENTION_WORDS && in_words) weigh_as(true, s, scores, keys, vectors, kept);
    else weigh_as(false, s, scores, keys, vectors, kept);
}

#endif
