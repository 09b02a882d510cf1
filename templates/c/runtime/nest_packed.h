/* Rows that are not plain vectors: words made of bytes, fields of bytes, interleaved reals, and
 * short runs that are copied whole. Part of nest.h. */

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define OF_IS_LITTLE_ENDIAN 1
#else
#define OF_IS_LITTLE_ENDIAN 0
#endif

/* The unsigned integer in `width` bytes that are `stride` apart, lowest first. */
OF_SLOW_PATH int64_t of_any_word(const of_tensor *t, uint64_t offset, uint64_t stride, int width) {
    int64_t word = 0;
    for (int k = 0; k < width; k++, offset += stride) word |= of_any_integer(t, offset) << 8 * k;
    return word;
}

OF_INLINE int64_t of_word_at(const of_array *a, uint64_t offset, uint64_t stride, int width) {
    if (!OF_USUALLY(OF_IS_LITTLE_ENDIAN && stride == 1 && of_holds(a, OF_UINT8)))
        return of_any_word(a->tensor, a->origin + offset, stride, width);
    uint16_t two;
    uint32_t four;
    memcpy(width == 2 ? (void *)&two : &four, of_place(a, offset, OF_UINT8), width == 2 ? 2 : 4);
    return width == 2 ? two : four;
}

OF_INLINE void of_put_word(const of_array *a, uint64_t offset, uint64_t stride, int width,
                           int64_t x) {
    const uint32_t word = (uint32_t)x;
    if (OF_USUALLY(OF_IS_LITTLE_ENDIAN && stride == 1 && of_holds(a, OF_UINT8)))
        memcpy(of_place(a, offset, OF_UINT8), &word, width == 2 ? 2 : 4);
    else
        for (int k = 0; k < width; k++)
            of_integer_put(a, offset + (uint64_t)k * stride, word >> 8 * k);
}

OF_SLOW_PATH of_smalls v_any_words(const of_tensor *t, uint64_t offset, uint64_t stride, int width,
                                   of_active active) {
    of_integers v = v_int_splat(0);
    for (int lane = 0; active >> lane; lane++, offset += stride * (uint64_t)width)
        if (active >> lane & 1) v.lane[lane] = of_any_word(t, offset, stride, width);
    return v_narrowed(v);
}

/* Words that follow each other. */
OF_INLINE of_smalls v_words(const of_array *a, uint64_t offset, uint64_t stride, int width,
                            of_active active) {
    if (!OF_USUALLY(OF_IS_LITTLE_ENDIAN && stride == 1 && of_holds(a, OF_UINT8)))
        return v_any_words(a->tensor, a->origin + offset, stride, width, active);
    const void *place = of_place(a, offset, OF_UINT8);
    return width == 2 ? v_load_u16(place, active) : v_load_i32(place, active);
}

/* The float16s that such words of two bytes are. */
OF_INLINE of_vec v_half_words(const of_array *a, uint64_t offset, uint64_t stride,
                              of_active active) {
#if OF_NEST_FLOAT16
    if (OF_USUALLY(stride == 1 && of_holds(a, OF_UINT8) && active == OF_ALL_LANES)) {
        of_halves halves;
        memcpy(&halves, of_place(a, offset, OF_UINT8), sizeof halves);
        return v_from_halves(halves);
    }
#endif
    return v_from_bits(v_words(a, offset, stride, 2, active), OF_FLOAT16);
}

/* Field `first + i` of a row of bytes, each with `count` fields from its low end up, in the low
 * bits of lane i. The bits above it are arbitrary. */
OF_INLINE of_smalls v_fields(const of_array *a, uint64_t offset, uint64_t stride, int64_t first,
                             const int count, of_active active) {
    const int bits = 8 / count;
#if defined(OF_NEST_AVX512) || defined(OF_NEST_AVX2)
    const of_dtype dtype = of_holds(a, OF_INT8) ? OF_INT8 : OF_UINT8;
    if (OF_USUALLY(stride == 1 && of_holds(a, dtype) && active == OF_ALL_LANES &&
                   !(first & (count - 1)) &&
                   (!(first & (OF_LANES - 1)) || of_is_moderate(first)))) {
        const void *place = of_place(a, offset + (uint64_t)of_quotient(first, count), dtype);
        const of_smalls shifts = v_small_order() * bits;
        uint32_t words[2] = {0};
        memcpy(words, place, (size_t)(OF_LANES / count));
        if (OF_LANES * bits <= 32) return v_small_splat(words[0]) >> shifts;
#ifdef __AVX512VBMI__
        of_smalls fields;
        __asm__("vpmultishiftqb %1%{1to8%}, %2, %0"
                : "=v"(fields)
                : "m"(*(const char (*)[8])place), "v"(shifts));
        return fields;
#else
        return v_small_select(shifts < 32, v_small_splat(words[0]), v_small_splat(words[1])) >>
               (shifts & 31);
#endif
    }
#endif
    return v_small_shift_right(v_small_spread(a, offset, stride, first, count, active),
                               v_small_remainders(first, count) * bits);
}

