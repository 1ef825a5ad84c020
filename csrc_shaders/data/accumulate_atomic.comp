// Adds each element of the source to the exact sum for its place in the target.
// The tensors of indexing.glsl are target, source and index. The table has an entry for each offset in the target.
#version 460
#include "include/common.glsl"
#include "data/accumulate.glsl"
#include "data/exact_sums.glsl"

layout(constant_id = 2) const int INDEX = 8;  // the kind of index; see indexing.glsl

layout(push_constant) uniform Arguments {
  Source source, index;
  Target table, fault;
  Divisor sizes[3];
  int strides[12];
  uint count;
  int bound, step;
};

#include "data/indexing.glsl"

// Adds a signed 64-bit `value` to a sum, from digit number `first` up. Whichever addition overflows a digit carries.
void add_digits(Address sum, int first, uvec2 value) {
  int digit = int(value.x), next = int(value.y) + (digit < 0 ? 1 : 0);
  for (int at = first; at < DIGITS && (digit | next) != 0; at++) {
    int old = 0;
    if (digit != 0) old = int(atomicAdd(Write4(advance(sum, at, 4)).bits, uint(digit)));
    int total = int(uint(old) + uint(digit));
    bool overflowed = ((old ^ total) & (digit ^ total)) < 0;
    digit = next + (overflowed ? sign(digit) : 0);
    next = 0;
  }
}

void main() {
  if (item_index() >= count) return;
  ivec3 at = locate(item_index(), 1);
  Sum value = term(load(advance(Address(source), at.y, SIZE), SIZE), 0);
  int position = position_at(Address(index), at.z, INDEX, bound), first = 0;
  if (position < 0) return;
  Address sum = advance(Address(table), at.x + position * step, ENTRY_SIZE);
  if (!INTEGER) {
    bool negative = int(value.x) < 0;
    uint exponent = value.x >> 23 & 0xFFu, fraction = value.x & 0x7FFFFFu;
    if (exponent == 0xFFu) {
      atomicOr(Write4(advance(sum, DIGITS, 4)).bits, fraction != 0u ? ABOVE | BELOW : negative ? BELOW : ABOVE);
      return;
    }
    int place = max(int(exponent), 1) - 150 - UNIT;  // of the significand's last bit
    value = wide_product(exponent == 0u ? fraction : fraction | 0x800000u, 1u << (place & 31));
    if (negative) value = negate64(value);
    first = place >> 5;
  }
  add_digits(sum, first, value);
}
