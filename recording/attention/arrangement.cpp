#include "recording/attention/arrangement.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "problem/attention/validate.hpp"
#include "recording/attention/extend.hpp"
#include "recording/attention/mask.hpp"
#include "support/saturating.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

/// An arrangement with more heads than this is chosen only if there is no other, since no model has so many.
constexpr std::int64_t kLikelyHeads = 512;

/// FlashMLA allows infinite sinks. In fp64, this sink has the same effect on any score of up to 15,000.
constexpr double kInfiniteSink = 0x1p14;

struct Operands {
  Array q;
  Array k;
  Array v;
};

/// Splits the last axis into heads and columns, if they share one axis.
Operands unflattened(const TensorsByRole& tensors, const Settings& settings, Notes& notes) {
  Operands all{tensors.inputs.at(Role::q), tensors.inputs.at(Role::k), tensors.inputs.at(Role::v)};
  for (const Array* array : {&all.q, &all.k, &all.v}) {
    if (array->rank() < 2 || array->rank() > 4)
      throw Error(array->title() + " must have 2 to 4 axes, such as [tokens, heads, columns]");
    if (array->shape.back() == 0) throw Error(array->title() + " has no columns");
  }
  if (all.q.count() == 0) throw Error(all.q.title() + " has no rows, so there is nothing to judge");
  const auto cut = [](Array& array, std::int64_t size) {
    if (array.rank() < 4 && array.shape.back() > size && array.shape.back() % size == 0)
      array = array.with_last_axis(size);
  };
  if (tensors.further_columns.contains(Role::q)) return all;
  if (all.q.rank() < all.k.rank()) cut(all.q, tensors.columns_of(Role::k));
  if (tensors.v_in_k || !tensors.further_columns.empty()) return all;
  if (settings.head_dim) {
    const int rank = all.k.rank();
    for (Array* array : {&all.q, &all.k}) cut(*array, *settings.head_dim);
    if (all.k.rank() > rank)
      cut(all.v, std::max<std::int64_t>(all.v.shape.back() / all.k.shape[rank - 1], 1));
  } else if (all.q.rank() == 2) {
    notes.push_back(all.q.title() +
                    " is taken to be one head; if it has several side by side, give --head-dim");
  }
  return all;
}

Layouts usual_layouts(const Array& array, const TensorsByRole& tensors) {
  if (array.rank() == 4) return kDenseLayouts;
  if (array.rank() == 2) return {"td"};
  return tensors.has(Role::cu_seqlens_q) || tensors.is_paged() ? Layouts{"thd"} : kPackedLayouts;
}

Layouts kv_layouts(const Array& k, const std::string& q_layout, const TensorsByRole& tensors,
                   const Settings& settings) {
  if (!tensors.kv_layout.empty()) return {tensors.kv_layout};
  if (!settings.kv_layout.empty()) {
    std::string letters = layout_letters("kv_layout", settings.kv_layout, k.rank());
    // A paged cache without an axis for pages has one token in each page.
    const bool has_outer = letters.find_first_of("bp") != std::string::npos;
    for (char& letter : letters) {
      const bool outer =
          has_outer ? letter == 'b' || letter == 'p' : tensors.is_paged() && (letter == 's' || letter == 't');
      if (outer) letter = tensors.is_paged() ? 'p' : 'b';
    }
    return {letters};
  }
  // MLA's latent cache has one head, and often no axis for it.
  if (tensors.v_in_k && k.rank() == 3 && (tensors.is_paged() || (q_layout.size() == 4 && k.shape[1] > 1)))
    return {tensors.is_paged() ? "psd" : "bsd"};
  if (tensors.is_paged()) return k.rank() == 4 ? kPagedLayouts : Layouts{k.rank() == 3 ? "phd" : "pd"};
  return k.rank() == std::ssize(q_layout) ? Layouts{q_layout} : usual_layouts(k, tensors);
}

void check_heads(const Grid& q, const Grid& k, const Grid& v) {
  if (q.column.size != k.column.size) {
    reject("{} and {} differ in head size{}", q.array.title(), k.array.title(),
           q.array.rank() < 4 ? "; if heads and columns are one axis, give --head-dim" : "");
  }
  if (k.outer.size != v.outer.size || k.token.size != v.token.size || k.head.size != v.head.size)
    reject("{} and {} may differ only in head size", k.array.title(), v.array.title());
  if (std::max(q.column.size, v.column.size) > limits::kHeadSize || v.column.size == 0) {
    reject("the head size must be from 1 to {}; if heads and columns are one axis, give --head-dim",
           limits::kHeadSize);
  }
  check_limit(q.head.size, limits::kHeads, "heads");
  if (k.head.size == 0 || q.head.size % k.head.size != 0) {
    reject("the {} of {} cannot share the {} of {} evenly", counted(q.head.size, "head"), q.array.title(),
           counted(k.head.size, "KV head"), k.array.title());
  }
}

