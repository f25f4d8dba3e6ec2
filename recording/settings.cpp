#include "recording/settings.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "problem/attention/validate.hpp"
#include "recording/roles.hpp"

namespace attnfuzz::recording {
namespace {

constexpr std::string_view kWindows =
    "window window_size sliding_window sliding_window_size local_window_size";

/// These have no flag: one descale for K and V, a boolean for the alignment, and FlashInfer's type of Q.
constexpr std::string_view kOnlyInFiles = "kv_scale top_left q_data_type";

// Each of these names belongs to libraries with one dense layout, so it is evidence for that layout.
constexpr std::string_view kHeadsFirstNames = "attn_mask enable_gqa";
constexpr std::string_view kTokensFirstNames =
    "softmax_scale window_size softcap alibi_slopes cache_seqlens block_table local_window_size";

/// The oracle does not model these options, so they are refused unless they have a neutral value.
constexpr std::string_view kOffAtZero = "dropout dropout_p";
constexpr std::string_view kOffAtOne = "keep_prob";
constexpr std::string_view kNeverOff =
    "segment_ids q_segment_ids kv_segment_ids extra_k_cache extra_indices_in_kvcache extra_topk_length";

bool is_unmodelled(std::string_view key) {
  return is_among(key, kOffAtZero) || is_among(key, kOffAtOne) || is_among(key, kNeverOff);
}

/// q_lens and kv_lens are settings only as flags. In a file they are tensors.
const SettingInfo* setting_named(std::string_view key) {
  const auto found = std::ranges::find_if(all_settings(), [&](const SettingInfo& info) {
    return key == info.name || is_among(key, info.other_names);
  });
  return found == all_settings().end() || key.ends_with("_lens") ? nullptr : &*found;
}

/// Whether both give the same fp32 numbers. One of them may repeat a number that the other gives once.
bool are_same_descales(const OptionValue& a, const OptionValue& b) {
  std::vector<float> both = a.descales();
  const std::vector<float> other = b.descales();
  if (both == other || both.empty()) return both == other;
  both.insert(both.end(), other.begin(), other.end());
  return std::ranges::count(both, both.front()) == std::ssize(both);
}

/// Collects one value for each setting from the flags and the file, and refuses keys that disagree.
class Gatherer {
 public:
  Gatherer(const Flags& flags, Settings& settings, Notes& notes)
      : flags_(flags), settings_(settings), notes_(notes) {
    for (const auto& [name, text] : flags.settings) values_[name] = {flag_of(name), text};
  }

  void add(const OptionValue& stated) {
    const std::string key = plain_word(stated.origin);
    if (stated.is_none()) return;
    if (key == "local_window_size" || (key == "is_causal" && stated.truth())) settings_.top_left_key = key;
    if (key == "top_left") put("alignment", {stated.origin, stated.truth() ? "top_left" : "bottom_right"});
    // An FP8 type for Q is kept separately, because the file may also give the model's 16-bit type as dtype.
    if (is_among(key, "dtype q_dtype q_data_type") && stated.fp8()) {
      if (!flags_.settings.contains("dtype")) settings_.q_fp8 = stated;
      return;
    }
    const SettingInfo* setting = setting_named(key);
    // The type of the cache matters only if it is FP8. Other values, such as vLLM's "auto", are ignored.
    if (setting != nullptr && (setting != setting_named("kv_dtype") || stated.fp8()))
      put(setting->name, stated);
    if (key == "kv_scale") {
      put("k_descale", stated);
      put("v_descale", stated);
    }
    if (is_among(key, kWindows)) add_window(key, stated);
    if (!is_unmodelled(key)) return;
    const auto numbers = numbers_in(stated.text);
    const auto neutral = [&](double value) { return value == (is_among(key, kOffAtOne) ? 1 : 0); };
    if (numbers && !is_among(key, kNeverOff) && std::ranges::all_of(*numbers, neutral)) return;
    reject_unmodelled(stated.origin);
  }

  const OptionValue* find(const char* name) const {
    const auto found = values_.find(name);
    return found == values_.end() || found->second.is_none() ? nullptr : &found->second;
  }

  /// Sets `target` if the setting, whose values are those of the enumeration E, is stated.
  template <NamedEnum E>
  void choose(const char* name, auto& target) const {
    if (const OptionValue* stated = find(name)) target = stated->choice<E>();
  }

