// An invocation adds up a short chain of elements. runner/backends/vulkan/buffers/chains.py builds long sums and
// running sums from these.
#ifndef OF_CHAINS_GLSL
#define OF_CHAINS_GLSL

#define OF_OPERANDS 3
#include "indexing.glsl"
#include "maths.glsl"
#include "elements.glsl"

OF_OUTPUT(1, result)
OF_INPUT(2, terms)
OF_INPUT(3, other)  // one element for each chain, for the last three kinds

#define TOTAL 0
#define RUNNING 1
#define CONTINUED 2   // running sums that start from `other`
#define DEVIATIONS 3  // the total of the squared differences from `other`
#define OFFSETS 4     // the total of the differences themselves

#ifdef MULTIPLIES  // the first three kinds then make products
#define NOTHING of_real(1)
#define with_term of_mul
#define joined of_mul
#else
#define NOTHING of_real(0)
#define with_term of_add_term
#define joined of_add
#endif

void main() {
    const uvec4 chain = of_parameter(0);  // its kind, its length, the steps of `result` and `terms`
    uint at[OF_OPERANDS], lane_stride[OF_OPERANDS];
    if (!of_locate_elements(1, at, lane_stride)) return;
    const uint kind = chain.x;
    const bool is_running = kind == RUNNING || kind == CONTINUED;
    const of_real other = kind >= CONTINUED ? load_other(at[2]) : NOTHING;
    of_real sum = NOTHING;
    for (uint i = 0; i < chain.y; i++) {
        of_real term = load_terms(at[1] + i * chain.w);
        if (kind >= DEVIATIONS) term = of_sub(term, other);
        if (kind == DEVIATIONS) term = of_mul(term, term);
        sum = with_term(sum, term);
        if (is_running) store_result(at[0] + i * chain.z, joined(other, sum));
    }
    if (!is_running) store_result(at[0], sum);
}

#endif
