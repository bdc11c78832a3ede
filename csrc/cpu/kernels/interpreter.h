// Runs a user's function over a rectangle of scores: an instruction at a time, over a strip of rows that is small
// enough for all registers to stay in the L1 cache.
#pragma once

#include "cpu/kernels/operations.h"
#include "cpu/kernels/panels.h"

namespace jax_attn::cpu {
namespace {

constexpr Index kStrip = 16;

// Of one head's scores, within one tile.
struct Rectangle {
  Index example, head;
  Range queries, keys;
};

// A strip of 32-bit values. What is the same along rows, columns or diagonals is held once, and the steps say so.
struct Register {
  const float* data;
  Index row_step, column_step;  // The second is 1; or 0, and then each row has a vector of equal values.

  template <typename V>
  ALWAYS_INLINE V at(Index row, Index column) const {
    return load<V>(data + row * row_step + column * column_step);
  }
};

// One work item's part of the gradients of a function's operands.
class LearnedSums {
 public:
  double* row_for(const Table& gradient, const Rectangle& where) {
    const Index number = gradient.row_of(where.example, where.head);
    Sums& sums = rows_[gradient.row<float>(number)];
    sums.entries.resize(gradient.entries);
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

// What a program finds beside its operands. The tiles are those of `kTileNames`, and begin at the rectangle's corner.
struct Context {
  float* tiles[kTileNames.size()] = {};
  LearnedSums* sums = nullptr;
};

class StripInterpreter {
 public:
  StripInterpreter(const Program& program, const Rectangle& strip, const Context& context, Index first_row)
      : program_(program),
        strip_(strip),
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
        slots_[instruction.target].value = read(instruction, slots_[instruction.target].memory);
      } else if (operation <= Operation::kAddEntry) {
        add(instruction);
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

  float* tile(const Instruction& instruction) const { return context_.tiles[instruction.detail] + first_row_ * kTile; }

  void write_to(float* to, Register values) const {
    if (values.data == to) return;
    for (Index j = 0, rows = rows_, columns = columns_; j < columns; j += kLanes) {
      for (Index i = 0; i < rows; ++i) store(to + i * kTile + j, values.at<Vec>(i, j));
    }
  }

  // The strip's last query and its first key lie on this diagonal.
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

  Register read(const Instruction& instruction, float* to) {
    if (instruction.operation == Operation::kScore) return {tile(instruction), kTile, 1};
    if (instruction.operation == Operation::kLiteral) return store(to, Ints{} + instruction.detail), Register{to, 0, 0};

    const Table& table = program_.operands[instruction.detail];
    const auto* row = table.row<const std::uint32_t>(table.row_of(strip_.example, strip_.head));
    const auto repeated = [&](Index entry) { return Words{} + load<std::uint32_t>(row + entry); };
    // In place, unless whole vectors would reach beyond the row.
    const auto run_from = [&](Index first, Index count) -> const float* {
      if (first + count + kLanes <= table.entries) return reinterpret_cast<const float*>(row + first);
      store(to + count, Words{});
      return static_cast<float*>(std::memcpy(to, row + first, 4 * count));
    };

    switch (instruction.operation) {
      case Operation::kPerHead:
        store(to, repeated(0));
        return {to, 0, 0};
      case Operation::kPerQuery: {
        const Index first = table.place_of(strip_.example, strip_.queries.begin, rows_);
        for (Index i = 0; i < rows_; ++i) store(to + i * kLanes, repeated(first + i));
        return {to, kLanes, 0};
      }
      case Operation::kPerKey:
        return {run_from(strip_.keys.begin, columns_), 0, 1};
      case Operation::kPerDiagonal: {
        const Index count = rows_ + columns_ - 1;
        return {run_from(table.place_of(strip_.example, first_diagonal(), count), count) + rows_ - 1, -1, 1};
      }
      default:
        map(
            instruction, [row, last = Words{} + last_of(table)](Words at) { return gather(row, least(at, last)); },
            Words{});
        return {to, kTile, 1};
    }
  }

  static std::uint32_t last_of(const Table& table) { return std::min<Index>(table.entries - 1, INT32_MAX); }

  void add(const Instruction& instruction) const {
    const Table& gradient = program_.gradients[instruction.detail];
    double* const sums = context_.sums->row_for(gradient, strip_);
    const Register amounts = input(instruction, 0);
    const auto is_key = [&](Index j) { return lane_numbers() < std::int32_t(columns_ - j); };
    const auto amount = [&](Index i, Index j) { return is_key(j) ? amounts.at<Vec>(i, j) : Vec{}; };

    switch (instruction.operation) {
      case Operation::kAddPerHead:
      case Operation::kAddPerQuery: {
        const bool each = instruction.operation == Operation::kAddPerQuery;
        for (Index first = 0; first < rows_; first += kLanes) {
          Vec by_lane[kLanes] = {};
          const Index count = std::min<Index>(kLanes, rows_ - first);
          for (Index i = 0; i < count; ++i) {
            for (Index j = 0; j < columns_; j += kLanes) by_lane[i] += amount(first + i, j);
          }
          const Vec totals = reduce_each<Reduction::kSum>(by_lane);
          for (Index i = 0; i < count; ++i) sums[each ? strip_.queries.begin + first + i : 0] += totals[i];
        }
        return;
      }
      case Operation::kAddPerKey:
        return add_lines(sums + strip_.keys.begin, columns_, [&](Index i, Index j) { return amounts.at<Vec>(i, j); });
      case Operation::kAddPerDiagonal: {
        // With zeros on both sides of each row, a step back along the rows makes the diagonals columns.
        constexpr Index kStride = kStrip + kTile;
        alignas(64) float rows[kStrip * kStride + 2 * kStrip];
        for (Index i = 0; i <= rows_; ++i) {
          for (Index j = 0; j < (i < rows_ ? kStride : 2 * kStrip); j += kLanes) {
            const bool is_within = i < rows_ && j >= kStrip && j - kStrip < columns_;
            store(rows + i * kStride + j, is_within ? amount(i, j - kStrip) : Vec{});
          }
        }
        const float* first = rows + kStrip - (rows_ - 1);
        return add_lines(sums + first_diagonal(), rows_ + columns_ - 1,
                         [&](Index i, Index j) { return load(first + i * (kStride + 1) + j); });
      }
      default:
        const Register indices = input(instruction, 1);
        for (Index j = 0; j < columns_; j += kLanes) {
          for (Index i = 0; i < rows_; ++i) {
            const Vec values = amount(i, j);
            const Words at = least(indices.at<Words>(i, j), Words{} + last_of(gradient));
            UNROLLED for (int lane = 0; lane < kLanes; ++lane) sums[at[lane]] += values[lane];
          }
        }
    }
  }

  // Adds `vector_at(i, j)` of every row i to `count` sums.
  template <typename VectorAt>
  ALWAYS_INLINE void add_lines(double* sums, Index count, VectorAt vector_at) const {
    float totals[kStrip + kTile];
    for (Index j = 0; j < count; j += kLanes) {
      Vec total{};
      for (Index i = 0; i < rows_; ++i) total += vector_at(i, j);
      store(totals + j, total);
    }
    for (Index j = 0; j < count; ++j) sums[j] += totals[j];
  }

  const Program& program_;
  const Rectangle strip_;
  const Context& context_;
  const Index first_row_, rows_, columns_;
  Slot* slots_;
};

// Calls `use(first row, rows, result)` for each strip.
template <typename Use>
void interpret(const Program& program, const Rectangle& where, const Context& context, Use use) {
  for (Index first = 0; first < where.queries.size(); first += kStrip) {
    const Range queries = Range{where.queries.begin + first, where.queries.begin + first + kStrip} & where.queries;
    use(first, queries.size(),
        StripInterpreter(program, {where.example, where.head, queries, where.keys}, context, first).run());
  }
}

// For a program that stores its results.
void interpret(const Program& program, const Rectangle& where, const Context& context) {
  interpret(program, where, context, [](Index, Index, Register) {});
}

}  // namespace
}  // namespace jax_attn::cpu
