#include "recording/settings.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "problem/attention/validate.hpp"
#include "recording/attention/descales.hpp"
#include "recording/io/metadata.hpp"
#include "support/error.hpp"

namespace attnfuzz::recording {
namespace {

const SettingInfo kOtherSettings[] = {
    {"dtype", "fp16|bf16|fp32|e4m3|e5m2", "The type that the kernel was given", "q_dtype"},
    {"out_dtype", "fp16|bf16|fp32", "The type that it wrote", "output_dtype"},
    {"kv_dtype", "e4m3|e5m2", "The FP8 type of K and V", "kv_cache_dtype kv_data_type"},
    {"q_descale", "X,X", "What an FP8 Q is multiplied by: one, or one per KV head", "q_scale descale_q"},
    {"k_descale", "X,X", "The same for K", "k_scale descale_k"},
    {"v_descale", "X,X", "The same for V", "v_scale descale_v"},
    {"layout", "AXES", "Of Q, such as thd, bshd or bhsd", "q_layout input_layout"},
    {"kv_layout", "AXES", "Of K and V, such as those or, for pages, pshd, phsd or p2hsd"},
    {"out_layout", "AXES", "Of the output"},
    {"lse_layout", "AXES", "Of the log-sum-exp, such as ht, th, bhs or bsh"},
    {"fused_kv", "AXIS|heads|columns", "What parts K from V in a tensor that holds both"},
    {"head_dim", "N", "The head size, where heads and columns are one axis", "head_size"},
    {"head_dim_v", "N", "V's head size, where V lies in one tensor with K [the output's]"},
    {"q_lens", "N,N", "The rows of each request"},
    {"kv_lens", "N,N", "The keys of each request"},
    {"mask_true", "keeps|hides|adds", "What true or 1 in a mask does to a key; adds is for a floating one"},
    {"masked_rows", "skip|zero|padding",
     "Rows that a mask leaves no key are not judged, or must be zero; padding also skips rows whose own key "
     "it hides [skip]"},
    {"tree_keys", "all|draft", "The keys for which a tree's mask has entries"},
    {"lse_base", "e|2", "Of the log-sum-exp [e]"},
    {"empty_lse", "-inf|+inf", "The log-sum-exp of a row without keys [either]"},
    {"alibi_shift", "NAME",
     "What ALiBi shifts the log-sum-exp by: position, position_without_window, length_difference or row "
     "[none]"},
    {"arithmetic", "STEP,STEP", "Coarser steps that the kernel takes, as in a contract"},
    {"keys_per_partial", "N", "With narrow_partials, as in a contract"}};

const std::vector<SettingInfo> kSettings = [] {
  std::vector<SettingInfo> all;
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    std::string values = std::is_same_v<T, bool> ? "" : std::is_same_v<T, int> ? "N" : "X";
    if constexpr (NamedEnum<T>) values = fmt::format("{}", fmt::join(names(T{}), "|"));
    // An option with a number for each head is a tensor.
    if (!option.kIsPerHead) all.push_back({option.name, values, option.help, option.aliases});
  });
  std::ranges::copy(kOtherSettings, std::back_inserter(all));
  return all;
}();

constexpr std::string_view kWindows =
    "window window_size sliding_window sliding_window_size local_window_size";

constexpr std::string_view kBothDescales = "kv_scale";
/// A truth value that stands for the alignment.
constexpr std::string_view kTopLeft = "top_left";

// Only libraries of one dense layout have these names.
constexpr std::string_view kHeadsFirstNames = "attn_mask enable_gqa";
constexpr std::string_view kTokensFirstNames =
    "softmax_scale window_size softcap alibi_slopes cache_seqlens block_table local_window_size";

/// Options that change the answer in a way that the oracle does not model, unless they have a neutral value.
constexpr std::string_view kOffAtZero = "dropout dropout_p cache_leftpad leftpad_k";
constexpr std::string_view kOffAtOne = "keep_prob";
constexpr std::string_view kNeverOff =
    "rotary_cos rotary_sin cache_batch_idx segment_ids q_segment_ids kv_segment_ids";

bool is_unmodelled(std::string_view key) {
  return is_among(key, kOffAtZero) || is_among(key, kOffAtOne) || is_among(key, kNeverOff);
}

/// Lengths in a file are tensors.
const SettingInfo* setting_named(std::string_view key) {
  const auto found = std::ranges::find_if(kSettings, [&](const SettingInfo& info) {
    return key == info.name || is_among(key, info.other_names);
  });
  return found == std::end(kSettings) || key.ends_with("_lens") ? nullptr : &*found;
}

