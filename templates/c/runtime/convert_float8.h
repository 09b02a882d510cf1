/* Conversions from and to float8. Each passes through dense float32, as PyTorch's does, and so
 * runs in vectors whatever the other dtype and the strides. Part of convert.c. */

#define RUN(function)                                                                \
    for (; done + GROUP <= count; done += GROUP)                                     \
        for (int i = 0; i < GROUP; i++) (to + done)[i] = function((from + done)[i]); \
    for (; done < count; done++) to[done] = function(from[done])

#define WIDEN_RUN(each, name, Bits, largest) \
    case each: RUN(widen_##name); break;
#define NARROW_RUN(each, name, Bits, largest) \
    case each: RUN(narrow_##name); break;

static void widen_run(float *restrict to, const uint8_t *restrict from, of_dtype dtype,
                      int64_t count) {
    int64_t done = 0;
    switch (dtype) { OF_EACH_FLOAT8(WIDEN_RUN) }
}

static void narrow_run(uint8_t *restrict to, of_dtype dtype, const float *restrict from,
                       int64_t count) {
    int64_t done = 0;
    switch (dtype) { OF_EACH_FLOAT8(NARROW_RUN) }
}

static void convert_float8(char *to, of_dtype to_dtype, int64_t to_stride, const char *from,
                           of_dtype from_dtype, int64_t from_stride, int64_t count) {
    const bool is_from_floats = from_dtype == OF_FLOAT32 && from_stride == 1;
    const bool is_to_floats = to_dtype == OF_FLOAT32 && to_stride == 1;
    float spare[BLOCK];
    char bytes[BLOCK];
    for (int64_t done = 0; done < count; done += BLOCK) {
        const int64_t n = of_min(BLOCK, count - done);
        char *target = to + done * to_stride * of_item_size(to_dtype);
        const char *source = from + done * from_stride * of_item_size(from_dtype);
        if (of_is_float8(from_dtype)) {
            if (from_stride != 1) move(bytes, 1, source, from_stride, 1, n), source = bytes;
            widen_run(is_to_floats ? (float *)target : spare, (const uint8_t *)source, from_dtype,
                      n);
        } else if (!is_from_floats) {
            of_convert(spare, OF_FLOAT32, 1, source, from_dtype, from_stride, n);
        }
        if (of_is_float8(to_dtype)) {
            const float *singles = is_from_floats ? (const float *)source : spare;
            narrow_run((uint8_t *)(to_stride == 1 ? target : bytes), to_dtype, singles, n);
            if (to_stride != 1) move(target, to_stride, bytes, 1, 1, n);
        } else if (!is_to_floats) {
            of_convert(target, to_dtype, to_stride, spare, OF_FLOAT32, 1, n);
        }
    }
}
