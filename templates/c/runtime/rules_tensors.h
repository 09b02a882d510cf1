/* Views, results, and what kernels need of their operands. Part of rules.h. */

bool of_is_row_major(const of_tensor *t);
of_tensor of_permute(of_call *call, const of_tensor *t, of_ints dims);
of_tensor of_reshape(of_call *call, const of_tensor *t, of_ints shape);
of_tensor of_slice(of_call *call, const of_tensor *t, int64_t dim, int64_t start, int64_t count,
                   int64_t step);
of_tensor of_positions(of_call *call, of_ints shape);

/* Planning describes the next result. Running returns the caller's, once it is seen to match. */
const of_tensor *of_new(of_call *call, of_ints shape, of_dtype dtype, of_ints dim_order);
of_tensors of_outputs_from(of_call *call, int64_t first);
void of_compute_in(of_call *call, of_dtype dtype, bool needs_float);
bool of_built_for(of_call *call, of_dtype compiled);

/* These fail only when an op's own rules miss something. */
void of_require_broadcast(of_call *call, const char *name, const of_tensor *t, of_ints shape);
void of_plan_copy(of_call *call, const of_tensor *source, const of_tensor *target);
void of_require_gather(of_call *call, const of_tensor *source, int64_t dim, const of_tensor *index,
                       const of_tensor *target);
void of_require_product(of_call *call, const of_tensor *result, const of_tensor *a,
                        const of_tensor *b);
int64_t of_reduced_count(const of_tensor *t, of_ints over);
void of_require_row_result(of_call *call, const of_tensor *result, const of_tensor *t,
                           of_ints over);

/* Where a matrix product goes: into `result` when that has the compute dtype, or when
 * `may_round` and it is a 16-bit float. Otherwise it takes the first `*held` bytes of scratch. */
of_tensor of_product_target(of_call *call, const of_tensor *result, bool may_round, int64_t *held);
