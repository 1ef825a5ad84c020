// Copies `original`, with the elements that a mask selects replaced by those of `source`, in order. Where `source` runs
// out it reports a fault, and writes NaN or zero. All tensors are dense, and all but `source` are aligned.
#version 460
#include "include/common.glsl"
#include "include/fault.glsl"

layout(constant_id = 1) const int SIZE = 4;  // bytes per element
layout(constant_id = 2) const int VECTOR = 4;  // divides OWN
layout(constant_id = 3) const bool FLOATING = false;  // all one bits make a NaN

layout(push_constant) uniform Arguments {
  Source mask, counts, original, source;
  Target target, fault;
  uint length, chunk, chunks, available;
};

#include "mask/chunks.glsl"

uvec4 replacement(uint index) {
  if (index < available) return load(advance(Address(source), int(index), SIZE), SIZE);
  return item_of(uvec4(FLOATING ? ~0u : 0u), 0, SIZE);
}

void main() {
  if (group_index() >= chunks) return;
  uint start = group_index() * chunk, taken = sum_of_counts(Address(counts), group_index());
  for (uint tile = start; tile < start + chunk; tile += uint(TILE)) {
    uint first = tile + gl_LocalInvocationID.x * uint(OWN), bits = mask_bits(first), total;
    uint next = taken + sum_before(uint(bitCount(bits)), total);
    taken += total;
    UNROLLED(part, OWN / VECTOR) {
      uint at = first + uint(part * VECTOR);
      if (at >= length) continue;
      uvec4 old = load(advance(Address(original), int(at), SIZE), VECTOR * SIZE), merged = uvec4(0);
      UNROLLED(i, VECTOR) {
        uvec4 item = item_of(old, i, SIZE);
        if ((bits >> part * VECTOR + i & 1u) != 0u) item = replacement(next++);
        set_item(merged, i, SIZE, item);
      }
      Address to = advance(Address(target), int(at), SIZE);
      if (at + uint(VECTOR) <= length) store(to, VECTOR * SIZE, merged);
      else {
        UNROLLED(i, VECTOR - 1) if (at + uint(i) < length) store(advance(to, i, SIZE), SIZE, item_of(merged, i, SIZE));
      }
    }
  }
  bool last = group_index() == chunks - 1u && gl_LocalInvocationID.x == 0u;
  if (last && taken > available) report_index(Address(fault), uvec2(taken - 1u, 0), int(available));
}
