#include "server/backend/state_layout.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <variant>

#include "kernels/low_rank.h"
#include "kernels/page.h"
#include "kernels/round_up.h"
#include "kernels/slot.h"

namespace rondo {

StateLayout::StateLayout(const Program& program) {
  if (const Network* network = NetworkOf(program)) {
    page_dtype_ = network->dtype;
    for (const Stage& stage : network->stages) {
      if (const auto* recur = std::get_if<Recur>(&stage)) {
        AddRecurrence(recur->name, recur->op.spec);
      } else if (const auto* convolve = std::get_if<Convolve>(&stage)) {
        AddWindow(convolve->name, convolve->taps - 1, convolve->in.count);
      } else if (const auto* attend = std::get_if<Attend>(&stage)) {
        AddKvCache(attend->name, attend->attention.spec);
      }
    }
    if (network->vocabulary) AddWindow("last_hidden", 1, network->output.count);
    ring_.offset = TakeFloats(ring_.bytes() / SizeOf(DType::kFp32)) * SizeOf(DType::kFp32);
  } else {
    AddRecurrence("state", std::get<Operator>(program).spec);
  }
  std::ranges::stable_sort(parts_, {}, &Part::kind);
}

int64_t StateLayout::TakeFloats(int64_t floats) {
  constexpr int64_t kAlignment = kSlotAlignment / sizeof(float);
  return std::exchange(slot_floats_, RoundUp(slot_floats_ + floats, kAlignment));
}

void StateLayout::AddRecurrence(const std::string& name, const OperatorSpec& spec) {
  const SlotLayout slot = SlotLayoutOf(spec);
  const int64_t offset = TakeFloats(slot.end);
  recurrences_.push_back({name, spec, offset});
  const auto add_base_state = [&](const char* suffix, Shape shape, int64_t array, int64_t pitch) {
    parts_.push_back({.kind = Part::Kind::kBaseState,
                      .name = name + suffix,
                      .shape = std::move(shape),
                      .offset = offset + array,
                      .pitch = pitch});
  };
  add_base_state("", StateShape(spec), 0, slot.pitch);
  if (const std::optional<CarryShapes> carry = CarryShapesOf(spec)) {
    add_base_state(".last_keys", carry->keys, slot.last_keys, slot.pitch);
    add_base_state(".last_values", carry->values, slot.last_values, spec.value_dim);
    add_base_state(".angles", carry->angles, slot.angles, spec.angles);
  }

  // Each array of the journal is [heads, ring, step].
  const auto add_entries = [&](const char* suffix, Shape shape, int64_t array, int64_t step) {
    parts_.push_back({.kind = Part::Kind::kJournalEntry,
                      .name = name + suffix,
                      .shape = std::move(shape),
                      .offset = offset + array,
                      .pitch = slot.ring * step,
                      .step = step,
                      .journal_steps = slot.ring});
  };
  if (HasVectorState(spec.family)) {
    return add_entries(".draft_states", {spec.width}, slot.updates, spec.width);
  }
  if (ErasesAndAdds(spec.family)) {
    const int step = low_rank::Rwkv7EntryFloats(slot.pitch, spec.value_dim);
    int64_t array = slot.keys;
    for (const char* suffix : {".draft_keys", ".draft_rates", ".draft_decays"}) {
      add_entries(suffix, {spec.value_heads, spec.key_dim}, array, step);
      array += slot.pitch;
    }
    return add_entries(".draft_values", {spec.value_heads, spec.value_dim}, array, step);
  }
  add_entries(".draft_keys", {slot.entry_keys, spec.key_dim}, slot.keys, slot.pitch);
  add_entries(".draft_decays", {spec.value_heads, slot.decay_columns}, slot.decays,
              slot.decay_pitch);
  add_entries(".draft_updates", {spec.value_heads, spec.value_dim}, slot.updates, spec.value_dim);
}

void StateLayout::AddWindow(const std::string& name, int length, int columns) {
  const int64_t offset = TakeFloats(int64_t{length + kJournalSteps} * columns);
  windows_.push_back({name, length, columns, offset});
  parts_.push_back({.kind = Part::Kind::kWindow,
                    .name = name,
                    .shape = {length, columns},
                    .offset = offset,
                    .pitch = columns,
                    .step = columns});
  parts_.push_back({.kind = Part::Kind::kDraftRow,
                    .name = name + ".draft_rows",
                    .shape = {columns},
                    .offset = offset + int64_t{length} * columns,
                    .pitch = columns,
                    .step = columns});
}

void StateLayout::AddKvCache(const std::string& name, const AttentionSpec& spec) {
  static_assert(int64_t{2} * kPageTokens * kLatentDimMultiple % kSlotAlignment == 0,
                "needs no padding");
  int64_t& page_bytes = spec.window == 0 ? page_bytes_ : ring_.page_bytes;
  const int64_t offset = page_bytes;
  page_bytes += int64_t{spec.cached_heads()} * kPageTokens * spec.head_dim * SizeOf(page_dtype_);
  kv_caches_.push_back({name, spec, offset});
  if (spec.window == 0) return;

  ring_.window_pages = std::max(ring_.window_pages, PagesFor(spec.window));
  parts_.push_back({.kind = Part::Kind::kRing,
                    .name = name,
                    .shape = {spec.window, spec.cached_heads(), spec.head_dim},
                    .offset = offset});
  parts_.push_back({.kind = Part::Kind::kRingDraft,
                    .name = name + ".draft_rows",
                    .shape = {spec.cached_heads(), spec.head_dim},
                    .offset = offset});
}

std::vector<StateTensor> StateLayout::Tensors(int draft_tokens) const {
  std::vector<StateTensor> tensors;
  for (const Part& part : parts_) {
    if (part.per_draft_token() && draft_tokens == 0) break;
    Shape& shape = tensors.emplace_back(part.name, part.shape, part.in_ring()).shape;
    if (part.per_draft_token()) shape.insert(shape.begin(), draft_tokens);
  }
  return tensors;
}

int64_t StateLayout::CanonicalBytes(int draft_tokens) const {
  int64_t floats = 0;
  for (const Part& part : parts_) floats += NumElements(part.shape) * part.Repeats(draft_tokens);
  return floats * SizeOf(DType::kFp32);
}

std::vector<StateCopy> StateLayout::Copies(int draft_tokens, const Segment& before) const {
  std::vector<StateCopy> copies;
  int64_t in_state = 0;
  for (const Part& part : parts_) {
    const int64_t floats = NumElements(part.shape);
    const int tokens = part.Repeats(draft_tokens);
    if (part.in_ring()) {
      in_state += floats * tokens;
      continue;
    }
    for (int token = 0; token < tokens; ++token) {
      const int index =
          part.kind == Part::Kind::kJournalEntry
              ? (before.journal_start + before.journal_length + token) % part.journal_steps
              : before.journal_length + token;
      copies.push_back({.in_slot = part.offset + index * part.step,
                        .in_state = std::exchange(in_state, in_state + floats),
                        .rows = floats / part.shape.back(),
                        .columns = part.shape.back(),
                        .pitch = part.pitch,
                        .is_base_state = part.kind == Part::Kind::kBaseState});
    }
  }
  return copies;
}

std::vector<RingCopy> StateLayout::RingCopies(int draft_tokens, Slot slot, int64_t position) const {
  const int64_t before_draft = position - draft_tokens;
  std::vector<RingCopy> copies;
  int64_t in_state = 0;
  for (const Part& part : parts_) {
    const bool draft = part.per_draft_token();
    if (draft && draft_tokens == 0) break;
    if (part.in_ring()) {
      const int64_t tokens = draft ? draft_tokens : part.shape.front();
      copies.push_back({{.ring = ring_,
                         .slot = slot,
                         .dtype = page_dtype_,
                         .layer_offset = part.offset,
                         .heads = static_cast<int>(part.shape.end()[-2]),
                         .head_dim = static_cast<int>(part.shape.back()),
                         .first_position = draft ? before_draft : before_draft - tokens,
                         .tokens = tokens},
                        in_state});
    }
    in_state += NumElements(part.shape) * part.Repeats(draft_tokens);
  }
  return copies;
}

}  // namespace rondo
