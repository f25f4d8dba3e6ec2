// The mistakes that a hypothesis can assume. docs/reference/causes.md lists them by name.
#include <fmt/format.h>

#include <numbers>
#include <utility>

#include "oracle/attention/causes/hypothesis.hpp"
#include "support/words.hpp"

namespace attnfuzz::oracle {
namespace {

std::string keys(double count) { return counted(std::llround(std::abs(count)), "key"); }
std::string moved(double by) { return fmt::format("{} too {}", keys(by), by > 0 ? "late" : "early"); }

void move_edges(Edges& edges, std::int64_t by) {
  edges = {edges.first + by, edges.last + by, edges.in_chunk};
}
void temper_at(const Site& site, RowRule& rule, std::int64_t own) {
  rule.temperature = temperature_factor(site.semantics.options, own);
}

std::string window_text(const char* side, double window, int stated) {
  if (stated < 0) return fmt::format("there is a {}window of {}", side, window);
  if (window == stated) return fmt::format("the {}window is {}", side, stated);
  return fmt::format("the {}window is {} too {} ({}, not {})", side, keys(window - stated),
                     window > stated ? "wide" : "narrow", window, stated);
}

class Table {
 public:
  explicit Table(const Evidence& call)
      : semantics_(call.problem.semantics), options_(semantics_.options), heads_(semantics_.heads) {
    for (const RequestInputs& request : call.problem.requests) {
      alibi_ = alibi_ || !request.slopes.empty();
      if (request.bias.data != nullptr) dense_mask_ = !call.has_tree;
    }
    several_ = call.problem.requests.size() > 1;
    add_alignment();
    add_edges();
    add_trees_and_chunks(call.has_tree);
    add_scales();
    add_positions();
    add_lengths();
    add_slopes_and_sinks();
    add_heads_and_masks();
    add_orders();
    if (std::any_of(call.outputs.begin(), call.outputs.end(),
                    [](const auto& one) { return one.lse.data != nullptr; }))
      add_lse();
    for (const OtherInputs& other : call.other_inputs) {
      faults.push_back({other.name, Aspect::inputs, other.text});
      faults.back().other_inputs = static_cast<int>(&other - call.other_inputs.data());
    }
    for (FaultModel& step : arithmetic_faults(call.problem.semantics, call.problem.requests))
      faults.push_back(std::move(step));
  }

  std::vector<FaultModel> faults;

 private:
  void add(bool applies, FaultModel fault) {
    if (applies) faults.push_back(std::move(fault));
  }
  void whole(bool applies, const char* name, Aspect aspect, std::string text,
             std::function<void(Semantics&)> change) {
    add(applies, {name, aspect, std::move(text), std::move(change)});
  }
  void by_row(bool applies, const char* name, Aspect aspect, std::string text,
              std::function<void(const Site&, RowRule&)> change) {
    add(applies, {name, aspect, std::move(text), {}, {}, std::move(change)});
  }

  bool windowed() const {
    return options_.window_left >= 0 || (!options_.causal && options_.window_right >= 0);
  }
  bool masked() const { return options_.causal || windowed(); }
  bool capped() const { return options_.softcap > 0; }
  bool tempered() const { return options_.temperature_len > 0; }
  bool positional() const { return alibi_ || tempered(); }
  bool top_left() const { return options_.alignment == Alignment::top_left; }

  void add_alignment() {
    whole(options_.causal, "no_causal", Aspect::right_edge, "the causal mask is missing",
          [](Semantics& s) { s.options.causal = false; });
    whole(!options_.causal, "causal", Aspect::right_edge, "there is a causal mask",
          [](Semantics& s) { s.options.causal = true; });
    whole(windowed(), "no_window", Aspect::left_edge, "the window is left out",
          [](Semantics& s) { s.options.window_left = s.options.window_right = -1; });
    whole(!options_.causal && options_.window_left != options_.window_right, "windows_swapped",
          Aspect::left_edge, "the left and right windows are swapped",
          [](Semantics& s) { std::swap(s.options.window_left, s.options.window_right); });
    // This is offered even without a mask, since together with "causal" it gives PyTorch's is_causal.
    whole(!top_left(), "top_left", Aspect::alignment,
          "rows are aligned top-left: row i stands at key i, as under PyTorch's is_causal",
          [](Semantics& s) { s.options.alignment = Alignment::top_left; });
    whole(top_left(), "bottom_right", Aspect::alignment,
          "rows are aligned bottom-right: row i stands at key kv_len - q_len + i",
          [](Semantics& s) { s.options.alignment = Alignment::bottom_right; });
  }

