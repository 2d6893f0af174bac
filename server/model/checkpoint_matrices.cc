// The part of Checkpoint that reads matrices, which may be quantised. The tensors that go with a
// quantised one, NAME, are NAME_scale or NAME_scale_inv, and with 4 bits NAME_packed in place of
// NAME, NAME_shape and perhaps NAME_zero_point.
#include <algorithm>
#include <cstring>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "kernels/round_up.h"
#include "server/model/checkpoint.h"
#include "server/model/model.h"

namespace rondo {
namespace {

using safetensors::ElementType;

// The shape of `count` stacked matrices. A single matrix has no leading dimension.
Shape Stacked(int64_t count, int64_t rows, int64_t columns) {
  return count == 1 ? Shape{rows, columns} : Shape{count, rows, columns};
}

}  // namespace

Linear Checkpoint::ReadLinear(const std::string& module, const Shape& shape, bool has_bias) {
  const int64_t rows = shape.front();
  std::vector<Linear> linears = ReadMatrices(module + ".weight", shape, 1, rows);
  if (has_bias) linears.front().bias = ReadValues(module + ".bias", {rows});
  return status().ok() ? std::move(linears.front()) : Linear{};
}

std::vector<Linear> Checkpoint::ReadStacked(const std::string& tensor, int count, int rows,
                                            int columns) {
  return ReadMatrices(tensor, {count, rows, columns}, count, rows);
}

std::vector<Linear> Checkpoint::ReadMatrices(const std::string& tensor, const Shape& shape,
                                             int64_t count, int64_t rows) {
  const int64_t columns = NumElements(shape) / count / rows;
  const absl::StatusOr<safetensors::Tensor> stored = Find(tensor);
  Matrix::Block block = {.rows = rows, .dtype = quantization_.dtype};
  if (shard_of_.contains(tensor + "_packed")) block.encoding = Encoding::kInt4;
  if (stored.ok() && stored->dtype == ElementType::Fp8()) block.encoding = Encoding::kFp8;

  std::optional<safetensors::Tensor> found;
  if (block.encoding == Encoding::kFloat) {
    found = Read(tensor, shape);
    if (found) block.dtype = *found->dtype.AsDType();
  } else if (block.encoding == Encoding::kFp8) {
    found = Read(tensor, shape, ElementType::Fp8());
  } else {
    found =
        Read(tensor + "_packed", Stacked(count, rows, CeilDiv(columns, 8)), ElementType::Int32());
    CheckPackedShape(tensor, shape);
  }
  if (found && block.encoding != Encoding::kFloat) {
    block.scales = ReadScales(tensor, block.encoding, count, rows, columns);
  }

  std::vector<Linear> linears(count);
  if (!found || !status().ok()) return linears;
  block.data = found->data.data();
  for (Linear& linear : linears) {
    linear.weight = {.columns = columns, .blocks = {block}};
    block.data += rows * block.RowBytes(columns);
    if (block.encoding == Encoding::kFloat) continue;
    Scales& scales = block.scales;
    const int64_t tiles_down = CeilDiv(rows, scales.tile_rows);
    scales.data += tiles_down * scales.per_row * SizeOf(scales.dtype);
    if (scales.zero_points != nullptr) {
      scales.zero_points += CeilDiv(tiles_down, 8) * scales.per_row * sizeof(uint32_t);
    }
  }
  return linears;
}

// The packed words alone would not show a width that is wrong by less than 8.
void Checkpoint::CheckPackedShape(const std::string& tensor, const Shape& shape) {
  const std::string name = tensor + "_shape";
  const absl::StatusOr<safetensors::Tensor> found = Find(name);
  if (!found.ok()) return;
  const bool narrow = found->dtype == ElementType::Int32();
  if (!Read(name, {std::ssize(shape)}, narrow ? ElementType::Int32() : ElementType::Int64()))
    return;
  Shape stated(shape.size());
  const size_t bytes = found->dtype.bits() / 8;
  for (size_t i = 0; i < stated.size(); ++i)
    std::memcpy(&stated[i], &found->data[i * bytes], bytes);
  if (stated != shape) {
    Refuse(name, absl::StrCat("says ", DescribeShape(stated), ", but config.json implies ",
                              DescribeShape(shape)));
  }
}

Scales Checkpoint::ReadScales(const std::string& tensor, Encoding encoding, int64_t count,
                              int64_t rows, int64_t columns) {
  const bool fp8 = encoding == Encoding::kFp8;
  const std::string name = tensor + (fp8 && Has(tensor + "_scale_inv") ? "_scale_inv" : "_scale");
  const std::string zero_name = tensor + "_zero_point";
  const Shape found = ShapeOf(name);

  std::set<std::string> implied;
  std::optional<Scales> scales;
  bool may_lack_zeros = false;
  bool may_have_zeros = false;
  for (const QuantizationScheme& scheme : quantization_.schemes) {
    if (scheme.encoding != encoding) continue;
    const Scales tiles = {.tile_rows = std::min(scheme.tile_rows, rows),
                          .tile_columns = std::min(scheme.tile_columns, columns),
                          .per_row = CeilDiv(columns, scheme.tile_columns)};
    const Shape shape = Stacked(count, CeilDiv(rows, tiles.tile_rows), tiles.per_row);
    implied.insert(DescribeShape(shape));
    // Dimensions of 1 are ignored only if the two shapes differ in their number of dimensions.
    if (found.size() == shape.size() ? found != shape : Squeeze(found) != Squeeze(shape)) continue;
    if (scales && *scales != tiles) {
      Refuse(name, "has a shape that fits two of the config's quantisation schemes");
    }
    scales = tiles;
    (scheme.has_zero_points ? may_have_zeros : may_lack_zeros) = true;
  }
  if (implied.empty()) {
    Refuse(fp8 ? tensor : tensor + "_packed",
           absl::StrCat("is ", fp8 ? "F8_E4M3" : "packed",
                        ", but no quantization_config describes such weights"));
  } else if (!Has(name)) {
    Refuse(name, absl::StrCat("is missing", fp8 ? ", as is its other name, with '_inv'" : ""));
  } else if (!scales) {
    Refuse(name, absl::StrCat("has shape ", DescribeShape(found), ", but config.json implies ",
                              absl::StrJoin(implied, " or ")));
  }
  const std::optional<safetensors::Tensor> values = Read(name, found);
  if (!values) return {};
  scales->dtype = *values->dtype.AsDType();
  scales->data = values->data.data();
  tiles_of_[name] = absl::StrCat(scales->tile_rows, " ", scales->tile_columns);

  if (may_have_zeros && (Has(zero_name) || !may_lack_zeros)) {
    const auto zeros =
        Read(zero_name, Stacked(count, CeilDiv(rows, 8), scales->per_row), ElementType::Int32());
    if (zeros) scales->zero_points = zeros->data.data();
  }
  // Activations are never rounded to the checkpoint's format, so they need no scales.
  const std::string module =
      tensor.ends_with(".weight") ? std::string(absl::StripSuffix(tensor, "weight")) : tensor + "_";
  for (const char* unused : {"input_scale", "input_zero_point", "output_scale", "output_zero_point",
                             "activation_scale"}) {
    if (Has(module + unused)) Ignore(module + unused);
  }
  return *scales;
}

}  // namespace rondo
