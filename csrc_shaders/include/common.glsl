// The preamble that every shader includes first. The PORTABLE build uses only 32-bit types.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#if !PORTABLE
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#endif

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const int THREADS = 128;

#define UNROLLED(i, count) [[unroll]] for (int i = 0; i < (count); i++)

// Use this on specialization constants, and never a signed `%`. MoltenVK turns that into a function call, which Metal
// does not accept as the value of a constant.
#define IS_MULTIPLE(n, of) ((n) / (of) * (of) == (n))

#include "include/index.glsl"
#include "include/memory.glsl"
#include "include/types.glsl"