  void add_edges() {
    const int left = options_.window_left;
    const int right = options_.causal ? 0 : options_.window_right;
    // A window that is paired with this shift overwrites its edge, so each parameter can be fitted alone.
    add(options_.causal || (left >= 0 && right >= 0),
        {.name = "mask_shift",
         .aspect = Aspect::mask_position,
         .on_edges = [](const Site& site, Edges& edges) { move_edges(edges, site.steps()); },
         .number = Number::edge,
         .describe =
             [](double by) {
               return fmt::format("the mask is shifted by {:+}: it ends {}", by, moved(by));
             }});
    add(true, {.name = "window_left",
               .aspect = Aspect::left_edge,
               .on_edges =
                   [](const Site& site, Edges& edges) {
                     edges.first = site.own() - std::max(site.meant.window_left, 0) - site.steps();
                   },
               .number = Number::window,
               .describe = [=](double window) { return window_text("", window, left); },
               .origin = std::max<double>(left, 0),
               .least = left < 0 ? 0.0 : -1.0 - left});
    add(!options_.causal || left >= 0,
        {.name = "window_right",
         .aspect = Aspect::right_edge,
         .on_edges =
             [](const Site& site, Edges& edges) {
               const Options& options = site.meant;
               edges.last =
                   site.own() + (options.causal ? 0 : std::max(options.window_right, 0)) + site.steps();
             },
         .number = Number::edge,
         .describe =
             [=, causal = options_.causal](double window) {
               return causal ? "the causal mask ends " + moved(window) : window_text("right ", window, right);
             },
         .origin = std::max<double>(right, 0),
         .least = right < 0 ? 1 : -kInfinity});
    add(masked() && positional() && !top_left(),
        {.name = "mask_top_left",
         .aspect = Aspect::alignment,
         .text = "only the mask is aligned top-left",
         .on_edges = [](const Site& site, Edges& edges) { move_edges(edges, site.id.row - site.own()); }});
  }

  void add_trees_and_chunks(bool has_tree) {
    add(has_tree,
        {.name = "no_tree",
         .aspect = Aspect::dense_mask,
         .text = "the tree is left out, and each node sees all before it, as in a chain",
         .on_edges = [](const Site& site, Edges& edges) { edges.last = std::min(edges.last, site.own()); },
         .on_rule = [](const Site&, RowRule& rule) { rule.bias_gain = 0; }});
    add(has_tree, {.name = "no_tree_or_causal",
                   .aspect = Aspect::dense_mask,
                   .text = "the tree is left out, and each node sees all others",
                   .on_call = [](Semantics& s) { s.options.causal = false; },
                   .on_rule = [](const Site&, RowRule& rule) { rule.bias_gain = 0; }});
    const int chunk = options_.chunk;
    whole(chunk != 0, "no_chunk", Aspect::chunk, "the chunks are left out",
          [](Semantics& s) { s.options.chunk = 0; });
    add(chunk != 0,
        {.name = "chunk_as_window",
         .aspect = Aspect::chunk,
         .text = fmt::format("the chunk slides with each row, as a window of {} keys does", chunk),
         .on_edges = [=](const Site& site, Edges& edges) {
           edges = {std::max(edges.first, site.own() - (chunk - 1)), edges.last};
         }});
    add(chunk != 0, {.name = "chunk_at_row",
                     .aspect = Aspect::chunk,
                     .text = "the chunk uses the row's index in its request as the position",
                     .on_edges = [](const Site& site, Edges& edges) { edges.in_chunk = site.id.row; }});
    add(chunk != 0,
        {.name = "chunk_shift",
         .aspect = Aspect::chunk,
         .on_edges = [](const Site& site, Edges& edges) { edges.in_chunk = site.own() + site.steps(); },
         .number = Number::position,
         .describe =
             [](double by) {
               return fmt::format("the chunk uses each row's position shifted by {:+}", by);
             }});
  }

  /// With a single request these two faults look the same, and with a single row so does a right window. They
  /// are applied after every fault that shifts the mask, because a shift must not move a length limit.
  void add_lengths() {
    add(true, {.name = "last_keys_lost",
               .aspect = Aspect::right_edge,
               .on_edges =
                   [](const Site& site, Edges& edges) {
                     edges.last = std::min(edges.last, site.request().kv_len - 1 + site.steps());
                   },
               .number = Number::edge,
               .describe = [](double lost) { return "every request loses its last " + keys(lost); },
               .unit = -1,
               .is_length = true});
    add(true, {.name = "key_limit",
               .aspect = Aspect::right_edge,
               .on_edges = [](const Site& site,
                              Edges& edges) { edges.last = std::min(edges.last, site.steps() - 1); },
               .number = Number::edge,
               .describe = [](double kept) { return "no request is read past its first " + keys(kept); },
               .least = 1,
               .is_length = true});
  }

