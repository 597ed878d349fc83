// Memory that lives for one kernel call. Touching a fresh page costs more than computing what goes in it,
// so each calling thread keeps an arena mapped from call to call, as large as its calls have needed.
#pragma once

#include <utility>
#include <vector>

#include "core/view.h"

namespace hmc {

// Anonymous memory in whole huge pages. It is empty if the system refused it.
class Mapping {
 public:
  Mapping() = default;
  explicit Mapping(i64 bytes);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_), std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping() { shrink(0); }

  char* data() const { return data_; }
  i64 size() const { return size_; }
  void shrink(i64 bytes);

 private:
  char* data_ = nullptr;
  i64 size_ = 0;
};

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch();

  // Uninitialised and aligned to a cache line. Throws std::bad_alloc, so call it before the workers start.
  template <class T>
  T* take(i64 count) {
    return static_cast<T*>(take_bytes(count * i64(sizeof(T))));
  }
  View matrix(Dtype dtype, i64 rows, i64 columns) {
    return {take_bytes(rows * columns * size_of(dtype)), dtype, 0, columns, 1};
  }
  // `count` objects, one for each worker, each built from this scratch and `args`.
  template <class T, class... Args>
  std::vector<T> each(int count, Args... args) {
    std::vector<T> objects;
    for (int i = 0; i < count; ++i) objects.emplace_back(*this, args...);
    return objects;
  }

 private:
  void* take_bytes(i64 bytes);

  i64 used_ = 0, total_ = 0;     // bytes taken from the present arena, and in all
  std::vector<Mapping> filled_;  // the arenas that this call has outgrown
  std::vector<void*> separate_;  // under AddressSanitizer, every buffer
};

// Asks for huge pages under a large output that is about to be written for the first time.
void prefer_huge_pages(void* data, i64 bytes);
inline void prefer_huge_pages(const View& contiguous, i64 values) {
  prefer_huge_pages(contiguous.data, values * size_of(contiguous.dtype));
}

}  // namespace hmc
