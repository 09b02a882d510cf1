/* Views, and tensors that have no data. Part of rules.h. */

bool of_valid_shape(of_call *call, of_ints shape, int64_t item_size);
bool of_valid_order(of_call *call, of_ints dims, int64_t rank);
bool of_require_stored(of_call *call, const of_tensor *t);
void of_require_broadcast(of_call *call, const char *name, const of_tensor *t, of_ints shape);

/* `dim_order` lists the dims from outermost to innermost; when empty, row-major. */
void of_make_dense(of_tensor *t, of_ints shape, of_ints dim_order);
bool of_is_row_major(const of_tensor *t);
of_tensor of_permute(of_call *call, const of_tensor *t, of_ints dims);
of_tensor of_reshape(of_call *call, const of_tensor *t, of_ints shape);
of_tensor of_slice(of_call *call, const of_tensor *t, int64_t dim, int64_t start, int64_t count,
                   int64_t step);
of_tensor of_box(of_call *call, const of_tensor *t, of_ints starts, of_ints counts);
of_tensor of_flip(of_call *call, const of_tensor *t, of_ints dims);
of_tensor of_expand(of_call *call, const of_tensor *t, of_ints shape);
of_tensor of_strided(of_call *call, const of_tensor *t, of_ints shape, of_ints strides,
                     int64_t offset);
of_tensor of_parts(of_call *call, const of_tensor *t);

of_tensor of_number(of_call *call, of_scalar value);
of_tensor of_at_most(of_call *call, of_ints shape, of_ints weights, int64_t limit);
of_tensor of_noise(of_call *call, of_ints shape, int64_t seed, int64_t word);
of_tensor of_positions(of_call *call, of_ints shape);
