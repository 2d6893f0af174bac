#include "tests/e2e/harness/checked_session.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <optional>

#include "gtest/gtest.h"
#include "kernels/reference/reference.h"
#include "kernels/segment.h"
#include "server/backend/state_layout.h"

namespace rondo::test {
namespace {

client::Session Import(const TestServer& server, const std::string& model,
                       std::span<const float> state) {
  const std::vector<StateTensor> tensors = StateLayout(server.op(model)).Tensors(0);
  std::vector<client::TensorView> views;
  for (const StateTensor& tensor : tensors) {
    const std::span floats = state.first(NumElements(tensor.shape));
    views.push_back({.name = tensor.name, .shape = tensor.shape, .data = std::as_bytes(floats)});
    state = state.subspan(floats.size());
  }
  return client::Session::Import(server.client(), server.Model(model), client::NewRequestId(),
                                 client::PackState(views).value())
      .value();
}

}  // namespace

Inputs::Inputs(const OperatorSpec& spec, const Tokens& tokens) {
  for (InputTensor& input : InputTensors(spec)) {
    const std::vector<std::byte> dense = tokens.Dense(input.role);
    input.shape.insert(input.shape.begin(), tokens.count());
    tensors_.push_back({.name = std::string(input.name),
                        .dtype = spec.dtype,
                        .shape = input.shape,
                        .data = {reinterpret_cast<const char*>(dense.data()), dense.size()}});
  }
}

std::vector<client::TensorView> Inputs::views() const { return client::ViewsOf(tensors_); }

std::vector<client::TensorView> Inputs::Slice(int64_t first, int64_t count) const {
  return client::SliceTokens(views(), first, count);
}

Tolerance ToleranceFor(Device device, DType dtype, int64_t longest_append) {
  const bool tensor_cores = device == Device::kCuda && dtype != DType::kFp32 &&
                            PhaseOf(longest_append) == Phase::kPrefill;
  return tensor_cores ? kTensorCoreTolerance : RecurrentTolerance(dtype);
}

CheckedSession::CheckedSession(const TestServer& server, const std::string& model)
    : op_(server.op(model)),
      device_(server.device()),
      session_(server.NewSession(model)),
      state_(StateFloats(spec())) {}

CheckedSession::CheckedSession(const TestServer& server, const std::string& model,
                               std::span<const float> state)
    : op_(server.op(model)),
      device_(server.device()),
      session_(Import(server, model, state)),
      state_(Widen(state)) {}

CheckedSession::~CheckedSession() { EXPECT_EQ(session_.Close(), absl::OkStatus()); }

std::string CheckedSession::Append(const Tokens& tokens, int64_t piece) {
  if (piece == 0) piece = std::max<int64_t>(tokens.count(), 1);
  const client::Progress progress =
      session_.Append(Inputs(spec(), tokens).views(), {.split = {piece}});
  EXPECT_EQ(progress.status, absl::OkStatus());
  CheckOutputs(tokens, piece, progress.outputs);
  EXPECT_EQ(session_.position(), position_);
  return progress.outputs.front().data;
}

void CheckedSession::Check(const Tokens& tokens, const client::AppendResult& result) {
  ASSERT_EQ(result.status, absl::OkStatus());
  CheckOutputs(tokens, tokens.count(), result.outputs);
  EXPECT_EQ(result.position, position_);
}

std::vector<float> CheckedSession::CheckState() {
  const client::Snapshot snapshot = session_.Export().value();
  EXPECT_EQ(snapshot.position, position_);
  const std::vector<client::TensorView> tensors = client::StateOf(snapshot).value();
  EXPECT_EQ(tensors.at(0).shape, StateShape(spec()));
  const std::vector<double> state = Widen(DType::kFp32, tensors[0].data);
  EXPECT_EQ(
      FindMismatch(state, std::span(state_).first(state.size()), std::max(spec().value_heads, 1),
                   ToleranceFor(device_, spec().dtype, longest_append_).state),
      std::nullopt)
      << "in the state at position " << position_;
  std::vector<float> whole;
  for (const StateTensor& part : StateLayout(op_).Tensors(0)) {
    const auto tensor = std::ranges::find(tensors, part.name, &client::TensorView::name);
    std::ranges::copy(Widen(DType::kFp32, tensor->data), std::back_inserter(whole));
  }
  return whole;
}

void CheckedSession::CheckOutputs(const Tokens& tokens, int64_t longest,
                                  std::span<const client::Tensor> outputs) {
  const std::vector<double> expected = reference::Advance(op_, tokens.records(), state_);
  position_ += tokens.count();
  longest_append_ = std::max(longest_append_, longest);

  ASSERT_EQ(outputs.size(), 1);
  Shape shape = OutputShape(spec());
  shape.insert(shape.begin(), tokens.count());
  EXPECT_EQ(outputs[0].name, "output");
  EXPECT_EQ(outputs[0].shape, shape);
  EXPECT_EQ(FindMismatch(Widen(outputs[0].dtype, outputs[0].bytes()), expected, tokens.count(),
                         ToleranceFor(device_, spec().dtype, longest_append_).output),
            std::nullopt)
      << "in the outputs of " << tokens.count() << " tokens up to position " << position_;
}

}  // namespace rondo::test