/* The low four bits of each lane, less `zero`. */
OF_INLINE of_vec v_nibble_real(of_smalls fields, int64_t zero) {
#ifdef OF_NEST_AVX512
    of_vec reals;
    __asm__("vpermps %2, %1, %0"
            : "=v"(reals)
            : "v"(fields), "v"(v_small_real(v_small_sub(v_small_order(), v_small_splat(zero)))));
    return reals;
#else
    return v_small_real(v_small_sub(fields & 15, v_small_splat(zero)));
#endif
}

#if defined(OF_NEST_AVX512) || defined(OF_NEST_AVX2)
/* The even lanes of two vectors in a row. */
OF_INLINE of_vec v_even_lanes(of_vec a, of_vec b) {
#ifdef __clang__
    of_vec even = a;
    OF_UNROLL_VECTORS for (int lane = 0; lane < OF_LANES; lane++) even[lane] =
        2 * lane < OF_LANES ? a[2 * lane % OF_LANES] : b[2 * lane % OF_LANES];
    return even;
#else
    return __builtin_shuffle(a, b, v_lane_order() * 2);
#endif
}

/* Vector `k` of a run of `count` reals, with zeros past its end. */
OF_INLINE of_vec v_part_of_run(const of_array *a, uint64_t offset, int k, int count) {
    const of_active active = of_first_lanes((uint64_t)of_max(count - k * OF_LANES, 0));
    return v_load_some(of_place(a, offset + (uint64_t)k * OF_LANES, OF_COMPUTE), active);
}

OF_INLINE of_vec v_picked_from_run(const of_array *a, uint64_t offset, int step, int lanes) {
    const int count = (lanes - 1) * step + 1;
    const of_vec low =
        v_even_lanes(v_part_of_run(a, offset, 0, count), v_part_of_run(a, offset, 1, count));
    if (step == 2) return low;
    return v_even_lanes(
        low, v_even_lanes(v_part_of_run(a, offset, 2, count), v_part_of_run(a, offset, 3, count)));
}
#endif

/* Every second or fourth real of a row, whose elements are `stride` apart. */
OF_INLINE of_vec v_interleaved(const of_array *a, uint64_t offset, uint64_t stride, int step,
                               of_active active) {
#if defined(OF_NEST_AVX512) || defined(OF_NEST_AVX2)
    if (OF_USUALLY(stride == 1 && a->dtype == OF_COMPUTE)) {
        if (OF_USUALLY(active == OF_ALL_LANES)) return v_picked_from_run(a, offset, step, OF_LANES);
        if (active && !(active & (active + 1)))
            return v_picked_from_run(a, offset, step, __builtin_popcount(active));
    }
#endif
    return v_row(a, offset, stride * (uint64_t)step, active);
}

/* The C library would branch on the length of a short run, which is hard to predict for jagged
 * rows. So up to OF_SHORT_LINES lines are moved under masks. */
#if !defined(OF_PORTABLE) && defined(__AVX512F__)
#define OF_SHORT_LINES 3
typedef char of_line_bytes __attribute__((vector_size(64)));
#define OF_LINE_AT(place, k) (*(char (*)[64])((uintptr_t)(place) + 64 * (uintptr_t)(k)))

OF_INLINE bool of_is_short(size_t bytes) { return bytes <= 64 * OF_SHORT_LINES && bytes % 4 == 0; }

OF_INLINE uint16_t of_line_mask(size_t bytes, int k) {
    return (uint16_t)(((UINT64_C(1) << bytes / 4) - 1) >> 16 * k);
}

OF_INLINE void of_store_short(void *to, const of_line_bytes *lines, size_t bytes) {
    OF_UNROLL_VECTORS for (int k = 0; k < OF_SHORT_LINES; k++) {
        const uint16_t mask = of_line_mask(bytes, k);
        __asm__("vmovdqu32 %1, %0%{%2%}" : "+m"(OF_LINE_AT(to, k)) : "v"(lines[k]), "Yk"(mask));
    }
}
#endif

OF_INLINE void of_copy_bytes(void *to, const void *from, size_t bytes) {
#ifdef OF_SHORT_LINES
    if (of_is_short(bytes)) {
        of_line_bytes lines[OF_SHORT_LINES];
        OF_UNROLL_VECTORS for (int k = 0; k < OF_SHORT_LINES; k++) {
            const uint16_t mask = of_line_mask(bytes, k);
            __asm__("vmovdqu32 %1, %0%{%2%}%{z%}"
                    : "=v"(lines[k])
                    : "m"(OF_LINE_AT(from, k)), "Yk"(mask));
        }
        of_store_short(to, lines, bytes);
        return;
    }
#endif
    memmove(to, from, bytes);
}

OF_INLINE void of_clear_row(const of_array *a, uint64_t offset, int64_t count) {
    const size_t bytes = (size_t)count * OF_SIZE_OF(a->dtype);
#ifdef OF_SHORT_LINES
    if (of_is_short(bytes)) {
        of_store_short(of_place(a, offset, a->dtype), (of_line_bytes[OF_SHORT_LINES]){{0}}, bytes);
        return;
    }
#endif
    memset(of_place(a, offset, a->dtype), 0, bytes);
}

OF_INLINE void of_copy_row(const of_array *to, uint64_t to_offset, const of_array *from,
                           uint64_t from_offset, int64_t count) {
    of_copy_bytes(of_place(to, to_offset, to->dtype), of_place(from, from_offset, to->dtype),
                  (size_t)count * OF_SIZE_OF(to->dtype));
}
