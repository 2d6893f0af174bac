#include "tests/bench/model/sessions.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace rondo::bench {
namespace {

constexpr int kRandomIds = 16 * Sessions::kBatchTokens;

int SlotsOf(const ModelCase& c) { return c.phase == Phase::kDecode ? 1 : 2; }

int64_t PagesOf(const ModelCase& c) {
  return PagesFor(c.context + c.tokens * (c.phase == Phase::kDecode ? Sessions::kMaxSteps : 1));
}

}  // namespace

absl::StatusOr<ModelCase> ModelCase::Parse(std::string_view text) {
  std::vector<std::string> words = absl::StrSplit(text, absl::ByAnyChar(" x+"));
  const std::map<std::string, Sampling> ways = {
      {"mtp", {}},
      {"temperature", {.temperature = 1}},
      {"top-p", {.temperature = 1, .top_p = 0.95F}},
      {"top-k", {.temperature = 1, .top_k = 20, .top_p = 0.95F}},
      {"masked", {.temperature = 1, .top_k = 20, .top_p = 0.95F, .presence_penalty = 1.5F}}};
  const std::string last = words.back();
  const bool has_way = words[0] == "decode" && ways.contains(last);
  if (has_way) words.pop_back();
  std::vector<int> numbers(words.size() - 1);
  bool valid = numbers.size() == 2 || numbers.size() == 3;
  for (size_t i = 0; i < numbers.size(); ++i) {
    valid = valid && absl::SimpleAtoi(words[i + 1], &numbers[i]) && numbers[i] > 0;
  }
  if (valid && words[0] == "prefill") {
    return ModelCase{Phase::kPrefill, numbers[0], numbers.size() == 3 ? numbers[1] : 0,
                     numbers.back()};
  }
  if (valid && words[0] == "decode") {
    const int tokens = numbers.size() == 3 ? numbers[2] : 1;
    if (tokens <= kMaxDecodeTokens && numbers[0] <= Sessions::kBatchTokens / tokens) {
      return ModelCase{
          Phase::kDecode,   numbers[0],   numbers[1], tokens, has_way ? ways.at(last) : Sampling{},
          last == "masked", last == "mtp"};
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat("'", text, "' is not a case such as 'decode 32x1024' or 'prefill 4x2048'"));
}

int64_t Sessions::PoolBytes(const ModelCase& c, const Program& program) {
  const StateLayout layout(program);
  return c.sessions *
         ((SlotsOf(c) + c.checkpoints) * layout.slot_bytes() + PagesOf(c) * layout.page_bytes());
}

int64_t Sessions::StagingBytes(const ModelCase& c) {
  return kRandomIds * sizeof(int32_t) +
         (sizeof(ScoredToken) + sizeof(int32_t)) * kMaxDecodeTokens * c.sessions;
}

Sessions::Sessions(const ModelCase& c, const Program& program, Backend& backend)
    : case_(c),
      backend_(backend),
      sessions_(c.sessions),
      position_(c.context),
      ids_(reinterpret_cast<int32_t*>(backend.staging().data()), kRandomIds),
      drawn_(reinterpret_cast<ScoredToken*>(ids_.data() + kRandomIds)) {
  const int64_t vocabulary = NetworkOf(program)->vocabulary->embedding.rows();
  for (int32_t& id : ids_) id = static_cast<int32_t>(random_() % vocabulary);
  masks_.words.assign(vocabulary / 32 + 1, 0x55555555);
  for (int32_t id = 0; id < std::min<int64_t>(c.context, vocabulary); ++id)
    seen_.push_back({id, 1});

  const StateLayout layout(program);
  int64_t next = 0;
  const auto take = [&](int64_t bytes) { return std::exchange(next, next + bytes); };
  for (Session& session : sessions_) {
    session.slot = session.scratch = Slot{take(layout.slot_bytes())};
    if (SlotsOf(c) > 1) session.scratch = Slot{take(layout.slot_bytes())};
    session.checkpoints.resize(c.checkpoints);
    for (Slot& slot : session.checkpoints) slot = Slot{take(layout.slot_bytes())};
    session.pages.resize(layout.page_bytes() > 0 ? PagesOf(c) : 0);
    for (Page& page : session.pages) page = Page{take(layout.page_bytes())};
  }
}

// One session prefills, and the others get copies of its slot and of all its pages.
absl::Status Sessions::Prepare() {
  if (case_.context == 0) return absl::OkStatus();
  Session first = sessions_.front();
  first.scratch = first.slot;
  ABSL_RETURN_IF_ERROR(Prefill({&first, 1}, 0, case_.context).status());
  for (const Session& session : std::span(sessions_).subspan(1)) {
    ForkJob fork = {.from = first.slot, .to = session.slot};
    for (int page = 0; page < std::min(std::ssize(first.pages), PagesFor(case_.context)); ++page) {
      fork.copies.push_back({first.pages[page], session.pages[page]});
    }
    ABSL_RETURN_IF_ERROR(Run(std::move(fork)).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<absl::Duration> Sessions::Step() {
  return case_.phase == Phase::kDecode ? Decode() : Prefill(sessions_, position_, case_.tokens);
}

absl::StatusOr<absl::Duration> Sessions::Run(Job job) {
  backend_.Start(0, std::move(job));
  std::optional<absl::StatusOr<JobTimes>> outcome;
  while (!outcome) outcome = backend_.Poll(0);
  ABSL_RETURN_IF_ERROR(outcome->status());
  return (*outcome)->kernel;
}

absl::StatusOr<absl::Duration> Sessions::Decode() {
  BatchJob job;
  job.runs.reserve(sessions_.size());
  const int guesses = case_.mtp ? case_.tokens - 1 : 0;
  auto* all_guesses = reinterpret_cast<int32_t*>(drawn_ + sessions_.size() * kMaxDecodeTokens);
  for (int i = 0; i < case_.sessions; ++i) {
    job.runs.push_back({.read_slot = sessions_[i].slot,
                        .write_slot = sessions_[i].slot,
                        .num_tokens = case_.tokens,
                        .readout = Readout::kNone,
                        .draft = case_.tokens > 1,
                        .position = position_,
                        .pages = sessions_[i].pages,
                        .ids = RandomIds(case_.tokens - guesses),
                        .draws = DrawsOf(i, case_.tokens),
                        .head_guesses = guesses,
                        .guesses = all_guesses + int64_t{i} * kMaxDecodeTokens});
  }
  position_ += case_.tokens;
  return Run(std::move(job));
}

// Fills each batch with slices of whole chunks.
absl::StatusOr<absl::Duration> Sessions::Prefill(std::span<const Session> sessions,
                                                 int64_t position, int tokens) {
  absl::Duration kernels;
  int done = 0;
  for (size_t i = 0; i < sessions.size();) {
    BatchJob job;
    std::vector<std::vector<Checkpoint>> checkpoints(sessions.size());
    for (int room = kBatchTokens; i < sessions.size() && room >= kChunkTokens; ++i, done = 0) {
      const Session& session = sessions[i];
      const int count = tokens - done <= room ? tokens - done : room / kChunkTokens * kChunkTokens;
      const Slot first = position > 0 ? session.slot : kNoSlot;
      job.runs.push_back({.read_slot = done > 0 ? session.scratch : first,
                          .write_slot = session.scratch,
                          .num_tokens = count,
                          .phase = Phase::kPrefill,
                          .input = std::as_bytes(RandomIds(count)).data(),
                          .readout = Readout::kNone,
                          .position = position + done,
                          .pages = session.pages});
      const int chunks = count / kChunkTokens;
      for (int left = std::min(case_.checkpoints, chunks); left-- > 0;) {
        checkpoints[i].push_back({(chunks - left) * kChunkTokens, session.checkpoints[left]});
      }
      job.runs.back().checkpoints = checkpoints[i];
      room -= count;
      done += count;
      if (done < tokens) break;
      job.runs.back().draws = DrawsOf(static_cast<int>(i), 1);
    }
    ABSL_ASSIGN_OR_RETURN(const absl::Duration time, Run(std::move(job)));
    kernels += time;
  }
  return kernels;
}

Draws Sessions::DrawsOf(int session, int count) {
  return {.count = count,
          .sampling = case_.sampling,
          .seen = std::span(seen_).first(case_.masked ? seen_.size() : 0),
          .masks = case_.masked ? &masks_ : nullptr,
          .output = drawn_ + int64_t{session} * kMaxDecodeTokens};
}

std::span<const int32_t> Sessions::RandomIds(int count) {
  return ids_.subspan(random_() % (kRandomIds - count), count);
}

}  // namespace rondo::bench
