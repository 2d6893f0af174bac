// Attention with an online softmax, one page of keys at a time.
//
// Each lane of a vector is one query, and no operation crosses lanes. So a query meets the same
// operations in the same order whichever queries lie beside it, and that is why slicing, batching
// and drafting change no bit. Keys and values are broadcast, so neither needs to be transposed.
#include "kernels/cpu/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/cpu/vectors.h"
#include "kernels/gates.h"
#include "kernels/round_up.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cc"
#include "hwy/foreach_target.h"  // Compiles this file again for each instruction set.
// The rest of Highway must follow it.
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

#ifndef RONDO_CPU_ATTENTION_SHARED
#define RONDO_CPU_ATTENTION_SHARED
namespace rondo::cpu {
namespace {

// The queries of a part: enough to repay converting each page to fp32, and few enough to share a
// prefill among many cores.
constexpr int kPartQueries = 64;

enum class Half { kKeys, kValues };

// Where a head's key or value of one position lies. Those of the page's later positions follow it.
std::byte* RowInCache(const AttentionRun& run, Half half, int head, int64_t position) {
  const AttentionSpec& spec = run.stage.attention.spec;
  const int64_t block = (half == Half::kKeys || spec.latent_dim > 0 ? 0 : spec.key_heads) + head;
  return run.cache + static_cast<int64_t>(run.pages[position / kPageTokens - run.first_page]) +
         (block * kPageTokens + position % kPageTokens) * spec.head_dim * SizeOf(run.rows.dtype);
}

}  // namespace
}  // namespace rondo::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace rondo::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
constexpr int kMaxLanes = 16;
using Floats = hn::CappedTag<float, kMaxLanes>;
using Vector = hn::Vec<Floats>;

// Independent sums in flight, which hides the latency of a multiply-add.
constexpr int kSums = 8;
static_assert(kPageTokens % kSums == 0 && kAttentionDimMultiple % kSums == 0 &&
              kLatentDimMultiple % kSums == 0);

// One vector of queries. Its arrays of floats are [head_dim, lanes].
struct Queries {
  float* values;
  float* outputs;                        // Not yet divided by `total`.
  std::array<float, kMaxLanes> largest;  // Score so far.
  std::array<float, kMaxLanes> total;    // Of the weights, each relative to the largest.
  // The range of positions that each query sees, inclusive. Both are non-decreasing across lanes.
  std::array<int32_t, kMaxLanes> first;
  std::array<int32_t, kMaxLanes> last;
};

// A page of one key head, in fp32. Rows that no query of the part sees may hold anything.
struct PageOfKeys {
  int position;  // Of row 0.
  float* keys;
  float* values;
};

// For i < kSums, and each k from `begin` to `end` in turn:
//
//   sums[i] = choose(k, sums[i] + scalars[i * i_step + k * k_step] * vectors[k], sums[i])
template <typename Choose>
HWY_INLINE void AddProducts(const float* scalars, ptrdiff_t i_step, ptrdiff_t k_step,
                            const float* vectors, int begin, int end, float* sums, Choose choose) {
  const Floats tag;
  const size_t lanes = hn::Lanes(tag);
  // A pack, since vectors of a scalable size cannot form an array.
  const auto accumulate = [&](auto... sum) HWY_ATTR {
    for (int k = begin; k < end; ++k) {
      const Vector vector = hn::LoadU(tag, vectors + k * lanes);
      const float* column = scalars + k * k_step;
      ptrdiff_t i = 0;
      ((sum = choose(k, hn::MulAdd(hn::Set(tag, column[i++ * i_step]), vector, sum), sum)), ...);
    }
    size_t i = 0;
    (hn::StoreU(sum, tag, sums + i++ * lanes), ...);
  };
  const auto at = [&](size_t i) HWY_ATTR { return hn::LoadU(tag, sums + i * lanes); };
  static_assert(kSums == 8);
  accumulate(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7));
}

// Highway's Exp turns NaN into 0, which would hide a key that is not finite.
HWY_INLINE Vector ExpOrNan(Vector x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(Floats(), x));
}

