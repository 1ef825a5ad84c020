// Depthwise convolution of an NHWC or NCHW input, with weights from depthwise_pack.comp. An invocation computes
// VECTOR channels of a TILE_H x TILE_W patch of outputs. It goes through the window in blocks: see patch.glsl.
// For NHWC it also handles groups of a few input channels (INPUTS), whose windows are consecutive in the weights.
#version 460
#include "include/common.glsl"
#include "include/window.glsl"
#include "pointwise/epilogue.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int CHANNELS = 1;  // of the input
layout(constant_id = 3) const int MULTIPLIER = 1;  // output channels per group
layout(constant_id = 4) const bool PLANAR = false;  // NCHW
layout(constant_id = 5) const bool BIAS = false;
layout(constant_id = 7) const int TILE_H = 1;
layout(constant_id = 8) const int TILE_W = 1;
layout(constant_id = 9) const int BLOCK_H = 1;  // 1 or KERNEL_H
layout(constant_id = 10) const int BLOCK_W = 1;  // 1 or KERNEL_W
layout(constant_id = 11) const int AHEAD = 1;
layout(constant_id = 12) const int INPUTS = 1;  // input channels per group
layout(constant_id = 13) const int IN_GAP = 0;  // elements skipped after each pixel of an NHWC slice of channels
layout(constant_id = 14) const int OUT_GAP = 0;

layout(push_constant) uniform Arguments {
  Source source, weight, bias;
  Target target;
  Divisor tiles_x, tiles_y;
  uint count;
  int height, width, out_height, out_width;
};

const int VECTOR = OUT_VECTOR;  // 1 if PLANAR
const int SIZE = SIZE_OF(TYPE), OUTPUTS = CHANNELS / INPUTS * MULTIPLIER, TAPS = INPUTS * KERNEL_H * KERNEL_W;
const int READ = MULTIPLIER == 1 ? VECTOR : 1;  // with a multiplier, a vector of outputs shares one input channel
const int IN_STEP = PLANAR ? 1 : CHANNELS + IN_GAP, OUT_STEP = PLANAR ? 1 : OUTPUTS + OUT_GAP;
const bool ONE_BLOCK = BLOCK_H * BLOCK_W == TAPS;
const bool CHAINED = TAPS > 512;  // so many additions in sequence would drift

#include "conv/patch.glsl"

int out_start, out_x, out_y, channel, first_pixel;
Preloaded preloaded;

void store_row(int y) {
  int start = (out_y + y) * out_width + out_x;
  Address at = advance(Address(target), out_start + start * OUT_STEP, OUT_SIZE);
  UNROLLED(x, TILE_W) {
    bool inside = out_y + y < out_height && out_x + x < out_width;
    int pixel = inside ? start + x : 0;
    vec4 results = epilogue(sums[y * TILE_W + x], preloaded, channel, first_pixel + pixel, out_start + pixel * OUT_STEP);
    uvec4 bits = pack(results, vec4(0), OUT_TYPE);
    if (inside) store(advance(at, x * OUT_STEP, OUT_SIZE), VECTOR * OUT_SIZE, bits);
  }
}

void main() {
  uint rest = item_index();
  if (rest >= count) return;
  channel = PLANAR ? 0 : split(rest, OUTPUTS / VECTOR) * VECTOR;
  out_x = split(rest, tiles_x) * TILE_W;
  out_y = split(rest, tiles_y) * TILE_H;
  if (PLANAR) channel = split(rest, OUTPUTS);
  in_start = int(rest) * (CHANNELS + IN_GAP) * height * width + channel / MULTIPLIER * (PLANAR ? height * width : INPUTS);
  int out_area = out_height * out_width;
  out_start = int(rest) * (OUTPUTS + OUT_GAP) * out_area + channel * (PLANAR ? out_area : 1);
  first_pixel = int(rest) * out_area;
  preloaded = preload(channel);

  vec4 first = BIAS ? unpack4(load(advance(Address(bias), channel, SIZE), VECTOR * SIZE), 0, TYPE) : vec4(0);
  UNROLLED(i, TILE_H * TILE_W) sums[i] = first;
  Address taps_at = advance(Address(weight), (channel >> 2) * TAPS * 4 + (channel & 3), SIZE);
  int top = out_y * STRIDE_H - PADDING_H, left = out_x * STRIDE_W - PADDING_W;
  if (ONE_BLOCK) {
    add_block(taps_at, top, left);
    return;
  }
  int group_start = in_start;
  vec4 earlier[TILE_H * TILE_W];
  UNROLLED(i, TILE_H * TILE_W) earlier[i] = vec4(0);
  [[dont_unroll]] for (int tap = 0; tap < TAPS; tap += BLOCK_H * BLOCK_W) {
    uint within = uint(tap);
    int x = split(within, KERNEL_W), y = split(within, KERNEL_H);
    in_start = group_start + int(within);
    add_block(advance(taps_at, tap, 4 * SIZE), top + y * DILATION_H, left + x * DILATION_W);
    if (CHAINED && tap / (BLOCK_H * BLOCK_W) % 32 == 31) UNROLLED(i, TILE_H * TILE_W) {
      earlier[i] += sums[i];
      sums[i] = vec4(0);
    }
  }
  if (CHAINED) UNROLLED(i, TILE_H * TILE_W) sums[i] += earlier[i];
  UNROLLED(y, TILE_H) store_row(y);
}
