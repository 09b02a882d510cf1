/* The GEMM's packing and micro-kernels for bfloat16 and bytes, on the words of gemm_dot.h. The
 * driver plans in terms of the depth, and hands over one block and then one strip at a time. */
#ifndef OF_GEMM_WORDS_H
#define OF_GEMM_WORDS_H

#include "gemm_source.h"

/* Without an instruction for words, it is quicker to widen the operands while packing them.
 * 1 uses words all the same, so that any machine can test this code. */
#ifndef GEMM_ALWAYS_WORDS
#define GEMM_ALWAYS_WORDS 0
#endif
#if OF_REAL_BYTES == 4 && (GEMM_ALWAYS_WORDS || !defined(OF_PORTABLE))
#define GEMM_HAS_WORDS 1
#else
#define GEMM_HAS_WORDS 0
#endif

typedef struct {
    int64_t terms;        /* of the depth in a word, or 1 if the operands are packed as reals */
    of_dtype left, right; /* of those terms */
    of_dtype sums;        /* float32 or int32 */
} gemm_format;

#define GEMM_AS_REALS ((gemm_format){1, OF_COMPUTE, OF_COMPUTE, OF_COMPUTE})

gemm_format of_word_format(of_dtype left, of_dtype right, of_dtype sums);

/* For factors whose values these dtypes hold exactly. */
static inline gemm_format gemm_format_of(of_dtype left, of_dtype right) {
    if (!GEMM_HAS_WORDS || left == OF_COMPUTE || right == OF_COMPUTE) return GEMM_AS_REALS;
    return of_word_format(left, right, OF_COMPUTE);
}

enum { GEMM_FEW_ROWS = 4 };

/* A block of the right operand. */
typedef struct {
    gemm_format format;
    bool keeps_denormals;  /* by the slower multiply-add */
    bool may_have_flushed; /* is set, otherwise, once a term, a product or a sum may be denormal */
    bool has_few_rows;     /* the whole product has at most GEMM_FEW_ROWS */
    gemm_matrix unpacked;  /* its dense columns, if they are then left where they lie */
    void *panels;
    int64_t depth, columns;
    uint32_t *offsets;   /* room for GEMM_MAX_COLUMNS, which undo a flip of the left's bytes */
    int lowest_exponent; /* that a left term may have */
} gemm_word_block;

/* Where a strip's sums go. */
typedef struct {
    void *sums;
    int64_t pitch;
    bool accumulate;
    uint16_t *rounded; /* if set, they may go here instead, as bfloat16 */
    int64_t rounded_pitch;
} gemm_word_target;

/* Packs `right`, or with NULL the panels of float32 that are already in the block's place. */
void of_pack_words(gemm_word_block *block, const gemm_matrix *right);

/* `left` has up to GEMM_ROWS dense rows, and `bias` is NULL or has GEMM_ROWS values.
 * Returns whether the sums were rounded. */
bool of_multiply_words(gemm_word_block *block, const gemm_matrix *left, const float *bias,
                       const gemm_word_target *target);

#endif
