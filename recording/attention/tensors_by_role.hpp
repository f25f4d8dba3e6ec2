// Gives each array of an attention call its role.
#pragma once

#include <map>

#include "recording/roles.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::recording {

struct OutputArrays {
  Array out;
  std::optional<Array> lse;
};

/// A scaled K or V as it is stored.
struct ScaledArrays {
  ScaledRows rows;
  Array codes;
  std::optional<Array> scales;  ///< They have the axes of the codes, with a column for each block.
};

struct TensorsByRole {
  std::map<Role, Array> inputs;       ///< Always has Q, K and V, even if the file has K and V in one array.
  std::vector<OutputArrays> outputs;  ///< Empty only if the flags ask for the inputs alone.
  /// For Q or K, the further arrays whose columns follow those of its entry in `inputs`.
  std::map<Role, std::vector<Array>> further_columns;
  bool v_in_k = false;
  std::vector<ScaledArrays> scaled;  ///< K, and then V if it is a tensor of its own. Empty without scales.
  bool is_pool = false;              ///< K is pages, but only the lists of keys say which slots are used.
  std::string kv_layout;             ///< Set only if the form of the cache allows just one layout.
  /// The axis along which a fused cache was split, if the cache could also hold alternating heads.
  std::string ambiguous_kv_axis;
  /// The items that have no role, and are neither options nor known to be harmless.
  Archive unused;

  bool has(Role role) const { return inputs.contains(role); }
  const Array* find(Role role) const {
    const auto found = inputs.find(role);
    return found == inputs.end() ? nullptr : &found->second;
  }
  /// Returns the size of the last axis, including any further columns.
  std::int64_t columns_of(Role role) const;
  bool has_table() const { return has(Role::block_table) || has(Role::kv_indices); }
  bool is_paged() const { return has_table() || is_pool; }
};

/// If no array or several arrays fit a required role, this throws an Error that names the flag to use.
TensorsByRole assign_roles(const Archive& archive, const Flags& flags, const Settings& settings,
                           Notes& notes);

/// The step of assign_roles() that finds Q, K and V in arrays that hold several of them, or only part of one.
/// It splits a fused cache, joins the two parts of MLA, finds V inside K, and reads the older vLLM's cache.
/// It also sets the codes of a scaled cache aside. If it finds no V, that role stays empty.
void assemble_operands(TensorsByRole& tensors, const Settings& settings, Notes& notes);

}  // namespace attnfuzz::recording
