#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace rondo::bench {

// Prints a line of comment for each kernel and grid that `work` launches, in the order in which
// they first end. Launches overlap, so a kernel is charged with the time from the end of the one
// before to its own end. Those times add up to the whole.
absl::Status PrintKernelTimes(absl::FunctionRef<absl::Status()> work);

}  // namespace rondo::bench
