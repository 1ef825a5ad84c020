// One pass of a reduction over the middle axis of a dense (outer, length, inner), divided as in walk.glsl.
// It reads elements, or the 16-byte states (partial results) of an earlier pass. It writes a dense (outer, segments,
// inner) of states or, if FINAL, of results. The targets must be aligned to 16 bytes.
#version 460
#include "include/common.glsl"
#include "pointwise/epilogue.glsl"

layout(push_constant) uniform Arguments {
  Source source;
  Target target, second;
  Divisor segments, columns;
  uint count;
  int length, steps;
  float power, denominator;
};

#include "reduce/walk.glsl"
#include "reduce/states.glsl"
#include "reduce/terms.glsl"

layout(constant_id = 20) const bool RESUMED = false;  // the source holds states
layout(constant_id = 21) const bool FINAL = true;
layout(constant_id = 22) const bool PAIRED = false;  // it also writes `second`
layout(constant_id = 23) const bool FUSED = false;  // results go through the epilogue, with their index as `inner`

shared uint exchange[LANES == 1 ? 1 : PARTS * WORDS * THREADS];
State states[PARTS];

// Each of the first `apart` lanes combines its states with those of `others` more lanes, at a spacing of `apart`.
void gather(int apart, int others) {
  int self = int(gl_LocalInvocationID.x);
  if (lane >= apart && lane < apart * (others + 1))
    UNROLLED(p, PARTS) UNROLLED(word, WORDS) exchange[(p * WORDS + word) * THREADS + self] = states[p][word];
  barrier();
  if (lane >= apart) return;
  for (int other = 1; other <= others; other++) UNROLLED(p, PARTS) {
    State state = State(0);
    UNROLLED(word, WORDS) state[word] = exchange[(p * WORDS + word) * THREADS + self + other * apart * SPACING];
    states[p] = combine(states[p], state);
  }
}

void main() {
  begin_walk();
  UNROLLED(p, PARTS) states[p] = nothing();
  for (int step = 0; step < steps; step++) {
    load_step(segment * steps + step, RESUMED ? 16 : SIZE_OF(FROM));
    if (RESUMED) UNROLLED(i, LOADS) states[0] = combine(states[0], inside(i, 0) ? loaded[i] : nothing());
    else UNROLLED(p, PARTS) states[p] = combine(states[p], of_step(p));
  }
  // The two rounds write different lanes' slots, so one barrier each is enough.
  if (NEAR > 1) gather(FAR, NEAR - 1);
  if (FAR > 1) gather(1, FAR - 1);
  if (!live || lane > 0) return;

  int at = (outer * int(segments.x) + segment) * inner + column;
  if (FUSED) {
    UNROLLED(i, PARTS / OUT_VECTOR) {
      vec4 values = vec4(0);
      UNROLLED(v, OUT_VECTOR) values[v] = uintBitsToFloat(result_of(states[i * OUT_VECTOR + v]).x);
      int own = at + i * OUT_VECTOR;
      values = epilogue(values, preload(own), own, 0, own);
      store(advance(Address(target), own, OUT_SIZE), OUT_VECTOR * OUT_SIZE, pack(values, vec4(0), OUT_TYPE));
    }
    return;
  }
  const int SIZE = FINAL ? SIZE_OF(TO) : 16, TOGETHER = PARTS * SIZE <= 16 ? PARTS : 16 / SIZE;
  UNROLLED(i, PARTS / TOGETHER) {
    uvec4 bits = uvec4(0);
    UNROLLED(v, TOGETHER) set_item(bits, v, SIZE, FINAL ? result_of(states[i * TOGETHER + v]) : states[i]);
    store(advance(Address(target), at + i * TOGETHER, SIZE), TOGETHER * SIZE, bits);
  }
  if (PAIRED) {
    int size = INDEXED ? 8 : SIZE;
    UNROLLED(p, PARTS) store(advance(Address(second), at + p, size), size, second_of(states[p]));
  }
}