/// The one value of each setting.
class Gatherer {
 public:
  Gatherer(const Flags& flags, Notes& notes) : flags_(flags), notes_(notes) {
    for (const auto& [name, text] : flags.settings) values_[name] = {flag_of(name), text};
  }

  void add(const OptionValue& given) {
    const std::string key = plain_word(given.origin);
    if (given.is_none()) return;
    if (key == "local_window_size" || (key == "is_causal" && given.truth())) top_left_key = key;
    if (key == kTopLeft) put("alignment", {given.origin, given.truth() ? "top_left" : "bottom_right"});
    // A file may give the model's type beside that of an FP8 Q.
    if (is_among(key, "dtype q_dtype q_data_type") && given.fp8()) {
      if (!flags_.settings.contains("dtype")) q_fp8 = given;
      return;
    }
    const SettingInfo* setting = setting_named(key);
    // Of a cache's type only FP8 is news, and not vLLM's "auto", say.
    if (setting != nullptr && (setting != setting_named("kv_dtype") || given.fp8()))
      put(setting->name, given);
    if (key == kBothDescales) {
      put("k_descale", given);
      put("v_descale", given);
    }
    if (is_among(key, kWindows)) add_window(key, given);
    if (!is_unmodelled(key)) return;
    const auto numbers = numbers_in(given.text);
    const auto neutral = [&](double value) { return value == (is_among(key, kOffAtOne) ? 1 : 0); };
    if (numbers && !is_among(key, kNeverOff) && std::ranges::all_of(*numbers, neutral)) return;
    throw Error(fmt::format(
        "has {0}, which the oracle does not model; if it had no effect, give --ignore {0}", given.origin));
  }

  const OptionValue* find(const char* name) const {
    const auto found = values_.find(name);
    return found == values_.end() || found->second.is_none() ? nullptr : &found->second;
  }

  std::string top_left_key;
  bool window_is_one_number = false;
  std::optional<OptionValue> q_fp8;

 private:
  void put(const std::string& name, const OptionValue& given) {
    if (flags_.settings.contains(name)) return;
    const OptionValue& first = values_.try_emplace(name, given).first->second;
    const auto numbers = numbers_in(given.text);
    if (plain_word(first.text) == plain_word(given.text) || (numbers && numbers == numbers_in(first.text)))
      return;
    if (name == "causal" && first.truth() == given.truth()) return;
    if (name.ends_with("descale") ? are_same_descales(first, given)
                                  : given.fp8() && given.fp8() == first.fp8())
      return;
    throw Error(fmt::format(R"({} is "{}" but {} is "{}"; {} settles it)", first.origin, excerpt(first.text),
                            given.origin, excerpt(given.text), flag_of(name)));
  }

  /// Libraries agree on a pair. A single number counts the row's own key in some of them.
  void add_window(const std::string& key, const OptionValue& given) {
    const auto sides = numbers_in(open_sides(given.text));
    if (!sides || sides->empty() || sides->size() > 2) {
      if (flags_.settings.contains("window_left")) return;
      given.refuse("a pair such as (15, 0)");
    }
    const auto side = [&](const char* name, double keys) {
      put(name, {given.origin, fmt::format("{}", keys)});
    };
    if (sides->size() == 2 || key == "local_window_size") {
      side("window_left", sides->front());
      return side("window_right", sides->back());
    }
    const double size = sides->front();
    if (size < 0 || flags_.settings.contains("window_left")) return;
    if (size == 0) {
      throw Error(given.origin +
                  " is 0, which libraries read differently; give --window-left 0 if a row sees no key before "
                  "its own, "
                  "or --window-left -1 if there is no window");
    }
    if (key != "sliding_window") {
      throw Error(
          fmt::format("{0} is {1}, which libraries read differently; give --window-left {1} if a row sees "
                      "that many keys before its own, or --window-left {2} if the count includes its own",
                      given.origin, size, size - 1));
    }
    side("window_left", size - 1);
    window_is_one_number = true;
    notes_.push_back(
        fmt::format("{} {} is taken to count the row's own key, as in Hugging Face and vLLM; if it "
                    "does not, give --window-left {}",
                    given.origin, size, size));
  }

  static std::string open_sides(std::string text) {
    for (const char* none : {"None", "null"}) {
      for (std::size_t at = 0; (at = text.find(none, at)) != std::string::npos;) text.replace(at, 4, "  -1");
    }
    return text;
  }

  const Flags& flags_;
  Notes& notes_;
  std::map<std::string, OptionValue> values_;
};

