#include "core/entry.h"

#include <cstdio>
#include <string_view>

namespace {
thread_local char last_error[256];
}

hmc::Status hmc::fail(Status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

const char* hmc_last_error() { return last_error; }

int hmc_cpu_supports(const char* name) {
  const std::string_view build = name;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C, which older compilers cannot ask for.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  if (build == "avx2") return avx2;
  if (build == "avx512") return avx512;
  if (build == "avx512_bf16") return avx512 && __builtin_cpu_supports("avx512bf16");
#endif
  return build == "portable";
}
