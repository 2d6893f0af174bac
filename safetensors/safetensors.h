// Reads and writes safetensors files. Every error names the file and the cause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "safetensors/element_type.h"

namespace rondo::safetensors {

// A view of row-major, little-endian data, which need not be aligned.
struct Tensor {
  ElementType dtype;
  std::vector<int64_t> shape;
  std::span<const std::byte> data;
};

using Tensors = std::map<std::string, Tensor, std::less<>>;
using Metadata = std::map<std::string, std::string, std::less<>>;

// A memory-mapped file whose header has been checked in full. Immutable, so any thread may read it.
// Its tensors point into the mapping, which lasts as long as any copy of the File.
class File {
 public:
  static absl::StatusOr<File> Open(const std::filesystem::path& path);

  const Tensors& tensors() const { return tensors_; }
  const Metadata& metadata() const { return metadata_; }

  // Fails with NOT_FOUND, and lists the tensors that the file does have.
  absl::StatusOr<Tensor> Find(std::string_view name) const;

  // Takes the pages that have been read out of the process's resident set. The tensors stay valid.
  void ReleasePages() const;

 private:
  File() = default;

  std::filesystem::path path_;
  std::shared_ptr<const std::byte> mapping_;
  size_t size_ = 0;
  Tensors tensors_;
  Metadata metadata_;
};

// A file about to be written. Creating it first shows that the path is writable, before work whose
// results could not be had again. A file already at the path is replaced, atomically, only by a
// Commit that succeeds. A device or a pipe is written in place.
class Writer {
 public:
  // Also claims disk space for `data_bytes` of tensor data.
  static absl::StatusOr<Writer> Create(const std::filesystem::path& path, int64_t data_bytes = 0);

  absl::Status Commit(const Tensors& tensors, const Metadata& metadata = {}) &&;

  // Or, for a file that is already formatted, its bytes piece by piece and then this Commit.
  absl::Status Append(std::span<const std::byte> bytes);
  absl::Status Commit() &&;

 private:
  struct Discard {
    void operator()(std::FILE* stream) const;
    std::filesystem::path temporary;  // Empty when writing in place.
  };

  Writer(std::filesystem::path path, std::unique_ptr<std::FILE, Discard> stream);

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, Discard> stream_;
};

// Create and Commit in one step.
absl::Status Write(const std::filesystem::path& path, const Tensors& tensors,
                   const Metadata& metadata = {});

}  // namespace rondo::safetensors
