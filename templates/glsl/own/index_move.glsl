// Moves bits between picked places of one tensor and the elements of another:
// target[p] = source[p + picks[p] steps] or, with PLACES, target[p + picks[p] steps] = source[p].
#define OF_OPERANDS 3
#include "elements.glsl"

OF_OUTPUT(1, target)
OF_INPUT(2, source)
OF_INPUT(3, picks)

void main() {
    uint at[OF_OPERANDS], stride[OF_OPERANDS];
    if (!of_locate_elements(1, at, stride)) return;
    const uvec3 window = of_parameter(0).xyz;  // of the places: its start, its length, the step
    const uint pick = read_picks(at[2]).x - window.x;
    if (pick >= window.y) return;  // it is in another window, or NOWHERE
#ifdef PLACES
    at[0] += pick * window.z;
#else
    at[1] += pick * window.z;
#endif
    write4_target(at[0], read4_source(at[1], stride[1]));
}
