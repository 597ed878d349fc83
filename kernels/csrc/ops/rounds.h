// The experts that are in memory at the same time. Unless they come from an ExpertSource, one round has them all.
#pragma once

#include <numeric>

#include "ops/dispatch.h"

namespace hmc {

class Rounds {
 public:
  Rounds(const MoeArgs& args, const Dispatch& dispatch, bool backward)
      : args_(args), dispatch_(dispatch), backward_(backward), slots_(args.experts) {
    for (i64 e = 0; e < args.experts; ++e) slots_[e] = dispatch.count(e) ? kWanted : kUnwanted;
  }

  // Goes on to the next. There is always a first.
  bool next() {
    if (last) return false;
    first = !started_, started_ = true;
    for (i64& slot : slots_) slot = slot >= 0 ? kUnwanted : slot;
    if (!args_.source.fetch) {
      std::iota(slots_.begin(), slots_.end(), 0);
    } else if (dispatch_.rows) {
      profile::stage("read");
      if (!reinterpret_cast<Fetch*>(args_.source.fetch)(args_.source.block, slots_.data(), first, backward_))
        throw std::runtime_error("the experts could not be read");
    }
    last = std::find(slots_.begin(), slots_.end(), kWanted) == slots_.end();
    tiles.clear();
    double total = 0;
    for (const RowTile& tile : dispatch_.tiles)
      if (has(tile.expert)) tiles.push_back(tile), total += tile.share;
    for (RowTile& tile : tiles) tile.share /= total;
    return true;
  }

  // Experts that have no row belong to the last round.
  bool has(i64 expert) const { return dispatch_.count(expert) ? slots_[expert] >= 0 : last; }
  Weight gate_up(i64 expert) const { return {args_.gate_up, args_.gate_up_quantization, slots_[expert]}; }
  Weight down(i64 expert) const { return {args_.down, args_.down_quantization, slots_[expert]}; }

  bool first = false, last = false;
  std::vector<RowTile> tiles;  // their shares add up to 1

 private:
  const MoeArgs& args_;
  const Dispatch& dispatch_;
  const bool backward_;
  bool started_ = false;
  std::vector<i64> slots_;
};

}  // namespace hmc
