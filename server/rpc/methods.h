// What every service needs in order to declare and start its methods.
#pragma once

#include <optional>
#include <type_traits>

#include "grpcpp/server_context.h"
#include "grpcpp/support/status.h"
#include "server/rpc/access.h"
#include "server/rpc/call.h"
#include "server/rpc/environment.h"

namespace rondo {

// Wraps a generated service in any number of its With...Method templates.
template <typename Service, template <typename> typename... Methods>
struct ServiceWith {
  using Type = Service;
};

template <typename Service, template <typename> typename First,
          template <typename> typename... Rest>
struct ServiceWith<Service, First, Rest...> {
  using Type = First<typename ServiceWith<Service, Rest...>::Type>;
};

// A call of any form that is over before it starts.
template <typename Reactor>
class Refused final : public Reactor {
 public:
  explicit Refused(const grpc::Status& status) { this->Finish(status); }

 private:
  void OnDone() override { delete this; }
};

// Returns the reactor that `start` makes for the Call, or one that refuses a caller with no
// identity.
template <typename Start>
std::invoke_result_t<Start, Call> Admit(Environment& environment, const Access& access,
                                        grpc::CallbackServerContext& context, Start start) {
  using Reactor = std::remove_pointer_t<std::invoke_result_t<Start, Call>>;
  Call call{.environment = environment, .context = context};
  const std::optional<Refusal> refusal = access.Identify(context, call.identity);
  return refusal ? new Refused<Reactor>(call.Conclude({.refusal = refusal})) : start(call);
}

}  // namespace rondo