  void add_scales() {
    const double stated = scale_of(semantics_);
    const auto named = [&](const char* name, const char* text, double (*scale)(double, double)) {
      const double value = scale(stated, heads_.qk_size);
      by_row(value != stated, name, Aspect::scale,
             fmt::format("{} ({:.6g}, not {:.6g})", text, value, stated),
             [=](const Site& site, RowRule& rule) {
               const double descale = double{rule.descale.q} * rule.descale.k;
               rule.scale = scale(rule.scale / descale, site.semantics.heads.qk_size) * descale;
             });
    };
    named("default_scale", "the scale is the default one",
          [](double, double size) { return 1 / std::sqrt(size); });
    if (have_same_sizes(heads_, kMlaHeads) || have_same_sizes(heads_, kAbsorbedHeads)) {
      named("scale_of_v_size", "the scale is computed from V's head size",
            [](double, double size) { return 1 / std::sqrt(size - (kMlaHeads.qk_size - kMlaHeads.v_size)); });
    }
    named("no_scale", "the scale is left out", [](double, double) { return 1.0; });
    named("scale_twice", "the scale is applied twice", [](double scale, double) { return scale * scale; });
    named("scale_negated", "the scale is negated", [](double scale, double) { return -scale; });
    named("scale_lacks_log2e", "the scale lacks the log2(e) that exp2 needs",
          [](double scale, double) { return scale * std::numbers::ln2; });
    named("scale_has_log2e", "the scale has an extra factor of log2(e)",
          [](double scale, double) { return scale * std::numbers::log2e; });
    add(true, {.name = "scale",
               .aspect = Aspect::scale,
               .on_rule = [](const Site& site,
                             RowRule& rule) { rule.scale = (rule.scale != 0 ? rule.scale : 1) * site.value; },
               .number = Number::factor,
               .describe =
                   [=](double scale) {
                     return fmt::format("the scale is about {:.5g}, not {:.6g}", scale, stated);
                   },
               .unit = stated != 0 ? stated : 1});
  }

  void add_positions() {
    const auto shifted = [&](bool applies, const char* name, Aspect aspect, const char* what, bool edges,
                             std::function<void(const Site&, RowRule&)> change) {
      add(applies, {.name = name,
                    .aspect = aspect,
                    .on_edges =
                        [=](const Site& site, Edges& of_row) {
                          if (!edges) return;
                          move_edges(of_row, site.steps());
                          if (of_row.in_chunk) *of_row.in_chunk += site.steps();
                        },
                    .on_rule = std::move(change),
                    .number = Number::position,
                    .describe =
                        [=](double by) {
                          return fmt::format("{} uses each row's position shifted by {:+}", what, by);
                        }});
    };
    shifted(positional() && (masked() || (alibi_ && tempered())), "position_shift", Aspect::mask_position,
            "every option", true, [](const Site& site, RowRule& rule) {
              temper_at(site, rule, site.own() + site.steps());
              rule.alibi_position += site.steps();
            });
    whole(tempered(), "no_temperature", Aspect::temperature, "the temperature is left out",
          [](Semantics& s) { s.options.temperature_len = 0; });
    by_row(tempered(), "temperature_at_kv_len", Aspect::temperature_position,
           "the temperature uses kv_len as the position",
           [](const Site& site, RowRule& rule) { temper_at(site, rule, site.request().kv_len); });
    by_row(tempered() && !top_left(), "temperature_at_row", Aspect::temperature_position,
           "the temperature uses the row's index in its request as the position",
           [](const Site& site, RowRule& rule) { temper_at(site, rule, site.id.row); });
    by_row(tempered() && several_, "temperature_at_packed_row", Aspect::temperature_position,
           "the temperature uses the row's index in the packed batch as the position",
           [](const Site& site, RowRule& rule) { temper_at(site, rule, site.packed_row); });
    shifted(tempered(), "temperature_shift", Aspect::temperature_position, "the temperature", false,
            [](const Site& site, RowRule& rule) { temper_at(site, rule, site.own() + site.steps()); });
    by_row(tempered(), "temperature_inverted", Aspect::temperature,
           "scores are divided by the temperature's factor",
           [](const Site&, RowRule& rule) { rule.temperature = 1 / rule.temperature; });
    by_row(alibi_ && !top_left(), "alibi_at_row", Aspect::alibi_position,
           "ALiBi uses the row's index in its request as the position",
           [](const Site& site, RowRule& rule) { rule.alibi_position = site.id.row; });
    by_row(alibi_ && !options_.causal, "alibi_signed", Aspect::alibi_position,
           "ALiBi uses a signed distance, which favours later keys",
           [](const Site&, RowRule& rule) { rule.alibi_signed = true; });
    shifted(alibi_, "alibi_shift", Aspect::alibi_position, "ALiBi", false,
            [](const Site& site, RowRule& rule) { rule.alibi_position = site.own() + site.steps(); });
  }

