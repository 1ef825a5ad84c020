#version 460
#define ELEMENT float16_t
#include "gemm/cooperative.glsl"
