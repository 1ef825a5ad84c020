// Turns the words from twister.comp into exponential numbers as PyTorch's CPU kernel does: two words give a uniform u of
// 53 bits, and the number is -log(1 - u). The first invocations also write the state that follows.
#version 460
#include "include/common.glsl"
#include "pointwise/operations.glsl"
#include "random/twister.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;

layout(push_constant) uniform Arguments {
  Source state, words;
  Target target, next_state;
  int numbers;
  uint count;
};

uint tempered(int index) {
  uint word = word_at(Address(words), index);
  word ^= word >> 11;
  word ^= word << 7 & 0x9D2C5680u;
  word ^= word << 15 & 0xEFC60000u;
  return word ^ word >> 18;
}

// Returns 53 bits, as (low, high), times 2^-53.
float fraction(uvec2 bits) { return (float(bits.y) + float(bits.x) * exp2(-32.0)) * exp2(-21.0); }

void main() {
  if (item_index() >= count) return;
  int item = int(item_index()), used = int(word_at(Address(state), BLOCK));
  used = clamp(used, 0, BLOCK);
  if (item <= BLOCK) {
    int end = used + 2 * numbers, start = max(end - 1, 0) / BLOCK * BLOCK;
    uint word = item < BLOCK ? word_at(Address(words), start + item) : uint(end - start);
    store(advance(Address(next_state), item, 4), 4, uvec4(word));
  }
  if (item >= numbers) return;
  uvec2 bits = uvec2(tempered(used + 2 * item + 1), tempered(used + 2 * item) & 0x1FFFFFu);
  precise float u = fraction(bits), rest = fraction(negate64(bits) & uvec2(~0u, 0x1FFFFFu));  // rest is 1 - u
  precise float number = -(bits.y < 0x100000u ? log_of_one_plus(-u) : sum_of(logarithm(rest)));
  store(advance(Address(target), item, SIZE_OF(TYPE)), SIZE_OF(TYPE), narrow_float(number, TYPE));
}
