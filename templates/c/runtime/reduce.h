/* Drives a reduction kernel over operands of any strides and dtypes.
 *
 * A row is the elements that are reduced together. A line is what a kernel's lanes run along: part
 * of a row, or one element from each of several neighbouring rows. A few long rows are cut into
 * parts for threads to share. The cuts and the order depend only on the layout, so thread counts
 * never change a result. */
#ifndef OF_REDUCE_H
#define OF_REDUCE_H

#include "loops.h"

#ifdef OF_PORTABLE
#define OF_LINE 64 /* a kernel has a dozen lines or two on the stack, which may be small */
#else
#define OF_LINE 1024
#endif
#define OF_MAX_PARTS 64

typedef struct {
    const of_operand *operands;
    const of_loop *line;
    of_loop reduced;
    int64_t count; /* elements in a row */
    int64_t lanes;
    const int64_t *row_strides;
    char *in_place[OF_MAX_OPERANDS]; /* the data, when its lines are dense and need no conversion */
    unsigned in_place_bits;          /* one for each of those */
    unsigned still_bits;             /* one for each operand that is one value all along a line */
    int64_t run; /* the last pass may cut rows into runs this long, each a stretch of one dim */
} of_reduction;

/* One pass over part of a row. The kernel merges what all parts left in earlier passes, makes this
 * one and stops. The pass after the last only merges, and writes the row's own results. */
typedef struct {
    int pass;
    int64_t start, stop;
    int64_t first, own, count; /* the numbers of the row's parts, below OF_MAX_PARTS */
    void *totals;
} of_part;

typedef struct {
    /* `part` is NULL for whole rows. */
    void (*along)(const of_reduction *problem, const int64_t *offsets, int64_t rows,
                  const of_part *part, const void *uniforms);
    /* Takes at most OF_LINE rows. */
    void (*across)(const of_reduction *problem, const int64_t *offsets, int64_t rows,
                   const void *uniforms);
    const void *uniforms;
    const of_operand *operands; /* `over` names dims of the first, and the rest broadcast to it */
    int operand_count, input_count; /* the inputs come first */
    unsigned per_row; /* a bit for each operand that is a result with one element per row */
    of_ints over;
    int64_t lanes;
    int64_t cost;
    int passes;
    bool in_order; /* rows must be walked in row-major order */
    void *totals;  /* room for OF_MAX_PARTS totals of each reducer */
} of_reduce_job;

void of_reduce(const of_context *context, const of_reduce_job *job);

/* Elements `start` to `start + count` of operand k's line: where they lie if they are dense and
 * need no conversion, and otherwise in `buffer`. */
const void *of_fetch_line(const of_reduction *problem, int k, int64_t offset, int64_t start,
                          int64_t count, void *buffer);

/* Moves elements `start` to `start + count` of a line between operand k and a dense buffer. */
void of_move_line(const of_reduction *problem, int k, int64_t offset, int64_t start, int64_t count,
                  void *buffer, bool store);

#endif
