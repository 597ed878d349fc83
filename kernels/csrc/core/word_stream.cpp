// The stream of integers and E2M1. Each lane multiplies one 32-bit word of codes, and neighbouring lanes are then
// summed until each is one span. So a whole vector of scales and zero points applies at once, as they are stored.
#include <functional>

#include "core/code_stream.h"
#include "core/int8_rows.h"

namespace hmc {
namespace {

// Within 128 bits, where a shuffle is cheapest: the even or the odd lanes of one vector, and then of the other.
template <int Parity>
struct Neighbours {
  static constexpr int at(int i) { return i % 4 / 2 * kLanes + i / 4 * 4 + i % 2 * 2 + Parity; }
};
// Puts back in order the spans of `Words` words that those shuffles have summed.
template <int Words>
struct InOrder {
  static constexpr int at(int i) {
    const int vector = i / (kLanes / Words), span = i % (kLanes / Words), each = 4 / Words;
    return span / each * 4 + vector * each + span % each;
  }
};

// Lane i is the sum of words i * Words up to (i + 1) * Words.
template <int Words, class Add>
HMC_INLINE Vec sum_spans(const Vec* words, Add add) {
  auto fold = [&](Vec a, Vec b) __attribute__((always_inline)) {
    return add(shuffle<Neighbours<0>>(a, b), shuffle<Neighbours<1>>(a, b));
  };
  if constexpr (Words == 8) {
    const Vec a = sum_spans<4>(words, add), b = sum_spans<4>(words + 4, add);
    return add(shuffle<Unzip<0>>(a, b), shuffle<Unzip<1>>(a, b));
  } else {
    Vec sums = fold(words[0], words[1]);
    if constexpr (Words == 4) sums = fold(sums, fold(words[2], words[3]));
    return shuffle<InOrder<Words>>(sums, sums);
  }
}

// The same as RunScales for the usual layout of integers, which is converted on its way into the product.
template <int Streams, Coding C>
class StoredScales {
 public:
  static bool takes(const Weight& weight) {
    const Quantization& q = weight.quantization;
    return q.scale_type == ScaleType::bfloat16 && q.block_rows == 1 && q.block_columns == kScaleBlock &&
           q.column_stride == 1 && weight.first_column == 0 && (!q.zero_points.data || C == Coding::uint4);
  }

  StoredScales(const StreamJob& job, const Runs<Streams>& runs, i64) {
    const Quantization& q = job.weight.quantization;
    scale_stride_ = q.row_stride, zero_stride_ = q.zero_points.row_stride;
    has_zeros_ = q.zero_points.data;
    for (int s = 0; s < Streams; ++s) {
      const i64 before = job.column + runs.first[s] - 1;
      scales_[s] = static_cast<const BF16*>(q.scales) + before * scale_stride_;
      zeros_[s] = static_cast<const std::uint8_t*>(q.zero_points.data) + before * zero_stride_;
    }
  }

  HMC_INLINE void next_row() {
    HMC_UNROLL
    for (int s = 0; s < Streams; ++s) {
      __builtin_prefetch((scales_[s] += scale_stride_) + 2 * kCacheLine);
      if (C == Coding::uint4) __builtin_prefetch((zeros_[s] += zero_stride_) + 2 * kCacheLine);
    }
  }
  HMC_INLINE Vec scales(int stream, i64 first, i64 count) const { return load(scales_[stream] + first, count); }
  HMC_INLINE Vec zero_points(int stream, i64 first, i64 count) const {
    if (C != Coding::uint4 || !has_zeros_) return splat(1 << (bits_of(C) - 1));
    return to_floats(load_nibbles(zeros_[stream] + first / 2, ceil_div(count, 2)) & 15);
  }

