// Nearest and trilinear resizing. Both tensors are dense (outer, depth, height, width, inner), and work is divided as in
// resize.comp.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const bool PLANAR = false;
layout(constant_id = 4) const int TAPS_D = 1;  // input pixels read along the depth: 1 or 2
layout(constant_id = 5) const int TAPS_H = 1;
layout(constant_id = 6) const int TAPS_W = 1;
layout(constant_id = 7) const bool CENTRED = false;

layout(push_constant) uniform Arguments {
  Source source;
  Target target;
  Divisor vectors, out_width, out_height, out_depth;
  uint count;
  int depth, height, width;
  float scale_d, scale_h, scale_w;
  int second_d, second_h, second_w;
};

const int SIZE = SIZE_OF(TYPE), PIXELS = PLANAR ? VECTOR : 1, LANES = VECTOR / PIXELS, PARTS = (LANES + 3) / 4;
const bool COPIES = TAPS_D * TAPS_H * TAPS_W == 1;

#include "spatial/taps.glsl"

void main() {
  uint outer = item_index();
  if (outer >= count) return;
  int inner = PLANAR ? 1 : int(vectors.x) * VECTOR, lane = PLANAR ? 0 : split(outer, vectors) * VECTOR;
  int x = split(outer, out_width) * PIXELS, y = split(outer, out_height), z = split(outer, out_depth);
  Taps back = taps(z, scale_d, second_d, depth, TAPS_D), down = taps(y, scale_h, second_h, height, TAPS_H);
  ivec4 planes = (int(outer) * depth + back.places) * height;
  uvec4 nearest = uvec4(0);
  vec4 results[2] = vec4[](vec4(0), vec4(0));
  UNROLLED(pixel, PIXELS) {
    Taps across = taps(x + pixel, scale_w, second_w, width, TAPS_W);
    UNROLLED(k, TAPS_D) UNROLLED(i, TAPS_H) UNROLLED(j, TAPS_W) {
      int place = (planes[k] + down.places[i]) * width + across.places[j];
      uvec4 bits = load(advance(Address(source), place * inner + lane, SIZE), LANES * SIZE);
      float weight = (TAPS_D == 1 ? 1.0 : back.weights[k]) * (TAPS_H == 1 ? 1.0 : down.weights[i]);
      if (TAPS_W > 1) weight *= across.weights[j];
      if (COPIES && PLANAR) set_item(nearest, pixel, SIZE, bits);
      else if (COPIES) nearest = bits;
      else if (PLANAR) results[pixel / 4 & 1][pixel & 3] += weight * unpack(bits, 0, TYPE);
      else UNROLLED(part, PARTS) results[part & 1] += weight * unpack4(bits, part, TYPE);
    }
  }
  uvec4 bits = COPIES ? nearest : pack(results[0], results[1], TYPE);
  store(advance(Address(target), int(item_index()) * VECTOR, SIZE), VECTOR * SIZE, bits);
}
