#include "recording/attention/recording.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "oracle/attention/geometry.hpp"
#include "problem/attention/describe.hpp"
#include "problem/attention/features_used.hpp"
#include "problem/attention/option_features.hpp"
#include "problem/attention/shapes.hpp"
#include "problem/attention/validate.hpp"
#include "recording/attention/layout_ambiguity.hpp"
#include "recording/attention/mask.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

using oracle::RowRange;

/// If at least this many log-sum-exps all fit a 16-bit type, they were almost certainly rounded to it.
constexpr std::int64_t kEnoughToInferType = 16;

void add_row(std::int64_t request, std::int64_t row, std::vector<RowRange>& rows) {
  if (rows.empty() || rows.back().request != request || rows.back().end != row)
    rows.push_back({request, row, row});
  ++rows.back().end;
}

std::int64_t count_of(const std::vector<RowRange>& rows) {
  std::int64_t count = 0;
  for (const RowRange& range : rows) count += range.end - range.begin;
  return count;
}

Alignment choose_alignment(const Settings& settings, Arrangement& call) {
  const Options& options = settings.options;
  if (settings.alignment_stated) return options.alignment;
  // PyTorch also accepts tensors of three axes, with the heads first.
  const bool dense = (call.q.is_dense() && call.k.is_dense()) || call.q.layout == "htd";
  const bool top_left = (dense || settings.prefers_top_left) && !settings.top_left_key.empty() && !call.tree;
  const bool positions_matter =
      options.causal || !(features_used(options) & kPositionalFeatures).empty() || !call.slopes.empty();
  const bool square = std::ranges::equal(call.lengths.q, call.lengths.kv, {}, &Place::len, &Place::len);
  if (positions_matter && !square && top_left) {
    add_note(call.notes, "{} is taken as PyTorch and JAX mean it, with rows aligned top-left (--alignment)",
             settings.top_left_key);
  } else if (positions_matter && !square && (dense || !settings.top_left_key.empty())) {
    call.notes.emplace_back(
        "rows are aligned bottom-right, as in FlashAttention; for PyTorch's is_causal, give --alignment "
        "top_left");
  }
  return top_left && !square ? Alignment::top_left : Alignment::bottom_right;
}

/// Libraries use either infinity for the log-sum-exp of a row without keys. The first such row shows which
/// one this kernel uses, and the other rows must agree.
std::optional<EmptyLse> empty_lse_of(const RecordedOutput& output,
                                     std::span<const oracle::RequestInputs> requests) {
  for (std::size_t b = 0; b < requests.size(); ++b) {
    for (std::int64_t row = 0; row < requests[b].q_len; ++row) {
      const float lse = output.views[b].lse.at(row, 0, 0);
      if (!std::isinf(lse)) continue;
      if (oracle::visible(output.semantics.options, requests[b], row).size() <= 0 ||
          heads_masked_out(output.semantics, requests[b], row) > 0)
        return lse > 0 ? EmptyLse::plus_infinity : EmptyLse::minus_infinity;
    }
  }
  return std::nullopt;
}

/// An MLA model scales by the head size that it was trained with, not by the one that its kernel receives.
void note_default_scale(const Heads& heads, Arrangement& call) {
  const bool absorbed = call.v_in_k || have_same_sizes(heads, kAbsorbedHeads);
  if (!absorbed && !have_same_sizes(heads, kMlaHeads) && call.q.further_columns.empty()) return;
  add_note(call.notes,
           "the scale is not stated, so it is taken as 1/sqrt({}); DeepSeek's models pass 1/sqrt(192){}, "
           "times a factor for YaRN (--scale)",
           heads.qk_size, absorbed ? " also when absorbed" : "");
}

}  // namespace

Recording Recording::read(const Archive& archive, const Flags& flags, std::optional<std::int64_t> sample) {
  Notes notes;
  Settings settings = read_settings(archive, flags, notes);
  Arrangement call = choose_arrangement(archive, flags, settings, notes);
  call.notes.insert(call.notes.end(), notes.begin(), notes.end());
  return {std::move(call), settings, sample};
}

