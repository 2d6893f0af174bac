// The subcommands of `rondo`. Results go to standard output, and notices to standard error.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/retry.h"

namespace rondo::command {

// What a command is about.
struct Target {
  std::string server = "127.0.0.1:50051";
  client::RetryPolicy policy;
  std::string model;  // May be empty if the server has only one.
  std::string session;
};

struct AppendArguments {
  std::filesystem::path input;
  std::filesystem::path output;
  std::optional<int64_t> position;
  std::vector<int64_t> split;
  bool reopen = false;  // Whether an expired session may start again from zeros.
  bool draft = false;
};

struct RewindArguments {
  int64_t tokens = 0;
  std::optional<int64_t> position;
};

absl::Status ShowStatus(const Target& target, std::chrono::milliseconds wait);
absl::Status Append(const Target& target, const AppendArguments& arguments);
absl::Status Rewind(const Target& target, const RewindArguments& arguments);
absl::Status Export(const Target& target, const std::filesystem::path& output);
absl::Status Import(const Target& target, const std::filesystem::path& input);
absl::Status Close(const Target& target);

// Writes valid random inputs for the model.
absl::Status WriteSample(const Target& target, int64_t tokens, uint32_t seed,
                         const std::filesystem::path& output);

// Lists a file's tensors, with the norm and the last values of each.
absl::Status Inspect(const std::filesystem::path& input);

}  // namespace rondo::command
