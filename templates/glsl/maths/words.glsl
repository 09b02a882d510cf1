// Unsigned 64-bit arithmetic on pairs of words, the low one first. None of it loops.

uvec2 of_add64(uvec2 a, uvec2 b) {
    const uint low = a.x + b.x;
    return uvec2(low, a.y + b.y + uint(low < a.x));
}
uvec2 of_sub64(uvec2 a, uvec2 b) { return uvec2(a.x - b.x, a.y - b.y - uint(a.x < b.x)); }
bool of_below64(uvec2 a, uvec2 b) { return a.y == b.y ? a.x < b.x : a.y < b.y; }

uvec2 of_product32(uint a, uint b) {
    uint high, low;
    umulExtended(a, b, high, low);
    return uvec2(low, high);
}
uvec2 of_mul64(uvec2 a, uvec2 b) { return of_product32(a.x, b.x) + uvec2(0, a.x * b.y + a.y * b.x); }

// Less than a / b, by under 2^-17 of it, however the device rounds and divides.
float of_rough_quotient(uvec2 a, uvec2 b) {
    const vec2 both = vec2(a.y, b.y) * 4294967296.0 + vec2(a.x, b.x);
    return both.x / both.y * (1.0 - 1.0 / 262144.0);
}

void of_take_away(inout uvec2 quotient, inout uvec2 rest, uvec2 times, uvec2 divisor) {
    quotient = of_add64(quotient, times);
    rest = of_sub64(rest, of_mul64(times, divisor));
}

// For a divisor that is not 0. Each estimate gains 17 bits, and the four leave at most 1 missing.
uvec2 of_divide64(uvec2 rest, uvec2 divisor) {
    uvec2 quotient = uvec2(0);
#define OF_ESTIMATE                                                                               \
    of_take_away(quotient, rest, of_int64_of(of_parts_of_float(                                   \
        uvec2(floatBitsToUint(of_rough_quotient(rest, divisor)), 0), false)), divisor);
    OF_ESTIMATE OF_ESTIMATE OF_ESTIMATE OF_ESTIMATE
#undef OF_ESTIMATE
    return of_add64(quotient, uvec2(!of_below64(rest, divisor), 0));
}
