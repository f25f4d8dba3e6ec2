#include "recording/backward/recorded_backward.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "oracle/rounding.hpp"
#include "recording/attention/mask.hpp"
#include "support/saturating.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

using oracle::backward::Bounded;
using oracle::backward::Gradients;

void rule_out_serving(const Recording& forward) {
  const Arrangement& call = forward.arrangement();
  const InputTypes& types = forward.input_types();
  const bool has_parts = !call.q.further_columns.empty() || !call.k.further_columns.empty();
  const char* feature = call.paged                                              ? "a page table"
                        : is_fp8(types.q) || is_fp8(types.k) || is_fp8(types.v) ? "FP8 inputs"
                        : call.lists                                            ? "lists of keys"
                        : !call.scaled.empty()                                  ? "a scaled cache"
                        : call.appended                                         ? "new keys for its cache"
                        : !forward.semantics().conventions.sinks_in_lse && !call.sinks.empty()
                            ? "sinks that are left out of the log-sum-exp"
                        : call.v_in_k ? "a V that is part of K"
                        : has_parts   ? "a Q or a K in two parts"
                                      : nullptr;
  if (feature == nullptr) return;
  reject(
      "has gradients and {}, for which the oracle has no backward pass; to judge only the forward pass, give "
      "--ignore for the gradients",
      feature);
}

/// The last two axes may be joined, and axes of size 1 do not matter.
std::optional<Grid> gradient_grid(const Array& array, const std::string& layout, const Axes& wanted) {
  if (std::optional<Grid> grid = fitted(array, layout, wanted)) return grid;
  if (array.last_size() != wanted.head.size * wanted.column.size) return std::nullopt;
  return fitted(array.with_last_axis(wanted.column.size), layout, wanted);
}

[[noreturn]] void reject_gradient_shape(const Array& gradient, const Array& primal) {
  reject("{} must have the shape of {}, whose gradient it is", gradient.title(), primal.title());
}

/// Returns the type in which to read a gradient, which must be stored in its tensor's type or a wider one.
Dtype stored_type_of(const Array& gradient, Dtype own, std::string_view primal) {
  check_numeric(gradient);
  const Storage& stored = gradient.storage;
  if (stored.is_wider_than_16_bits()) return Dtype::fp32;
  if (own != Dtype::fp32 && stored.dtype_among(k16BitDtypes).value_or(own) == own) return own;
  reject("{} is stored as {}, but {} is {}; a gradient must be saved in the type of its tensor, or in fp32{}",
         gradient.name, stored.name(), primal, name_of(own),
         own == Dtype::fp32 ? ". If the kernel received 16-bit inputs, as under autocast, give --dtype" : "");
}

void exempt_tokens(Bounded& tensor, std::int64_t first, std::int64_t count) {
  std::fill_n(tensor.bounds.begin() + tensor.index(first, 0, 0), tensor.index(count, 0, 0),
              oracle::kInfinity);
}

}  // namespace

RecordedBackward::RecordedBackward(Recording call, const GradientArrays& arrays)
    : forward_(std::move(call)),
      semantics_(forward_.outputs().empty() ? forward_.semantics() : forward_.outputs().front().semantics) {
  rule_out_serving(forward_);
  // The oracle has one type for the saved output and for the gradients, so it gets the coarsest.
  const InputTypes& types = forward_.input_types();
  semantics_.out_dtype = narrowest_of({semantics_.out_dtype, types.q, types.k, types.v});
  read_upstream(arrays);
  for (const auto& [primal, array] : arrays.by_primal) {
    switch (primal) {
      case Role::out:
      case Role::lse: break;
      case Role::q: read_operand_gradient(Output::dq, array); break;
      case Role::k: read_operand_gradient(Output::dk, array); break;
      case Role::v: read_operand_gradient(Output::dv, array); break;
      case Role::sinks: read_dsinks(array); break;
      case Role::mask:
      case Role::bias: read_dmask(array, primal); break;
      case Role::kv:
        reject("{} holds the gradients of both K and V; save them as dk and dv", excerpt(array.name));
      default:
        reject("{0} is a gradient that the oracle does not compute; to judge the others, give --ignore {0}",
               excerpt(array.name));
    }
  }
}

