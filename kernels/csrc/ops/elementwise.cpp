// What lies between the kernels of a decoded token: residuals, multipliers, casts, copies and the like.
#include <cmath>

#include "core/entry.h"
#include "core/math.h"
#include "core/tasks.h"

namespace hmc {
namespace {

constexpr i64 kPiece = 512, kValuesPerTask = 1 << 14;

template <class Body>
void with_number(NumberType type, Body&& body) {
  if (type == NumberType::int64) return body(std::int64_t{});
  if (type == NumberType::int32) return body(std::int32_t{});
  with_type(Dtype(type), body);
}

// Where a row starts, in elements.
struct Place {
  i64 i, j, k;
  i64 in(const Strided& x) const { return i * x.stride0 + j * x.stride1 + k * x.stride2; }
};

void read(const Strided& x, i64 start, i64 count, float* to) {
  with_number(x.type, [&](auto type) {
    using T = decltype(type);
    const T* from = static_cast<const T*>(x.data) + start;
    if constexpr (std::is_integral_v<T>) {
      for (i64 c = 0; c < round_up(count, kLanes); ++c) to[c] = c < count ? from[c * x.stride3] : 0;
    } else {
      T together[kPiece];
      if (x.stride3 != 1)
        for (i64 c = 0; c < count; ++c) together[c] = from[c * x.stride3];
      if (x.stride3 != 1) from = together;
      for (i64 c = 0; c < count; c += kLanes) store(to + c, load(from + c, count - c));
    }
  });
}

void write(const Strided& out, i64 start, i64 count, const float* from) {
  with_type(Dtype(out.type), [&](auto type) {
    using T = decltype(type);
    T *to = static_cast<T*>(out.data) + start, together[kPiece];
    for (i64 c = 0; c < count; c += kLanes) store((out.stride3 == 1 ? to : together) + c, load(from + c), count - c);
    if (out.stride3 != 1)
      for (i64 c = 0; c < count; ++c) to[c * out.stride3] = together[c];
  });
}

void apply(Operation operation, float* x, const float* y, i64 count) {
  auto vectors = [&](auto function) {
    for (i64 c = 0; c < count; c += kLanes) store(x + c, function(load(x + c), load(y + c)));
  };
  auto scalars = [&](auto function) { std::transform(x, x + count, y, x, function); };
  switch (operation) {
    case Operation::copy:
    case Operation::mean: return;
    case Operation::add: return vectors([](Vec a, Vec b) { return a + b; });
    case Operation::subtract: return vectors([](Vec a, Vec b) { return a - b; });
    case Operation::multiply: return vectors([](Vec a, Vec b) { return a * b; });
    case Operation::divide: return vectors([](Vec a, Vec b) { return a / b; });
    case Operation::at_least: return vectors([](Vec a, Vec b) { return a < b ? b : a; });
    case Operation::at_most: return vectors([](Vec a, Vec b) { return a > b ? b : a; });
    case Operation::power: return scalars([](float a, float b) { return b == 2 ? a * a : std::pow(a, b); });
    case Operation::sigmoid: return vectors([](Vec a, Vec) { return sigmoid(a); });
    case Operation::silu: return vectors([](Vec a, Vec) { return a * sigmoid(a); });
    case Operation::gelu_tanh:
      return vectors([](Vec a, Vec) { return a * sigmoid(1.59576912f * a * (1 + 0.044715f * a * a)); });
    case Operation::tanh: return vectors([](Vec a, Vec) { return tanh(a); });
    case Operation::softplus: return vectors([](Vec a, Vec) { return softplus(a); });
    case Operation::exp: return scalars([](float a, float) { return std::exp(a); });
    case Operation::log: return scalars([](float a, float) { return std::log(a); });
    case Operation::sqrt: return vectors([](Vec a, Vec) { return sqrt(a); });
    case Operation::rsqrt: return vectors([](Vec a, Vec) { return 1 / sqrt(a); });
    case Operation::floor: return scalars([](float a, float) { return std::floor(a); });
    case Operation::cos: return scalars([](float a, float) { return std::cos(a); });
    case Operation::sin: return scalars([](float a, float) { return std::sin(a); });
  }
}

// Positions and counts, which a float would round.
void run_integers(const ElementwiseArgs& args, Place place) {
  for (i64 c = 0; c < args.size3; ++c) {
    auto at = [&](const Strided& x) -> i64 {
      const i64 i = place.in(x) + c * x.stride3;
      return x.type == NumberType::int64 ? static_cast<std::int64_t*>(x.data)[i]
                                         : static_cast<std::int32_t*>(x.data)[i];
    };
    const i64 x = at(args.x), y = args.y.data ? at(args.y) : i64(args.scalar),
              i = place.in(args.out) + c * args.out.stride3;
    std::uint64_t result = x;  // which wraps as torch's integers do
    switch (args.operation) {
      case Operation::add: result += y; break;
      case Operation::subtract: result -= y; break;
      case Operation::multiply: result *= y; break;
      case Operation::at_least: result = std::max(x, y); break;
      case Operation::at_most: result = std::min(x, y); break;
      default: break;
    }
    if (args.out.type == NumberType::int64)
      static_cast<std::int64_t*>(args.out.data)[i] = result;
    else
      static_cast<std::int32_t*>(args.out.data)[i] = result;
  }
}

void run_rows(const ElementwiseArgs& args, i64 begin, i64 end) {
  alignas(kCacheLine) float x[kPiece], y[kPiece];
  for (i64 c = 0; c < std::min(kPiece, args.size3); c += kLanes) store(y + c, splat(args.scalar));
  for (i64 row = begin; row < end; ++row) {
    const Place place{row / args.size2 / args.size1, row / args.size2 % args.size1, row % args.size2};
    if (args.out.type >= NumberType::int64) {
      run_integers(args, place);
      continue;
    }
    Vec total{};
    for (i64 c = 0; c < args.size3; c += kPiece) {
      const i64 count = std::min(kPiece, args.size3 - c);
      read(args.x, place.in(args.x) + c * args.x.stride3, count, x);
      if (args.y.data) read(args.y, place.in(args.y) + c * args.y.stride3, count, y);
      apply(args.operation, x, y, count);
      if (args.operation != Operation::mean)
        write(args.out, place.in(args.out) + c * args.out.stride3, count, x);
      else
        for (i64 i = 0; i < count; i += kLanes) total += load(x + i);
    }
    if (args.operation == Operation::mean)
      store(x, splat(sum(total) / args.size3)), write(args.out, place.in(args.out), 1, x);
  }
}

void elementwise(const ElementwiseArgs& args, int threads) {
  const i64 rows = args.size0 * args.size1 * args.size2, step = ceil_div(kValuesPerTask, std::max<i64>(args.size3, 1));
  parallel_for(ceil_div(rows, step), workers_for(rows * args.size3, threads),
               [&](i64 task, int) { run_rows(args, task * step, std::min(rows, (task + 1) * step)); });
}

}  // namespace
}  // namespace hmc

HMC_KERNEL(hmc_elementwise, ElementwiseArgs) { return hmc::enter(args, size, threads, hmc::elementwise); }
