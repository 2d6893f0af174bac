#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/store/session_file.h"

namespace rondo {

// The names under which a state folder stores its models, kept in its file `models`.
//
// A session's file is named after its model's name and weights. So that a renamed model finds its
// sessions, and without renaming any file, the model goes on being stored under its first name.
class ModelNames {
 public:
  // `session_files` are the folder's. If its list is missing or damaged, their headers give it.
  static absl::StatusOr<ModelNames> Read(const std::filesystem::path& folder,
                                         std::span<const std::string> session_files);

  // Replaces the name of each served model with the one that it is stored under. A model counts as
  // renamed if, among the models with the same weights, its name is the only new one and exactly
  // one earlier name is no longer served.
  void Resolve(std::span<StoredModel> served);

  // Writes the list, if it has changed.
  absl::Status Write() const;

 private:
  struct Entry {
    std::string fingerprint;
    std::string stored_name;
    std::string served_name;  // The latest.
    bool retired = false;     // Its weights have since been served only under other names.
  };

  explicit ModelNames(std::filesystem::path path) : path_(std::move(path)) {}

  void Rebuild(std::span<const std::string> session_files);
  Entry* Find(const std::string& fingerprint, std::string Entry::* field, const std::string& name);
  Entry* FindRenamed(const std::string& fingerprint, std::span<const StoredModel> served);

  std::filesystem::path path_;
  std::vector<Entry> entries_;
  bool changed_ = false;
};

}  // namespace rondo
