// Averages bilinear samples in each bin of each region. An invocation takes one bin in CHANNELS channels, which share
// its coordinates and weights. Adjacent invocations take adjacent bins, as the contiguous result has them.
// A region whose bins have more than `most_alone` samples is left to a second launch, TOGETHER, in which a workgroup
// shares the samples of each of RUN bins in turn.
// Coordinates are rounded as on the CPU, since the number of samples and the image's edge depend on them in steps.
#version 460
#include "include/common.glsl"
#include "include/fault.glsl"
#include "pointwise/exact.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int REGION_TYPE = FLOAT32;
layout(constant_id = 3) const int VECTOR = 1;  // channels in a load. Above 1, there is a multiple of CHANNELS
layout(constant_id = 4) const bool TOGETHER = false;

layout(push_constant) uniform Arguments {
  Source source, regions;
  Target target, fault;
  ivec4 strides;  // of the source, as (x, y, channel, image)
  Divisor out_width, out_height, parts;  // of the channels
  ivec2 size;  // as (x, y), like all pairs here
  int images, channels, sampling_ratio;
  float scale, most_alone;
  uint aligned, count;
};

const int CHANNELS = 8, RUN = 64, SIZE = SIZE_OF(TYPE);

shared float shares[TOGETHER ? THREADS * CHANNELS : 1];
float sums[CHANNELS];

float region_value(uint region, int column) {
  int bytes = SIZE_OF(REGION_TYPE);
  return unpack(load(advance(Address(regions), int(region) * 5 + column, bytes), bytes), 0, REGION_TYPE);
}

// The samples of a bin along one axis. Only those from `first`, `taken` in number, can be near the image.
// All the bins of a region have the same `width` and `samples`.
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
  if (!is_finite(width) || width <= 0.0) return Axis(0.0, 0.0, 1.0, 0.0, 0);
  float samples = ceil(width), pixels = float(size[axis]);
  if (!is_finite(start)) return Axis(0.0, width, samples, 0.0, 0);
  // A bin has at most one more sample than pixels, so the image bounds the loop however far a region reaches.
  vec2 ends = floor((vec2(-1.0, pixels) - start) * divide(samples, max(width, 0.5))) + vec2(-2.0, 3.0);
  ends = clamp(ends, 0.0, samples);
  return Axis(start, width, samples, ends.x, int(min(ends.y - ends.x, pixels + 8.0)));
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

// Adds sample `x` of a located row of samples to `sums`.
void add_sample(int image, int channel, Axis across, int x, ivec2 rows, vec2 row_weights) {
  ivec2 columns;
  vec2 column_weights;
  if (!locate(across, x, size.x, strides.x, columns, column_weights)) return;
  UNROLLED(part, CHANNELS / VECTOR) {
    int plane = image * strides.w + min(channel + part * VECTOR, channels - 1) * strides.z;
    UNROLLED(corner, 4) {
      int pixel = rows[corner / 2] + columns[corner & 1];
      uvec4 bits = load(advance(Address(source), plane + pixel, SIZE), VECTOR * SIZE);
      float weight = row_weights[corner / 2] * column_weights[corner & 1];
      UNROLLED(v, VECTOR) sums[part * VECTOR + v] += weight * unpack(bits, v, TYPE);
    }
  }
}

int image_of(uint region) {
  float image = region_value(region, 0);
  return is_nan(image) ? -1 : int(clamp(image, -2147483520.0, 2147483520.0));
}

void write(uint region, int channel, int bin, float mean) {
  int at = (int(region) * channels + channel) * int(out_width.x * out_height.x) + bin;
  if (channel < channels) store(advance(Address(target), at, SIZE), SIZE, pack(vec4(mean, 0, 0, 0), vec4(0), TYPE));
}

void average_alone() {
  uint region = item_index();
  if (region >= count) return;
  int column = split(region, out_width), row = split(region, out_height), channel = split(region, parts) * CHANNELS;
  int image = image_of(region);
  bool valid = uint(image) < uint(images);
  if (!valid) report_index(Address(fault), uvec2(image, image >> 31), images);
  Axis across = axis_of(region, 0, column, out_width.x), down = axis_of(region, 1, row, out_height.x);
  float samples = across.samples * down.samples, share = 1.0 / samples;
  if (valid && samples > most_alone) return;

  UNROLLED(c, CHANNELS) sums[c] = 0.0;
  for (int y = 0; valid && y < down.taken; y++) {
    ivec2 rows;
    vec2 weights;
    if (!locate(down, y, size.y, strides.y, rows, weights)) continue;
    for (int x = 0; x < across.taken; x++) add_sample(image, channel, across, x, rows, weights);
  }
  int bin = row * int(out_width.x) + column;
  UNROLLED(c, CHANNELS) write(region, channel + c, bin, valid ? sums[c] * share : NOT_A_NUMBER);
}

// Every condition around the barriers is the same for the whole workgroup.
void average_together() {
  if (group_index() >= count) return;
  uint bins = out_width.x * out_height.x, runs = (bins - 1u) / uint(RUN) + 1u;
  uint region = group_index() / runs, first = group_index() % runs * uint(RUN);
  int self = int(gl_LocalInvocationID.x), channel = split(region, parts) * CHANNELS, image = image_of(region);
  float samples = axis_of(region, 0, 0, out_width.x).samples * axis_of(region, 1, 0, out_height.x).samples;
  if (uint(image) >= uint(images) || samples <= most_alone) return;

  for (uint bin = first; bin < min(first + uint(RUN), bins); bin++) {
    uint row = bin;
    int column = split(row, out_width);
    Axis across = axis_of(region, 0, column, out_width.x), down = axis_of(region, 1, int(row), out_height.x);
    UNROLLED(c, CHANNELS) sums[c] = 0.0;
    for (int i = self; i < across.taken * down.taken; i += THREADS) {
      int y = i / across.taken;
      ivec2 rows;
      vec2 weights;
      if (!locate(down, y, size.y, strides.y, rows, weights)) continue;
      add_sample(image, channel, across, i - y * across.taken, rows, weights);
    }
    UNROLLED(c, CHANNELS) shares[self * CHANNELS + c] = sums[c];
    barrier();
    if (self < CHANNELS) {
      float sum = 0.0;
      for (int other = 0; other < THREADS; other++) sum += shares[other * CHANNELS + self];
      write(region, channel + self, int(bin), sum * (1.0 / samples));
    }
    barrier();
  }
}

void main() {
  if (TOGETHER) average_together();
  else average_alone();
}
