#include "server/rpc/session_calls.h"

#include <optional>
#include <utility>

#include "server/rpc/validation.h"
#include "server/rpc/wire.h"

namespace rondo {
namespace {

using Reactor = grpc::ServerUnaryReactor;

// Finishes a call from the reply pool. `fill` first writes the response there, unless it is
// refused.
template <typename Fill>
void Reply(const Call& call, Reactor* reactor, Answer answer, Fill fill) {
  call.environment.replies.Post(
      [call, reactor, answer = std::move(answer), fill = std::move(fill)] {
        if (!answer.refusal) fill(answer);
        reactor->Finish(call.Conclude(answer));
      });
}

// Unless the request is already refused, calls `ask` with the call's reactor on the engine's
// thread.
template <typename Ask>
Reactor* AskEngine(const Call& call, const std::optional<Refusal>& refusal, Ask ask) {
  Reactor* reactor = call.context.DefaultReactor();
  if (refusal) {
    reactor->Finish(call.Conclude({.refusal = refusal}));
  } else {
    call.environment.engine.Post(
        [reactor, ask = std::move(ask)](Scheduler& scheduler, absl::Time now) mutable {
          ask(reactor, scheduler, now);
        });
  }
  return reactor;
}

// For a request that the scheduler answers through its `on_answered`. It may open or end a session.
template <typename Request, typename Fill>
Reactor* Submit(const Call& call, const std::optional<Refusal>& refusal, Request request,
                const Fill& fill) {
  return AskEngine(call, refusal,
                   [call, fill, request = std::move(request)](
                       Reactor* reactor, Scheduler& scheduler, absl::Time now) mutable {
                     request.on_answered = [call, reactor, fill](Answer answer) {
                       call.environment.engine.AfterTombstones(
                           [=, answer = std::move(answer)] { Reply(call, reactor, answer, fill); });
                     };
                     scheduler.Submit(std::move(request), now);
                   });
}

// For a request that the scheduler answers at once, as soon as this replica owns the session. `ask`
// is as in AskEngine.
template <typename Ask>
Reactor* WhenOwned(const Call& call, const std::optional<Refusal>& refusal, const SessionKey& key,
                   const Ask& ask) {
  return AskEngine(call, refusal, [=](Reactor* reactor, Scheduler& scheduler, absl::Time now) {
    auto visit = [=, &scheduler](const std::optional<Refusal>& away, absl::Time then) {
      if (!away) return ask(reactor, scheduler, then);
      Reply(call, reactor, {.refusal = away}, [](const Answer&) {});
    };
    scheduler.WhenOwned(key, std::move(visit), now);
  });
}

// A `fill` for a response that describes one session.
auto Describe(const Call& call, const SessionKey& key, auto& response) {
  return [&config = call.environment.config, key, &response](const Answer& answer) {
    *response.mutable_session() = DescribeSession(config, key, answer);
  };
}

std::optional<Refusal> ReadKey(const Call& call, const auto& request, SessionKey& key) {
  return ReadSessionKey(call.environment.config, call.identity, request.model(), request.session(),
                        key);
}

}  // namespace

Reactor* StartGet(const Call& call, const v1::GetSessionRequest& request,
                  v1::GetSessionResponse& response) {
  SessionKey key;
  const std::optional<Refusal> refusal = ReadKey(call, request, key);
  const auto ask = [call, key, with_generation = request.with_generation(), &response](
                       Reactor* reactor, Scheduler& scheduler, absl::Time) {
    auto latest = with_generation ? scheduler.LatestGeneration(key) : std::nullopt;
    Reply(call, reactor, scheduler.Describe(key),
          [describe = Describe(call, key, response), latest = std::move(latest),
           &response](const Answer& answer) {
            describe(answer);
            if (latest) *response.mutable_generation() = DescribeGeneration(*latest);
          });
  };
  return WhenOwned(call, refusal, key, ask);
}

Reactor* StartList(const Call& call, const v1::ListSessionsRequest& request,
                   v1::ListSessionsResponse& response) {
  const Config& config = call.environment.config;
  Listing listing;
  const std::optional<Refusal> refusal = ReadListing(config, call.identity, request, listing);
  const auto ask = [call, listing, &config, &response](Reactor* reactor, Scheduler& scheduler,
                                                       absl::Time) {
    Reply(call, reactor, {}, [page = scheduler.List(listing), &config, &response](const Answer&) {
      for (const auto& [key, answer] : page.sessions) {
        *response.add_sessions() = DescribeSession(config, key, answer);
      }
      if (page.more)
        response.set_next_page_token(PageTokenAfter(config, page.sessions.back().first));
    });
  };
  return AskEngine(call, refusal, ask);
}

Reactor* StartFork(const Call& call, const v1::ForkSessionRequest& request,
                   v1::ForkSessionResponse& response) {
  Fork fork;
  const std::optional<Refusal> refusal =
      ReadFork(call.environment.config, call.identity, request, fork);
  const SessionKey child{.model = fork.parent.model, .id = fork.child_id, .owner = call.identity};
  return Submit(call, refusal, std::move(fork), Describe(call, child, response));
}

Reactor* StartSave(const Call& call, const v1::SaveSessionRequest& request,
                   v1::SaveSessionResponse& response) {
  SessionKey key;
  const std::optional<Refusal> refusal = ReadKey(call, request, key);
  return Submit(call, refusal, Save{.session = key, .epoch = Epoch{request.epoch()}},
                Describe(call, key, response));
}

Reactor* StartKeep(const Call& call, const v1::KeepSessionRequest& request,
                   v1::KeepSessionResponse& response) {
  Keep keep{.epoch = Epoch{request.epoch()}, .keep = request.keep()};
  const std::optional<Refusal> refusal = ReadKey(call, request, keep.session);
  const auto ask = [call, keep, &response](Reactor* reactor, Scheduler& scheduler, absl::Time now) {
    Reply(call, reactor, scheduler.Submit(keep, now), Describe(call, keep.session, response));
  };
  return WhenOwned(call, refusal, keep.session, ask);
}

Reactor* StartClose(const Call& call, const v1::CloseSessionRequest& request,
                    v1::CloseSessionResponse& /*response*/) {
  Close close{.epoch = Epoch{request.epoch()}};
  const std::optional<Refusal> refusal = ReadKey(call, request, close.session);
  return Submit(call, refusal, std::move(close), [](const Answer&) {});
}

Reactor* StartListModels(const Call& call, const v1::ListModelsResponse& catalog,
                         v1::ListModelsResponse& response) {
  response = catalog;
  response.set_identity(call.identity);
  const auto ask = [call, &response](Reactor* reactor, Scheduler& scheduler, absl::Time) {
    Reply(call, reactor, {},
          [live = scheduler.SessionsOf(call.identity), &response](const Answer&) {
            for (int model = 0; model < response.models_size(); ++model) {
              response.mutable_models(model)->set_live_sessions(live[model]);
            }
          });
  };
  return AskEngine(call, std::nullopt, ask);
}

}  // namespace rondo
