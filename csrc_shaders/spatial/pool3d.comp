// 3-D max pooling, with indices or without, or average pooling without padding, for fixed or adaptive windows. The
// tensors are dense (outer, depth, height, width, inner). Work is shared as in pool.comp. Vectors are (x, y, z).
#version 460
#define VOLUME
#include "include/common.glsl"
#include "include/convert.glsl"
#include "include/window.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const int TEAM = 1;
layout(constant_id = 4) const bool MAXIMUM = false;
layout(constant_id = 5) const bool INDICES = false;
layout(constant_id = 6) const bool ADAPTIVE = false;
layout(constant_id = 7) const bool PLANAR = false;
layout(constant_id = 8) const bool SMALL = false;  // the window is fixed and TEAM is 1, so all its loads start at once

layout(push_constant) uniform Arguments {
  Source source;
  Target target, indices;
  Divisor vectors, out_width, out_height, out_depth;
  uint numerators[3], denominators[3];  // the input's size divided by the result's, in lowest terms
  uint count;
  int depth, height, width;
};

#include "spatial/pooling.glsl"

int place_of(ivec3 pixel) { return (pixel.z * height + pixel.y) * width + pixel.x; }

// Adds one tap to `pools` for a maximum, or else to `sums`.
void visit(Address image, int inner, ivec3 pixel, inout uvec3 pools[4], inout vec4 sums) {
  uvec4 bits = load(advance(image, place_of(pixel) * inner, SIZE), VECTOR * SIZE);
  if (MAXIMUM) UNROLLED(i, VECTOR) pools[i] = joined(pools[i], key_of(item_of(bits, i, SIZE), place_of(pixel)));
  else sums += unpack4(bits, 0, TYPE);
}

// Returns tap number `t` of a window.
uvec3 tap_at(uint t, uvec3 box) { return uvec3(t % box.x, t / box.x % box.y, t / box.x / box.y); }

void main() {
  uint id = gl_LocalInvocationID.x, member = PLANAR ? id % TEAM : id / TEAMS;
  uint item = group_index() * TEAMS + (PLANAR ? id / TEAM : id % TEAMS), outer = min(item, count - 1u);
  int inner = PLANAR ? 1 : int(vectors.x) * VECTOR, lane = PLANAR ? 0 : split(outer, vectors) * VECTOR;
  ivec3 at, size = ivec3(width, height, depth), step = ivec3(DILATION_W, DILATION_H, DILATION_D);
  at.x = split(outer, out_width);
  at.y = split(outer, out_height);
  at.z = split(outer, out_depth);
  ivec3 corner = at * ivec3(STRIDE_W, STRIDE_H, STRIDE_D) - ivec3(PADDING_W, PADDING_H, PADDING_D);
  ivec3 skipped = (max(-corner, 0) + step - 1) / step, first = corner + skipped * step;
  ivec3 sides = min(ivec3(KERNEL_W, KERNEL_H, KERNEL_D) - skipped, (max(size - first, 0) + step - 1) / step);
  if (ADAPTIVE) UNROLLED(axis, 3) {
    first[axis] = int(uint(at[axis]) * numerators[axis] / denominators[axis]);
    sides[axis] = int((uint(at[axis] + 1) * numerators[axis] - 1u) / denominators[axis]) + 1 - first[axis];
  }
  Address image = advance(Address(source), int(outer) * depth * height * width * inner + lane, SIZE);
  uint taps = item < count ? sides.x * sides.y * sides.z : 0;
  uvec3 pools[4] = uvec3[](uvec3(0), uvec3(0), uvec3(0), uvec3(0));
  uvec3 box = uvec3(max(sides, 1)), tap = tap_at(member, box), jump = tap_at(TEAM, box);
  if (SMALL && taps > 0) {
    vec4 sums = vec4(0);
    // In place of a tap in the padding, another is read again, which cannot change the maximum.
    UNROLLED(z, KERNEL_D) UNROLLED(y, KERNEL_H) UNROLLED(x, KERNEL_W) {
      visit(image, inner, first + min(ivec3(x, y, z), sides - 1) * step, pools, sums);
    }
    if (!MAXIMUM) UNROLLED(i, VECTOR) pools[i].x = floatBitsToUint(sums[i]);
  }
  if (!SMALL) for (uint start = member; start < taps; start += CHAIN * TEAM) {
    vec4 sums = vec4(0);  // a fresh sum every CHAIN taps, since one long sum would drift
    for (uint t = start; t < min(taps, start + CHAIN * TEAM); t += TEAM) {
      visit(image, inner, first + ivec3(tap) * step, pools, sums);
      tap += jump;
      if (tap.x >= box.x) tap += uvec3(-box.x, 1, 0);
      if (tap.y >= box.y) tap += uvec3(0, -box.y, 1);
    }
    if (!MAXIMUM) UNROLLED(i, VECTOR) pools[i] = joined(pools[i], uvec3(floatBitsToUint(sums[i]), 0, 0));
  }
  GATHER(0) GATHER(1) GATHER(2) GATHER(3)
  if (item >= count || member != 0) return;
  uvec4 result = uvec4(0);
  UNROLLED(i, VECTOR) {
    uvec4 value = MAXIMUM ? lowest() : narrow_float(uintBitsToFloat(pools[i].x) / float(taps), TYPE);
    uint place = place_of(first);  // with dilation, a window may have no taps inside the image
    if (MAXIMUM && taps > 0) {
      place = pools[i].x == NONE ? pools[i].z : ~pools[i].z;
      value = load(advance(image, int(place) * inner + i, SIZE), SIZE);
    }
    set_item(result, i, SIZE, value);
    if (INDICES) store(advance(Address(indices), int(item) * VECTOR + i, 8), 8, uvec4(place, 0, 0, 0));
  }
  store(advance(Address(target), int(item) * VECTOR, SIZE), VECTOR * SIZE, result);
}
