// What softmax and normalisation share. With WHOLE they find their statistics themselves, and a vector lies along
// the axis or has one element. Otherwise they read the states that reduce/reduce.comp left in `statistics`.
#include "reduce/walk.glsl"

#define EACH UNROLLED(i, LOADS) UNROLLED(v, VECTOR)

shared vec2 exchange[LANES == 1 ? 1 : 2 * THREADS];
int turn = 0;  // rounds use the two halves in turn, so one barrier each is enough

// A macro, since some drivers do not unroll a loop whose bound is an argument.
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

// Gives every lane of a walk the same sum or maximum. The whole workgroup must call it.
vec2 across_lanes(vec2 x, bool greatest) {
  ROUND(NEAR, 1)
  ROUND(FAR, NEAR)
  return x;
}

vec4 statistic(int index) { return uintBitsToFloat(load(advance(Address(statistics), index, 16), 16)); }

void store_vector(int i, vec4 values[2]) {
  if (!live || !inside(i, 0)) return;
  Address to = advance(advance(Address(target), start, SIZE_OF(TO)), int(position(i, 0)) * inner, SIZE_OF(TO));
  store(to, VECTOR * SIZE_OF(TO), pack(values[0], values[1], TO));
}
