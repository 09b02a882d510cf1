#include "count.h"

#include "convert.h"
#include "loops.h"
#include "rules.h"

enum { BLOCK = 1024, GROUP = 128 };

/* A fixed count, and a sum that fits a byte, let the compiler use vectors. */
static int64_t nonzero_bytes(const uint8_t *bytes, int64_t count) {
    int64_t total = 0, done = 0;
    for (; done + GROUP <= count; done += GROUP) {
        uint8_t found = 0;
        for (int i = 0; i < GROUP; i++) found += bytes[done + i] != 0;
        total += found;
    }
    for (; done < count; done++) total += bytes[done] != 0;
    return total;
}

static int64_t nonzero_in_row(const of_tensor *t, int64_t offset, int64_t stride, int64_t count) {
    if (of_item_size(t->dtype) == 1 && stride == 1)
        return nonzero_bytes((const uint8_t *)t->data + offset, count);
    uint8_t truths[BLOCK];
    int64_t total = 0;
    for (int64_t done = 0; done < count; done += BLOCK) {
        const int64_t n = of_min(BLOCK, count - done);
        of_read(truths, OF_BOOL, OF_BOOL, t, offset + done * stride, stride, n);
        total += nonzero_bytes(truths, n);
    }
    return total;
}

static int64_t within_in_row(const of_tensor *t, int64_t offset, int64_t stride, int64_t count,
                             const double *ends) {
    const double low = ends[0], high = ends[1];
    double values[GROUP];
    int64_t total = 0;
    for (int64_t done = 0; done < count; done += GROUP) {
        const int64_t n = of_min(GROUP, count - done);
        of_read(values, OF_FLOAT64, OF_FLOAT64, t, offset + done * stride, stride, n);
        if (n < GROUP)
            for (int64_t i = 0; i < n; i++) total += low <= values[i] && values[i] <= high;
        else /* a fixed count lets the compiler use vectors */
            for (int i = 0; i < GROUP; i++) total += (low <= values[i]) & (values[i] <= high);
    }
    return total;
}

/* The elements between two ends or, with none, those that are not zero. */
static int64_t count_elements(of_call *call, const of_tensor *t, const double *ends) {
    if (of_numel(t) == 0) return 0;
    if (!t->data || of_is_complex(t->dtype))
        of_refuse(call, "rules read only the data of integer arguments, not of %t", t);
    if (!of_ok(call)) return 0;
    of_loop loop;
    int64_t repeats = 1, total = 0, offset;
    of_loop_start(&loop, 1);
    for (int64_t d = 0; d < t->rank; d++) {
        if (t->strides[d]) of_loop_add(&loop, t->shape[d], &t->strides[d]);
        else repeats *= t->shape[d];
    }
    of_loop_finish(&loop);
    for (int64_t row = 0; row < loop.total / loop.shape[0]; row++) {
        of_loop_offsets(&loop, 1, row, &offset);
        total += ends ? within_in_row(t, offset, loop.strides[0][0], loop.shape[0], ends)
                      : nonzero_in_row(t, offset, loop.strides[0][0], loop.shape[0]);
    }
    return total * repeats;
}

int64_t of_count_nonzero(of_call *call, const of_tensor *t) {
    return count_elements(call, t, NULL);
}

int64_t of_count_within(of_call *call, const of_tensor *t, double low, double high) {
    const double ends[] = {low, high};
    return count_elements(call, t, ends);
}
