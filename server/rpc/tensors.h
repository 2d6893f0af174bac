// Checks a request's tensors against its model. Each check returns the first problem that it finds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "rondo/v1/rondo.pb.h"
#include "server/base/refusal.h"
#include "server/config/config.h"

namespace rondo {

// Null if the request has no tensor of that name.
const v1::Tensor* FindTensor(const v1::SessionAppend& request, std::string_view name);

// The size of one token of an input as a client sends it, without staging memory's padding.
int64_t DenseBytesPerToken(const Model& model, const InputTensor& input);

// Checks all but the values. Leaves `tokens` alone if the request has no tensors.
std::optional<Refusal> CountTokens(const Model& model, const v1::SessionAppend& request,
                                   int64_t& tokens);

// `ids` may be unaligned.
std::optional<Refusal> CheckTokenIds(const Model& model, std::string_view field,
                                     std::span<const std::byte> ids);

std::optional<Refusal> CheckStateValues(const Model& model, std::span<const std::byte> state);

// Checks the values in consecutive KV pages of a state, from page `first` on.
std::optional<Refusal> CheckPageValues(const Model& model, int64_t first, int64_t page_bytes,
                                       std::span<const std::byte> pages);

}  // namespace rondo
