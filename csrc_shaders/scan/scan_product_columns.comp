// Prefix products down columns.
#version 460
#include "include/common.glsl"
#include "scan/common.glsl"
#include "scan/product.glsl"
#include "scan/columns.glsl"
