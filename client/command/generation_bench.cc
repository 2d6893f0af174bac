// `rondo bench` for a language model, whose server sets the pace.
//
// Each generating session has a thread, which notes when its tokens arrive. Once all are under way
// a window opens, in which the prefill sessions take prompts, round after round. Only what falls in
// the window is reported, apart from the time to the first token.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <span>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/command/bench.h"
#include "client/command/interrupt.h"
#include "client/command/random_inputs.h"
#include "client/command/tally.h"
#include "client/command/terminal.h"
#include "client/session.h"

namespace rondo::command {
namespace {

using Clock = std::chrono::steady_clock;

// Enough steps for the server to have met the batch size.
constexpr int64_t kWarmUpTokens = 16;

struct Window {
  Seconds length() const { return end - start; }

  Clock::time_point start;
  Clock::time_point end;
};

// Run has a thread to itself. Any other may ask for `tokens`, and for the rest once Run returns.
class Generator {
 public:
  explicit Generator(client::Session& session) : session_(session) {}

  absl::Status Run(std::span<const int32_t> prompt, const client::Sampling& sampling,
                   const std::stop_token& stop) {
    const client::GenerateOptions options{.max_tokens = session_.model().max_generate_tokens,
                                          .sampling = sampling,
                                          .ignore_eos = true,
                                          .on_tokens =
                                              [&](std::span<const int32_t> ids) {
                                                arrivals_.insert(arrivals_.end(), ids.size(),
                                                                 Clock::now());
                                                tokens_ += std::ssize(ids);
                                              },
                                          .should_stop = [&] { return stop.stop_requested(); }};
    sent_ = Clock::now();
    for (; !stop.stop_requested(); prompt = {}) {
      ABSL_RETURN_IF_ERROR(session_.Generate(prompt, options).status);
    }
    return absl::OkStatus();
  }

  int64_t tokens() const { return tokens_; }

  Seconds TimeToFirstToken() const { return arrivals_.front() - sent_; }

  int64_t TokensIn(const Window& window) const {
    return std::ranges::upper_bound(arrivals_, window.end) -
           std::ranges::upper_bound(arrivals_, window.start);
  }

  // Every wait that overlaps the window counts, or a stall as long as the window would not.
  void AddGaps(const Window& window, std::vector<Seconds>& gaps) const {
    for (size_t i = 1; i < arrivals_.size() && arrivals_[i - 1] < window.end; ++i) {
      if (arrivals_[i] > window.start) gaps.emplace_back(arrivals_[i] - arrivals_[i - 1]);
    }
  }

 private:
  client::Session& session_;
  Clock::time_point sent_;
  std::vector<Clock::time_point> arrivals_;  // One for each token.
  std::atomic<int64_t> tokens_ = 0;
};

class Trial {
 public:
  Trial(const client::ModelInfo& model, const BenchArguments& arguments)
      : model_(model), arguments_(arguments) {}

  absl::Status Open(std::span<const client::Client> connections) {
    ABSL_ASSIGN_OR_RETURN(short_prompt_, RandomTokenIds(model_, arguments_.prompt_tokens, 0));
    ABSL_ASSIGN_OR_RETURN(long_prompt_, RandomTokenIds(model_, arguments_.prefill.tokens, 1));
    const std::string prefix = absl::StrCat("bench-", client::NewRequestId().substr(0, 12), "-");
    for (int i = 0; i < arguments_.prefill.sessions + arguments_.decode.sessions; ++i) {
      if (Interrupted()) return absl::CancelledError("interrupted");
      const bool generates = i >= arguments_.prefill.sessions;
      client::Session& session = sessions_.emplace_back(
          connections[generates ? i % connections.size() : 0], model_, absl::StrCat(prefix, i));
      ABSL_RETURN_IF_ERROR(session.Append({}).status);
      if (generates) generators_.emplace_back(session);
    }
    return absl::OkStatus();
  }

  absl::Status Measure(const client::Client& client) {
    ABSL_RETURN_IF_ERROR(Prefill(client));  // Untimed, to warm up.
    absl::Status failure;                   // Written only by the thread that stops the others.
    std::vector<std::thread> threads;
    threads.reserve(generators_.size());
    for (Generator& generator : generators_) {
      client::Sampling sampling = arguments_.sampling;
      sampling.seed = threads.size();
      threads.emplace_back([&, sampling] {
        absl::Status status = generator.Run(short_prompt_, sampling, stop_.get_token());
        if (!status.ok() && stop_.request_stop()) failure = std::move(status);
      });
    }
    absl::Status status = HoldWindow(client);
    stop_.request_stop();
    for (std::thread& thread : threads) thread.join();
    ABSL_RETURN_IF_ERROR(failure);
    return status;
  }

