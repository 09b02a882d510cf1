// Conversion between any two dtypes, with the results of templates/c/runtime/convert.c.
//
// An element is its bits in a uvec2, low word first. All of this is 32-bit integer arithmetic, so
// it needs no device feature and depends on no rounding or denormal mode. Dtypes are
// specialisation constants, so a pipeline keeps only the path that it takes.
#ifndef OF_DTYPES_GLSL
#define OF_DTYPES_GLSL

/* Generated from core/dtypes.py by `make generate`. Do not edit. */
#define OF_BOOL 0
#define OF_UINT8 1
#define OF_INT8 2
#define OF_INT16 3
#define OF_INT32 4
#define OF_INT64 5
#define OF_FLOAT16 6
#define OF_BFLOAT16 7
#define OF_FLOAT32 8
#define OF_FLOAT64 9
#define OF_COMPLEX64 10
#define OF_COMPLEX128 11
#define OF_FLOAT8_E4M3FN 12
#define OF_FLOAT8_E5M2 13
#define OF_DTYPE_COUNT 14

/* Sets of dtypes, a bit each, for OF_IS_IN. */
#define OF_SET_UNSIGNED 0x2
#define OF_SET_SIGNED 0x3c
#define OF_SET_FLOATS 0x3c0
#define OF_SET_NARROW_FLOATS 0xc0
#define OF_SET_COMPLEX 0xc00
#define OF_SET_FLOAT8 0x3000
#define OF_SET_NOT_IN_NUMPY 0x3080

/* Two bits for each dtype but the complex ones: log2 of its size in bytes. */
#define OF_LOG_SIZES 0xe5e40u

/* X(dtype, name, C type of its bits, largest value). Arithmetic is in float32. */
#define OF_EACH_NARROW_FLOAT(X) \
    X(OF_FLOAT16, float16, uint16_t, 65504.0) \
    X(OF_BFLOAT16, bfloat16, uint16_t, 3.3895313892515355e+38)
#define OF_EACH_FLOAT8(X) \
    X(OF_FLOAT8_E4M3FN, float8_e4m3fn, uint8_t, 448.0) \
    X(OF_FLOAT8_E5M2, float8_e5m2, uint8_t, 57344.0)
/* End of the generated part. */

#define OF_IS_IN(set, dtype) (((set) >> (dtype) & 1) != 0)
#define OF_SIZE_OF(dtype) (1u << (OF_LOG_SIZES >> 2 * (dtype) & 3u))

uvec2 of_negate64(uvec2 a) { return uvec2(-a.x, ~a.y + uint(a.x == 0)); }

// Shifts are by 0 to 63. The two-step ones avoid a shift by 32, which is undefined.
uvec2 of_shift_left64(uvec2 a, int n) {
    return n >= 32 ? uvec2(0, a.x << (n & 31)) : uvec2(a.x << n, a.y << n | a.x >> 1 >> (31 - n));
}

uvec2 of_shift_right64(uvec2 a, int n) {
    return n >= 32 ? uvec2(a.y >> (n & 31), 0) : uvec2(a.x >> n | a.y << 1 << (31 - n), a.y >> n);
}

// Drops 1 to 31 low bits, rounding to nearest even.
uint of_round_off(uint bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1u)) >> dropped;
}

uint of_widen_float16(uint bits) {
    const uint rest = bits & 0x7fffu;
    const uint normal = (rest << 13) + ((rest >= 0x7c00 ? 255u - 31u : 127u - 15u) << 23);
    const uint denormal = floatBitsToUint(float(rest) * (1.0 / 16777216.0));
    return (bits & 0x8000u) << 16 | (rest < 0x400 ? denormal : normal);
}

uint of_narrow_float16(uint bits) {
    const uint rest = bits & 0x7fffffffu;
    const int exponent = int(rest >> 23) - 112;
    const uint rounded = exponent > 0
        ? of_round_off(rest - (112u << 23), 13)
        : of_round_off(rest & 0x7fffffu | 0x800000u, min(14 - exponent, 31));
    return bits >> 16 & 0x8000u | (rest > 0x7f800000 ? 0x7e00u : min(rounded, 0x7c00u));
}

uint of_widen_bfloat16(uint bits) { return bits << 16; }

uint of_narrow_bfloat16(uint bits) {
    return (bits & 0x7fffffffu) > 0x7f800000 ? 0x7fc0u : of_round_off(bits, 16);
}