 private:
  void put(const std::string& name, const OptionValue& stated) {
    if (flags_.settings.contains(name)) return;
    const OptionValue& first = values_.try_emplace(name, stated).first->second;
    const auto numbers = numbers_in(stated.text);
    if (plain_word(first.text) == plain_word(stated.text) || (numbers && numbers == numbers_in(first.text)))
      return;
    if (name == "causal" && first.truth() == stated.truth()) return;
    if (name.ends_with("descale") ? are_same_descales(first, stated)
                                  : stated.fp8() && stated.fp8() == first.fp8())
      return;
    reject(R"({} is "{}" but {} is "{}"; {} settles it)", first.origin, excerpt(first.text), stated.origin,
           excerpt(stated.text), flag_of(name));
  }

  /// Libraries agree on what a (left, right) pair means. A single number includes the row's own key in some
  /// libraries, but not in others.
  void add_window(const std::string& key, const OptionValue& stated) {
    const auto sides = numbers_in(open_sides(stated.text));
    if (!sides || sides->empty() || sides->size() > 2) {
      if (flags_.settings.contains("window_left")) return;
      stated.refuse("a pair such as (15, 0)");
    }
    const auto side = [&](const char* name, double keys) {
      put(name, {stated.origin, fmt::format("{}", keys)});
    };
    if (sides->size() == 2 || key == "local_window_size") {
      side("window_left", sides->front());
      return side("window_right", sides->back());
    }
    const double size = sides->front();
    if (size < 0 || flags_.settings.contains("window_left")) return;
    if (size == 0 || key != "sliding_window") {
      reject(
          "{0} is {1}, which libraries read differently; give --window-left {1} if a row sees that many keys "
          "before its own, or --window-left {2} if {3}",
          stated.origin, size, size - 1, size == 0 ? "there is no window" : "the count includes its own");
    }
    side("window_left", size - 1);
    settings_.window_is_one_number = true;
    add_note(notes_,
             "{} {} is taken to count the row's own key, as in Hugging Face and vLLM; if it does not, give "
             "--window-left {}",
             stated.origin, size, size);
  }

  static std::string open_sides(std::string text) {
    for (const char* none : {"None", "null"}) {
      for (std::size_t at = 0; (at = text.find(none, at)) != std::string::npos;) text.replace(at, 4, "  -1");
    }
    return text;
  }

  const Flags& flags_;
  Settings& settings_;
  Notes& notes_;
  std::map<std::string, OptionValue> values_;
};

int window_side(const OptionValue& stated) {
  if (stated.whole() >= -1) return stated.whole();
  reject(
      "{} has the side {}, which means no limit in FlashAttention-2 but an offset in FlashAttention-4; write "
      "-1 for no limit, or express an offset as a mask",
      stated.origin, stated.whole());
}

void read_library_names(const Archive& archive, Settings& settings) {
  const auto has_any = [&](std::string_view list) {
    return archive.has_name([&](const std::string& name) { return is_spelled(name, list); });
  };
  const bool heads_first = has_any(kHeadsFirstNames) || has_any("is_causal");
  if (heads_first == has_any(kTokensFirstNames)) return;
  settings.names_put_heads_first = heads_first;
  settings.names_fix_layout = !heads_first || has_any(kHeadsFirstNames) || settings.prefers_top_left;
}

/// Hugging Face's configurations give a window size even if the model does not use it.
bool turns_window_off(const Entry& entry) {
  return plain_word(entry.key) == "use_sliding_window" && is_spelled(entry.value, "false 0");
}

void read_options(const Gatherer& all, Settings& settings) {
  Options& options = settings.options;
  settings.causal_stated = all.find("causal") != nullptr;
  settings.alignment_stated = all.find("alignment") != nullptr;
  settings.window_right_stated = all.find("window_right") != nullptr;
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    const OptionValue* stated = all.find(option.name);
    if (stated == nullptr) return;
    T& value = options.*option.member;
    if constexpr (std::is_same_v<T, bool>) {
      value = stated->truth();
    } else if constexpr (NamedEnum<T>) {
      value = stated->choice<T>();
    } else if constexpr (std::is_same_v<T, int>) {
      value = option.off() < 0 ? window_side(*stated) : std::max(stated->whole(), 0);
      if (value != option.off() && value < option.least)
        stated->refuse(fmt::format("{} or more, or {} for none", option.least, option.off()));
    } else if constexpr (!Option<T, Slot>::kIsPerHead) {
      value = static_cast<float>(stated->number());
      if (std::is_same_v<T, float> && value < 0) stated->refuse("positive, or 0 for none");
    }
  });
}

