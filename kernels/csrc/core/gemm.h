// Activations times weights: out[row, column] = sum over k of x[row, k] * weight[column, k], in float.
// The weights are read where they lie, with either axis contiguous, one cache-sized block at a time.
// Codes are decoded, and MXFP8 roundings made, on the way into that block.
#pragma once

#include "core/blocks.h"
#include "core/code_stream.h"
#include "core/int8_gemm.h"
#include "core/profile.h"
#include "core/scratch.h"
#include "core/tile.h"

namespace hmc {

// The most rows in one product. More rows share each packed block; fewer keep their totals in cache.
constexpr i64 kGemmRows = 288;
// Products are split between tasks at multiples of this many columns.
constexpr i64 kColumnUnit = Int8Gemm::kColumns;

template <class PackedLane>
class Gemm {
 public:
  using Value = typename PackedLane::Value;
  static constexpr i64 kWideBlock = 256;

  // Room for `rows` rows of `depth` values.
  Gemm(Scratch& scratch, i64 rows, i64 depth)
      : x_(scratch.take<float>(rows * row_words<PackedLane>(depth))),
        packed_(scratch.take<float>(std::max(packed_size(kColumnUnit, kBlockWords / kColumnUnit),
                                             packed_size(kWideBlock, kBlockWords / kWideBlock)))),
        totals_(scratch.take<float>(
            2 * std::max(rows * (kWideBlock + kLanes), std::min(rows, kStreamedRows) * (kStreamBlock + kLanes)))),
        staged_(scratch.take<Value>(kStagedValues)),
        code_stream_(scratch, depth),
        int8_rows_(scratch, rows, depth),
        int8_gemm_(scratch) {}

  // Copies in the left operand: row r is row `row_of(r)` of `x`. It is rounded as a weight that is quantized `how`
  // asks.
  template <class RowOf>
  void gather(const View& x, i64 rows, i64 depth, RowOf row_of, const Quantization& how = {}) {
    rows_ = rows, depth_ = depth, stride_ = row_words<PackedLane>(depth), rank_ = 0, added_ = {};
    profile::count(0, rows * depth * size_of(x.dtype));
    if (how.int8_activations) {
      int8_rows_.reset(depth, how);
      for (i64 r = 0; r < rows; ++r)
        int8_rows_.set(r, Row(x, row_of(r), depth), offset(x, 0, row_of(std::min(r + 1, rows - 1)), 0).data);
      return;
    }
    if (!rounds(how)) return gather_words<PackedLane>(x, rows, depth, row_of, x_);
    for (i64 r = 0; r < rows; ++r)
      round_rowwise({offset(x, 0, row_of(r), 0), nullptr}, 1, depth, {x_ + r * stride_, PackedLane::kDtype, 0, 0, 1});
  }

  // Until the next gather, every product also has lora_hidden[rows, rank] times factor[rank, columns] added to it.
  void add_term(const float* lora_hidden, i64 rank, const View& factor) {
    lora_hidden_ = lora_hidden, rank_ = rank, factor_ = factor;
  }

  // Likewise for these rows, of which there are few.
  void add_rows(Totals rows) { added_ = rows; }

  // The most columns that one `multiply` takes: enough that each run of weights read from memory is long.
  i64 block(const Weight& weight) const {
    return streams(weight) ? kStreamBlock : weight.row_major() ? kColumnUnit : kWideBlock;
  }

  // Computes `columns` columns from `column` on, into a buffer. Lanes beyond them are zero.
  // `next` is the first column of the following call, or -1.
  Totals multiply(const Weight& weight, i64 column, i64 columns, i64 next) {
    return multiply_into(0, weight, column, columns, next, {});
  }

  // The same, into the other buffer. It calls use(row, its totals) as soon as a row is whole, so that the totals are
  // in L1, and the stores that `use` makes to cold memory drain under the next rows' arithmetic.
  template <class Use>
  void multiply(const Weight& weight, i64 column, i64 columns, i64 next, const Use& use) {
    auto call = [](const void* context, Totals totals, i64 begin, i64 end) {
      const Use use = *static_cast<const Use*>(context);
      for (i64 r = begin; r < end; ++r) use(r, totals[r]);
    };
    multiply_into(1, weight, column, columns, next, {call, &use});
  }

