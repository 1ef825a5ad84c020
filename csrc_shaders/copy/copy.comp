// Strided copy, with a cast between any two types that shaders compute in.
#version 460
#include "include/common.glsl"
#include "include/convert.glsl"
#define CAST convert
#include "copy/copy.glsl"
