#include "core/scratch.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <new>

namespace hmc {
namespace {

constexpr i64 kHugePage = i64(2) << 20;
// The arena grows to what the largest call has needed, up to this.
constexpr i64 kMostBytes = i64(4) << 30;
// Pages beyond these are marked free after each call, so the system takes them back if it needs them.
constexpr i64 kKeptBytes = i64(256) << 20;

// Under AddressSanitizer every buffer is an allocation of its own, so that an overrun is caught.
#if defined(HMC_SANITIZE)
constexpr bool kUseArena = false;
#else
constexpr bool kUseArena = true;
#endif

thread_local Mapping arena;

}  // namespace

Mapping::Mapping(i64 bytes) {
  bytes = round_up(bytes, kHugePage);
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return;
  data_ = static_cast<char*>(mapped), size_ = bytes;
  prefer_huge_pages(data_, size_);
}

void Mapping::shrink(i64 bytes) {
  bytes = round_up(bytes, kHugePage);
  if (bytes < size_) munmap(data_ + bytes, std::exchange(size_, bytes) - bytes);
}

void* Scratch::take_bytes(i64 bytes) {
  bytes = std::max<i64>(bytes, 1);
  if (!kUseArena) {
    void*& data = separate_.emplace_back();
    if (posix_memalign(&data, 64, bytes) != 0) throw std::bad_alloc();
    return data;
  }
  bytes = round_up(bytes, 64);
  if (used_ + bytes > arena.size()) {
    arena.shrink(std::exchange(used_, 0));
    filled_.push_back(std::move(arena));
    arena = Mapping(bytes);
    if (!arena.size()) throw std::bad_alloc();
  }
  total_ += bytes;
  return arena.data() + std::exchange(used_, used_ + bytes);
}

// What stays mapped depends on the calls alone and never on the room left, or a higher limit could fail where a
// lower one does not.
Scratch::~Scratch() {
  for (void* data : separate_) std::free(data);
  if (!filled_.empty()) {  // the next such call gets one piece, unless this one ran out of memory
    const bool failed = !arena.size();
    filled_.clear(), arena = Mapping();
    if (!failed) arena = Mapping(std::min(total_, kMostBytes));
  }
  const i64 touched = std::min(round_up(total_, kHugePage), arena.size());
  if (touched <= kKeptBytes) return;
  if (hmc_mappings_are_limited())
    arena.shrink(kKeptBytes);
  else
    madvise(arena.data() + kKeptBytes, touched - kKeptBytes, MADV_FREE);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] i64 bytes) {
#if defined(MADV_HUGEPAGE)
  const i64 address = reinterpret_cast<std::intptr_t>(data);
  const i64 begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (data && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace hmc

int hmc_mappings_are_limited() {
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA})
    if (rlimit limit; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) return true;
  static const bool strict_overcommit = [] {
    char mode = 0;
    const int file = open("/proc/sys/vm/overcommit_memory", O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    const bool strict = read(file, &mode, 1) == 1 && mode == '2';
    close(file);
    return strict;
  }();
  return strict_overcommit;
}