 private:
  Totals multiply_into(int buffer, const Weight& weight, i64 column, i64 columns, i64 next, RowsDone use) {
    const i64 stride = block(weight) + kLanes;
    const Totals out{totals_ + buffer * rows_ * stride, stride};
    profile::count(2 * rows_ * columns * (depth_ + rank_), weight.bytes(columns * depth_), PackedLane::kDtype);
    if (!streams(weight)) {
      multiply_term(column, columns, out, false);
      if (weight.quantization.int8_activations)
        int8_gemm_.multiply(int8_rows_, rows_, depth_, weight, column, columns, next, out, rank_ || added_.data, use);
      else
        multiply_blocks(weight, column, columns, next, out, use);
      return out;
    }
    if (weight.quantization.int8_activations)
      code_stream_.multiply(int8_rows_, rows_, depth_, weight, column, columns, out.data, stride);
    else if (weight.has_codes())
      code_stream_.multiply(View{x_, PackedLane::kDtype, 0, stride_ * PackedLane::kDepth, 1}, rows_, depth_, weight,
                            column, columns, out.data, stride);
    else
      with_type(weight.view.dtype, [&](auto type) {
        stream<kFewRows>(reinterpret_cast<const decltype(type)*>(weight.address(column, 0)), weight.view, columns, out);
      });
    multiply_term(column, columns, out, true);
    use(out, 0, rows_);
    return out;
  }

  static constexpr i64 kSpan = kLanes * PackedLane::kDepth;  // values in a vector of words
  static constexpr i64 kBlockWords = 32768;                  // a packed block of 128 KiB sits in L2 beside the next one
  static constexpr i64 kStreamBlock = 2048;
  static constexpr i64 kStreamAhead = 2048;  // bytes

  // Decoded values wait for packing in a piece that stays in L1.
  static constexpr i64 kStagedDepth = 256 * PackedLane::kDepth;
  static constexpr i64 kStagedValues = std::max(kLanes * (kStagedDepth + kScaleBlock), kScaleBlock* kWideBlock);

  bool streams(const Weight& weight) const {
    return weight.quantization.coding == Coding::plain ? rows_ <= kFewRows
                                                       : rows_ <= kStreamedRows && CodeStream::takes(weight);
  }

  void pack(const Weight& weight, i64 column, i64 columns, i64 k, i64 depth) {
    const bool row_major = weight.row_major();
    if (weight.quantization.coding == Coding::plain)
      return with_type(weight.view.dtype, [&](auto type) {
        const auto* corner = reinterpret_cast<const decltype(type)*>(weight.address(column, k));
        if (row_major && columns <= kLanes)
          pack_runs<PackedLane>(corner, weight.view.row_stride, columns, depth, packed_);
        else if (row_major)
          pack_row_major<PackedLane>(corner, weight.view.row_stride, columns, depth, packed_);
        else
          pack_column_major<PackedLane>([&](i64 i) { return corner + i * weight.view.column_stride; }, columns, depth,
                                        packed_);
      });
    const View staged{staged_, PackedLane::kDtype, 0, row_major ? kStagedDepth + kScaleBlock : kWideBlock, 1};
    const i64 step = row_major ? kStagedDepth : kScaleBlock;
    auto row_at = [&](i64 r) -> const Value* { return staged_ + r * kWideBlock; };
    for (i64 c = 0; c < (row_major ? round_up(columns, kStrip) : 1); c += kLanes)
      for (i64 i = 0; i < depth; i += step) {
        const i64 count = std::min(step, depth - i), runs = row_major ? std::min<i64>(kLanes, columns - c) : columns;
        float* to = packed_ + packed_column<PackedLane>(c, depth) + i / PackedLane::kDepth * kStrip;
        if (runs > 0) read_piece(weight, column + c, runs, k + i, count, staged);
        if (row_major)
          pack_runs<PackedLane, Value>(staged_, staged.row_stride, runs, count, to);
        else
          pack_column_major<PackedLane>(row_at, runs, count, to, depth);
      }
  }