/// Returns each distinct grid with the wanted sizes. The `views` are different shapes of the same array.
std::vector<Grid> all_fits(const std::vector<Array>& views, const Layouts& layouts, const Axes& wanted) {
  std::vector<Grid> fits;
  for (const std::string& layout : layouts) {
    for (const Array& view : views) {
      const std::optional<Grid> grid = fitted(view, layout, wanted);
      if (grid && std::ranges::none_of(fits, [&](const Axes& fit) { return fit == *grid; }))
        fits.push_back(*grid);
    }
  }
  return fits;
}

std::vector<Grid> out_grids(const Array& out, const Grid& q, const Grid& v, const Settings& settings) {
  Axes wanted = q;
  wanted.column = v.column;
  Layouts layouts{q.layout, q.is_dense() ? "bshd" : "thd", q.is_dense() ? "bhsd" : "htd"};
  if (!settings.out_layout.empty()) layouts = {layout_letters("out_layout", settings.out_layout, 3)};
  std::vector<Array> views{out};
  if (out.last_size() == wanted.head.size * wanted.column.size)
    views.push_back(out.with_last_axis(wanted.column.size));
  std::vector<Grid> fits = all_fits(views, layouts, wanted);
  if (!fits.empty()) return fits;
  reject("{} cannot be the output for {} and a V of {}", out.title(), q.array.title(),
         counted(v.column.size, "column"));
}

/// Returns the layouts of a log-sum-exp, or of max_logits.
std::vector<Grid> lse_grids(const Array& lse, const Arrangement& call, const Settings& settings) {
  const Grid& q = call.q;
  Axes wanted = q;
  wanted.column = {};
  Layouts layouts = q.is_dense() ? kDenseLseLayouts : kPackedLseLayouts;
  // FlashMLA's sparse prefill puts the rows first.
  if (call.lists && call.v_in_k && !q.is_dense()) std::ranges::reverse(layouts);
  if (!settings.lse_layout.empty()) layouts = {layout_letters("lse_layout", settings.lse_layout, 2)};
  std::vector<Grid> fits = all_fits({lse}, layouts, wanted);
  // PyTorch's memory-efficient kernel pads the rows to a multiple of 32.
  if (fits.empty() && q.is_dense() && lse.rank() == 3 && lse.shape.back() == round_up(q.token.size, 32)) {
    Array unpadded = lse;
    unpadded.shape.back() = q.token.size;
    fits = all_fits({unpadded}, {layouts.front()}, wanted);
  }
  if (!fits.empty()) return fits;
  if (role_named(lse.name) == Role::max_logits)
    reject("{} must have a number for each row and head of {}", lse.title(), q.array.title());
  reject("{} cannot be the log-sum-exp for {}; to leave it out, give --lse none", lse.title(),
         q.array.title());
}

/// Reads one number for each head or, if `requests` is more than 1, for each request and head.
/// An infinity is read as plus or minus `infinity`, if that is finite.
std::vector<float> per_head(const Array* array, std::int64_t heads, std::int64_t requests,
                            double infinity = HUGE_VAL) {
  if (array == nullptr) return {};
  const Shape sizes = array->squeezed().shape;
  Shape wanted{requests, heads};
  std::erase(wanted, 1);
  if (sizes != wanted && !(sizes.size() <= 1 && array->count() == heads))
    reject("{} must have a number for each of the {}", array->title(), counted(heads, "query head"));
  if (array->storage.is_integer() && array->storage.bytes == 2)
    throw Error(array->name + " holds 16-bit words of an unknown type; save it as fp32");
  std::vector<float> numbers;
  for (double value : array->values(limits::kTableEntries)) {
    if (std::isinf(value)) value = std::copysign(infinity, value);
    if (!(std::abs(value) <= FLT_MAX)) reject("{} has {}, but must be finite", array->name, value);
    numbers.push_back(static_cast<float>(value));
  }
  return numbers;
}

