// The whole of the scatter family: target[p, with one dim replaced by picks[p]] = source[p]. When
// there is an OF_REAL, the two are combined instead.
//
// Only the elements of one line along that dim can collide. A line belongs to a power of two of
// lanes, which take a tile of it at a time; of those that pick one place, the first does the work
// of all, in their order. So the result is that of a plain loop, and needs no atomics.
#define OF_OPERANDS 3
#define OF_READ_WRITE coherent
#include "indexing.glsl"
#ifdef OF_REAL
#include "maths.glsl"
#endif
#include "tensors.glsl"

layout(local_size_x = OF_GROUP_SIZE) in;

OF_OUTPUT(1, target)
OF_INPUT(2, source)
OF_INPUT(3, picks)

const uint NOWHERE = 0xffffffffu;
shared uint places[OF_GROUP_SIZE];
shared uvec2 values[OF_GROUP_SIZE];

#ifdef OF_REAL
// The ways are numbered as in core/plan.py.
of_real combined(of_real old, of_real update) {
    const uint way = of_parameter(1).w;
    if (way == 2) return of_mul(old, update);
    return way == 3 ? of_max(old, update) : way == 4 ? of_min(old, update) : of_add(old, update);
}
#endif

// For the lane at `local`, among the lanes from `first` up to `end`.
void settle(uint at, uint first, uint local, uint end) {
    const uint place = places[local];
    for (uint other = first; other < local; other++)
        if (places[other] == place) return;
#ifdef OF_REAL
    of_real total = load_target(at);
    for (uint other = local; other < end; other++)
        if (places[other] == place) total = combined(total, decode_source(values[other]));
    store_target(at, total);
#else
    uint last = local;
    for (uint other = local + 1; other < end; other++)
        if (places[other] == place) last = other;
    const bool converts = OF_DTYPE(source) != OF_DTYPE(target);
    write_target(at, converts ? of_convert(values[last], OF_DTYPE(source), OF_DTYPE(target)) : values[last]);
#endif
}

void main() {
    // The dispatch sees one stretch of each line, and one window of the target's dim.
    const uvec4 stretch = of_parameter(0);  // its length, the strides of source and picks, lanes
    const uvec3 window = of_parameter(1).xyz;  // its start, its length, the dim's stride
    const of_nest lines = of_nest_at(2);
    const uint local = gl_LocalInvocationIndex, lanes = stretch.w, lane = local & (lanes - 1);
    const uint line = of_invocation_index(OF_GROUP_SIZE) >> findMSB(lanes);
    uint at[OF_OPERANDS];
    of_locate(lines, min(line, lines.count - 1), at);

    for (uint tile = 0; tile < stretch.x; tile += lanes) {
        const uint i = tile + lane;
        uint place = NOWHERE;
        if (line < lines.count && i < stretch.x) {
            const uvec2 pick = read_picks(at[2] + i * stretch.z);
            place = of_convert(pick, OF_DTYPE(picks), OF_INT32).x - window.x;
            values[local] = read_source(at[1] + i * stretch.y);
        }
        places[local] = place;
        barrier();
        if (place < window.y) settle(at[0] + place * window.z, local - lane, local, local - lane + lanes);
        groupMemoryBarrier();
        barrier();
    }
}
