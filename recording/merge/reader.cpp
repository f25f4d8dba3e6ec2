#include "recording/merge/reader.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "problem/attention/validate.hpp"
#include "problem/merge/case.hpp"
#include "recording/io/metadata.hpp"
#include "recording/numbers.hpp"
#include "recording/roles.hpp"
#include "recording/unknown.hpp"

namespace attnfuzz::recording {
namespace {

using merge::MergeTensor;

/// In the order of MergeTensor: attnfuzz's own name, vLLM's and SGLang's, FlashInfer's, and others.
constexpr std::array<std::string_view, names(MergeTensor{}).size()> kMergeNames{
    "a prefix_output v_a prefix_out out_a output_a o_a",
    "b suffix_output v_b suffix_out out_b output_b o_b",
    "out output v_merged merged_output merged_out merged o v",
    "a_lse prefix_lse s_a lse_a",
    "b_lse suffix_lse s_b lse_b",
    "lse output_lse s_merged merged_lse out_lse s"};

bool is_named_as(MergeTensor tensor, std::string_view name) {
  return is_among(plain_word(name), kMergeNames.at(static_cast<std::size_t>(tensor)));
}

class MergeReader {
 public:
  MergeReader(const Archive& archive, const Flags& flags) : archive_(archive), flags_(flags) {
    for (const std::string& pair : flags.tensors) assign(pair);
    refuse_unmodelled(archive);
    Notes about_attention;
    settings_ = read_settings(archive, flags, about_attention);
    states_base_ = flags.settings.contains("lse_base") || archive.find("lse_base") != nullptr ||
                   std::ranges::any_of(archive.metadata, [](const Entry& entry) {
                     return plain_word(entry.key) == "lse_base";
                   });
    rule_out_unknown(unused(), nullptr);
    if (settings_.q_fp8) throw Error("the types of a merge are among " + kWideDtypes.text());
    if (!settings_.arithmetic.steps.empty()) throw Error("--arithmetic has no step that a merge could take");
  }

  std::vector<RecordedMerge> read() const {
    const bool without_lse = flags_.lses == std::vector<std::string>{"none"};
    if (!without_lse && !flags_.lses.empty() &&
        flags_.lses.size() != std::max<std::size_t>(flags_.outputs.size(), 1))
      throw Error("--lse must be given once for each --output");
    // The file's own log-sum-exp belongs to its own output.
    const auto lse_of = [&](std::size_t index, const Array& out) -> const Array* {
      if (without_lse) return nullptr;
      if (!flags_.lses.empty()) return &named(flags_.lses[index], "--lse");
      return &out == find(MergeTensor::out) ? find(MergeTensor::lse) : nullptr;
    };
    std::vector<RecordedMerge> all;
    for (std::size_t i = 0; i < std::max<std::size_t>(flags_.outputs.size(), 1); ++i) {
      const Array& out =
          flags_.outputs.empty() ? require(MergeTensor::out) : named(flags_.outputs[i], "--output");
      all.push_back(read_one(out, lse_of(i, out)));
    }
    return all;
  }

 private:
  Archive unused() const {
    Archive rest = archive_;
    std::erase_if(rest.arrays, [&](const Array& array) {
      const auto is_it = [&](const auto& assigned) { return assigned.second->name == array.name; };
      return is_known_name(array.name) || std::ranges::any_of(assigned_, is_it) ||
             std::ranges::count(flags_.outputs, array.name) + std::ranges::count(flags_.lses, array.name) > 0;
    });
    std::erase_if(rest.metadata, [](const Entry& entry) { return is_known_name(entry.key); });
    return rest;
  }

  /// vLLM's options for an FP8 output, and for tokens whose first part is not read.
  static void refuse_unmodelled(const Archive& archive) {
    const auto check = [](const std::string& name) {
      if (!is_among(plain_word(name), "output_scale prefill_tokens_with_context")) return;
      throw Error(fmt::format(
          "has {0}, which the oracle does not model; if it had no effect, give --ignore {0}", name));
    };
    for (const Array& array : archive.arrays) check(array.name);
    for (const Entry& entry : archive.metadata) {
      if (!is_among(plain_word(entry.value), "none null")) check(entry.key);
    }
  }

