#include "core/scratch.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

namespace hmc {
namespace {

constexpr i64 kHugePage = i64(2) << 20;
// Address space only: the arena holds as much memory as the largest call has touched.
constexpr i64 kArenaBytes = i64(4) << 30;
// Pages beyond these are marked free after each call, so the system takes them back if it needs them.
constexpr i64 kKeptBytes = i64(256) << 20;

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
  Arena() {
    void* mapped =
        mmap(nullptr, kArenaBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) return;  // address space is limited, so every buffer is allocated by itself
    data = static_cast<char*>(mapped);
    prefer_huge_pages(data, kArenaBytes);
  }
  ~Arena() {
    if (data) munmap(data, kArenaBytes);
  }
  char* data = nullptr;
};

char* arena() {
  thread_local Arena arena;
  return arena.data;
}

}  // namespace

void* Scratch::take_bytes(i64 bytes) {
  if (kUseArena && used_ + bytes <= kArenaBytes && arena())
    return arena() + std::exchange(used_, used_ + round_up(bytes, 64));
  overflow_.push_back(nullptr);
  return overflow_.back() = allocate(std::max<i64>(bytes, 1));
}

Scratch::~Scratch() {
  for (void* data : overflow_) std::free(data);
  if (used_ > kKeptBytes) madvise(arena() + kKeptBytes, round_up(used_, kHugePage) - kKeptBytes, MADV_FREE);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] i64 bytes) {
#if defined(MADV_HUGEPAGE)
  const i64 address = reinterpret_cast<std::intptr_t>(data);
  const i64 begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace hmc
