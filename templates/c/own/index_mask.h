/* Finds the elements of a mask that are not zero, in row-major order and with no scratch.
 * Threads take chunks, which are counted first so that each knows where its results go. */
#ifndef OF_INDEX_MASK_H
#define OF_INDEX_MASK_H

#include <string.h>

#include "index_move.h"

enum { MASK_CHUNKS = 64, MASK_GROUP = 32 };

/* The mask, of any dtype, is the LISTED side of `dims`. */
typedef struct {
    const of_tensor *tensor;
    walk dims;
    int64_t chunks, ranks[MASK_CHUNKS + 1]; /* how many are set before each chunk */
} mask_scan;

/* `strides` are those of the tensor whose offsets are wanted. */
static inline void mask_start(mask_scan *m, const of_tensor *mask, const int64_t *strides) {
    m->tensor = mask;
    m->chunks = 1;
    m->ranks[0] = 0;
    walk_start(&m->dims);
    for (int64_t d = 0; d < mask->rank; d++)
        walk_add(&m->dims, mask->shape[d], strides[d], mask->strides[d]);
}

#define MASK_TEST(Bits, i, stride)                                            \
    {                                                                         \
        Bits bits;                                                            \
        memcpy(&bits, from + (i) * (stride) * (int)sizeof bits, sizeof bits); \
        buffer[i] = (bits & (Bits)magnitude) != 0;                            \
    }

/* Whole groups have a fixed length, which lets the compiler use vectors. */
#define MASK_TEST_ALL(Bits)                                            \
    for (; step == 1 && i + MASK_GROUP <= count; i += MASK_GROUP)      \
        for (int j = 0; j < MASK_GROUP; j++) MASK_TEST(Bits, i + j, 1) \
    for (; i < count; i++) MASK_TEST(Bits, i, step)                    \
    return buffer

/* The next `count` elements as dense bytes. A float's sign is ignored, so -0 is not set. */
static inline const uint8_t *mask_bytes(const mask_scan *m, const walk_cursor *c, int64_t count,
                                        uint8_t *restrict buffer) {
    const int64_t size = of_item_size(m->tensor->dtype), step = walk_step(&m->dims, LISTED);
    const uint64_t magnitude = UINT64_MAX >> (64 - 8 * size + of_is_float(m->tensor->dtype));
    const char *from = of_address(m->tensor, c->offsets[LISTED]);
    if (size == 1 && step == 1) return (const uint8_t *)from;
    int64_t i = 0;
    switch (size) {
    case 1: MASK_TEST_ALL(uint8_t);
    case 2: MASK_TEST_ALL(uint16_t);
    case 4: MASK_TEST_ALL(uint32_t);
    default: MASK_TEST_ALL(uint64_t);
    }
}

static inline void mask_count_chunk(void *closure, int64_t chunk, int worker) {
    (void)worker;
    enum { BYTE_SUM = 128 };
    mask_scan *m = closure;
    uint8_t buffer[WALK_BLOCK];
    int64_t set = 0;
    walk_cursor c;
    for (walk_seek_share(&m->dims, &c, chunk, m->chunks); c.left;) {
        int64_t count = of_min(walk_run(&m->dims, &c), WALK_BLOCK), i = 0;
        const uint8_t *bytes = mask_bytes(m, &c, count, buffer);
        for (; i + BYTE_SUM <= count; i += BYTE_SUM) {
            uint8_t sum = 0;
            for (int j = 0; j < BYTE_SUM; j++) sum += bytes[i + j] != 0;
            set += sum;
        }
        for (; i < count; i++) set += bytes[i] != 0;
        walk_advance(&m->dims, &c, count);
    }
    m->ranks[chunk + 1] = set;
}

/* Fills in the ranks of about `chunks` chunks, and returns how many elements are set. */
static inline int64_t mask_count(const of_context *context, mask_scan *m, int64_t chunks) {
    m->chunks = of_max(of_min(chunks, MASK_CHUNKS), 1);
    of_context workers = *context;
    if (m->dims.total < 8 * WALK_WORK_PER_TASK) workers.threads = 1;
    of_parallel(&workers, mask_count_chunk, m, m->chunks);
    for (int64_t chunk = 0; chunk < m->chunks; chunk++) m->ranks[chunk + 1] += m->ranks[chunk];
    return m->ranks[m->chunks];
}

