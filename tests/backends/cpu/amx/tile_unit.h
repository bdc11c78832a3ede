// A stand-in for AMX's tile registers and the instructions on them, after Intel's Software Developer's Manual. It
// aborts where the processor would raise an exception.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

class TileUnit {
 public:
  bool is_configured() const { return is_configured_; }

  void configure(const void* configuration) {
    const auto* bytes = static_cast<const std::uint8_t*>(configuration);
    require(bytes[0] == 1, "the palette must be 1");
    for (int i = 1; i < 16; ++i) require(bytes[i] == 0, "the start row and the reserved bytes must be 0");
    for (int i = 0; i < 16; ++i) {
      const int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, rows = bytes[48 + i];
      require(row_bytes <= (i < 8 ? 64 : 0) && rows <= 16 && (rows == 0) == (row_bytes == 0),
              "a tile's shape is invalid");
      if (i < 8) tiles_[i] = {rows, row_bytes, {}};
    }
    is_configured_ = true;
  }

  void release() { is_configured_ = false; }

  void zero(int number) { std::memset(tile(number).words, 0, sizeof(Tile::words)); }

  void load(int number, const void* from, std::int64_t stride) {
    zero(number);
    Tile& to = tile(number);
    for (int i = 0; i < to.rows; ++i)
      std::memcpy(to.words[i], static_cast<const char*>(from) + i * stride, to.row_bytes);
  }

  void store(int number, void* to, std::int64_t stride) {
    const Tile& from = tile(number);
    for (int i = 0; i < from.rows; ++i) std::memcpy(static_cast<char*>(to) + i * stride, from.words[i], from.row_bytes);
  }

  // tdpbf16ps: the even and the odd elements are summed apart, and subnormal numbers count as 0.
  void multiply_add(int sums_number, int lhs_number, int rhs_number) {
    require(sums_number != lhs_number && sums_number != rhs_number && lhs_number != rhs_number, "tiles must differ");
    Tile& sums = tile(sums_number);
    const Tile &lhs = tile(lhs_number), &rhs = tile(rhs_number);
    require(sums.rows == lhs.rows && sums.row_bytes == rhs.row_bytes && lhs.row_bytes == 4 * rhs.rows, "shapes differ");
    for (int m = 0; m < sums.rows; ++m) {
      float even[16] = {}, odd[16] = {};
      for (int k = 0; k < rhs.rows; ++k) {
        for (int n = 0; n < 16; ++n) {
          even[n] += flushed(lhs.words[m][k] << 16) * flushed(rhs.words[k][n] << 16);
          odd[n] += flushed(lhs.words[m][k] & 0xFFFF0000) * flushed(rhs.words[k][n] & 0xFFFF0000);
        }
      }
      for (int n = 0; n < sums.row_bytes / 4; ++n) {
        const float sum = flushed(sums.words[m][n]) + (even[n] + odd[n]);
        sums.words[m][n] = std::bit_cast<std::uint32_t>(flushed(std::bit_cast<std::uint32_t>(sum)));
      }
    }
  }

  static void require(bool condition, const char* message) {
    if (condition) return;
    std::fprintf(stderr, "AMX: %s\n", message);
    std::abort();
  }

 private:
  struct Tile {
    int rows, row_bytes;
    std::uint32_t words[16][16];
  };

  static float flushed(std::uint32_t bits) {
    return std::bit_cast<float>(bits & 0x7F800000 ? bits : bits & 0x80000000);
  }

  Tile& tile(int number) {
    require(is_configured_ && number < 8 && tiles_[number].rows > 0, "a tile is used that is not configured");
    return tiles_[number];
  }

  bool is_configured_ = false;
  Tile tiles_[8] = {};
};
