// Applies an epilogue to vectors of up to 16 bytes. The including file defines VECTOR, and has the push constant `target`.
// OUT_VECTOR must be the lesser of VECTOR and 4.

// Passes a vector of results through the epilogue, four at a time, and stores it. `first` and `second` are preloaded
// for its halves.
void finish(vec4 values[2], Preloaded first, Preloaded second, int inner, int outer, int at) {
  vec4 low = epilogue(values[0], first, inner, outer, at);
  vec4 high = VECTOR > 4 ? epilogue(values[1], second, inner + 4, outer, at + 4) : vec4(0);
  const int TOGETHER = VECTOR * OUT_SIZE > 16 ? 4 : VECTOR;
  store(advance(Address(target), at, OUT_SIZE), TOGETHER * OUT_SIZE, pack(low, high, OUT_TYPE));
  if (TOGETHER < VECTOR) store(advance(Address(target), at + 4, OUT_SIZE), 16, floatBitsToUint(high));
}

Preloaded preload_half(int inner, int which) { return preload(VECTOR > 4 ? inner + 4 * which : inner); }

// As `finish`, for a shader that preloads nothing ahead.
void finish_at(vec4 values[2], int inner, int outer, int at) {
  finish(values, preload_half(inner, 0), preload_half(inner, 1), inner, outer, at);
}
