/* Reads and writes the elements of a loop nest's arrays, whatever their dtypes and strides.
 * The usual ones are inline, and the rest go through of_convert. Part of nest.h. */

/* The slow paths. Lane i is at `offset + i * step`, and holds a `dtype`. */

OF_INLINE int of_count_lanes(of_active active, int first) {
    int count = 0;
    while (active >> (first + count) & 1) count++;
    return count;
}

OF_SLOW_PATH void of_read_lanes(void *to, of_dtype dtype, const of_tensor *t, uint64_t offset,
                                uint64_t step, of_active active) {
    memset(to, 0, (size_t)(OF_LANES * of_item_size(dtype)));
    for (int lane = 0, count; active >> lane; lane += count + 1)
        if ((count = of_count_lanes(active, lane)))
            of_read((char *)to + lane * of_item_size(dtype), dtype, dtype, t,
                    (int64_t)(offset + (uint64_t)lane * step), count > 1 ? (int64_t)step : 0,
                    count);
}

OF_SLOW_PATH void of_write_lanes(const of_tensor *t, uint64_t offset, uint64_t step,
                                 of_active active, const void *from, of_dtype dtype) {
    for (int lane = 0, count; active >> lane; lane += count + 1)
        if ((count = of_count_lanes(active, lane)))
            of_convert(of_address(t, (int64_t)(offset + (uint64_t)lane * step)), t->dtype,
                       count > 1 ? (int64_t)step : 1,
                       (const char *)from + lane * of_item_size(dtype), dtype, 1, count);
}

OF_SLOW_PATH of_real of_any_real(const of_tensor *t, uint64_t offset) {
    of_real x;
    of_read(&x, OF_COMPUTE, OF_COMPUTE, t, (int64_t)offset, 1, 1);
    return x;
}

OF_SLOW_PATH int64_t of_any_integer(const of_tensor *t, uint64_t offset) {
    int64_t x;
    of_read(&x, OF_INT64, OF_INT64, t, (int64_t)offset, 1, 1);
    return x;
}

OF_SLOW_PATH of_vec v_any_row(const of_tensor *t, uint64_t offset, uint64_t step,
                              of_active active) {
    of_real lanes[OF_LANES];
    if (t->dtype != OF_COMPUTE || t->origin == OF_POSITION) {
        of_read_lanes(lanes, OF_COMPUTE, t, offset, step, active);
        return v_load(lanes);
    }
    of_vec v = v_splat(0);
    for (int lane = 0; active >> lane; lane++, offset += step)
        if (active >> lane & 1) OF_LANE(v, lane) = ((const of_real *)t->data)[(int64_t)offset];
    return v;
}

OF_SLOW_PATH void v_put_any_row(const of_tensor *t, uint64_t offset, uint64_t step,
                                of_active active, of_vec v) {
    if (t->dtype != OF_COMPUTE) of_write_lanes(t, offset, step, active, &v, OF_COMPUTE);
    for (int lane = 0; t->dtype == OF_COMPUTE && active >> lane; lane++, offset += step)
        if (active >> lane & 1) ((of_real *)t->data)[(int64_t)offset] = OF_LANE(v, lane);
}

/* One element */

#define OF_AT(type, dtype) (*(type *)of_place(a, offset, dtype))

OF_INLINE of_vec v_at(const of_array *a, uint64_t offset) {
    if (OF_USUALLY(a->dtype == OF_COMPUTE)) return v_splat(OF_AT(of_real, OF_COMPUTE));
    if (OF_NEST_FLOAT32 && of_holds(a, OF_BFLOAT16))
        return v_from_one_bits(OF_AT(uint16_t, OF_BFLOAT16), OF_BFLOAT16);
    if (OF_NEST_FLOAT16 && of_holds(a, OF_FLOAT16))
        return v_from_one_bits(OF_AT(uint16_t, OF_FLOAT16), OF_FLOAT16);
    if (!OF_IS_FLOAT && of_holds(a, OF_INT32)) return v_splat((of_real)OF_AT(int32_t, OF_INT32));
    return v_splat(of_any_real(a->tensor, a->origin + offset));
}

