#include "recording/roles.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "recording/io/metadata.hpp"

namespace attnfuzz::recording {
namespace {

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
     "lengths key_value_seq_lengths"},
    {Role::block_table, "block_tables page_table page_tables page_indices"},
    {Role::kv_indptr, "paged_kv_indptr"},
    {Role::kv_indices, "paged_kv_indices"},
    {Role::kv_last_page_len, "paged_kv_last_page_len last_page_len"},
    {Role::cache_batch_idx, "kv_batch_idx"},
    {Role::cache_leftpad, "leftpad_k"},
    {Role::topk_length, "topk_lengths topk_lens"},
    {Role::alibi_slopes, "alibi slopes"},
    {Role::sinks, "sink s_aux learnable_sink attention_sink attention_sinks attn_sink"},
    {Role::mask, "attn_mask attention_mask atten_mask key_padding_mask causal_mask"},
    {Role::bias, "attn_bias attention_bias"},
    {Role::tree_mask, "custom_mask qq_bias"},
    {Role::mask_indptr, ""},
    {Role::k_scales, "k_scale_cache k_cache_sf k_sf"},
    {Role::v_scales, "v_scale_cache v_cache_sf v_sf"},
    {Role::kv_scales, "kv_cache_sf"},
    {Role::rotary_cos, ""},
    {Role::rotary_sin, ""},
    {Role::indices, "topk_indices indices_in_kvcache"},
    {Role::q_nope, "ql_nope"},
    {Role::q_pe, "q_rope"},
    {Role::k_nope, "ckv ckv_cache kv_c kv_c_cache compressed_kv"},
    {Role::k_pe, "kpe kpe_cache k_pe_cache k_rope"},
    {Role::qv, "q_v"},
    {Role::table_rows, "req_pool_indices b_req_idx"}};

}  // namespace

std::optional<Role> role_named(std::string_view name) {
  static const auto kRoles = [] {
    std::unordered_map<std::string_view, Role> roles;
    for (const Role role : every<Role>()) roles.emplace(name_of(role), role);
    for (const auto& [role, others] : kOtherNames) {
      for (const std::string_view other : words_of_list(others)) roles.emplace(other, role);
    }
    return roles;
  }();
  const auto found = kRoles.find(plain_word(name));
  return found == kRoles.end() ? std::nullopt : std::optional(found->second);
}

bool is_tensor_name(std::string_view name) {
  const auto lists = {kSpareQ, kSpareCache, kSlotTables, kSpareLengths, kSpareTrees};
  return role_named(name) ||
         std::ranges::any_of(lists, [&](std::string_view list) { return is_spelled(name, list); });
}

std::vector<std::string_view> optional_tensor_names() {
  std::vector<std::string_view> all;
  for (const auto& [role, others] : kOtherNames) {
    if (role <= Role::lse || role >= Role::q_nope) continue;
    all.push_back(name_of(role));
    std::ranges::copy(words_of_list(others), std::back_inserter(all));
  }
  return all;
}

bool is_query_name(std::string_view name) {
  const auto role = role_named(name);
  return role == Role::q || role == Role::q_nope || is_spelled(name, kSpareQ);
}

std::optional<std::string> tag_of(std::string_view name, Role role) {
  const std::string word = plain_word(name);
  if (role_named(leaf_of(word)) == role) return word.substr(0, word.rfind('/') + 1);
  for (std::size_t at = 0; at < word.size();) {
    const std::size_t end = std::min(word.find_first_of("_./", at), word.size());
    if (role_named(word.substr(at, end - at)) == role) return word.substr(0, at) + word.substr(end);
    at = end + 1;
  }
  return std::nullopt;
}

bool is_result_name(std::string_view name) { return tag_of(name, Role::out) || tag_of(name, Role::lse); }

std::string listed(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 12;
  std::vector<std::string> shown;
  for (std::size_t i = 0; i < std::min(names.size(), kShown); ++i) shown.push_back(excerpt(names[i]));
  if (names.size() > kShown) shown.emplace_back("...");
  return names.empty() ? "none" : fmt::format("{}", fmt::join(shown, ", "));
}

std::string contents_of(const Archive& archive) {
  std::vector<std::string> names(archive.arrays.size());
  std::ranges::transform(archive.arrays, names.begin(), &Array::name);
  std::string text = "its arrays are: " + listed(names);
  if (const auto unread = std::ranges::find_if(archive.metadata, &Entry::unread);
      unread != archive.metadata.end())
    text += fmt::format("; and {} is {}, which attnfuzz does not read", excerpt(unread->key), unread->value);
  return text;
}

const Array& array_for_flag(const Archive& archive, const std::string& name, std::string_view flag) {
  if (const Array* array = archive.find(name)) return *array;
  const std::string lack =
      fmt::format("has no array {} for {}; {}", excerpt(name), flag, contents_of(archive));
  if (flag == "--output") throw NoOutput(lack);
  throw Error(lack);
}

void check_lse_count(std::size_t lses, std::size_t outputs) {
  if (lses > 0 && lses != std::max<std::size_t>(outputs, 1))
    throw Error("--lse must name one array for each output");
}

}  // namespace attnfuzz::recording