// Only a shader that meets float8 has its code, since a driver may inline every path.
#ifdef OF_HAS_FLOAT8
uint of_widen_float8_e5m2(uint bits) { return of_widen_float16(bits << 8); }

uint of_widen_float8_e4m3fn(uint bits) {
    const uint rest = bits & 0x7fu;
    const uint normal = rest == 0x7f ? 0x7ff00000u : (rest << 20) + (120u << 23);
    const uint denormal = floatBitsToUint(float(rest) * (1.0 / 512.0));
    return (bits & 0x80u) << 24 | (rest < 8 ? denormal : normal);
}

// With so many bits of `fraction`. Whatever is too large becomes `top`.
uint of_narrow_float8(uint bits, int fraction, uint top) {
    const uint rest = bits & 0x7fffffffu;
    const int rebias = 128 - (1 << (6 - fraction)), exponent = int(rest >> 23) - rebias;
    const uint rounded = exponent > 0
        ? of_round_off(rest - (uint(rebias) << 23), 23 - fraction)
        : of_round_off(rest & 0x7fffffu | 0x800000u, min(24 - fraction - exponent, 31));
    return bits >> 24 & 0x80u | (rest > 0x7f800000 ? 0x7fu : min(rounded, top));
}

uint of_narrow_float8_e4m3fn(uint bits) { return of_narrow_float8(bits, 3, 0x7eu); }
uint of_narrow_float8_e5m2(uint bits) { return of_narrow_float8(bits, 2, 0x7cu); }
#define OF_EACH_STORAGE_FLOAT(X) OF_EACH_NARROW_FLOAT(X) OF_EACH_FLOAT8(X)
#else
#define OF_EACH_STORAGE_FLOAT(X) OF_EACH_NARROW_FLOAT(X)
#endif

// Any value, exactly: digits * 2^(exponent - 63). The top bit of `digits` is set unless it is 0.
struct of_parts {
    uint sign;  // in the top bit
    int exponent;
    uvec2 digits;
};
#define OF_INFINITE 2048  // the exponent of infinities and NaNs

of_parts of_normalised(uint sign, uvec2 whole, int power) {
    const int top = whole.y != 0 ? 32 + findMSB(whole.y) : max(findMSB(whole.x), 0);
    return of_parts(sign & 0x80000000u, power + top, of_shift_left64(whole, 63 - top));
}

of_parts of_parts_of_float(uvec2 bits, bool is_float64) {
    const uint high = is_float64 ? bits.y : bits.x;
    const int point = is_float64 ? 20 : 23, bias = is_float64 ? 1023 : 127;
    const int biased = int((high & 0x7fffffffu) >> point);
    const uint leading = high & ((1u << point) - 1) | uint(biased != 0) << point;
    const uvec2 whole = is_float64 ? uvec2(bits.x, leading) : uvec2(leading, 0);
    of_parts parts = of_normalised(high, whole, max(biased, 1) - bias - (is_float64 ? 52 : 23));
    if (biased == 2 * bias + 1) parts.exponent = OF_INFINITE;
    return parts;
}

bool of_is_nan(of_parts parts) {
    return parts.exponent == OF_INFINITE && parts.digits != uvec2(0, 0x80000000u);
}

uint of_float32_of(of_parts parts) {
    const int biased = parts.exponent + 127;
    if (parts.digits.y == 0) return parts.sign;
    if (of_is_nan(parts)) return parts.sign | 0x7fc00000u | parts.digits.y >> 8;
    if (biased >= 255) return parts.sign | 0x7f800000u;
    const uint kept = parts.digits.y >> 2 | uint((parts.digits.y << 30 | parts.digits.x) != 0);
    const uint rounded = of_round_off(kept, clamp(7 - biased, 6, 31));
    return parts.sign | rounded + (uint(max(biased - 1, 0)) << 23);
}

// No other dtype holds a value that overflows float64 or is denormal in it.
uvec2 of_float64_of(of_parts parts) {
    if (parts.digits.y == 0) return uvec2(0, parts.sign);
    uvec2 bits = of_shift_right64(parts.digits, 11);
    uint carry;
    bits.x = uaddCarry(bits.x, uint((parts.digits.x & 0x7ffu) + (bits.x & 1u) > 0x400), carry);
    bits.y += carry + (uint(min(parts.exponent, 1024) + 1022) << 20);
    return uvec2(bits.x, parts.sign | bits.y | (of_is_nan(parts) ? 0x80000u : 0u));
}

