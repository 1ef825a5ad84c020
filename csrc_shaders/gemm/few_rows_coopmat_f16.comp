// A few rows times a matrix, on fp16 cooperative matrices.
#version 460
#define ELEMENT float16_t
#define ELEMENT_OF(word, which) unpackFloat2x16(word)[which]
#include "gemm/few_rows_cooperative.glsl"
