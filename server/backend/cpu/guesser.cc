#include "server/backend/cpu/guesser.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/vectors.h"

namespace rondo::cpu {

Guesser::Guesser(const MtpHead& head, const PackedMatrix& embedding, std::unique_ptr<Runner> runner)
    : head_(head), embedding_(embedding), runner_(std::move(runner)) {}

void Guesser::Guess(std::span<TokenRun> runs,
                    const std::function<std::vector<float>(size_t)>& kept) {
  drafts_.clear();
  for (size_t i = 0; i < runs.size(); ++i) {
    if (runs[i].head_guesses > 0) drafts_.push_back({&runs[i], {runs[i].ids.front()}, kept(i)});
  }
  const auto unfinished = [](const Draft& draft) {
    return std::ssize(draft.ids) < draft.run->num_tokens;
  };
  while (std::ranges::any_of(drafts_, unfinished)) {
    std::vector<TokenRun> steps;
    for (Draft& draft : drafts_) {
      if (unfinished(draft)) steps.push_back(StartGuess(draft));
    }
    runner_->Run(std::vector(steps.size(), Segment{.num_tokens = 1}), steps);
    for (Draft& draft : drafts_) {
      if (unfinished(draft)) FinishGuess(draft);
    }
  }
  for (Draft& draft : drafts_) {
    draft.run->ids = draft.ids;
    std::ranges::copy(draft.run->ids.subspan(1), draft.run->guesses);
  }
}

TokenRun Guesser::StartGuess(Draft& draft) const {
  const Network& network = head_.network;
  std::vector<float> pair(head_.hidden_size());
  embedding_.ReadRow(draft.ids.back(), pair);
  pair.insert(pair.end(), draft.hidden.begin(), draft.hidden.end());
  draft.input.resize(network.input.count * SizeOf(network.dtype));
  draft.output.resize(network.output.count * SizeOf(network.dtype));
  Narrow(network.dtype, pair, draft.input.data());
  return {.num_tokens = 1,
          .input = draft.input.data(),
          .output = draft.output.data(),
          .position = draft.run->position + std::ssize(draft.ids) - 1,
          .pages = draft.run->pages};
}

void Guesser::FinishGuess(Draft& draft) const {
  std::vector<float> output(head_.hidden_size() + head_.candidates);
  Widen(head_.network.dtype, draft.output.data(), output);
  const auto scores = output.begin() + head_.hidden_size();
  draft.hidden.assign(output.begin(), scores);
  draft.ids.push_back(static_cast<int32_t>(std::max_element(scores, output.end()) - scores));
}

}  // namespace rondo::cpu
