// gemm_plain for 3-D convolutions.
#version 460
#define VOLUME
#include "include/common.glsl"
#define PAIRS 0
#include "gemm/plain.glsl"
