// The pointwise interpreter for bytecode of up to 3 steps.
#version 460
#define EACH_STEP(DO) DO(0) DO(1) DO(2)
#include "pointwise/core.glsl"
