#include "client/snapshot.h"

#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "safetensors/header.h"

namespace rondo::client {

absl::StatusOr<std::vector<TensorView>> StateOf(const Snapshot& snapshot) {
  ABSL_ASSIGN_OR_RETURN(const safetensors::Contents contents,
                        safetensors::Parse(std::as_bytes(std::span(snapshot.bytes))));
  std::vector<TensorView> state;
  for (const auto& [name, tensor] : contents.tensors) {
    if (name.starts_with("rondo.")) continue;  // Of the file, not of the state.
    const std::optional<DType> dtype = tensor.dtype.AsDType();
    if (!dtype) {
      return absl::InvalidArgumentError(
          absl::StrCat("tensor '", name, "' of a state cannot be ", tensor.dtype.name()));
    }
    state.push_back({name, *dtype, tensor.shape, tensor.data});
  }
  return state;
}

absl::StatusOr<Snapshot> PackState(std::span<const TensorView> state) {
  safetensors::Tensors tensors;
  for (const TensorView& view : state) tensors[view.name] = {view.dtype, view.shape, view.data};
  Snapshot snapshot;
  ABSL_ASSIGN_OR_RETURN(snapshot.bytes, safetensors::FormatHeader(tensors, /*metadata=*/{}));
  for (const auto& [name, tensor] : tensors) {
    snapshot.bytes.append(reinterpret_cast<const char*>(tensor.data.data()), tensor.data.size());
  }
  return snapshot;
}

}  // namespace rondo::client
