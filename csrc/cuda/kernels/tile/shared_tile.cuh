// Matrices in shared memory, in the swizzled layout that TMA writes and that wgmma and ldmatrix read without conflicts.
#pragma once

#include "ptx/memory.cuh"

// The widest swizzle, in bytes, that divides a row of `bytes`: gcd(bytes, 128).
constexpr int widest_swizzle(int bytes) { return (bytes | 128) & -(bytes | 128); }

// The matrix is cut into column panels that are kSwizzleBytes wide and stored one after another. Within a panel, each
// row's 16-byte chunks are permuted so that any eight consecutive rows spread a column of chunks over all the banks.
template <class T, int kRowCount, int kColumnCount, int kMaxSwizzleBytes = 128>
struct SharedTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kRowBytes = kColumns * sizeof(T), kBytes = kRows * kRowBytes;
  static constexpr int kSwizzleBytes = widest_swizzle(kRowBytes | kMaxSwizzleBytes);
  static constexpr int kPanelColumns = kSwizzleBytes / sizeof(T), kPanels = kRowBytes / kSwizzleBytes;
  static constexpr int kPanelBytes = kRows * kSwizzleBytes;
  static_assert(kSwizzleBytes >= 32 && kRows % 8 == 0);

  // The shared-memory address: a multiple of 128. TMA and wgmma swizzle absolute addresses, so for them it must be a
  // multiple of 8 * kSwizzleBytes.
  unsigned base;

  DEVICE unsigned end() const { return base + kBytes; }

  // The same tile in a later stage of a pipeline.
  DEVICE SharedTile stage(int index) const { return {base + index * kBytes}; }

  DEVICE unsigned address(unsigned row, unsigned column) const {
    const unsigned byte = column * sizeof(T), permutation = row * kSwizzleBytes / 128 % (kSwizzleBytes / 16) * 16;
    return base + byte / kSwizzleBytes * kPanelBytes + row * kSwizzleBytes + (byte % kSwizzleBytes ^ permutation);
  }

  // Moves an element's address `rows` down and `columns` to the right. With constant arguments this is one XOR and an
  // immediate offset. `rows` must be a multiple of 8, and `columns` must share no set bit with the element's column.
  static DEVICE unsigned advance(unsigned address, int rows, int columns) {
    const int bytes = columns * sizeof(T);
    return (address ^ bytes % kSwizzleBytes) + bytes / kSwizzleBytes * kPanelBytes + rows * kSwizzleBytes;
  }
};

// Which axis of a GEMM operand is contiguous, as in CUTLASS. The GEMM sums over the columns of a K-major tile, and over
// the rows of an MN-major one.
enum class Major { kK, kMN };
