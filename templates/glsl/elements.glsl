// For shaders in which an invocation makes one element, or OF_WIDTH neighbours, of a loop nest.
#ifndef OF_ELEMENTS_GLSL
#define OF_ELEMENTS_GLSL

#include "indexing.glsl"
#include "tensors.glsl"

layout(local_size_x = OF_GROUP_SIZE) in;
layout(constant_id = 1) const uint OF_WIDTH = 1;  // or 4

// Each operand's first offset, and the stride between its lanes. False for a spare invocation.
bool of_locate_elements(uint row, out uint at[OF_OPERANDS], out uint stride[OF_OPERANDS]) {
    const of_nest nest = of_nest_at(row);
    const uint index = of_invocation_index(OF_GROUP_SIZE);
    if (index >= nest.count) return false;
    of_locate(nest, index, at);
    OF_EACH_OPERAND(k) stride[k] = int(nest.strides[k].x) >> findMSB(OF_WIDTH);
    return true;
}

#endif
