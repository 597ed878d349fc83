// Records which worker ran which stage when. While nothing records, each function here is one test of a flag.
#pragma once

#include <atomic>

#include "api.h"

namespace hmc::profile {

constexpr i64 kNoOwner = -1;

// One kernel call, from entry to return.
class Call;

namespace detail {
extern std::atomic<Recording*> recording;
void begin_call(Call& call), end_call(Call& call), end_worker();
void begin_worker(const Call& call, int worker, int team), begin_task(i64 task), wait(), end_work(), end_trigger();
void stage(const char* name, i64 owner), own(i64 owner), count(double flop, double bytes, Dtype dtype);
const Call* current();
}  // namespace detail

inline bool on() { return __builtin_expect(detail::recording.load(std::memory_order_relaxed) != nullptr, 0); }

class Call {
 public:
  explicit Call(const char* kernel) : kernel(kernel) {
    if (on()) detail::begin_call(*this);
  }
  Call(const Call&) = delete;
  ~Call() {
    if (recording) detail::end_call(*this);
  }
  // The one that this thread is in, if it is being recorded.
  static const Call* current() { return on() ? detail::current() : nullptr; }

  const char* const kernel;
  Recording* recording = nullptr;
  i64 number = 0, start = 0;
};

// One worker's part in a parallel region. If it names no stage, all of it is one record.
class WorkerScope {
 public:
  WorkerScope(const Call* call, int worker, int team) : on_(call) {
    if (on_) detail::begin_worker(*call, worker, team);
  }
  WorkerScope(const WorkerScope&) = delete;
  ~WorkerScope() {
    if (on_) detail::end_worker();
  }
  void begin_task(i64 task) const {
    if (on_) detail::begin_task(task);
  }

 private:
  const bool on_;
};

// Ends this worker's stage, and begins another. `name` is a literal.
inline void stage(const char* name, i64 owner = kNoOwner) {
  if (on()) detail::stage(name, owner);
}
inline void own(i64 owner) {
  if (on()) detail::own(owner);
}
// Adds to the stage's arithmetic, which is done in `dtype`, and to the bytes of operands that it reads and writes.
inline void count(i64 flop, i64 bytes, Dtype dtype = Dtype::f32) {
  if (on()) detail::count(flop, bytes, dtype);
}
// From now until its next stage, this worker waits.
inline void wait() {
  if (on()) detail::wait();
}
// Ends the stage, and times `signal` as its trigger.
template <class Signal>
void trigger(Signal&& signal) {
  if (on()) detail::end_work();
  signal();
  if (on()) detail::end_trigger();
}

}  // namespace hmc::profile
