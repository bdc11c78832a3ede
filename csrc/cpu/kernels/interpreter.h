// Interprets a user's `score_mod` or `mask_mod` over a region of scores. Each instruction runs over a whole strip of
// rows, which is small enough for all the program's registers to stay in the L1 cache.
#pragma once

#include "cpu/kernels/operations.h"
#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

constexpr Index kStrip = 16;

// A rectangle of one head's scores, within one tile.
struct ScoreRegion {
  Index example, head;
  Range queries, keys;
};

// The same region, by the indices that it has in the arrays. They differ only in a packed call.
ScoreRegion in_arrays(const Call& call, const ScoreRegion& region) {
  if (!call.is_packed()) return region;
  const PackedSequence& sequence = call.packed[region.example];
  return {sequence.entry, region.head, region.queries + sequence.queries.begin, region.keys + sequence.keys.begin};
}

// One 32-bit value for each score of a strip. A value that is constant along rows, columns or diagonals is stored once,
// and broadcast by the steps.
struct Register {
  const float* data;
  Index row_step, column_step;  // `column_step` is 1, or 0 if each row is one vector of equal values.

  template <typename V>
  ALWAYS_INLINE V at(Index row, Index column) const {
    return load<V>(data + row * row_step + column * column_step);
  }
};

// One work item's contribution, summed in float64, to the gradients of the arrays that a user's function reads.
class LearnedSums {
 public:
  // Returns the sums for some `entries` of the region's row. Two such ranges must be the same, or else disjoint.
  double* sums_for(const OperandTable& gradient, const ScoreRegion& region, Range entries) {
    const Index number = gradient.row_of(region.example, region.head);
    Sums& sums = rows_[gradient.row<float>(number) + entries.begin];
    sums.entries.resize(entries.size());
    return sums.entries.data();
  }

  void add_to_gradients() const {
    for (const auto& [to, sums] : rows_) {
      for (std::size_t i = 0; i < sums.entries.size(); ++i) to[i] += sums.entries[i];
    }
  }

 private:
  struct Sums {
    std::vector<double> entries;
  };
  std::map<float*, Sums> rows_;
};

// The memory that a program uses besides its operands. `tiles` is indexed like `kTileNames`, and each points to the
// region's first score.
struct ProgramContext {
  float* tiles[kTileNames.size()] = {};
  LearnedSums* sums = nullptr;
};

class StripInterpreter {
 public:
  StripInterpreter(const Program& program, const ScoreRegion& strip, const ProgramContext& context, Index first_row)
      : program_(program),
        strip_(in_arrays(program.call, strip)),
        example_queries_(program.call.query_rows(strip.example)),
        example_keys_(program.call.key_rows(strip.example)),
        context_(context),
        first_row_(first_row),
        rows_(strip.queries.size()),
        columns_(strip.keys.size()) {
    thread_local std::vector<Slot> slots;
    if (std::ssize(slots) < program.registers) slots.resize(program.registers);
    slots_ = slots.data();
  }

  // Returns the program's result.
  Register run() {
    for (const Instruction& instruction : program_.instructions) {
      const Operation operation = instruction.operation;
      if (operation == Operation::kResult) return input(instruction, 0);
      if (operation == Operation::kStore) {
        write_to(tile(instruction), input(instruction, 0));
      } else if (operation <= Operation::kEntry) {
        slots_[instruction.target].value = read_operand(instruction, slots_[instruction.target].memory);
      } else if (operation <= Operation::kAddEntry) {
        accumulate_gradient(instruction);
      } else {
        dispatch(instruction, [&](auto function, auto type) { map(instruction, function, type); });
      }
    }
    __builtin_unreachable();
  }

 private:
  struct Slot {
    alignas(64) float memory[kStrip * kTile];
    Register value;
  };

  Register input(const Instruction& instruction, int number) const { return slots_[instruction.inputs[number]].value; }

  float* tile(const Instruction& instruction) const {
    return context_.tiles[instruction.immediate] + first_row_ * kTile;
  }

