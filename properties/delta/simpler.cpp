// The steps by which a case of the delta rule shrinks.
#include <bit>

#include "properties/delta/edits.hpp"
#include "properties/delta/operation.hpp"

namespace attnfuzz::delta {
namespace {

using Edit = std::function<void(Case&)>;

class Steps {
 public:
  Steps(const Case& c, const Contract& contract) : case_(c), last_(c.calls.back()), contract_(contract) {}

  std::vector<Edit> list() {
    remove_calls();
    // Each try may cost a compilation, so this one tries to do without most features at once.
    in_all([optional = kDeltaFeatures - contract_.always](Call& call) {
      constexpr Features kKept{Feature::initial_state, Feature::final_state, Feature::several_requests,
                               Feature::packed};
      for (const Feature feature : (optional - kKept - kPoolFeatures).members()) drop_feature(call, feature);
    });
    for (std::size_t n = 0; n < case_.calls.size(); ++n) reduce_sequences(n);
    for (const Feature feature : features_used(case_).members())
      in_all([feature](Call& call) { drop_feature(call, feature); });
    reduce_heads();
    for (std::size_t n = 0; n < case_.calls.size(); ++n) simplify_sequences(n);
    simplify_values();
    simplify_placement();
    return std::move(edits_);
  }

 private:
  /// The calls of a case pass states on only while they have one model, so most edits change them all.
  void in_all(const std::function<void(Call&)>& edit) {
    edits_.emplace_back([edit](Case& c) { std::ranges::for_each(c.calls, edit); });
  }
  void in_one(std::size_t call, const std::function<void(Call&)>& edit) {
    edits_.emplace_back([call, edit](Case& c) { edit(c.calls[call]); });
  }

  void remove_calls() {
    const auto count = std::ssize(case_.calls);
    for (std::int64_t n = 0; n < count && count > 1; ++n)
      edits_.emplace_back([n](Case& c) { c.calls = {c.calls[n]}; });
    for (std::int64_t n = count - 1; n >= 0 && count > 2; --n)
      edits_.emplace_back([n](Case& c) { c.calls.erase(c.calls.begin() + n); });
  }

  void reduce_sequences(std::size_t n) {
    const Call& call = case_.calls[n];
    const auto count = static_cast<int>(call.sequences.size());
    const bool is_uniform = count > kMostApart && call.tokens() == std::int64_t{count} * call.longest() &&
                            call.sequences.back().accepted == call.sequences.front().accepted;
    // Launch limits are powers of two, so a large batch tries only those and the counts just past them.
    for (int kept = 1; kept < count;
         kept = kept < 4 || std::has_single_bit(static_cast<unsigned>(kept)) ? kept + 1 : 2 * (kept - 1)) {
      in_one(n, [kept](Call& own) { own.sequences.resize(kept); });
      if (!is_uniform)
        in_one(n,
               [kept](Call& own) { own.sequences.erase(own.sequences.begin(), own.sequences.end() - kept); });
    }
    if (count > 4 && !is_uniform) in_one(n, [](Call& own) { own.sequences.pop_back(); });
    if (count > 4 && !is_uniform) in_one(n, [](Call& own) { own.sequences.erase(own.sequences.begin()); });
    for (int i = 1; i + 1 < count && count <= kMostApart; ++i)
      in_one(n, [i](Call& own) { own.sequences.erase(own.sequences.begin() + i); });
    for (const int length : shorter_than(call.longest())) {
      in_one(n, [length](Call& own) {
        for (Sequence& sequence : own.sequences) sequence.len = std::min(sequence.len, length);
      });
    }
  }

  /// Kernels change their path at the ends of chunks, so the lengths next to those come first.
  static std::vector<int> shorter_than(int length) {
    std::vector<int> lengths;
    for (const int edge : {1, 2, 3, 16, 17, 32, 33, 64, 65, 128, 129}) {
      if (edge < length) lengths.push_back(edge);
    }
    for (int step = length / 2; step > 0; step /= 2) lengths.push_back(length - step);
    return lengths;
  }

