/* Runs the GEMM on narrow operands, and compares every element with the exact sum.
 * Built once in float32 and once in int32. It prints how many terms a word of each pair holds. */
#include <stdio.h>
#include <stdlib.h>

#include "gemm.h"

enum { ROW_MAJOR, TRANSPOSED, SHIFTED, SPACED, LAYOUTS };
enum { AS_MATRIX, UNFOLDED };

typedef struct {
    of_tensor tensor;
    char *memory;
    double *values;
} operand;

static uint32_t seed = 1;
static long wrong;

static int draw(int count) { return (int)((seed = seed * 1664525u + 1013904223u) >> 8) % count; }

/* Bytes take their whole range, unless that would make a sum in float32 inexact. */
static double any_value(of_dtype dtype, bool is_small) {
    if (dtype == OF_UINT8) return draw(is_small ? 7 : 256);
    return dtype == OF_INT8 && !is_small ? draw(256) - 128 : draw(7) - 3;
}

static void set(operand *x, int64_t row, int64_t column, double value) {
    const of_tensor *t = &x->tensor;
    x->values[row * t->shape[1] + column] = value;
    of_convert(of_address(t, row * t->strides[0] + column * t->strides[1]), t->dtype, 1, &value,
               OF_FLOAT64, 1, 1);
}

/* The gaps hold NaN, or -1, and the memory ends with the last element. */
static operand make(of_dtype dtype, int64_t rows, int64_t columns, int layout, bool is_small) {
    operand x = {of_dense(NULL, dtype, 2, (int64_t[]){rows, columns}), NULL, NULL};
    int64_t *strides = x.tensor.strides;
    if (layout == TRANSPOSED) strides[0] = 1, strides[1] = rows;
    if (layout == SHIFTED) strides[0] = columns + 1;
    if (layout == SPACED) strides[0] = 2 * columns, strides[1] = 2;
    const int64_t first = layout == SHIFTED, size = of_item_size(dtype);
    const int64_t count = first + (rows - 1) * strides[0] + (columns - 1) * strides[1] + 1;
    x.memory = memset(malloc((size_t)(count * size)), 0xff, (size_t)(count * size));
    x.tensor.data = x.memory + first * size;
    x.values = malloc((size_t)(rows * columns) * sizeof(double));
    for (int64_t i = 0; i < rows * columns; i++)
        set(&x, i / columns, i % columns, any_value(dtype, is_small));
    return x;
}

static void drop(operand x) { free(x.memory), free(x.values); }

/* Packs reals, as a convolution does. */
static void unfold(const gemm_job *job, of_real *panels, int64_t offset, gemm_span depth,
                   gemm_span columns) {
    const int64_t *strides = ((const of_tensor *)job->unfold_state)->strides;
    const gemm_runs runs = {&job->right, strides[1],   depth.count,
                            strides[0],  GEMM_COLUMNS, depth.count};
    gemm_pack_runs(&runs, panels, (gemm_span){0, columns.count}, (gemm_range){0, columns.count},
                   offset + depth.first * strides[0] + columns.first * strides[1]);
}

static void multiply(const of_tensor *c, const of_tensor *a, const of_tensor *b, int way) {
    const int64_t k = a->shape[1];
    gemm_job job = {.plan = gemm_plan_blocks(1, c->dtype, 1, c->shape[0], c->shape[1], k,
                                             GEMM_UNFOLDED, gemm_format_of(a->dtype, b->dtype)),
                    .c = c,
                    .groups = 1,
                    .left = gemm_left_of(a, a->strides[0], k, a->strides[1]),
                    .right = gemm_source_of(b),
                    .unfold = unfold,
                    .unfold_state = b};
    const int64_t bytes = way == UNFOLDED ? gemm_scratch_bytes(1, 1, job.plan.per_worker)
                                          : of_gemm_scratch(1, c, a, b);
    const of_context context = {.threads = 1, .scratch = aligned_alloc(64, (size_t)bytes)};
    if (way == UNFOLDED) gemm_run_job(&context, &job);
    else of_gemm(&context, c, a, b);
    free(context.scratch);
}

