#include "recording/merge/reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "problem/merge/case.hpp"
#include "recording/numbers.hpp"
#include "recording/roles.hpp"
#include "recording/unknown.hpp"

namespace attnfuzz::recording {
namespace {

using merge::MergeTensor;

/// The names of each MergeTensor: attnfuzz's own, then vLLM's and SGLang's, then FlashInfer's, then others.
constexpr std::array<std::string_view, names(MergeTensor{}).size()> kMergeNames{
    "a prefix_output v_a prefix_out out_a output_a o_a",
    "b suffix_output v_b suffix_out out_b output_b o_b",
    "out output v_merged merged_output merged_out merged o v",
    "a_lse prefix_lse s_a lse_a",
    "b_lse suffix_lse s_b lse_b",
    "lse output_lse s_merged merged_lse out_lse s"};

bool is_named_as(MergeTensor tensor, std::string_view name) {
  return is_spelled(name, kMergeNames.at(static_cast<std::size_t>(tensor)));
}

class MergeReader {
 public:
  MergeReader(const Archive& archive, const Flags& flags) : archive_(archive), flags_(flags) {
    for (const std::string& pair : flags.tensors) {
      const auto [tensor, name] = split_assignment(pair, from_name<MergeTensor>);
      assigned_[tensor] = &array_for_flag(archive, name, "--tensor");
      taken_.insert(name);
    }
    refuse_unmodelled(archive);
    Notes about_attention;
    settings_ = read_settings(archive, flags, about_attention);
    states_base_ = flags.settings.contains("lse_base") ||
                   archive.has_name([](const std::string& name) { return is_spelled(name, "lse_base"); });
    rule_out_unknown(unused_items(archive, [&](const std::string& name) {
      return is_known_name(name) || taken_.contains(name) ||
             std::ranges::count(flags.outputs, name) + std::ranges::count(flags.lses, name) > 0;
    }));
    if (settings_.q_fp8)
      throw Error("a merge cannot be in FP8; its types must be among " + kWideDtypes.text());
    if (!settings_.arithmetic.steps.empty())
      throw Error("--arithmetic is only for attention, and none of its steps applies to a merge");
  }

  std::vector<RecordedMerge> read() const {
    const bool without_lse = flags_.lses == std::vector<std::string>{"none"};
    if (!without_lse) check_lse_count(flags_.lses.size(), flags_.outputs.size());
    // Without --lse, the file's log-sum-exp is judged only together with the file's default output.
    const auto lse_of = [&](std::size_t index, const Array& out) -> const Array* {
      if (without_lse) return nullptr;
      if (!flags_.lses.empty()) return &array_for_flag(archive_, flags_.lses[index], "--lse");
      return &out == find(MergeTensor::out) ? find(MergeTensor::lse) : nullptr;
    };
    std::vector<RecordedMerge> all;
    for (std::size_t i = 0; i < std::max<std::size_t>(flags_.outputs.size(), 1); ++i) {
      const Array& out = flags_.outputs.empty() ? require(MergeTensor::out)
                                                : array_for_flag(archive_, flags_.outputs[i], "--output");
      all.push_back(read_one(out, lse_of(i, out)));
    }
    return all;
  }

 private:
  /// Refuses vLLM's options for an FP8 output, and for tokens that skip the first part.
  static void refuse_unmodelled(const Archive& archive) {
    const auto check = [](const std::string& name) {
      if (is_spelled(name, "output_scale prefill_tokens_with_context")) reject_unmodelled(name);
    };
    for (const Array& array : archive.arrays) check(array.name);
    for (const Entry& entry : archive.metadata) {
      if (!is_spelled(entry.value, "none null")) check(entry.key);
    }
  }

  const Array* find(MergeTensor tensor) const {
    if (const auto chosen = assigned_.find(tensor); chosen != assigned_.end()) return chosen->second;
    const Array* found = nullptr;
    for (const Array& array : archive_.arrays) {
      if (taken_.contains(array.name) || !is_named_as(tensor, array.name)) continue;
      if (found != nullptr) {
        reject("both {0} and {1} could be the merge's {2}; give --tensor {2}=NAME", excerpt(found->name),
               excerpt(array.name), name_of(tensor));
      }
      found = &array;
    }
    return found;
  }

