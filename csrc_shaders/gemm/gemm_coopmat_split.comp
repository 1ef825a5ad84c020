// GEMM of fp32 operands, as three products on bf16 cooperative matrices.
#version 460
#extension GL_EXT_bfloat16 : require
#define ELEMENT bfloat16_t
#define PLANES 2
#include "gemm/cooperative.glsl"
