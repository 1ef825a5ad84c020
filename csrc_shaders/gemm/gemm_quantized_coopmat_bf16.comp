// gemm_coopmat_bf16 for quantized weights.
#version 460
#extension GL_EXT_bfloat16 : require
#define QUANTIZED
#define ELEMENT bfloat16_t
#include "gemm/cooperative.glsl"
