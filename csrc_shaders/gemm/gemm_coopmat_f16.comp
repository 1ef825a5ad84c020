// GEMM on fp16 cooperative matrices.
#version 460
#define ELEMENT float16_t
#include "gemm/cooperative.glsl"
