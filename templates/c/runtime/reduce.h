/* Drives a reduction kernel over operands of any strides and dtypes.
 *
 * A row is the elements that are reduced together. A line is what a kernel's lanes run along: part
 * of a row, or one element from each of several neighbouring rows. Each row is reduced by one
 * thread, in an order that depends only on the layout, so thread counts never change a result. */
#ifndef OF_REDUCE_H
#define OF_REDUCE_H

#include "loops.h"

#define OF_LINE 1024

typedef struct {
    const of_operand *operands;
    const of_loop *line;
    of_loop reduced;
    int64_t count; /* elements in a row */
    int64_t lanes;
    const int64_t *row_strides;
    char *in_place[OF_MAX_OPERANDS]; /* the data, when its lines are dense and need no conversion */
} of_reduction;

typedef void (*of_reduce_kernel)(const of_reduction *problem, const int64_t *offsets, int64_t rows,
                                 const void *uniforms);

typedef struct {
    of_reduce_kernel along;
    of_reduce_kernel across; /* takes at most OF_LINE rows */
    const void *uniforms;
    const of_operand *operands; /* `over` names dims of the first, and the rest broadcast to it */
    int operand_count;
    unsigned per_row; /* a bit for each operand that is a result with one element per row */
    of_ints over;
    int64_t lanes;
    int64_t cost;
} of_reduce_job;

void of_reduce(const of_context *context, const of_reduce_job *job);

/* Moves elements `start` to `start + count` of a line between operand k and a dense buffer. */
void of_move_line(const of_reduction *problem, int k, int64_t offset, int64_t start, int64_t count,
                  void *buffer, bool store);

#endif
