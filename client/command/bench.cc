#include "client/command/bench.h"

#include <sys/prctl.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <iostream>
#include <random>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/command/interrupt.h"
#include "client/command/random_inputs.h"
#include "client/command/tally.h"
#include "client/command/terminal.h"
#include "client/pipeline.h"
#include "client/reason.h"
#include "client/session.h"
#include "kernels/round_up.h"

namespace rondo::command {
namespace {

using Clock = std::chrono::steady_clock;
using Time = std::chrono::time_point<Clock, Seconds>;

// Beyond this, a new stream would wait for another to end.
constexpr int kServerStreamsPerConnection = 4096;

// One of the two workloads, with the inputs that all of its appends share.
struct Phase {
  std::string_view name;
  Workload workload;
  std::vector<client::Tensor> inputs;
};

class Caller {
 public:
  Caller(const client::Client& client, const Phase& phase, uint32_t seed)
      : client_(client), phase_(phase), random_(seed), pipeline_(client) {}

  const Phase& phase() const { return phase_; }
  const Tally& tally() const { return tally_; }

  // Opens the session now, so that this stays out of the measurement.
  absl::Status AddSession(const client::ModelInfo& model, std::string id) {
    client::Session& session = sessions_.emplace_back(client_, model, std::move(id));
    const client::Step open{&session};
    pipeline_.Send({&open, 1});
    return pipeline_.Receive().front().status;
  }

  // Refusals for overload are counted. Any other failure ends the run.
  absl::Status Run(Time start, Time end, const std::stop_token& stop) {
    for (Time due = NextDue(start); due < end && SleepUntil(due, stop); due = NextDue(due)) {
      if (Clock::now() < end + kGrace) {
        ABSL_RETURN_IF_ERROR(Arrive(due));
      } else {
        tally_.unsent += std::ssize(sessions_);
      }
    }
    return absl::OkStatus();
  }

  absl::Status CloseSessions() {
    for (const client::Session& session : sessions_) ABSL_RETURN_IF_ERROR(session.Close());
    return absl::OkStatus();
  }

 private:
  // How long after the end an arrival that was due before it may still be sent.
  static constexpr Seconds kGrace{0.1};

  Time NextDue(Time previous) {
    const double session_rate = phase_.workload.rate / phase_.workload.sessions;
    if (session_rate == 0) return std::max<Time>(previous, Clock::now());
    return previous + Seconds(std::exponential_distribution(session_rate)(random_));
  }

  static bool SleepUntil(Time due, const std::stop_token& stop) {
    constexpr Seconds kLongestNap{0.1};
    while (!stop.stop_requested() && !Interrupted()) {
      const Seconds left = due - Clock::now();
      if (left <= Seconds::zero()) return true;
      std::this_thread::sleep_for(std::min(left, kLongestNap));
    }
    return false;
  }

  // Appends to each of the sessions, in as many messages as the length takes.
  absl::Status Arrive(Time due) {
    const std::vector<client::TensorView> inputs = client::ViewsOf(phase_.inputs);
    const int64_t tokens = phase_.workload.tokens;
    const int64_t longest = std::max<int64_t>(sessions_.front().model().max_append_tokens, 1);

    std::vector<client::Session*> unrefused;
    unrefused.reserve(sessions_.size());
    for (client::Session& session : sessions_) unrefused.push_back(&session);
    for (int64_t first = 0; first < tokens && !unrefused.empty(); first += longest) {
      const int64_t count = std::min(longest, tokens - first);
      std::vector<client::Step> steps;
      steps.reserve(unrefused.size());
      for (client::Session* session : std::exchange(unrefused, {})) {
        steps.push_back({session, client::SliceTokens(inputs, first, count)});
      }
      pipeline_.Send(steps);
      const std::vector<client::AppendResult> results = pipeline_.Receive();
      for (size_t i = 0; i < results.size(); ++i) {
        if (client::ReasonOf(results[i].status) == client::Reason::kOverloaded) {
          ++tally_.refused;
          continue;
        }
        ABSL_RETURN_IF_ERROR(results[i].status);
        tally_.tokens += count;
        unrefused.push_back(steps[i].session);
      }
    }
    tally_.appends += std::ssize(unrefused);
    if (!unrefused.empty()) tally_.latencies.push_back(Clock::now() - due);
    return absl::OkStatus();
  }

