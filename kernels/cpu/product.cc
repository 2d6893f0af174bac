#include "kernels/cpu/product.h"

#include <algorithm>

#include "kernels/cpu/panel_product.h"
#include "kernels/round_up.h"

namespace rondo::cpu {
namespace {

// So many tokens' sums, and a chunk of their inputs, stay in a core's own cache.
constexpr int64_t kPartTokens = 192;

}  // namespace

Product::Product(const PackedMatrix& weights, int64_t tokens)
    : weights_(&weights), tokens_(tokens) {
  for (const Panel& panel : weights.panels()) {
    if (InputsFor(panel.format) != nullptr) continue;
    inputs_.emplace_back(tokens, weights.columns(), panel.format, weights.dtype());
  }
}

const PackedTokens* Product::InputsFor(const PanelFormat& format) const {
  const auto found =
      std::ranges::find_if(inputs_, [&](const PackedTokens& form) { return form.Suits(format); });
  return found == inputs_.end() ? nullptr : &*found;
}

void Product::SetInput(int64_t token, std::span<const float> values) {
  for (PackedTokens& form : inputs_) form.Set(token, values);
}

int64_t Product::num_parts() const {
  return std::ssize(weights_->panels()) * CeilDiv(tokens_, kPartTokens);
}

ProductPart Product::RunPart(int64_t part, std::vector<float>& scratch) const {
  const int64_t panels = std::ssize(weights_->panels());
  const Panel& panel = weights_->panels()[part % panels];
  const int64_t first = part / panels * kPartTokens;
  const int64_t tokens = std::min(kPartTokens, tokens_ - first);
  scratch.assign(PaddedTokens(tokens) * PanelRows(), 0);
  AddPanelProduct(panel, *InputsFor(panel.format), first, PaddedTokens(tokens), scratch.data());
  return {.first_token = first,
          .tokens = tokens,
          .first_row = panel.first_row,
          .rows = panel.rows,
          .sums = scratch.data(),
          .pitch = PanelRows()};
}

}  // namespace rondo::cpu