OF_INLINE int64_t of_integer_at(const of_array *a, uint64_t offset) {
    if (of_holds(a, OF_INT64)) return OF_AT(int64_t, OF_INT64);
    if (a->is_stored || of_holds(a, OF_INT32)) return OF_AT(int32_t, OF_INT32);
    if (of_holds(a, OF_UINT8)) return OF_AT(uint8_t, OF_UINT8);
    if (of_holds(a, OF_INT8)) return OF_AT(int8_t, OF_INT8);
    if (of_holds(a, OF_BOOL)) return OF_AT(uint8_t, OF_BOOL) != 0;
    return of_any_integer(a->tensor, a->origin + offset);
}

OF_INLINE void v_put(const of_array *a, uint64_t offset, of_vec v) {
    if (OF_USUALLY(a->dtype == OF_COMPUTE)) OF_AT(of_real, OF_COMPUTE) = v_first_lane(v);
    else if (OF_NEST_FLOAT32 && of_holds(a, OF_BFLOAT16))
        OF_AT(uint16_t, OF_BFLOAT16) = (uint16_t)of_to_bits(v, OF_BFLOAT16);
    else if (OF_NEST_FLOAT16 && of_holds(a, OF_FLOAT16))
        OF_AT(uint16_t, OF_FLOAT16) = (uint16_t)of_to_bits(v, OF_FLOAT16);
    else if (!OF_IS_FLOAT && of_holds(a, OF_INT32))
        OF_AT(uint32_t, OF_INT32) = (uint32_t)v_first_lane(v);
    else v_put_any_row(a->tensor, a->origin + offset, 1, 1, v);
}

OF_INLINE void of_integer_put(const of_array *a, uint64_t offset, int64_t x) {
    if (of_holds(a, OF_INT64)) OF_AT(int64_t, OF_INT64) = x;
    else if (of_holds(a, OF_INT32)) OF_AT(uint32_t, OF_INT32) = (uint32_t)x;
    else if (of_holds(a, OF_UINT8) || of_holds(a, OF_INT8)) OF_AT(uint8_t, OF_UINT8) = (uint8_t)x;
    else of_write_lanes(a->tensor, a->origin + offset, 1, 1, &(int64_t){x}, OF_INT64);
}

/* Elements that are `step` apart */

OF_INLINE of_vec v_row(const of_array *a, uint64_t offset, uint64_t step, of_active active) {
    if (OF_USUALLY(step == 1)) {
        if (a->dtype == OF_COMPUTE) return v_load_some(of_place(a, offset, OF_COMPUTE), active);
        if (OF_NEST_FLOAT32 && of_holds(a, OF_BFLOAT16))
            return v_from_bits(v_load_u16(of_place(a, offset, OF_BFLOAT16), active), OF_BFLOAT16);
#if OF_NEST_FLOAT16
        if (of_holds(a, OF_FLOAT16)) {
            of_halves halves;
            of_load_lanes(&halves, of_place(a, offset, OF_FLOAT16), 2, active);
            return v_from_halves(halves);
        }
#endif
        if (!OF_IS_FLOAT && of_holds(a, OF_INT32))
            return v_small_real(v_load_i32(of_place(a, offset, OF_INT32), active));
    }
    if (a->dtype == OF_COMPUTE && active == OF_ALL_LANES)
        return v_strided(of_place(a, offset, OF_COMPUTE), (ptrdiff_t)step);
    return v_any_row(a->tensor, a->origin + offset, step, active);
}

