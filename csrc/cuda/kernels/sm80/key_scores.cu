// The scores that `top_keys` ranks, on mma.sync: score[t, s] = sum over h of weight[t, h] * relu(query[t, h] . key[s]).
//
// A block keeps one tile of keys as the rows of its GEMMs, and iterates over kBlockQueries queries. The columns are the
// queries' heads, with each group padded to a multiple of eight. So one query fills a GEMM as well as many do, a thread
// adds up most of a group by itself, and the products never leave the registers. No mask is applied here, but tiles
// that the caller does not want are left unwritten.
#include "sm80/copy.cuh"
#include "sm80/mma.cuh"

constexpr int kWarpKeys = Tiles::kKeys / (Tiles::kThreads / 32), kStepHeads = Tiles::kQueries;

using KeyTile = SharedTile<Element, Tiles::kKeys, Tiles::kHeadDim>;
using HeadTile = SharedTile<Element, kStepHeads, Tiles::kHeadDim>;  // There are two: one loads while the other is read.
using Products = Fragment<kWarpKeys, kStepHeads>;
static_assert(KeyTile::kBytes + 2 * HeadTile::kBytes == Tiles::kSharedBytes);
static_assert(kPaddedGroup % 8 == 0 && Products::kThreadRows <= 4);

extern "C" __global__ void __launch_bounds__(Tiles::kThreads) KERNEL_NAME(const __grid_constant__ Parameters p) {
  unsigned index = blockIdx.x;
  const int key_tiles = ceil_div(p.keys, Tiles::kKeys), key_heads = unsigned(p.heads) / p.group_size;
  const int key_tile = pop_coordinate(index, key_tiles);
  const int query_tile = pop_coordinate(index, ceil_div(p.queries, kBlockQueries));
  const int key_head = pop_coordinate(index, key_heads), example = index;
  if (!p.wanted_tiles[query_tile * key_tiles + key_tile]) return;

  const int first_key = key_tile * Tiles::kKeys, first_query = query_tile * kBlockQueries;
  const int columns = min(kBlockQueries, p.queries - first_query) * kPaddedGroup;
  const int64 first_row = (int64(example) * key_heads + key_head) * p.queries + first_query;
  const float* weights = p.weights + first_row * kPaddedGroup + lane_column();
  // Each lane of a quad stores one of the keys that the quad holds.
  const int warp_key = warp_index() * kWarpKeys, own_row = lane_index() % 4;
  const int own_key = first_key + warp_key + lane_row() + Products::row_offset(own_row);
  const bool has_key = own_row < Products::kThreadRows && own_key < p.keys;
  float* score = p.scores + first_row * p.keys + own_key;

  const KeyTile keys{shared_address(shared_memory)};
  const HeadTile heads{keys.end()};
  auto load_heads = [&](int stage, int first_column) {
    async_copy_tile<Options::kHeadDim>(heads.stage(stage), columns - first_column, [&](unsigned column) {
      column += first_column;
      const int head = key_head * p.group_size + min(int(column % kPaddedGroup), p.group_size - 1);
      return row_pointer(p.query, example, head, first_query + column / kPaddedGroup);
    });
  };
  async_copy_tile<Options::kHeadDim>(keys, p.key, key_example(p, example), key_head, first_key, p.keys);
  load_heads(0, 0);
  round_tiles_to_tf32(keys);

  float sums[Products::kThreadRows] = {};
  for (int first_column = 0, stage = 0; first_column < columns; first_column += kStepHeads, stage ^= 1) {
    wait_for_tiles(heads.stage(stage));
    if (first_column + kStepHeads < columns) load_heads(stage ^ 1, first_column + kStepHeads);
    Products products;
    products.clear();
    gemm(products, operand_a<Major::kK>(keys, warp_key), operand_b<Major::kK>(heads.stage(stage), 0));

    // A thread has two of each eight heads.
    UNROLLED_FOR (int c = 0; c < Products::kThreadColumns; c += 2) {
      const unsigned column = first_column + Products::column_offset(c);
      if (column >= columns) break;
      const float2 pair = *reinterpret_cast<const float2*>(weights + column);
      UNROLLED_FOR (int i = 0; i < 2; ++i) {
        // Padding is skipped, since its weight of 0 would turn an infinite product into NaN.
        if (int(column % kPaddedGroup) + lane_column() + i >= p.group_size) continue;
        UNROLLED_FOR (int r = 0; r < Products::kThreadRows; ++r) {
          sums[r] = fmaf(i == 0 ? pair.x : pair.y, max_propagate_nan(products.at(r, c + i), 0), sums[r]);
        }
      }
      if ((column + 8) % kPaddedGroup != 0) continue;

      float own_sum = 0;
      UNROLLED_FOR (int r = 0; r < Products::kThreadRows; ++r) {
        const float sum = quad_sum(sums[r]);
        own_sum = r == own_row ? sum : own_sum, sums[r] = 0;
      }
      if (has_key) *score = own_sum;
      score += p.keys;
    }
  }
}