  void write_to(float* to, Register values) const {
    if (values.data == to) return;
    for (Index j = 0, rows = rows_, columns = columns_; j < columns; j += kLanes) {
      for (Index i = 0; i < rows; ++i) store(to + i * kTile + j, values.at<Vec>(i, j));
    }
  }

  // The strip's lowest diagonal: that of its last query and first key. Diagonal 0 is the call's last query and first
  // key.
  Index first_diagonal() const { return strip_.keys.begin + program_.queries - strip_.queries.end; }

  template <typename Function, typename V>
  ALWAYS_INLINE void map(const Instruction& instruction, Function function, V) {
    const Register a = input(instruction, 0), b = input(instruction, 1), c = input(instruction, 2);
    float* const to = slots_[instruction.target].memory;
    const Index rows = rows_, columns = columns_;
    for (Index j = 0; j < columns; j += kLanes) {
      for (Index i = 0; i < rows; ++i) {
        if constexpr (std::is_invocable_v<Function, V>) {
          store(to + i * kTile + j, function(a.at<V>(i, j)));
        } else if constexpr (std::is_invocable_v<Function, V, V>) {
          store(to + i * kTile + j, function(a.at<V>(i, j), b.at<V>(i, j)));
        } else {
          store(to + i * kTile + j, function(a.at<V>(i, j), b.at<V>(i, j), c.at<V>(i, j)));
        }
      }
    }
    slots_[instruction.target].value = {to, kTile, 1};
  }

  Register read_operand(const Instruction& instruction, float* to) {
    if (instruction.operation == Operation::kScore) return {tile(instruction), kTile, 1};
    if (instruction.operation == Operation::kLiteral)
      return store(to, Ints{} + instruction.immediate), Register{to, 0, 0};

    const OperandTable& table = program_.operands[instruction.immediate];
    const auto* row = table.row<const std::uint32_t>(table.row_of(strip_.example, strip_.head));
    const auto broadcast = [&](Index entry) { return Words{} + load<std::uint32_t>(row + entry); };
    // Points into the operand, or into a padded copy if loading whole vectors would overrun its row.
    const auto contiguous = [&](Index first, Index count) -> const float* {
      if (first + count + kLanes <= table.entries) return reinterpret_cast<const float*>(row + first);
      store(to + count, Words{});
      return static_cast<float*>(std::memcpy(to, row + first, 4 * count));
    };

    switch (instruction.operation) {
      case Operation::kPerHead:
        store(to, broadcast(0));
        return {to, 0, 0};
      case Operation::kPerQuery: {
        const Index first = table.entry_offset(strip_.example, strip_.queries.begin, rows_);
        for (Index i = 0; i < rows_; ++i) store(to + i * kLanes, broadcast(first + i));
        return {to, kLanes, 0};
      }
      case Operation::kPerKey:
        return {contiguous(strip_.keys.begin, columns_), 0, 1};
      case Operation::kPerDiagonal: {
        const Index count = rows_ + columns_ - 1;
        return {contiguous(table.entry_offset(strip_.example, first_diagonal(), count), count) + rows_ - 1, -1, 1};
      }
      default:
        map(
            instruction, [row, last = Words{} + last_entry(table)](Words at) { return gather(row, minimum(at, last)); },
            Words{});
        return {to, kTile, 1};
    }
  }

  static std::uint32_t last_entry(const OperandTable& table) { return std::min<Index>(table.entries - 1, INT32_MAX); }