OF_INLINE void v_put_row(const of_array *a, uint64_t offset, uint64_t step, of_active active,
                         of_vec v) {
    if (OF_USUALLY(step == 1 && a->dtype == OF_COMPUTE)) {
        v_store_some(of_place(a, offset, OF_COMPUTE), active, v);
    } else if (OF_NEST_FLOAT32 && step == 1 && of_holds(a, OF_BFLOAT16)) {
        v_store_u16(of_place(a, offset, OF_BFLOAT16), active, v_to_bits(v, OF_BFLOAT16));
#if OF_NEST_FLOAT16
    } else if (step == 1 && of_holds(a, OF_FLOAT16)) {
        const of_halves halves = v_to_halves(v);
        of_store_lanes(of_place(a, offset, OF_FLOAT16), &halves, 2, active);
#endif
    } else if (a->dtype == OF_COMPUTE && active == OF_ALL_LANES && OF_IS_EVERY_OTHER(step)) {
        v_put_every_other(of_place(a, offset, OF_COMPUTE), v);
    } else if (a->dtype == OF_COMPUTE && active == OF_ALL_LANES) {
        v_put_strided(of_place(a, offset, OF_COMPUTE), (ptrdiff_t)step, v);
    } else {
        v_put_any_row(a->tensor, a->origin + offset, step, active, v);
    }
}

OF_SLOW_PATH of_integers v_int_any_row(const of_tensor *t, uint64_t offset, uint64_t step,
                                       of_active active) {
    of_integers v;
    of_read_lanes(v.lane, OF_INT64, t, offset, step, active);
    return v;
}

OF_SLOW_PATH void v_int_put_any_row(const of_tensor *t, uint64_t offset, uint64_t step,
                                    of_active active, of_integers v) {
    of_write_lanes(t, offset, step, active, v.lane, OF_INT64);
}

OF_INLINE of_smalls v_small_row(const of_array *a, uint64_t offset, uint64_t step,
                                of_active active) {
    if (OF_USUALLY(step == 1)) {
        if (of_holds(a, OF_UINT8)) return v_load_u8(of_place(a, offset, OF_UINT8), active);
        if (of_holds(a, OF_INT8)) return v_load_i8(of_place(a, offset, OF_INT8), active);
        if (of_holds(a, OF_INT32)) return v_load_i32(of_place(a, offset, OF_INT32), active);
        if (of_holds(a, OF_BOOL))
            return v_small_min(v_load_u8(of_place(a, offset, OF_BOOL), active), v_small_splat(1));
    }
    return v_narrowed(v_int_any_row(a->tensor, a->origin + offset, step, active));
}

OF_INLINE of_integers v_int_row(const of_array *a, uint64_t offset, uint64_t step,
                                of_active active) {
    if (OF_USUALLY(step == 1)) {
        if (of_holds(a, OF_INT64)) return v_load_i64(of_place(a, offset, OF_INT64), active);
        if (a->possible != 1u << OF_INT64) return v_widened(v_small_row(a, offset, 1, active));
    }
    return v_int_any_row(a->tensor, a->origin + offset, step, active);
}

OF_INLINE void v_small_put_row(const of_array *a, uint64_t offset, uint64_t step, of_active active,
                               of_smalls v) {
    if (step == 1 && (of_holds(a, OF_UINT8) || of_holds(a, OF_INT8)))
        v_store_u8(of_place(a, offset, OF_UINT8), active, v);
    else if (step == 1 && of_holds(a, OF_BOOL))
        v_store_u8(of_place(a, offset, OF_BOOL), active,
                   v_small_select(v_small_nonzero(v), v_small_splat(1), v));
    else if (step == 1 && of_holds(a, OF_INT32))
        v_store_i32(of_place(a, offset, OF_INT32), active, v);
    else v_int_put_any_row(a->tensor, a->origin + offset, step, active, v_widened(v));
}

