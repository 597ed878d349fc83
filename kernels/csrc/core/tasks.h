// A megakernel's schedule: one parallel region, in which workers take tasks in order and start each
// as soon as the event that it waits for has happened.
#pragma once

#include <omp.h>

#include <atomic>
#include <vector>

#include "core/profile.h"
#include "core/team.h"

namespace hmc {

// Waking the other workers takes about as long as this many simple operations.
constexpr i64 kParallelWork = 1 << 15;

// All threads or one: OpenMP tears down the threads that a smaller team leaves out.
inline int workers_for(i64 work, int threads) { return work < kParallelWork ? 1 : threads; }

// Calls body(i, worker) for each i below `count`, starting them in order. `body` must not throw.
template <class Body>
void parallel_for(i64 count, int workers, Body&& body) {
  std::atomic<i64> next{0};
  const profile::Call* call = profile::Call::current();
  auto work = [&](int worker, int team) {
    const profile::WorkerScope scope(call, worker, team);
    for (i64 i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) scope.begin_task(i), body(i, worker);
  };
  if (workers == 1 || count <= 1) return work(0, 1);
  if (Team* team = Team::current) return team->run([&, size = team->size](int worker) { work(worker, size); });
#pragma omp parallel num_threads(workers)
  work(omp_get_thread_num(), omp_get_num_threads());
}

constexpr i64 kNoEvent = -1;

template <class Stage>
struct Task {
  Stage stage;
  i64 owner;           // the tile or expert that it belongs to
  i64 waits, signals;  // an event has happened once every task that signals it has ended
  i64 begin = 0, end = 0;
};

template <class Stage>
class TaskGraph {
 public:
  TaskGraph(i64 events, int workers) : pending_(events), workers_(workers) {}

  // Adds `task` over 0..size, cut at multiples of `unit`. It is `share` of its stage's work, and is cut
  // finely enough for the workers to finish that stage together. Add a task after those it waits for.
  void add(Task<Stage> task, i64 size, i64 unit, double share) {
    const i64 pieces = workers_ == 1 ? 1 : std::max<i64>(1, i64(share * workers_ * kTasksPerWorker + 0.5));
    const i64 step = round_up(ceil_div(size, pieces), unit);
    for (task.begin = 0; task.begin < size; task.begin += step) task.end = std::min(task.begin + step, size), add(task);
  }
  void add(const Task<Stage>& task) {
    tasks_.push_back(task);
    if (task.signals != kNoEvent) ++pending_[task.signals];
  }

  // Calls body(task, worker) for every task. `names` has each stage's name in a profile, or null where the body
  // goes through several and names them itself.
  template <class Body>
  void run(std::initializer_list<const char*> names, Body&& body) {
    parallel_for(tasks_.size(), workers_, [&](i64 i, int worker) {
      const Task<Stage>& task = tasks_[i];
      if (task.waits != kNoEvent)
        for (i64 spins = 0; pending_[task.waits].load(std::memory_order_acquire) > 0; ++spins) {
          if (spins == 0) profile::wait();
          relax(spins);
        }
      profile::stage(names.begin()[int(task.stage)], task.owner);
      body(task, worker);
      if (task.signals != kNoEvent)
        profile::trigger([&] { pending_[task.signals].fetch_sub(1, std::memory_order_acq_rel); });
    });
  }

 private:
  static constexpr i64 kTasksPerWorker = 6;
  std::vector<Task<Stage>> tasks_;
  std::vector<std::atomic<i64>> pending_;
  int workers_;
};

}  // namespace hmc
