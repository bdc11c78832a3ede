// Matrices in shared memory, in the swizzled layout that TMA writes and that wgmma and ldmatrix read without conflicts.
#pragma once

#include "ptx/memory.cuh"

// The widest swizzle whose panels divide so many bytes.
constexpr int widest_span(int bytes) { return (bytes | 128) & -(bytes | 128); }

// The matrix is cut into panels kSpan bytes wide, which lie one after another. Within a panel, each row's 16-byte
// chunks are permuted so that any eight consecutive rows spread a column of chunks over all the banks.
template <class T, int kRowCount, int kColumnCount, int kWidestSpan = 128>
struct SharedTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kRowBytes = kColumns * sizeof(T), kBytes = kRows * kRowBytes;
  static constexpr int kSpan = widest_span(kRowBytes | kWidestSpan);
  static constexpr int kPanelColumns = kSpan / sizeof(T), kPanels = kRowBytes / kSpan, kPanelBytes = kRows * kSpan;
  static_assert(kSpan >= 32 && kRows % 8 == 0);

  unsigned base;  // A multiple of 128; and for TMA and wgmma, which swizzle whole addresses, of 8 * kSpan.

  DEVICE unsigned end() const { return base + kBytes; }

  // The same tile in a later stage of a pipeline.
  DEVICE SharedTile stage(int index) const { return {base + index * kBytes}; }

  DEVICE unsigned address(unsigned row, unsigned column) const {
    const unsigned byte = column * sizeof(T), permutation = row * kSpan / 128 % (kSpan / 16) * 16;
    return base + byte / kSpan * kPanelBytes + row * kSpan + (byte % kSpan ^ permutation);
  }

  // From an element's address to that of the one `rows` below and `columns` to the right. With constant steps this is
  // one XOR and an immediate offset. `rows` is a multiple of 8, and `columns` shares no bit with the element's column.
  static DEVICE unsigned step(unsigned address, int rows, int columns) {
    const int bytes = columns * sizeof(T);
    return (address ^ bytes % kSpan) + bytes / kSpan * kPanelBytes + rows * kSpan;
  }
};

// Which axis of a tile is a product's k.
enum class SumOver { kColumns, kRows };