OF_INLINE void v_int_put_row(const of_array *a, uint64_t offset, uint64_t step, of_active active,
                             of_integers v) {
    if (step == 1 && of_holds(a, OF_INT64)) v_store_i64(of_place(a, offset, OF_INT64), active, v);
    else if (step == 1 && of_holds(a, OF_INT32))
        v_store_i32(of_place(a, offset, OF_INT32), active, v_narrowed(v));
    else v_int_put_any_row(a->tensor, a->origin + offset, step, active, v);
}

/* Whether a row can be copied as bytes. */
OF_INLINE bool of_is_alike(const of_array *to, uint64_t to_step, const of_array *from,
                           uint64_t from_step) {
    return to->dtype == from->dtype && to_step == 1 && from_step == 1;
}

/* Elements anywhere */

OF_INLINE of_vec v_gather(const of_array *a, of_integers offsets, of_active active) {
    of_vec v = v_splat(0);
    if (OF_USUALLY(a->dtype == OF_COMPUTE && active == OF_ALL_LANES)) {
        OF_UNROLL_LANES for (int lane = 0; lane < OF_LANES; lane++) OF_LANE(v, lane) =
            *(const of_real *)of_place(a, (uint64_t)offsets.lane[lane], OF_COMPUTE);
        return v;
    }
    for (int lane = 0; active >> lane; lane++)
        if (active >> lane & 1)
            OF_LANE(v, lane) = v_first_lane(v_at(a, (uint64_t)offsets.lane[lane]));
    return v;
}

OF_INLINE of_integers v_int_gather(const of_array *a, of_integers offsets, of_active active) {
    of_integers v = v_int_splat(0);
    for (int lane = 0; active >> lane; lane++)
        if (active >> lane & 1) v.lane[lane] = of_integer_at(a, (uint64_t)offsets.lane[lane]);
    return v;
}

/* Lane i is at `offset + (first + i) // divisor * step`, or the same with %. */

OF_SLOW_PATH void of_read_divided(void *to, of_dtype dtype, const of_tensor *t, uint64_t offset,
                                  uint64_t step, int64_t first, int64_t divisor, bool is_quotient,
                                  of_active active) {
    memset(to, 0, (size_t)(OF_LANES * of_item_size(dtype)));
    for (int lane = 0; active >> lane; lane++) {
        const int64_t n = of_integer_add(first, lane);
        const uint64_t at = (uint64_t)(is_quotient ? of_quotient(n, divisor) : of_mod(n, divisor));
        if (!(active >> lane & 1)) continue;
        if (dtype == OF_COMPUTE && t->dtype == dtype && t->origin != OF_POSITION)
            ((of_real *)to)[lane] = ((const of_real *)t->data)[(int64_t)(offset + at * step)];
        else
            of_read((char *)to + lane * of_item_size(dtype), dtype, dtype, t,
                    (int64_t)(offset + at * step), 1, 1);
    }
}

OF_SLOW_PATH of_vec v_any_divided(const of_tensor *t, uint64_t offset, uint64_t step, int64_t first,
                                  int64_t divisor, bool is_quotient, of_active active) {
    of_real lanes[OF_LANES];
    of_read_divided(lanes, OF_COMPUTE, t, offset, step, first, divisor, is_quotient, active);
    return v_load(lanes);
}

OF_SLOW_PATH of_smalls v_small_any_spread(const of_tensor *t, uint64_t offset, uint64_t step,
                                          int64_t first, int64_t divisor, of_active active) {
    of_integers v;
    of_read_divided(v.lane, OF_INT64, t, offset, step, first, divisor, true, active);
    return v_narrowed(v);
}

/* Whether the lanes all have one quotient, as those in a group of quantized values do. */
OF_INLINE bool of_shares_quotient(int64_t first, int64_t divisor) {
    return divisor > 0 && of_remainder(first, divisor) <= divisor - OF_LANES &&
           (of_is_power_of_two(divisor) || of_is_moderate(first));
}

OF_INLINE bool of_is_whole_vectors(int64_t divisor) {
    return of_is_power_of_two(divisor) && divisor >= OF_LANES;
}

