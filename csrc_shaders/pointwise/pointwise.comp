// Runs a pointwise program. Elements are numbered in the result's memory order, and an invocation computes VECTOR
// adjacent ones. An input may be the result itself, so `restrict` is defined away.
#version 460
#define restrict
#include "include/common.glsl"
#include "pointwise/library.glsl"

layout(constant_id = 1) const int VECTOR = 1;
layout(constant_id = 2) const int TAIL_OF = 0;  // if not 0, compute only the tail left by a launch with this VECTOR

layout(push_constant) uniform Arguments {
  uint count;  // elements in the result
};

// The hook: loads, computes and stores the elements from number `inner` on.
void compute(const int inner) { keep_library(); }

void main() {
  uint first = item_index() * VECTOR + (TAIL_OF == 0 ? 0u : count & -TAIL_OF);
  if (first + VECTOR <= count) compute(int(first));
}
