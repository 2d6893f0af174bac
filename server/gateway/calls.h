#pragma once

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "server/rpc/call.h"

namespace rondo::gateway {

// The Generate calls in progress, for Abort to find. Thread-safe.
class RunningCalls {
  using Key = std::pair<std::string, std::string>;  // An identity and a request's id.
  using Contexts = std::multimap<Key, grpc::CallbackServerContext*>;

 public:
  // Lists one call. It must be destroyed by the end of its reactor's OnDone.
  class Entry {
   public:
    Entry(RunningCalls& calls, const Call& call, const std::string& request_id);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry();

   private:
    RunningCalls& calls_;
    Contexts::iterator position_;
  };

  // Cancels this identity's calls with this id, if there are any.
  void Abort(const std::string& identity, const std::string& request_id);

 private:
  std::mutex mutex_;
  Contexts contexts_;
};

}  // namespace rondo::gateway