int window_side(const OptionValue& given) {
  if (given.whole() >= -1) return given.whole();
  throw Error(
      fmt::format("{} has the side {}, which FlashAttention-2 takes for no limit and FlashAttention-4 for an "
                  "offset; write -1 "
                  "for no limit, and give an offset as a mask",
                  given.origin, given.whole()));
}

void read_library_names(const Archive& archive, Settings& settings) {
  const auto has_any = [&](std::string_view list) {
    const auto is_listed = [&](const std::string& name) { return is_among(plain_word(name), list); };
    return std::ranges::any_of(archive.arrays, is_listed, &Array::name) ||
           std::ranges::any_of(archive.metadata, is_listed, &Entry::key);
  };
  const bool heads_first = has_any(kHeadsFirstNames) || has_any("is_causal");
  if (heads_first == has_any(kTokensFirstNames)) return;
  settings.names_put_heads_first = heads_first;
  settings.names_are_telling = !heads_first || has_any(kHeadsFirstNames) || settings.prefers_top_left;
}

/// Hugging Face's configurations give a window's size also when the model does not use it.
bool turns_window_off(const Entry& entry) {
  return plain_word(entry.key) == "use_sliding_window" && is_among(plain_word(entry.value), "false 0");
}

void read_options(const Gatherer& all, Settings& settings) {
  Options& options = settings.options;
  settings.causal_stated = all.find("causal") != nullptr;
  settings.alignment_stated = all.find("alignment") != nullptr;
  settings.window_right_stated = all.find("window_right") != nullptr;
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    const OptionValue* given = all.find(option.name);
    if (given == nullptr) return;
    T& value = options.*option.member;
    if constexpr (std::is_same_v<T, bool>) {
      value = given->truth();
    } else if constexpr (NamedEnum<T>) {
      value = given->choice<T>();
    } else if constexpr (std::is_same_v<T, int>) {
      value = option.off() < 0 ? window_side(*given) : std::max(given->whole(), 0);
      if (value != option.off() && value < option.least)
        given->refuse(fmt::format("{} or more, or {} for none", option.least, option.off()));
    } else if constexpr (!Option<T, Slot>::kIsPerHead) {
      value = static_cast<float>(given->number());
      if (std::is_same_v<T, float> && value < 0) given->refuse("positive, or 0 for none");
    }
  });
}

void read_conventions(const Gatherer& all, Settings& settings) {
  Conventions& conventions = settings.conventions;
  if (const OptionValue* given = all.find("lse_base")) conventions.lse_base = given->choice<LseBase>();
  if (const OptionValue* given = all.find("alibi_shift"))
    conventions.alibi_shift = given->choice<AlibiShift>();
  if (const OptionValue* given = all.find("empty_lse")) {
    conventions.empty_lse =
        plain_word(given->text) == "inf" ? EmptyLse::plus_infinity : given->choice<EmptyLse>();
    settings.empty_lse_stated = true;
  }
  if (const OptionValue* given = all.find("keys_per_partial"))
    settings.arithmetic.keys_per_partial = given->whole(1, limits::kLength);
  const OptionValue* steps = all.find("arithmetic");
  if (steps == nullptr) return;
  constexpr std::string_view kBetween = "[]()'\", ";
  const std::string list = plain_word(steps->text);
  for (std::size_t at = list.find_first_not_of(kBetween); at != std::string::npos;) {
    const std::size_t end = list.find_first_of(kBetween, at);
    settings.arithmetic.steps.set(steps->choice<Step>(list.substr(at, end - at)));
    at = list.find_first_not_of(kBetween, end);
  }
}

void read_types(const Gatherer& all, Settings& settings) {
  settings.q_fp8 = all.q_fp8;
  if (const OptionValue* given = all.find("dtype")) {
    if (given->fp8()) {
      settings.q_fp8 = *given;
    } else {
      settings.dtype = given->dtype();
    }
  }
  if (const OptionValue* given = all.find("out_dtype")) settings.out_dtype = given->dtype();
  if (const OptionValue* given = all.find("kv_dtype")) {
    if (!given->fp8()) given->refuse("one of " + kFp8Dtypes.text());
    settings.kv_fp8 = *given;
  }
  for (std::size_t i = 0; i < kDescaleNames.size(); ++i) {
    if (const OptionValue* given = all.find(kDescaleNames.at(i))) settings.descales.at(i) = *given;
  }
}

