// An embedding's lookup.
#include <string>

#include "core/entry.h"
#include "core/tasks.h"

HMC_KERNEL(hmc_gather, GatherArgs) {
  using namespace hmc;
  return enter(args, size, threads, [](const GatherArgs& gather, int count) {
    for (i64 i = 0; i < gather.count; ++i)
      if (gather.ids[i] < 0 || gather.ids[i] >= gather.rows)
        throw std::invalid_argument("id " + std::to_string(gather.ids[i]) + " is out of range: ids run from 0 to " +
                                    std::to_string(gather.rows - 1));
    parallel_for(gather.count, workers_for(gather.count * gather.row_bytes / kLanes, count), [&](i64 i, int) {
      profile::count(0, 2 * gather.row_bytes);
      std::memcpy(static_cast<char*>(gather.out) + i * gather.row_bytes,
                  static_cast<const char*>(gather.table) + gather.ids[i] * gather.stride_bytes, gather.row_bytes);
    });
  });
}
