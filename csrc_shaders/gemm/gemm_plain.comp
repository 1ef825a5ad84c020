// GEMM on fp32 tiles, for any floating type.
#version 460
#include "include/common.glsl"
#define PAIRS 0
#include "gemm/plain.glsl"