/// In a layout such as P2HSD or PSH2D, the 2 says what parts K from V.
void take_parting_from_layout(Settings& settings) {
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
    if (const OptionValue* given = all.find(name)) *target = plain_word(given->text);
  }
  take_parting_from_layout(settings);
  if (const OptionValue* given = all.find("head_dim")) settings.head_dim = given->whole(1, limits::kHeadSize);
  if (const OptionValue* given = all.find("head_dim_v"))
    settings.head_dim_v = given->whole(1, limits::kHeadSize);
  for (const auto& [name, target] : {std::pair{"q_lens", &settings.q_lens}, {"kv_lens", &settings.kv_lens}}) {
    const OptionValue* given = all.find(name);
    if (given == nullptr) continue;
    *target = numbers_in(given->text);
    if (!*target) given->refuse("a list such as 3,5");
  }
  if (const OptionValue* given = all.find("mask_true")) settings.mask_true = given->choice<MaskTrue>();
  if (const OptionValue* given = all.find("masked_rows")) settings.masked_rows = given->choice<MaskedRows>();
  if (const OptionValue* given = all.find("tree_keys")) settings.tree_keys = given->choice<TreeKeys>();
}

}  // namespace

std::span<const SettingInfo> all_settings() { return kSettings; }

std::string flag_of(std::string_view name) {
  std::string flag = "--" + std::string(name);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

bool is_setting(std::string_view name) {
  const std::string key = plain_word(name);
  return setting_named(key) != nullptr || is_among(key, kWindows) || is_unmodelled(key) ||
         key == kBothDescales || key == kTopLeft || key == "q_data_type";
}

std::vector<std::string_view> setting_names() {
  std::vector<std::string_view> all{kBothDescales, kTopLeft};
  const auto add = [&](std::string_view list) {
    std::ranges::copy(words_of_list(list), std::back_inserter(all));
  };
  for (const SettingInfo& info : kSettings) {
    add(info.name);
    add(info.other_names);
  }
  for (const std::string_view list : {kWindows, kOffAtZero, kOffAtOne, kNeverOff}) add(list);
  return all;
}

Settings read_settings(const Archive& archive, const Flags& flags, Notes& notes) {
  constexpr std::int64_t kMostNumbers = 1 << 16;
  Gatherer all(flags, notes);
  const bool has_no_window = std::ranges::any_of(archive.metadata, turns_window_off);
  for (const Entry& entry : archive.metadata) {
    if (!has_no_window || plain_word(entry.key) != "sliding_window") all.add({entry.key, entry.value});
  }
  for (const Array& array : archive.arrays) {
    if (!is_setting(array.name)) continue;
    const bool readable = array.count() <= kMostNumbers && array.storage.is_plain();
    all.add({array.name,
             readable ? fmt::format("{}", fmt::join(array.values(kMostNumbers), ", "))
                      : "an array " + shape_text(array.shape),
             array});
  }
  Settings settings{.top_left_key = all.top_left_key,
                    .prefers_top_left = flags.prefers_top_left,
                    .window_is_one_number = all.window_is_one_number};
  read_library_names(archive, settings);
  read_options(all, settings);
  read_conventions(all, settings);
  read_types(all, settings);
  read_form(all, settings);
  return settings;
}

std::vector<Entry> metadata_of(const Semantics& semantics) {
  const Options& options = semantics.options;
  const Conventions& conventions = semantics.conventions;
  std::vector<Entry> entries;
  const auto put = [&](bool needed, const char* key, const auto& value) {
    if (needed) entries.push_back({key, fmt::format("{}", value)});
  };
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    const T& value = options.*option.member;
    if constexpr (std::is_integral_v<T>) {
      put(std::is_same_v<T, bool> || option.is_on(options), option.exported_as, value);
    } else if constexpr (NamedEnum<T>) {
      put(option.is_on(options), option.exported_as, name_of(value));
    } else if constexpr (!Option<T, Slot>::kIsPerHead) {
      // The shortest form of an fp32 number is another number to a reader in fp64, so all its digits are
      // written.
      put(option.is_on(options), option.exported_as, double{std::optional<float>(value).value_or(0)});
    }
  });
  put(conventions.lse_base != LseBase::e, "lse_base", name_of(conventions.lse_base));
  put(conventions.empty_lse != EmptyLse::minus_infinity, "empty_lse", name_of(conventions.empty_lse));
  put(conventions.alibi_shift != AlibiShift::none, "alibi_shift", name_of(conventions.alibi_shift));
  put(!semantics.arithmetic.steps.empty(), "arithmetic", semantics.arithmetic.steps.text());
  put(semantics.arithmetic.steps.has(Step::narrow_partials), "keys_per_partial",
      semantics.arithmetic.keys_per_partial);
  return entries;
}

}  // namespace attnfuzz::recording
