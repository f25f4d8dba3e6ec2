// Which array is which, by the names that libraries and people give them.
#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "recording/io/array.hpp"
#include "recording/settings.hpp"
#include "support/error.hpp"

namespace attnfuzz::recording {

// clang-format off
enum class Role {
  q, k, v, kv, out, lse, cu_seqlens, cu_seqlens_q, cu_seqlens_k, q_lens, kv_lens, block_table, kv_indptr,
  kv_indices, kv_last_page_len, alibi_slopes, sinks, mask, bias, tree_mask, mask_indptr,
  // The rest are looked for only where a call needs them, since a file may hold them as spares.
  q_nope, q_pe, k_nope, k_pe, qv, k_extend, v_extend, table_rows
};
constexpr auto names(Role) {
  return std::array{"q", "k", "v", "kv", "out", "lse", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "q_lens",
                    "kv_lens", "block_table", "kv_indptr", "kv_indices", "kv_last_page_len", "alibi_slopes",
                    "sinks", "mask", "bias", "tree_mask", "mask_indptr", "q_nope", "q_pe", "k_nope", "k_pe",
                    "qv", "k_extend", "v_extend", "table_rows"};
}
// clang-format on

// These names count only where no array has a usual name for the role.
inline constexpr std::string_view kSpareQ = "q_extend";
inline constexpr std::string_view kSpareCache = "kv_buffer kv_cache_fused kv_c_and_k_pe_cache blocked_k";
inline constexpr std::string_view kSlotTables = "req_to_token req_to_tokens";
inline constexpr std::string_view kSpareLengths = "kv_len_arr";
inline constexpr std::string_view kSpareTrees = "packed_custom_mask tree_attn_bias";

std::optional<Role> role_named(std::string_view name);

/// Whether the reader takes an array of this name for some role, if a call needs that role.
bool is_tensor_name(std::string_view name);

/// Every name for the lengths, tables, masks and other tensors that a call can do without.
std::vector<std::string_view> optional_tensor_names();

/// Whether it is a name for Q, or for its first part.
bool is_query_name(std::string_view name);

/// The name without its word for an output or a log-sum-exp: "_tpu" for out_tpu. Unset if it has no such
/// word.
std::optional<std::string> tag_of(std::string_view name, Role role);

/// Whether the name is that of an output or a log-sum-exp, or has one as a word, as out_tpu does.
bool is_result_name(std::string_view name);

/// The recording has inputs, but not the output that was named, or nothing that could be one.
class NoOutput : public Error {
 public:
  using Error::Error;
};

struct OutputArrays {
  Array out;
  std::optional<Array> lse;
};

struct TensorsByRole {
  std::map<Role, Array> inputs;       ///< With Q, and with K and V even where the file has them in one array.
  std::vector<OutputArrays> outputs;  ///< Empty only if the flags ask for the inputs alone.
  /// Of Q or K: the arrays whose columns follow those of its entry in `inputs`.
  std::map<Role, std::vector<Array>> further_columns;
  bool v_in_k = false;
  std::string kv_layout;  ///< Empty unless the form of the cache leaves only one.
  /// The axis by which a fused cache was parted, if it could also hold alternating heads. Else empty.
  std::string doubtful_parting;
  Archive
      unused;  ///< The arrays and keys that have no role, and are neither options nor known to be harmless.

  const Array* find(Role role) const {
    const auto found = inputs.find(role);
    return found == inputs.end() ? nullptr : &found->second;
  }
  /// The size of the last axis, with further columns.
  std::int64_t columns_of(Role role) const;
  bool is_paged() const { return inputs.contains(Role::block_table) || inputs.contains(Role::kv_indices); }
};

/// Throws an Error that names the flag with which to settle a role that is missing or taken twice.
TensorsByRole cast_roles(const Archive& archive, const Flags& flags, const Settings& settings, Notes& notes);

}  // namespace attnfuzz::recording
