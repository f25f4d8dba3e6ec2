#include "recording/unknown.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "recording/attention/mask.hpp"
#include "recording/io/metadata.hpp"
#include "recording/merge/reader.hpp"

namespace attnfuzz::recording {
namespace {

// Every list has spaces between its words.

/// These are arguments that tune a kernel or choose what it returns, and labels that people add to a dump.
constexpr std::string_view kHarmless =
    "format max_seqlen_q max_seqlen_k max_seq_len max_query_len enable_gqa deterministic return_attn_probs "
    "return_lse return_softmax_lse return_residual num_splits pack_gqa sm_margin scheduler_metadata "
    "fa_version "
    "implementation backend stream num_heads num_kv_heads page_size block_size rotary_interleaved rope_theta "
    "position_ids positions slot_mapping max_position_embeddings max_window_layers rope_scaling padding_side "
    "mask_token_id "
    "device seed note comment name label tag layer layer_idx layer_id layer_name step iteration epoch rank "
    "local_rank world_size model model_name timestamp version commit loss_scale";

/// A name sounds like an option if it contains one of these anywhere.
constexpr std::string_view kOptionStems =
    "mask scale scalar scaling multiplier norm_factor left_context right_context kv_start k_start q_start "
    "bias window causal sink spars alibi slope softcap capping temperature dropout "
    "sliding "
    "segment bidirection diagonal rotary topk top_k qk_norm score_mod pos_enc rel_pos relpos chunk_size "
    "chunk_len "
    "prefix_len pre_token next_token page_table block_table k_new v_new new_k new_v lookback lookahead";
/// It also does if one of its words is among these.
constexpr std::string_view kOptionWords =
    "cap temp tau alpha drop doc docs document documents swa local band banded chunked dilation rope align "
    "aligned alignment clip clamp tanh gate "
    "padding leftpad tril triu offset offsets indptr cu cumulative";
/// A name with one of these words gives lengths, and is harmless only if they are the call's.
constexpr std::string_view kLengthWords = "len lens length lengths seqlen seqlens seqused valid";
/// A key with one of these values sounds like an option, whatever its name.
constexpr std::string_view kOptionValues =
    "causal causal_bottom_right padding_causal sliding sliding_window sliding_attention chunked_attention "
    "local banded sparse block_sparse sigmoid relu linear alibi top_left bottom_right lower_right upper_left";
/// An array with one of these words is another result of the call or of its backward pass.
constexpr std::string_view kResultWords =
    "ref reference expected golden gold baseline eager naive grad grads gradients dq dk dv do dout";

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

bool has_word(std::string_view name, std::string_view list) {
  return std::ranges::any_of(words_in(name), [&](const std::string& word) { return is_among(word, list); });
}

bool has_stem(std::string_view name, std::string_view list) {
  const std::string word = plain_word(name);
  return std::ranges::any_of(words_of_list(list),
                             [&](std::string_view stem) { return word.find(stem) != std::string::npos; });
}

/// Whether so many slips or fewer turn one word into the other. A slip adds, drops or changes a letter, or
/// swaps two neighbours.
bool is_within(std::string_view a, std::string_view b, int slips) {
  const auto same = static_cast<std::size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
  a.remove_prefix(same);
  b.remove_prefix(same);
  if (a.empty() || b.empty()) return std::ssize(a) + std::ssize(b) <= slips;
  if (slips == 0) return false;
  const bool swapped = a.size() > 1 && b.size() > 1 && a[0] == b[1] && a[1] == b[0];
  return is_within(a.substr(1), b, slips - 1) || is_within(a, b.substr(1), slips - 1) ||
         is_within(a.substr(1), b.substr(1), slips - 1) ||
         (swapped && is_within(a.substr(2), b.substr(2), slips - 1));
}

/// Short words differ by one letter too easily, as task and mask do, so only a swap counts among them.
bool is_near(std::string_view word, std::string_view known) {
  const std::size_t shorter = std::min(word.size(), known.size());
  if (shorter < 5 && (shorter < 4 || !(std::ranges::is_permutation(word, known) || known.starts_with(word))))
    return false;
  return is_within(word, known, shorter >= 9 ? 2 : 1);
}

/// A known option or optional tensor that the name, or one of its words, nearly spells. Empty if there is
/// none.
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

/// An unused array or key, with what is known of its value.
struct Unused {
  std::string name;
  std::string text;                            ///< In plain words. It is empty for an array.
  std::optional<std::vector<double>> numbers;  ///< Set for a number or a short list.

