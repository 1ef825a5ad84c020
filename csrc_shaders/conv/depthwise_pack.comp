// Turns a strided (channels, 1, KH, KW) into a contiguous (ceil(channels / 4), KH, KW, 4), padded with zeros.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int SIZE = 4;  // bytes per element

layout(push_constant) uniform Arguments {
  Source source;
  Target target;
  Divisor kernel_h, kernel_w;
  uint count;
  int channels, channel_stride, row_stride, column_stride;
};

void main() {
  uint index = item_index(), rest = index;
  if (index >= count) return;
  int lane = split(rest, 4), x = split(rest, kernel_w), y = split(rest, kernel_h), channel = 4 * int(rest) + lane;
  uvec4 item = uvec4(0);
  if (channel < channels)
    item = load(advance(Address(source), channel * channel_stride + y * row_stride + x * column_stride, SIZE), SIZE);
  store(advance(Address(target), int(index), SIZE), SIZE, item);
}
