// gemm_coopmat_f16 for quantized weights.
#version 460
#define QUANTIZED
#define ELEMENT float16_t
#include "gemm/cooperative.glsl"
