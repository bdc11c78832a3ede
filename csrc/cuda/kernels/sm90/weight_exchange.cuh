// Passes attention weights from one consumer warpgroup to another that has the same rows.
//
// Each thread reads the registers that its counterpart wrote. So the weights stay in wgmma's register layout, and wgmma
// never reads this memory.
#pragma once

#include "sm90/mma.cuh"
#include "sm90/pipeline.cuh"

// A factor for each of a thread's rows, in its first column. As a fragment it can stand in for the output accumulator,
// and so learn what the online softmax multiplies that by.
using RowFactors = Fragment<16, 8>;

DEVICE RowFactors unit_row_factors() { return {{{1, 1, 1, 1}}}; }

// The shared memory for one message: row factors, and the weights of kKeys keys. With no keys it takes no room.
template <int kKeys>
struct WeightExchange {
  static constexpr int kThreads = kKeys ? 128 : 1;

  uint4 weights[kKeys ? kKeys / 16 : 1][kThreads];
  float2 factors[kThreads];
  Pipeline<1> pipeline;

  DEVICE void init() { pipeline.init(4, 4); }
};

template <int kKeys>
class WeightSender {
 public:
  DEVICE explicit WeightSender(WeightExchange<kKeys>& exchange) : exchange_(exchange), state_(exchange.pipeline) {}

  // Sends the factors, with or without one `RegisterOperand`.
  template <class... Weights>
  DEVICE void send(const RowFactors& factors, const Weights&... weights) {
    const int thread = thread_index() % 128;
    auto write = [&](const auto& blocks) {
      UNROLLED_FOR (int k = 0; k < kKeys / 16; ++k) {
        exchange_.weights[k][thread] = {blocks[k][0], blocks[k][1], blocks[k][2], blocks[k][3]};
      }
    };
    state_.acquire();
    exchange_.factors[thread] = {factors.at(0, 0), factors.at(1, 0)};
    (write(weights.blocks), ...);
    state_.release();
  }

 private:
  WeightExchange<kKeys>& exchange_;
  PipelineWriter<1> state_;
};

template <int kKeys>
class WeightReceiver {
 public:
  DEVICE explicit WeightReceiver(WeightExchange<kKeys>& exchange) : exchange_(exchange), state_(exchange.pipeline) {}

  // Returns the next message's factors, and fills `weights` if that message has some.
  template <class... Weights>
  DEVICE RowFactors receive(Weights&... weights) {
    const int thread = thread_index() % 128;
    auto read = [&](auto& blocks) {
      UNROLLED_FOR (int k = 0; k < kKeys / 16; ++k) {
        const uint4 words = exchange_.weights[k][thread];
        blocks[k][0] = words.x, blocks[k][1] = words.y, blocks[k][2] = words.z, blocks[k][3] = words.w;
      }
    };
    state_.acquire();
    const auto [upper, lower] = exchange_.factors[thread];
    (read(weights.blocks), ...);
    state_.release();
    return {{{upper, upper, lower, lower}}};
  }

 private:
  WeightExchange<kKeys>& exchange_;
  PipelineReader<1> state_;
};
