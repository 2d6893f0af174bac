// The client's side of a session: it names the epoch, position and request id of each append.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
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

class Sequencer;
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
// opens or rewinds must be its session's last in the message: any after it are refused. If another
// call is using any of the sessions, every step is refused.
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
  // Told after each message how many tokens of the input have committed.
  std::function<void(int64_t)> on_progress;
};

struct Progress {
  absl::Status status;
  // The outputs of the committed tokens. With Reason::kReplyLost, the last message's are missing.
  std::vector<Tensor> outputs;
  int64_t tokens = 0;         // How many have committed. The rest of the input always starts here.
  int64_t cached_tokens = 0;  // How many of those came from the prefix cache.
};

struct GenerateOptions {
  int64_t max_tokens = 0;
  Sampling sampling;
  std::vector<int32_t> stop_token_ids;  // Besides the model's own, which end a text.
  bool ignore_eos = false;              // Does not stop at the model's own stop tokens.
  Controls controls;
  // Gets each token once, in order, as soon as the state holds it.
  std::function<void(std::span<const int32_t>)> on_tokens;
  // Asked before each message of the prompt, and whenever tokens arrive.
  std::function<bool()> should_stop;
  // As in an append, for each message of the prompt but the last.
  std::function<void(int64_t)> on_progress;
};

// A generation's result. If it failed, this still holds the tokens that arrived first.
struct Generated : Drawn {
  absl::Status status;
};

// Generates without a session: from nothing, and leaving nothing behind. A `max_tokens` of 0 means
// the model's limit. If the stream breaks, the tokens are drawn again, and none is given twice.
Generated Generate(const Client& client, const ModelInfo& model, std::span<const int32_t> prompt,
                   const GenerateOptions& options);

// The position moves only when the server confirms that this object's own append committed. After
// a failure that leaves an append in doubt, sending the same tokens again repeats its request id,
// so they are applied once either way. Other tokens are refused if it did commit.
//
// If a crash of the server took the session back to its last save, requests fail with
// Reason::kRolledBack, whose PositionOf says how far. Only Resume accepts that loss.
//
// Threads may share a Session, and may fork it together. A call that would move or fork it while
// another call or a pipeline is moving it fails with Reason::kBadRequest, and changes nothing.
// Destroying a Session leaves it open on the server.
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
  Session(Session&& other) noexcept;
  Session& operator=(Session&& other) noexcept;
  ~Session();

  const ModelInfo& model() const { return model_; }
  const std::string& id() const { return id_; }
  uint64_t epoch() const;  // 0 until the session is open.
  int64_t position() const;

  // Takes any number of tokens, none included. Each piece is cut into messages as
  // FirstMessageTokens says, and each message commits whole or not at all.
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

  // Sets a step's inputs to `count` of the tokens, from `first` on.
  using Slicer = absl::FunctionRef<void(Step&, int64_t first, int64_t count)>;

  // Holds the session for the length of `work`, unless another call does.
  absl::Status Exclusively(absl::FunctionRef<absl::Status()> work);

  // These require the session to be held.
  absl::Status AppendPieces(int64_t tokens, const AppendOptions& options, Slicer slice,
                            Progress& progress);
  absl::Status AppendIds(std::span<const int32_t> token_ids, const AppendOptions& options,
                         Progress& progress);
  AppendResult Commit(const Step& step);
  SessionAppend Prepare(const Step& step, const SharedRows& rows);
  absl::Status Draw(std::span<const int32_t> prompt, const GenerateOptions& options,
                    absl::FunctionRef<void(const Drawn&)> take);
  absl::Status FetchUnseen(absl::FunctionRef<void(const Drawn&)> take);

  // Fails unless this object has opened the session, since the id may be someone else's.
  absl::Status CheckOpen() const;

  // `sender` holds each step's session until its append is settled. All must be, in order.
  static absl::StatusOr<std::vector<SessionAppend>> PrepareAll(std::span<const Step> steps,
                                                               const SharedBatch* shared,
                                                               const void* sender);
  void Settle(const SessionAppend& append, const AppendResult& result);

  Client client_;
  ModelInfo model_;
  std::string id_;
  std::unique_ptr<Sequencer> sequencer_;
};

}  // namespace rondo::client