  void Report() const {
    const double seconds = window_.length().count();
    std::vector<Seconds> firsts;
    std::vector<Seconds> gaps;
    int64_t tokens = 0;
    for (const Generator& generator : generators_) {
      firsts.push_back(generator.TimeToFirstToken());
      generator.AddGaps(window_, gaps);
      tokens += generator.TokensIn(window_);
    }
    if (!generators_.empty()) {
      absl::PrintF("decode: %d sessions, %d tokens in %.3f s, %.0f tokens/s, %.3f ms a step\n",
                   generators_.size(), tokens, seconds, tokens / seconds,
                   1e3 * seconds * generators_.size() / tokens);
    }
    if (!rounds_.empty()) {
      const int64_t round = arguments_.prefill.sessions * arguments_.prefill.tokens;
      absl::PrintF("prefill: %d rounds of %d x %d tokens in %.3f s, %.0f tokens/s\n",
                   rounds_.size(), arguments_.prefill.sessions, arguments_.prefill.tokens, seconds,
                   round * std::ssize(rounds_) / seconds);
    }
    absl::PrintF("%-14s%s\n", "", kQuantilesHeader);
    for (const auto& [name, times] :
         {std::pair{"first token", firsts}, {"between tokens", gaps}, {"prefill round", rounds_}}) {
      if (!times.empty()) absl::PrintF("%-14s%s\n", name, Quantiles(times));
    }
  }

  absl::Status Close() {
    absl::Status status;
    for (const client::Session& session : sessions_) {
      const absl::Status closed = session.Close();
      status.Update(closed);
      if (absl::IsDeadlineExceeded(closed)) break;  // The others would each wait as long.
    }
    return status;
  }

 private:
  absl::Status CheckGoing() const {
    if (Interrupted() || stop_.stop_requested()) return absl::CancelledError("interrupted");
    return absl::OkStatus();
  }

  absl::Status HoldWindow(const client::Client& client) {
    constexpr std::chrono::milliseconds kNap{5};
    for (const Generator& generator : generators_) {
      for (; generator.tokens() < kWarmUpTokens; std::this_thread::sleep_for(kNap)) {
        ABSL_RETURN_IF_ERROR(CheckGoing());
      }
    }
    window_.start = window_.end = Clock::now();
    do {
      ABSL_RETURN_IF_ERROR(CheckGoing());
      if (arguments_.prefill.sessions == 0) {
        std::this_thread::sleep_for(kNap);
      } else {
        ABSL_RETURN_IF_ERROR(Prefill(client));
        rounds_.emplace_back(Clock::now() - window_.end);
      }
      window_.end = Clock::now();
    } while (window_.length().count() < arguments_.seconds);
    return absl::OkStatus();
  }

  // Gives each prefill session the prompt, together, and asks for its last logits.
  absl::Status Prefill(const client::Client& client) {
    const size_t longest = std::max<int64_t>(model_.max_append_tokens, 1);
    for (std::span<const int32_t> left = long_prompt_; !left.empty();) {
      ABSL_RETURN_IF_ERROR(CheckGoing());
      const std::span<const int32_t> piece = left.first(std::min(longest, left.size()));
      left = left.subspan(piece.size());
      std::vector<client::Step> steps(arguments_.prefill.sessions);
      for (size_t i = 0; i < steps.size(); ++i) {
        steps[i] = {.session = &sessions_[i],
                    .token_ids = piece,
                    .readout = left.empty() ? client::Readout::kLogits : client::Readout::kNone};
      }
      for (const client::AppendResult& result : client::AppendAll(client, steps)) {
        ABSL_RETURN_IF_ERROR(result.status);
      }
    }
    return absl::OkStatus();
  }

  const client::ModelInfo& model_;
  const BenchArguments& arguments_;
  std::vector<int32_t> short_prompt_;
  std::vector<int32_t> long_prompt_;
  std::deque<client::Session> sessions_;  // Those that prefill come first.
  std::deque<Generator> generators_;
  std::stop_source stop_;
  Window window_;
  std::vector<Seconds> rounds_;
};

}  // namespace

absl::Status BenchGeneration(const Remote& remote, std::span<const client::Client> connections,
                             const BenchArguments& arguments) {
  Trial run(remote.model, arguments);
  absl::Status status = run.Open(connections);
  if (status.ok()) status = run.Measure(connections.front());
  if (status.ok()) {
    PrintLine("%s on %s", remote.model.name, remote.server.device);
    run.Report();
  }
  status.Update(run.Close());
  return status;
}

}  // namespace rondo::command
