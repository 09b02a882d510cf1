// The integer work that turns indices, masks and repeats into picks. Every number fits 31 bits.
// runner/backends/vulkan/buffers/picks.py puts the stages together.
#define OF_OPERANDS 3
#include "elements.glsl"

OF_OUTPUT(1, target)
OF_INPUT(2, source)
OF_INPUT(3, position)  // row-major, in the target

#define DIGIT 0
#define SUM 1
#define SPREAD 2
#define SEARCH 3
#define RANK 4
#define CLAIM 5
#define YIELD 6

const uint BLOCK = 16, NOWHERE = 0xffffffffu;

uint target_at(uint at) { return read_target(at).x; }
uint source_at(uint at) { return read_source(at).x; }

void main() {
    uint at[OF_OPERANDS], stride[OF_OPERANDS];
    if (!of_locate_elements(2, at, stride)) return;
    const uint stage = of_parameter(0).x, own = read_position(at[2]).x;
    const bool adds = of_parameter(0).y != 0;
    // For a table that is seen through a window: x is its start, and y its length.
    const uvec3 given = of_parameter(1).xyz;

    uint result = 0;
    if (stage == DIGIT) {  // a coordinate times a stride; `given` is (divisor, size, stride)
        uint index = source_at(at[1]);
        if (int(index) < 0) index += given.y;
        result = index / given.x % given.y * given.z;
    } else if (stage == SUM) {  // of a block
        for (uint i = 0; i < BLOCK; i++) result += source_at(at[1] + i);
    } else if (stage == SPREAD) {  // a block's running totals, backwards from its last one
        uint total = source_at(at[1]);
        for (uint i = BLOCK; i-- > 0;) {
            const uint count = target_at(at[0] + i);
            write_target(at[0] + i, uvec2(total, 0));
            total -= count;
        }
        return;
    } else if (stage == SEARCH) {  // how many running totals are at most the position
        for (uint left = given.y + 1; left > 1; left -= left / 2)
            if (source_at(at[1] + result + left / 2 - 1) <= own) result += left / 2;
    } else if (stage == RANK) {  // from a running count to the rank among those that are set
        result = source_at(at[1]) != 0 ? target_at(at[0]) - 1 : NOWHERE;
    } else if (stage == CLAIM) {  // each place learns its last pick
        const uint place = source_at(at[1]) - given.x;
        if (place < given.y) atomicMax(OF_WORD(target, at[0] + place), own);
        return;
    } else {  // YIELD: the earlier picks of a place give it up
        const uint place = target_at(at[0]) - given.x;
        if (place >= given.y || source_at(at[1] + place) == own) return;
        result = NOWHERE;
    }
    if (adds) result += target_at(at[0]);
    write_target(at[0], uvec2(result, 0));
}