  void add_slopes_and_sinks() {
    const auto slope = [&](bool applies, const char* name, const char* text, float (*of)(const Site&)) {
      by_row(alibi_ && applies, name, Aspect::alibi_slope, text, [=](const Site& site, RowRule& rule) {
        if (!site.request().slopes.empty()) rule.slope = of(site);
      });
    };
    slope(true, "no_alibi", "ALiBi is left out", [](const Site&) { return 0.0F; });
    slope(true, "alibi_negated", "ALiBi has the wrong sign",
          [](const Site& s) { return -s.request().slopes[s.id.head]; });
    slope(heads_.q > 1, "slopes_reversed", "the ALiBi slopes are in reverse order",
          [](const Site& s) { return s.request().slopes[s.semantics.heads.q - 1 - s.id.head]; });
    slope(heads_.group() > 1, "slope_of_kv_head", "the ALiBi slope is looked up by KV head",
          [](const Site& s) { return s.request().slopes[s.id.head / s.semantics.heads.group()]; });
    slope(several_, "slopes_of_first_request", "every request uses the first request's ALiBi slopes",
          [](const Site& s) { return s.requests[0].slopes.empty() ? 0 : s.requests[0].slopes[s.id.head]; });

    const bool sinks = !options_.sinks.empty();
    whole(sinks, "no_sinks", Aspect::sinks, "the sinks are left out",
          [](Semantics& s) { s.options.sinks.clear(); });
    whole(sinks && heads_.q > 1, "sinks_reversed", Aspect::sinks, "the sinks are in reverse order",
          [](Semantics& s) { std::reverse(s.options.sinks.begin(), s.options.sinks.end()); });
    const auto sink = [&](bool applies, const char* name, const char* text,
                          double (*of)(const Site&, const RowRule&)) {
      by_row(sinks && applies, name, Aspect::sinks, text, [=](const Site& site, RowRule& rule) {
        if (rule.sink != -kInfinity) rule.sink = of(site, rule);
      });
    };
    sink(true, "sinks_negated", "the sinks have the wrong sign",
         [](const Site&, const RowRule& r) { return -r.sink; });
    sink(heads_.group() > 1, "sink_of_kv_head", "the sink is looked up by KV head",
         [](const Site& s, const RowRule& r) -> double { return s.semantics.options.sinks[r.kv_head]; });
    sink(true, "sinks_scaled", "the sinks are multiplied by the scale",
         [](const Site&, const RowRule& r) { return r.sink * r.scale; });
    sink(true, "sinks_lack_log2e", "the sinks lack the log2(e) that exp2 needs",
         [](const Site&, const RowRule& r) { return r.sink * std::numbers::ln2; });
    sink(capped(), "sinks_capped", "the sinks go through the soft cap", [](const Site& s, const RowRule& r) {
      const double cap = s.semantics.options.softcap;
      return cap > 0 ? cap * std::tanh(r.sink / cap) : r.sink;
    });
  }

  void add_orders() {
    whole(capped(), "no_softcap", Aspect::cap, "the soft cap is left out",
          [](Semantics& s) { s.options.softcap = 0; });
    by_row(alibi_, "alibi_before_scale", Aspect::alibi_order, "ALiBi is multiplied by the scale",
           [](const Site&, RowRule& rule) { rule.slope *= rule.scale; });
    by_row(alibi_ && capped(), "alibi_before_cap", Aspect::alibi_order, "ALiBi comes before the soft cap",
           [](const Site&, RowRule& rule) { std::swap(rule.slope, rule.slope_before_cap); });
    by_row(alibi_ && tempered(), "alibi_before_temperature", Aspect::alibi_order,
           "ALiBi comes before the temperature",
           [](const Site&, RowRule& rule) { rule.slope *= rule.temperature; });
    by_row(tempered() && capped(), "temperature_before_cap", Aspect::temperature,
           "the temperature comes before the soft cap",
           [](const Site&, RowRule& rule) { rule.scale *= std::exchange(rule.temperature, 1); });
    by_row(capped(), "cap_before_scale", Aspect::cap, "the soft cap comes before the scale",
           [](const Site&, RowRule& rule) {
             rule.temperature *= std::abs(rule.scale);
             rule.scale = std::copysign(1, rule.scale);
           });
  }

