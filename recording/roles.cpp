#include "recording/roles.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "recording/grid.hpp"
#include "recording/metadata.hpp"

namespace attnfuzz::recording {
namespace {

using Words = std::vector<std::string>;

constexpr std::pair<Role, std::string_view> kOtherNames[] = {
    {Role::q, "query queries query_states xq"},
    {Role::k, "key keys key_states xk k_cache key_cache kcache k_pages k_buffer"},
    {Role::v, "value values value_states xv v_cache value_cache vcache v_pages v_buffer"},
    {Role::kv, "kv_cache kv_pages paged_kv_cache"},
    {Role::out, "o output attn_out attn_output attention_out attention_output result y"},
    {Role::lse, "softmax_lse logsumexp log_sumexp log_sum_exp"},
    {Role::cu_seqlens, "cu_seq_lens"},
    {Role::cu_seqlens_q, "cu_q_lens cu_seq_q cum_seq_q cu_seq_lens_q qo_indptr q_indptr query_start_loc"},
    {Role::cu_seqlens_k, "cu_seqlens_kv cu_kv_lens cu_seq_k cum_seq_k cu_seq_lens_k"},
    {Role::q_lens, "seqused_q seqlens_q seq_lens_q query_lens query_seq_lengths extend_seq_lens"},
    {Role::kv_lens,
     "seqused_k seq_lens seqlens seqlens_k seq_lens_k seq_lens_kv kv_seq_lens cache_seqlens context_lens "
     "lengths "
     "key_value_seq_lengths"},
    {Role::block_table, "block_tables page_table page_tables page_indices"},
    {Role::kv_indptr, "paged_kv_indptr"},
    {Role::kv_indices, "paged_kv_indices"},
    {Role::kv_last_page_len, "paged_kv_last_page_len last_page_len"},
    {Role::alibi_slopes, "alibi slopes"},
    {Role::sinks, "sink s_aux learnable_sink attention_sink attention_sinks"},
    {Role::mask, "attn_mask attention_mask atten_mask key_padding_mask causal_mask"},
    {Role::bias, "attn_bias attention_bias"}};

/// What callers pass and files carry, and the answer does not depend on.
constexpr std::string_view kHarmless =
    "format max_seqlen_q max_seqlen_k max_seq_len max_query_len enable_gqa deterministic return_attn_probs "
    "return_lse return_softmax_lse num_splits num_heads num_kv_heads page_size block_size device seed note";

std::string listed(const Words& words) {
  constexpr std::size_t kShown = 12;
  Words shown;
  for (std::size_t i = 0; i < std::min(words.size(), kShown); ++i) shown.push_back(excerpt(words[i]));
  if (words.size() > kShown) shown.emplace_back("...");
  return words.empty() ? "none" : fmt::format("{}", fmt::join(shown, ", "));
}

/// The name without its word for an output or a log-sum-exp: "_tpu" for out_tpu. Unset if it has no such
/// word.
std::optional<std::string> tag_of(std::string_view name, Role role) {
  if (role_named(name) == role) return "";
  const std::string word = plain_word(name);
  for (std::size_t at = 0; at < word.size();) {
    const std::size_t end = std::min(word.find_first_of("_.", at), word.size());
    if (role_named(word.substr(at, end - at)) == role) return word.substr(0, at) + word.substr(end);
    at = end + 1;
  }
  return std::nullopt;
}

class Casting {
 public:
  Casting(const Archive& archive, const Flags& flags) : archive_(archive), flags_(flags) {
    // Short lists, such as lengths, often lie among the options.
    for (const Entry& entry : archive.metadata) {
      if (role_named(entry.key) < Role::cu_seqlens || is_among(plain_word(entry.value), "none null"))
        continue;
      const auto numbers = numbers_in(entry.value);
      if (!numbers || archive.find(entry.key) != nullptr || archive_.find(entry.key) != nullptr) continue;
      archive_.arrays.push_back(Array::of(entry.key, *numbers));
    }
  }

