// Sums of products, for the matmul family, convolution and attention.
#ifndef OF_PRODUCTS_GLSL
#define OF_PRODUCTS_GLSL

#include "indexing.glsl"
#include "parameters.glsl"
#include "maths.glsl"
#include "tensors.glsl"

layout(local_size_x = OF_GROUP_SIZE) in;

// Terms are summed in blocks of this many, so that small ones are not lost on a large total.
#define OF_BLOCK 64u

#define OF_UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); i++)

// Walks a tile of registers whose rows are `width` long, with the current row always the first.
// The body is compiled once, and yet no register is indexed by a variable.
#define OF_ROLLED(row, rows) [[dont_unroll]] for (uint row = 0; row < (rows); row++)
#define OF_DROP_ROW(tile, size, width) OF_UNROLLED(i, (size) - (width)) tile[i] = tile[i + (width)]

// The (k, line) of a tile's element that this invocation fetches in a turn. Neighbours fetch
// neighbours in memory.
uvec2 of_fetched(uint turn, uvec2 size, bool along_k) {
    const uint i = turn * OF_GROUP_SIZE + gl_LocalInvocationIndex;
    return along_k ? uvec2(i % size.x, i / size.x) : uvec2(i / size.y, i % size.y);
}

// sum + a * b. A narrow integer is left unwrapped; the of_add_term that ends each block wraps it.
of_real of_add_product(of_real sum, of_real a, of_real b) {
#if defined(OF_EMULATED)
    return of_add(sum, of_mul(a, b));
#elif OF_REAL >= OF_FLOAT32
    return fma(a, b, sum);
#else
    return of_real(of_bits(sum) + of_bits(a) * of_bits(b));
#endif
}

#endif
