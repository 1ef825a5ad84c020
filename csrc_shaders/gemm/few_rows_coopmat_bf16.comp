// A few rows times a matrix, on bf16 cooperative matrices.
#version 460
#extension GL_EXT_bfloat16 : require
#define ELEMENT bfloat16_t
#define ELEMENT_OF(word, which) uintBitsToBFloat16EXT(unpackUint2x16(word)[which])
#include "gemm/few_rows_cooperative.glsl"