bool RecordedBackward::shares_keys() const {
  std::set<std::pair<std::int64_t, std::int64_t>> starts;
  return std::ranges::any_of(forward_.arrangement().lengths.kv, [&](const Place& place) {
    return place.len > 0 && !starts.emplace(place.outer, place.start).second;
  });
}

void RecordedBackward::read_upstream(const GradientArrays& arrays) {
  const Arrangement& call = forward_.arrangement();
  const Settings& settings = forward_.settings();
  const Places& rows = call.lengths.q;
  const OutputGrids* output = call.outputs.empty() ? nullptr : &call.outputs.front();
  const Array& dout = *arrays.find(Role::out);
  Axes wanted = call.q;
  wanted.column = call.v.column;
  const std::string layout = output != nullptr ? output->out.front().layout
                             : settings.out_layout.empty()
                                 ? call.q.layout
                                 : layout_letters("out_layout", settings.out_layout, 3);
  const std::optional<Grid> grid = gradient_grid(dout, layout, wanted);
  if (!grid && output != nullptr) reject_gradient_shape(dout, output->out.front().array);
  if (!grid) {
    reject("{} cannot be the gradient of the output for {} and a V of {}, in the layout {} (--out-layout)",
           dout.title(), call.q.array.title(), counted(wanted.column.size, "column"), layout_text(layout));
  }
  const Dtype type = semantics_.out_dtype;
  if (stored_type_of(dout, type, "the output") == Dtype::fp32 && !types_that_hold(*grid, rows).has(type)) {
    if (!settings.dtype) {
      reject(
          "{0} has values that {1} does not hold; if the backward pass received it as {1}, give --dtype {1}",
          dout.name, name_of(type));
    }
    add_note(notes_, "{} is rounded to {}, the type that the kernel is assumed to have received", dout.name,
             name_of(type));
  }
  for (const TensorView& view : views_of(*grid, rows, type, kept_)) upstream_.push_back({view});

  const Array* dlse = arrays.find(Role::lse);
  if (dlse == nullptr) return;
  Layouts layouts = call.q.is_dense() ? kDenseLseLayouts : kPackedLseLayouts;
  if (!settings.lse_layout.empty()) layouts = {layout_letters("lse_layout", settings.lse_layout, 2)};
  if (output != nullptr && !output->lse.empty()) layouts = {output->lse.front().layout};
  wanted.column = {};
  std::vector<Grid> fits;
  for (const std::string& one : layouts) {
    if (const std::optional<Grid> fit = fitted(*dlse, one, wanted)) fits.push_back(*fit);
  }
  if (fits.empty()) {
    reject("{} cannot be the gradient of the log-sum-exp for {}, in the layout {} (--lse-layout)",
           dlse->title(), call.q.array.title(), layout_text(layouts.front()));
  }
  if (Axes(fits.front()) != fits.back()) reject_ambiguous_layout("lse_layout", fits.front(), fits.back());
  if (!dlse->storage.is_floating())
    reject("{} must be stored as fp32, not {}", dlse->name, dlse->storage.name());
  const std::vector<TensorView> views = views_of(fits.front(), rows, Dtype::fp32, kept_);
  for (std::size_t b = 0; b < views.size(); ++b) upstream_[b].dlse = views[b];
}

