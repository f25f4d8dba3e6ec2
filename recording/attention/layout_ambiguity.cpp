#include "recording/attention/layout_ambiguity.hpp"

#include <algorithm>
#include <cmath>

#include "oracle/attention/evaluate.hpp"
#include "recording/attention/recording.hpp"

namespace attnfuzz::recording {
namespace {

constexpr std::int64_t kRows = 8;
/// Rounding leaves a misfit of about 1e-5.
constexpr double kClose = 1e-3;
/// One extra key leaves a misfit of a few hundredths.
constexpr double kAlike = 0.1;
/// A missing mask leaves a misfit of about a half.
constexpr double kUnrelated = 0.7;

/// Squared errors divided by squared values: 0 for the exact answer, and about 1 for an unrelated one.
class Misfit {
 public:
  void add(double got, const oracle::Element& exact) {
    if (!std::isfinite(exact.bound) || !std::isfinite(exact.value)) return;
    if (!std::isfinite(got)) got = 0;
    error_ += (got - exact.value) * (got - exact.value);
    size_ += got * got + exact.value * exact.value;
  }
  double value() const { return size_ > 0 ? error_ / size_ : 1; }

 private:
  double error_ = 0;
  double size_ = 0;
};

struct Misfits {
  Misfit out;
  Misfit lse;
};

/// Measures the misfit of each output on a few rows of the first requests.
std::vector<Misfits> misfits(Arrangement call, Settings settings) {
  // Whether the cache holds the new keys depends on the layout, so it is no reason to refuse one here.
  if (call.appended && !settings.cache_state)
    settings.cache_state = call.scaled.empty() ? CacheState::before : CacheState::after;
  std::size_t requests = 0;
  for (std::int64_t rows = 0; requests < call.lengths.q.size() && rows < 4 * kRows; ++requests)
    rows += call.lengths.q[requests].len;
  call.lengths.q.resize(requests);
  call.lengths.kv.resize(requests);
  const Recording recording(std::move(call), std::move(settings), kRows);
  const std::vector<oracle::RowRange> rows = recording.some_rows(kRows);
  const std::vector<RecordedOutput>& outputs = recording.outputs();
  std::vector<Misfits> all(outputs.size());
  oracle::evaluate({outputs.front().semantics, recording.requests(), rows}, {}, [&](auto answers) {
    for (const oracle::RowAnswer& answer : answers) {
      const oracle::RowId& id = answer.id;
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        const oracle::RequestOutputs& got = outputs[i].views[id.request];
        for (int c = 0; c < std::ssize(answer.out); ++c)
          all[i].out.add(got.out.at(id.row, id.head, c), answer.out[c]);
        if (outputs[i].has_lse) all[i].lse.add(got.lse.at(id.row, id.head, 0), answer.lse);
      }
    }
  });
  return all;
}

bool suits_better(const Misfit& alternative, const Misfit& chosen) {
  return chosen.value() > kClose && alternative.value() < kUnrelated * std::min(chosen.value(), 1.0);
}

[[noreturn]] void refuse_layout(const Grid& chosen, const Grid& alternative, const char* setting,
                                const std::string& output) {
  reject("{} would usually be {}, but the values of {} fit {} better; give {} to say which the caller meant",
         chosen.array.title(), layout_text(chosen.layout), excerpt(output), layout_text(alternative.layout),
         layout_choices(setting, chosen, alternative));
}

[[noreturn]] void refuse_rare(const Arrangement& chosen) {
  reject("{}; if the tensors are in another layout, give --layout {} --kv-layout {}", chosen.why_not_usual,
         chosen.q.layout, chosen.k.layout);
}

/// Returns the dense layout that the names imply, if the shapes chose another but every output fits this one
/// much better. If the outputs do not, and the names rule out the choice made from the shapes, it throws an
/// Error that names the flag. Otherwise it returns an empty string.
std::string layout_by_names_and_values(const std::vector<Arrangement>& all, const Settings& settings) {
  if (!settings.names_put_heads_first || !all.front().q.is_dense()) return "";
  std::string named = *settings.names_put_heads_first ? "bhsd" : "bshd";
  const auto alternative =
      std::ranges::find_if(all, [&](const Arrangement& one) { return one.q.layout == named; });
  if (alternative == all.begin() || alternative == all.end()) return "";
  const auto suits = [](const Misfits& other, const Misfits& own) {
    return suits_better(other.out, own.out);
  };
  if (std::ranges::equal(misfits(*alternative, settings), misfits(all.front(), settings), suits))
    return named;
  // Names do not tie a paged call to one library, and the shapes of a decode leave little doubt.
  if (!settings.names_fix_layout || alternative->paged || all.front().q.token.size == 1) return "";
  const Grid& chosen = all.front().q;
  reject("the shape of {} suggests {}, but the names of the options imply {}; give {}", chosen.array.title(),
         layout_text(chosen.layout), layout_text(named), layout_choices("layout", chosen, alternative->q));
}

/// Without an output, values cannot reveal a wrong layout. So this throws an Error unless the first
/// arrangement is the only usual one, or the names agree with the shapes.
void rule_out_guess(const std::vector<Arrangement>& all, const Settings& settings) {
  const Arrangement& chosen = all.front();
  const bool heads_first = is_among(chosen.q.layout, "bhsd htd");
  const std::optional<bool> named = settings.names_put_heads_first;
  // Packed tensors have a usual layout, and dense ones have two.
  const bool suits_names = named ? *named == heads_first : !chosen.q.is_dense() && !heads_first;
  if (!chosen.why_not_usual.empty() && !(suits_names && chosen.q.layout == "htd")) refuse_rare(chosen);
  for (const Arrangement& alternative : all) {
    if (suits_names || alternative.q.layout == chosen.q.layout || alternative.q.layout == "sbhd") continue;
    reject_ambiguous_layout("layout", chosen.q, alternative.q);
  }
}

/// Throws an Error if an output is much closer to the exact answer under any arrangement but the first.
void rule_out_other_layouts(const std::vector<Arrangement>& all, const Settings& settings) {
  const Arrangement& chosen = all.front();
  const auto has_choice = [](const OutputGrids& grids) {
    return grids.out.size() > 1 || grids.lse.size() > 1;
  };
  if (all.size() == 1 && chosen.why_not_usual.empty() && std::ranges::none_of(chosen.outputs, has_choice))
    return;
  const std::vector<Misfits> own = misfits(chosen, settings);
  const auto bears_out = [](const Misfits& output) { return output.out.value() < kAlike; };
  if (!chosen.why_not_usual.empty() && std::ranges::none_of(own, bears_out)) refuse_rare(chosen);
  for (std::size_t i = 0; i < own.size(); ++i) {
    const OutputGrids& grids = chosen.outputs[i];
    const std::string& name = grids.out.front().array.name;
    for (const Arrangement& alternative : std::span(all).subspan(1)) {
      if (own[i].out.value() <= kClose) break;
      if (!suits_better(misfits(alternative, settings)[i].out, own[i].out)) continue;
      if (alternative.q.layout != chosen.q.layout) refuse_layout(chosen.q, alternative.q, "layout", name);
      refuse_layout(chosen.k, alternative.k, "kv_layout", name);
    }
    if (!has_choice(grids)) continue;
    Arrangement turned = chosen;
    std::ranges::reverse(turned.outputs[i].out);
    std::ranges::reverse(turned.outputs[i].lse);
    const Misfits other = misfits(std::move(turned), settings)[i];
    if (suits_better(other.out, own[i].out))
      refuse_layout(grids.out.front(), grids.out.back(), "out_layout", name);
    // The log-sum-exps of different rows are close to each other, so only a far better fit is evidence.
    if (grids.lse.size() > 1 && other.lse.value() < 1e-3 * own[i].lse.value())
      refuse_layout(grids.lse.front(), grids.lse.back(), "lse_layout", grids.lse.front().array.name);
  }
}

/// Throws an Error if a fused cache that was split along `axis` may hold alternating heads instead.
void rule_out_alternating_heads(const Archive& archive, const Flags& flags, const Arrangement& chosen,
                                const std::string& axis, Settings settings) {
  settings.fused_kv = "heads";
  Arrangement alternative;
  try {
    Notes discarded;
    alternative = arrangements(assign_roles(archive, flags, settings, discarded), settings).front();
  } catch (const Error&) {
    return;  // The shapes rule that out.
  }
  if (chosen.outputs.empty())
    reject("cannot tell what separates K from V; give --fused-kv {} or --fused-kv heads", axis);
  const std::vector<Misfits> own = misfits(chosen, settings);
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (own[i].out.value() <= kClose || !suits_better(misfits(alternative, settings)[i].out, own[i].out))
      continue;
    reject(
        "K and V would usually lie along axis {0}, but the values of {1} fit alternating heads better; give "
        "--fused-kv {0} or --fused-kv heads to say which the caller meant",
        axis, excerpt(chosen.outputs[i].out.front().array.name));
  }
}

}  // namespace

Arrangement choose_arrangement(const Archive& archive, const Flags& flags, Settings& settings, Notes& notes) {
  const TensorsByRole tensors = assign_roles(archive, flags, settings, notes);
  std::vector<Arrangement> all = arrangements(tensors, settings);
  rule_out_unused(tensors.unused, all.front());
  if (!tensors.ambiguous_kv_axis.empty())
    rule_out_alternating_heads(archive, flags, all.front(), tensors.ambiguous_kv_axis, settings);
  if (flags.inputs_only) {
    rule_out_guess(all, settings);
    return std::move(all.front());
  }
  if (const std::string named = layout_by_names_and_values(all, settings); !named.empty()) {
    settings.layout = named;
    all = arrangements(tensors, settings);
    add_note(notes, "the names and the output's values both give the layout {} (--layout)",
             layout_text(named));
  }
  rule_out_other_layouts(all, settings);
  return std::move(all.front());
}

}  // namespace attnfuzz::recording
