#include "server/backend/cuda/rule_buffer.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "kernels/round_up.h"

namespace rondo::cuda {
namespace {

constexpr int64_t kListAlignment = 16;
constexpr int kListsOfADraw = 5;  // With its LogitRules.

// What a token takes if it is in every list of a draw, with a byte for its bit of the mask.
constexpr int64_t kMostTokenBytes = sizeof(SeenToken) + sizeof(LogitBias) + sizeof(int32_t) + 1;
// Masks for 256 draws from a vocabulary of 262,144.
constexpr int64_t kUsualRuleBytes = 8 << 20;

}  // namespace

RuleBuffer::RuleBuffer(int vocabulary)
    : mask_words_(CeilDiv(vocabulary, 32)),
      capacity_(RoundUp(kUsualRuleBytes + vocabulary * kMostTokenBytes, kListAlignment)) {}

absl::Status RuleBuffer::Allocate() {
  ABSL_ASSIGN_OR_RETURN(host_, AllocatePinned<std::byte>(capacity_, "the rules of draws"));
  ABSL_ASSIGN_OR_RETURN(device_, AllocateDevice<std::byte>(capacity_, "the rules of draws"));
  return absl::OkStatus();
}

bool RuleBuffer::HasRoom(const RuledDraw& ruled, size_t draws) const {
  size_t bytes = draws * sizeof(LogitRules) + kListsOfADraw * kListAlignment;
  if (ruled.draws != nullptr) {
    bytes += ruled.draws->seen.size_bytes() + ruled.draws->biases.size_bytes() +
             ruled.draws->banned.size_bytes() + mask_words_ * sizeof(uint32_t);
  }
  return used_ + static_cast<int64_t>(bytes) <= capacity_;
}

template <typename T>
std::span<const T> RuleBuffer::Add(std::span<const T> list) {
  std::ranges::copy(std::as_bytes(list), host_.get() + used_);
  const auto* copy = reinterpret_cast<const T*>(device_.get() + used_);
  used_ += RoundUp(static_cast<int64_t>(list.size_bytes()), kListAlignment);
  return {copy, list.size()};
}

absl::StatusOr<std::span<const LogitRules>> RuleBuffer::Upload(std::span<const RuledDraw> draws,
                                                               cudaStream_t stream) {
  if (!HasRoom(draws.front(), 1)) {
    ABSL_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream), "draw tokens"));
    Clear();
  }
  const int64_t first = used_;
  std::vector<LogitRules> all;
  for (size_t i = 0; i < draws.size() && HasRoom(draws[i], i + 1); ++i) {
    LogitRules& rules = all.emplace_back();
    const auto& [run, draw, drawn_since] = draws[i];
    if (run == nullptr) continue;
    const bool same_run = i > 0 && draws[i - 1].draws == run;
    rules = {.any = true,
             .drawn_since = drawn_since,
             .seen = same_run ? all[i - 1].seen : Add(run->seen),
             .biases = same_run ? all[i - 1].biases : Add(run->biases)};
    if (draw < run->banned_draws) rules.banned = Add(run->banned);
    if (run->masks != nullptr) rules.mask = Add(run->masks->Wait(draw).first(mask_words_)).data();
  }
  if (all.empty()) return absl::InternalError("a draw's rules name too many tokens");
  const std::span uploaded = Add<LogitRules>(all);
  ABSL_RETURN_IF_ERROR(Check(cudaMemcpyAsync(device_.get() + first, host_.get() + first,
                                             used_ - first, cudaMemcpyHostToDevice, stream),
                             "copy the rules of draws"));
  return uploaded;
}

}  // namespace rondo::cuda
