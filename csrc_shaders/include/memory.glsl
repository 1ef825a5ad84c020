// Untyped loads and stores of 1, 2, 4, 8 or 16 aligned bytes at a device address.

// The types of the addresses in push constants. The host reads which one is used in order to place barriers.
layout(buffer_reference) readonly buffer Source { uint unused; };
layout(buffer_reference) writeonly buffer Target { uint unused; };

layout(buffer_reference, buffer_reference_align = 4) restrict readonly buffer Read4 { uint bits; };
layout(buffer_reference, buffer_reference_align = 8) restrict readonly buffer Read8 { uvec2 bits; };
layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Read16 { uvec4 bits; };
layout(buffer_reference, buffer_reference_align = 4) restrict buffer Write4 { uint bits; };
layout(buffer_reference, buffer_reference_align = 8) restrict writeonly buffer Write8 { uvec2 bits; };
layout(buffer_reference, buffer_reference_align = 16) restrict writeonly buffer Write16 { uvec4 bits; };

// `advance` adds count * size bytes to an address, in 64 bits. Array indexing would not do: drivers may compute its
// offset in 32 bits, which wraps at 4 GiB.
#if PORTABLE
#define Address uvec2
Address advance(Address at, int count, int size) {
  int high, low;
  uint carry;
  imulExtended(count, size, high, low);
  uint sum = uaddCarry(at.x, uint(low), carry);
  return Address(sum, at.y + uint(high) + carry);
}
Address word_of(Address at) { return Address(at.x & ~3u, at.y); }
int bit_in_word(Address at) { return int(at.x & 3u) * 8; }
#else
#define Address uint64_t
layout(buffer_reference, buffer_reference_align = 2) restrict readonly buffer Read2 { uint16_t bits; };
layout(buffer_reference, buffer_reference_align = 2) restrict writeonly buffer Write2 { uint16_t bits; };
Address advance(Address at, int count, int size) { return at + Address(int64_t(count) * int64_t(size)); }
Address word_of(Address at) { return at & ~3ul; }
int bit_in_word(Address at) { return int(uint(at) & 3u) * 8; }
#endif

// Loads `bytes` bytes into the low end of the result. The rest is zero.
uvec4 load(Address at, int bytes) {
  if (bytes == 16) return Read16(at).bits;
  if (bytes == 8) return uvec4(Read8(at).bits, 0, 0);
  if (bytes == 4) return uvec4(Read4(at).bits, 0, 0, 0);
#if !PORTABLE
  if (bytes == 2) return uvec4(uint(Read2(at).bits), 0, 0, 0);
#endif
  return uvec4(bitfieldExtract(Read4(word_of(at)).bits, bit_in_word(at), 8 * bytes), 0, 0, 0);
}

// Stores the low `bytes` bytes of `bits`.
void store(Address at, int bytes, uvec4 bits) {
  if (bytes == 16) Write16(at).bits = bits;
  else if (bytes == 8) Write8(at).bits = bits.xy;
  else if (bytes == 4) Write4(at).bits = bits.x;
#if !PORTABLE
  else if (bytes == 2) Write2(at).bits = uint16_t(bits.x);
#endif
  else {
    // Other invocations may be writing the rest of the word.
    uint mask = (bytes == 1 ? 0xFFu : 0xFFFFu) << bit_in_word(at);
    atomicAnd(Write4(word_of(at)).bits, ~mask);
    atomicOr(Write4(word_of(at)).bits, bits.x << bit_in_word(at) & mask);
  }
}

// Extracts item number `lane` from a vector of items of `bytes` bytes each.
uvec4 item_of(uvec4 bits, int lane, int bytes) {
  if (bytes == 16) return bits;
  if (bytes == 8) return uvec4(lane == 0 ? bits.xy : bits.zw, 0, 0);
  uint word = bits[lane * bytes / 4 & 3];
  return uvec4(bytes == 4 ? word : bitfieldExtract(word, lane * bytes % 4 * 8, 8 * bytes), 0, 0, 0);
}

// Inserts an item as number `lane` of a vector. That lane, and the item's unused bytes, must be zero.
void set_item(inout uvec4 bits, int lane, int bytes, uvec4 item) {
  if (bytes == 16) bits = item;
  else if (bytes == 8) bits |= lane == 0 ? item : item.zwxy;
  else bits[lane * bytes / 4 & 3] |= item.x << lane * bytes % 4 * 8;
}
