#include "server/gateway/calls.h"

#include <vector>

#include "grpc/grpc.h"

namespace rondo::gateway {

RunningCalls::Entry::Entry(RunningCalls& calls, const Call& call, const std::string& request_id)
    : calls_(calls) {
  const std::lock_guard lock(calls_.mutex_);
  position_ = calls_.contexts_.emplace(Key(call.identity, request_id), &call.context);
}

RunningCalls::Entry::~Entry() {
  const std::lock_guard lock(calls_.mutex_);
  calls_.contexts_.erase(position_);
}

void RunningCalls::Abort(const std::string& identity, const std::string& request_id) {
  std::vector<grpc_call*> aborted;
  {
    const std::lock_guard lock(mutex_);
    for (auto [each, end] = contexts_.equal_range({identity, request_id}); each != end; ++each) {
      grpc_call_ref(aborted.emplace_back(each->second->c_call()));
    }
  }
  // Outside the lock, which the end of a call takes.
  for (grpc_call* call : aborted) {
    grpc_call_cancel_with_status(call, GRPC_STATUS_CANCELLED, "aborted", /*reserved=*/nullptr);
    grpc_call_unref(call);
  }
}

}  // namespace rondo::gateway
