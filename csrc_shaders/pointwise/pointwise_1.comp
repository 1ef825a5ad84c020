// The pointwise interpreter for bytecode of 1 step.
#version 460
#define EACH_STEP(DO) DO(0)
#include "pointwise/core.glsl"
