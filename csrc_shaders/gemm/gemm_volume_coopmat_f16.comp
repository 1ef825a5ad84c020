// gemm_coopmat_f16 for 3-D convolutions.
#version 460
#define VOLUME
#define ELEMENT float16_t
#include "gemm/cooperative.glsl"
