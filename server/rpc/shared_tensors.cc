#include "server/rpc/shared_tensors.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/strings/cord.h"
#include "server/rpc/tensors.h"
#include "server/rpc/validation.h"
#include "server/rpc/wire.h"

namespace rondo {

std::optional<Refusal> SharedTensors::AssignRows(const Config& config,
                                                 const v1::AppendRequest& request) {
  first_tokens_ = output_offsets_ = {0};
  for (const v1::SessionAppend& append : request.appends()) {
    int64_t tokens = 0;
    int64_t output_bytes = 0;
    if (append.shared_tokens() > 0) {
      int model = 0;
      Readout readout = Readout::kOutput;
      if (auto refusal = ReadModel(config, append.model(), model)) return refusal;
      if (auto refusal = ReadReadout(config.models[model], append.readout(), readout))
        return refusal;
      if (model_ != nullptr && model_ != &config.models[model]) {
        return Refuse(Reason::kBadRequest,
                      "the appends that share a message's tensors must be for one model");
      }
      model_ = &config.models[model];
      tokens = append.shared_tokens();
      output_bytes = OutputSizeOf(model_->program, readout).For(tokens);
      // As it goes, which keeps the sums from overflowing.
      const int64_t bytes = (first_tokens_.back() + tokens) * model_->input_bytes +
                            output_offsets_.back() + output_bytes;
      if (auto refusal = CheckStagedSize(config.limits, bytes)) return refusal;
    }
    first_tokens_.push_back(first_tokens_.back() + tokens);
    output_offsets_.push_back(output_offsets_.back() + output_bytes);
  }
  if (model_ != nullptr) return std::nullopt;
  return Refuse(Reason::kBadRequest,
                "the message has shared tensors, but no append has shared_tokens");
}

std::optional<Refusal> SharedTensors::Find(const Config& config, Regions& regions,
                                           std::string_view owner,
                                           const v1::AppendRequest& request) {
  if (request.shared_inputs().empty() && !request.has_shared_output()) return std::nullopt;
  if (auto refusal = AssignRows(config, request)) return refusal;

  const auto locate = [&](const v1::SharedTensor& tensor, std::string_view name, int64_t bytes,
                          Place& place) -> std::optional<Refusal> {
    if (auto refusal = regions.Find(owner, tensor.region(), place.region)) return refusal;
    const int64_t size = place.region->extent().bytes;
    if (std::cmp_greater(tensor.offset(), size - bytes)) {
      return Refuse(Reason::kBadTensor, "tensor '", name, "' takes ", bytes, " bytes from offset ",
                    tensor.offset(), ", but region ", Quote(tensor.region()), " has ", size);
    }
    place.offset = static_cast<int64_t>(tensor.offset());
    return std::nullopt;
  };
  for (const v1::SharedTensor& tensor : request.shared_inputs()) {
    const auto input = std::ranges::find(model_->inputs, tensor.name(), &InputTensor::name);
    if (input == model_->inputs.end() || std::ranges::count(inputs_, &*input, &Input::tensor) > 0) {
      return Refuse(Reason::kBadTensor, "shared tensor ", Quote(tensor.name()),
                    " is repeated, or is no input of model '", model_->name, "'");
    }
    const int64_t bytes = tokens() * DenseBytesPerToken(*model_, *input);
    if (auto refusal = locate(tensor, input->name, bytes, inputs_.emplace_back(&*input).place))
      return refusal;
  }
  if (request.has_shared_output()) {
    if (auto refusal = locate(request.shared_output(), "output", output_offsets_.back(), output_))
      return refusal;
  }
  stay_on_device_ = CanStayOnDevice(request);
  return std::nullopt;
}

bool SharedTensors::CanStayOnDevice(const v1::AppendRequest& request) const {
  const auto usable = [&](const Place& place) {
    const std::byte* start = place.region != nullptr ? place.region->on_device() : nullptr;
    return start != nullptr &&
           reinterpret_cast<uintptr_t>(start + place.offset) % SizeOf(model_->dtype) == 0;
  };
  // The host reads a language model's ids as it plans a batch.
  return model_->kind != ModelKind::kLanguageModel && inputs_.size() == model_->inputs.size() &&
         std::ranges::all_of(inputs_, usable, &Input::place) && usable(output_) &&
         std::ranges::all_of(request.appends(), [](const v1::SessionAppend& append) {
           return append.shared_tokens() > 0 && append.inputs().empty();
         });
}

std::optional<Refusal> SharedTensors::ReadInputs(v1::AppendRequest& request) const {
  for (const auto& [input, place] : inputs_) {
    const int64_t token_bytes = DenseBytesPerToken(*model_, *input);
    std::string bytes(tokens() * token_bytes, '\0');
    const absl::Status status =
        place.region->Read(place.offset, std::as_writable_bytes(std::span(bytes)));
    if (!status.ok())
      return Refuse(Reason::kBadTensor, "cannot read tensor '", input->name,
                    "': ", status.message());

    const absl::Cord rows(std::move(bytes));
    for (int index = 0; index < request.appends_size(); ++index) {
      v1::SessionAppend& append = *request.mutable_appends(index);
      if (append.shared_tokens() == 0) continue;
      v1::Tensor& tensor = *append.add_inputs();
      tensor.set_name(input->name);
      tensor.set_dtype(InputTypeOf(*model_));
      tensor.add_shape(append.shared_tokens());
      tensor.mutable_shape()->Add(input->shape.begin(), input->shape.end());
      tensor.set_data(
          rows.Subcord(first_tokens_[index] * token_bytes, append.shared_tokens() * token_bytes));
    }
  }
  return std::nullopt;
}

bool SharedTensors::OutputOverlapsInputs() const {
  if (output_.region == nullptr) return false;
  const int64_t output = output_.region->extent().offset + output_.offset;
  return std::ranges::any_of(inputs_, [&](const Input& input) {
    const auto& [region, offset] = input.place;
    const int64_t start = region->extent().offset + offset;
    return region->memory_id() == output_.region->memory_id() &&
           start < output + output_offsets_.back() &&
           output < start + tokens() * DenseBytesPerToken(*model_, *input.tensor);
  });
}

bool SharedTensors::HasOutput(size_t append) const {
  return output_.region != nullptr && first_tokens_[append + 1] > first_tokens_[append];
}

bool SharedTensors::WriteOutput(size_t append, std::string_view data) const {
  return HasOutput(append) &&
         std::ssize(data) == output_offsets_[append + 1] - output_offsets_[append] &&
         output_.region
             ->Write(output_.offset + output_offsets_[append], std::as_bytes(std::span(data)))
             .ok();
}

std::byte* SharedTensors::OutputOnDevice(size_t append) const {
  if (!HasOutput(append) || output_.region->on_device() == nullptr) return nullptr;
  return output_.region->on_device() + output_.offset + output_offsets_[append];
}

uint64_t SharedTensors::OutputPlace(size_t append) const {
  if (OutputOnDevice(append) == nullptr) return 0;
  const Region& region = *output_.region;
  const int64_t offset = region.extent().offset + output_.offset + output_offsets_[append];
  return absl::HashOf(region.memory_id(), offset) | 1;
}

Packing SharedTensors::PackingInto(std::byte* records) const {
  Packing packing = {.dtype = model_->dtype,
                     .tokens = tokens(),
                     .records = records,
                     .record_bytes = model_->input_bytes};
  for (const auto& [input, place] : inputs_)
    packing.sources.push_back({input, place.region->on_device() + place.offset});
  return packing;
}

}  // namespace rondo
