// GEMM on fp16 tiles, which halve the traffic in shared memory. It is gemm_pairs_dot with the instruction written out.
#version 460
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#include "include/common.glsl"

float dot_add(f16vec2 a, f16vec2 b, float sum) { return sum + float(a.x) * float(b.x) + float(a.y) * float(b.y); }

#define PAIRS 1
#include "gemm/plain.glsl"