 private:
  const BF16* scales_[Streams];
  const std::uint8_t* zeros_[Streams];
  i64 scale_stride_, zero_stride_;
  bool has_zeros_;
};

// A step is a vector of spans. A `Products` gives their dots with one row of the activations, and then scales those.
template <int Rows, int Streams, class Scales, class Products>
void stream(const Products products, const StreamJob& job) {
  constexpr int kWords = Products::kWords;
  constexpr i64 kStepBytes = kWords * sizeof(Vec);
  const Runs<Streams> runs(job.columns);
  Scales found(job, runs, Products::kSpan);
  const i64 bytes = job.weight.bytes(job.depth), stride = job.weight.bytes(job.weight.view.row_stride);
  const std::uint8_t* codes[Streams];
  for (int s = 0; s < Streams; ++s) codes[s] = job.codes(runs.first[s]);
  for (i64 c = 0; c < runs.each; ++c) {
    found.next_row();
    Vec totals[Streams][Rows] = {};
    auto add = [&](i64 step, i64 left) __attribute__((always_inline)) {
      Vec dots[Streams][Rows];
      HMC_UNROLL
      for (int s = 0; s < Streams; ++s) {
        const std::uint8_t* from = codes[s] + c * stride + step * kStepBytes;
        Ints words[kWords];
        HMC_UNROLL
        for (i64 v = 0, at = 0; v < kWords; ++v, at += sizeof(Vec)) {
          if (at % kCacheLine == 0) prefetch_codes(from + at);
          words[v] = read_raw<Ints>(from + at, left - at);
        }
        HMC_UNROLL
        for (int r = 0; r < Rows; ++r) keep_in_register(dots[s][r] = products.dots(words, r, step));
      }
      // These chains are long, so they run side by side.
      const i64 spans = ceil_div(left, kStepBytes / kLanes);
      HMC_UNROLL
      for (int s = 0; s < Streams; ++s) {
        const Vec scales = found.scales(s, step * kLanes, spans), zeros = found.zero_points(s, step * kLanes, spans);
        HMC_UNROLL
        for (int r = 0; r < Rows; ++r) totals[s][r] += products.scaled(dots[s][r], r, step, scales, zeros);
      }
    };
    for (i64 step = 0; step < bytes / kStepBytes; ++step) add(step, kStepBytes);
    if (bytes % kStepBytes) add(bytes / kStepBytes, bytes % kStepBytes);
    store_sums(totals, runs, job.out + c, job.out_stride);
  }
}

template <Coding C, int Span>
class FloatProducts {
 public:
  static constexpr Coding kCoding = C;
  static constexpr int kSpan = Span, kBits = bits_of(C), kPerWord = 32 / kBits, kWords = Span / kPerWord;

  // For each step: for each vector of words, the activations of their first codes, of their second and so on. Then
  // the sum of each span.
  FloatProducts(const View& x, const StreamJob& job)
      : x_(job.arranged), stride_(ceil_div(job.depth, kLanes * Span) * kStepFloats) {
    float* to = job.arranged;
    for (i64 r = 0; r < job.rows; ++r)
      for (i64 k = 0; k < job.depth; to += kLanes) {
        Vec sums[kWords] = {};
        for (int v = 0; v < kWords; ++v) {
          Vec runs[kPerWord], next[kPerWord];
          for (int i = 0; i < kPerWord; ++i, k += kLanes) runs[i] = Row(x, r, job.depth).get(k);
          for (int round = 1; round < kPerWord; round *= 2) {
            for (int i = 0; i < kPerWord / 2; ++i) {
              next[i] = shuffle<Unzip<0>>(runs[2 * i], runs[2 * i + 1]);
              next[kPerWord / 2 + i] = shuffle<Unzip<1>>(runs[2 * i], runs[2 * i + 1]);
            }
            std::copy_n(next, kPerWord, runs);
          }
          for (int i = 0; i < kPerWord; ++i, to += kLanes) sums[v] += runs[i], store(to, runs[i] / float(weight_of(i)));
        }
        store(to, sum_spans<kWords>(sums, std::plus<>()));
      }
  }

  HMC_INLINE Vec dots(const Ints* words, int r, i64 step) const {
    const float* x = x_ + r * stride_ + step * kStepFloats;
    Vec sums[kWords];
    HMC_UNROLL
    for (int v = 0; v < kWords; ++v) {
      HMC_UNROLL
      for (int i = 0; i < kPerWord; ++i, x += kLanes) {
        const Vec product = value(words[v], i) * load(x);
        sums[v] = i ? sums[v] + product : product;
      }
    }
    return sum_spans<kWords>(sums, std::plus<>());
  }
  HMC_INLINE Vec scaled(Vec dots, int r, i64 step, Vec scales, Vec zeros) const {
    return (is_integer(C) ? dots - zeros * load(x_ + r * stride_ + (step + 1) * kStepFloats - kLanes) : dots) * scales;
  }

 private:
  static constexpr i64 kStepFloats = kLanes * (Span + 1);
  // An integer is masked where it lies in its half of the word, and its activation is divided to make up for that.
  static constexpr int weight_of(int i) { return is_integer(C) ? 1 << (i * kBits % 16) : 1; }
  static HMC_INLINE Vec value(Ints words, int i) {
    if constexpr (!is_integer(C)) return decode_nibbles(words >> 4 * i);
    return to_floats((words >> (i * kBits / 16 * 16)) & (((1 << kBits) - 1) * weight_of(i)));
  }

  const float* x_;
  i64 stride_;
};

template <class Codes>
struct IntegerProducts {
  static constexpr Coding kCoding = Codes::kCoding;
  static constexpr int kSpan = Codes::kSpan, kWords = Codes::kWords;
  using Dot = typename Codes::Dot;
  const Int8Rows x;

