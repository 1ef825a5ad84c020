// GEMM on fp16 tiles, with an instruction that multiplies two pairs and adds both products to an fp32 sum.
#version 460
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_EXT_spirv_intrinsics : require
#include "include/common.glsl"

// OpFDot2MixAcc32VALVE, and its capability DotProductFloat16AccFloat32VALVE.
spirv_instruction(extensions = ["SPV_VALVE_mixed_float_dot_product"], capabilities = [6912], id = 6916)
float dot_add(f16vec2 a, f16vec2 b, float sum);

#define PAIRS 1
#include "gemm/plain.glsl"
