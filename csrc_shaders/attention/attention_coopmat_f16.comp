#version 460
#define ELEMENT float16_t
#include "attention/cooperative.glsl"