void read_conventions(const Gatherer& all, Settings& settings) {
  Conventions& conventions = settings.conventions;
  all.choose<LseBase>("lse_base", conventions.lse_base);
  all.choose<AlibiShift>("alibi_shift", conventions.alibi_shift);
  if (const OptionValue* stated = all.find("empty_lse")) {
    conventions.empty_lse =
        plain_word(stated->text) == "inf" ? EmptyLse::plus_infinity : stated->choice<EmptyLse>();
    settings.empty_lse_stated = true;
  }
  if (const OptionValue* stated = all.find("keys_per_partial"))
    settings.arithmetic.keys_per_partial = stated->whole(1, limits::kLength);
  const OptionValue* steps = all.find("arithmetic");
  if (steps == nullptr) return;
  for (const std::string_view step : words_of_list(steps->text, "[]()'\", \t\r\n"))
    settings.arithmetic.steps.set(steps->choice<Step>(plain_word(step)));
}

void read_types(const Gatherer& all, Settings& settings) {
  if (const OptionValue* stated = all.find("dtype")) {
    if (stated->fp8()) {
      settings.q_fp8 = *stated;
    } else {
      settings.dtype = stated->dtype();
    }
  }
  if (const OptionValue* stated = all.find("out_dtype")) settings.out_dtype = stated->dtype();
  if (const OptionValue* stated = all.find("kv_dtype")) {
    if (!stated->fp8()) stated->refuse("one of " + kFp8Dtypes.text());
    settings.kv_fp8 = *stated;
  }
  for (std::size_t i = 0; i < kDescaleNames.size(); ++i) {
    if (const OptionValue* stated = all.find(kDescaleNames.at(i))) settings.descales.at(i) = *stated;
  }
}

/// In a layout such as P2HSD or PSH2D, the 2 is the axis that separates K from V.
void take_kv_axis_from_layout(Settings& settings) {
  std::string& layout = settings.kv_layout;
  std::erase_if(layout, [](char c) { return std::string_view("[], ").find(c) != std::string_view::npos; });
  const std::size_t two = layout.find('2');
  if (two == std::string::npos) return;
  if (settings.fused_kv.empty()) settings.fused_kv = layout.ends_with("2d") ? "columns" : std::to_string(two);
  layout.erase(two, 1);
}

void read_form(const Gatherer& all, Settings& settings) {
  for (const auto& [name, target] : {std::pair{"layout", &settings.layout},
                                     {"kv_layout", &settings.kv_layout},
                                     {"out_layout", &settings.out_layout},
                                     {"lse_layout", &settings.lse_layout},
                                     {"fused_kv", &settings.fused_kv}}) {
    if (const OptionValue* stated = all.find(name)) *target = plain_word(stated->text);
  }
  take_kv_axis_from_layout(settings);
  if (const OptionValue* stated = all.find("head_dim"))
    settings.head_dim = stated->whole(1, limits::kHeadSize);
  if (const OptionValue* stated = all.find("head_dim_v"))
    settings.head_dim_v = stated->whole(1, limits::kHeadSize);
  for (const auto& [name, target] : {std::pair{"q_lens", &settings.q_lens}, {"kv_lens", &settings.kv_lens}}) {
    const OptionValue* stated = all.find(name);
    if (stated == nullptr) continue;
    *target = numbers_in(stated->text);
    if (!*target) stated->refuse("a list such as 3,5");
  }
  all.choose<MaskTrue>("mask_true", settings.mask_true);
  all.choose<MaskedRows>("masked_rows", settings.masked_rows);
  all.choose<TreeKeys>("tree_keys", settings.tree_keys);
}

