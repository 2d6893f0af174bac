// Exports and imports of a state with pages, which travel in parts.
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "client/snapshot.h"
#include "rondo/v1/rondo.grpc.pb.h"
#include "safetensors/header.h"
#include "tests/e2e/harness/channel.h"
#include "tests/e2e/harness/raw_requests.h"
#include "tests/state/pages_test.h"
#include "tests/support/tolerance.h"

namespace rondo::test {
namespace {

using client::Reason;

class PageTransfers : public PagesTest {
 protected:
  // An import that a test feeds by hand, and may leave unfinished.
  class Upload {
   public:
    Upload(const TestServer& server, const std::string& request_id, std::string_view bytes)
        : stub_(v1::RondoService::NewStub(OpenChannel(server.address()))) {
      writer_ = stub_->ImportSession(&context_, &response_);
      writer_->Write(RawImportHeader(kHybrid, "copy", request_id));
      Send(bytes);
    }

    void Send(std::string_view bytes) {
      v1::ImportSessionRequest message;
      message.set_data(bytes);
      writer_->Write(message);
    }

    void Cancel() { context_.TryCancel(); }
    grpc::Status AwaitEnd() { return writer_->Finish(); }
    grpc::Status Finish() {
      writer_->WritesDone();
      return AwaitEnd();
    }