  const Array& require(MergeTensor tensor) const {
    if (const Array* array = find(tensor)) return *array;
    const std::string lack =
        fmt::format("is a merge, but has no array for {0}; give --tensor {0}=NAME", name_of(tensor));
    if (tensor == MergeTensor::out) throw NoOutput(lack);
    throw Error(lack);
  }

  Dtype type_of_parts(const Grid& a, const Grid& b, const Places& rows, Notes& notes) const {
    const Storage& storage = a.array.storage;
    if (storage.kind != b.array.storage.kind || storage.bytes != b.array.storage.bytes)
      reject("{} and {} are of different types", a.array.title(), b.array.title());
    if (storage.is_raw_words()) {
      if (settings_.dtype == Dtype::fp16 || settings_.dtype == Dtype::bf16) return *settings_.dtype;
      if (storage.kind == Storage::Kind::opaque) return Dtype::bf16;
      reject("{} holds raw 16-bit words; give {}", a.array.title(), type_choices("--dtype", k16BitDtypes));
    }
    check_numeric(a.array);
    if (const auto own = storage.dtype_among(k16BitDtypes)) return *own;
    if (settings_.dtype) return *settings_.dtype;
    const EnumSet<Dtype> fitting = types_that_hold(a, rows) & types_that_hold(b, rows);
    check_fits_fp32("the parts are", fitting);
    return widened_type("the parts are", narrowest_of(fitting), "--dtype", notes);
  }

  Dtype type_of_result(const Grid& out, const Places& rows, Dtype of_parts, Notes& notes) const {
    const Storage& storage = out.array.storage;
    if (of_parts == Dtype::fp32 && !settings_.out_dtype && storage.is_wider_than_16_bits() &&
        varies(out, rows)) {
      const EnumSet<Dtype> narrow = types_that_hold(out, rows) & k16BitDtypes;
      if (!narrow.empty()) {
        reject(
            "the parts are fp32, but every value of {} fits {}; give --out-dtype with the type that the "
            "kernel wrote",
            excerpt(out.array.name), name_of(narrow.members().back()));
      }
    }
    // Stating the parts' type keeps output_type() from taking a 16-bit result as a sign of autocast.
    Settings typed = settings_;
    typed.dtype = of_parts;
    return output_type(out, rows, of_parts, typed, notes);
  }

  /// Returns the layouts of the log-sum-exps that their shapes and --lse-layout allow.
  std::vector<LseLayout> layouts_for(const std::vector<const Array*>& lses, const Axes& rows) const {
    std::vector<LseLayout> layouts;
    const std::string stated =
        settings_.lse_layout.empty() ? "" : layout_letters("lse_layout", settings_.lse_layout, 2);
    for (const LseLayout layout : every<LseLayout>()) {
      const std::string letters(name_of(layout));
      const auto fits = [&](const Array* lse) { return fitted(*lse, letters, rows).has_value(); };
      const bool allowed = stated.empty() || (stated[0] == 'h') == (layout == LseLayout::ht);
      if (allowed && std::ranges::all_of(lses, fits)) layouts.push_back(layout);
    }
    if (layouts.empty()) {
      std::string titles;
      for (const Array* lse : lses) titles += (titles.empty() ? "" : ", ") + lse->title();
      reject("{} must all be [heads, tokens] or all be [tokens, heads]{}, for {} tokens and {} heads", titles,
             stated.empty() ? "" : ", as --lse-layout says", rows.token.size, rows.head.size);
    }
    // With one token or one head, the two layouts are the same.
    if (rows.token.size == 1 || rows.head.size == 1) layouts.resize(1);
    return layouts;
  }