static void check(const operand *a, const operand *b, of_dtype dtype, int way) {
    const int64_t m = a->tensor.shape[0], k = a->tensor.shape[1], n = b->tensor.shape[1];
    const operand c = make(dtype, m, n, ROW_MAJOR, true);
    multiply(&c.tensor, &a->tensor, &b->tensor, way);
    for (int64_t i = 0; i < m * n; i++) {
        double sum = 0;
        for (int64_t j = 0; j < k; j++) sum += a->values[i / n * k + j] * b->values[j * n + i % n];
        uint32_t expected;
        of_convert(&expected, dtype, 1, &sum, OF_FLOAT64, 1, 1);
        if (memcmp(&expected, of_address(&c.tensor, i), (size_t)of_item_size(dtype)) && !wrong++)
            printf("dtypes %d and %d, %ldx%ldx%ld, way %d: element %ld is not %g\n",
                   a->tensor.dtype, b->tensor.dtype, (long)m, (long)k, (long)n, way, (long)i, sum);
    }
    drop(c);
}

/* Each height and width of tile, depths that end within a word, and several blocks of depth. */
static const int64_t SIZES[][3] = {
    {2, 1, 2},   {8, 64, 64}, {13, 70, 48}, {5, 35, 85}, {7, 6, 32},  {2, 96, 80},   {3, 1603, 19},
    {1, 70, 37}, {1, 5, 3},   {21, 67, 1},  {2, 9, 530}, {4, 128, 7}, {6, 1024, 17}, {1, 1600, 5}};

static void check_pair(of_dtype left, of_dtype right, of_dtype result) {
    for (size_t s = 0; s < sizeof SIZES / sizeof *SIZES; s++) {
        const int64_t m = SIZES[s][0], k = SIZES[s][1], n = SIZES[s][2];
        for (int i = 0; i < 2 * LAYOUTS; i++) {
            const bool is_small = OF_IS_FLOAT && k > 256;
            const operand a = make(left, m, k, (i + i / LAYOUTS) % LAYOUTS, is_small);
            const operand b = make(right, k, n, i % LAYOUTS, is_small);
            check(&a, &b, result, i >= LAYOUTS && s % 2 ? UNFOLDED : AS_MATRIX);
            drop(a), drop(b);
        }
    }
    printf("%d ", (int)gemm_format_of(left, right).terms);
}

/* One row and one column are zero but for their last terms. */
static void check_tiny_terms(double left, double right) {
    for (int i = 0; i < 8; i++) {
        const int64_t k = i % 2 ? 64 : 37, n = i & 2 ? 128 : 83, m = i & 4 ? 3 : 7;
        for (int layout = ROW_MAJOR; layout <= TRANSPOSED; layout++) {
            operand a = make(OF_BFLOAT16, m, k, ROW_MAJOR, true);
            operand b = make(OF_BFLOAT16, k, n, layout, true);
            for (int64_t j = 0; j < m; j++) set(&a, j, k - 1, 0);
            for (int64_t j = 0; j < n; j++) set(&b, k - 1, j, 0);
            for (int64_t j = 0; j < k; j++) {
                set(&a, m - 1, j, j == k - 1 ? left : 0);
                set(&b, j, n - 1, j == k - 1 ? right : 0);
            }
            check(&a, &b, OF_BFLOAT16, AS_MATRIX), check(&a, &b, OF_BFLOAT16, UNFOLDED);
            drop(a), drop(b);
        }
    }
}

int main(void) {
    check_pair(OF_INT8, OF_INT8, OF_COMPUTE);
    check_pair(OF_UINT8, OF_INT8, OF_COMPUTE);
    check_pair(OF_INT8, OF_UINT8, OF_COMPUTE);
    check_pair(OF_UINT8, OF_UINT8, OF_COMPUTE);
    if (OF_IS_FLOAT) {
        check_pair(OF_BFLOAT16, OF_BFLOAT16, OF_BFLOAT16);
        check_pair(OF_BFLOAT16, OF_INT8, OF_FLOAT32);
        check_pair(OF_FLOAT16, OF_FLOAT16, OF_FLOAT16);
        check_pair(OF_FLOAT32, OF_INT8, OF_FLOAT32);
        check_tiny_terms(0x1p-130, 0x1p100);
        check_tiny_terms(0x1p100, 0x1p-130);
        check_tiny_terms(0x1p-65, 0x1p-65);
    }
    printf("%ld wrong\n", wrong);
    return 0;
}
