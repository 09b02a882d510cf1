/* The portable conversions: an element at a time, in little code and stack. Part of convert.c. */

/* An export sets this to 0 when none of its ops makes such a tensor. */
#ifndef OF_HAS_MADE_UP_TENSORS
#define OF_HAS_MADE_UP_TENSORS 1
#endif

/* On bits, since a processor with no doubles would need a library for it. */
static int64_t truncated(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    const int exponent = (int)(bits >> 52 & 0x7ff) - 1023;
    if (exponent < 0 || bits << 1 > (uint64_t)0x7ff << 53) return 0;
    if (exponent > 62) return bits >> 63 ? INT64_MIN : INT64_MAX;
    const int64_t size = (int64_t)((bits << 11 | (uint64_t)1 << 63) >> (63 - exponent));
    return bits >> 63 ? -size : size;
}

/* Halving keeps a lost bit as the lowest, so the one rounding is that of the whole number. */
static float nearest_single(int64_t value) {
    float scale = 1;
    for (; value < INT32_MIN || value > INT32_MAX; scale += scale)
        value = (value - (value & 1)) / 2 | (value & 1);
    return (float)(int32_t)value * scale;
}

/* Bools, int64 and float64 can always be read, as numbers are. */
#define FROM(dtype) (OF_HAS(dtype) && from_dtype == (dtype))
#define TO(dtype) (OF_HAS(dtype) && to_dtype == (dtype))

#define READ_INTEGER(dtype, Type, Unsigned) \
    if (dtype != OF_INT64 && FROM(dtype)) integer = (int64_t)*(const Type *)from;
#define READ_FLOAT(dtype, name, Bits, largest) \
    if (FROM(dtype)) real = widen_##name(*(const Bits *)from);
#define WRITE_INTEGER(dtype, Type, Unsigned) \
    if (TO(dtype)) *(Unsigned *)to = (Unsigned)integer;
#define WRITE_FLOAT(dtype, name, Bits, largest) \
    if (TO(dtype)) *(Bits *)to = narrow_##name(single);

/* The two dtypes differ. */
static void convert_one(void *to, of_dtype to_dtype, const void *from, of_dtype from_dtype) {
    int64_t integer = 0;
    double real = 0;
    if (from_dtype == OF_FLOAT64) real = *(const double *)from;
    else if (from_dtype == OF_INT64) integer = *(const int64_t *)from;
    else if (from_dtype == OF_BOOL) integer = *(const uint8_t *)from != 0;
    else if (FROM(OF_FLOAT32) && OF_DTYPES != 1 << OF_FLOAT32) real = *(const float *)from;
    OF_EACH_INTEGER(READ_INTEGER)
    OF_EACH_NARROW_FLOAT(READ_FLOAT)
    OF_EACH_FLOAT8(READ_FLOAT)
    const bool is_real = of_is_float(from_dtype);
    if (TO(OF_BOOL)) {
        *(uint8_t *)to = is_real ? real != 0 : integer != 0;
    } else if (TO(OF_FLOAT64)) {
        *(double *)to = is_real ? real : (double)integer;
    } else if (of_is_float(to_dtype)) {
        const float single = is_real ? (float)real : nearest_single(integer);
        OF_EACH_NARROW_FLOAT(WRITE_FLOAT)
        OF_EACH_FLOAT8(WRITE_FLOAT)
        if (!OF_IS_IN(OF_DTYPES & (OF_SET_NARROW_FLOATS | OF_SET_FLOAT8), to_dtype))
            *(float *)to = single;
    } else {
        if (is_real) integer = truncated(real);
        OF_EACH_INTEGER(WRITE_INTEGER)
    }
}

void of_convert(void *to, of_dtype to_dtype, int64_t to_stride, const void *from,
                of_dtype from_dtype, int64_t from_stride, int64_t count) {
    const ptrdiff_t size = (ptrdiff_t)of_item_size(to_dtype);
    const ptrdiff_t from_size = (ptrdiff_t)of_item_size(from_dtype);
    if (to_dtype == from_dtype && to_stride == 1 && from_stride == 1 && count > 0) {
        memcpy(to, from, (size_t)count * (size_t)size);
        return;
    }
    for (ptrdiff_t i = 0; i < (ptrdiff_t)count; i++) {
        char *target = (char *)to + i * (ptrdiff_t)to_stride * size;
        const char *source = (const char *)from + i * (ptrdiff_t)from_stride * from_size;
        if (to_dtype != from_dtype) convert_one(target, to_dtype, source, from_dtype);
        else if (size == 4) memcpy(target, source, 4);
        else memcpy(target, source, (size_t)size);
    }
}

void of_read(void *to, of_dtype to_dtype, of_dtype through, const of_tensor *t, int64_t offset,
             int64_t stride, int64_t count) {
    float noise[OF_NOISE_RUN];
    for (ptrdiff_t i = 0; i < (ptrdiff_t)count; i++, offset += stride) {
        const bool is_made_up = OF_HAS_MADE_UP_TENSORS && t->origin == OF_POSITION;
        const uint8_t truth = is_made_up && offset <= t->key;
        const void *source = t->dtype == OF_BOOL ? (const void *)&truth : &offset;
        if (!is_made_up) {
            source = of_address(t, offset);
        } else if (t->dtype == OF_FLOAT32) {
            if (i % OF_NOISE_RUN == 0) of_make_noise(noise, t->key, t->word, offset, stride, 1);
            source = &noise[i % OF_NOISE_RUN];
        }
        union {
            int64_t integer;
            double real;
        } rounded;
        of_convert(&rounded, through, 0, source, t->dtype, 0, 1);
        of_convert((char *)to + i * (ptrdiff_t)of_item_size(to_dtype), to_dtype, 0, &rounded,
                   through, 0, 1);
    }
}
