// Which array is which, by the names that libraries and people give them.
#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "problem/error.hpp"
#include "recording/array.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::recording {

// clang-format off
enum class Role {
  q, k, v, kv, out, lse, cu_seqlens, cu_seqlens_q, cu_seqlens_k, q_lens, kv_lens, block_table, kv_indptr,
  kv_indices, kv_last_page_len, alibi_slopes, sinks, mask, bias
};
constexpr auto names(Role) {
  return std::array{"q", "k", "v", "kv", "out", "lse", "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "q_lens",
                    "kv_lens", "block_table", "kv_indptr", "kv_indices", "kv_last_page_len", "alibi_slopes",
                    "sinks", "mask", "bias"};
}
// clang-format on

std::optional<Role> role_named(std::string_view name);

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

struct Cast {
  std::map<Role, Array> inputs;  ///< With Q, and with K and V even where the file has them in one array.
  std::vector<OutputArrays> outputs;

  const Array* find(Role role) const {
    const auto found = inputs.find(role);
    return found == inputs.end() ? nullptr : &found->second;
  }
  bool is_paged() const { return inputs.contains(Role::block_table) || inputs.contains(Role::kv_indices); }
};

/// Throws an Error that names the flag with which to settle a role that is missing or taken twice.
Cast cast_roles(const Archive& archive, const Flags& flags, const Settings& settings, Notes& notes);

}  // namespace attnfuzz::recording
