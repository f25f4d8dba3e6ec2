// The options of a recorded call, from its metadata and from flags. docs/reference/judge.md lists them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "problem/attention/semantics.hpp"
#include "recording/flags.hpp"
#include "recording/io/array.hpp"
#include "recording/option_value.hpp"

namespace attnfuzz::recording {

/// What was assumed, in words for the user.
using Notes = std::vector<std::string>;

/// Whether read_settings() takes care of metadata or an array of this name.
bool is_setting(std::string_view name);

/// Every name under which an option is known.
std::vector<std::string_view> setting_names();

/// What true, or a one, does in a mask.
enum class MaskTrue { keeps, hides, adds };
constexpr auto names(MaskTrue) { return std::array{"keeps", "hides", "adds"}; }

enum class MaskedRows { skip, zero, padding };
constexpr auto names(MaskedRows) { return std::array{"skip", "zero", "padding"}; }

/// The keys for which a tree's mask has entries: all of a request's, or as many of the last as it has rows.
enum class TreeKeys { all, draft };
constexpr auto names(TreeKeys) { return std::array{"all", "draft"}; }

struct Settings {
  Options options;
  Conventions conventions;
  Arithmetic arithmetic;
  bool causal_stated = false;
  bool alignment_stated = false;
  bool window_right_stated = false;
  bool empty_lse_stated = false;
  /// A key that PyTorch or JAX uses for dense calls, which they align top-left. Empty for none.
  std::string top_left_key;
  bool prefers_top_left = false;  ///< As in Flags.
  /// Set if the names are those of one library: true for PyTorch's, whose heads come before its tokens.
  std::optional<bool> names_put_heads_first;
  /// Whether those names rule out the other dense layout. is_causal alone does not, since JAX has it too.
  bool names_are_telling = false;
  bool window_is_one_number = false;

  std::optional<Dtype> dtype;  ///< Never FP8, and nor is the next.
  std::optional<Dtype> out_dtype;
  // Each is set only if it names an FP8 type.
  std::optional<OptionValue> q_fp8;
  std::optional<OptionValue> kv_fp8;
  /// No file or flag sets this. It reads bytes of an unnamed type as the fnuz kind of this type.
  std::optional<Dtype> fnuz;
  std::array<std::optional<OptionValue>, 3> descales;  ///< Of Q, K and V.
  // Each is empty if unstated.
  std::string layout;
  std::string kv_layout;
  std::string out_layout;
  std::string lse_layout;
  std::string fused_kv;
  std::optional<int> head_dim;
  std::optional<int> head_dim_v;
  std::optional<std::vector<double>> q_lens;  ///< Only from a flag.
  std::optional<std::vector<double>> kv_lens;

  std::optional<MaskTrue> mask_true;
  std::optional<MaskedRows> masked_rows;
  std::optional<TreeKeys> tree_keys;
};

/// Throws an Error for a value that makes no sense, or an option that the oracle does not have.
Settings read_settings(const Archive& archive, const Flags& flags, Notes& notes);

/// The metadata from which read_settings() gets these again. Sinks are a tensor.
std::vector<Entry> metadata_of(const Semantics& semantics);

}  // namespace attnfuzz::recording
