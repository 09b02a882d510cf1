/* Uses an export of add.Tensor and mm in float32 as a person would, and as one might by mistake. */
#include <stdio.h>

#include "acme_ops.h"

static of_call call;

static void show(of_status status) {
    printf("%d%s%s\n", (int)status, status ? " " : "", call.message);
}

static void add(const of_tensor *a, const of_tensor *b, of_tensor *out) {
    show(acme_add_Tensor(&call, a, b, of_int_scalar(2), out));
}

int main(void) {
    static _Alignas(OF_SCRATCH_ALIGNMENT) char scratch[1 << 20];
    const float x[] = {1, 2, 3, 4}, y[] = {10, 20};
    float sum[4] = {0}, product[4] = {0};
    const int64_t shape[] = {2, 2};
    const of_tensor a = of_dense(x, OF_FLOAT32, 2, shape), b = of_dense(y, OF_FLOAT32, 1, shape);
    of_tensor out = of_dense(sum, OF_FLOAT32, 2, shape), bad;

    of_start_call(&call, NULL, 0);
    bad = b, bad.dtype = OF_INT32, add(&a, &bad, &out);
    bad = b, bad.dtype = OF_COMPLEX64, add(&a, &bad, &out);
    bad = b, bad.dtype = -1, add(&a, &bad, &out);
    bad = b, bad.rank = 17, add(&a, &bad, &out);
    bad = b, bad.shape[0] = -2, add(&a, &bad, &out);
    bad = b, bad.origin = OF_POSITION, add(&a, &bad, &out);
    bad = b, bad.data = (char *)y + 1, add(&a, &bad, &out);
    add(&a, NULL, &out);
    bad = out, bad.shape[1] = 1, add(&a, &b, &bad);
    bad = out, bad.data = NULL, add(&a, &b, &bad);
    printf("%g\n", sum[0]);
    add(&a, &b, &out);
    printf("%g %g %g %g\n", sum[0], sum[1], sum[2], sum[3]);

    const acme_mm_args args = acme_mm_pack(&a, &a);
    of_start_call(&call, NULL, 0);
    show(acme_mm_plan(args.values, &call));
    call.outputs = &out, call.output_capacity = 1;
    show(acme_mm_plan(args.values, &call));
    out.data = product;
    show(acme_mm_run(args.values, &call));
    of_start_call(&call, scratch, 1);
    show(acme_mm(&call, &a, &a, &out));
    of_start_call(&call, scratch, sizeof scratch);
    show(acme_mm(&call, &a, &a, &out));
    printf("%g %g %g %g\n", product[0], product[1], product[2], product[3]);
    return 0;
}