  Cast cast(const Settings& settings, Notes& notes) {
    for (const std::string& pair : flags_.tensors) assign(pair);
    for (const std::string& name : flags_.outputs) cast_.outputs.push_back({take(name, "--output")});
    if (flags_.lses != Words{"none"}) take_named_lses();
    for (const Array& array : archive_.arrays) take_by_name(array);
    if (settings.q_lens) replace(Role::q_lens, *settings.q_lens);
    if (settings.kv_lens) replace(Role::kv_lens, *settings.kv_lens);
    require(Role::q);
    if (const Array* both = cast_.find(Role::kv)) part(*both, settings, notes);
    require(Role::k);
    require(Role::v);
    if (cast_.outputs.empty()) cast_.outputs.push_back({only_output()});
    for (std::size_t i = 0; i < cast_.outputs.size(); ++i) cast_.outputs[i].lse = lse_of(i);
    note_unused(notes);
    return std::move(cast_);
  }

 private:
  std::string contents() const {
    Words names;
    for (const Array& array : archive_.arrays) names.push_back(array.name);
    return "its arrays are: " + listed(names);
  }

  Array take(const std::string& name, const char* flag) {
    const Array* array = archive_.find(name);
    if (array == nullptr) {
      const std::string lack = fmt::format("has no array {} for {}; {}", excerpt(name), flag, contents());
      if (std::string_view(flag) == "--output") throw NoOutput(lack);
      throw Error(lack);
    }
    used_.insert(name);
    return *array;
  }

  void assign(const std::string& pair) {
    const std::size_t equals = pair.find('=');
    const auto role = role_named(pair.substr(0, equals));
    if (equals == std::string::npos || !role) {
      throw Error(fmt::format("--tensor must be ROLE=NAME with one of the roles {}, not \"{}\"",
                              fmt::join(names(Role{}), ", "), pair));
    }
    Array array = take(pair.substr(equals + 1), "--tensor");
    assigned_.insert(*role);
    if (role == Role::out) return cast_.outputs.push_back({std::move(array)});
    if (role == Role::lse) return lses_.push_back(std::move(array));
    cast_.inputs.insert_or_assign(*role, std::move(array));
  }

  void take_named_lses() {
    for (const std::string& name : flags_.lses) lses_.push_back(take(name, "--lse"));
    if (!lses_.empty() && lses_.size() != std::max<std::size_t>(cast_.outputs.size(), 1))
      throw Error("--lse must name one array for each output");
  }

  void take_by_name(const Array& array) {
    const auto role = role_named(array.name);
    if (!role || role == Role::out || role == Role::lse || assigned_.contains(*role) ||
        used_.contains(array.name))
      return;
    const auto [first, fresh] = cast_.inputs.try_emplace(*role, array);
    used_.insert(array.name);
    if (fresh) return;
    throw Error(fmt::format("both {0} and {1} could be {2}; give --tensor {2}={0} or --tensor {2}={1}",
                            first->second.name, array.name, name_of(*role)));
  }

  void replace(Role lengths, const std::vector<double>& values) {
    cast_.inputs.insert_or_assign(lengths, Array::of(flag_of(name_of(lengths)), values));
  }

  void require(Role role) const {
    if (cast_.find(role) != nullptr) return;
    throw Error(fmt::format("has no {0}; {1}. If one of them is it, give --tensor {0}=NAME", name_of(role),
                            contents()));
  }

  void part(const Array& both, const Settings& settings, Notes& notes) {
    for (const Role role : {Role::k, Role::v}) {
      if (const Array* own = cast_.find(role)) {
        throw Error(fmt::format("has both {0} and {1}; give --ignore for what the kernel did not attend to",
                                own->name, both.name));
      }
    }
    auto [k, v] = part_fused(both, cast_.inputs.at(Role::q), cast_.is_paged(), settings.fused_kv, notes);
    cast_.inputs.emplace(Role::k, std::move(k));
    cast_.inputs.emplace(Role::v, std::move(v));
  }

