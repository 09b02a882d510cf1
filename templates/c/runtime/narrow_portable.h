/* Part of narrow.h, where a vector is one float. */

OF_INLINE float v_load_int32(const of_int32 *from) {
    int32_t whole;
    memcpy(&whole, from, sizeof whole); /* sums of levels lie in an array of floats */
    return (float)whole;
}
OF_INLINE float v_load_int8(const of_int8 *from) { return *from; }
OF_INLINE float v_load_uint8(const of_uint8 *from) { return *from; }

OF_INLINE float v_load_bfloat16(const of_bfloat16 *from) {
    const uint32_t bits = (uint32_t)*from << 16;
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

OF_INLINE float v_load_float16(const of_float16 *from) {
    const uint32_t size = *from & 0x7fffu;
    uint32_t bits = size << 13;
    float x;
    if (size >= 0x7c00) bits |= 0x7f800000;
    else if (size >= 0x400) bits += (127 - 15) << 23;
    memcpy(&x, &bits, sizeof x);
    if (size < 0x400) x = (float)size * 0x1p-24f;
    return *from >> 15 ? -x : x;
}

/* These two round to the nearest even, and take only values within the dtype's range. */
OF_INLINE void v_store_int8(of_int8 *to, float x) { *to = (of_int8)rintf(x); }
OF_INLINE void v_store_uint8(of_uint8 *to, float x) { *to = (of_uint8)rintf(x); }

OF_INLINE void v_store_bfloat16(of_bfloat16 *to, float x) {
    of_convert(to, OF_BFLOAT16, 1, &x, OF_FLOAT32, 1, 1);
}
OF_INLINE void v_store_float16(of_float16 *to, float x) {
    of_convert(to, OF_FLOAT16, 1, &x, OF_FLOAT32, 1, 1);
}

/* What a store and a load would give, as in the vector code. */
OF_INLINE int32_t narrow_wrapped(float x) {
    return fabsf(x) < 0x1p31f ? (int32_t)x : -(x >= 0x1p63f);
}
OF_INLINE float v_round_to_uint8(float x) { return (float)(narrow_wrapped(x) & 255); }
OF_INLINE float v_round_to_int8(float x) {
    return (float)(((narrow_wrapped(x) & 255) ^ 128) - 128);
}