// Truncates and saturates; NaN gives 0.
uvec2 of_int64_of(of_parts parts) {
    if (parts.exponent < 0 || of_is_nan(parts)) return uvec2(0);
    if (parts.exponent >= 63) return parts.sign != 0 ? uvec2(0, 1u << 31) : ~uvec2(0, 1u << 31);
    const uvec2 size = of_shift_right64(parts.digits, 63 - parts.exponent);
    return parts.sign != 0 ? of_negate64(size) : size;
}

uvec2 of_widened_integer(uvec2 bits, uint from) {
    const int spare = 32 - 8 * int(min(OF_SIZE_OF(from), 4u));
    const uint top = bits.x << spare;
    int whole = OF_IS_IN(OF_SET_SIGNED, from) ? int(top) >> spare : int(top >> spare);
    whole = from == OF_BOOL ? min(whole, 1) : whole;
    return uvec2(whole, from == OF_INT64 ? bits.y : uint(whole >> 31));
}

#define OF_WIDEN(dtype, name, Bits, largest) from == dtype ? of_widen_##name(bits) :
#define OF_NARROW(dtype, name, Bits, largest) to == dtype ? of_narrow_##name(single) :

// A narrow float becomes a float32; the low word of a wider one stays as it is.
uint of_widened_float(uint bits, uint from) { return OF_EACH_STORAGE_FLOAT(OF_WIDEN) bits; }
uvec2 of_narrowed(uint single, uint to) { return uvec2(OF_EACH_STORAGE_FLOAT(OF_NARROW) single, 0); }

// Bits above the dtype's size are ignored in the argument, and arbitrary in the result.
uvec2 of_convert(uvec2 bits, uint from, uint to) {
    if (from == to && from != OF_BOOL) return bits;
    const bool from_float = OF_IS_IN(OF_SET_FLOATS | OF_SET_FLOAT8, from);
    const bool to_float = OF_IS_IN(OF_SET_FLOATS | OF_SET_FLOAT8, to);
    bits = from_float ? uvec2(of_widened_float(bits.x, from), bits.y) : of_widened_integer(bits, from);
    if (to == OF_BOOL) {
        const uint high = from == OF_FLOAT64 ? bits.y << 1 : from_float ? 0u : bits.y;
        const uint low = from_float && from != OF_FLOAT64 ? bits.x << 1 : bits.x;
        return uvec2((high | low) != 0, 0);
    }
    if (!from_float && !to_float) return bits;

    const of_parts parts = from_float
        ? of_parts_of_float(bits, from == OF_FLOAT64)
        : of_normalised(bits.y, int(bits.y) < 0 ? of_negate64(bits) : bits, 0);
    if (!to_float) return of_int64_of(parts);
    if (to == OF_FLOAT64) return of_float64_of(parts);

    if (!from_float && OF_SIZE_OF(from) < 4) bits.x = floatBitsToUint(float(int(bits.x)));
    else if (!from_float || from == OF_FLOAT64) bits.x = of_float32_of(parts);
    return of_narrowed(bits.x, to);
}

// of_convert, between two of the dtypes that the dispatch has: its tensors' and OF_COMPUTE. A driver
// may inline every path before it drops any, so the host says when the dtypes are of one kind.
#if !defined(OF_ONE_KIND)
#define of_convert_bound of_convert
#elif OF_ONE_KIND == OF_FLOAT64
#define of_convert_bound(bits, from, to) (bits)
#elif OF_ONE_KIND == OF_FLOAT32  // and the narrower floats, and bool
uvec2 of_convert_bound(uvec2 bits, uint from, uint to) {
    if (from == to && from != OF_BOOL) return bits;
    uint single = of_widened_float(bits.x, from);
    if (from == OF_BOOL) single = floatBitsToUint(float((bits.x & 0xffu) != 0));
    return to == OF_BOOL ? uvec2(single << 1 != 0, 0) : of_narrowed(single, to);
}
#else  // the integers and bool
uvec2 of_convert_bound(uvec2 bits, uint from, uint to) {
    const uvec2 wide = of_widened_integer(bits, from);
    return to == OF_BOOL ? uvec2((wide.x | wide.y) != 0, 0) : wide;
}
#endif

#endif