  RecordedMerge read_one(const Array& out, const Array* lse) const {
    const Array& a = require(MergeTensor::a);
    const Array& b = require(MergeTensor::b);
    if (a.rank() != 3 || a.shape != b.shape || a.shape != out.shape)
      reject("{}, {} and {} must have one shape, [tokens, heads, size]", a.title(), b.title(), out.title());
    if (a.shape[1] < 1 || a.shape[1] > merge::kMergeRows || a.shape[2] < 1 ||
        a.shape[2] > merge::kMergeElements)
      throw Error(a.title() + " has no heads or no columns, or more of them than the limit");
    std::vector<const Array*> lses{&require(MergeTensor::a_lse), &require(MergeTensor::b_lse)};
    if (lse != nullptr) lses.push_back(lse);
    for (const Array* one : lses) {
      if (!one->storage.is_wider_than_16_bits())
        reject("{} is stored as {}, but must be stored as fp32", one->title(), one->storage.name());
    }

    RecordedMerge recorded{out.name};
    Notes notes;
    const Places rows{{a.shape[0]}};
    const std::array grids{grid_of(a, "thd"), grid_of(b, "thd"), grid_of(out, "thd")};
    const Dtype of_parts = type_of_parts(grids[0], grids[1], rows, notes);
    const Dtype of_out = type_of_result(grids[2], rows, of_parts, notes);
    const auto view = [&](const Grid& grid, Dtype dtype) {
      return views_of(grid, rows, dtype, recorded.kept).front();
    };
    oracle::Merged merged{a.shape[0],
                          static_cast<int>(a.shape[1]),
                          static_cast<int>(a.shape[2]),
                          settings_.conventions,
                          {view(grids[0], of_parts)},
                          {view(grids[1], of_parts)},
                          {view(grids[2], of_out)}};

    const Axes per_row{.token = grids[0].token, .head = grids[0].head};
    const std::vector<LseLayout> layouts = layouts_for(lses, per_row);
    for (const LseLayout layout : layouts) {
      const std::string letters(name_of(layout));
      merged.lse_layout = layout;
      const std::array targets{&merged.a.lse, &merged.b.lse, &merged.result.lse};
      for (std::size_t i = 0; i < lses.size(); ++i)
        *targets.at(i) = view(*fitted(*lses[i], letters, per_row), Dtype::fp32);
      Notes with_layout = notes;
      if (layouts.size() > 1) {
        add_note(
            with_layout,
            "with as many tokens as heads, the log-sum-exps are read as {}, which fits best (--lse-layout)",
            layout_text(letters));
      }
      add_hypotheses({merged, with_layout}, plain_word(lses[0]->name) == "s_a", recorded);
    }
    return recorded;
  }

  /// Adds a hypothesis for each convention that is not stated. The base is open if the file uses the name
  /// s_a, which means base 2 in FlashInfer but base e in SGLang's kernels.
  void add_hypotheses(const RecordedMerge::Hypothesis& stated, bool either_base,
                      RecordedMerge& recorded) const {
    const bool base_is_open = either_base && !states_base_;
    for (const LseBase base : {LseBase::two, LseBase::e}) {
      if (!base_is_open && base != settings_.conventions.lse_base) continue;
      RecordedMerge::Hypothesis hypothesis = stated;
      hypothesis.merged.conventions.lse_base = base;
      if (base_is_open)
        add_note(hypothesis.notes,
                 "libraries use the name s_a for both bases, and base {} fits best; give --lse-base to "
                 "require one",
                 name_of(base));
      recorded.hypotheses.push_back(hypothesis);
      if (settings_.empty_lse_stated || hypothesis.merged.result.lse.data == nullptr) continue;
      hypothesis.merged.conventions.empty_lse = EmptyLse::plus_infinity;
      recorded.hypotheses.push_back(hypothesis);
    }
  }

  const Archive& archive_;
  const Flags& flags_;
  std::map<MergeTensor, const Array*> assigned_;
  std::set<std::string> taken_;  ///< The arrays that --tensor names.
  Settings settings_;
  bool states_base_ = false;
};

}  // namespace

bool is_first_parts_lse(std::string_view name) { return is_named_as(MergeTensor::a_lse, name); }

bool is_merge_name(std::string_view name) {
  return std::ranges::any_of(every<MergeTensor>(),
                             [&](MergeTensor tensor) { return is_named_as(tensor, name); });
}

bool is_merge(const Archive& archive, const Flags& flags) {
  if (flags.assigns("a_lse")) return true;
  return !flags.assigns("q") && std::ranges::none_of(archive.arrays, is_query_name, &Array::name) &&
         std::ranges::any_of(archive.arrays, is_first_parts_lse, &Array::name);
}

std::vector<RecordedMerge> read_merges(const Archive& archive, const Flags& flags) {
  return MergeReader(archive, flags).read();
}

}  // namespace attnfuzz::recording
