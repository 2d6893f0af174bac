#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "grpcpp/impl/proto_utils.h"
#include "grpcpp/impl/server_callback_handlers.h"
#include "grpcpp/impl/service_type.h"
#include "server/rpc/access.h"
#include "server/rpc/call.h"
#include "server/rpc/hosted_service.h"
#include "server/rpc/linger.h"
#include "server/rpc/parse.h"

namespace rondo {

enum class Callers { kIdentified, kAnyone };

// The base of every service on the main port, in place of a generated one, which would parse a
// request before any of our code ran. Here each method receives bytes. They are parsed only once
// the caller has been identified, and only if they are within the method's limits.
//
// A service adds its methods in its constructor. Each `start` takes the Call and returns the call's
// reactor. A request lasts only until `start` returns. One that is declared as a grpc::ByteBuffer,
// like every message of a client's stream, is left for the reactor to give to ParseRequest.
class GuardedService : public HostedService, private grpc::Service {
 public:
  grpc::Service& service() final { return *this; }

 protected:
  using Bytes = grpc::ByteBuffer;
  using UnaryReactor = grpc::ServerUnaryReactor;

  GuardedService(std::string_view name, Environment& environment, const Access& access)
      : name_(name), environment_(environment), access_(access) {}

  // `start(call, request, response)`, whose parameters give the method's types.
  void AddUnary(std::string_view method, auto start, Callers callers = Callers::kIdentified) {
    AddTypedUnary(method, std::function(start), callers);
  }

  // `start(call, request)`.
  template <typename Request, typename Response>
  void AddServerStream(std::string_view method, auto start, MessageLimits limits = {},
                       Callers callers = Callers::kIdentified) {
    Add(method, Method::SERVER_STREAMING,
        new grpc::internal::CallbackServerStreamingHandler<Bytes, Response>(
            [this, start, limits, callers](Context* context, const Bytes* bytes) {
              return Admit(*context, callers, [&](Call& call) {
                return WithRequest<Request>(call, limits, *bytes, start);
              });
            }));
  }

  // `start(call, response)`.
  template <typename Response>
  void AddClientStream(std::string_view method, auto start) {
    Add(method, Method::CLIENT_STREAMING,
        new grpc::internal::CallbackClientStreamingHandler<Bytes, Response>(
            [this, start](Context* context, Response* response) {
              return Admit(*context, Callers::kIdentified,
                           [&](Call& call) { return start(call, *response); });
            }));
  }

  // `start(call)`.
  void AddBidiStream(std::string_view method, auto start, Callers callers = Callers::kIdentified) {
    Add(method, Method::BIDI_STREAMING,
        new grpc::internal::CallbackBidiHandler<Bytes, Bytes>(
            [this, start, callers](Context* context) { return Admit(*context, callers, start); }));
  }

  // The reactor of a unary call that needs no engine.
  static UnaryReactor* FinishNow(const Call& call, const std::optional<Refusal>& refusal = {}) {
    UnaryReactor* reactor = call.context.DefaultReactor();
    reactor->Finish(call.Conclude({.refusal = refusal}));
    return reactor;
  }

  // The same for a call of another form, which is refused.
  template <typename Reactor>
  static Reactor* FinishNow(const Call& call, const Refusal& refusal) {
    return new Refused<Reactor>(call, refusal);
  }

 private:
  using Context = grpc::CallbackServerContext;
  using Method = grpc::internal::RpcMethod;

  // A call of any form that is over before it starts.
  template <typename Reactor>
  class Refused final : public Reactor {
   public:
    Refused(const Call& call, const Refusal& refusal) {
      this->Finish(call.Conclude({.refusal = refusal}));
    }

   private:
    void OnDone() override { delete this; }
  };

  // The same for a call with a stream of requests.
  template <typename Reactor>
    requires requires(Reactor& reactor) { reactor.StartRead(nullptr); }
  class Refused<Reactor> final : public Reactor {
   public:
    Refused(Call call, const Refusal& refusal) : call_(std::move(call)) {
      linger_.Finish(call_.Conclude({.refusal = refusal}));
    }

   private:
    void OnReadDone(bool ok) override { linger_.OnReadDone(ok); }
    void OnDone() override { delete this; }

    const Call call_;
    Linger<Reactor> linger_{call_, *this};
  };

  template <typename Request, typename Response>
  void AddTypedUnary(std::string_view method,
                     std::function<UnaryReactor*(const Call&, const Request&, Response&)> start,
                     Callers callers) {
    Add(method, Method::NORMAL_RPC,
        new grpc::internal::CallbackUnaryHandler<Bytes, Response>(
            [this, start, callers](Context* context, const Bytes* bytes, Response* response) {
              return Admit(*context, callers, [&](Call& call) {
                if constexpr (std::is_same_v<Request, Bytes>) {
                  return start(call, *bytes, *response);
                } else {
                  return WithRequest<Request>(call, {}, *bytes, [&](Call&, const Request& request) {
                    return start(call, request, *response);
                  });
                }
              });
            }));
  }

  template <typename Start>
  std::invoke_result_t<Start, Call&> Admit(Context& context, Callers callers, const Start& start) {
    using Reactor = std::remove_pointer_t<std::invoke_result_t<Start, Call&>>;
    Call call{.environment = environment_, .context = context};
    if (callers == Callers::kAnyone) return start(call);
    const std::optional<Refusal> refusal = access_.Identify(context, call.identity);
    if (refusal) return new Refused<Reactor>(call, *refusal);
    if (!environment_.anonymous.empty()) environment_.anonymous.MarkAuthenticated(context.peer());
    return start(call);
  }

  template <typename Request, typename Start>
  static std::invoke_result_t<Start, Call&, Request&> WithRequest(Call& call,
                                                                  const MessageLimits& limits,
                                                                  const Bytes& bytes,
                                                                  const Start& start) {
    using Reactor = std::remove_pointer_t<std::invoke_result_t<Start, Call&, Request&>>;
    // gRPC would keep them until the call ends, outside every limit.
    Bytes taken;
    taken.Swap(const_cast<Bytes*>(&bytes));
    Request request;
    if (auto refusal = ParseRequest(limits, taken, request)) {
      return new Refused<Reactor>(call, *refusal);
    }
    if constexpr (requires { request.session(); }) call.subject = Subject::Of(request);
    return start(call, request);
  }

  // Takes ownership of the handler.
  void Add(std::string_view method, Method::RpcType type, grpc::internal::MethodHandler* handler) {
    const std::string& path = paths_.emplace_back(absl::StrCat("/", name_, "/", method));
    AddMethod(new grpc::internal::RpcServiceMethod(path.c_str(), type, /*handler=*/nullptr));
    MarkMethodRawCallback(static_cast<int>(paths_.size()) - 1, handler);
  }

  const std::string name_;
  Environment& environment_;
  const Access& access_;
  std::deque<std::string> paths_;  // gRPC keeps pointers to them.
};

}  // namespace rondo
