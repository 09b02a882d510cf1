// The whole of the gather family: target[p] = source[p, with one dim replaced by picks[p]].
// Routines that index use it too. With PLACES it is the target whose dim is replaced.
#define OF_OPERANDS 3
#include "elements.glsl"

OF_OUTPUT(1, target)
OF_INPUT(2, source)
OF_INPUT(3, picks)

void main() {
    uint at[OF_OPERANDS], stride[OF_OPERANDS];
    if (!of_locate_elements(1, at, stride)) return;
    // A tensor too large to bind is seen through one window of the dim at a time.
    const uvec3 window = of_parameter(0).xyz;  // its start, its length, the dim's stride
    const uint pick = of_convert(read_picks(at[2]), OF_DTYPE(picks), OF_INT32).x - window.x;
    if (pick >= window.y) return;  // it is in another window, or a routine's pick of nowhere
#ifdef PLACES
    at[0] += pick * window.z;
#else
    at[1] += pick * window.z;
#endif
    of_quad quad = read4_source(at[1], stride[1]);
    if (OF_DTYPE(source) != OF_DTYPE(target))
        OF_EACH_LANE(i, OF_WIDTH) quad[i] = of_convert(quad[i], OF_DTYPE(source), OF_DTYPE(target));
    write4_target(at[0], quad);
}