void AttendToPage(const AttentionSpec& spec, const PageOfKeys& page, Queries& queries) {
  const Floats tag;
  const hn::RebindToSigned<Floats> integers;
  const ptrdiff_t lanes = hn::Lanes(tag);
  const ptrdiff_t dim = spec.head_dim;
  const int begin = std::max(queries.first[0] - page.position, 0);
  const int end = std::min(queries.last[lanes - 1] + 1 - page.position, kPageTokens);
  if (begin >= end) return;

  const auto always = [](int, Vector chosen, Vector) HWY_ATTR { return chosen; };
  const auto if_seen = [&](int row, Vector chosen, Vector otherwise) HWY_ATTR {
    const auto position = hn::Set(integers, page.position + row);
    const auto seen = hn::And(hn::Ge(position, hn::LoadU(integers, queries.first.data())),
                              hn::Le(position, hn::LoadU(integers, queries.last.data())));
    return hn::IfThenElse(hn::RebindMask(tag, seen), chosen, otherwise);
  };

  HWY_ALIGN float scores[kPageTokens * hn::MaxLanes(tag)] = {};
  for (int row = begin / kSums * kSums; row < end; row += kSums) {
    AddProducts(page.keys + row * dim, dim, 1, queries.values, 0, spec.head_dim,
                scores + row * lanes, always);
  }

  const Vector was_largest = hn::LoadU(tag, queries.largest.data());
  Vector largest = was_largest;
  for (int row = begin; row < end; ++row) {
    const Vector score = hn::Mul(hn::Load(tag, scores + row * lanes), hn::Set(tag, spec.scale));
    hn::Store(score, tag, scores + row * lanes);
    largest = if_seen(row, hn::Max(largest, score), largest);
  }
  hn::StoreU(largest, tag, queries.largest.data());

  // Exactly 1 for a query that sees none of this page.
  const Vector rescale = hn::IfThenElse(hn::Eq(largest, was_largest), hn::Set(tag, 1),
                                        ExpOrNan(hn::Sub(was_largest, largest)));
  float* const weights = scores;
  Vector of_page = hn::Zero(tag);
  for (int row = begin; row < end; ++row) {
    const Vector weight = ExpOrNan(hn::Sub(hn::Load(tag, scores + row * lanes), largest));
    hn::Store(weight, tag, weights + row * lanes);
    of_page = if_seen(row, hn::Add(of_page, weight), of_page);
  }
  // A page is summed apart and then added, so that errors grow with the pages and not the tokens.
  const auto merge = [&](float* sum, Vector addend) HWY_ATTR {
    hn::StoreU(hn::MulAdd(hn::LoadU(tag, sum), rescale, addend), tag, sum);
  };
  merge(queries.total.data(), of_page);

  const bool all_seen = queries.first[lanes - 1] <= page.position + begin &&
                        queries.last[0] >= page.position + end - 1;
  for (int channel = 0; channel < spec.value_dim(); channel += kSums) {
    HWY_ALIGN float sums[kSums * hn::MaxLanes(tag)] = {};
    if (all_seen) {
      AddProducts(page.values + channel, 1, dim, weights, begin, end, sums, always);
    } else {
      AddProducts(page.values + channel, 1, dim, weights, begin, end, sums, if_seen);
    }
    for (int i = 0; i < kSums; ++i) {
      merge(queries.outputs + (channel + i) * lanes, hn::Load(tag, sums + i * lanes));
    }
  }
}

// A part's queries go by token, and within a token by head.
class Part {
 public:
  Part(const AttentionRun& run, int part, std::vector<float>& scratch)
      : run_(run),
        spec_(run.stage.attention.spec),
        group_(spec_.query_heads / spec_.key_heads),
        key_head_(part % spec_.key_heads),
        first_query_(int64_t{part / spec_.key_heads} * kPartQueries),
        count_(std::min<int64_t>(kPartQueries, int64_t{run.num_tokens} * group_ - first_query_)),
        vectors_(CeilDiv(count_, lanes_)) {
    const ptrdiff_t page_floats = ptrdiff_t{kPageTokens} * spec_.head_dim;
    const ptrdiff_t vector_floats = ptrdiff_t{lanes_} * spec_.head_dim;
    scratch.assign(2 * (page_floats + vectors_.size() * vector_floats), 0);
    page_ = {.keys = scratch.data(), .values = scratch.data() + page_floats};
    float* next = page_.values + page_floats;
    for (Queries& queries : vectors_) {
      queries.values = next;
      queries.outputs = next + vector_floats;
      queries.largest.fill(std::numeric_limits<float>::lowest());
      next += 2 * vector_floats;
    }
  }

  void Run() {
    ReadQueries();
    const int end = vectors_.back().last[lanes_ - 1] + 1;
    for (int position = vectors_.front().first[0]; position < end;) {
      const int row = position % kPageTokens;
      const int rows = std::min(kPageTokens - row, end - position);
      const auto widen = [&](Half half, float* to) {
        const size_t dim = spec_.head_dim;
        Widen(run_.rows.dtype, RowInCache(run_, half, key_head_, position),
              {to + row * dim, rows * dim});
      };
      widen(Half::kKeys, page_.keys);
      widen(Half::kValues, page_.values);
      page_.position = position - row;
      for (Queries& queries : vectors_) AttendToPage(spec_, page_, queries);
      position += rows;
    }
    WriteOutputs();
  }

 private:
  int64_t TokenOf(int query) const { return (first_query_ + query) / group_; }

