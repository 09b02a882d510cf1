/* The portable driver: one thread, little code and little stack. Part of map.c. */

enum { BLOCK = 16 };

/* Positions are ptrdiff_t, which on a 32-bit processor halves the code. They count the
 * elements of a result, so they fit. */
typedef struct {
    const of_map_job *job;
    int rank, outer; /* the dims from `outer` on make one row */
    ptrdiff_t width;
    ptrdiff_t at[OF_MAX_RANK];
    int64_t steps[OF_MAX_OPERANDS];
} walk;

static int64_t stride_of(const walk *w, int k, int d) {
    const of_tensor *t = w->job->operands[k].tensor;
    d -= w->rank - (int)t->rank;
    return d < 0 || (ptrdiff_t)t->shape[d] == 1 ? 0 : t->strides[d];
}

static bool is_in_place(const walk *w, int k) {
    return of_needs_no_conversion(&w->job->operands[k]) && (uint64_t)w->steps[k] <= 1;
}

/* What the kernel cannot reach in place passes through blocks. */
static void map_piece(const walk *w, ptrdiff_t start, ptrdiff_t count) {
    const of_map_job *job = w->job;
    int64_t blocks[OF_MAX_OPERANDS][BLOCK];
    char *targets[OF_MAX_OPERANDS];
    of_stream streams[OF_MAX_OPERANDS];
    for (int k = 0; k < job->operand_count; k++) {
        const of_operand *operand = &job->operands[k];
        const int64_t step = w->steps[k];
        int64_t offset = start * step;
        for (int d = 0; d < w->outer; d++) offset += w->at[d] * stride_of(w, k, d);
        streams[k] = (of_stream){(char *)blocks[k], 0, step != 0};
        targets[k] = NULL;
        char **place = is_in_place(w, k)       ? &streams[k].data
                       : k < job->output_count ? &targets[k]
                                               : NULL;
        if (place) *place = of_address(operand->tensor, offset);
        else
            of_read(blocks[k], operand->dtype, operand->through, operand->tensor, offset, step,
                    step ? count : 1);
    }
    job->kernel(streams, 1, count, job->uniforms);
    for (int k = 0; k < job->output_count; k++)
        if (targets[k])
            of_convert(targets[k], job->operands[k].tensor->dtype, w->steps[k], blocks[k],
                       job->operands[k].dtype, 1, count);
}

void of_map(const of_context *context, const of_map_job *job) {
    (void)context;
    const of_tensor *domain = job->operands[0].tensor;
    if (of_numel(domain) == 0) return;
    walk w = {.job = job, .rank = (int)domain->rank, .width = 1};
    for (w.outer = w.rank; w.outer > 0; w.outer--) {
        const ptrdiff_t size = (ptrdiff_t)domain->shape[w.outer - 1];
        bool joins = true;
        for (int k = 0; k < job->operand_count && size > 1; k++) {
            const int64_t stride = stride_of(&w, k, w.outer - 1);
            if (w.width == 1) w.steps[k] = stride;
            joins &= stride == w.steps[k] * w.width;
        }
        if (!joins) break;
        w.width *= size;
    }
    ptrdiff_t piece = w.width;
    for (int k = 0; k < job->operand_count; k++)
        if (w.steps[k] && !is_in_place(&w, k)) piece = BLOCK;
    for (int d = 0; d >= 0;) {
        for (ptrdiff_t start = 0; start < w.width; start += piece)
            map_piece(&w, start, w.width - start < piece ? w.width - start : piece);
        for (d = w.outer - 1; d >= 0 && ++w.at[d] == (ptrdiff_t)domain->shape[d]; d--) w.at[d] = 0;
    }
}