  /// Unused arrays that are as large as Q, but for the head size.
  Words could_be_outputs() const {
    const auto rows = [](const Array& array) {
      return array.count() / std::max<std::int64_t>(array.shape.back(), 1);
    };
    const Array& q = cast_.inputs.at(Role::q);
    Words found;
    for (const Array& array : archive_.arrays) {
      if (used_.contains(array.name) || array.rank() < 2 || q.rank() < 2 || tag_of(array.name, Role::lse))
        continue;
      if (rows(array) == rows(q) || array.count() == q.count() || tag_of(array.name, Role::out))
        found.push_back(array.name);
    }
    return found;
  }

  Array only_output() {
    Words named;
    for (const Array& array : archive_.arrays) {
      if (role_named(array.name) == Role::out && !used_.contains(array.name)) named.push_back(array.name);
    }
    if (named.size() == 1) return take(named.front(), "--output");
    if (named.empty()) named = could_be_outputs();
    if (named.empty()) throw NoOutput("has no output; " + contents());
    std::string list = listed(named);
    std::erase(list, ' ');
    throw Error("does not say which output to judge; give --output " + list);
  }

  /// out_tpu goes with lse_tpu, a with a_lse or lse_a, and a lone output with lse.
  std::optional<Array> lse_of(std::size_t index) {
    if (!flags_.lses.empty() || !lses_.empty())
      return index < lses_.size() ? std::optional(lses_[index]) : std::nullopt;
    const std::string name = plain_word(cast_.outputs[index].out.name);
    const auto own = tag_of(name, Role::out);
    const auto is_out = [](const Array& array) { return role_named(array.name) == Role::out; };
    const bool lone = cast_.outputs.size() == 1 && could_be_outputs().empty() &&
                      std::ranges::none_of(archive_.arrays, is_out);
    for (const Array& array : archive_.arrays) {
      const auto tag = tag_of(array.name, Role::lse);
      if (tag && (tag == own || tag == name + "_" || tag == "_" + name || (lone && tag->empty())))
        return take(array.name, "--lse");
    }
    return std::nullopt;
  }

  void note_unused(Notes& notes) const {
    const Words outputs = could_be_outputs();
    Words unused;
    const auto add = [&](const std::string& name) {
      if (!used_.contains(name) && !is_setting(name) && !is_among(plain_word(name), kHarmless))
        unused.push_back(name);
    };
    for (const Array& array : archive_.arrays) add(array.name);
    for (const Entry& entry : archive_.metadata) {
      if (!is_among(plain_word(entry.value), "none null")) add(entry.key);
    }
    for (const std::string& name : unused) {
      const std::string word = plain_word(name);
      const auto has = [&](const char* part) { return word.find(part) != std::string::npos; };
      if (!word.ends_with("cap") && !has("window") && !has("alibi") && !has("sink") && !has("causal"))
        continue;
      throw Error(excerpt(name) +
                  " sounds like an option, but is no name that attnfuzz knows; give that option's flag, and "
                  "--ignore " +
                  excerpt(name));
    }
    if (unused.empty()) return;
    notes.push_back("not used: " + listed(unused));
    if (!outputs.empty() && flags_.outputs.empty())
      notes.back() += fmt::format("; to compare outputs, give --output {},{}", cast_.outputs.front().out.name,
                                  excerpt(outputs.front()));
  }

  Archive archive_;
  const Flags& flags_;
  Cast cast_;
  std::vector<Array> lses_;
  std::set<Role> assigned_;
  std::set<std::string> used_;
};

}  // namespace

std::optional<Role> role_named(std::string_view name) {
  const std::string word = plain_word(name);
  for (const auto& [role, others] : kOtherNames) {
    if (word == name_of(role) || is_among(word, others)) return role;
  }
  return std::nullopt;
}

bool is_result_name(std::string_view name) { return tag_of(name, Role::out) || tag_of(name, Role::lse); }

Cast cast_roles(const Archive& archive, const Flags& flags, const Settings& settings, Notes& notes) {
  return Casting(archive, flags).cast(settings, notes);
}

}  // namespace attnfuzz::recording
