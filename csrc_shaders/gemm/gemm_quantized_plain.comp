// gemm_plain for quantized weights.
#version 460
#define QUANTIZED
#include "include/common.glsl"
#define PAIRS 0
#include "gemm/plain.glsl"
