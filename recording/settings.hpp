// The options of a recorded call, from its metadata and from flags. docs/reference/judge.md lists them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "problem/attention/key_lists.hpp"
#include "problem/attention/semantics.hpp"
#include "problem/tensor/scaled_format.hpp"
#include "recording/flags.hpp"
#include "recording/io/array.hpp"
#include "recording/option_value.hpp"

namespace attnfuzz::recording {

/// Sentences that tell the user what the reader assumed.
using Notes = std::vector<std::string>;

template <class... Args>
void add_note(Notes& notes, fmt::format_string<Args...> format, Args&&... args) {
  notes.push_back(fmt::format(format, std::forward<Args>(args)...));
}

/// Whether read_settings() handles a metadata key or an array of this name.
bool is_setting(std::string_view name);

/// Returns every name under which an option is known.
std::vector<std::string_view> setting_names();

/// What a true entry, or a one, in a mask does to its key.
enum class MaskTrue { keeps, hides, adds };
constexpr auto names(MaskTrue) { return std::array{"keeps", "hides", "adds"}; }

enum class MaskedRows { skip, zero, padding };
constexpr auto names(MaskedRows) { return std::array{"skip", "zero", "padding"}; }

/// The keys that a tree mask covers: all of a request's keys, or only the last q_len, which are the draft's.
enum class TreeKeys { all, draft };
constexpr auto names(TreeKeys) { return std::array{"all", "draft"}; }

/// What an entry of a list counts: the slots of all of K, or the keys of its own request.
enum class IndexKind { slots, positions };
constexpr auto names(IndexKind) { return std::array{"slots", "positions"}; }

/// The entries that a kernel skips: only -1, or any that is out of range.
enum class SkippedIndices { minus_one, any };
constexpr auto names(SkippedIndices) { return std::array{"minus_one", "any"}; }

/// Whether a cache was saved before or after the call that appends to it.
enum class CacheState { before, after };
constexpr auto names(CacheState) { return std::array{"before", "after"}; }

struct Settings {
  Options options;
  Conventions conventions;
  Arithmetic arithmetic;
  bool causal_stated = false;
  bool alignment_stated = false;
  bool window_right_stated = false;
  bool empty_lse_stated = false;
  /// The key, if any, that implies PyTorch's or JAX's top-left alignment for dense calls, such as is_causal.
  std::string top_left_key;
  bool prefers_top_left = false;  ///< As in Flags.
  /// Set if the names belong to one library. It is true for PyTorch, which puts heads before tokens.
  std::optional<bool> names_put_heads_first;
  /// Whether those names rule out the other dense layout. is_causal alone does not, since JAX has it too.
  bool names_fix_layout = false;
  bool window_is_one_number = false;

  std::optional<Dtype> dtype;  ///< Neither this nor `out_dtype` is ever FP8.
  std::optional<Dtype> out_dtype;
  // These two are set only if the stated type is FP8.
  std::optional<OptionValue> q_fp8;
  std::optional<OptionValue> kv_fp8;
  /// Makes the reader take bytes of an unnamed 8-bit type as the fnuz variant of this type. No file or flag
  /// sets it. It serves to test whether that would explain a mismatch.
  std::optional<Dtype> fnuz;
  std::array<std::optional<OptionValue>, 3> descales;  ///< Of Q, K and V.
  // Each of these is empty unless the file or a flag states it.
  std::string layout;
  std::string kv_layout;
  std::string out_layout;
  std::string lse_layout;
  std::string fused_kv;
  std::optional<int> head_dim;
  std::optional<int> head_dim_v;
  std::optional<std::vector<double>> q_lens;  ///< Only flags set these. In a file, lengths are tensors.
  std::optional<std::vector<double>> kv_lens;

  std::optional<MaskTrue> mask_true;
  std::optional<MaskedRows> masked_rows;
  std::optional<TreeKeys> tree_keys;

  bool is_sinks_in_lse_settled = false;  ///< It is stated, or the sinks have FlashMLA's name.
  ListBlock list_block;
  std::optional<IndexKind> index_kind;
  std::optional<SkippedIndices> skipped_indices;
  std::optional<ScaledFormat> kv_format;
  std::optional<bool> scales_in_bf16;
  /// The arrays named k_scale or v_scale that hold a scaled cache's scales, and not a descale.
  std::vector<std::string> scale_tensors;
  std::optional<bool> rotary_interleaved;
  std::optional<CacheState> cache_state;
};

[[noreturn]] inline void reject_unmodelled(const std::string& name, const char* aside = "") {
  reject("has {0}{1}, which the oracle does not model; if it had no effect, give --ignore {0}", name, aside);
}

/// Throws an Error for a value that makes no sense, or an option that the oracle does not have.
Settings read_settings(const Archive& archive, const Flags& flags, Notes& notes);

}  // namespace attnfuzz::recording
