// Averages bilinear samples in each bin of each region. An invocation takes one bin in CHANNELS channels, which share
// its coordinates and weights. Adjacent invocations take adjacent bins, as the contiguous result has them.
// Coordinates are rounded as on the CPU, since the number of samples and the image's edge depend on them in steps.
#version 460
#include "include/common.glsl"
#include "include/fault.glsl"
#include "pointwise/exact.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int REGION_TYPE = FLOAT32;
layout(constant_id = 3) const int VECTOR = 1;  // channels in a load. Above 1, there is a multiple of CHANNELS

layout(push_constant) uniform Arguments {
  Source source, regions;
  Target target, fault;
  ivec4 strides;  // of the source, as (x, y, channel, image)
  Divisor out_width, out_height, parts;  // of the channels
  ivec2 size;  // as (x, y), like all pairs here
  int images, channels, sampling_ratio;
  float scale;
  uint aligned, count;
};

const int CHANNELS = 8, SIZE = SIZE_OF(TYPE);

float region_value(uint region, int column) {
  int bytes = SIZE_OF(REGION_TYPE);
  return unpack(load(advance(Address(regions), int(region) * 5 + column, bytes), bytes), 0, REGION_TYPE);
}

// The samples of a bin along one axis. Only those from `first`, `taken` in number, can be near the image.
struct Axis {
  float start, width, samples, first;
  int taken;
};

Axis axis_of(uint region, int axis, int bin, uint bins) {
  float shift = aligned != 0u ? 0.5 : 0.0;
  precise float low = rounded_product(region_value(region, 1 + axis), scale) - shift;
  precise float high = rounded_product(region_value(region, 3 + axis), scale) - shift, extent = high - low;
  float width = divide(aligned == 0u && extent < 1.0 ? 1.0 : extent, float(bins));
  precise float start = low + rounded_product(float(bin), width);
  if (sampling_ratio > 0) return Axis(start, width, float(sampling_ratio), 0.0, sampling_ratio);
  if (!is_finite(width) || !is_finite(start) || width <= 0.0) return Axis(0.0, 0.0, 1.0, 0.0, 0);
  // Several samples are over half a pixel apart, so the loop stays short however far a region reaches.
  float samples = ceil(width), first = clamp(floor((-1.0 - start) * (samples / width)) - 2.0, 0.0, samples);
  return Axis(start, width, samples, first, int(min(samples - first, 2.0 * float(size[axis]) + 8.0)));
}

// Finds the offsets of the two pixels around a sample, and their weights. Returns false if it is outside the image.
bool locate(Axis along, int index, int pixels, int stride, out ivec2 offsets, out vec2 weights) {
  float within = divide(rounded_product(along.first + float(index) + 0.5, along.width), along.samples);
  precise float at = along.start + within;
  if (is_nan(at) || at < -1.0 || at > float(pixels) || pixels == 0) return false;
  at = max(at, 0.0);
  int low = clamp(int(min(at, 2147483520.0)), 0, pixels - 1), high = min(low + 1, pixels - 1);
  float fraction = low == high ? 0.0 : at - float(low);
  offsets = ivec2(low, high) * stride;
  weights = vec2(1.0 - fraction, fraction);
  return true;
}

void main() {
  if (item_index() >= count) return;
  uint region = item_index();
  int column = split(region, out_width), row = split(region, out_height), channel = split(region, parts) * CHANNELS;
  float image = region_value(region, 0);
  int index = is_nan(image) ? -1 : int(clamp(image, -2147483520.0, 2147483520.0));
  bool valid = uint(index) < uint(images);
  if (!valid) report_index(Address(fault), uvec2(index, index >> 31), images);
  Axis across = axis_of(region, 0, column, out_width.x), down = axis_of(region, 1, row, out_height.x);

  float sums[CHANNELS];
  UNROLLED(c, CHANNELS) sums[c] = 0.0;
  for (int y = 0; valid && y < down.taken; y++) {
    ivec2 rows, columns;
    vec2 row_weights, column_weights;
    if (!locate(down, y, size.y, strides.y, rows, row_weights)) continue;
    for (int x = 0; x < across.taken; x++) {
      if (!locate(across, x, size.x, strides.x, columns, column_weights)) continue;
      UNROLLED(part, CHANNELS / VECTOR) {
        int plane = index * strides.w + min(channel + part * VECTOR, channels - 1) * strides.z;
        UNROLLED(corner, 4) {
          int pixel = rows[corner / 2] + columns[corner & 1];
          uvec4 bits = load(advance(Address(source), plane + pixel, SIZE), VECTOR * SIZE);
          float weight = row_weights[corner / 2] * column_weights[corner & 1];
          UNROLLED(v, VECTOR) sums[part * VECTOR + v] += weight * unpack(bits, v, TYPE);
        }
      }
    }
  }

  int bins = int(out_width.x * out_height.x), first = (int(region) * channels + channel) * bins;
  first += row * int(out_width.x) + column;
  float share = 1.0 / (across.samples * down.samples);
  UNROLLED(c, CHANNELS) if (channel + c < channels) {
    float mean = valid ? sums[c] * share : NOT_A_NUMBER;
    store(advance(Address(target), first + c * bins, SIZE), SIZE, pack(vec4(mean, 0, 0, 0), vec4(0), TYPE));
  }
}
