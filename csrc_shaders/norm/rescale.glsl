// Helpers for the softmax and normalisation shaders. With WHOLE, a shader computes its own statistics, and a vector
// lies along the axis or has one element. Otherwise it reads the states that reduce/reduce.comp wrote to `statistics`.
#include "reduce/walk.glsl"

#define EACH UNROLLED(i, LOADS) if (needed(i)) UNROLLED(v, VECTOR)

shared vec2 exchange[LANES == 1 ? 1 : 2 * THREADS];
int turn = 0;  // rounds alternate between the halves of `exchange`, so one barrier each is enough

// Combines `x` over `lanes` lanes that are `apart` from each other. It is a macro because some drivers do not unroll a
// loop whose bound is an argument.
#define ROUND(lanes, apart) \
  if (lanes > 1) { \
    int self = turn * THREADS + int(gl_LocalInvocationID.x); \
    int from = self - int(uint(lane) / uint(apart) % uint(lanes)) * apart * SPACING; \
    exchange[self] = x; \
    barrier(); \
    x = exchange[from]; \
    UNROLLED(i, lanes - 1) { \
      vec2 other = exchange[from + (i + 1) * apart * SPACING]; \
      x = greatest ? max(x, other) : x + other; \
    } \
    turn ^= 1; \
  }

// Returns the sum or maximum of `x` over a walk, to every lane. The whole workgroup must call it.
vec2 across_lanes(vec2 x, bool greatest) {
  ROUND(NEAR, 1)
  ROUND(FAR, NEAR)
  return x;
}

vec4 statistic(int index) { return uintBitsToFloat(load(advance(Address(statistics), index, 16), 16)); }
