#include "recording/unknown.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "recording/numbers.hpp"
#include "recording/operations.hpp"
#include "recording/roles.hpp"

namespace attnfuzz::recording {
namespace {

/// These are arguments that tune a kernel or choose what it returns, and labels that people add to a dump.
constexpr std::string_view kHarmless =
    "format max_seqlen_q max_seqlen_k max_seq_len max_query_len enable_gqa deterministic return_attn_probs "
    "return_lse return_softmax_lse return_residual num_splits pack_gqa sm_margin scheduler_metadata "
    "fa_version implementation backend stream num_heads num_kv_heads page_size block_size "
    "is_fp8_kvcache tile_scheduler_metadata kv_quant_mode use_token_head_sf "
    "rope_theta position_ids positions slot_mapping max_position_embeddings max_window_layers rope_scaling "
    "padding_side mask_token_id device seed note comment name label tag layer layer_idx layer_id layer_name "
    "step iteration epoch rank local_rank world_size model model_name timestamp version commit loss_scale";

/// A name sounds like an option if it contains one of these anywhere.
constexpr std::string_view kOptionStems =
    "mask scale scalar scaling multiplier norm_factor left_context right_context kv_start k_start q_start "
    "bias window causal sink spars alibi slope softcap capping temperature dropout sliding segment "
    "bidirection diagonal rotary topk top_k qk_norm score_mod pos_enc rel_pos relpos chunk_size chunk_len "
    "prefix_len pre_token next_token page_table block_table k_new v_new new_k new_v lookback lookahead "
    "block_ind block_idx block_cnt block_count kv_num_blocks";
/// A name also sounds like an option if one of its words is among these.
constexpr std::string_view kOptionWords =
    "cap temp tau alpha drop doc docs document documents swa local band banded chunked dilation rope align "
    "aligned alignment clip clamp tanh gate padding leftpad tril triu offset offsets indptr cu cumulative sf";
/// A name with one of these words gives lengths, which are harmless only if they match the call's.
constexpr std::string_view kLengthWords = "len lens length lengths seqlen seqlens seqused valid";
/// A key with one of these values sounds like an option, whatever its name.
constexpr std::string_view kOptionValues =
    "causal causal_bottom_right padding_causal sliding sliding_window sliding_attention chunked_attention "
    "local banded sparse block_sparse sigmoid relu linear alibi top_left bottom_right lower_right upper_left";
/// An array with one of these words is the result of a reference implementation.
constexpr std::string_view kReferenceWords = "ref reference expected golden gold baseline eager naive";
constexpr std::string_view kGradientWords = "grad grads gradients dq dk dv do dout";

/// An array with one of these words, and the output's shape, may be another kernel's output.
constexpr std::string_view kOutputWords =
    "o out outs output outputs result res actual got mine ours kernel test";

std::vector<std::string> words_in(std::string_view name) {
  std::vector<std::string> words(1);
  bool after_lower = false;
  for (const unsigned char letter : name) {
    if (std::isalpha(letter) == 0 || (after_lower && std::isupper(letter) != 0)) words.emplace_back();
    if (std::isalpha(letter) != 0) words.back() += static_cast<char>(std::tolower(letter));
    after_lower = std::islower(letter) != 0;
  }
  std::erase(words, "");
  return words;
}

bool has_stem(std::string_view name, std::string_view list) {
  const std::string word = plain_word(name);
  return std::ranges::any_of(words_of_list(list),
                             [&](std::string_view stem) { return word.find(stem) != std::string::npos; });
}

/// Whether at most `edits` edits turn one word into the other. An edit adds, drops or changes a letter, or
/// swaps two neighbours.
bool is_within(std::string_view a, std::string_view b, int edits) {
  const auto same = static_cast<std::size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
  a.remove_prefix(same);
  b.remove_prefix(same);
  if (a.empty() || b.empty()) return std::ssize(a) + std::ssize(b) <= edits;
  if (edits == 0) return false;
  const bool swapped = a.size() > 1 && b.size() > 1 && a[0] == b[1] && a[1] == b[0];
  return is_within(a.substr(1), b, edits - 1) || is_within(a, b.substr(1), edits - 1) ||
         is_within(a.substr(1), b.substr(1), edits - 1) ||
         (swapped && is_within(a.substr(2), b.substr(2), edits - 1));
}

/// Whether `word` could be a misspelling of `known`. Unrelated short words often differ by one letter, as
/// task and mask do, so for those only a swap or a missing last letter counts.
bool is_near(std::string_view word, std::string_view known) {
  const std::size_t shorter = std::min(word.size(), known.size());
  if (shorter < 5 && (shorter < 4 || !(std::ranges::is_permutation(word, known) || known.starts_with(word))))
    return false;
  return is_within(word, known, shorter >= 9 ? 2 : 1);
}

/// Returns the known option or optional tensor that the name, or one of its words, nearly spells, if any.
std::string_view near_miss_of(const std::string& path) {
  constexpr std::string_view kCoreWords = "causal window softcap alibi sliding mask bias";
  const std::string leaf = plain_word(leaf_of(path));
  for (const auto& all : {setting_names(), optional_tensor_names()}) {
    for (const std::string_view known : all) {
      if (is_near(leaf, known)) return known;
    }
  }
  for (const std::string& word : words_in(path)) {
    for (const std::string_view known : words_of_list(kCoreWords)) {
      if (word != known && is_near(word, known)) return known;
    }
  }
  return "";
}

/// Whether the value plainly turns off whatever the name stands for.
bool is_off(const Unused& item) {
  if (is_among(item.text, "none null no_mask no_bias [] ()")) return true;
  // Such a key gives the score of a masked key. Any large negative value has the usual effect.
  if (has_stem(item.name, "mask_value mask_fill"))
    return item.numbers && item.numbers->size() == 1 && item.numbers->front() <= kMaskedScore;
  // With these names, false turns something on or changes the scale.
  if (has_word(item.name, "no non not disable skip without full global") ||
      has_stem(item.name, "bidirection"))
    return false;
  // A factor of 1 does nothing, but a scale of 1 for the scores is not the default.
  if (has_stem(item.name, "scal"))
    return item.is_all(1) &&
           (has_stem(item.name, "descale") || has_word(item.name, "o out output p prob k v kv"));
  if (is_among(item.text, "false off no disabled")) return true;
  if (has_word(item.name, "use enable has is with") && item.is_all(0)) return true;
  if (has_stem(item.name, "window lookback lookahead _token")) return item.is_all(-1);
  return item.is_all(has_stem(item.name, "temperature") ? 1 : 0);
}

std::string doubt_about_name(const Unused& item) {
  if (sounds_like_lengths(item.name)) return "";
  if (const std::string_view known = near_miss_of(item.name); !known.empty())
    return fmt::format("is not a name that attnfuzz knows, but is close to {}", known);
  if (has_stem(item.name, kOptionStems) || has_word(item.name, kOptionWords) ||
      plain_word(item.name).ends_with("cap"))
    return "sounds like an option, but is not a name that attnfuzz knows";
  if (is_among(item.text, kOptionValues))
    return fmt::format("is \"{}\", which sounds like an option, but is not a name that attnfuzz knows",
                       item.text);
  return "";
}

void check_unused(const Unused& item, const Suspicion& also) {
  std::string why = doubt_about_name(item);
  if (why.empty() && also) why = also(item);
  if (why.empty()) return;
  reject(
      "{0} {1}; give --tensor ROLE={0} to say which tensor or option it is, or --ignore {0} if it changes "
      "nothing",
      excerpt(item.name), why);
}

}  // namespace

bool has_word(std::string_view name, std::string_view list) {
  return std::ranges::any_of(words_in(name), [&](const std::string& word) { return is_among(word, list); });
}

bool sounds_like_lengths(std::string_view name) {
  return has_word(name, kLengthWords) && !has_stem(name, kOptionStems);
}

Archive unused_items(Archive archive, const std::function<bool(const std::string&)>& is_used) {
  const auto is_settled = [&](const std::string& name) {
    return is_used(name) || is_setting(name) || is_spelled(name, kHarmless);
  };
  std::erase_if(archive.arrays, [&](const Array& array) { return is_settled(array.name); });
  std::erase_if(archive.metadata, [&](const Entry& entry) {
    return is_settled(entry.key) || is_spelled(entry.value, "none null");
  });
  return archive;
}

bool is_reference_name(std::string_view name) { return has_word(name, kReferenceWords); }

bool is_spare_result(std::string_view name) {
  return is_reference_name(name) || has_word(name, kGradientWords);
}

bool may_name_output(std::string_view name) { return has_word(name, kOutputWords) && !is_spare_result(name); }

bool is_known_name(std::string_view name) {
  return plain_word(name) == "cache_position" || is_operation_tensor(name) || is_setting(name) ||
         is_spelled(name, kHarmless);
}

void rule_out_unknown(const Archive& unused, const Suspicion& also) {
  constexpr std::int64_t kMostNumbers = 1 << 16;
  for (const Entry& entry : unused.metadata) {
    const Unused item{entry.key, plain_word(entry.value), numbers_in(entry.value)};
    if (entry.unread) {
      reject(
          "{0} is {1}, which can only be loaded by running its code, and attnfuzz never runs code from a "
          "file; save it as a tensor or a plain value, or give --ignore {0} if it changes nothing",
          excerpt(entry.key), entry.value);
    }
    if (is_off(item)) continue;
    if (const auto role = role_named(entry.key); role > Role::lse && role < Role::q_nope) {
      reject(
          "{0} is \"{1}\", which cannot be read as a tensor; save it as an array, or give --ignore {0} if it "
          "changes nothing",
          excerpt(entry.key), excerpt(entry.value));
    }
    check_unused(item, also);
  }
  for (const Array& array : unused.arrays) {
    // A file may hold other outputs, and leftovers such as the parts from which Q was joined.
    if (is_tensor_name(array.name) || (is_result_name(array.name) && array.rank() >= 2)) continue;
    Unused item{.name = array.name, .array = &array};
    if (array.rank() <= 1 && array.count() <= kMostNumbers && array.storage.is_plain())
      item.numbers = array.values(kMostNumbers);
    if (array.storage.kind == Storage::Kind::boolean && array.count() == 1 && item.is_all(0))
      item.text = "false";
    if (array.count() <= 2 && is_off(item) && plain_word(array.name) != "cache_position") continue;
    check_unused(item, also);
  }
}

}  // namespace attnfuzz::recording
