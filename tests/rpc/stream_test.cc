// A stream whose messages are staged on different threads, and so out of order. Only a server with
// a GPU has a spinning thread to hand them to, so the end-to-end tests miss this without one.
#include <pthread.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"
#include "grpcpp/generic/callback_generic_service.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/grpcpp.h"
#include "server/rpc/append_reactors.h"
#include "tests/server/hash_backend.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;

// Controls and records one message. The test says when its staging ends, and when it is answered.
struct Script {
  std::optional<Refusal> refusal;
  absl::Notification staging;
  absl::Notification may_be_staged;
  absl::Notification submitted;
  absl::Notification cancelled;
  std::string staging_thread;
  absl::AnyInvocable<void() &&> on_ready;
};

// Echoes the request, at the pace of its script.
class ScriptedExchange final : public Exchange {
 public:
  ScriptedExchange(Script& script, Backlog& backlog, std::vector<std::string>& submissions)
      : script_(script), message_(backlog.messages), submissions_(submissions) {
    message_.Set(1);
  }

  std::optional<Refusal> Prepare(grpc::ByteBuffer& bytes) override {
    response_.Swap(&bytes);
    std::array<char, 16> name{};
    pthread_getname_np(pthread_self(), name.data(), name.size());
    script_.staging_thread = name.data();
    script_.staging.Notify();
    script_.may_be_staged.WaitForNotification();
    return script_.refusal;
  }

  void Submit(absl::AnyInvocable<void() &&> on_ready) override {
    submissions_.push_back(TextOf(response_));
    script_.on_ready = std::move(on_ready);
    script_.submitted.Notify();
  }

  void Cancel() override { script_.cancelled.Notify(); }
  grpc::ByteBuffer& response() override { return response_; }
  int64_t payload_bytes() const override { return 0; }

  // The text up to the first space, which is where padding starts.
  static std::string TextOf(const grpc::ByteBuffer& bytes) {
    grpc::Slice slice;
    EXPECT_TRUE(bytes.DumpToSingleSlice(&slice).ok());
    return {slice.begin(), std::find(slice.begin(), slice.end(), ' ')};
  }

 private:
  Script& script_;
  Backlog::Part message_;
  std::vector<std::string>& submissions_;
  grpc::ByteBuffer response_;
};

// Each test starts with three messages: the first is submitted, the second is blocked in
// Prepare, and the third is free to finish Prepare ahead of it.
class StreamTest : public testing::Test, private grpc::CallbackGenericService {
 protected:
  void SetUp() override {
    int port = 0;
    server_ = grpc::ServerBuilder()
                  .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                  .RegisterCallbackGenericService(this)
                  .BuildAndStart();
    ASSERT_NE(server_, nullptr);
    grpc::GenericStub stub(
        grpc::CreateChannel(absl::StrCat("127.0.0.1:", port), grpc::InsecureChannelCredentials()));
    call_ = stub.PrepareCall(&context_, "/test/Stream", &queue_);
    call_->StartCall(this);
    ASSERT_TRUE(Completes());

    Send(first_, "first");
    first_.may_be_staged.Notify();
    first_.submitted.WaitForNotification();
    while (!environment_.replies.spinning()) std::this_thread::yield();
    Send(second_, "second");
    Send(third_, "third" + std::string(1 << 20, ' '));
    third_.may_be_staged.Notify();
  }

  void Send(const Script& script, const std::string& text) {
    const grpc::Slice slice(text);
    call_->Write(grpc::ByteBuffer(&slice, 1), this);
    ASSERT_TRUE(Completes());
    script.staging.WaitForNotification();
  }

  // Lets the second message go on, well after the third.
  void StageTheSecond() {
    EXPECT_FALSE(third_.submitted.WaitForNotificationWithTimeout(absl::Milliseconds(50)));
    second_.may_be_staged.Notify();
  }

  static void Respond(Script& script) {
    script.submitted.WaitForNotification();
    std::move(script.on_ready)();
  }

  // Reads every response, and waits until the server has let go of the stream.
  grpc::Status Finish() {
    call_->WritesDone(this);
    Completes();
    for (grpc::ByteBuffer response; call_->Read(&response, this), Completes();) {
      responses_.push_back(ScriptedExchange::TextOf(response));
    }
    grpc::Status status;
    call_->Finish(&status, this);
    Completes();
    server_->Shutdown();
    EXPECT_EQ(environment_.backlog.messages, 0);
    return status;
  }

  Script first_;
  Script second_;
  Script third_;
  std::vector<std::string> submissions_;  // Written under the stream's mutex.
  std::vector<std::string> responses_;
  grpc::ClientContext context_;

 private:
  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    return streams_.Start(
        {.environment = environment_, .context = *context},
        [this, scripts = std::array{&first_, &second_, &third_}, next = 0](const Call&) mutable {
          return std::make_shared<ScriptedExchange>(*scripts.at(next++), environment_.backlog,
                                                    submissions_);
        });
  }

  bool Completes() {
    void* tag = nullptr;
    bool ok = false;
    return queue_.Next(&tag, &ok) && ok;
  }

  const Config config_{
      .limits = {.state_pool_bytes = 4096, .staging_bytes = 64 * kMiB, .transfer_bytes = 1024}};
  const std::vector<ModelPlan> plans_{HashModel(256, 16, 2)};
  Engine engine_{std::make_unique<HashBackend>(plans_, config_.limits, 1),
                 {.models = plans_, .limits = config_.limits}};
  Metrics metrics_{config_, {}, "hash"};
  AppendStreams streams_;
  Environment environment_{.config = config_,
                           .engine = engine_,
                           .metrics = metrics_,
                           .replies = TaskPool("spinner", 1, std::chrono::hours(1)),
                           .packers = TaskPool("unused", 0),
                           .snapshots = TaskPool("unused", 0)};
  std::unique_ptr<grpc::Server> server_;
  grpc::CompletionQueue queue_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
};

TEST_F(StreamTest, KeepsTheOrderOfMessagesThatThreeThreadsStage) {
  StageTheSecond();
  for (Script* script : {&third_, &second_, &first_}) Respond(*script);
  EXPECT_TRUE(Finish().ok());
  EXPECT_THAT(submissions_, ElementsAre("first", "second", "third"));
  EXPECT_EQ(responses_, submissions_);

  EXPECT_EQ(first_.staging_thread, "rondo-engine");
  EXPECT_EQ(second_.staging_thread, "spinner");
  EXPECT_THAT(third_.staging_thread, testing::Not(testing::AnyOf("rondo-engine", "spinner")));
}

TEST_F(StreamTest, ARefusalStopsALaterMessageThatWasStagedSooner) {
  second_.refusal = Refuse(Reason::kBadRequest, "the second is bad");
  StageTheSecond();
  Respond(first_);
  EXPECT_EQ(Finish().error_message(), "the second is bad");
  EXPECT_THAT(submissions_, ElementsAre("first"));
  EXPECT_EQ(responses_, submissions_);
}

TEST_F(StreamTest, ACancelledStreamOutlivesItsStagingAndSubmitsNoMore) {
  context_.TryCancel();
  first_.cancelled.WaitForNotification();
  Respond(first_);
  StageTheSecond();
  EXPECT_EQ(Finish().error_code(), grpc::StatusCode::CANCELLED);
  EXPECT_THAT(submissions_, ElementsAre("first"));
}

}  // namespace
}  // namespace rondo::test
