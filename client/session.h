// The client's side of a session: it names the epoch, position and request id of each append.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/client.h"
#include "client/messages.h"
#include "client/model.h"
#include "client/tensor.h"

namespace rondo::client {

class Session;

// Tokens for one session, few enough for one message.
struct Step {
  Session* session;
  std::vector<TensorView> inputs;
  bool draft = false;  // The session's next step may take back any of these tokens.
  int64_t rewind = 0;  // First takes back this many from the end of the session's draft.
};

// Appends to many sessions of one server in one message. Each step has its own result. A step that
// opens or rewinds must be its session's last in the message: any after it are refused.
std::vector<AppendResult> AppendAll(const Client& client, std::span<const Step> steps);

struct AppendOptions {
  // The lengths of the pieces, the last one repeating. With none, the input is one piece.
  std::vector<int64_t> split;
  // Asked before each message.
  std::function<bool()> should_stop;
  // As in a Step. A draft must be one message. The rewind commits with the first message.
  bool draft = false;
  int64_t rewind = 0;
};

struct Progress {
  absl::Status status;
  std::vector<Tensor> outputs;  // After a failure, those of the tokens before it.
  int64_t tokens = 0;           // How many tokens the outputs cover.
};

// The position moves only when the server confirms that this object's own append committed. After
// a failure that leaves an append in doubt, sending the same tokens again repeats its request id,
// so they are applied once either way. Other tokens are refused if it did commit.
//
// For one thread at a time. Destroying a Session leaves it open on the server.
class Session {
 public:
  // With the default `at`, a new session, which its first append opens. Otherwise one that is
  // expected to be in that epoch and at that position.
  Session(Client client, ModelInfo model, std::string id, SessionInfo at = {});

  // Goes on from a live session's committed position.
  static absl::StatusOr<Session> Resume(Client client, ModelInfo model, std::string id);

  static absl::StatusOr<Session> Import(Client client, ModelInfo model, std::string id,
                                        const TensorView& state, int64_t position);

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

  // Takes back the last tokens of a draft. If that ends in doubt, the same call can be made again.
  absl::Status Rewind(int64_t tokens);

  absl::StatusOr<Snapshot> Export() const;

  // Does nothing if this object never opened the session, since the id may be someone else's.
  absl::Status Close() const;

 private:
  friend class Pipeline;
  friend std::vector<AppendResult> AppendAll(const Client&, std::span<const Step>);

  struct Cursor {
    int64_t position = 0;
    int64_t appends = 0;         // Tells apart appends at one position.
    bool epoch_unknown = false;  // An append that opens or rewinds has yet to give it.
  };

  // Every prepared append must be settled, in order.
  SessionAppend Prepare(const Step& step);
  void Settle(const SessionAppend& append, const AppendResult& result);

  Client client_;
  ModelInfo model_;
  std::string id_;
  std::string request_prefix_ = NewRequestId();
  uint64_t epoch_;
  Cursor confirmed_;
  Cursor next_;  // Past the unsettled appends.
  int64_t unsettled_ = 0;
};

}  // namespace rondo::client