Recording::Recording(Arrangement call, Settings stated, std::optional<std::int64_t> sample)
    : call_(std::move(call)), settings_(std::move(stated)) {
  const Settings& settings = settings_;
  const auto size = [](const Extent& extent) { return static_cast<int>(extent.size); };
  const Heads heads{size(call_.q.head), size(call_.k.head), size(call_.q.column), size(call_.v.column)};
  semantics_ = {heads, settings.options, settings.conventions, settings.arithmetic};
  semantics_.options.sinks = call_.sinks;
  semantics_.options.alignment = choose_alignment(settings, call_);
  if (!settings.causal_stated && call_.masks.empty() && !call_.tree && !call_.lists)
    call_.notes.emplace_back(
        "the recording does not say whether the call is causal, so it is taken not to be (--causal)");
  if (!settings.options.scale) note_default_scale(heads, call_);
  if (call_.lists) gather(sample);

  types_ = recording::input_types(call_, settings, call_.notes);
  semantics_.out_dtype =
      settings.out_dtype.value_or(is_fp8(types_.q) ? settings.dtype.value_or(Dtype::bf16) : types_.q);
  settle_descales(types_, settings, call_);
  if (is_fp8(types_.q) && (settings.arithmetic.steps & kFp8Steps).empty()) {
    call_.notes.emplace_back(
        "the kernel is taken to widen FP8 before it multiplies; for one that multiplies in FP8, as "
        "FlashAttention-3 does, give --arithmetic fp8_weights,fp8_sums");
  }
  const auto q = views_of(call_.q, call_.lengths.q, types_.q, kept_);
  const auto bias = call_.tree ? tree_views(*call_.tree, call_.lengths, settings, semantics_.options.causal,
                                            kept_, call_.notes)
                               : bias_views(call_, settings, kept_, call_.notes);
  for (std::size_t b = 0; b < q.size(); ++b) {
    oracle::RequestInputs request{
        call_.lengths.q[b].len, call_.lengths.kv[b].len, q[b], {}, {}, call_.slopes, bias[b]};
    if (std::ssize(call_.slopes) > heads.q) request.slopes = request.slopes.subspan(b * heads.q, heads.q);
    const std::size_t own = sparse_ ? sparse_->origins[b].request : b;
    request.descales = {call_.descales[0].of(own), call_.descales[1].of(own), call_.descales[2].of(own)};
    requests_.push_back(request);
  }
  set_keys(call_.lengths.kv, requests_);
  if (call_.appended) {
    AppendedOutcome outcome = apply_appended(call_, settings, requests_, kept_, call_.notes);
    semantics_.is_q_rotated = outcome.is_q_rotated;
    wrong_cache_ = std::move(outcome.wrong_cache);
  }
  choose_rows(settings.masked_rows == MaskedRows::zero || call_.outputs.empty());
  for (const OutputGrids& grids : call_.outputs) add_output(grids);
}

void Recording::gather(std::optional<std::int64_t> sample) {
  Options& options = semantics_.options;
  GatheredRows rows = gather_rows(call_, settings_, options, sample, call_.notes);
  sparse_ = {call_, options, std::move(rows.origins), rows.do_masks_hide_keys};
  call_.lengths = std::move(rows.lengths);
  for (const Feature mask : {Feature::causal, Feature::top_left, Feature::window, Feature::chunk})
    turn_off(options, mask);
}

void Recording::set_keys(const Places& places, std::vector<oracle::RequestInputs>& requests) {
  ScaledV found;
  const auto read = [&](bool is_k) {
    if (call_.scaled.empty())
      return is_k ? views_of(call_.k, places, types_.k, kept_) : views_of(call_.v, places, types_.v, kept_);
    const std::vector<float>& descales = call_.descales[2].values;
    found = {};
    const ScaledGrid& grid = is_k ? call_.scaled.front() : call_.scaled.back();
    return grid.dequantised(places, settings_.scales_in_bf16.value_or(false),
                            descales.empty() ? 1 : std::ranges::min(descales), found, kept_,
                            grid.edit_for(call_.mistake, call_.scaled.front()));
  };
  const auto k = read(true);
  const auto v = call_.v_in_k ? k : read(false);
  if (!call_.scaled.empty() && !semantics_.scaled) semantics_.scaled = found;
  for (std::size_t b = 0; b < requests.size(); ++b) {
    requests[b].k = k[b];
    requests[b].v = v[b];
  }
}

void Recording::choose_rows(bool judges_all) {
  rows_.clear();
  masked_rows_ = 0;
  for (std::int64_t b = 0; b < std::ssize(requests_); ++b) {
    for (std::int64_t row = 0; row < requests_[b].q_len; ++row) {
      const int heads = judges_all ? 0 : heads_masked_out(semantics_, requests_[b], row);
      const bool partly = heads > 0 && heads < semantics_.heads.q && !settings_.masked_rows;
      judges_masked_rows_ = judges_masked_rows_ || partly;
      const bool pads = settings_.masked_rows == MaskedRows::padding && !judges_all &&
                        is_padding(semantics_, requests_[b], row);
      if ((heads > 0 && !partly) || pads) {
        ++masked_rows_;
      } else {
        add_row(b, row, rows_);
      }
    }
  }
  if (masked_rows_ == 0) return;
  if (masked_rows_ > count_of(rows_) && !settings_.masked_rows) {
    judges_masked_rows_ = true;
    return choose_rows(true);
  }
  add_note(call_.notes,
           "the mask hides every key of {}{}; libraries differ on such rows, so they are not judged "
           "(--masked-rows)",
           counted(masked_rows_, "row"),
           settings_.masked_rows == MaskedRows::padding ? ", or makes them padding" : "");
}

