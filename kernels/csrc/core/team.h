// One parallel region that outlasts many kernels. Its first thread calls them in order, and the others spin
// until a kernel offers them work.
#pragma once

#include <atomic>
#include <thread>

#include "core/simd.h"

namespace hmc {

// One turn of a loop that waits for another thread. That thread may need this core.
inline void relax(i64 spins) {
  constexpr i64 kSpinsBeforeYield = 1 << 12;
  if (spins > kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

class Team {
 public:
  // The one that this thread leads.
  static inline thread_local Team* current = nullptr;

  // Calls work(0) here, and work(worker) on each other thread that comes before that has returned. So a thread
  // that the system has put aside holds nobody up.
  template <class Work>
  void run(const Work& work) {
    context_ = &work;
    call_ = [](const void* context, int worker) { (*static_cast<const Work*>(context))(worker); };
    state_.store(++jobs_ * kJob + kOpen, std::memory_order_release);
    work(0);
    state_.fetch_sub(kOpen, std::memory_order_relaxed);
    for (i64 spins = 0; state_.load(std::memory_order_acquire) % kOpen; ++spins) relax(spins);
  }

  // For the other threads, until `dismiss`. `idle` does a little work, or returns false.
  template <class Idle>
  void serve(int worker, Idle&& idle) {
    for (i64 served = 0, spins = 0, state; (state = state_.load(std::memory_order_relaxed)) != kDismissed;) {
      if (!(state & kOpen) || state / kJob == served) {
        if (!idle()) relax(spins++);
      } else if (state_.compare_exchange_weak(state, state + 1, std::memory_order_acquire)) {
        served = state / kJob, spins = 0;
        call_(context_, worker);
        state_.fetch_sub(1, std::memory_order_release);
      }
    }
  }
  void dismiss() { state_.store(kDismissed, std::memory_order_relaxed); }

  int size = 1;

 private:
  // The state is a job's number, whether it may still be joined, and how many threads are in it.
  static constexpr i64 kOpen = 1 << 20, kJob = 2 * kOpen, kDismissed = -1;

  i64 jobs_ = 0;
  alignas(kCacheLine) std::atomic<i64> state_{0};
  void (*call_)(const void*, int) = nullptr;
  const void* context_ = nullptr;
};

}  // namespace hmc
