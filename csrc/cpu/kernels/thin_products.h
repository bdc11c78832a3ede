// Products for a handful of query rows. Packing the keys and values would cost more than using them, so they are read
// where they lie, while as many bytes of the `stream` are fetched.
#pragma once

#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

// Whether they serve a call. They sum in another order than `multiply`, so both passes must agree on it: weights are
// only as good as the scores are repeatable. Summing across the lanes costs as much as a few vectors of features do.
bool is_thin(const Call& call, Index queries) {
  if (kPerWord > 1 || call.is_tiny()) return false;
  return queries * call.group() <= std::clamp<Index>(call.query.width / 8, 4, Call::kShortQuery);
}

// Calls `body` for groups of 4, 2 and 1 rows, with the first row and a constant for the size.
template <typename Body>
ALWAYS_INLINE void in_row_groups(Index rows, Body body) {
  Index row = 0;
  for (; row + 4 <= rows; row += 4) body(row, std::integral_constant<int, 4>());
  if (rows & 2) body(row, std::integral_constant<int, 2>());
  if (rows & 1) body(rows - 1, std::integral_constant<int, 1>());
}

template <int kRows, typename Element>
void dot_group(Panel scores, Panel queries, Rows keys, Index count, Stream& shared) {
  constexpr int kKeys = std::min(kLanes / kRows, 8);
  Stream stream = shared;  // So that it can be in registers.
  for (Index first = 0; first < count; first += kKeys) {
    const Element* key[kKeys];
    UNROLLED for (int k = 0; k < kKeys; ++k) key[k] = keys.row<Element>(std::min(first + k, count - 1));
    Vec sums[kLanes] = {};
    const auto add_features = [&](Index d, Index left) __attribute__((always_inline)) {
      stream.keep_up_with<kKeys * kLanes * sizeof(Element)>();
      UNROLLED for (int k = 0; k < kKeys; ++k) {
        const Vec part = read(key[k] + d, left);
        UNROLLED for (int r = 0; r < kRows; ++r) sums[r * kKeys + k] += load(queries[r] + d) * part;
      }
    };
    Index d = 0;
    for (; d + kLanes <= keys.width; d += kLanes) add_features(d, kLanes);
    if (d < keys.width) add_features(d, keys.width - d);

    float dots[kLanes];
    store(dots, reduce_each<Reduction::kSum>(sums));
    UNROLLED for (int r = 0; r < kRows; ++r) std::memcpy(scores[r] + first, dots + r * kKeys, sizeof(float) * kKeys);
  }
  shared = stream;
}

// scores[i][j] = queries[i] . keys[j]. The queries have zeros up to a whole vector.
void dot_rows(Panel scores, Panel queries, Index rows, Rows keys, Index count, Stream& stream) {
  with_stored_element(keys.dtype, [&]<typename Element>(Element) {
    in_row_groups(rows, [&](Index row, auto size) {
      dot_group<size, Element>(scores.from(row), queries.from(row), keys, count, stream);
    });
  });
}

// For the kVectors vectors of features from `d` on. Only a single one may be partial.
template <int kRows, int kVectors, typename Element>
void mix_group(Panel mixed, const float* decay, Panel weights, Rows values, Index d, Index count, Stream& shared) {
  Stream stream = shared;
  const Index left = kVectors > 1 ? kLanes : values.width - d;
  Vec sums[kRows][kVectors] = {};
  for (Index j = 0; j < count; ++j) {
    stream.keep_up_with<kVectors * kLanes * sizeof(Element)>();
    const Element* from = values.row<Element>(j) + d;
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Vec part = read(from + v * kLanes, left);
      UNROLLED for (int r = 0; r < kRows; ++r) sums[r][v] += weights[r][j] * part;
    }
  }
  UNROLLED for (int r = 0; r < kRows; ++r) {
    float* to = mixed[r] + d;
    const float factor = decay[r];
    UNROLLED for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, load(to + v * kLanes) * factor + sums[r][v]);
  }
  shared = stream;
}

// mixed[i] = decay[i] mixed[i] + the sum over j of weights[i][j] values[j].
void mix_rows(Panel mixed, const float* decay, Panel weights, Index rows, Rows values, Index count, Stream& stream) {
  constexpr int kVectors = kRegisters / 8;
  with_stored_element(values.dtype, [&]<typename Element>(Element) {
    in_row_groups(rows, [&](Index row, auto size) {
      for (Index d = 0; d < values.width;) {
        const bool is_wide = d + kVectors * kLanes <= values.width;
        auto* mix = is_wide ? mix_group<size, kVectors, Element> : mix_group<size, 1, Element>;
        mix(mixed.from(row), decay + row, weights.from(row), values, d, count, stream);
        d += is_wide ? kVectors * kLanes : kLanes;
      }
    });
  });
}

}  // namespace
}  // namespace jax_attn::cpu