  void multiply_blocks(const Weight& weight, i64 column, i64 columns, i64 next, Totals out, RowsDone use) {
    const bool row_major = weight.row_major();
    const i64 most = kBlockWords / block(weight) * PackedLane::kDepth;
    const i64 step =
        round_up(even_piece(depth_, most), weight.quantization.coding == Coding::plain ? kSpan : kScaleBlock);
    for (i64 k = 0; k < depth_; k += step) {
      const i64 depth = std::min(step, depth_ - k), words = ceil_div(depth, PackedLane::kDepth);
      pack(weight, column, columns, k, depth);

      Prefetch prefetch;
      if (k + step < depth_ || next >= 0)
        prefetch.cover(
            k + step < depth_ ? weight.address(column, k + step) : weight.address(next, 0), row_major ? columns : step,
            weight.bytes(row_major ? step : columns),
            weight.bytes(row_major ? weight.view.row_stride : weight.view.column_stride),
            ceil_div(rows_, kTileRows) * ceil_div(columns, kStrip) * ceil_div(words, Prefetch::kWordsPerStep));
      for (i64 r = 0, rows; r < rows_; r += rows) {
        rows = even_piece(rows_ - r, kTileRows);
        for (i64 c = 0; c < columns; c += kStrip) {
          float* to = out.data + r * out.stride + c;
          const TileArgs<float> tile{x_ + r * stride_ + k / PackedLane::kDepth,
                                     stride_,
                                     packed_ + c / kStrip * strip_size(words),
                                     words,
                                     k || rank_ || added_.data ? to : nullptr,
                                     out.stride,
                                     to,
                                     out.stride,
                                     kStrip};
          if (columns <= kLanes)  // as an adapter's rank often is
            multiply_rows<PackedLane, false, 1>(rows, tile, prefetch);
          else
            multiply_rows<PackedLane, false>(rows, tile, prefetch);
        }
        if (k + step >= depth_) use(out, r, r + rows);
      }
    }
  }

  void multiply_term(i64 column, i64 columns, Totals out, bool adds) {
    constexpr i64 kStep = 128;
    for (i64 r = 0; added_.data && r < rows_; ++r)
      for (i64 c = 0; c < (adds ? columns : round_up(columns, kStrip)); c += kLanes)
        store(out.data + r * out.stride + c,
              load(added_[r] + column + c, columns - c) + (adds ? load(out[r] + c) : Vec{}));
    Prefetch none;
    for (i64 k = 0; k < rank_; k += kStep)
      for (i64 c = 0; c < columns; c += kStrip) {
        const i64 depth = std::min(kStep, rank_ - k);
        const GatheredRows factor{offset(factor_, 0, k, column + c), nullptr};
        with_type(factor_.dtype, [&](auto type) {
          pack_column_major<Widened>([&](i64 i) { return factor.row<decltype(type)>(i); },
                                     std::min<i64>(kStrip, columns - c), depth, packed_);
        });
        for (i64 r = 0, rows; r < rows_; r += rows) {
          rows = even_piece(rows_ - r, kTileRows);
          float* to = out.data + r * out.stride + c;
          const TileArgs<float> tile{lora_hidden_ + r * rank_ + k,
                                     rank_,
                                     packed_,
                                     depth,
                                     k || adds ? to : nullptr,
                                     out.stride,
                                     to,
                                     out.stride,
                                     kStrip};
          multiply_rows<Widened, false>(rows, tile, none);
        }
      }
  }

  template <int Rows, class T>
  void stream(const T* from, const View& weight, i64 columns, Totals out) {
    if constexpr (Rows > 1)
      if (rows_ < Rows) return stream<Rows - 1>(from, weight, columns, out);
    for (int r = 0; r < Rows; ++r) std::fill_n(out.data + r * out.stride, round_up(columns, kLanes), 0.0f);
    if (weight.column_stride != 1) return stream_column_major<Rows>(from, weight.column_stride, columns, out);
    stream_row_major<Rows>(from, weight.row_stride, columns, out);
  }

  template <int Rows, class T>
  void stream_row_major(const T* from, i64 stride, i64 columns, Totals out) {
    constexpr i64 kLine = std::max<i64>(kCacheLine / sizeof(T), kSpan);
    constexpr int kRuns = std::min(2 * kStreams, kRegisters / 2 / Rows);
    const Runs<kRuns> runs(columns);
    const bool prefetches = gains_from_prefetching();
    const T* rows[kRuns];
    for (int s = 0; s < kRuns; ++s) rows[s] = from + runs.first[s] * stride;
    for (i64 c = 0; c < runs.each; ++c) {
      Vec totals[kRuns][Rows] = {};
      auto add = [&](i64 k, i64 count) __attribute__((always_inline)) {
        HMC_UNROLL
        for (int s = 0; s < kRuns; ++s) {
          const Vec w = PackedLane::load_run(rows[s] + c * stride + k, count);
          HMC_UNROLL
          for (int r = 0; r < Rows; ++r)
            totals[s][r] = PackedLane::multiply_add(totals[s][r], load(x_ + r * stride_ + k / PackedLane::kDepth), w);
        }
      };
      i64 k = 0;
      for (; k + kLine <= depth_; k += kLine) {
        HMC_UNROLL
        for (int s = 0; s < kRuns; ++s)
          if (prefetches) __builtin_prefetch(reinterpret_cast<const char*>(rows[s] + c * stride + k) + kStreamAhead);
        HMC_UNROLL
        for (i64 i = 0; i < kLine; i += kSpan) add(k + i, kSpan);
      }
      for (; k < depth_; k += kSpan) add(k, depth_ - k);
      store_sums(totals, runs, out.data + c, out.stride);
    }
  }

