// The client's side of a session: it names the epoch, position and request id of each append.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/client.h"
#include "client/messages.h"
#include "client/model.h"
#include "client/snapshot.h"
#include "client/tensor.h"

namespace rondo::client {

class Session;

// Tokens for one session, few enough for one message.
struct Step {
  Session* session;
  std::vector<TensorView> inputs;
  std::span<const int32_t> token_ids;  // What a language model takes in place of `inputs`.
  bool draft = false;                  // The session's next step may take back any of these tokens.
  int64_t rewind = 0;  // First takes back this many from the end of the session's draft.
  Readout readout = Readout::kNone;
  int64_t shared_tokens = 0;  // In place of `inputs`, the next so many rows of a SharedBatch.
};

// Appends to many sessions of one server in one message. Each step has its own result. A step that
// opens or rewinds must be its session's last in the message: any after it are refused.
//
// A shared step's output is in its rows of the batch, unless the server could not write there and
// its result has it. Repeating such a step after doubt gives kWrongPosition if it had committed.
std::vector<AppendResult> AppendAll(const Client& client, std::span<const Step> steps,
                                    const SharedBatch* shared = nullptr);

struct AppendOptions {
  // The lengths of the pieces, the last one repeating. With none, the input is one piece.
  std::vector<int64_t> split;
  // Asked before each message.
  std::function<bool()> should_stop;
  // As in a Step. A draft must be one message. The rewind commits with the first message.
  bool draft = false;
  int64_t rewind = 0;
  // What a language model gives back. Logits come only with the last message.
  Readout readout = Readout::kNone;
};

struct Progress {
  absl::Status status;
  std::vector<Tensor> outputs;  // After a failure, those of the tokens before it.
  int64_t tokens = 0;           // How many tokens the outputs cover.
};

struct GenerateOptions {
  int64_t max_tokens = 0;
  Sampling sampling;
  std::vector<int32_t> stop_token_ids;  // ModelInfo has those that end a text.
  // Gets each token once, in order, as soon as the state holds it.
  std::function<void(std::span<const int32_t>)> on_tokens;
  // Asked before each message of the prompt, and whenever tokens arrive.
  std::function<bool()> should_stop;
};

struct Generated {
  absl::Status status;
  std::vector<int32_t> token_ids;  // After a failure, those before it.
  std::vector<float> log_probabilities;
  Finish finish = Finish::kUnfinished;
};

// The position moves only when the server confirms that this object's own append committed. After
// a failure that leaves an append in doubt, sending the same tokens again repeats its request id,
// so they are applied once either way. Other tokens are refused if it did commit.
//
// If a crash of the server took the session back to its last save, requests fail with
// Reason::kRolledBack, whose PositionOf says how far. Only Resume accepts that loss.
//
// For one thread at a time. Destroying a Session leaves it open on the server.
class Session {
 public:
  // With the default `at`, a new session, which its first append opens. Otherwise one that is
  // expected to be in that epoch and at that position.
  Session(Client client, ModelInfo model, std::string id, const SessionInfo& at = {});

  // Goes on from a live session's committed position.
  static absl::StatusOr<Session> Resume(Client client, ModelInfo model, std::string id);

  static absl::StatusOr<Session> Import(Client client, ModelInfo model, std::string id,
                                        const Snapshot& snapshot);

  // A copy would repeat request ids.
  Session(Session&&) = default;
  Session& operator=(Session&&) = default;

  const ModelInfo& model() const { return model_; }
  const std::string& id() const { return id_; }
  uint64_t epoch() const { return epoch_; }  // 0 until the session is open.
  int64_t position() const { return confirmed_.position; }

  // Takes any number of tokens, none included. Each piece is cut into messages at multiples of the
  // model's max_append_tokens, and each message commits whole or not at all.
  Progress Append(std::span<const TensorView> inputs, const AppendOptions& options = {});

  // Append for a language model.
  Progress AppendTokens(std::span<const int32_t> token_ids, const AppendOptions& options = {});

  // Appends a prompt of any length, which may be empty after the first turn, and then draws tokens.
  // The state ends up holding the prompt and exactly the tokens returned, a stop token included.
  // That is so too if `should_stop` ends the drawing, which is no failure.
  Generated Generate(std::span<const int32_t> prompt, const GenerateOptions& options);

  // After Generate has failed, as when the server stayed out of reach, the state may hold tokens
  // that never arrived. This returns them, without drawing more, and moves the position past them.
  Generated Recover();

  // Takes back the last tokens of a draft. If that ends in doubt, the same call can be made again.
  absl::Status Rewind(int64_t tokens);

  // Makes a new session from a copy of the state. If that ends in doubt, it can be repeated.
  absl::StatusOr<Session> Fork(std::string child_id);

  // Returns once no crash of the server can take the session back past its position.
  absl::Status Save() const;

  // Exempts the session from expiry, or ends the exemption.
  absl::Status Keep(bool keep = true) const;

  absl::StatusOr<Snapshot> Export() const;

  // Does nothing if this object never opened the session, since the id may be someone else's.
  absl::Status Close() const;

 private:
  friend class Pipeline;
  friend std::vector<AppendResult> AppendAll(const Client&, std::span<const Step>,
                                             const SharedBatch*);

  struct Cursor {
    int64_t position = 0;
    int64_t appends = 0;         // Tells apart appends at one position.
    bool epoch_unknown = false;  // An append that opens or rewinds has yet to give it.
  };

  // `slice` sets a step's inputs to `count` of the tokens, from `first` on.
  Progress AppendPieces(int64_t tokens, const AppendOptions& options,
                        absl::FunctionRef<void(Step&, int64_t first, int64_t count)> slice);

  absl::Status Draw(std::span<const int32_t> prompt, const GenerateOptions& options,
                    absl::FunctionRef<void(const Drawn&)> take);
  absl::Status FetchUnseen(absl::FunctionRef<void(const Drawn&)> take);
  void Confirm(int64_t position);

  // The same content in the same place gets the same id, and nothing else does.
  std::string NextRequestId(size_t content) const;

  // Fails unless this object has opened the session, since the id may be someone else's.
  absl::Status CheckOpen() const;

  // Every prepared append must be settled, in order.
  static std::vector<SessionAppend> PrepareAll(std::span<const Step> steps,
                                               const SharedBatch* shared);
  SessionAppend Prepare(const Step& step, const SharedRows& rows);
  void Settle(const SessionAppend& append, const AppendResult& result);

  Client client_;
  ModelInfo model_;
  std::string id_;
  std::string request_prefix_ = NewRequestId();
  uint64_t epoch_;
  Cursor confirmed_;
  Cursor next_;  // Past the unsettled appends.
  int64_t unsettled_ = 0;
  size_t shared_steps_ = 0;
  int64_t forks_ = 0;  // That got a verdict. Tells a new fork from one repeated in doubt.
};

}  // namespace rondo::client
