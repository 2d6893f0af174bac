// A session whose appends a test builds itself, so that it can repeat them or make them invalid.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "client/messages.h"
#include "gtest/gtest.h"
#include "tests/e2e/harness/checked_session.h"
#include "tests/e2e/harness/test_server.h"

namespace rondo::test {

// It consumes a fixed random text: the token at each position is always the same.
class RawSession {
 public:
  // Opens it, at position 0.
  RawSession(const TestServer& server, std::string model, int64_t length = 200)
      : client_(server.client()),
        model_(std::move(model)),
        text_(server.op(model_).spec, Tokens(server.op(model_).spec, length, /*seed=*/1)) {
    const client::AppendResult opened = Send(Append(0, 0));
    EXPECT_EQ(opened.status, absl::OkStatus());
    epoch_ = opened.epoch;
  }

  const std::string& id() const { return id_; }

  // Builds an append with a new request id, for Send. Its inputs last as long as this object.
  client::SessionAppend Append(int64_t position, int64_t count) const {
    return {.model = model_,
            .session = id_,
            .open = epoch_ == 0,
            .epoch = epoch_,
            .position = position,
            .request_id = client::NewRequestId(),
            .inputs = text_.Slice(position, count)};
  }

  client::AppendResult Send(const client::SessionAppend& append) const {
    return client_.Append({&append, 1}).front();
  }

  absl::StatusOr<client::SessionInfo> Get() const { return client_.GetSession(model_, id_); }
  absl::Status Close() const { return client_.CloseSession(model_, id_, epoch_); }

  // The position and the bytes of the snapshot.
  std::pair<int64_t, std::string> Export() const {
    client::Snapshot snapshot = client_.ExportSession(model_, id_).value();
    return {snapshot.position, std::move(snapshot.bytes)};
  }

 private:
  client::Client client_;
  std::string model_;
  std::string id_ = client::NewRequestId();
  Inputs text_;
  uint64_t epoch_ = 0;
};

}  // namespace rondo::test