void RecordedBackward::read_operand_gradient(Output output, const Array& array) {
  const Arrangement& call = forward_.arrangement();
  const InputTypes& types = forward_.input_types();
  const auto& [primal, type] = output == Output::dq   ? std::tie(call.q, types.q)
                               : output == Output::dk ? std::tie(call.k, types.k)
                                                      : std::tie(call.v, types.v);
  const Places& places = is_of_keys(output) ? call.lengths.kv : call.lengths.q;
  const std::optional<Grid> grid = gradient_grid(array, primal.layout, primal);
  if (!grid) reject_gradient_shape(array, primal.array);
  if (is_of_keys(output) && shares_keys()) {
    reject(
        "the requests share {0}, so {1} is a sum over them, which the oracle does not model; expand {0} to "
        "the batch before the call, or give --ignore {1}",
        primal.array.name, excerpt(array.name));
  }
  const Dtype stored = stored_type_of(array, type, primal.array.name);
  const EnumSet<Dtype> fitting = stored == Dtype::fp32 ? types_that_hold(*grid, places) : EnumSet{stored};
  if (semantics_.out_dtype != Dtype::fp32 && !fitting.has(semantics_.out_dtype))
    add_note(notes_, "{} is held to the bound for {}, although it is more precise", array.name,
             name_of(semantics_.out_dtype));
  fitting_ = fitting_ & fitting;
  add_result(output, *grid, places, stored);
}

void RecordedBackward::read_dsinks(const Array& array) {
  if (semantics_.options.sinks.empty())
    reject("has {0} but no sinks; add them, or give --ignore {0}", excerpt(array.name));
  const std::optional<Grid> grid = fitted(array, "h", {.head = {semantics_.heads.q}});
  if (!grid)
    reject("{} must have a number for each of the {}", array.title(),
           counted(semantics_.heads.q, "query head"));
  add_side_result(Output::dsinks, *grid, {{.len = 1}});
}

const Grid& RecordedBackward::choose_mask(Role primal, const std::string& gradient) {
  const Arrangement& call = forward_.arrangement();
  if (dmask_) throw Error("has the gradients of both a mask and a bias; give --ignore for one of them");
  if (call.masks.empty()) reject("{} needs an additive mask or a bias, and the call has neither", gradient);
  const Grid& mask = primal == Role::mask ? call.masks.front() : call.masks.back();
  const bool chooses_keys = &mask == &call.masks.front() && call.first_is_mask &&
                            forward_.settings().mask_true.value_or(MaskTrue::adds) != MaskTrue::adds;
  if (chooses_keys || !(mask.array.storage.is_floating() || mask.array.storage.is_raw_words()))
    reject("{} needs an additive mask, but {} is a boolean one", gradient, mask.array.name);
  const auto covers = [](const Extent& extent, const Places& places) {
    return std::ranges::all_of(places, [&](const Place& place) {
      return place.len == (extent.size == 1 ? places.front().len : extent.size);
    });
  };
  if (longest_of(call.lengths.q) == 0 || longest_of(call.lengths.kv) == 0 ||
      !covers(mask.token, call.lengths.q) || !covers(mask.column, call.lengths.kv))
    reject("{} can be judged only if every request uses all the rows and keys of {}", gradient,
           mask.array.title());
  dmask_ = {mask.outer.size == 1, mask.token.size == 1, mask.head.size == 1, mask.column.size == 1};
  return mask;
}

void RecordedBackward::ask_for_dmask() {
  const Grid& mask = choose_mask(Role::bias, "dmask");
  const std::optional<Dtype> type = mask.array.storage.dtype_among(k16BitDtypes);
  if (type && type != forward_.requests().front().bias.dtype) rounded_to_[Output::dmask] = *type;
}

void RecordedBackward::read_dmask(const Array& array, Role primal) {
  const Grid& mask = choose_mask(primal, excerpt(array.name));
  if (array.shape != mask.array.shape) reject_gradient_shape(array, mask.array);
  add_side_result(Output::dmask, grid_of(array, mask.layout), entries_of_mask(mask));
}

void RecordedBackward::add_side_result(Output output, const Grid& grid, const Places& places) {
  check_numeric(grid.array);
  const Storage& storage = grid.array.storage;
  const Dtype own = semantics_.out_dtype;
  const Dtype stored =
      storage.is_wider_than_16_bits()
          ? Dtype::fp32
          : storage.dtype_among(k16BitDtypes).value_or(own == Dtype::fp16 ? own : Dtype::bf16);
  const Dtype rounded = stored == Dtype::fp32 && types_that_hold(grid, places).has(own) ? own : stored;
  const bool is_allowed_for = output == Output::dmask && forward_.requests().front().bias.dtype == rounded;
  if (rounded != Dtype::fp32 && !is_allowed_for) rounded_to_[output] = rounded;
  add_result(output, grid, places, stored);
}

