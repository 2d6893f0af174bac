#include "server/backend/slot_map.h"

#include <utility>
#include <variant>

#include "kernels/round_up.h"
#include "kernels/slot.h"

namespace rondo {

SlotMap SlotMapOf(const Program& program) {
  constexpr int64_t kAlignment = kSlotAlignment / sizeof(float);
  SlotMap map;
  const auto take = [&](int64_t floats) {
    return std::exchange(map.size, RoundUp(map.size + floats, kAlignment));
  };
  const auto add_recurrence = [&](const std::string& name, const OperatorSpec& spec) {
    map.recurrences.push_back({name, spec, take(SlotLayoutOf(spec).end)});
  };
  const auto add_window = [&](const std::string& name, int length, int columns) {
    const int64_t rows = length + (HasDrafts(program) ? kMaxDecodeTokens : 0);
    map.windows.push_back({name, length, columns, take(rows * columns)});
  };

  const Network* network = NetworkOf(program);
  if (network == nullptr) {
    add_recurrence("state", std::get<Operator>(program).spec);
    return map;
  }
  for (const Stage& stage : network->stages) {
    if (const auto* recur = std::get_if<Recur>(&stage)) add_recurrence(recur->name, recur->op.spec);
    if (const auto* convolve = std::get_if<Convolve>(&stage)) {
      add_window(convolve->name, convolve->taps - 1, convolve->in.count);
    }
  }
  if (network->vocabulary) add_window("last_hidden", 1, network->output.count);
  return map;
}

std::vector<StatePiece> StatePieces(const SlotMap& map, int draft_tokens, const Segment& before) {
  std::vector<StatePiece> pieces;
  int64_t in_state = 0;
  bool as_stored = false;
  const auto add = [&](int64_t in_slot, int64_t rows, int64_t columns, int64_t pitch) {
    pieces.push_back({in_slot, in_state, rows, columns, pitch, as_stored});
    in_state += rows * columns;
  };

  for (const auto& [name, spec, offset] : map.recurrences) {
    const SlotLayout layout = SlotLayoutOf(spec);
    add(offset, layout.rows, layout.columns, layout.pitch);
  }
  as_stored = true;
  for (const auto& [name, length, columns, offset] : map.windows) {
    add(offset + int64_t{before.window_start} * columns, length, columns, columns);
  }
  if (draft_tokens == 0) return pieces;

  for (const auto& [name, spec, offset] : map.recurrences) {
    const SlotLayout layout = SlotLayoutOf(spec);
    // A part of the journal is [heads, ring, pitch].
    const auto add_entries = [&](int64_t part, int heads, int columns, int64_t pitch) {
      for (int token = 0; token < draft_tokens; ++token) {
        const int entry = (before.journal_start + before.journal_length + token) % layout.ring;
        add(offset + part + entry * pitch, heads, columns, layout.ring * pitch);
      }
    };
    if (spec.family == Family::kDiagonal) {
      add_entries(layout.updates, 1, spec.width, spec.width);
      continue;
    }
    const bool by_channel = HasChannelDecay(spec.family);
    add_entries(layout.keys, spec.key_heads, spec.key_dim, layout.pitch);
    add_entries(layout.decays, spec.value_heads, by_channel ? spec.key_dim : 1,
                by_channel ? layout.pitch : 1);
    add_entries(layout.updates, spec.value_heads, spec.value_dim, spec.value_dim);
  }
  for (const auto& [name, length, columns, offset] : map.windows) {
    add(offset + int64_t{before.window_start + length} * columns, draft_tokens, columns, columns);
  }
  return pieces;
}

}  // namespace rondo
