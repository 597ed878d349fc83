#include "core/profile.h"

#include <time.h>

#include <thread>
#include <utility>

namespace hmc::profile::detail {

std::atomic<Recording*> recording{nullptr};

namespace {

constexpr i64 kNoTask = -1;
std::atomic<int> calls_under_way{0};

i64 now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return i64(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
}

// Several threads can call kernels at once, and each is worker 0 of its own team.
void append(Recording& to, i64 worker, const Record& record) {
  if (worker < to.workers) {
    const i64 place = __atomic_fetch_add(to.counts + worker * kCountStride, 1, __ATOMIC_RELAXED);
    if (place < to.capacity) to.records[worker * to.capacity + place] = record;
  } else {
    __atomic_fetch_add(&to.dropped, 1, __ATOMIC_RELAXED);
  }
}

struct Worker {
  const Call* call;
  i64 index, team, task, waiting_since;
  Record open;  // there is one if its start is set

  void begin(const char* name, i64 owner, i64 time) {
    const i64 waited = waiting_since ? time - std::exchange(waiting_since, 0) : 0;
    open = {call->kernel, name, call->number, task, owner, team, time, 0, waited, 0, 0, 0, Dtype::f32};
  }
  void end(i64 time) {
    if (open.end) open.trigger = time - open.end;
    if (!open.end) open.end = time;
    append(*call->recording, index, open);
    open.start = 0;
  }
  bool in_stage() const { return call && open.start && open.stage; }
};
thread_local Worker own_state;

}  // namespace

const Call* current() { return own_state.call; }

void begin_call(Call& call) {
  ++calls_under_way;
  if (!(call.recording = recording.load())) return void(--calls_under_way);
  call.number = __atomic_fetch_add(&call.recording->calls, 1, __ATOMIC_RELAXED), call.start = now();
  own_state = {&call, 0, 1, kNoTask, 0, {}};
}

void end_call(Call& call) {
  Worker& worker = own_state;
  const i64 time = now();
  if (worker.in_stage()) worker.end(time);
  append(*call.recording, 0,
         {call.kernel, nullptr, call.number, kNoTask, kNoOwner, 0, call.start, time, 0, 0, 0, 0, Dtype::f32});
  worker.call = nullptr;
  --calls_under_way;
}

void begin_worker(const Call& call, int index, int team) {
  Worker& worker = own_state;
  const i64 time = now();
  if (worker.in_stage()) worker.end(time);
  worker = {&call, index, team, kNoTask, 0, {}};
  worker.begin(nullptr, kNoOwner, time);
}

void end_worker() {
  Worker& worker = own_state;
  if (worker.open.start && worker.task != kNoTask) worker.end(now());
  worker.team = 1, worker.open.start = 0;
  if (worker.index) worker.call = nullptr;
}

void begin_task(i64 task) { own_state.task = task; }

void wait() {
  Worker& worker = own_state;
  if (!worker.call) return;
  worker.waiting_since = now();
  if (worker.in_stage()) worker.end(worker.waiting_since);
  worker.open.start = 0;
}

void stage(const char* name, i64 owner) {
  Worker& worker = own_state;
  if (!worker.call) return;
  const i64 time = now();
  if (worker.in_stage()) worker.end(time);
  if (name) return worker.begin(name, owner, time);
  worker.open.start = 0;  // the task names its own stages
}

void own(i64 owner) { own_state.open.owner = owner; }

void count(double flop, double bytes, Dtype dtype) {
  Record& open = own_state.open;
  open.flop += flop, open.bytes += bytes;
  if (dtype != Dtype::f32) open.dtype = dtype;
}

void end_work() {
  if (Worker& worker = own_state; worker.in_stage()) worker.open.end = now();
}

void end_trigger() {
  if (Worker& worker = own_state; worker.in_stage()) worker.end(now());
}

}  // namespace hmc::profile::detail

hmc::Status hmc_record(hmc::Recording* to, hmc::i64 record_size) {
  using namespace hmc::profile::detail;
  if (to && record_size != sizeof(hmc::Record)) return hmc::Status::internal;
  recording = to;
  while (!to && calls_under_way > 0) std::this_thread::yield();
  return hmc::Status::ok;
}
