#include "tests/bench/cases.h"

#include <numeric>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/cuda/chunk/split.h"
#include "tests/support/specs.h"

namespace rondo::bench {
namespace {

using Cases = std::vector<Case>;

OperatorSpec Spec(Family family, int key_heads, int value_heads) {
  return test::TunedSpec(family, DType::kBf16, key_heads, value_heads);
}

Case MakeCase(const OperatorSpec& spec, std::string_view phase, std::string_view size,
              std::vector<int> lengths) {
  std::string shape = absl::StrFormat("H=%d HV=%d", spec.key_heads, spec.value_heads);
  if (spec.family == Family::kSsd || HasLowRankUpdate(spec.family))
    shape = absl::StrFormat("H=%d", spec.value_heads);
  if (spec.family == Family::kMamba1) shape = absl::StrFormat("D=%d", spec.value_dim);
  if (spec.family == Family::kDiagonal)
    shape = absl::StrFormat("%s D=%d", NameOf(spec.dtype), spec.width);
  const int usual_key_dim = Spec(spec.family, 1, 1).key_dim;
  if (spec.key_dim != usual_key_dim)
    absl::StrAppendFormat(&shape, " K=%d V=%d", spec.key_dim, spec.value_dim);
  if (spec.mimo_rank > 0) absl::StrAppendFormat(&shape, " R=%d", spec.mimo_rank);
  return {.group = absl::StrFormat("%s-%s", NameOf(spec.family), phase),
          .name = absl::StrFormat("%s %s %s %s", NameOf(spec.family), phase, shape, size),
          .spec = spec,
          .lengths = std::move(lengths)};
}

void AddDecode(Cases& cases, const OperatorSpec& spec) {
  for (const int n : {1, 4, 8, 16, 32, 64, 128, 256}) {
    cases.push_back(MakeCase(spec, "decode", absl::StrFormat("N=%d", n), std::vector<int>(n, 1)));
  }
}

// Every token is kept, which writes the state back most often.
void AddDraft(Cases& cases, const OperatorSpec& spec) {
  cases.push_back(MakeCase(spec, "draft", "N=128 T=4", std::vector<int>(128, 4)));
  cases.back().draft = true;
}

void AddPrefill(Cases& cases, const OperatorSpec& spec, int sessions, int tokens) {
  cases.push_back(MakeCase(spec, "prefill", absl::StrFormat("%dx%d", sessions, tokens),
                           std::vector<int>(sessions, tokens)));
}

void AddDeltaPrefill(Cases& cases, const OperatorSpec& spec) {
  AddPrefill(cases, spec, 1, 8192);
  AddPrefill(cases, spec, 8, 1024);
  cases.push_back(MakeCase(spec, "prefill", "ragged", {1300, 547, 2048, 963, 271, 3063}));
  AddPrefill(cases, spec, 4, 8192);
}

void AddKdaPrefill(Cases& cases, Gate gate) {
  Cases added;
  for (const int heads : {32, 64}) AddDeltaPrefill(added, Spec(Family::kKda, heads, heads));
  AddPrefill(added, Spec(Family::kKda, 8, 8), 1, 65536);
  for (Case& c : added) {
    c.label = gate == Gate::kBounded ? "rondo bounded gate" : "rondo softplus gate";
    if (gate == Gate::kBounded) {
      c.group = "kda-bounded-prefill";
      c.spec.gate = gate;
      c.spec.lower_bound = -5;
    }
    cases.push_back(std::move(c));
  }
}

// One sequence, as the kernel would split it and then in other numbers of spans.
void AddSplitSweep(Cases& cases, const OperatorSpec& spec, int tokens) {
  AddPrefill(cases, spec, 1, tokens);
  cases.back().group = "split-sweep";
  Case forced = cases.back();
  for (const int spans : {1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 24, 32, 33, 48, 64}) {
    if (spans > cuda::MostSpans(spec)) break;
    forced.label = absl::StrFormat("rondo %d spans", spans);
    forced.spans = spans;
    cases.push_back(forced);
  }
}

}  // namespace

std::vector<Case> AllCases() {
  Cases cases;
  const OperatorSpec gdn = Spec(Family::kGdn, 16, 32);
  const OperatorSpec ssd = Spec(Family::kSsd, 1, 80);
  for (const int key_heads : {8, 32, 64}) AddDecode(cases, Spec(Family::kKda, key_heads, 128));
  AddDecode(cases, Spec(Family::kKda, 32, 32));
  AddDecode(cases, gdn);
  AddDecode(cases, ssd);
  AddDecode(cases, Spec(Family::kGla, 4, 4));
  const OperatorSpec mamba1 = test::MakeSpec(Family::kMamba1, DType::kBf16, 1, 1, 16, 5120);
  AddDecode(cases, mamba1);
  const OperatorSpec mamba3 = Spec(Family::kMamba3, 1, 64);
  AddDecode(cases, Spec(Family::kRwkv7, 64, 64));
  AddDecode(cases, mamba3);
  OperatorSpec multi_input = mamba3;
  multi_input.mimo_rank = 4;
  AddDecode(cases, multi_input);
  AddDraft(cases, gdn);
  AddDraft(cases, ssd);

  for (const auto& [sessions, tokens] :
       {std::pair{1, 8192}, {8, 1024}, {8, 4096}, {1, 65536}, {32, 8192}, {64, 8192}}) {
    AddPrefill(cases, ssd, sessions, tokens);
  }
  for (const OperatorSpec& spec : {mamba1, Spec(Family::kRwkv7, 32, 32), mamba3}) {
    AddPrefill(cases, spec, 1, 8192);
    AddPrefill(cases, spec, 8, 1024);
  }
  for (const int tokens : {128, 512, 1024, 2048, 4096, 8192}) {
    AddPrefill(cases, {.family = Family::kDiagonal, .dtype = DType::kFp32, .width = 2048}, 4,
               tokens);
  }
  for (const int heads : {32, 64}) AddDeltaPrefill(cases, Spec(Family::kGdn, 16, heads));
  AddPrefill(cases, Spec(Family::kGdn, 4, 8), 1, 65536);
  AddKdaPrefill(cases, Gate::kSoftplus);
  AddKdaPrefill(cases, Gate::kBounded);
  AddPrefill(cases, Spec(Family::kGla, 32, 32), 8, 1024);
  AddPrefill(cases, Spec(Family::kSimpleGla, 32, 32), 8, 1024);
  AddPrefill(cases, multi_input, 8, 1024);
  const OperatorSpec olmo = test::MakeSpec(Family::kGdn, DType::kBf16, 30, 30, 96, 192);
  AddPrefill(cases, olmo, 1, 8192);
  AddPrefill(cases, olmo, 8, 1024);
  for (const Family family : {Family::kKda, Family::kGdn, Family::kGla, Family::kSimpleGla}) {
    AddPrefill(cases, test::MakeSpec(family, DType::kBf16, 32, 32, 64, 64), 8, 1024);
  }
  AddPrefill(cases, test::MakeSpec(Family::kSsd, DType::kBf16, 1, 80, 64, 64), 8, 1024);
  for (const int tokens : {4096, 65536}) {
    AddSplitSweep(cases, Spec(Family::kKda, 8, 8), tokens);
    AddSplitSweep(cases, Spec(Family::kGdn, 4, 8), tokens);
    AddSplitSweep(cases, Spec(Family::kGla, 4, 4), tokens);
    AddSplitSweep(cases, Spec(Family::kSsd, 1, 24), tokens);
  }
  AddSplitSweep(cases, Spec(Family::kKda, 8, 8), 8192);
  AddSplitSweep(cases, Spec(Family::kGdn, 16, 16), 8192);
  AddSplitSweep(cases, gdn, 8192);
  AddSplitSweep(cases, Spec(Family::kKda, 32, 32), 8192);
  AddSplitSweep(cases, ssd, 8192);
  return cases;
}

int64_t LeastBytes(const Case& c) {
  int64_t token_bytes = OutputBytesPerToken(c.spec);
  for (const InputTensor& input : InputTensors(c.spec)) {
    token_bytes += NumElements(input.shape) * SizeOf(c.spec.dtype);
  }
  const int64_t tokens = std::reduce(c.lengths.begin(), c.lengths.end(), int64_t{0});
  return tokens * token_bytes + 2 * std::ssize(c.lengths) * StateBytes(c.spec);
}

}  // namespace rondo::bench
