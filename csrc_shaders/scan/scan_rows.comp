// Prefix sums along rows.
#version 460
#include "include/common.glsl"
#include "scan/common.glsl"
#include "scan/sum.glsl"
#include "scan/rows.glsl"
