// Counts a dense tensor's elements in `bins` equal bins from `low` to `high`, both included. Others are not counted.
// With LOCAL a workgroup counts in shared memory first. It adds to a target of int32 zeros, unless it is ALONE: the
// only workgroup, which stores the counts in the type TO.
#version 460
#include "include/common.glsl"
#include "include/convert.glsl"
#include "pointwise/exact.glsl"

layout(constant_id = 1) const int FROM = FLOAT32;
layout(constant_id = 2) const int TO = SIGNED + 4;
layout(constant_id = 3) const bool LOCAL = true;
layout(constant_id = 4) const bool ALONE = false;

layout(push_constant) uniform Arguments {
  Source source;
  Target target;
  uvec2 low, high;  // elements of a floating type, or else 64-bit integers that are less than 2^32 apart
  uint count, bins;
  int steps;
};

const int LOADS = 8, LOCAL_BINS = 2048, SIZE = SIZE_OF(FROM);
shared uint counts[LOCAL ? LOCAL_BINS : 1];

// The CPU rounds each step to the elements' type. A step that would overflow there keeps its precision here.
float rounded(float x) {
  float narrow = unpack(narrow_float(x, FROM), 0, FROM);
  return is_finite(narrow) ? narrow : x;
}

// These two return an element's bin, or `bins` if it has none.
uint bin_of_float(uvec4 item) {
  float x = unpack(item, 0, FROM);
  float least = unpack(uvec4(low, 0, 0), 0, FROM), most = unpack(uvec4(high, 0, 0), 0, FROM);
  if (is_nan(x) || x < least || x > most) return bins;
  if (least == most) return bins / 2u;
  precise float above = x - least, range = most - least;
  float scaled = rounded(rounded_product(rounded(above), rounded(float(bins))));
  return min(uint(rounded(divide(scaled, rounded(range)))), bins - 1u);
}

uint bin_of_integer(uvec4 item) {
  uvec2 above = add64(widen_integer(item, FROM), negate64(low));
  uint range = high.x - low.x;
  if (above.y != 0u || above.x > range) return bins;
  if (range == bins || range == bins - 1u) return min(above.x, bins - 1u);
  uvec2 scaled = wide_product(above.x, bins);
  uint bin = 0u;
  for (uint bit = 1u << findMSB(bins); bit != 0u; bit >>= 1) {  // long division of `scaled` by `range`
    uvec2 start = wide_product(bin | bit, range);
    if (start.y == scaled.y ? start.x <= scaled.x : start.y < scaled.y) bin |= bit;
  }
  return min(bin, bins - 1u);
}

void main() {
  uint self = gl_LocalInvocationID.x;
  if (LOCAL) {
    for (uint bin = self; bin < bins; bin += uint(THREADS)) counts[bin] = 0u;
    barrier();
  }
  for (int step = 0; step < steps; step++) {
    uint first = (group_index() * uint(steps) + uint(step)) * uint(LOADS * THREADS) + self;
    uvec4 items[LOADS];
    UNROLLED(i, LOADS) items[i] = load(advance(Address(source), int(min(first + i * THREADS, count - 1u)), SIZE), SIZE);
    UNROLLED(i, LOADS) {
      uint bin = IS_FLOATING(FROM) ? bin_of_float(items[i]) : bin_of_integer(items[i]);
      if (first + i * THREADS >= count || bin == bins) continue;
      if (LOCAL) atomicAdd(counts[bin], 1u);
      else atomicAdd(Write4(advance(Address(target), int(bin), 4)).bits, 1u);
    }
  }
  if (!LOCAL) return;
  barrier();
  for (uint bin = self; bin < bins; bin += uint(THREADS)) {
    Address to = advance(Address(target), int(bin), SIZE_OF(TO));
    if (ALONE) store(to, SIZE_OF(TO), convert(uvec4(counts[bin], 0, 0, 0), SIGNED + 4, TO));
    else if (counts[bin] != 0u) atomicAdd(Write4(to).bits, counts[bin]);
  }
}
