#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "rondo/v1/rondo.pb.h"
#include "server/backend/device_memory.h"
#include "server/base/refusal.h"
#include "server/config/config.h"
#include "server/shared/regions.h"

namespace rondo {

// The tensors that a message has in shared memory, if any, and the rows of them that belong to each
// of its appends. It keeps their regions open.
class SharedTensors {
 public:
  // Checks their names and bounds. The other members require that this has succeeded.
  std::optional<Refusal> Find(const Config& config, Regions& regions, std::string_view owner,
                              const v1::AppendRequest& request);

  // Whether everything that the message reads and writes is on the GPU, and can stay there.
  bool stay_on_device() const { return stay_on_device_; }

  // Copies the shared inputs into the request's appends, for a message that cannot stay on the GPU.
  std::optional<Refusal> ReadInputs(v1::AppendRequest& request) const;

  bool OutputOverlapsInputs() const;

  // False if the output must go in the response: it is not shared, or its region has failed.
  bool WriteOutput(size_t append, std::string_view data) const;

  // Null unless the append has an output in a CUDA region.
  std::byte* OutputOnDevice(size_t append) const;
  // Identifies where OutputOnDevice points, whatever address its region is mapped at. 0 if the
  // append has no such output.
  uint64_t OutputPlace(size_t append) const;

  // These require stay_on_device.
  const Model& model() const { return *model_; }
  int64_t tokens() const { return first_tokens_.back(); }
  int64_t FirstToken(size_t append) const { return first_tokens_[append]; }
  const std::shared_ptr<const Region>& output_region() const { return output_.region; }
  Packing PackingInto(std::byte* records) const;

 private:
  struct Place {
    std::shared_ptr<const Region> region;
    int64_t offset = 0;
  };

  struct Input {
    const InputTensor* tensor;
    Place place;
  };

  std::optional<Refusal> AssignRows(const Config& config, const v1::AppendRequest& request);
  bool CanStayOnDevice(const v1::AppendRequest& request) const;
  bool HasOutput(size_t append) const;

  const Model* model_ = nullptr;
  // Where each append starts, and then where the last one ends.
  std::vector<int64_t> first_tokens_;
  std::vector<int64_t> output_offsets_;
  std::vector<Input> inputs_;
  Place output_;
  bool stay_on_device_ = false;
};

}  // namespace rondo