  const Array& named(const std::string& name, const char* flag) const {
    if (const Array* array = archive_.find(name)) return *array;
    const std::string lack = fmt::format("has no array {} for {}", excerpt(name), flag);
    if (flag == std::string_view("--output")) throw NoOutput(lack);
    throw Error(lack);
  }

  void assign(const std::string& pair) {
    const std::size_t equals = pair.find('=');
    const auto tensor = from_name<MergeTensor>(plain_word(pair.substr(0, equals)));
    if (!tensor || equals == std::string::npos) {
      throw Error(fmt::format("for a merge, --tensor takes ROLE=NAME with one of the roles {}",
                              fmt::join(names(MergeTensor{}), ", ")));
    }
    assigned_[*tensor] = &named(pair.substr(equals + 1), "--tensor");
  }

  const Array* find(MergeTensor tensor) const {
    if (const auto given = assigned_.find(tensor); given != assigned_.end()) return given->second;
    const Array* found = nullptr;
    for (const Array& array : archive_.arrays) {
      const bool taken =
          std::ranges::any_of(assigned_, [&](const auto& one) { return one.second == &array; });
      if (taken || !is_named_as(tensor, array.name)) continue;
      if (found != nullptr) {
        throw Error(fmt::format("both {0} and {1} could be the merge's {2}; give --tensor {2}=NAME",
                                excerpt(found->name), excerpt(array.name), name_of(tensor)));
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
      throw Error(fmt::format("{} and {} are of different types", a.array.title(), b.array.title()));
    const bool is_raw = storage.bytes == 2 && (storage.is_integer() || storage.kind == Storage::Kind::opaque);
    if (is_raw) {
      if (settings_.dtype == Dtype::fp16 || settings_.dtype == Dtype::bf16) return *settings_.dtype;
      if (storage.kind == Storage::Kind::opaque) return Dtype::bf16;
      throw Error(a.array.title() + " holds raw 16-bit words; give --dtype fp16 or --dtype bf16");
    }
    if (!storage.is_floating() || storage.bytes < 2)
      throw Error(fmt::format("{} is of {}, but must be of fp16, bf16, fp32 or fp64", a.array.title(),
                              storage.name()));
    if (storage.bytes == 2) return storage.kind == Storage::Kind::floating ? Dtype::fp16 : Dtype::bf16;
    if (settings_.dtype) return *settings_.dtype;
    const EnumSet<Dtype> fitting = types_that_hold(a, rows) & types_that_hold(b, rows);
    if (fitting.empty())
      throw Error(
          "the parts have fp64 values that fp32 does not hold; give --dtype with the type that the kernel "
          "was given");
    const Dtype type = fitting.has(Dtype::bf16)   ? Dtype::bf16
                       : fitting.has(Dtype::fp16) ? Dtype::fp16
                                                  : Dtype::fp32;
    if (type != Dtype::fp32) {
      notes.push_back(
          fmt::format("the parts are stored wider than {}, but every value fits it, so that is taken as the "
                      "type (--dtype)",
                      name_of(type)));
    }
    return type;
  }

  Dtype type_of_result(const Grid& out, const Places& rows, Dtype of_parts, Notes& notes) const {
    const Storage& storage = out.array.storage;
    if (storage.bytes < 2)
      throw Error(fmt::format("{} is of {}, which a merge does not give", out.array.title(), storage.name()));
    if (of_parts == Dtype::fp32 && !settings_.out_dtype && storage.is_floating() && storage.bytes > 2 &&
        varies(out, rows)) {
      const EnumSet<Dtype> narrow = types_that_hold(out, rows) & EnumSet{Dtype::fp16, Dtype::bf16};
      if (!narrow.empty()) {
        throw Error(fmt::format(
            "the parts are fp32, but {} has only values of {}; --out-dtype says which type the kernel wrote",
            excerpt(out.array.name), name_of(narrow.members().back())));
      }
    }
    // With the parts' type stated, a narrow result is not taken for a sign of a cast.
    Settings typed = settings_;
    typed.dtype = of_parts;
    return output_type(out, rows, of_parts, typed, notes);
  }

  /// Those that the shapes and --lse-layout allow.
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
      throw Error(fmt::format(
          "{} must all be [heads, tokens] or all be [tokens, heads]{}, for {} tokens and {} heads", titles,
          stated.empty() ? "" : ", as --lse-layout says", rows.token.size, rows.head.size));
    }
    // With one token or one head they are the same.
    if (rows.token.size == 1 || rows.head.size == 1) layouts.resize(1);
    return layouts;
  }