   private:
    std::unique_ptr<v1::RondoService::Stub> stub_;
    grpc::ClientContext context_;
    v1::ImportSessionResponse response_;
    std::unique_ptr<grpc::ClientWriter<v1::ImportSessionRequest>> writer_;
  };
};
RONDO_ON_EACH_DEVICE(PageTransfers);

TEST_P(PageTransfers, AnImportThatFailsOrStallsLeavesNothing) {
  // With no limit on stalls, an unfinished import lasts until the test ends it.
  Start(PagedConfig({{"transfer_stall_seconds", 0}, {"shutdown_grace_seconds", 0.1}}));
  const client::Session original = Prefill(kHybrid, 700);
  const std::string good = Exported(original);
  ASSERT_THAT(original.Close(), IsOk());
  const auto nothing_is_left = [&] {
    return Eventually([&] {
      return PagesIn("device") == 0 && server_->Metric("rondo_transfer_used_bytes") == 0 &&
             client().ListSessions().value().empty();
    });
  };
  const std::string most = good.substr(0, good.size() - 1000);
  std::string flipped = good;
  flipped[good.size() / 2 / sizeof(float) * sizeof(float)] ^= 1;
  EXPECT_THAT(client().ImportSession(kHybrid, "copy", {.bytes = most}),
              IsRefused(Reason::kBadSnapshot, "truncated"));
  EXPECT_THAT(client().ImportSession(kHybrid, "copy", {.bytes = flipped}),
              IsRefused(Reason::kBadSnapshot, "checksum"));
  EXPECT_TRUE(nothing_is_left());

  Upload cancelled(*server_, "cancelled", most);
  EXPECT_TRUE(Eventually([&] { return PagesIn("device") > 0; }));
  cancelled.Cancel();
  EXPECT_TRUE(nothing_is_left());

  Upload interrupted(*server_, "interrupted", most);
  EXPECT_TRUE(Eventually([&] { return PagesIn("device") > 0; }));
  server_->Stop();
  server_->Restart();
  EXPECT_TRUE(nothing_is_left());
  EXPECT_EQ(client().ImportSession(kHybrid, "copy", {.bytes = good}).value().position, 700);
  ASSERT_THAT(client().CloseSession(kHybrid, "copy", 0), IsOk());

  Start(PagedConfig({{"transfer_stall_seconds", 0.5}}));
  EXPECT_THAT(Upload(*server_, "stalled", most).AwaitEnd().error_message(),
              testing::HasSubstr("transfer_stall_seconds"));
  EXPECT_TRUE(nothing_is_left());
}

TEST(Exports, OneThatNobodyReadsGivesItsMemoryBack) {
  const OperatorSpec spec = MakeSpec(Family::kSimpleGla, DType::kBf16, 2, 2, 512, 512);
  const TestServer server({.models = {{"large", RandomOperator(spec, 1)}},
                           .limits = {{"transfer_stall_seconds", 0.1}}});
  client::Session session = server.NewSession("large");
  ASSERT_THAT(session.Append({}), IsOk());
  v1::ExportSessionRequest request;
  request.set_model("large");
  request.set_session(session.id());
  const auto stub = v1::RondoService::NewStub(OpenNarrowChannel(server.address()));
  grpc::ClientContext context;
  const auto reader = stub->ExportSession(&context, request);
  ASSERT_TRUE(Eventually([&] {
    return server.Metric("rondo_refusals_total", {R"(reason="deadline_exceeded")"}) == 1;
  }));
  EXPECT_TRUE(Eventually([&] { return server.Metric("rondo_transfer_used_bytes") == 0; }));
  for (v1::ExportSessionResponse part; reader->Read(&part);) continue;
  EXPECT_EQ(reader->Finish().error_code(), grpc::CANCELLED);
}

TEST_P(PageTransfers, ARetryOfAnImportTakesOverOrFindsItDone) {
  Start(PagedConfig());
  const std::string good = Exported(Prefill(kHybrid, 700));
  Upload original(*server_, "first", good.substr(0, good.size() / 2));
  ASSERT_TRUE(Eventually([&] { return PagesIn("device") > PagesFor(700); }));
  EXPECT_TRUE(Upload(*server_, "first", good).Finish().ok());
  original.Cancel();
  original.AwaitEnd();

  client::Session copy = client::Session::Resume(client(), server_->Model(kHybrid), "copy").value();
  EXPECT_TRUE(Exported(copy) == good);
  ASSERT_THAT(copy.AppendTokens(Ids(1)), IsOk());
  EXPECT_TRUE(Upload(*server_, "first", good).Finish().ok());
  EXPECT_EQ(Upload(*server_, "second", good).Finish().error_code(), grpc::ALREADY_EXISTS);
  EXPECT_EQ(client().GetSession(kHybrid, "copy").value().position, 701);
  EXPECT_EQ(PagesIn("device"), 2 * PagesFor(700));
}

TEST_P(PageTransfers, AnotherDtypeConvertsPagesAndAShorterContextRefusesALongSnapshot) {
  Start(PagedConfig());
  client::Session original = Prefill(kAttentionOnly, 300);
  client::Session saved = original.Fork("saved").value();
  const client::Snapshot snapshot = original.Export().value();
  const client::Snapshot too_long = Prefill(kAttentionOnly, 400).Export().value();
  const std::string expected = Scores(original, Ids(20));

  Config narrower = PagedConfig();
  narrower.checkpoints[kAttentionOnly].dtype = DType::kFp16;
  narrower.checkpoints[kAttentionOnly].max_context_tokens = 350;
  Start(narrower);
  EXPECT_THAT(client().ImportSession(kAttentionOnly, "long", too_long),
              IsRefused(Reason::kContextFull));
  const client::ModelInfo model = server_->Model(kAttentionOnly);
  client::Session copy = client::Session::Import(client(), model, "copy", snapshot).value();
  client::Session resumed = client::Session::Resume(client(), model, "saved").value();
  const std::string scores = Scores(copy, Ids(20));
  EXPECT_TRUE(Scores(resumed, Ids(20)) == scores);
  const auto floats = [](const std::string& bytes) {
    return Widen(DType::kFp32, std::as_bytes(std::span(bytes)));
  };
  EXPECT_THAT(floats(scores), testing::Pointwise(testing::DoubleNear(0.02), floats(expected)));

  Start(narrower);  // The stop has rewritten its pages in fp16.
  EXPECT_TRUE(client().ExportSession(kAttentionOnly, "saved").value().bytes ==
              client().ExportSession(kAttentionOnly, "copy").value().bytes);
}

}  // namespace
}  // namespace rondo::test
