/* Drives an elementwise kernel over operands of any strides and dtypes. */
#ifndef OF_MAP_H
#define OF_MAP_H

#include "loops.h"

/* Rows of one operand. Within a row it is dense, or else one value. */
typedef struct {
    char *data;
    ptrdiff_t row_bytes;
    ptrdiff_t step; /* 1 or 0 */
} of_stream;

static inline void *of_stream_row(const of_stream *stream, int64_t row) {
    return stream->data + row * stream->row_bytes;
}

typedef struct {
    /* `count` is never below `lanes`, and results are always dense. */
    void (*kernel)(const of_stream *streams, int64_t rows, int64_t count, const void *uniforms);
    /* NULL, or the same for floats that are all of one 16-bit dtype, and are not converted. Only an
     * input that is one value along a row is still float32. */
    void (*in_halves)(of_dtype dtype, const of_stream *streams, int64_t rows, int64_t count,
                      const void *uniforms);
    const void *uniforms;
    const of_operand *operands; /* results first; all are broadcast to the first one's shape */
    int operand_count;
    int output_count;
    int64_t lanes;
    int64_t cost;
} of_map_job;

void of_map(const of_context *context, const of_map_job *job);

#endif