  RecordedMerge read_one(const Array& out, const Array* lse) const {
    const Array& a = require(MergeTensor::a);
    const Array& b = require(MergeTensor::b);
    if (a.rank() != 3 || a.shape != b.shape || a.shape != out.shape) {
      throw Error(fmt::format("{}, {} and {} must have one shape, [tokens, heads, size]", a.title(),
                              b.title(), out.title()));
    }
    if (a.shape[1] < 1 || a.shape[1] > merge::kMergeRows || a.shape[2] < 1 ||
        a.shape[2] > merge::kMergeElements)
      throw Error(a.title() + " has no heads or columns, or too many");
    std::vector<const Array*> lses{&require(MergeTensor::a_lse), &require(MergeTensor::b_lse)};
    if (lse != nullptr) lses.push_back(lse);
    for (const Array* one : lses) {
      if (!one->storage.is_floating() || one->storage.bytes < 4)
        throw Error(fmt::format("{} is of {}, but must be of fp32", one->title(), one->storage.name()));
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
        with_layout.push_back(
            fmt::format("with as many tokens as heads, the log-sum-exps are read as {}, "
                        "which fits best (--lse-layout)",
                        layout_text(letters)));
      }
      add_readings({merged, with_layout}, plain_word(lses[0]->name) == "s_a", recorded.readings);
    }
    return recorded;
  }

  /// FlashInfer has the name s_a for base 2, and SGLang's kernels have it for base e too.
  void add_readings(const RecordedMerge::Reading& stated, bool either_base,
                    std::vector<RecordedMerge::Reading>& readings) const {
    std::vector<RecordedMerge::Reading> bases{stated};
    if (either_base && !states_base_) {
      bases.clear();
      for (const LseBase base : {LseBase::two, LseBase::e}) {
        RecordedMerge::Reading& reading = bases.emplace_back(stated);
        reading.merged.conventions.lse_base = base;
        reading.notes.push_back(
            fmt::format("libraries use the name s_a for either base, and {} fits best; --lse-base holds the "
                        "kernel to one",
                        name_of(base)));
      }
    }
    for (RecordedMerge::Reading& reading : bases) {
      readings.push_back(reading);
      if (settings_.empty_lse_stated || reading.merged.result.lse.data == nullptr) continue;
      reading.merged.conventions.empty_lse = EmptyLse::plus_infinity;
      readings.push_back(reading);
    }
  }

  const Archive& archive_;
  const Flags& flags_;
  std::map<MergeTensor, const Array*> assigned_;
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
  const auto assigns = [&](std::string_view start) {
    return std::ranges::any_of(flags.tensors,
                               [&](const std::string& pair) { return pair.starts_with(start); });
  };
  if (assigns("a_lse=")) return true;
  const auto is_q = [](const Array& array) { return is_query_name(array.name); };
  return !assigns("q=") && std::ranges::none_of(archive.arrays, is_q) &&
         std::ranges::any_of(archive.arrays, is_first_parts_lse, &Array::name);
}

std::vector<RecordedMerge> read_merges(const Archive& archive, const Flags& flags) {
  return MergeReader(archive, flags).read();
}

}  // namespace attnfuzz::recording
