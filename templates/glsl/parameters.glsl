// A dispatch's shapes, strides and numbers, as rows of four words. runner/backends/vulkan/buffers/kernels.py
// packs them: first a row for each of the formula's numbers and flags, then the launcher's rows.
#ifndef OF_PARAMETERS_GLSL
#define OF_PARAMETERS_GLSL

#ifndef OF_UNIFORMS
#define OF_UNIFORMS 0
#endif

// Before those there is a row for each tensor, if any holds levels or lies within another's binding.
#ifndef OF_TENSOR_ROWS
#define OF_TENSOR_ROWS 0
#endif

#ifdef OF_PARAMETERS_IN_STORAGE
layout(std430, binding = 0) readonly buffer Parameters { uvec4 of_rows[]; };
#else
// As many rows as every device allows; only those in use are bound.
layout(std140, binding = 0) uniform Parameters { uvec4 of_rows[1024]; };
#endif

uvec2 of_uniform_bits(uint number) { return of_rows[OF_TENSOR_ROWS + number].xy; }
bool of_flag(uint number) { return of_rows[OF_TENSOR_ROWS + number].x != 0; }
uvec4 of_parameter(uint row) { return of_rows[OF_TENSOR_ROWS + OF_UNIFORMS + row]; }

#endif
