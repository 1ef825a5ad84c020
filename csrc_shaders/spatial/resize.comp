// Nearest, linear and cubic resizing. Both tensors are dense (outer, height, width, inner), where `inner` is the
// channels for channels_last and otherwise 1. An invocation writes VECTOR adjacent elements: of one pixel, or if PLANAR
// of one line. Positions are computed in fp32, with the same operations as on the CPU.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const bool PLANAR = false;
layout(constant_id = 4) const int TAPS_H = 1;  // input pixels read along the height: 1, 2 or 4
layout(constant_id = 5) const int TAPS_W = 1;
layout(constant_id = 6) const bool CENTRED = false;  // align the images' edges, rather than their first pixels

layout(push_constant) uniform Arguments {
  Source source;
  Target target;
  Divisor vectors, out_width, out_height;
  uint count;
  int height, width;
  float scale_h, scale_w;
  int second_h, second_w;  // the first result pixel that nearest-exact must not take from input pixel 0
};

const int SIZE = SIZE_OF(TYPE), PIXELS = PLANAR ? VECTOR : 1, LANES = VECTOR / PIXELS, PARTS = (LANES + 3) / 4;
const bool COPIES = TAPS_H * TAPS_W == 1;

#include "spatial/taps.glsl"

void main() {
  uint outer = item_index();
  if (outer >= count) return;
  int inner = PLANAR ? 1 : int(vectors.x) * VECTOR, lane = PLANAR ? 0 : split(outer, vectors) * VECTOR;
  int x = split(outer, out_width) * PIXELS, y = split(outer, out_height);
  Taps down = taps(y, scale_h, second_h, height, TAPS_H);
  ivec4 lines = (int(outer) * height + down.places) * width;
  uvec4 nearest = uvec4(0);
  vec4 results[2] = vec4[](vec4(0), vec4(0));
  UNROLLED(pixel, PIXELS) {
    Taps across = taps(x + pixel, scale_w, second_w, width, TAPS_W);
    UNROLLED(i, TAPS_H) UNROLLED(j, TAPS_W) {
      uvec4 bits = load(advance(Address(source), (lines[i] + across.places[j]) * inner + lane, SIZE), LANES * SIZE);
      float weight = (TAPS_H == 1 ? 1.0 : down.weights[i]) * (TAPS_W == 1 ? 1.0 : across.weights[j]);
      if (COPIES && PLANAR) set_item(nearest, pixel, SIZE, bits);
      else if (COPIES) nearest = bits;
      else if (PLANAR) results[pixel / 4 & 1][pixel & 3] += weight * unpack(bits, 0, TYPE);
      else UNROLLED(part, PARTS) results[part & 1] += weight * unpack4(bits, part, TYPE);
    }
  }
  uvec4 bits = COPIES ? nearest : pack(results[0], results[1], TYPE);
  store(advance(Address(target), int(item_index()) * VECTOR, SIZE), VECTOR * SIZE, bits);
}
