// The one description of a program's state: its tensors, and where each lies in a slot or a page.
// Slot and page sizes, the tensors of a snapshot and the copies of an export all follow from it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/attention.h"
#include "kernels/dtype.h"
#include "kernels/operator.h"
#include "kernels/segment.h"
#include "kernels/window_ring.h"
#include "server/backend/program.h"

namespace rondo {

// An fp32 tensor of a slot's canonical form, which is the same on every device.
struct StateTensor {
  std::string name;
  Shape shape;
  // It holds a sliding window's keys and values, which the slot keeps in the network's dtype.
  bool in_ring = false;
};

// A strided copy between a slot and its canonical form: `rows` runs of `columns` floats, which are
// `pitch` apart in the slot and dense in canonical form. Offsets count floats.
struct StateCopy {
  int64_t in_slot;
  int64_t in_state;
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  bool is_base_state;  // Of a recurrence. An export must first replay the journal onto it.
};

// A copy between a slot's sliding-window ring and its canonical form, which also converts the
// dtype.
struct RingCopy {
  RingTokens in_slot;
  int64_t in_state;  // In floats.
};

class StateLayout {
 public:
  // All recurrences of a slot keep their journals in step, so one Segment serves them all, each
  // with its own offset added to the pool's address.
  struct Recurrence {
    std::string name;
    OperatorSpec spec;
    int64_t offset;  // In floats, from the start of the slot.
  };

  // The inputs that a convolution keeps: a row of `columns` floats for each of the last `length`
  // tokens. See Segment::WindowShift. Attention's sliding windows are in ring() instead.
  struct Window {
    std::string name;
    int length;
    int columns;
    int64_t offset;  // In floats, from the start of the slot.
  };

  // An attention layer's keys and values: see kernels/page.h.
  struct KvCache {
    std::string name;
    AttentionSpec spec;
    // In bytes, from the start of each page. With a sliding window, those are the ring's pages.
    int64_t offset;
  };

  explicit StateLayout(const Program& program);

  // Each list is in the order of the stages. A language model's last window is its last output.
  const std::vector<Recurrence>& recurrences() const { return recurrences_; }
  const std::vector<Window>& windows() const { return windows_; }
  const std::vector<KvCache>& kv_caches() const { return kv_caches_; }
  const WindowRing& ring() const { return ring_; }

  int64_t slot_bytes() const { return slot_floats_ * SizeOf(DType::kFp32); }
  int64_t page_bytes() const { return page_bytes_; }  // 0 unless some layer has full attention.
  DType page_dtype() const { return page_dtype_; }

  // A slot's canonical tensors, in the order in which they lie end to end. With `draft_tokens`,
  // they hold the state before that many tokens which can still be taken back, and are followed by
  // tensors NAME.draft_* with what each of those tokens adds. A page's canonical form is the page.
  std::vector<StateTensor> Tensors(int draft_tokens = 0) const;
  int64_t CanonicalBytes(int draft_tokens = 0) const;

  // The copies that make up those tensors, for a slot from which `before` would read the state that
  // precedes the draft tokens.
  std::vector<StateCopy> Copies(int draft_tokens, const Segment& before) const;
  // Copies leaves out the layers with a sliding window. These are their copies, for a state of
  // `position` tokens, the draft's included.
  std::vector<RingCopy> RingCopies(int draft_tokens, Slot slot, int64_t position) const;

 private:
  // A canonical tensor, or for the last three kinds one draft token's part of it.
  struct Part {
    enum class Kind { kBaseState, kWindow, kRing, kJournalEntry, kDraftRow, kRingDraft };

    bool per_draft_token() const { return kind >= Kind::kJournalEntry; }
    bool in_ring() const { return kind == Kind::kRing || kind == Kind::kRingDraft; }
    // How often the part occurs in a state with so many draft tokens.
    int Repeats(int draft_tokens) const { return per_draft_token() ? draft_tokens : 1; }

    Kind kind;
    std::string name;
    Shape shape;
    int64_t offset;    // In floats from the start of the slot, or if in_ring(), KvCache::offset.
    int64_t pitch;     // Between its rows.
    int64_t step = 0;  // Between consecutive tokens.
    int journal_steps = 0;  // A journal wraps round after this many tokens.
  };

  int64_t TakeFloats(int64_t floats);
  void AddRecurrence(const std::string& name, const OperatorSpec& spec);
  void AddWindow(const std::string& name, int length, int columns);
  void AddKvCache(const std::string& name, const AttentionSpec& spec);

  std::vector<Recurrence> recurrences_;
  std::vector<Window> windows_;
  std::vector<KvCache> kv_caches_;
  WindowRing ring_;
  std::vector<Part> parts_;  // Ordered by kind.
  int64_t slot_floats_ = 0;
  int64_t page_bytes_ = 0;
  DType page_dtype_ = DType::kFp32;
};

// For callers that need just one fact of a layout.
inline int64_t SlotBytes(const Program& program) { return StateLayout(program).slot_bytes(); }
inline int64_t StateBytes(const Program& program, int draft_tokens = 0) {
  return StateLayout(program).CanonicalBytes(draft_tokens);
}

}  // namespace rondo