  // Several steps of the contracted axis go into each load and store of the totals.
  template <int Rows, class T>
  void stream_column_major(const T* from, i64 stride, i64 columns, Totals out) {
    constexpr int kRuns = 2 * kStreams / PackedLane::kDepth;
    const i64 each = depth_ / PackedLane::kDepth / kRuns, rest = each * kRuns;
    streams_column_major<Rows, kRuns>(from, stride, columns, 0, each, out);
    streams_column_major<Rows, 1>(from, stride, columns, rest, ceil_div(depth_, PackedLane::kDepth) - rest, out);
  }

  // Streams runs of `each` words, side by side, from word `first` on.
  template <int Rows, int Streams, class T>
  void streams_column_major(const T* from, i64 stride, i64 columns, i64 first, i64 each, Totals out) {
    const i64 ahead = round_up(ceil_div(kStreamAhead, columns * sizeof(T)), PackedLane::kDepth) * stride;
    for (i64 word = first; word < first + each; ++word) {
      const T* rows[Streams][PackedLane::kDepth];
      Vec left[Rows][Streams];
      HMC_UNROLL
      for (int s = 0; s < Streams; ++s) {
        const i64 k = (word + s * each) * PackedLane::kDepth;
        for (int i = 0; i < PackedLane::kDepth; ++i)
          rows[s][i] = Streams > 1 || k + i < depth_ ? from + (k + i) * stride : nullptr;
        for (int r = 0; r < Rows; ++r) left[r][s] = broadcast_word(x_ + r * stride_ + word + s * each);
      }
      auto add = [&](i64 c, i64 count) __attribute__((always_inline)) {
        Vec total[Rows];
        HMC_UNROLL
        for (int r = 0; r < Rows; ++r) total[r] = load(out[r] + c);
        HMC_UNROLL
        for (int s = 0; s < Streams; ++s) {
          if (Streams > 1 && c * sizeof(T) % kCacheLine == 0)
            for (int i = 0; i < PackedLane::kDepth; ++i) __builtin_prefetch(rows[s][i] + ahead + c);
          const Vec w = PackedLane::load_columns(rows[s], c, count);
          HMC_UNROLL
          for (int r = 0; r < Rows; ++r) total[r] = PackedLane::multiply_add(total[r], left[r][s], w);
        }
        HMC_UNROLL
        for (int r = 0; r < Rows; ++r) store(out.data + r * out.stride + c, total[r]);
      };
      i64 c = 0;
      for (; c + kLanes <= columns; c += kLanes) add(c, kLanes);
      if (c < columns) add(c, columns - c);
    }
  }

  float *x_, *packed_, *totals_;
  Value* staged_;
  CodeStream code_stream_;
  Int8Rows int8_rows_;
  Int8Gemm int8_gemm_;
  i64 rows_ = 0, depth_ = 0, stride_ = 0;
  const float* lora_hidden_ = nullptr;
  i64 rank_ = 0;
  View factor_{};
  Totals added_{};
};

// out[row_of(r), begin..end) = the gathered rows times `weight`, plus `bias` if it is present.
template <class PackedLane, class RowOf>
void project(Gemm<PackedLane>& gemm, i64 rows, const Weight& weight, Row bias, i64 begin, i64 end, const View& out,
             RowOf row_of) {
  const i64 block = gemm.block(weight);
  profile::count(0, rows * (end - begin) * size_of(out.dtype));
  for (i64 column = begin; column < end; column += block) {
    const i64 columns = std::min(block, end - column);
    gemm.multiply(weight, column, columns, column + block < end ? column + block : -1, [=](i64 r, const float* totals) {
      const Row to(out, row_of(r), end);
      for (i64 c = 0; c < columns; c += kLanes)
        to.set(column + c, bias ? load(totals + c) + bias.get(column + c) : load(totals + c));
    });
  }
}

}  // namespace hmc
