#include "server/text/grammar/matcher.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <ctime>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/text/stop_strings.h"
#include "xgrammar/matcher.h"

namespace rondo {
namespace {

// A batch waits for its masks, and an ambiguous grammar's take longer with every token. So matching
// has an allowance of processor time, which each mask tops up. Most masks take under 0.1 ms.
constexpr std::chrono::milliseconds kAllowancePerToken{10};
constexpr std::chrono::milliseconds kMostAllowance{500};
// For a single mask that takes so long that the allowance is never checked.
constexpr std::chrono::seconds kLongestWait{5};

using Mask = std::span<uint32_t>;

std::chrono::nanoseconds ThreadCpuTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

absl::Status TooSlowToMatch() {
  return absl::OutOfRangeError(absl::StrCat("it takes more than ", kAllowancePerToken.count(),
                                            " ms a token to match, as an ambiguous one may"));
}

uint32_t BitOf(int32_t id) { return 1U << (id % 32); }

void Forbid(std::span<const int32_t> ids, Mask mask) {
  for (const int32_t id : ids) mask[id / 32] &= ~BitOf(id);
}

bool AllowsAny(Mask mask) {
  return std::ranges::any_of(mask, [](uint32_t word) { return word != 0; });
}

// One request's grammar.
struct Rules {
  int64_t words() const { return (std::ssize(options.tokens->bytes()) + 31) / 32; }

  std::shared_ptr<const xgrammar::CompiledGrammar> compiled;
  MatchOptions options;
  StopStrings after;
};

// The work for one step.
struct MaskRequest {
  std::vector<int32_t> drawn;  // Since the last request.
  std::vector<int32_t> guess;
  int unstoppable_draws = 0;
};

// Follows a generation through its grammar, on one thread at a time.
class MaskFiller {
 public:
  explicit MaskFiller(const Rules& rules)
      : rules_(rules),
        matcher_(*rules.compiled, rules.options.stop_ids),
        progress_{.started = rules.options.after.empty()} {}

  // Leaves `masks` with one for each draw.
  absl::Status Fill(const MaskRequest& request, std::vector<uint32_t>& masks) {
    const std::chrono::nanoseconds start = ThreadCpuTime();
    for (const int32_t id : request.drawn) {
      if (!Accept(id, progress_))
        return absl::InvalidArgumentError("it rejects a token drawn earlier");
    }

    // The draws after a guess that cannot be right are thrown away, so they may be anything.
    const int64_t words = rules_.words();
    masks.assign((request.guess.size() + 1) * words, ~0U);
    Progress guessed = progress_;
    for (int draw = 0;; ++draw) {
      FillOne(guessed, draw < request.unstoppable_draws, Mask(masks).subspan(draw * words, words));
      if (draw == std::ssize(request.guess) || !Accept(request.guess[draw], guessed)) break;
    }
    matcher_.Rollback(guessed.matched_tokens - progress_.matched_tokens);

    const auto earned = std::ssize(request.drawn) + std::ssize(request.guess);
    allowance_ += earned * kAllowancePerToken - (ThreadCpuTime() - start);
    allowance_ = std::min<std::chrono::nanoseconds>(allowance_, kMostAllowance);
    if (allowance_.count() < 0) return TooSlowToMatch();
    return absl::OkStatus();
  }

 private:
  struct Progress {
    bool started = false;  // The text MatchOptions::after has been drawn.
    std::string tail;      // Until then, for StopStrings::Add.
    int matched_tokens = 0;
    Utf8State utf8 = Utf8State::kBetween;
  };

  // False for a token after which nothing is drawn.
  bool Accept(int32_t id, Progress& progress) {
    if (std::ranges::count(rules_.options.stop_ids, id) > 0) return false;
    if (!progress.started) {
      progress.started = !rules_.after.Add(id, progress.tail).empty();
      return true;
    }
    if (!matcher_.AcceptToken(id)) return false;
    ++progress.matched_tokens;
    progress.utf8 = Advance(progress.utf8, rules_.options.tokens->bytes()[id]);
    return true;
  }

  // `mask` starts with every token allowed.
  void FillOne(const Progress& progress, bool unstoppable, Mask mask) {
    if (!progress.started) return Forbid(rules_.options.stop_ids, mask);
    int64_t words = std::ssize(mask);
    DLTensor tensor{.data = mask.data(),
                    .device = {.device_type = kDLCPU},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &words};
    matcher_.FillNextTokenBitmask(&tensor);

    std::vector<int32_t> stops = rules_.options.stop_ids;
    std::erase_if(stops, [&](int32_t id) { return (mask[id / 32] & BitOf(id)) == 0; });
    Forbid(stops, mask);
    if (!rules_.options.special_tokens) Forbid(rules_.options.tokens->special_ids(), mask);
    // xgrammar takes any bytes with the shape of a character, such as a surrogate's, for one.
    std::ranges::transform(mask, rules_.options.tokens->utf8_masks().At(progress.utf8),
                           mask.begin(), std::bit_and());
    if (unstoppable && AllowsAny(mask)) return;
    for (const int32_t id : stops) mask[id / 32] |= BitOf(id);
  }

