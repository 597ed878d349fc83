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

// A step is a vector of spans. A `Products` gives its contribution to one row of the activations.
template <int Rows, class Products>
void stream(const Products products, const StreamJob& job) {
  constexpr int kWords = Products::kWords;
  constexpr i64 kStepBytes = kWords * sizeof(Vec);
  RowScales row_scales = job.row_scales(Products::kSpan);
  const i64 bytes = job.weight.bytes(job.depth), stride = job.weight.bytes(job.weight.view.row_stride);
  const bool many_streams = prefers_many_streams();
  const std::uint8_t* codes = job.codes();
  for (i64 c = 0; c < job.columns; ++c, codes += stride) {
    const float *scales = row_scales.next(), *zeros = row_scales.zero_points(scales);
    Vec total[Rows] = {};
    auto add = [&](i64 step, i64 left) __attribute__((always_inline)) {
      Ints words[kWords];
      HMC_UNROLL
      for (i64 v = 0, at = 0; v < kWords; ++v, at += sizeof(Vec)) {
        if (at % kCacheLine == 0) prefetch_codes(codes + step * kStepBytes + at, many_streams);
        words[v] = read_raw<Ints>(codes + step * kStepBytes + at, left - at);
      }
      HMC_UNROLL
      for (int r = 0; r < Rows; ++r)
        total[r] += products(words, r, step, scales + step * kLanes, zeros + step * kLanes);
    };
    for (i64 step = 0; step < bytes / kStepBytes; ++step) add(step, kStepBytes);
    if (bytes % kStepBytes) add(bytes / kStepBytes, bytes % kStepBytes);
    HMC_UNROLL
    for (int r = 0; r < Rows; ++r) job.out[r * job.out_stride + c] = sum(total[r]);
  }
}

template <Coding C, int Span>
class FloatProducts {
 public:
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

  HMC_INLINE Vec operator()(const Ints* words, int r, i64 step, const float* scales, const float* zeros) const {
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
    const Vec spans = sum_spans<kWords>(sums, std::plus<>());
    return (is_integer(C) ? spans - load(zeros) * load(x) : spans) * load(scales);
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
  static constexpr int kSpan = Codes::kSpan, kWords = Codes::kWords;
  using Dot = typename Codes::Dot;
  const Int8Rows x;

  HMC_INLINE Vec operator()(const Ints* words, int r, i64 step, const float* scales, const float* zeros) const {
    const float* own = x.words(r) + step * kLanes * kSpan / 4;
    Vec sums[kWords];
    HMC_UNROLL
    for (int v = 0; v < kWords; ++v, own += Codes::kParts * kLanes) {
      Ints total = Dot::multiply(Codes::part(words[v], 0), (Ints)load(own));
      if (Codes::kParts > 1) total = Dot::multiply_add(total, Codes::part(words[v], 1), (Ints)load(own + kLanes));
      sums[v] = (Vec)total;
    }
    const Vec spans = sum_spans<kWords>(sums, [](Vec a, Vec b) { return (Vec)Dot::combine((Ints)a, (Ints)b); });
    const Vec products = to_floats(Dot::finish((Ints)spans)) * load(x.scales(r) + step * kLanes);
    return (products - Codes::zero_point(zeros) * load(x.sums(r) + step * kLanes)) * Codes::scale(scales);
  }
};

template <class Products>
void stream(const Products& products, const StreamJob& job) {
  with_rows(job.rows, [&](auto count) { stream<count>(products, job); });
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
  with_integer_codes(job.weight.quantization, [&](auto codes) { stream(IntegerProducts<decltype(codes)>{x}, job); });
}

}  // namespace hmc