  const client::Client client_;
  const Phase& phase_;
  std::mt19937 random_;
  std::deque<client::Session> sessions_;
  client::Pipeline pipeline_;
  Tally tally_;
};

// Deals the phase's sessions out to new callers, and the callers out to the connections.
absl::Status AddCallers(const Phase& phase, const client::ModelInfo& model,
                        std::span<const client::Client> connections, std::deque<Caller>& callers) {
  const std::string prefix = absl::StrCat("bench-", client::NewRequestId().substr(0, 12), "-");
  for (int i = 0; i < phase.workload.sessions; ++i) {
    if (Interrupted()) return absl::CancelledError("interrupted");
    if (i % phase.workload.sessions_per_message == 0) {
      callers.emplace_back(connections[callers.size() % connections.size()], phase, callers.size());
    }
    ABSL_RETURN_IF_ERROR(callers.back().AddSession(model, absl::StrCat(prefix, i)));
  }
  return absl::OkStatus();
}

// Returns the time from the start of the schedule to its end or the last reply.
absl::StatusOr<Seconds> RunCallers(std::deque<Caller>& callers, Seconds duration) {
  prctl(PR_SET_TIMERSLACK, 1);  // New threads would otherwise wake 50 us late.
  constexpr Seconds kTimeToStartThread{200e-6};
  const Time start = Clock::now() + kTimeToStartThread * callers.size();

  std::stop_source stop;
  absl::Status failure;  // Written only by the thread that stops the others.
  std::vector<std::thread> threads;
  threads.reserve(callers.size());
  for (Caller& caller : callers) {
    threads.emplace_back([&] {
      absl::Status status = caller.Run(start, start + duration, stop.get_token());
      if (!status.ok() && stop.request_stop()) failure = std::move(status);
    });
  }
  for (std::thread& thread : threads) thread.join();
  ABSL_RETURN_IF_ERROR(failure);
  if (Interrupted()) return absl::CancelledError("interrupted");
  return std::max<Seconds>(duration, Clock::now() - start);
}

void Report(std::span<const Phase> phases, const std::deque<Caller>& callers, Seconds elapsed) {
  std::cout << ReportHeader();
  for (const Phase& phase : phases) {
    Tally total;
    for (const Caller& caller : callers) {
      if (&caller.phase() == &phase) total.Add(caller.tally());
    }
    std::cout << ReportRow(phase.name, std::move(total), elapsed);
  }
}

}  // namespace

absl::Status Bench(const Target& target, const BenchArguments& arguments) {
  std::vector<Phase> phases = {{"prefill", arguments.prefill}, {"decode", arguments.decode}};
  std::erase_if(phases, [](const Phase& phase) { return phase.workload.sessions == 0; });
  if (phases.empty()) return absl::InvalidArgumentError("there are no sessions to drive");
  const int streams = arguments.prefill.sessions +
                      CeilDiv(arguments.decode.sessions, arguments.decode.sessions_per_message);
  if (streams >= kServerStreamsPerConnection * arguments.connections) {
    return absl::InvalidArgumentError(absl::StrCat(streams, " streams need more --connections"));
  }

  ABSL_ASSIGN_OR_RETURN(const Remote remote, Connect(target));
  const client::ModelInfo& model = remote.model;
  Target driven = target;
  if (!model.is_language_model()) driven.policy.max_attempts = 1;  // So that refusals are counted.
  std::vector<client::Client> connections;
  for (int i = 0; i < arguments.connections; ++i) {
    ABSL_ASSIGN_OR_RETURN(client::Client connection, MakeClient(driven));
    connections.push_back(std::move(connection));
  }
  CatchInterrupts();
  if (model.is_language_model()) {
    if (!arguments.paced) return BenchGeneration(remote, connections, arguments);
    return absl::InvalidArgumentError(
        "--rate, --prefill-rate, --tokens and --sessions-per-message are not for language models");
  }

  for (Phase& phase : phases) {
    ABSL_ASSIGN_OR_RETURN(phase.inputs, RandomInputs(model, phase.workload.tokens, /*seed=*/0));
  }
  std::deque<Caller> callers;
  absl::Status status = [&]() -> absl::Status {
    for (const Phase& phase : phases) {
      ABSL_RETURN_IF_ERROR(AddCallers(phase, model, connections, callers));
    }
    ABSL_ASSIGN_OR_RETURN(const Seconds elapsed, RunCallers(callers, Seconds(arguments.seconds)));
    PrintLine("%s on %s", model.name, remote.server.device);
    Report(phases, callers, elapsed);
    return absl::OkStatus();
  }();
  for (Caller& caller : callers) {
    const absl::Status closed = caller.CloseSessions();
    status.Update(closed);
    if (absl::IsDeadlineExceeded(closed)) break;  // The others would each wait as long.
  }
  return status;
}

}  // namespace rondo::command