OF_INLINE of_vec v_spread(const of_array *a, uint64_t offset, uint64_t step, int64_t first,
                          int64_t divisor, bool is_whole_vectors, of_active active) {
#ifdef OF_PORTABLE
    (void)is_whole_vectors;
#else
    if (OF_USUALLY(is_whole_vectors && active && !(first & (OF_LANES - 1))))
        return v_at(a, offset + (uint64_t)(first >> __builtin_ctzll((uint64_t)divisor)) * step);
#endif
    if (active && of_shares_quotient(first, divisor))
        return v_at(a, offset + (uint64_t)of_quotient(first, divisor) * step);
    return v_any_divided(a->tensor, a->origin + offset, step, first, divisor, true, active);
}

OF_INLINE of_smalls v_small_spread(const of_array *a, uint64_t offset, uint64_t step, int64_t first,
                                   int64_t divisor, of_active active) {
    const uint64_t start = offset + (uint64_t)of_quotient(first, divisor) * step;
    if (active && of_shares_quotient(first, divisor)) return v_small_splat(of_integer_at(a, start));
#ifndef OF_PORTABLE
    /* Packed values: a few elements are loaded, and each goes to several lanes. */
    if (OF_USUALLY(active & 1 && of_is_power_of_two(divisor) && divisor <= OF_LANES &&
                   !(first & (divisor - 1)) &&
                   (!(first & (OF_LANES - 1)) || first <= INT64_MAX - OF_LANES))) {
        const int shift = __builtin_ctzll((uint64_t)divisor), last = 31 - __builtin_clz(active);
        const of_smalls few = v_small_row(a, start, step, (2u << (last >> shift)) - 1);
        return v_small_picked(few, v_small_order() >> shift);
    }
#endif
    return v_small_any_spread(a->tensor, a->origin + offset, step, first, divisor, active);
}

OF_INLINE of_vec v_wrapped(const of_array *a, uint64_t offset, uint64_t step, int64_t first,
                           int64_t divisor, of_active active) {
    if (OF_USUALLY(of_shares_quotient(first, divisor)))
        return v_row(a, offset + (uint64_t)of_remainder(first, divisor) * step, step, active);
    return v_any_divided(a->tensor, a->origin + offset, step, first, divisor, false, active);
}

/* Asks for the cache lines of vector `u` of a row, which has `width` elements to a lane. The
 * address may be anywhere. */
OF_INLINE void of_fetch(const of_array *a, uint64_t offset, int width, int u, int vectors) {
#ifdef OF_PORTABLE
    (void)a, (void)offset, (void)width, (void)u, (void)vectors;
#else
    if (a->dtype == OF_ANY_DTYPE) return;
    const int bytes = OF_LANES * width * OF_SIZE_OF(a->dtype);
    const uintptr_t place = (uintptr_t)of_place(a, offset, a->dtype);
    if (u * bytes % 64 == 0) __builtin_prefetch((const void *)place);
    if (u == vectors - 1) __builtin_prefetch((const void *)(place + (uintptr_t)bytes - 1));
#endif
}

/* The same for the start of a row of `count` elements. The processor follows on from there. */
OF_INLINE void of_fetch_row(const of_array *a, uint64_t offset, int64_t count) {
#ifdef OF_PORTABLE
    (void)a, (void)offset, (void)count;
#else
    const uintptr_t place = (uintptr_t)of_place(a, offset, a->dtype);
    /* The first lines are fetched whatever the length, which may be hard to predict. */
    OF_UNROLL_VECTORS for (uintptr_t at = 0; at < 192; at += 64)
        __builtin_prefetch((const void *)(place + at));
    for (int64_t at = 192; at < of_min(count * OF_SIZE_OF(a->dtype), 512); at += 64)
        __builtin_prefetch((const void *)(place + (uintptr_t)at));
#endif
}