void Recording::add_output(const OutputGrids& grids) {
  const Grid& out = grids.out.front();
  const Places& rows = call_.lengths.q;
  RecordedOutput& output = outputs_.emplace_back(RecordedOutput{out.array.name, semantics_});
  try {
    output.semantics.out_dtype = output_type(out, rows, types_.q, settings_, output.notes);
  } catch (const WrongType& wrong) {
    // Among several outputs, the stated type may be meant for only some.
    if (call_.outputs.size() > 1) throw;
    output.wrong_type = wrong.what();
    const Dtype of_words = out.array.storage.is_raw_words() ? Dtype::bf16 : Dtype::fp32;
    output.semantics.out_dtype = out.array.storage.dtype_among(kWideDtypes).value_or(of_words);
  }
  for (const TensorView& view : views_of(out, rows, output.semantics.out_dtype, kept_))
    output.views.push_back({view});
  if (!grids.lse.empty()) add_lse(grids.lse.front(), out, output);
  if (output.has_lse && !semantics_.conventions.sinks_in_lse && !call_.sinks.empty()) {
    output.has_lse = false;
    for (oracle::RequestOutputs& views : output.views)
      output.statistics.push_back({std::exchange(views.lse, {})});
  }
  if (grids.max_logits.empty()) return;
  const Grid& largest = grids.max_logits.front();
  if (!largest.array.storage.is_wider_than_16_bits())
    throw Error(largest.array.name + " must be stored as fp32, not " + largest.array.storage.name());
  const std::vector<TensorView> views = views_of(largest, rows, Dtype::fp32, kept_);
  output.statistics.resize(views.size());
  for (std::size_t b = 0; b < views.size(); ++b) output.statistics[b].max_logits = views[b];
}

void Recording::add_lse(const Grid& lse, const Grid& out, RecordedOutput& output) {
  const Places& rows = call_.lengths.q;
  const Storage& stored = lse.array.storage;
  if (!stored.is_floating() && stored.bytes != 2)
    throw Error(lse.array.name + " must be stored as fp32, not " + stored.name());
  // JAX rounds the log-sum-exp to the output's type, and the bound does not allow for that.
  const Dtype type = output.semantics.out_dtype;
  const bool widened =
      type != Dtype::fp32 && out.array.storage.bytes > 2 && lse.array.count() >= kEnoughToInferType;
  if (stored.bytes == 2 || (widened && types_that_hold(lse, rows).has(type) && varies(lse, rows))) {
    return output.notes.push_back(
        lse.array.name + " has only 16 bits, and is not judged: the bound is for an fp32 log-sum-exp");
  }
  const std::vector<TensorView> views = views_of(lse, rows, Dtype::fp32, kept_);
  for (std::size_t b = 0; b < views.size(); ++b) output.views[b].lse = views[b];
  output.has_lse = true;
  if (settings_.empty_lse_stated) return;
  if (const auto sign = empty_lse_of(output, requests_)) {
    output.semantics.conventions.empty_lse = *sign;
    add_note(output.notes, "{} is {} for rows without keys, which is taken as its convention (--empty-lse)",
             lse.array.name, name_of(*sign));
  }
}

std::vector<RowRange> Recording::some_rows(std::int64_t count) const {
  const std::int64_t all = count_of(rows_);
  if (all <= count) return rows_;
  std::vector<RowRange> some;
  auto range = rows_.begin();
  std::int64_t before = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const double share = count == 1 ? 1 : static_cast<double>(i) / static_cast<double>(count - 1);
    const std::int64_t index = std::llround(share * static_cast<double>(all - 1));
    for (; index >= before + range->end - range->begin; ++range) before += range->end - range->begin;
    add_row(range->request, range->begin + index - before, some);
  }
  return some;
}

double Recording::work(const std::vector<RowRange>& rows) const {
  double pairs = 0;
  for (const RowRange& range : rows) {
    for (std::int64_t row = range.begin; row < range.end; ++row)
      pairs += std::max<double>(oracle::visible(semantics_.options, requests_[range.request], row).size(), 1);
  }
  return pairs * semantics_.heads.q * (semantics_.heads.qk_size + semantics_.heads.v_size);
}

