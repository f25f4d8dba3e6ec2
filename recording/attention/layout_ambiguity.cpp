#include "recording/attention/layout_ambiguity.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "oracle/attention/evaluate.hpp"
#include "recording/attention/recording.hpp"

namespace attnfuzz::recording {
namespace {

constexpr std::int64_t kRows = 8;
/// Rounding leaves a misfit of about 1e-5.
constexpr double kClose = 1e-3;
/// One key too many leaves one of a few hundredths.
constexpr double kAlike = 0.1;
/// A missing mask leaves one of about a half.
constexpr double kUnrelated = 0.7;

/// The squared error over the squared sizes: 0 for the exact answer, and about 1 for an unrelated one.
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

/// For each output, on a few rows of the first requests.
std::vector<Misfits> misfits(Arrangement call, const Settings& settings) {
  std::size_t requests = 0;
  for (std::int64_t rows = 0; requests < call.lengths.q.size() && rows < 4 * kRows; ++requests)
    rows += call.lengths.q[requests].len;
  call.lengths.q.resize(requests);
  call.lengths.kv.resize(requests);
  const Recording recording(std::move(call), settings);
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

bool suits_better(const Misfit& rival, const Misfit& chosen) {
  return chosen.value() > kClose && rival.value() < kUnrelated * std::min(chosen.value(), 1.0);
}

/// All log-sum-exps are much alike, so only a far better fit tells.
bool suits_far_better(const Misfit& rival, const Misfit& chosen) {
  return rival.value() < 1e-3 * chosen.value();
}

[[noreturn]] void refuse(const Grid& chosen, const Grid& rival, const char* setting,
                         const std::string& output) {
  throw Error(
      fmt::format("{0} would usually be {1}, but the values of {2} suit {3} better; give {4} {5} or {4} {6} "
                  "for what the caller meant",
                  chosen.array.title(), layout_text(chosen.layout), excerpt(output),
                  layout_text(rival.layout), flag_of(setting), chosen.layout, rival.layout));
}

[[noreturn]] void refuse_rare(const Arrangement& chosen) {
  throw Error(fmt::format("{}; if the tensors are in another layout, give --layout {} --kv-layout {}",
                          chosen.why_not_usual, chosen.q.layout, chosen.k.layout));
}

}  // namespace

std::string layout_by_names_and_values(const std::vector<Arrangement>& all, const Settings& settings) {
  if (!settings.names_put_heads_first || !all.front().q.is_dense()) return "";
  std::string named = *settings.names_put_heads_first ? "bhsd" : "bshd";
  const auto rival = std::ranges::find_if(all, [&](const Arrangement& one) { return one.q.layout == named; });
  if (rival == all.begin() || rival == all.end()) return "";
  const auto suits = [](const Misfits& other, const Misfits& own) {
    return suits_better(other.out, own.out);
  };
  if (std::ranges::equal(misfits(*rival, settings), misfits(all.front(), settings), suits)) return named;
  // A paged call is tied to no library by its names, and one row for each request leaves little doubt.
  if (!settings.names_are_telling || rival->paged || all.front().q.token.size == 1) return "";
  const Grid& chosen = all.front().q;
  throw Error(fmt::format(
      "the shape of {0} suggests {1}, but the names of the options imply {2}; give --layout {3} or --layout "
      "{4}",
      chosen.array.title(), layout_text(chosen.layout), layout_text(named), chosen.layout, named));
}

void rule_out_guess(const std::vector<Arrangement>& all, const Settings& settings) {
  const Arrangement& chosen = all.front();
  const bool heads_first = is_among(chosen.q.layout, "bhsd htd");
  const std::optional<bool> named = settings.names_put_heads_first;
  // Packed tensors have a usual layout, and dense ones have two.
  const bool suits_names = named ? *named == heads_first : !chosen.q.is_dense() && !heads_first;
  if (!chosen.why_not_usual.empty() && !(suits_names && chosen.q.layout == "htd")) refuse_rare(chosen);
  for (const Arrangement& rival : all) {
    if (suits_names || rival.q.layout == chosen.q.layout || rival.q.layout == "sbhd") continue;
    throw Error(fmt::format("{} can be {} or {}; give --layout {} or --layout {}", chosen.q.array.title(),
                            layout_text(chosen.q.layout), layout_text(rival.q.layout), chosen.q.layout,
                            rival.q.layout));
  }
}

void rule_out_rivals(const std::vector<Arrangement>& all, const Settings& settings) {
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
    for (const Arrangement& rival : std::span(all).subspan(1)) {
      if (own[i].out.value() <= kClose) break;
      if (!suits_better(misfits(rival, settings)[i].out, own[i].out)) continue;
      if (rival.q.layout != chosen.q.layout) refuse(chosen.q, rival.q, "layout", name);
      refuse(chosen.k, rival.k, "kv_layout", name);
    }
    if (!has_choice(grids)) continue;
    Arrangement turned = chosen;
    std::ranges::reverse(turned.outputs[i].out);
    std::ranges::reverse(turned.outputs[i].lse);
    const Misfits other = misfits(std::move(turned), settings)[i];
    if (suits_better(other.out, own[i].out)) refuse(grids.out.front(), grids.out.back(), "out_layout", name);
    if (grids.lse.size() > 1 && suits_far_better(other.lse, own[i].lse))
      refuse(grids.lse.front(), grids.lse.back(), "lse_layout", grids.lse.front().array.name);
  }
}

void rule_out_parting(const Arrangement& chosen, const Arrangement& rival, const std::string& axis,
                      const Settings& settings) {
  if (chosen.outputs.empty())
    throw Error(fmt::format("cannot tell what parts K from V; give --fused-kv {} or --fused-kv heads", axis));
  const std::vector<Misfits> own = misfits(chosen, settings);
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (own[i].out.value() <= kClose || !suits_better(misfits(rival, settings)[i].out, own[i].out)) continue;
    throw Error(fmt::format(
        "K and V would usually lie along axis {0}, but the values of {1} suit alternating heads better; give "
        "--fused-kv {0} or --fused-kv heads for what the caller meant",
        axis, excerpt(chosen.outputs[i].out.front().array.name)));
  }
}

}  // namespace attnfuzz::recording
