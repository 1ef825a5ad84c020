// Depthwise 3-D convolution, with a bias and an epilogue. The images are dense: NCDHW if PLANAR, and otherwise
// channels_last_3d. The weight is (depth, height, width, channels). An invocation computes VECTOR channels of one pixel.
#version 460
#define VOLUME
#include "include/common.glsl"
#include "include/window.glsl"
#include "pointwise/epilogue.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 3) const int CHANNELS = 1;
layout(constant_id = 4) const bool PLANAR = false;
layout(constant_id = 5) const bool BIAS = false;

layout(push_constant) uniform Arguments {
  Source source, weight, bias;
  Target target;
  Divisor out_width, out_height, out_depth;
  int depth, height, width;
  uint count;
};

const int VECTOR = OUT_VECTOR, SIZE = SIZE_OF(TYPE), INNER = PLANAR ? 1 : CHANNELS;

vec4 vector_at(Address base, int index) { return unpack4(load(advance(base, index, SIZE), VECTOR * SIZE), 0, TYPE); }

void main() {
  uint outer = item_index();
  if (outer >= count) return;
  int lane = PLANAR ? 0 : split(outer, CHANNELS / VECTOR) * VECTOR;
  int left = split(outer, out_width) * STRIDE_W - PADDING_W, top = split(outer, out_height) * STRIDE_H - PADDING_H;
  int front = split(outer, out_depth) * STRIDE_D - PADDING_D, channel = PLANAR ? int(outer % uint(CHANNELS)) : lane;
  Address image = advance(Address(source), int(outer) * depth * height * width * INNER + lane, SIZE);
  Address taps = advance(Address(weight), channel, SIZE);
  vec4 sums = vec4(0);
  for (int k = 0; k < KERNEL_D; k++) {
    int z = front + k * DILATION_D;
    if (uint(z) >= uint(depth)) continue;
    for (int j = 0; j < KERNEL_H; j++) {
      int y = top + j * DILATION_H, line = (z * height + clamp(y, 0, height - 1)) * width;
      UNROLLED(i, KERNEL_W) {
        int x = left + i * DILATION_W;
        vec4 values = vector_at(image, (line + clamp(x, 0, width - 1)) * INNER);
        if (uint(y) >= uint(height) || uint(x) >= uint(width)) values = vec4(0);
        sums += values * vector_at(taps, ((k * KERNEL_H + j) * KERNEL_W + i) * CHANNELS);
      }
    }
  }
  if (BIAS) sums += vector_at(Address(bias), channel);
  // The epilogue's `inner` is the index of the whole element, so it needs no `outer`.
  int at = int(item_index()) * VECTOR;
  vec4 results = epilogue(sums, preload(at), at, 0, at);
  store(advance(Address(target), at, OUT_SIZE), VECTOR * OUT_SIZE, pack(results, vec4(0), OUT_TYPE));
}
