// gemm_coopmat_bf16 for 3-D convolutions.
#version 460
#define VOLUME
#extension GL_EXT_bfloat16 : require
#define ELEMENT bfloat16_t
#include "gemm/cooperative.glsl"