  void reduce_heads() {
    const Heads heads = last_.model.heads;
    const auto set = [&](Heads wanted) { in_all([wanted](Call& call) { call.model.heads = wanted; }); };
    for (int step = heads.qk - 1; step > 0; step /= 2)
      set({heads.qk - step, (heads.qk - step) * heads.group(), heads.k_size, heads.v_size});
    for (int group = 1; group < heads.group(); group *= 2)
      set({heads.qk, heads.qk * group, heads.k_size, heads.v_size});
    // A head of a few columns shows too little to tell causes apart.
    for (const int wanted : {16, 24, 32, 48, 64, 96, 128}) {
      const int size = contract_.head_dims.nearest(wanted);
      const int k_size = std::min(size, heads.k_size);
      const int v_size = std::min(size, heads.v_size);
      set({heads.qk, heads.v, k_size, v_size});
      if (heads.k_size == heads.v_size) continue;
      set({heads.qk, heads.v, k_size, heads.v_size});
      set({heads.qk, heads.v, heads.k_size, v_size});
    }
    in_all([](Call& call) { call.model.dtype = Dtype::bf16; });
  }

  void simplify_sequences(std::size_t n) {
    const Call& call = case_.calls[n];
    for (std::size_t i = 0; i < call.sequences.size() && call.sequences.size() <= kMostApart; ++i) {
      const Sequence& sequence = call.sequences[i];
      for (const int length : shorter_than(call.sequences.size() > 1 ? sequence.len : 0))
        in_one(n, [i, length](Call& own) { own.sequences[i].len = length; });
      in_one(n, [i](Call& own) { own.sequences[i].is_new = false; });
      for (int accepted = 1; accepted < sequence.accepted; ++accepted)
        in_one(n, [i, accepted](Call& own) { own.sequences[i].accepted = accepted; });
    }
    if (case_.calls.size() > 1) return;
    in_one(n, [](Call& own) {
      int id = 0;
      for (Sequence& sequence : own.sequences) {
        sequence.id = id++;
        sequence.start = 0;
      }
    });
    if (!call.pool) return;
    in_one(n, renumber_slots);
    for (int width = 1; width < call.pool->drafts; ++width) {
      in_one(n, [width](Call& own) {
        own.pool->drafts = width;
        for (Sequence& sequence : own.sequences) sequence.slots.resize(width);
      });
    }
  }

  void simplify_values() {
    const auto restore = [&](auto member) {
      in_all([member](Call& call) { call.values.*member = Values{}.*member; });
    };
    in_all([](Call& call) { call.values = {.seed = call.values.seed}; });
    std::apply([&](auto... member) { (restore(member), ...); },
               std::tuple{&Values::filler, &Values::zero_rows, &Values::short_rows, &Values::gain,
                          &Values::likeness, &Values::betas, &Values::gates, &Values::decay, &Values::keys});
    for (std::uint32_t seed = 0; seed < std::min(last_.values.seed, 3U); ++seed)
      in_all([seed](Call& call) { call.values.seed = seed; });
  }

  void simplify_placement() {
    for (const Tensor tensor : every<Tensor>()) {
      in_all([tensor](Call& call) { call.layout(tensor) = {}; });
      in_all([tensor](Call& call) { call.layout(tensor).offset = 0; });
      for (const Axis axis : {Axis::batch, Axis::token, Axis::head, Axis::column})
        in_all([tensor, axis](Call& call) { call.layout(tensor).pad[axis] = 0; });
    }
    in_all([](Call& call) { call.guard = Guard::after; });
  }

  /// Only so many sequences are edited one by one.
  static constexpr int kMostApart = 12;

  const Case& case_;
  const Call& last_;
  const Contract& contract_;
  std::vector<Edit> edits_;
};

}  // namespace

std::vector<Edit> simpler_cases(const Case& c, const Contract& contract) { return Steps(c, contract).list(); }

void remove_feature(Case& c, Feature feature, const Contract& /*contract*/) {
  for (Call& call : c.calls) drop_feature(call, feature);
}

}  // namespace attnfuzz::delta
