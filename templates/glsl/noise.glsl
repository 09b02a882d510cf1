// The stream behind the random ops: Threefry-2x32 with 20 rounds, the same bits on every backend.
#ifndef OF_NOISE_GLSL
#define OF_NOISE_GLSL

uvec2 of_mix(uvec2 x, int turn) {
    const uint sum = x.x + x.y;
    return uvec2(sum, (x.y << turn | x.y >> 32 - turn) ^ sum);
}

uvec2 of_four_rounds(uvec2 x, ivec4 turns) {
    return of_mix(of_mix(of_mix(of_mix(x, turns.x), turns.y), turns.z), turns.w);
}

uvec2 of_threefry(uvec2 key, uvec2 counter) {
    const ivec4 odd = ivec4(13, 15, 26, 6), even = ivec4(17, 29, 16, 24);
    const uint parity = key.x ^ key.y ^ 0x1bd11bdau;
    uvec2 x = of_four_rounds(counter + key, odd) + uvec2(key.y, parity + 1);
    x = of_four_rounds(x, even) + uvec2(parity, key.x + 2);
    x = of_four_rounds(x, odd) + uvec2(key.x, key.y + 3);
    x = of_four_rounds(x, even) + uvec2(key.y, parity + 4);
    return of_four_rounds(x, odd) + uvec2(parity, key.x + 5);
}

// The bits of a float32 in [0, 1), for the element `at` places after the 64-bit offset `first`.
uint of_noise(uvec2 key, uvec2 first, uint at, bool is_second_word) {
    const uint low = first.x + at;
    const uvec2 words = of_threefry(key, uvec2(low, first.y + uint(low < at)));
    return floatBitsToUint(float((is_second_word ? words.y : words.x) >> 8) * (1.0 / 16777216.0));
}

#endif
