// One server for each device, shared by all tests that need no limits of their own, since a CUDA
// server is slow to start.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "kernels/operator.h"
#include "tests/e2e/harness/test_server.h"
#include "tests/model/random_checkpoint.h"
#include "tests/support/test_main.h"

namespace rondo::test {

// The greatest max_generate_tokens, for servers whose generations a test interrupts. A small model
// can draw the default's worth of tokens in about a second.
inline constexpr int kMostGenerateTokens = 1 << 18;

// Starts it on first use, and stops it after the last test. It serves all the models below.
TestServer& SharedServer(Device device = Device::kCpu);

// The folders of tests/data/vectors. Each holds the config of a model that is named after it.
std::vector<std::filesystem::path> VectorFolders();

// Every family and gate, as FAMILY-DTYPE. A plain `kda` or `gdn` takes the log-decay as it is.
// `ssd-bf16` has the shape of the tensor-core kernel, and `gla-no-drafts-fp32` has drafts off.
std::map<std::string, Operator> FamilyModels();

// `ssd` with A = -1, no bias and D = 0, as ssd-unit-DTYPE.
std::map<std::string, Operator> UnitSsdModels();

// Head sizes from 16 to 256, equal and not.
std::map<std::string, Operator> HeadSizeModels();

// A random fp32 checkpoint of the default CheckpointSpec, in a folder named after its type. The
// shared server has `mamba2`, `gated_deltanet`, and the first's layer 1 as `mamba2-layer`.
inline constexpr int kStopId = 2;
CheckpointModel SmallCheckpoint(const std::string& model_type = "mamba2");

// One small model, "m", for tests that start a server of their own. It is the same as `kda-fp32`.
Config SmallConfig(std::map<std::string, double> limits = {});

}  // namespace rondo::test
