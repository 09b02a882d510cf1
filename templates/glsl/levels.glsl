// A float tensor that is stored as quantized levels. runner/backends/vulkan/buffers/levels.py
// packs it: each run of elements that share a scale is a record of whole words. That has the scale,
// a zero point if the origin says so, both float32, and then signed levels from the lowest bit up.
//
// The tensor's row has the length of a run, and the multiplier and shift that divide by it.
#define OF_NIBBLES 1  // added to OF_LEVELS
#define OF_HAS_ZEROS 2

#define OF_READ_LEVELS(name)                                                                      \
    if (OF_ORIGIN(name) >= OF_LEVELS) {                                                           \
        const uint width = (OF_ORIGIN(name) & OF_NIBBLES) != 0 ? 4u : 8u;                         \
        const uint head = (OF_ORIGIN(name) & OF_HAS_ZEROS) != 0 ? 2u : 1u;                        \
        const uvec3 run = row_of_##name().yzw;                                                    \
        uint record, unused;                                                                      \
        umulExtended(at, run.y, record, unused);                                                  \
        record >>= run.z;                                                                         \
        const uint first = record * (head + (run.x * width + 31) / 32);                           \
        const uint bit = (at - record * run.x) * width;                                           \
        const int word = int(OF_WORD(name, first + head + bit / 32));                             \
        float value = float(bitfieldExtract(word, int(bit % 32), int(width)));                    \
        if (head == 2) value -= uintBitsToFloat(OF_WORD(name, first + 1));                        \
        value *= uintBitsToFloat(OF_WORD(name, first));                                           \
        return of_narrowed(floatBitsToUint(value), OF_DTYPE(name));                               \
    }
