#include "tests/bench/wire/load.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <future>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "grpcpp/generic/callback_generic_service.h"
#include "grpcpp/generic/generic_stub_callback.h"
#include "grpcpp/grpcpp.h"
#include "rondo/v1/rondo.grpc.pb.h"

namespace rondo::bench {
namespace {

constexpr int64_t kOutputBytes = int64_t{32} * 128 * 2;
constexpr char kReplyBytesKey[] = "reply-bytes";

// Writes one at a time, in order. Its owner's mutex guards it.
template <typename Reactor>
class Outbox {
 public:
  void Push(Reactor& reactor, const grpc::ByteBuffer& bytes) {
    queue_.push_back(bytes);
    if (queue_.size() == 1) reactor.StartWrite(&queue_.front());
  }
  void Pop(Reactor& reactor) {
    queue_.pop_front();
    if (!queue_.empty()) reactor.StartWrite(&queue_.front());
  }

 private:
  std::deque<grpc::ByteBuffer> queue_;
};

class Echo final : public grpc::ServerGenericBidiReactor {
 public:
  explicit Echo(const grpc::GenericCallbackServerContext& context) {
    const grpc::string_ref text = context.client_metadata().find(kReplyBytesKey)->second;
    size_t bytes = 0;
    CHECK(absl::SimpleAtoi({text.data(), text.size()}, &bytes));
    const grpc::Slice zeros(std::string(bytes, '\0'));
    reply_ = grpc::ByteBuffer(&zeros, 1);
    StartRead(&request_);
  }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) return Finish(grpc::Status::OK);
    const std::lock_guard lock(mutex_);
    outbox_.Push(*this, reply_);
    StartRead(&request_);
  }
  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    if (ok) outbox_.Pop(*this);
  }
  void OnDone() override { delete this; }

  grpc::ByteBuffer request_;
  grpc::ByteBuffer reply_;
  std::mutex mutex_;
  Outbox<Echo> outbox_;
};

class Stream final : public grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  Stream(const LoadSpec& spec, int groups)
      : spec_(spec), channel_(Connect(spec.address)), groups_(groups) {
    static std::atomic<int> sessions = 0;
    for (Group& group : groups_) {
      group.message = spec.message;
      for (v1::SessionAppend& append : *group.message.mutable_appends()) {
        append.set_session(absl::StrCat("wire-", sessions++));
        append.set_open(true);
      }
      idle_.push_back(&group);
    }
    const bool outputs_return = !spec.message.has_shared_output();
    context_.AddMetadata(
        kReplyBytesKey,
        absl::StrCat(spec.message.appends_size() * int64_t{16} +
                     (outputs_return ? spec.tokens_per_message * kOutputBytes : 0)));
    grpc::GenericStubCallback(channel_).PrepareBidiStreamingCall(
        &context_, "/rondo.v1.RondoService/AppendStream", {}, this);
    AddHold();
    StartRead(&reply_);
    StartCall();
    while (spec.rate == 0 && Send()) continue;
  }

  ~Stream() override {
    stopping_ = true;
    while (!AllIdle()) absl::SleepFor(absl::Milliseconds(1));
    context_.TryCancel();
    RemoveHold();
    done_.get_future().wait();
    if (!spec_.echo) CloseSessions();
  }

  // False if no group is free.
  bool Send() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty() || std::ssize(in_flight_) == spec_.max_in_flight || stopping_) return false;
    Group& group = *in_flight_.emplace_back(idle_.front());
    idle_.pop_front();
    group.sent_at = absl::Now();
    const std::string request_id = absl::StrCat(++group.requests);
    for (v1::SessionAppend& append : *group.message.mutable_appends())
      append.set_request_id(request_id);
    grpc::ByteBuffer bytes;
    bool owned = false;
    CHECK(grpc::SerializationTraits<v1::AppendRequest>::Serialize(group.message, &bytes, &owned)
              .ok());
    tally_.sent += spec_.tokens_per_message;
    outbox_.Push(*this, bytes);
    return true;
  }

  Tally Take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(tally_, {});
  }

 private:
  struct Group {
    v1::AppendRequest message;
    int64_t requests = 0;
    absl::Time sent_at;
  };

  bool AllIdle() {
    const std::lock_guard lock(mutex_);
    return in_flight_.empty();
  }

  // Returns the tokens that committed.
  int64_t TakeResults(Group& group) {
    if (spec_.echo) return spec_.tokens_per_message;
    CHECK(grpc::SerializationTraits<v1::AppendResponse>::Deserialize(&reply_, &response_).ok());
    int64_t tokens = 0;
    for (int i = 0; i < response_.results_size(); ++i) {
      const v1::AppendResult& result = response_.results(i);
      if (result.error().reason() == v1::REASON_OVERLOADED) continue;
      CHECK(!result.has_error()) << result.error().message();
      v1::SessionAppend& append = *group.message.mutable_appends(i);
      tokens += static_cast<int64_t>(result.position() - append.position());
      append.set_open(false);
      append.set_epoch(result.epoch());
      append.set_position(result.position());
    }
    return tokens;
  }

  void OnReadDone(bool ok) override {
    CHECK(ok || stopping_) << "the stream broke";
    if (!ok) return;
    {
      const std::lock_guard lock(mutex_);
      Group& group = *idle_.emplace_back(in_flight_.front());
      in_flight_.pop_front();
      const int64_t committed = TakeResults(group);
      (committed > 0 ? tally_.latencies : tally_.refusal_latencies)
          .push_back(absl::Now() - group.sent_at);
      tally_.committed += committed;
      tally_.refused += spec_.tokens_per_message - committed;
      StartRead(&reply_);
    }
    if (spec_.rate == 0) Send();
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(mutex_);
    if (ok) outbox_.Pop(*this);
  }

  void OnDone(const grpc::Status& /*status*/) override { done_.set_value(); }

  void CloseSessions() {
    const auto stub = v1::RondoService::NewStub(channel_);
    for (const Group& group : groups_) {
      for (const v1::SessionAppend& append : group.message.appends()) {
        v1::CloseSessionRequest request;
        request.set_model(append.model());
        request.set_session(append.session());
        v1::CloseSessionResponse response;
        grpc::ClientContext context;
        if (!append.open()) CHECK(stub->CloseSession(&context, request, &response).ok());
      }
    }
  }

  const LoadSpec& spec_;
  const std::shared_ptr<grpc::Channel> channel_;
  grpc::ClientContext context_;
  grpc::ByteBuffer reply_;
  v1::AppendResponse response_;
  std::atomic<bool> stopping_ = false;
  std::promise<void> done_;

  std::mutex mutex_;
  std::vector<Group> groups_;
  std::deque<Group*> idle_;
  std::deque<Group*> in_flight_;
  Outbox<Stream> outbox_;
  Tally tally_;
};

}  // namespace