  const Rules& rules_;
  xgrammar::GrammarMatcher matcher_;
  Progress progress_;
  std::chrono::nanoseconds allowance_ = kMostAllowance;
};

// What a matcher shares with its task, which may outlive it.
struct MaskExchange {
  // Fills masks until no request is left.
  void Work() {
    std::unique_lock lock(mutex);
    while (request && failure.ok()) {
      const MaskRequest taken = *std::exchange(request, std::nullopt);
      lock.unlock();
      const absl::Status filled = Fill(taken);
      lock.lock();
      failure.Update(filled);
    }
    working = false;
    idle.notify_all();
  }

  absl::Status Fill(const MaskRequest& taken) {
    try {
      if (!filler) filler.emplace(*rules);
      return filler->Fill(taken, masks);
    } catch (const std::exception&) {
      return absl::InvalidArgumentError("xgrammar failed to match it");
    }
  }

  const std::shared_ptr<const Rules> rules;

  std::mutex mutex;
  std::condition_variable idle;
  std::optional<MaskRequest> request;
  bool working = false;
  absl::Status failure;  // It is final.

  // The task's own while `working`.
  std::optional<MaskFiller> filler;
  std::vector<uint32_t> masks;
};

class BackgroundMatcher final : public GrammarMatcher {
 public:
  explicit BackgroundMatcher(const std::shared_ptr<const Rules>& rules)
      : words_(rules->words()), shared_(std::make_shared<MaskExchange>(rules)) {}

  void Add(int32_t id) override { drawn_.push_back(id); }

  void Prepare(std::span<const int32_t> guess, int unstoppable_draws) override {
    {
      const std::lock_guard lock(shared_->mutex);
      MaskRequest& request = shared_->request ? *shared_->request : shared_->request.emplace();
      request.drawn.insert(request.drawn.end(), drawn_.begin(), drawn_.end());
      request.guess.assign(guess.begin(), guess.end());
      request.unstoppable_draws = unstoppable_draws;
      drawn_.clear();
      if (std::exchange(shared_->working, true)) return;
    }
    shared_->rules->options.post([shared = shared_] { shared->Work(); });
  }

  std::span<const uint32_t> Wait(int draw) override {
    std::unique_lock lock(shared_->mutex);
    const auto settled = [&] { return !shared_->working || !shared_->failure.ok(); };
    if (!shared_->idle.wait_for(lock, kLongestWait, settled)) shared_->failure = TooSlowToMatch();
    if (shared_->failure.ok()) return std::span(shared_->masks).subspan(draw * words_, words_);
    empty_mask_.resize(words_);
    return empty_mask_;
  }

  absl::Status status() const override {
    const std::lock_guard lock(shared_->mutex);
    if (!shared_->failure.ok() || shared_->working) return shared_->failure;
    // Each token added since the masks were filled was drawn by one of them.
    const int64_t start = std::ssize(drawn_) * words_;
    if (start >= std::ssize(shared_->masks) ||
        AllowsAny(Mask(shared_->masks).subspan(start, words_))) {
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError("no token of the model can continue it");
  }

 private:
  const int64_t words_;
  const std::shared_ptr<MaskExchange> shared_;
  std::vector<int32_t> drawn_;        // Since the last Prepare.
  std::vector<uint32_t> empty_mask_;  // Under the mutex.
};

class BackgroundGrammar final : public Grammar {
 public:
  explicit BackgroundGrammar(Rules rules) : rules_(std::make_shared<Rules>(std::move(rules))) {}

  std::unique_ptr<GrammarMatcher> Start() const override {
    return std::make_unique<BackgroundMatcher>(rules_);
  }

 private:
  const std::shared_ptr<const Rules> rules_;
};

}  // namespace

std::shared_ptr<const Grammar> MakeGrammar(
    std::shared_ptr<const xgrammar::CompiledGrammar> compiled, MatchOptions options) {
  StopStrings after(options.tokens, std::vector(options.after.empty() ? 0 : 1, options.after));
  return std::make_shared<BackgroundGrammar>(Rules{
      .compiled = std::move(compiled), .options = std::move(options), .after = std::move(after)});
}

}  // namespace rondo