  Columns ColumnsOf(int query, int first_of_all_heads, int dim) const {
    const int head = key_head_ * group_ + static_cast<int>((first_query_ + query) % group_);
    return {first_of_all_heads + head * dim, dim};
  }

  void ReadQueries() {
    for (int i = 0; i < std::ssize(vectors_) * lanes_; ++i) {
      const int query = std::min(i, count_ - 1);  // Spare lanes repeat the last one.
      Queries& queries = vectors_[i / lanes_];
      const int lane = i % lanes_;
      const auto position = static_cast<int32_t>(run_.position + TokenOf(query));
      queries.first[lane] = spec_.window == 0 ? 0 : std::max(position - spec_.window + 1, 0);
      queries.last[lane] = position;
      const std::vector<float> values =
          run_.rows.Read(TokenOf(query), 1, ColumnsOf(query, run_.stage.query, spec_.head_dim));
      for (int c = 0; c < spec_.head_dim; ++c) queries.values[c * lanes_ + lane] = values[c];
    }
  }

  void WriteOutputs() const {
    const int dim = spec_.value_dim();
    std::vector<float> output(dim);
    for (int query = 0; query < count_; ++query) {
      const Queries& queries = vectors_[query / lanes_];
      const int lane = query % lanes_;
      for (int c = 0; c < dim; ++c) {
        output[c] = queries.outputs[c * lanes_ + lane] / queries.total[lane];
      }
      if (run_.stage.gate) {
        const std::vector<float> gate =
            run_.rows.Read(TokenOf(query), 1, ColumnsOf(query, *run_.stage.gate, dim));
        for (int c = 0; c < dim; ++c) output[c] *= Sigmoid(gate[c]);
      }
      run_.rows.Write(TokenOf(query), ColumnsOf(query, run_.stage.out.first, dim), output);
    }
  }

  const AttentionRun& run_;
  const AttentionSpec& spec_;
  const int lanes_ = hn::Lanes(Floats());
  const int group_;
  const int key_head_;
  const int64_t first_query_;
  const int count_;
  std::vector<Queries> vectors_;
  PageOfKeys page_ = {};
};

void AttendPart(const AttentionRun& run, int part, std::vector<float>& scratch) {
  Part(run, part, scratch).Run();
}

}  // namespace
}  // namespace rondo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo::cpu {
namespace {

// Applies the rotary embedding of one position to every head.
void Rotate(const Rotary& rotary, int64_t position, size_t head_dim, std::span<float> heads) {
  const size_t half = rotary.frequencies.size();
  for (size_t j = 0; j < half; ++j) {
    const float angle = static_cast<float>(position) * rotary.frequencies[j];
    const float cos = std::cos(angle) * rotary.scale;
    const float sin = std::sin(angle) * rotary.scale;
    for (size_t i = j; i < heads.size(); i += head_dim) {
      const float a = heads[i];
      const float b = heads[i + half];
      heads[i] = a * cos - b * sin;
      heads[i + half] = b * cos + a * sin;
    }
  }
}

}  // namespace

void StoreToken(const AttentionRun& run, int token) {
  const Attention& attention = run.stage.attention;
  const AttentionSpec& spec = attention.spec;
  const int64_t position = run.position + token;
  const auto prepare = [&](int first, int heads, std::span<const float> norm) {
    const Columns columns = {first, heads * spec.head_dim};
    std::vector<float> values = run.rows.Read(token, 1, columns);
    for (size_t at = 0; !norm.empty() && at < values.size(); at += norm.size()) {
      RmsNorm(std::span(values).subspan(at, norm.size()), norm, attention.epsilon);
    }
    Rotate(attention.rotary, position, spec.head_dim, values);
    run.rows.Write(token, columns, values);
  };
  prepare(run.stage.query, spec.query_heads, attention.query_norm);
  prepare(run.stage.key, spec.key_heads, attention.key_norm);

  const int64_t bytes = spec.head_dim * SizeOf(run.rows.dtype);
  for (int head = 0; head < spec.key_heads; ++head) {
    std::memcpy(RowInCache(run, Half::kKeys, head, position),
                run.rows.At(token, run.stage.key) + head * bytes, bytes);
    if (spec.latent_dim > 0) continue;
    std::memcpy(RowInCache(run, Half::kValues, head, position),
                run.rows.At(token, run.stage.value) + head * bytes, bytes);
  }
}

int NumParts(const AttentionRun& run) {
  const AttentionSpec& spec = run.stage.attention.spec;
  const int64_t queries = int64_t{run.num_tokens} * (spec.query_heads / spec.key_heads);
  return static_cast<int>(CeilDiv(queries, kPartQueries)) * spec.key_heads;
}

void AttendPart(const AttentionRun& run, int part, std::vector<float>& scratch) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(AttendPart)(run, part, scratch);
}

}  // namespace rondo::cpu
#endif