void read_stages(const Gatherer& all, Settings& settings) {
  if (const OptionValue* stated = all.find("block_rows"))
    settings.list_block.rows = stated->whole(1, limits::kListBlock);
  if (const OptionValue* stated = all.find("block_keys"))
    settings.list_block.keys = stated->whole(1, limits::kListBlock);
  all.choose<IndexKind>("index_kind", settings.index_kind);
  all.choose<SkippedIndices>("skipped_indices", settings.skipped_indices);
  all.choose<CacheState>("cache_state", settings.cache_state);
  if (const OptionValue* stated = all.find("scales_in_bf16")) settings.scales_in_bf16 = stated->truth();
  if (const OptionValue* stated = all.find("rotary_interleaved"))
    settings.rotary_interleaved = stated->truth();
  const OptionValue* format = all.find("kv_format");
  if (format == nullptr) return;
  const auto named = std::ranges::find(kNamedFormats, plain_word(format->text), &NamedFormat::name);
  if (named == kNamedFormats.end()) format->refuse("one of " + scaled_format_names());
  settings.kv_format = named->format;
}

void read_sinks_in_lse(const Gatherer& all, const Archive& archive, Settings& settings, Notes& notes) {
  const OptionValue* stated = all.find("sinks_in_lse");
  const auto is_list = [](const Array& array) { return role_named(array.name) == Role::indices; };
  const bool is_flashmla =
      archive.find("attn_sink") != nullptr && std::ranges::any_of(archive.arrays, is_list);
  if (stated == nullptr && !is_flashmla) return;
  settings.is_sinks_in_lse_settled = true;
  settings.conventions.sinks_in_lse = stated != nullptr && stated->truth();
  if (stated == nullptr)
    notes.emplace_back(
        "attn_sink is taken to be left out of the log-sum-exp, as in FlashMLA (--sinks-in-lse)");
}

/// A descale has at most the two axes [B, Hkv], and that of a scaled cache is a single number.
bool is_scale_tensor(const Array& array, const Archive& archive, const Flags& flags) {
  if (!is_spelled(array.name, "k_scale v_scale")) return false;
  const auto states_format = [](const Entry& entry) {
    return is_spelled(entry.key, "kv_format scaled_format") && !is_spelled(entry.value, "none null");
  };
  const bool has_format =
      flags.settings.contains("kv_format") || std::ranges::any_of(archive.metadata, states_format);
  return has_format ? array.rank() >= 2 : array.rank() >= 3 && array.count() > 1;
}

}  // namespace

bool is_setting(std::string_view name) {
  const std::string key = plain_word(name);
  return setting_named(key) != nullptr || is_among(key, kWindows) || is_unmodelled(key) ||
         is_among(key, kOnlyInFiles);
}

std::vector<std::string_view> setting_names() {
  std::vector<std::string_view> lists{"kv_scale top_left"};
  for (const SettingInfo& info : all_settings()) lists.insert(lists.end(), {info.name, info.other_names});
  lists.insert(lists.end(), {kWindows, kOffAtZero, kOffAtOne, kNeverOff});
  std::vector<std::string_view> all;
  for (const std::string_view list : lists) std::ranges::copy(words_of_list(list), std::back_inserter(all));
  return all;
}

Settings read_settings(const Archive& archive, const Flags& flags, Notes& notes) {
  constexpr std::int64_t kMostNumbers = 1 << 16;
  Settings settings{.prefers_top_left = flags.prefers_top_left};
  Gatherer all(flags, settings, notes);
  const bool has_no_window = std::ranges::any_of(archive.metadata, turns_window_off);
  for (const Entry& entry : archive.metadata) {
    if (!has_no_window || plain_word(entry.key) != "sliding_window") all.add({entry.key, entry.value});
  }
  for (const Array& array : archive.arrays) {
    if (!is_setting(array.name)) continue;
    if (is_scale_tensor(array, archive, flags)) {
      settings.scale_tensors.push_back(array.name);
      continue;
    }
    const bool readable = array.count() <= kMostNumbers && array.storage.is_plain();
    all.add({array.name,
             readable ? fmt::format("{}", fmt::join(array.values(kMostNumbers), ", "))
                      : "an array " + shape_text(array.shape),
             array});
  }
  read_library_names(archive, settings);
  read_options(all, settings);
  read_conventions(all, settings);
  read_types(all, settings);
  read_form(all, settings);
  read_stages(all, settings);
  read_sinks_in_lse(all, archive, settings, notes);
  return settings;
}

}  // namespace attnfuzz::recording
