// GEMM on bf16 cooperative matrices.
#version 460
#extension GL_EXT_bfloat16 : require
#define ELEMENT bfloat16_t
#include "gemm/cooperative.glsl"
