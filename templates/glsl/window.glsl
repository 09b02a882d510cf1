// The whole of the window family: an invocation combines the taps of one window, in row-major
// order. The tensors are row-major, as planes of three axes. The host has clipped the windows,
// and takes one with many taps in several steps; see runner/backends/vulkan/buffers/launchers/window.py.
//
// Without OF_REAL a window's one tap is moved bit for bit.
#include "indexing.glsl"
#ifdef OF_REAL
#include "extremes.glsl"
#endif
#include "parameters.glsl"
#include "tensors.glsl"

layout(local_size_x = OF_GROUP_SIZE) in;

#define SUM 0
#define MAX 1
#define MIN 2
layout(constant_id = 1) const uint REDUCER = SUM;
layout(constant_id = 2) const bool IS_WEIGHTED = false;
layout(constant_id = 3) const bool GIVES_POSITIONS = false;
layout(constant_id = 4) const bool HAS_ORIGINS = false;

OF_OUTPUT(1, target)
OF_INPUT(2, source)
OF_INPUT(3, windows)  // first tap, count, step, its place in `numbers`

#ifdef OF_REAL
OF_INPUT(4, numbers)  // for each window, its divisor and then its weights
OF_OUTPUT(5, positions)
OF_INPUT(6, origins)  // laid out like the source: the positions that an earlier step found

of_real weight_of(uvec4 window, uint k) {
    return IS_WEIGHTED ? load_numbers(window.w + 1 + k) : of_real(1);
}

#if OF_REAL >= OF_FLOAT32
of_real divided(of_real sum, uvec4 x, uvec4 y, uvec4 z) {
    return of_div(sum, of_mul(of_mul(load_numbers(z.w), load_numbers(y.w)), load_numbers(x.w)));
}
#else
// Divisors are int64 whatever the dtype, so one may be larger than any sum.
of_real over(of_real sum, uvec4 window) {
    const uvec2 words = read_numbers(window.w);
#if OF_BITS == 64
    return of_divide(sum, of_real_of(words));
#else
    return int(words.y) == int(words.x) >> 31 ? of_divide(sum, int(words.x)) : 0;
#endif
}

// The divisors' product could overflow, and truncating three times gives the same.
of_real divided(of_real sum, uvec4 x, uvec4 y, uvec4 z) { return over(over(over(sum, z), y), x); }
#endif
#endif

void main() {
    const uvec4 box = of_parameter(0);  // the extents of one plane of results, and the planes
    const uvec4 target_strides = of_parameter(1), source_strides = of_parameter(2);
    const uvec4 starts = of_parameter(3);  // of the target, the source, positions and origins

    const uint index = of_invocation_index(OF_GROUP_SIZE), area = box.x * box.y * box.z;
    const uint plane = index / area;
    if (plane >= box.w) return;
    const of_position place = of_position_of(index - plane * area, box.xyz);
    const uint to = plane * target_strides.w + of_offset_of(place, target_strides.xyz);
    const uint from = plane * source_strides.w;
    const uvec3 entries = uvec3(place) + uvec3(0, box.x, box.x + box.y);
    const uvec4 x = OF_QUAD(windows, entries.x), y = OF_QUAD(windows, entries.y);
    const uvec4 z = OF_QUAD(windows, entries.z);

#ifndef OF_REAL
    uvec2 bits = uvec2(0);
    if (x.y * y.y * z.y != 0)
        bits = read_source(starts.y + from + z.x * source_strides.z + y.x * source_strides.y + x.x);
    write_target(starts.x + to, bits);
#else
    of_real sum = of_real(0);
    of_extreme best = of_no_extreme(REDUCER == MAX);
    for (uint k = 0; k < z.y; k++) {
        for (uint j = 0; j < y.y; j++) {
            const of_real across = weight_of(z, k), down = weight_of(y, j);
            if (IS_WEIGHTED && !(of_nonzero(across) && of_nonzero(down))) continue;
            const uint line = (z.x + k * z.z) * source_strides.z + (y.x + j * y.z) * source_strides.y;
            for (uint i = 0; i < x.y; i++) {
                uint position = line + x.x + i * x.z;
                const of_real tap = load_source(starts.y + from + position);
                if (REDUCER != SUM) {
                    if (HAS_ORIGINS) position = read_origins(starts.w + from + position).x;
                    best = of_better(best, of_extreme(tap, position), REDUCER == MAX, true);
                } else if (!IS_WEIGHTED) {
                    sum = of_add_term(sum, tap);
                } else if (of_nonzero(weight_of(x, i))) {
                    sum = of_add_term(sum, of_mul(of_mul(of_mul(across, down), weight_of(x, i)), tap));
                }
            }
        }
    }
    if (REDUCER == SUM && x.y * y.y * z.y != 0) sum = divided(sum, x, y, z);
    store_target(starts.x + to, REDUCER == SUM ? sum : best.value);
    if (GIVES_POSITIONS)
        write_positions(starts.z + to, uvec2(best.position == OF_NOWHERE ? 0u : best.position, 0));
#endif
}
