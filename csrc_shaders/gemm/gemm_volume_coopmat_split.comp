// GEMM of an fp32 3-D image, as three products on bf16 cooperative matrices.
#version 460
#extension GL_EXT_bfloat16 : require
#define ELEMENT bfloat16_t
#define PLANES 2
#define VOLUME
#include "gemm/cooperative.glsl"
