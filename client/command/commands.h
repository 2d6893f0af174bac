// The subcommands of `rondo`. Results go to standard output, and notices to standard error.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/command/remote.h"
#include "client/messages.h"

namespace rondo::command {

// In commands.cc.

absl::Status ShowStatus(const Target& target, std::chrono::milliseconds wait, bool quiet);
absl::Status ListSessions(const Target& target);
absl::Status Rewind(const Target& target, int64_t tokens);
absl::Status Fork(const Target& target, const std::string& child);
absl::Status Save(const Target& target);
absl::Status Keep(const Target& target, bool keep);
absl::Status Export(const Target& target, const std::filesystem::path& output);
absl::Status Import(const Target& target, const std::filesystem::path& input);
absl::Status Close(const Target& target);

// Writes valid random inputs for the model.
absl::Status WriteSample(const Target& target, int64_t tokens, uint32_t seed,
                         const std::filesystem::path& output);

// Lists a file's tensors, with the norm and the last values of each.
absl::Status Inspect(const std::filesystem::path& input);

// In append.cc.

// At most one of these is set.
struct Input {
  std::filesystem::path file;
  std::optional<std::vector<int32_t>> token_ids;
};

struct AppendArguments {
  std::filesystem::path output;  // A language model needs none.
  std::vector<int64_t> split;
  bool draft = false;
  std::optional<client::Readout> readout;  // By default logits, if there is an output.
};

struct GenerateArguments {
  int64_t max_tokens = 64;
  client::Sampling sampling;
  std::vector<int32_t> stop_token_ids;
  bool stop_at_end = true;  // Also stop at the model's own stop tokens.
  client::Controls controls;
};

absl::Status Append(const Target& target, const Input& input, const AppendArguments& arguments);

// With no session in the target, it generates without one.
absl::Status Generate(const Target& target, const Input& input, const GenerateArguments& arguments);

// Prints the tokens of the session's latest generation.
absl::Status Recall(const Target& target);

}  // namespace rondo::command
