// The boundary with the caller: a kernel reports a failure and never ends the process that hosts it.
#pragma once

#include <algorithm>
#include <new>
#include <stdexcept>

#include "core/profile.h"

namespace hmc {

Status fail(Status status, const char* message);

// Runs kernel(args, threads). A kernel throws std::invalid_argument for bad data.
template <class Args, class Kernel>
Status enter(const Args* args, i64 size, int threads, Kernel&& kernel, const char* name = __builtin_FUNCTION()) {
  if (size != sizeof(Args))
    return fail(Status::internal, "the compiled kernels do not match the Python package: reinstall hmc_hf");
  try {
    profile::Call call(name);
    kernel(*args, std::max(threads, 1));
    return Status::ok;
  } catch (const std::invalid_argument& error) {
    return fail(Status::bad_value, error.what());
  } catch (const std::bad_alloc&) {
    return fail(Status::out_of_memory, "no memory for the kernel's workspace: use fewer tokens in one call");
  } catch (const std::exception& error) {
    return fail(Status::internal, error.what());
  }
}

}  // namespace hmc
