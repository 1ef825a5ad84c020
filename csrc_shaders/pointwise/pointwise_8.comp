// The pointwise interpreter for bytecode of up to 8 steps.
#version 460
#define EACH_STEP(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7)
#include "pointwise/core.glsl"
