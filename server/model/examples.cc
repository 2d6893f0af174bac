#include "server/model/examples.h"

#include <cmath>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

namespace rondo {
namespace {

Model ExampleModel(Family family) {
  constexpr int kKeyDim = 128;
  Operator op{.spec = {.family = family,
                       .dtype = DType::kBf16,
                       .key_heads = 2,
                       .value_heads = 4,
                       .key_dim = kKeyDim,
                       .value_dim = 64,
                       .q_scale = DefaultQueryScale(family, kKeyDim),
                       .gate = family == Family::kKda ? Gate::kSoftplus : Gate::kLog}};

  // Head h decays by about 0.02 (h + 1) a token when its gate's input is 0.
  const int heads = op.spec.value_heads;
  for (int head = 0; head < heads; ++head) {
    op.parameters.a_log.push_back(std::log(static_cast<float>(head + 1)));
  }
  op.parameters.dt_bias.assign(HasChannelDecay(family) ? heads * kKeyDim : heads, -4);
  if (family == Family::kSsd) op.parameters.d.assign(heads, 1);
  return {absl::StrCat("example-", NameOf(family)), std::move(op)};
}

}  // namespace

std::vector<Model> ExampleModels() {
  return {ExampleModel(Family::kKda), ExampleModel(Family::kSsd)};
}

}  // namespace rondo
