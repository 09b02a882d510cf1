/* Results, and what kernels need of their operands. Part of rules.h. */

/* Planning describes the next result. Running returns the caller's, once it is seen to match. */
const of_tensor *of_new_in_order(of_call *call, of_ints shape, of_dtype dtype, of_ints dim_order);
/* Inline, so that an op which gives no order does not link the check of one. */
/* For a kernel that sets `any_layout`, and cannot write these results after all. */
static inline of_status of_refuse_layout(of_call *call) {
    return of_refuse(call, "the results must be row-major");
}
static inline const of_tensor *of_new(of_call *call, of_ints shape, of_dtype dtype, of_ints order) {
    if (order.count && of_valid_shape(call, shape, of_item_size(dtype)))
        of_valid_order(call, order, shape.count);
    return of_new_in_order(call, shape, dtype, order);
}
of_tensors of_outputs_from(of_call *call, int64_t first);
void of_compute_in(of_call *call, of_dtype dtype, bool needs_float);
bool of_built_for(of_call *call, of_dtype compiled);

/* For exported code, whose callers nobody else checks. */
void of_refuse_dtype(of_call *call, const char *name, of_dtype dtype);
void of_require_data(of_call *call, const char *name, const of_tensor *t);

/* These fail only when an op's own rules miss something. */
void of_plan_copy(of_call *call, const of_tensor *source, const of_tensor *target);
void of_require_gather(of_call *call, const of_tensor *source, int64_t dim, const of_tensor *index,
                       const of_tensor *target);
void of_require_scatter(of_call *call, const of_tensor *source, int64_t dim, const of_tensor *index,
                        const of_tensor *target);
void of_require_product(of_call *call, const of_tensor *result, const of_tensor *a,
                        const of_tensor *b);
int64_t of_reduced_count(const of_tensor *t, of_ints over);
void of_require_row_result(of_call *call, const of_tensor *result, const of_tensor *t,
                           of_ints over);

/* Where a matrix product goes: into `result` when that has the compute dtype, or when
 * `may_round` and it is a 16-bit float. Otherwise it takes the first `*held` bytes of scratch. */
of_tensor of_product_target(of_call *call, const of_tensor *result, bool may_round, int64_t *held);

/* The windows of a pooling or resampling op: room is planned for them, and then they are listed. */
#define OF_MAX_WINDOW_AXES 3
void of_plan_windows(of_call *call, const of_tensor *source, const of_tensor *target, int64_t axes);
void of_plan_weights(of_call *call, int64_t windows, int64_t count);
void of_add_window(of_call *call, int64_t start, int64_t count, int64_t step, double divisor);
static inline void of_add_weight(of_call *call, double weight) {
    call->weights[call->weight_count++] = weight;
}