  void add_heads_and_masks() {
    by_row(heads_.kv > 1 && heads_.group() > 1, "kv_head_modulo", Aspect::kv_head,
           fmt::format("query head h uses KV head h mod {}, not h / {}", heads_.kv, heads_.group()),
           [](const Site& site, RowRule& rule) { rule.kv_head = site.id.head % site.semantics.heads.kv; });
    by_row(heads_.kv > 1, "kv_head_first", Aspect::kv_head, "every query head uses KV head 0",
           [](const Site&, RowRule& rule) { rule.kv_head = 0; });
    by_row(heads_.kv > 1 && heads_.group() > 1 && heads_.kv != heads_.group(), "kv_head_divided",
           Aspect::kv_head,
           fmt::format("query head h uses KV head h / {}, not h / {}", heads_.kv, heads_.group()),
           [](const Site& site, RowRule& rule) {
             const int kv = site.semantics.heads.kv;
             rule.kv_head = site.id.head / kv % kv;
           });
    by_row(dense_mask_, "no_dense_mask", Aspect::dense_mask, "the dense mask is left out",
           [](const Site&, RowRule& rule) { rule.bias_gain = 0; });
    by_row(dense_mask_, "dense_mask_inverted", Aspect::dense_mask,
           "the dense mask is inverted: it shows the keys that it should hide",
           [](const Site&, RowRule& rule) { rule.bias_inverted = true; });
    by_row(dense_mask_, "dense_mask_before_scale", Aspect::dense_mask,
           "the dense mask is multiplied by the scale",
           [](const Site&, RowRule& rule) { rule.bias_gain *= rule.scale; });
    by_row(dense_mask_, "dense_mask_lacks_log2e", Aspect::dense_mask,
           "the dense mask lacks the log2(e) that exp2 needs",
           [](const Site&, RowRule& rule) { rule.bias_gain *= std::numbers::ln2; });
    by_row(dense_mask_ && heads_.q > 1, "dense_mask_of_first_head", Aspect::dense_mask,
           "every head uses the first head's dense mask",
           [](const Site&, RowRule& rule) { rule.bias_head = 0; });
  }

  void add_lse() {
    const Conventions& stated = semantics_.conventions;
    const LseBase base = stated.lse_base == LseBase::e ? LseBase::two : LseBase::e;
    whole(true, base == LseBase::two ? "lse_base_2" : "lse_base_e", Aspect::lse_base,
          fmt::format("the log-sum-exp is in base {}", name_of(base)),
          [=](Semantics& s) { s.conventions.lse_base = base; });
    const EmptyLse empty =
        stated.empty_lse == EmptyLse::plus_infinity ? EmptyLse::minus_infinity : EmptyLse::plus_infinity;
    whole(true, "empty_lse", Aspect::empty_lse,
          fmt::format("the log-sum-exp of a row without keys is {}", name_of(empty)),
          [=](Semantics& s) { s.conventions.empty_lse = empty; });
    for (const AlibiShift shift : every<AlibiShift>()) {
      constexpr std::array kTimes{"0", "the position", "kv_len - q_len", "the row's index",
                                  "the position, unless there is a left window"};
      // FlashAttention-2's convention is named only where it differs from `position`.
      const bool differs = options_.causal
                               ? options_.window_left >= 0 && stated.alibi_shift == AlibiShift::position
                               : options_.window_left < 0 && options_.window_right == 0;
      const bool applies = shift == AlibiShift::position_without_window ? differs : options_.causal;
      whole(alibi_ && applies && shift != stated.alibi_shift,
            fmt::format("lse_shift_{}", name_of(shift)).c_str(), Aspect::lse_shift,
            fmt::format("the log-sum-exp is shifted by the ALiBi slope times {}",
                        kTimes.at(static_cast<std::size_t>(shift))),
            [=](Semantics& s) { s.conventions.alibi_shift = shift; });
    }
    add(true, {.name = "lse_offset",
               .aspect = Aspect::lse_shift,
               .on_rule = [](const Site& site, RowRule& rule) { rule.lse_shift += site.value; },
               .number = Number::offset,
               .describe =
                   [](double by) {
                     return fmt::format("the log-sum-exp is shifted by about {:+.5g} in base e", by);
                   }});
  }

  const Semantics& semantics_;
  const Options& options_;
  const Heads& heads_;
  bool alibi_ = false;
  bool dense_mask_ = false;
  bool several_ = false;
};

}  // namespace

std::vector<FaultModel> fault_models_for(const Evidence& call) { return Table(call).faults; }

}  // namespace attnfuzz::oracle