  HMC_INLINE Vec dots(const Ints* words, int r, i64 step) const {
    const float* own = x.words(r) + step * kLanes * kSpan / 4;
    Vec sums[kWords];
    HMC_UNROLL
    for (int v = 0; v < kWords; ++v, own += Codes::kParts * kLanes) {
      Ints total = Dot::multiply(Codes::part(words[v], 0), (Ints)load(own));
      if (Codes::kParts > 1) total = Dot::multiply_add(total, Codes::part(words[v], 1), (Ints)load(own + kLanes));
      sums[v] = (Vec)total;
    }
    return sum_spans<kWords>(sums, [](Vec a, Vec b) { return (Vec)Dot::combine((Ints)a, (Ints)b); });
  }
  HMC_INLINE Vec scaled(Vec dots, int r, i64 step, Vec scales, Vec zeros) const {
    const Vec products = to_floats(Dot::finish((Ints)dots)) * load(x.scales(r) + step * kLanes);
    return (products - Codes::zero_point(zeros) * load(x.sums(r) + step * kLanes)) * Codes::scale(scales);
  }
};

// Codes of eight bits without VNNI. A product takes the activation's size, and where that was negative the code's
// complement, which is one less than its negative. So no pair saturates, and a code costs one instruction.
template <class Codes>
class ComplementProducts {
 public:
  static constexpr Coding kCoding = Codes::kCoding;
  static constexpr int kSpan = Codes::kSpan, kWords = Codes::kWords;

  // For each step: for each vector, the sizes and what flips the codes. Then each span's sum of negative sizes.
  ComplementProducts(const Int8Rows& x, const StreamJob& job)
      : x_(x), arranged_(job.arranged), stride_(ceil_div(job.depth, kLanes * kSpan) * kStepFloats) {
    for (i64 r = 0; r < job.rows; ++r) {
      const float* from = x.words(r);
      for (float *to = job.arranged + r * stride_, *end = to + stride_; to < end; to += kLanes) {
        Vec shortfalls[kWords];
        for (int v = 0; v < kWords; ++v, from += kLanes, to += 2 * kLanes) {
          const Chars own = (Chars)load(from), negative = own < 0, sizes = (own ^ negative) - negative;
          store(to, (Vec)sizes), store(to + kLanes, (Vec)((Bits)negative ^ 0x80808080u));
          shortfalls[v] = (Vec)sum_pairs(multiply_bytes((Ints)sizes, (Ints)-negative));
        }
        store(to, sum_spans<kWords>(shortfalls, add));
      }
    }
  }

  HMC_INLINE Vec dots(const Ints* words, int r, i64 step) const {
    const float* own = arranged_ + r * stride_ + step * kStepFloats;
    Vec sums[kWords];
    HMC_UNROLL
    for (int v = 0; v < kWords; ++v, own += 2 * kLanes)
      sums[v] = (Vec)sum_pairs(multiply_bytes((Ints)load(own), words[v] ^ (Ints)load(own + kLanes)));
    return add(sum_spans<kWords>(sums, add), load(own));
  }
  HMC_INLINE Vec scaled(Vec dots, int r, i64 step, Vec scales, Vec zeros) const {
    const Vec products = to_floats((Ints)dots) * load(x_.scales(r) + step * kLanes);
    return (products - Codes::zero_point(zeros) * load(x_.sums(r) + step * kLanes)) * scales;
  }

 private:
  static constexpr i64 kStepFloats = kLanes * (2 * kWords + 1);
  static constexpr auto add = [](Vec a, Vec b) { return (Vec)((Ints)a + (Ints)b); };

  const Int8Rows x_;
  const float* arranged_;
  i64 stride_;
};

template <class Products>
void stream(const Products& products, const StreamJob& job) {
  with_rows(job.rows, [&](auto count) {
    constexpr int kRows = count, kRuns = streams_for(kRows);
    using Stored = StoredScales<kRuns, Products::kCoding>;
    if constexpr (is_integer(Products::kCoding) && Products::kSpan == kScaleBlock)
      if (Stored::takes(job.weight)) return stream<kRows, kRuns, Stored>(products, job);
    stream<kRows, kRuns, RunScales<kRuns>>(products, job);
  });
}

}  // namespace

void stream_words(const View& x, const StreamJob& job) {
  with_coding(job.weight.quantization.coding, [&](auto coding) {
    if constexpr (!is_fp8(coding)) {
      if (span_of(job.weight.quantization) == kScaleBlock) return stream(FloatProducts<coding, 32>(x, job), job);
      stream(FloatProducts<coding, 16>(x, job), job);
    }
  });
}

void stream_words(const Int8Rows& x, const StreamJob& job) {
  with_integer_codes(job.weight.quantization, [&](auto codes) {
    using Codes = decltype(codes);
    if constexpr (std::is_same_v<typename Codes::Dot, SignedDot>)
      stream(ComplementProducts<Codes>(x, job), job);
    else
      stream(IntegerProducts<Codes>{x}, job);
  });
}

}  // namespace hmc