/// The oracle takes the tokens of all requests as one tensor, so they are copied.
void RecordedBackward::add_result(Output output, const Grid& grid, const Places& places, Dtype stored) {
  const std::int64_t token_stride = grid.head.size * grid.column.size;
  const Scratch copy(saturating_product({total_length(places), token_stride, bytes_of(stored)}));
  std::byte* target = copy.data();
  const bool is_wide = stored == Dtype::fp32;
  const Storage& storage = grid.array.storage;
  walk(grid, places, [&](const std::byte* element) {
    if (is_wide) {
      store(stored, to_fp32(storage.read(element)), target);
    } else {
      const std::uint64_t bits = read_unsigned(element, storage.bytes, storage.big_endian);
      std::memcpy(target, &bits, storage.bytes);
    }
    target += bytes_of(stored);
    return true;
  });
  results_[output] = {kept_.emplace_back(copy.bytes()).data(), stored, token_stride, grid.column.size};
}

Gradients RecordedBackward::exact(const oracle::Method& method) const {
  // Below this many multiply-adds of the forward pass, the CPU finishes before CUDA initialises.
  constexpr double kWorthTheGpu = 0x1p31;
  Gradients gradients =
      oracle::backward::gradients_of(problem(), method, forward_.work(forward_.rows()) > kWorthTheGpu);
  for (const auto& [output, type] : rounded_to_) {
    Bounded& tensor = gradients[output];
    for (std::size_t n = 0; n < tensor.bounds.size(); ++n) {
      const double largest = std::abs(tensor.values[n]) + tensor.bounds[n];
      if (tensor.values[n] == 0 && tensor.at(static_cast<std::int64_t>(n)).judged) continue;
      tensor.bounds[n] += largest <= largest_finite(type)
                              ? std::max(largest * oracle::roundoff(type, semantics_.arithmetic),
                                         oracle::underflow_error(type, semantics_.arithmetic))
                              : oracle::kInfinity;
    }
  }
  return gradients;
}

std::int64_t RecordedBackward::exempt_masked_rows(Gradients& gradients) const {
  const std::optional<MaskedRows> rule = forward_.settings().masked_rows;
  if (rule == MaskedRows::zero) return 0;
  const auto has_upstream = [&](const oracle::backward::Upstream& upstream, std::int64_t row) {
    for (int head = 0; head < semantics_.heads.q; ++head) {
      if (upstream.dlse.data != nullptr && upstream.dlse.at(row, head, 0) != 0) return true;
      for (int c = 0; c < semantics_.heads.v_size; ++c) {
        if (upstream.dout.at(row, head, c) != 0) return true;
      }
    }
    return false;
  };
  std::int64_t count = 0;
  std::int64_t first_row = 0;
  std::int64_t first_key = 0;
  for (std::size_t b = 0; b < upstream_.size(); ++b) {
    const oracle::RequestInputs& request = forward_.requests()[b];
    const std::int64_t before = count;
    for (std::int64_t row = 0; row < request.q_len; ++row) {
      const bool is_masked = heads_masked_out(semantics_, request, row) > 0 ||
                             (rule == MaskedRows::padding && is_padding(semantics_, request, row));
      if (!is_masked || !has_upstream(upstream_[b], row)) continue;
      ++count;
      exempt_tokens(gradients[Output::dq], first_row + row, 1);
    }
    for (const Output output : {Output::dk, Output::dv})
      exempt_tokens(gradients[output], first_key, count > before ? request.kv_len : 0);
    first_row += request.q_len;
    first_key += request.kv_len;
  }
  for (const Output output : {Output::dsinks, Output::dmask})
    exempt_tokens(gradients[output], 0, count > 0 ? gradients[output].tokens : 0);
  return count;
}

}  // namespace attnfuzz::recording