  bool is_all(double value) const {
    return numbers && std::ranges::count(*numbers, value) == std::ssize(*numbers);
  }
};

/// Whether the value plainly turns off whatever the name stands for.
bool is_off(const Unused& item) {
  if (is_among(item.text, "none null no_mask no_bias [] ()")) return true;
  // This is the score that a kernel gives to a hidden key.
  if (has_stem(item.name, "mask_value mask_fill"))
    return item.numbers && item.numbers->size() == 1 && item.numbers->front() <= kHidden;
  // False turns these on, or changes the scale.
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

/// Whether the numbers only repeat the call's lengths, their sums or its sizes.
bool repeats_lengths(const Unused& item, const Arrangement& call) {
  if (!item.numbers) return false;
  for (const auto& [places, grid] : {std::pair{&call.lengths.q, &call.q}, {&call.lengths.kv, &call.k}}) {
    std::vector<double> lengths;
    std::vector<double> offsets{0};
    for (const Place& place : *places) {
      lengths.push_back(static_cast<double>(place.len));
      offsets.push_back(offsets.back() + lengths.back());
    }
    if (lengths.empty() || item.numbers == lengths || item.numbers == offsets) return true;
    const double longest = std::ranges::max(lengths);
    for (const double size : {longest, offsets.back(), static_cast<double>(grid->token.size)}) {
      if (item.numbers == std::vector{size}) return true;
    }
  }
  return false;
}

/// Why the name or the value is suspect, as words that follow the name. Empty if neither is.
std::string doubt_about_name(const Unused& item, const Arrangement* call) {
  if (plain_word(item.name) == "cache_position") {
    // A static cache has more slots than keys, and this is all that says how many are in use.
    const bool is_full = call == nullptr || !call->masks.empty() || !item.numbers || item.numbers->empty() ||
                         item.numbers->back() + 1 >= static_cast<double>(longest_of(call->lengths.kv));
    return is_full ? "" : "says that only some of K's slots hold keys (--kv-lens)";
  }
  const bool gives_lengths = has_word(item.name, kLengthWords);
  if (gives_lengths && !has_stem(item.name, kOptionStems)) {
    if (call == nullptr || has_word(item.name, "max") || repeats_lengths(item, *call)) return "";
    return "sounds like lengths, but is no name that attnfuzz knows, and differs from the call's";
  }
  if (const std::string_view known = near_miss_of(item.name); !known.empty())
    return fmt::format("is no name that attnfuzz knows, but is close to {}", known);
  if (has_stem(item.name, kOptionStems) || has_word(item.name, kOptionWords) ||
      plain_word(item.name).ends_with("cap"))
    return "sounds like an option, but is no name that attnfuzz knows";
  if (is_among(item.text, kOptionValues))
    return fmt::format("is \"{}\", which sounds like an option, but is no name that attnfuzz knows",
                       item.text);
  return "";
}

/// The same for the shape of an array.
std::string doubt_about_shape(const Array& array, const Arrangement& call) {
  if (array.rank() == 0 || is_spare_result(array.name)) return "";
  const auto sizes = [](const Grid& grid, const Places& places) {
    const std::int64_t longest = longest_of(places);
    return std::set{longest, grid.layout.starts_with('p') ? longest : grid.token.size};
  };
  const std::int64_t batch = std::ssize(call.lengths.q);
  const std::int64_t heads = call.q.head.size;
  const Shape& shape = array.shape;
  if (array.rank() == 1 && heads > 1 && shape[0] == heads && array.storage.is_floating())
    return "has a number for each head, as sinks and ALiBi's slopes do, but is no name that attnfuzz knows";
  const auto is_outer = [&](std::int64_t size) {
    return size == 1 || size == batch || size == heads || size == batch * heads;
  };
  const bool has_keys = array.count() > 1 && sizes(call.k, call.lengths.kv).contains(shape.back());
  const bool has_rows = array.rank() >= 2 && sizes(call.q, call.lengths.q).contains(shape[array.rank() - 2]);
  // Token ids also have an entry for each key, so without rows only a mask's type or axes tell.
  const bool is_like_mask = array.storage.kind == Storage::Kind::boolean || array.rank() >= 3;
  if (has_keys && (has_rows || is_like_mask) &&
      std::all_of(shape.begin(), shape.end() - (has_rows ? 2 : 1), is_outer))
    return "has the shape of the scores, as a mask or a bias does, but is no name that attnfuzz knows";
  return "";
}

void refuse_unknown(const std::string& name, const std::string& why) {
  if (why.empty()) return;
  throw Error(
      fmt::format("{0} {1}; give --tensor ROLE={0} with the tensor or option that it is, or --ignore {0} if "
                  "it changes nothing",
                  excerpt(name), why));
}

/// Such as q_1, k_1, v_1 and out_1 beside q, k, v and out.
void rule_out_further_call(const std::vector<Array>& unused) {
  const auto named = [&](std::string_view words) {
    return std::ranges::find_if(unused, [&](const Array& array) {
      return array.rank() >= 2 && has_word(array.name, words) && !is_spare_result(array.name);
    });
  };
  const auto q = named("q query queries");
  const auto out = named("o out output");
  if (q == unused.end() || out == unused.end() || named("k key keys kv") == unused.end()) return;
  throw Error(
      fmt::format("{0} and {1} may belong to a further call; save each call in a file or a dict of its own, "
                  "or give --ignore {1}",
                  excerpt(q->name), excerpt(out->name)));
}

}  // namespace

bool is_harmless(std::string_view name) { return is_among(plain_word(name), kHarmless); }

bool is_spare_result(std::string_view name) { return has_word(name, kResultWords); }

bool may_name_output(std::string_view name) { return has_word(name, kOutputWords) && !is_spare_result(name); }

bool is_known_name(std::string_view name) {
  return plain_word(name) == "cache_position" || is_tensor_name(name) || is_setting(name) ||
         is_harmless(name) || is_merge_name(name);
}

void rule_out_unknown(const Archive& unused, const Arrangement* call) {
  constexpr std::int64_t kMostNumbers = 1 << 16;
  for (const Entry& entry : unused.metadata) {
    const Unused item{entry.key, plain_word(entry.value), numbers_in(entry.value)};
    if (entry.unread) {
      throw Error(
          fmt::format("{0} is {1}, which only its own code could build, and attnfuzz runs no code from a "
                      "file; save it as a "
                      "tensor or a plain value, or give --ignore {0} if it changes nothing",
                      excerpt(entry.key), entry.value));
    }
    if (is_off(item)) continue;
    if (const auto role = role_named(entry.key); role > Role::lse && role < Role::q_nope) {
      throw Error(fmt::format(
          "{0} is \"{1}\", which cannot be read as a tensor; save it as an array, or give --ignore {0} if it "
          "changes nothing",
          excerpt(entry.key), excerpt(entry.value)));
    }
    refuse_unknown(entry.key, doubt_about_name(item, call));
  }
  if (call != nullptr) rule_out_further_call(unused.arrays);
  for (const Array& array : unused.arrays) {
    // A file may hold other outputs, and spares such as the parts from which Q was joined.
    if (is_tensor_name(array.name) || (is_result_name(array.name) && array.rank() >= 2)) continue;
    Unused item{array.name};
    if (array.rank() <= 1 && array.count() <= kMostNumbers && array.storage.is_plain())
      item.numbers = array.values(kMostNumbers);
    if (array.storage.kind == Storage::Kind::boolean && array.count() == 1 && item.is_all(0))
      item.text = "false";
    if (array.count() <= 2 && is_off(item) && plain_word(array.name) != "cache_position") continue;
    refuse_unknown(array.name, doubt_about_name(item, call));
    if (call != nullptr) refuse_unknown(array.name, doubt_about_shape(array, *call));
  }
}

}  // namespace attnfuzz::recording
