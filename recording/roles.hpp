// The role of an array in a call, such as Q or the output, as told by the names that libraries give it.
#pragma once

#include <fmt/format.h>

#include <optional>
#include <string_view>
#include <vector>

#include "recording/io/array.hpp"
#include "recording/io/metadata.hpp"

namespace attnfuzz::recording {

// clang-format off
enum class Role {
  q, k, v, kv, out, lse, cu_seqlens, cu_seqlens_q, cu_seqlens_k, q_lens, kv_lens, block_table, kv_indptr,
  kv_indices, kv_last_page_len, cache_batch_idx, cache_leftpad, topk_length, alibi_slopes, sinks, mask, bias,
  tree_mask, mask_indptr, k_scales, v_scales, kv_scales, k_new, v_new, rotary_cos, rotary_sin,
  // The roles below are filled only if the call needs them, since a file may hold such arrays unused.
  q_nope, q_pe, k_nope, k_pe, qv, k_extend, v_extend, table_rows, indices, max_logits
};
constexpr auto names(Role) {
  return std::array{"q", "k", "v", "kv", "out", "lse", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "q_lens",
                    "kv_lens", "block_table", "kv_indptr", "kv_indices", "kv_last_page_len",
                    "cache_batch_idx", "cache_leftpad", "topk_length", "alibi_slopes", "sinks", "mask",
                    "bias", "tree_mask", "mask_indptr", "k_scales", "v_scales", "kv_scales", "k_new", "v_new",
                    "rotary_cos", "rotary_sin", "q_nope", "q_pe", "k_nope", "k_pe", "qv", "k_extend",
                    "v_extend", "table_rows", "indices", "max_logits"};
}
// clang-format on

// These names are used only if no array has one of the usual names for the role.
inline constexpr std::string_view kSpareQ = "q_extend";
inline constexpr std::string_view kSpareCache = "kv_buffer kv_cache_fused kv_c_and_k_pe_cache blocked_k";
inline constexpr std::string_view kSlotTables = "req_to_token req_to_tokens";
inline constexpr std::string_view kSpareLengths = "kv_len_arr";
inline constexpr std::string_view kSpareTrees = "packed_custom_mask tree_attn_bias";

std::optional<Role> role_named(std::string_view name);

/// Whether an array of this name could fill some role.
bool is_tensor_name(std::string_view name);

/// Returns every name for the tensors that a call can do without, such as lengths, tables and masks.
std::vector<std::string_view> optional_tensor_names();

/// Whether this is a name for Q, or for the first of its two parts in MLA.
bool is_query_name(std::string_view name);

/// Removes the role's word from a name, so "out_tpu" gives "_tpu". Returns nothing if there is none.
std::optional<std::string> tag_of(std::string_view name, Role role);

/// Whether the name is, or contains as a word, a name for an output or a log-sum-exp, as out_tpu does.
bool is_result_name(std::string_view name);

/// Thrown if a recording has its inputs, but lacks the output that is to be judged.
class NoOutput : public Error {
 public:
  using Error::Error;
};

/// Joins names for a message, and shortens a long list.
std::string listed(const std::vector<std::string>& names);
/// Lists the arrays of a file, for a message that says that one is missing.
std::string contents_of(const Archive& archive);

/// Returns the array that `flag` names. A missing one is an Error, or NoOutput if the flag is --output.
const Array& array_for_flag(const Archive& archive, const std::string& name, std::string_view flag);

/// Splits the ROLE=NAME of a --tensor flag. `find_role` looks the role up in the operation's enumeration.
template <NamedEnum E>
std::pair<E, std::string> split_assignment(const std::string& pair,
                                           std::optional<E> (*find_role)(std::string_view)) {
  const std::size_t equals = pair.find('=');
  const std::optional<E> role = find_role(plain_word(pair.substr(0, equals)));
  if (role && equals != std::string::npos) return {*role, pair.substr(equals + 1)};
  reject("--tensor must be ROLE=NAME with one of the roles {}, not \"{}\"", fmt::join(names(E{}), ", "),
         pair);
}

/// Throws an Error unless the user named no log-sum-exp, or one for each output.
void check_lse_count(std::size_t lses, std::size_t outputs);

[[noreturn]] inline void reject_both(const std::string& one, const std::string& other) {
  reject("has both {} and {}; give --ignore for the one that the kernel did not use", excerpt(one),
         excerpt(other));
}

}  // namespace attnfuzz::recording
