#include "cpu/workers.h"

#include <chrono>
#include <cstring>
#include <exception>
#include <memory>
#include <new>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jax_attn::cpu {
namespace {

constexpr std::align_val_t kCacheLine{64};

// The cost of waking a thread, in multiply-adds: about 25 microseconds of one core.
constexpr double kThreadWakeCost = 1.5e6;

// How long a waiting thread spins before it sleeps. Waking takes up to a tenth of this on a virtual machine.
constexpr std::chrono::microseconds kMaxSpinTime{1000};

struct Block {
  struct Free {
    void operator()(void* data) const { ::operator delete(data, kCacheLine); }
  };
  std::unique_ptr<void, Free> data;
  std::size_t bytes = 0;
};

// Small softmax weights are often denormal, and x86 takes over a hundred cycles for each operation on a denormal.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | kFlushResults | kFlushInputs); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushResults = 1 << 15, kFlushInputs = 1 << 6;
  unsigned saved_ = _mm_getcsr();
#elif defined(__aarch64__)
 public:
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | kFlush));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }

 private:
  static constexpr std::uint64_t kFlush = 1 << 24;
  std::uint64_t saved_;
#endif
};

// One parallel loop over work items. The calling thread may itself belong to the pool, whose other threads may all be
// busy. So it works too, and waits for items to finish, never for helper threads to start. A helper that starts late
// finds no item left, and touches nothing but this object.
class Job {
 public:
  Job(Index count, const Workers::Item& item) : count_(count), item_(item) {}

  void work() noexcept {
    [[maybe_unused]] const FlushDenormals flush;
    Index done = 0;
    for (Index number; (number = next_.fetch_add(1, std::memory_order_relaxed)) < count_; ++done) {
      try {
        Scratch scratch;
        item_(number, scratch);
      } catch (...) {
        if (!failed_.test_and_set()) error_ = std::current_exception();
      }
    }
    if (done > 0 && (finished_ += done) == count_) all_finished_.finish();
  }

  void wait() const {
    all_finished_.wait_for(1);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const Index count_;
  const Workers::Item& item_;
  std::atomic<Index> next_ = 0, finished_ = 0;
  Progress all_finished_;
  std::atomic_flag failed_;
  std::exception_ptr error_;
};

}  // namespace

void* Scratch::allocate_bytes(std::size_t bytes) {
  thread_local std::vector<Block> blocks;
  if (allocated_ == blocks.size()) blocks.emplace_back();
  Block& block = blocks[allocated_++];
  if (!block.data || block.bytes < bytes) {
    block.data.reset(::operator new(bytes, kCacheLine));
    block.bytes = bytes;
  }
#ifdef __SANITIZE_ADDRESS__
  // Fill with NaN, so that tests notice if uninitialised scratch reaches a result.
  std::memset(block.data.get(), 0xFF, bytes);
#endif
  return block.data.get();
}

Index Workers::threads_for(double cost) const {
  return static_cast<Index>(std::clamp(cost / kThreadWakeCost, 1.0, static_cast<double>(threads_)));
}

void Workers::run(Index count, double cost, const Item& item) const {
  if (count == 0) return;
  const auto job = std::make_shared<Job>(count, item);
  try {
    for (Index helper = 1; helper < std::min(count, threads_for(cost)); ++helper) schedule_([job] { job->work(); });
  } catch (const std::bad_alloc&) {
    // The helpers that did start refer to `item`, so the job must still run to completion.
  }
  job->work();
  job->wait();
}

void Progress::reach(Index step) {
  const std::lock_guard lock(mutex_);
  step_ = step;
  advanced_.notify_all();
}

void Progress::wait_for(Index step) const {
  const auto is_reached = [&] { return step_ >= step; };
  if (is_reached()) return;
  const auto deadline = std::chrono::steady_clock::now() + kMaxSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (is_reached()) return;
    std::this_thread::yield();  // The thread that we are waiting for may need this core.
  }
  std::unique_lock lock(mutex_);
  advanced_.wait(lock, is_reached);
}

}  // namespace jax_attn::cpu