Arrangement arrange(const TensorsByRole& tensors, const Settings& settings, const Operands& operands,
                    const std::string& layout, const std::string& kv_layout) {
  Arrangement one{grid_of(operands.q, layout), grid_of(operands.k, kv_layout),
                  grid_of(operands.v, kv_layout)};
  for (const auto& [role, arrays] : tensors.further_columns) {
    for (const Array& array : arrays) add_columns(role == Role::q ? one.q : one.k, array);
  }
  check_heads(one.q, one.k, one.v);
  one.v_in_k = tensors.v_in_k;
  if (one.v_in_k && one.k.head.size != 1) {
    reject("has no v, and {} has {}, where absorbed MLA has one; give --tensor v=NAME", one.k.array.title(),
           counted(one.k.head.size, "head"));
  }
  one.paged = tensors.is_paged();
  one.lengths = find_lengths(tensors, one.q, one.k, one.notes);
  add_new_keys(tensors, one.q, one.k, one.v, one.lengths, one.notes);
  for (const ScaledArrays& arrays : tensors.scaled)
    one.scaled.emplace_back(arrays, kv_layout, !one.scaled.empty());
  one.lists = find_lists(tensors, settings, one);
  one.appended = find_appended(tensors, settings, one);
  for (const auto& [out, lse] : tensors.outputs)
    one.outputs.push_back(
        {out_grids(out, one.q, one.v, settings), lse ? lse_grids(*lse, one, settings) : std::vector<Grid>()});
  if (const Array* largest = tensors.find(Role::max_logits); largest != nullptr && !one.outputs.empty()) {
    const auto biases = {Role::alibi_slopes, Role::mask, Role::bias, Role::tree_mask};
    if (one.outputs.size() > 1 || std::ranges::any_of(biases, [&](Role role) { return tensors.has(role); })) {
      reject("{0} can be judged only with a single output, and without ALiBi or a mask; give --ignore {0}",
             largest->name);
    }
    one.outputs.front().max_logits = lse_grids(*largest, one, settings);
  }
  one.slopes = per_head(tensors.find(Role::alibi_slopes), one.q.head.size, std::ssize(one.lengths.q));
  one.sinks = per_head(tensors.find(Role::sinks), one.q.head.size, 1,
                       settings.conventions.sinks_in_lse ? HUGE_VAL : kInfiniteSink);
  for (const Role role : {Role::mask, Role::bias}) {
    if (const Array* mask = tensors.find(role)) one.masks.push_back(mask_grid(*mask, one));
  }
  one.first_is_mask = tensors.has(Role::mask);
  if (const Array* tree = tensors.find(Role::tree_mask)) {
    if (!one.masks.empty()) reject_both(tree->name, one.masks.front().array.name);
    one.tree = find_tree(*tree, tensors.find(Role::mask_indptr), one.lengths, settings);
  }
  add_descales(settings, one);
  return one;
}

/// Scores an arrangement by its shapes, where higher is likelier. Packed and paged tensors have one usual
/// layout, and dense tensors have two.
int likelihood_of_shapes(const Arrangement& one, bool has_few_rows) {
  if (!one.q.is_dense() && !one.k.is_dense()) return 0;
  if (one.q.layout == "sbhd" || one.k.layout == "sbhd") return -1;
  const std::int64_t rows = one.q.is_dense() ? one.q.token.size : 0;
  // MLA has many heads and few rows, so comparing the two says nothing.
  if (one.paged && (one.v_in_k || !one.q.further_columns.empty()))
    return (one.k.layout == "pshd" ? 4 : 0) + (one.q.layout == "bshd" ? 1 : 0);
  const bool has_more_rows_than_heads = !has_few_rows && rows > one.q.head.size;
  if (one.paged) return (one.k.layout == "pshd" ? 4 : 0) + (rows == 1 ? 2 : has_more_rows_than_heads ? 1 : 0);
  return (rows <= one.k.token.size ? 2 : 0) + (one.k.token.size > one.q.head.size ? 1 : 0);
}

