// Max pooling, with indices or without, or average pooling, for fixed or adaptive windows of any size. The tensors are
// dense (outer, height, width, inner), as in pool_small.comp. TEAM invocations share the taps (window positions) of
// VECTOR results, and VECTOR is at most 4.
#version 460
#include "include/common.glsl"
#include "include/convert.glsl"
#include "include/window.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const int TEAM = 1;
layout(constant_id = 4) const bool MAXIMUM = false;
layout(constant_id = 5) const bool INDICES = false;
layout(constant_id = 6) const bool ADAPTIVE = false;
layout(constant_id = 7) const bool PLANAR = false;  // `inner` is 1, so a team is adjacent invocations, as its taps are

layout(push_constant) uniform Arguments {
  Source source;
  Target target, indices;
  Divisor vectors, out_width, out_height;
  uvec2 numerators, denominators;  // the input's size divided by the result's, in lowest terms, as (x, y)
  uint count;
  int height, width;
  float fixed_divisor;
};

#include "spatial/mean.glsl"
#include "spatial/pooling.glsl"

void main() {
  uint id = gl_LocalInvocationID.x, member = PLANAR ? id % TEAM : id / TEAMS;
  uint item = group_index() * TEAMS + (PLANAR ? id / TEAM : id % TEAMS), outer = min(item, count - 1u);
  int inner = int(vectors.x) * VECTOR, lane = split(outer, vectors) * VECTOR;
  ivec2 at, step = ivec2(DILATION_W, DILATION_H);
  at.x = split(outer, out_width);
  at.y = split(outer, out_height);
  ivec2 corner = at * ivec2(STRIDE_W, STRIDE_H) - ivec2(PADDING_W, PADDING_H);
  ivec2 skipped = (max(-corner, 0) + step - 1) / step, first = corner + skipped * step;
  ivec2 sides = min(ivec2(KERNEL_W, KERNEL_H) - skipped, (max(ivec2(width, height) - first, 0) + step - 1) / step);
  if (ADAPTIVE) {
    first = ivec2(uvec2(at) * numerators / denominators);
    sides = ivec2((uvec2(at + 1) * numerators - 1u) / denominators) + 1 - first;
  }
  Address image = advance(Address(source), int(outer) * height * width * inner + lane, SIZE);
  uint taps = item < count ? sides.x * sides.y : 0, columns = max(sides.x, 1);
  uvec2 tap = uvec2(member % columns, member / columns), jump = uvec2(TEAM % columns, TEAM / columns);
  uvec3 pools[4] = uvec3[](uvec3(0), uvec3(0), uvec3(0), uvec3(0));
  for (uint start = member; start < taps; start += CHAIN * TEAM) {
    vec4 sums = vec4(0);  // a fresh sum every CHAIN taps, since one long sum would drift
    for (uint t = start; t < min(taps, start + CHAIN * TEAM); t += TEAM) {
      ivec2 pixel = first + ivec2(tap) * step;
      int place = pixel.y * width + pixel.x;
      uvec4 bits = load(advance(image, place * inner, SIZE), VECTOR * SIZE);
      if (MAXIMUM) UNROLLED(i, VECTOR) pools[i] = joined(pools[i], key_of(item_of(bits, i, SIZE), place));
      else sums += unpack4(bits, 0, TYPE);
      tap += jump;
      if (tap.x >= columns) tap += uvec2(-columns, 1);
    }
    if (!MAXIMUM) UNROLLED(i, VECTOR) pools[i] = joined(pools[i], uvec3(floatBitsToUint(sums[i]), 0, 0));
  }
  GATHER(0) GATHER(1) GATHER(2) GATHER(3)
  if (item >= count || member != 0) return;
  float share = ADAPTIVE ? 1.0 / float(taps) : mean_share(corner);
  uvec4 result = uvec4(0);
  UNROLLED(i, VECTOR) {
    uvec4 value = MAXIMUM ? lowest() : narrow_float(uintBitsToFloat(pools[i].x) * share, TYPE);
    uint place = first.y * width + first.x;  // with dilation, a window may have no taps inside the image
    if (MAXIMUM && taps > 0) {
      place = pools[i].x == NONE ? pools[i].z : ~pools[i].z;
      value = load(advance(image, int(place) * inner + i, SIZE), SIZE);
    }
    set_item(result, i, SIZE, value);
    if (INDICES) store(advance(Address(indices), int(item) * VECTOR + i, 8), 8, uvec4(place, 0, 0, 0));
  }
  store(advance(Address(target), int(item) * VECTOR, SIZE), VECTOR * SIZE, result);
}
