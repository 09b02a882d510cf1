/* For a CPU that Python does not run on here: narrow.h against of_convert, and the engine's product
 * of int8 rows and 4-bit weights against plain loops. Prints how many results are wrong. */
#include <stdio.h>
#include <stdlib.h>

#define ROWS_INPUT OF_INT8
#include "host/engine/products.c"

#define COMPARE_CONVERSIONS(name, DTYPE, values)                                          \
    do {                                                                                  \
        of_##name got[OF_LANES], want[OF_LANES];                                          \
        float loaded[OF_LANES], widened[OF_LANES];                                        \
        v_store_##name(got, v_load(values));                                              \
        of_convert(want, DTYPE, 1, values, OF_FLOAT32, 1, OF_LANES);                      \
        v_store(loaded, v_load_##name(want));                                             \
        of_convert(widened, OF_FLOAT32, 1, want, DTYPE, 1, OF_LANES);                     \
        wrong += memcmp(got, want, sizeof got) || memcmp(loaded, widened, sizeof loaded); \
    } while (0)

/* At and beside every tie of both 16-bit floats, and at every level. */
static int wrong_conversions(void) {
    int wrong = 0;
    for (uint32_t i = 0; i < 1 << 20; i++) {
        float reals[OF_LANES], signed_levels[OF_LANES], levels[OF_LANES];
        for (uint32_t lane = 0; lane < OF_LANES; lane++) {
            const uint32_t bits = (i << 12) + lane - 1;
            memcpy(&reals[lane], &bits, sizeof bits);
            if (isnan(reals[lane])) reals[lane] = 0;
            levels[lane] = (float)((i + 85 * lane) % 256), signed_levels[lane] = levels[lane] - 128;
        }
        COMPARE_CONVERSIONS(bfloat16, OF_BFLOAT16, reals);
        COMPARE_CONVERSIONS(float16, OF_FLOAT16, reals);
        if (i >= 256) continue;
        COMPARE_CONVERSIONS(int8, OF_INT8, signed_levels);
        COMPARE_CONVERSIONS(uint8, OF_UINT8, levels);
    }
    return wrong;
}

enum { MOST_ROWS = 23, STEPS = 38, DEPTH = 4 * STEPS, COLUMNS = 2 * GEMM_COLUMNS, ZERO = 8 };

#define TENSOR(...)                               \
    {                                             \
        .as.tensor = &(of_tensor) { __VA_ARGS__ } \
    }
#define INTEGER(value) {.as.integer = value}
#define NONE {.none = true}

static int wrong_sums(int64_t rows) {
    static int8_t left[MOST_ROWS][DEPTH], zeros[MOST_ROWS];
    static uint8_t right[COLUMNS][DEPTH], packed[2][STEPS / 2][GEMM_COLUMNS][4];
    static int32_t sums[MOST_ROWS][COLUMNS];
    memset(packed, 0, sizeof packed);
    for (int k = 0; k < DEPTH; k++) {
        for (int i = 0; i < rows; i++) left[i][k] = (int8_t)rand(), zeros[i] = (int8_t)rand();
        for (int j = 0; j < COLUMNS; j++) {
            right[j][k] = rand() % 16;
            packed[j / GEMM_COLUMNS][k / 8][j % GEMM_COLUMNS][k % 4] |= right[j][k] << (k & 4);
        }
    }
    const of_value args[] = {
        TENSOR(sums, OF_INT32, .rank = 2, .shape = {rows, COLUMNS}, .strides = {COLUMNS, 1}),
        TENSOR(left, OF_INT8, .rank = 1, .shape = {rows}, .strides = {DEPTH}),
        TENSOR(.data = packed),
        {.as.ints = {.items = (int64_t[]){0}, .count = 1}},
        INTEGER(STEPS),
        [5] = NONE, /* the epilogue */
        [ROWS_ARGUMENTS] = INTEGER(PANELS_NIBBLES),
        INTEGER(STEPS),
        INTEGER(STEPS),
        NONE,
        NONE,
        INTEGER(ZERO),
        NONE,
        INTEGER(OF_FLOAT32),
        [ROWS_ARGUMENTS + PANELS_ARGUMENTS] =
            TENSOR(zeros, OF_INT8, .rank = 1, .shape = {rows}, .strides = {1})};
    of_call call = {.context.threads = 1};
    of_product_plan(args, &call);
    call.context.scratch = aligned_alloc(OF_SCRATCH_ALIGNMENT, (size_t)call.scratch_bytes);
    of_product_run(args, &call);
    free(call.context.scratch);
    int wrong = 0;
    for (int i = 0; i < rows; i++) {
        for (int j = 0; j < COLUMNS; j++) {
            int32_t sum = 0;
            for (int k = 0; k < DEPTH; k++) sum += (left[i][k] - zeros[i]) * (right[j][k] - ZERO);
            wrong += sums[i][j] != sum;
        }
    }
    return wrong;
}

int main(void) {
    int wrong = wrong_conversions();
    for (int64_t rows = 1; rows <= MOST_ROWS; rows++) wrong += wrong_sums(rows);
    printf("%d wrong\n", wrong);
    return 0;
}
