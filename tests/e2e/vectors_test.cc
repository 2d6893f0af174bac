// Every folder of tests/data/vectors, through a real server.
#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "safetensors/safetensors.h"
#include "tests/e2e/harness/checked_session.h"
#include "tests/e2e/harness/matchers.h"
#include "tests/e2e/harness/shared_server.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using safetensors::File;
using Split = std::vector<int64_t>;

const Split kWhole = {1 << 20};
const Split kTokenByToken = {1};
const Split kPieces = {1, 63, 3, 8, 9, 64};

client::TensorView ViewOf(const File& file, const std::string& name) {
  const safetensors::Tensor tensor = file.Find(name).value();
  return {name, tensor.dtype.AsDType().value(), tensor.shape, tensor.data};
}

void ExpectVector(const fs::path& folder, Device device, const Split& split,
                  const client::TensorView& output, const client::TensorView& state) {
  const File expected = File::Open(folder / "expected.safetensors").value();
  const auto expect_near = [&](const client::TensorView& got, int64_t rows, double limit) {
    const client::TensorView want = ViewOf(expected, got.name);
    EXPECT_EQ(got.shape, want.shape);
    EXPECT_EQ(FindMismatch(Widen(got.dtype, got.data), Widen(want.dtype, want.data), rows, limit),
              std::nullopt)
        << got.name << " of " << folder.filename() << " split " << absl::StrJoin(split, ",");
  };
  const Tolerance tolerance = ToleranceFor(device, output.dtype, std::ranges::max(split));
  expect_near(output, output.shape.front(), tolerance.output);
  expect_near(state, state.shape.size() == 1 ? 1 : state.shape.front(), tolerance.state);
}

void RunLibrary(const TestServer& server, const fs::path& folder, const Split& split) {
  client::Session session = server.NewSession(folder.filename().string());
  if (fs::exists(folder / "initial.safetensors")) {
    session = client::Session::Import(server.client(), session.model(), session.id(),
                                      {.bytes = ReadFile(folder / "initial.safetensors")})
                  .value();
  }
  const File file = File::Open(folder / "input.safetensors").value();
  std::vector<client::TensorView> inputs;
  for (const auto& [name, tensor] : file.tensors()) inputs.push_back(ViewOf(file, name));

  const client::Progress progress = session.Append(inputs, {.split = split});
  ASSERT_THAT(progress, IsOk()) << folder;
  const client::Snapshot snapshot = session.Export().value();
  ExpectVector(folder, server.device(), split, progress.outputs.front().view(),
               client::StateOf(snapshot).value().at(0));
  EXPECT_THAT(session.Close(), IsOk());
}

void RunCommand(const TestServer& server, const fs::path& folder, const Split& split) {
  const TemporaryFolder scratch;
  const std::string session = client::NewRequestId();
  const auto run = [&](std::vector<std::string> arguments) {
    arguments.insert(arguments.end(), {"--model", folder.filename(), "--session", session});
    EXPECT_THAT(server.Command(arguments), Succeeds()) << folder;
  };
  if (fs::exists(folder / "initial.safetensors")) {
    run({"import", "--input", folder / "initial.safetensors"});
  }
  run({"append", "--input", folder / "input.safetensors", "--output", scratch / "output", "--split",
       absl::StrJoin(split, ",")});
  run({"export", "--output", scratch / "state"});
  ExpectVector(folder, server.device(), split,
               ViewOf(File::Open(scratch / "output").value(), "output"),
               ViewOf(File::Open(scratch / "state").value(), "state"));
}

class Vectors : public DeviceTest {};
RONDO_ON_EACH_DEVICE(Vectors);

TEST_P(Vectors, PassThroughTheLibrary) {
  ASSERT_GE(VectorFolders().size(), 11);
  for (const fs::path& folder : VectorFolders()) {
    for (const Split& split : {kWhole, kTokenByToken, kPieces}) {
      RunLibrary(SharedServer(GetParam()), folder, split);
    }
  }
}

TEST_P(Vectors, PassThroughTheCommand) {
  for (const fs::path& folder : VectorFolders()) {
    RunCommand(SharedServer(GetParam()), folder, kPieces);
  }
}

TEST(VectorConfigs, ServeTheirVectorsAsTheyAre) {
  for (const fs::path& folder : VectorFolders()) {
    const TestServer server(Flags{{"--config", folder / "config.json"}});
    for (const Split& split : {kWhole, kTokenByToken}) RunCommand(server, folder, split);
  }
}

}  // namespace
}  // namespace rondo::test
