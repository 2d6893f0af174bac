// A session on a test server, shadowed by the float64 reference.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "client/session.h"
#include "kernels/operator.h"
#include "tests/e2e/harness/test_server.h"
#include "tests/support/random_operator.h"
#include "tests/support/tolerance.h"

namespace rondo::test {

// Tokens as the tensors that a client sends.
class Inputs {
 public:
  Inputs(const OperatorSpec& spec, const Tokens& tokens);

  std::vector<client::TensorView> views() const;
  std::vector<client::TensorView> Slice(int64_t first, int64_t count) const;

 private:
  std::vector<client::Tensor> tensors_;
};

// The tolerance for a session whose longest append had that many tokens.
Tolerance ToleranceFor(Device device, DType dtype, int64_t longest_append);

// Any mismatch with the reference fails the test.
class CheckedSession {
 public:
  // From zeros, in which case the first append opens it, or from an imported state.
  CheckedSession(const TestServer& server, const std::string& model);
  CheckedSession(const TestServer& server, const std::string& model, std::span<const float> state);
  ~CheckedSession();

  client::Session& session() { return session_; }
  const OperatorSpec& spec() const { return op_.spec; }

  // Appends in pieces of that length, or whole. Returns the bytes of the outputs.
  std::string Append(const Tokens& tokens, int64_t piece = 0);

  // Checks the result of an append made through session(), and advances the reference.
  void Check(const Tokens& tokens, const client::AppendResult& result);

  // Exports the state, checks its matrix against the reference, and returns it with any carry.
  std::vector<float> CheckState();

 private:
  void CheckOutputs(const Tokens& tokens, int64_t longest, std::span<const client::Tensor> outputs);

  const Operator& op_;
  Device device_;
  client::Session session_;
  std::vector<double> state_;
  int64_t position_ = 0;
  int64_t longest_append_ = 0;
};

}  // namespace rondo::test