Call Recording::outline() const {
  Call call{.dtype = types_.q,
            .heads = semantics_.heads,
            .options = sparse_ ? sparse_->options : semantics_.options};
  call.v_in_k = call_.v_in_k;
  if (const auto& lists = call_.lists) {
    call.lists = {.width = static_cast<int>(lists->entries.column.size), .block = lists->block};
    if (lists->lengths)
      call.lists->lengths = lists->lengths->token.size > 1 ? ListLengths::per_row : ListLengths::per_request;
  }
  if (!call_.scaled.empty()) call.scaled = {call_.scaled.front().rows().format()};
  call.append = call_.appended.has_value();
  if (call_.appended) call.rotary = call_.appended->rotary;
  if (is_fp8(types_.q)) call.dtype = (outputs_.empty() ? semantics_ : outputs_.front().semantics).out_dtype;
  if (is_fp8(types_.k) && types_.v == types_.k) {
    Fp8& fp8 = call.fp8.emplace(Fp8{types_.k, types_.q == types_.k});
    for (std::size_t i = 0; i < kDescales.size() && !requests_.empty(); ++i) {
      const std::span<const float> first = call_.descales.at(i).of(0);
      (fp8.*kDescales.at(i)).assign(first.begin(), first.end());
    }
  }
  const bool own_slopes = std::ssize(call_.slopes) > semantics_.heads.q;
  if (!own_slopes) call.slopes = call_.slopes;
  const Lengths& lengths = given().lengths;
  for (std::size_t b = 0; b < lengths.q.size(); ++b) {
    Request& added = call.requests.emplace_back(
        Request{.sequence = static_cast<int>(call.requests.size()),
                .q_len = static_cast<int>(lengths.q[b].len),
                .kv_len = static_cast<int>(std::min<std::int64_t>(lengths.kv[b].len, limits::kLength))});
    if (own_slopes) added.slopes.assign(requests_[b].slopes.begin(), requests_[b].slopes.end());
  }
  return call;
}

Features Recording::math_features() const {
  Features used = features_used(outline()) & kMathFeatures;
  used.set(Feature::tree, call_.tree.has_value());
  return used;
}

Features Recording::masks_in_lists() const {
  if (!sparse_ || !sparse_->do_masks_hide_keys) return {};
  return features_used(sparse_->options) - features_used(semantics_.options);
}

std::string Recording::describe(Mismatch mismatch) const {
  if (sparse_) {
    const GatheredRows::Origin& origin = sparse_->origins[mismatch.request];
    mismatch.request = origin.request;
    mismatch.row = origin.row;
  }
  return attnfuzz::describe(mismatch, outline(), false);
}

std::string Recording::describe(const RecordedOutput& output) const {
  const Call call = outline();
  std::string text = attnfuzz::describe(call);
  if (types_.q != dtype_of(call, Tensor::q)) text += fmt::format(", {} Q", name_of(types_.q));
  if (types_.k != dtype_of(call, Tensor::k) || types_.v != dtype_of(call, Tensor::v))
    text += fmt::format(", {} K, {} V", name_of(types_.k), name_of(types_.v));
  if (output.semantics.out_dtype != call.dtype)
    text += fmt::format(", {} output", name_of(output.semantics.out_dtype));
  if (call_.tree) text += ", tree mask";
  if (!call_.masks.empty()) text += ", explicit mask";
  if (call_.paged) text += fmt::format(", pages of {}", call_.k.token.size);
  const oracle::KeyStatistics given =
      output.statistics.empty() ? oracle::KeyStatistics{} : output.statistics.front();
  if (output.has_lse || given.lse.data != nullptr) text += ", with LSE";
  return given.max_logits.data != nullptr ? text + ", with max_logits" : text;
}

const std::vector<oracle::OtherInputs>& Recording::other_inputs() {
  if (!call_.paged || call_.lists || call_.appended || !other_inputs_.empty()) return other_inputs_;
  Places earlier = call_.lengths.kv;
  const auto add = [&](bool follow, const char* name, const char* text) {
    Places places = call_.lengths.kv;
    std::int64_t next = 0;
    for (Place& place : places) {
      if (!follow) next = 0;
      if (next + std::ssize(place.pages) > std::min<std::int64_t>(call_.k.outer.size, INT32_MAX)) return;
      std::iota(place.pages.begin(), place.pages.end(), static_cast<std::int32_t>(next));
      next += std::ssize(place.pages);
    }
    const auto same = [&](const Places& other) {
      return std::ranges::equal(places, other, {}, &Place::pages, &Place::pages);
    };
    if (same(call_.lengths.kv) || same(earlier)) return;
    earlier = places;
    set_keys(places, other_requests_.emplace_back(requests_));
    other_inputs_.push_back({name, text, other_requests_.back()});
  };
  add(false, "page_table_ignored",
      "the page table is ignored, and each request reads pages 0, 1, 2 and so on");
  add(true, "pages_in_order",
      "the page table is ignored, and the requests' pages are taken to follow each other");
  return other_inputs_;
}

}  // namespace attnfuzz::recording