  void accumulate_gradient(const Instruction& instruction) const {
    const OperandTable& gradient = program_.gradients[instruction.immediate];
    // A packed sequence keeps sums only for its own tokens.
    const Range entries = instruction.operation == Operation::kAddPerQuery ? example_queries_
                          : instruction.operation == Operation::kAddPerKey ? example_keys_
                                                                           : Range{0, gradient.entries};
    double* const sums = context_.sums->sums_for(gradient, strip_, entries);
    const Register addends = input(instruction, 0);
    const auto is_key = [&](Index j) { return lane_indices() < std::int32_t(columns_ - j); };
    const auto addend = [&](Index i, Index j) { return is_key(j) ? addends.at<Vec>(i, j) : Vec{}; };

    switch (instruction.operation) {
      case Operation::kAddPerHead:
      case Operation::kAddPerQuery: {
        const bool is_per_query = instruction.operation == Operation::kAddPerQuery;
        for (Index first = 0; first < rows_; first += kLanes) {
          Vec by_lane[kLanes] = {};
          const Index count = std::min<Index>(kLanes, rows_ - first);
          for (Index i = 0; i < count; ++i) {
            for (Index j = 0; j < columns_; j += kLanes) by_lane[i] += addend(first + i, j);
          }
          const Vec totals = reduce_rows<Reduction::kSum>(by_lane);
          const Index first_entry = strip_.queries.begin + first - entries.begin;
          for (Index i = 0; i < count; ++i) sums[is_per_query ? first_entry + i : 0] += totals[i];
        }
        return;
      }
      case Operation::kAddPerKey:
        return add_column_sums(sums + (strip_.keys.begin - entries.begin), columns_,
                               [&](Index i, Index j) { return addends.at<Vec>(i, j); });
      case Operation::kAddPerDiagonal: {
        // Pad each row with zeros on both sides. Reading with a stride of one more then turns diagonals into columns.
        constexpr Index kStride = kStrip + kTile;
        alignas(64) float rows[kStrip * kStride + 2 * kStrip];
        for (Index i = 0; i <= rows_; ++i) {
          for (Index j = 0; j < (i < rows_ ? kStride : 2 * kStrip); j += kLanes) {
            const bool is_within = i < rows_ && j >= kStrip && j - kStrip < columns_;
            store(rows + i * kStride + j, is_within ? addend(i, j - kStrip) : Vec{});
          }
        }
        const float* first = rows + kStrip - (rows_ - 1);
        return add_column_sums(sums + first_diagonal(), rows_ + columns_ - 1,
                               [&](Index i, Index j) { return load(first + i * (kStride + 1) + j); });
      }
      default:
        const Register indices = input(instruction, 1);
        for (Index j = 0; j < columns_; j += kLanes) {
          for (Index i = 0; i < rows_; ++i) {
            const Vec values = addend(i, j);
            const Words at = minimum(indices.at<Words>(i, j), Words{} + last_entry(gradient));
            UNROLLED for (int lane = 0; lane < kLanes; ++lane) sums[at[lane]] += values[lane];
          }
        }
    }
  }

  // For each of `count` columns j, adds the sum over the rows i of `vector_at(i, j)` to sums[j].
  template <typename VectorAt>
  ALWAYS_INLINE void add_column_sums(double* sums, Index count, VectorAt vector_at) const {
    float totals[kStrip + kTile];
    for (Index j = 0; j < count; j += kLanes) {
      Vec total{};
      for (Index i = 0; i < rows_; ++i) total += vector_at(i, j);
      store(totals + j, total);
    }
    for (Index j = 0; j < count; ++j) sums[j] += totals[j];
  }

  const Program& program_;
  const ScoreRegion strip_;  // By its indices in the arrays, like the next two.
  const Range example_queries_, example_keys_;
  const ProgramContext& context_;
  const Index first_row_, rows_, columns_;
  Slot* slots_;
};

// Runs the program on each strip of the region, and calls `callback(first_row, rows, result)` after each.
template <typename Callback>
void interpret(const Program& program, const ScoreRegion& region, const ProgramContext& context, Callback callback) {
  for (Index first = 0; first < region.queries.size(); first += kStrip) {
    const Range queries = Range{region.queries.begin + first, region.queries.begin + first + kStrip} & region.queries;
    callback(first, queries.size(),
             StripInterpreter(program, {region.example, region.head, queries, region.keys}, context, first).run());
  }
}

// Runs a program that writes its results to the context's tiles.
void interpret(const Program& program, const ScoreRegion& region, const ProgramContext& context) {
  interpret(program, region, context, [](Index, Index, Register) {});
}

}  // namespace
}  // namespace jax_attn::cpu
