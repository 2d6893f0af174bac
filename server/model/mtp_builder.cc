#include "server/model/mtp_builder.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/mtp.h"
#include "kernels/round_up.h"
#include "server/model/network_builder.h"
#include "server/model/stage_builder.h"

namespace rondo {
namespace {

constexpr int kLineColumns = 64;  // One GPU cache line in 16 bits, or two in fp32.

Columns ColumnsAfter(Columns before, int count) {
  return {RoundUp(before.first + before.count, kLineColumns), count};
}

// Columns that no stage uses yet.
Columns AddColumns(int count, Network& network) {
  const Columns columns = ColumnsAfter({0, network.width}, count);
  network.width = ColumnsAfter(columns, 0).first;
  return columns;
}

// From an embedding and a hidden state, end to end, to the input of the head's layer.
std::vector<Stage> JoinStages(const MtpBlocks& head, Columns pair, Columns out) {
  return {RmsNormStage(head.pair_norm, pair, out.count), Project{pair, out, head.join.weight}};
}

void AddCacheStages(const MtpBlocks& head, Network& network) {
  const ResidualStep& step = head.steps.front();
  const auto& block = std::get<SelfAttention>(step.branches.front().block);
  Linear projection = block.key.projection;
  projection.Append(block.value.projection);

  // The pair holds the embedding while the model's stages run, so it needs new columns. The head's
  // other results come after those stages, and reuse theirs.
  const int size = network.output.count;
  const Columns joined = ColumnsAfter(network.output, size);
  const Columns keys_and_values = ColumnsAfter(joined, projection.rows());
  network.width = std::max(network.width, keys_and_values.first + keys_and_values.count);
  const Columns pair = AddColumns(2 * size, network);

  std::vector<Stage>& stages = network.stages;
  stages.insert(stages.begin(), Normalize{.out = {pair.first, size}});
  stages.emplace_back(DelayStage("mtp.last_hidden", network.output, {pair.first + size, size}));
  for (Stage& stage : JoinStages(head, pair, joined)) stages.push_back(std::move(stage));
  stages.emplace_back(RmsNormStage(step.norm, joined, size));
  stages.emplace_back(Project{joined, keys_and_values, projection.weight, projection.bias});
  Attend store = {.name = "mtp.attention",
                  .attention = block.attention,
                  .query = keys_and_values.first,
                  .key = keys_and_values.first,
                  .value = keys_and_values.first + block.key.projection.rows()};
  store.attention.spec.query_heads = 0;
  stages.emplace_back(std::move(store));
}

MtpHead GuessingHead(const MtpBlocks& head, const Network& model) {
  Network network = {.dtype = model.dtype,
                     .same_bits = model.same_bits,
                     .max_context_tokens = model.max_context_tokens,
                     .files = model.files,
                     .release_files = model.release_files};
  BuildLanguageModel(
      {.steps = head.steps, .final_norm = head.final_norm, .vocabulary = *model.vocabulary},
      network);
  network.vocabulary.reset();
  const int size = model.output.count;
  std::vector<Stage>& stages = network.stages;

  network.input = AddColumns(2 * size, network);
  const Columns joined = AddColumns(size, network);
  std::get<Normalize>(stages.front()).addend = joined;
  const std::vector<Stage> join = JoinStages(head, network.input, joined);
  stages.insert(stages.begin(), join.begin(), join.end());

  Matrix scorer = model.vocabulary->head.Rows(0, MtpHead::kMaxCandidates);
  const auto candidates = static_cast<int>(scorer.rows());
  const int padded = RoundUp(candidates, kColumnAlignment);
  if (padded > candidates) scorer.blocks.push_back({.rows = padded - candidates});
  network.output = AddColumns(size + padded, network);
  const Columns hidden = {network.output.first, size};
  std::get<Normalize>(stages.back()).out = hidden;
  stages.emplace_back(Project{hidden, {hidden.first + size, padded}, std::move(scorer)});
  return {std::move(network), candidates};
}

}  // namespace

void BuildMtpHead(const ResidualStack& stack, bool guesses, Network& network) {
  AddCacheStages(*stack.mtp, network);
  if (guesses) network.mtp = std::make_shared<const MtpHead>(GuessingHead(*stack.mtp, network));
}

}  // namespace rondo