class Load::State {
 public:
  explicit State(LoadSpec spec) : spec_(std::move(spec)) {
    for (int i = 0; i < spec_.connections; ++i)
      streams_.emplace_back(spec_, spec_.groups / spec_.connections);
    for (int i = 0; spec_.rate > 0 && i < spec_.connections; ++i) {
      pacers_.emplace_back([this, i](const std::stop_token& stop) { Pace(i, stop); });
    }
  }

  Tally Take() {
    Tally sum = {.seconds = absl::ToDoubleSeconds(absl::Now() - since_)};
    since_ = absl::Now();
    for (Stream& stream : streams_) {
      const Tally one = stream.Take();
      sum.sent += one.sent;
      sum.committed += one.committed;
      sum.refused += one.refused;
      std::ranges::copy(one.latencies, std::back_inserter(sum.latencies));
      std::ranges::copy(one.refusal_latencies, std::back_inserter(sum.refusal_latencies));
    }
    std::ranges::sort(sum.latencies);
    std::ranges::sort(sum.refusal_latencies);
    return sum;
  }

 private:
  // The streams take turns.
  void Pace(int stream, const std::stop_token& stop) {
    const absl::Time start = absl::Now();
    for (size_t sent = stream; !stop.stop_requested(); sent += streams_.size()) {
      absl::SleepFor(start + absl::Seconds(static_cast<double>(sent) / spec_.rate) - absl::Now());
      streams_[stream].Send();
    }
  }

  const LoadSpec spec_;
  absl::Time since_ = absl::Now();
  std::deque<Stream> streams_;
  std::vector<std::jthread> pacers_;
};

Load::Load(LoadSpec spec) : state_(std::make_unique<State>(std::move(spec))) {}
Load::~Load() = default;
Tally Load::Take() { return state_->Take(); }

double Milliseconds(const std::vector<absl::Duration>& sorted, double quantile) {
  if (sorted.empty()) return std::numeric_limits<double>::quiet_NaN();
  return absl::ToDoubleMilliseconds(
      sorted[static_cast<size_t>(quantile * static_cast<double>(sorted.size() - 1))]);
}

std::shared_ptr<grpc::Channel> Connect(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // A connection of its own.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetMaxReceiveMessageSize(-1);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

void ServeEcho() {
  class Service final : public grpc::CallbackGenericService {
    grpc::ServerGenericBidiReactor* CreateReactor(
        grpc::GenericCallbackServerContext* context) override {
      return new Echo(*context);
    }
  } service;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(-1);
  builder.RegisterCallbackGenericService(&service);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  std::fprintf(stderr, "echo on port %d\n", port);
  server->Wait();
}

}  // namespace rondo::bench