/// Moves the likeliest arrangement to the front. The names of the options and tensors break a tie between
/// dense layouts. They also favour a layout that is unlikely only because it has more rows than keys, as in
/// cross-attention.
void rank_by_likelihood(const TensorsByRole& tensors, const Settings& settings,
                        std::vector<Arrangement>& all) {
  // cache_seqlens is an argument of flash_attn_with_kvcache, which is used for decoding.
  const Array* lengths = tensors.find(Role::kv_lens);
  const bool has_few_rows = lengths != nullptr && plain_word(lengths->name) == "cache_seqlens";
  const auto likelihood = [&](const Arrangement& one) {
    const std::optional<bool>& heads_first = settings.names_put_heads_first;
    const bool suits_names = heads_first && one.q.layout == (*heads_first ? "bhsd" : "bshd");
    const bool has_few_heads = !one.paged && one.k.token.size > one.q.head.size;
    return 2 * likelihood_of_shapes(one, has_few_rows) + (!suits_names ? 0 : has_few_heads ? 3 : 1);
  };
  const auto unlikely = [](const Arrangement& one) { return one.q.head.size > kLikelyHeads; };
  if (!std::ranges::all_of(all, unlikely)) std::erase_if(all, unlikely);
  std::ranges::iter_swap(all.begin(), std::ranges::max_element(all, {}, likelihood));
  const Arrangement& first = all.front();
  for (const Arrangement& other : all) {
    const bool by_q = first.q.is_dense() && other.q.layout != first.q.layout;
    const bool by_k = first.k.is_dense() && other.k.layout != first.k.layout;
    if (likelihood(other) != likelihood(first)) continue;
    if (by_q) reject_ambiguous_layout("layout", first.q, other.q);
    if (by_k) reject_ambiguous_layout("kv_layout", first.k, other.k);
  }
}

void note_layouts(const Settings& settings, bool kv_settled, std::vector<Arrangement>& all) {
  Arrangement& one = all.front();
  const auto other = std::ranges::find_if(
      all, [&](const Arrangement& alternative) { return alternative.k.layout != one.k.layout; });
  if (one.k.layout == "pshd" && other != all.end()) {
    add_note(one.notes, "{} is read as [P, S, H, D], but {} would fit too (--kv-layout)", one.k.array.title(),
             layout_text(other->k.layout));
  }
  if (settings.layout.empty() && !is_among(one.q.layout, "thd td"))
    add_note(one.notes, "{} is read as {} (--layout)", one.q.array.title(), layout_text(one.q.layout));
  if (!kv_settled && one.k.layout != one.q.layout && !is_among(one.k.layout, "thd td pshd"))
    add_note(one.notes, "{} is read as {} (--kv-layout)", one.k.array.title(), layout_text(one.k.layout));
}

}  // namespace

std::vector<Arrangement> arrangements(const TensorsByRole& tensors, const Settings& settings) {
  Notes notes;
  const Operands operands = unflattened(tensors, settings, notes);
  Layouts layouts = usual_layouts(operands.q, tensors);
  if (!settings.layout.empty()) layouts = {layout_letters("layout", settings.layout, 3)};
  std::ranges::replace(layouts.front(), 'p', 'b');

  std::vector<Arrangement> all;
  std::vector<std::string> reasons;
  std::string complaints;
  for (const std::string& layout : layouts) {
    for (const std::string& kv_layout : kv_layouts(operands.k, layout, tensors, settings)) {
      try {
        Arrangement one = arrange(tensors, settings, operands, layout, kv_layout);
        const auto same = [&](const Arrangement& other) {
          return Axes(other.q) == one.q && Axes(other.k) == one.k;
        };
        if (std::ranges::none_of(all, same)) all.push_back(std::move(one));
      } catch (const Error& error) {
        // Report why the first layout failed, and why bhsd did, since that one is just as likely.
        if (std::ranges::count(reasons, error.what()) > 0 ||
            (!reasons.empty() && layout != "bhsd" && kv_layout != "bhsd"))
          continue;
        reasons.emplace_back(error.what());
        complaints += fmt::format("\nas {}: {}",
                                  layout_text(layout == kv_layout || tensors.is_paged() ? layout : kv_layout),
                                  error.what());
      }
    }
  }
  if (all.empty())
    throw Error(reasons.size() == 1
                    ? reasons.front()
                    : "it cannot be read in any usual layout (--layout, --kv-layout):" + complaints);
  rank_by_likelihood(tensors, settings, all);
  const bool kv_settled = !settings.kv_layout.empty() || !tensors.kv_layout.empty();
  const auto is_rare = [](const Grid& grid) { return is_among(grid.layout, "htd sbhd phsd hpsd"); };
  if (!reasons.empty() && ((settings.layout.empty() && is_rare(all.front().q)) ||
                           (!kv_settled && all.front().paged && is_rare(all.front().k))))
    all.front().why_not_usual = reasons.front();
  note_layouts(settings, kv_settled, all);
  all.front().notes.insert(all.front().notes.begin(), notes.begin(), notes.end());
  return all;
}

}  // namespace attnfuzz::recording
