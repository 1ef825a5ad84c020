// The functions that generated pointwise code is made of: see ops/pointwise/lowering.py. Their parameters are `const`,
// so that they are passed by value. A "word" is a push constant that the generator has added.
#include "pointwise/operations.glsl"

int word_as_int(const uint word) { return int(word); }
float word_as_float(const uint word) { return uintBitsToFloat(word); }
uvec2 words_as_integer(const uint low, const uint high) { return uvec2(low, high); }

int index_mul_add(const int a, const int b, const int c) { return a * b + c; }
int index_remainder(const int index, const int quotient, const uint size) { return index - quotient * int(size); }

int index_quotient(const int index, const uint size, const uint multiplier) {
  uint rest = uint(index);
  split(rest, Divisor(size, multiplier));
  return int(rest);
}

// Whether the element `lane` places after `position` is in the next row.
bool in_next_row(const int position, const int lane, const uint size) { return uint(position + lane) >= size; }
int choose_index(const bool first, const int a, const int b) { return first ? a : b; }
uvec4 choose_bits(const bool first, const uvec4 a, const uvec4 b) { return first ? a : b; }

uvec4 load_items(const Address base, const int offset, const int size, const int items) {
  return load(advance(base, offset, size), items * size);
}

void store_items(const Address base, const int offset, const int size, const int items, const uvec4 bits) {
  store(advance(base, offset, size), items * size, bits);
}

float float_in(const uvec4 bits, const int lane, const int type) { return unpack(bits, lane, type); }

uvec2 integer_in(const uvec4 bits, const int lane, const int type) {
  return widen_integer(item_of(bits, lane, SIZE_OF(type)), type);
}

// These build the bits to store, starting from `no_bits`.
uvec4 no_bits() { return uvec4(0); }

uvec4 with_word(const uvec4 bits, const int index, const uint word) {
  uvec4 result = bits;
  result[index] = word;
  return result;
}

uvec4 with_float(const uvec4 bits, const int lane, const float x) { return with_word(bits, lane, floatBitsToUint(x)); }

uvec4 with_pair(const uvec4 bits, const int pair, const float low, const float high, const int type) {
  return with_word(bits, pair, pack_pair(low, high, type));
}

uvec4 with_integer(const uvec4 bits, const int lane, const uvec2 value, const int type) {
  uvec4 result = bits;
  set_item(result, lane, SIZE_OF(type), narrow_integer(value, type));
  return result;
}

// These round or wrap a value as storing and reloading it would. The driver cannot tell that `zero` is 0, so it keeps
// both conversions.
float as_stored_float(const float x, const int type, const uint zero) {
  return unpack(uvec4(pack_pair(x, 0.0, type) ^ zero), 0, type);
}

uvec2 as_stored_integer(const uvec2 value, const int type) { return widen_integer(narrow_integer(value, type), type); }

// Uses the whole library, since the GLSL compiler drops what nothing uses. A hook's stub calls this.
void keep_library() {
  Address nowhere = Address(0);
  uvec4 bits = choose_bits(in_next_row(0, 0, 0u), no_bits(), load_items(Address(Source(nowhere)), 0, 4, 1));
  int index = choose_index(true, index_mul_add(word_as_int(0u), 0, 0), index_remainder(0, index_quotient(0, 1u, 1u), 1u));
  bits = with_float(bits, 0, as_stored_float(float_in(bits, 0, 0), 0, 0u));
  bits = with_pair(bits, 0, word_as_float(0u), 0.0, 0);
  bits = with_integer(bits, 0, as_stored_integer(integer_in(bits, 0, 0) + words_as_integer(0u, 0u), 0), 0);
  store_items(Address(Target(nowhere)), index, 4, 1, bits);
  keep_operations();
}
