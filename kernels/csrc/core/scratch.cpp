#include "core/scratch.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

namespace hmc {
namespace {

constexpr i64 kHugePage = i64(2) << 20;
// Address space only: the arena holds as much memory as the largest call has touched.
constexpr i64 kArenaBytes = i64(256) << 20;

// Under AddressSanitizer every buffer is an allocation of its own, so that an overrun is caught.
#if defined(HMC_SANITIZE)
constexpr bool kUseArena = false;
#else
constexpr bool kUseArena = true;
#endif

void* allocate(i64 bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, bytes >= kHugePage ? kHugePage : 64, bytes) != 0) throw std::bad_alloc();
  prefer_huge_pages(data, bytes);
  return data;
}

struct Arena {
  char* data = static_cast<char*>(allocate(kArenaBytes));
  ~Arena() { std::free(data); }
};

}  // namespace

void* Scratch::take_bytes(i64 bytes) {
  if (kUseArena && used_ + bytes <= kArenaBytes) {
    thread_local Arena arena;
    return arena.data + std::exchange(used_, used_ + round_up(bytes, 64));
  }
  overflow_.push_back(nullptr);
  return overflow_.back() = allocate(std::max<i64>(bytes, 1));
}

Scratch::~Scratch() {
  for (void* data : overflow_) std::free(data);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] i64 bytes) {
#if defined(MADV_HUGEPAGE)
  const i64 address = reinterpret_cast<std::intptr_t>(data);
  const i64 begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace hmc