static inline bool mask_group_is_clear(const uint8_t *bytes) {
    uint64_t words[MASK_GROUP / 8];
    memcpy(words, bytes, sizeof words);
    return !(words[0] | words[1] | words[2] | words[3]);
}

/* Writes the offsets of the next `wanted` set elements, or of as many as `c` still covers. Every
 * offset is stored and only a set one is kept, so a random mask costs no mispredicted branches. */
static inline int64_t mask_find(const mask_scan *m, walk_cursor *c, int64_t *restrict found,
                                int64_t wanted) {
    const int64_t step = walk_step(&m->dims, INDEXED);
    uint8_t buffer[WALK_BLOCK];
    int64_t kept = 0;
    while (c->left && kept < wanted) {
        const int64_t count = of_min(walk_run(&m->dims, c), WALK_BLOCK);
        const uint8_t *bytes = mask_bytes(m, c, count, buffer);
        int64_t i = 0;
#define MASK_KEEP found[kept] = offset, offset += step, kept += bytes[i++] != 0
        while (i < count && kept < wanted) {
            const int64_t stop = of_min(i + MASK_GROUP, count);
            const bool is_whole = stop - i == MASK_GROUP;
            int64_t offset = c->offsets[INDEXED] + i * step;
            if (is_whole && mask_group_is_clear(bytes + i)) i = stop;
            else if (is_whole && wanted - kept >= MASK_GROUP)
                while (i < stop) MASK_KEEP, MASK_KEEP, MASK_KEEP, MASK_KEEP;
            else
                while (i < stop && kept < wanted) MASK_KEEP;
        }
#undef MASK_KEEP
        walk_advance(&m->dims, c, i);
    }
    return kept;
}

/* Puts `c` after the first `rank` set elements of a counted mask. `spare` is overwritten. */
static inline void mask_seek(const mask_scan *m, walk_cursor *c, int64_t rank, int64_t *spare) {
    int64_t chunk = 0;
    while (chunk + 1 < m->chunks && m->ranks[chunk + 1] <= rank) chunk++;
    const int64_t first = walk_cut(m->dims.total, chunk, m->chunks);
    walk_seek(&m->dims, c, first, m->dims.total - first);
    for (rank -= m->ranks[chunk]; rank > 0 && c->left;)
        rank -= mask_find(m, c, spare, of_min(rank, WALK_BLOCK));
}

typedef struct {
    mask_scan scan;
    int64_t length, step; /* of the row that each element of the scan stands for */
    int64_t most;         /* rows that there is room for */
    index_visitor visit;
    const void *closure;
} mask_job;

static inline void mask_visit_chunk(void *closure, int64_t chunk, int worker) {
    (void)worker;
    const mask_job *job = closure;
    int64_t found[WALK_BLOCK], rank = job->scan.ranks[chunk];
    index_block block = {.found = found,
                         .pick_step = job->length,
                         .sheets = 1,
                         .length = job->length,
                         .step = {job->step, 1}};
    walk_cursor c;
    walk_seek_share(&job->scan.dims, &c, chunk, job->scan.chunks);
    for (; c.left && rank < job->most; rank += block.picks) {
        block.picks = mask_find(&job->scan, &c, found, of_min(job->most - rank, WALK_BLOCK));
        block.start[LISTED] = rank * job->length;
        job->visit(job->closure, &block);
    }
}

/* Visits the first `most` set elements; the listed side counts them. With `in_rows`, trailing dims
 * along which the mask is only broadcast come as whole rows. */
static inline void mask_visit(const of_context *context, const of_tensor *mask,
                              const int64_t *strides, int64_t most, bool in_rows,
                              index_visitor visit, const void *closure) {
    if (most == 0 || of_numel(mask) == 0) return;
    mask_job job;
    job.length = 1, job.step = 0, job.visit = visit, job.closure = closure;
    mask_start(&job.scan, mask, strides);
    walk *dims = &job.scan.dims;
    if (in_rows && dims->last > 0 && walk_step(dims, LISTED) == 0) {
        job.step = walk_step(dims, INDEXED);
        job.length = dims->shape[dims->last--];
        dims->total /= job.length;
    }
    job.most = most / job.length;
    const int64_t tasks = walk_tasks(context, (double)dims->total * walk_row_work(job.length, 4));
    if (tasks > 1) mask_count(context, &job.scan, tasks);
    of_parallel(context, mask_visit_chunk, &job, job.scan.chunks);
}

#endif
