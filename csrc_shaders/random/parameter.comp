// Copies a distribution's dense parameter. A value that is not from 0 to `most` is reported, and becomes NaN.
#version 460
#include "include/common.glsl"
#include "include/fault.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;

layout(push_constant) uniform Arguments {
  Source source;
  Target target, fault;
  float most;
  uint count;
};

const int SIZE = SIZE_OF(TYPE);
const int BAD_PARAMETER = -2;  // the size by which runtime/faults.py recognises this fault

void main() {
  if (item_index() >= count) return;
  uvec4 item = load(advance(Address(source), int(item_index()), SIZE), SIZE);
  float value = unpack(item, 0, TYPE);
  if (is_nan(value) || value < 0.0 || value > most) {
    report_index(Address(fault), uvec2(0), BAD_PARAMETER);
    item = uvec4(~0u);
  }
  store(advance(Address(target), int(item_index()), SIZE), SIZE, item);
}
