// Returns a bit for each of the four bytes of `word` that is not zero.
uint nonzero_bytes(uint word) {
  uint high = ((word & 0x7F7F7F7Fu) + 0x7F7F7F7Fu | word) & 0x80808080u;
  return (high >> 7) * 0x10204080u >> 28;
}
