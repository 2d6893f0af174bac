// The client library's steps through POSIX shared memory.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <vector>

#include "client/pipeline.h"
#include "tests/client/client_test.h"

namespace rondo::test {
namespace {

using client::Reason;
using client::Step;
using testing::Each;

class ClientWithSharedMemory : public ClientTest {
 protected:
  ClientWithSharedMemory()
      : ClientTest(SmallConfig({{"max_queued_appends_per_session", 2}}),
                   {{"--shared-memory", kSwitch}}) {
    const std::string key = "/test-" + client::NewRequestId();
    memory_ = shm_open(key.c_str(), O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
    EXPECT_EQ(ftruncate(memory_, batch_.bytes), 0);
    EXPECT_THAT(
        server_.client().RegisterRegion({.name = "r", .system_key = key, .bytes = batch_.bytes}),
        IsOk());
    shm_unlink(key.c_str());
  }
  ~ClientWithSharedMemory() override { close(memory_); }

  // Puts the text's first tokens in the rows from `row` on.
  void Fill(int64_t row, int64_t tokens) const {
    const std::vector<client::TensorView> views = text_.Slice(0, tokens);
    for (const client::SharedTensor& input : batch_.inputs) {
      const auto data = std::ranges::find(views, input.name, &client::TensorView::name)->data;
      EXPECT_EQ(pwrite(memory_, data.data(), data.size(), input.offset + row * input.row_bytes),
                std::ssize(data));
    }
  }

  std::string Rows(int64_t row, int64_t tokens) const {
    const auto& [name, offset, row_bytes] = batch_.output;
    std::string rows(tokens * row_bytes, '\0');
    EXPECT_EQ(pread(memory_, rows.data(), rows.size(), offset + row * row_bytes), std::ssize(rows));
    return rows;
  }

  const client::SharedBatch batch_ = client::LayOut(model_, "r", 8).value();
  int memory_;
};

TEST_F(ClientWithSharedMemory, ARetryOfSomeStepsFindsTheirRows) {
  for (const bool pipelined : {false, true}) {
    Session a = NewSession(20, client::NewRequestId());
    Session b = NewSession(20, client::NewRequestId());
    ASSERT_THAT(client::AppendAll(Connect(1), {{Step{&a}, Step{&b}}}), Each(IsOk()));
    // Each session's queue holds two, so the rest are sent again, with a gap between them.
    std::vector<Step> steps(4, {.session = &a, .shared_tokens = 1});
    steps.resize(8, {.session = &b, .shared_tokens = 1});
    Fill(0, 4);
    Fill(4, 4);
    client::Pipeline pipeline(Connect(20));
    if (pipelined) pipeline.Send(steps, &batch_);
    EXPECT_THAT(pipelined ? pipeline.Receive() : client::AppendAll(Connect(20), steps, &batch_),
                Each(IsOk()));
    EXPECT_GT(proxy_.TakeSeen().size(), 2 + steps.size());
    ExpectAppliedOnce(a, Rows(0, 4), 4, {1});
    ExpectAppliedOnce(b, Rows(4, 4), 4, {1});
  }
}

TEST_F(ClientWithSharedMemory, BadStepsAreRefusedAndAStepInDoubtNeverRunsTwice) {
  Session session = NewSession(1);
  const auto step = [&](int64_t tokens, const client::SharedBatch* batch) {
    return client::AppendAll(Connect(1), {{Step{.session = &session, .shared_tokens = tokens}}},
                             batch)
        .at(0);
  };
  ASSERT_THAT(session.Append({}), IsOk());
  Fill(0, 8);
  EXPECT_THAT(step(9, &batch_), IsRefused(Reason::kBadRequest, "max_tokens"));
  EXPECT_THAT(step(1, nullptr), IsRefused(Reason::kBadRequest, "batch"));
  proxy_.Plan({Fault::kLoseReply});
  EXPECT_THAT(step(8, &batch_), IsInDoubt(absl::StatusCode::kUnavailable));
  EXPECT_THAT(step(8, &batch_), IsRefused(Reason::kWrongPosition));

  session = Session::Resume(Connect(1), model_, "s").value();
  EXPECT_THAT(server_.client().UnregisterRegion("r"), IsOk());
  EXPECT_THAT(step(1, &batch_).status.message(), testing::HasSubstr("region"));
}

}  // namespace
}  // namespace rondo::test
