// The options of a recorded call, from its metadata and from flags. docs/judge.md lists them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "problem/semantics.hpp"
#include "recording/array.hpp"
#include "recording/flags.hpp"

namespace attnfuzz::recording {

/// What was assumed, in words for the user.
using Notes = std::vector<std::string>;

/// Whether `word` is among the `words`, which spaces separate.
bool is_among(std::string_view word, std::string_view words);

/// Whether read_settings() takes care of metadata or an array of this name.
bool is_setting(std::string_view name);

enum class MaskTrue { keeps, hides };
constexpr auto names(MaskTrue) { return std::array{"keeps", "hides"}; }

enum class MaskedRows { skip, zero };
constexpr auto names(MaskedRows) { return std::array{"skip", "zero"}; }

struct Settings {
  Options options;
  Conventions conventions;
  Arithmetic arithmetic;
  bool causal_stated = false;
  bool alignment_stated = false;
  bool empty_lse_stated = false;
  /// A key that PyTorch or JAX uses for dense calls, which they align top-left. Empty for none.
  std::string top_left_key;

  std::optional<Dtype> dtype;
  std::optional<Dtype> out_dtype;
  // Each is empty if unstated.
  std::string layout;
  std::string kv_layout;
  std::string out_layout;
  std::string lse_layout;
  std::string fused_kv;
  std::optional<int> head_dim;
  std::optional<std::vector<double>> q_lens;  ///< Only from a flag.
  std::optional<std::vector<double>> kv_lens;

  std::optional<MaskTrue> mask_true;
  std::optional<MaskedRows> masked_rows;
};

/// Throws an Error for a value that makes no sense, or an option that the oracle does not have.
Settings read_settings(const Archive& archive, const Flags& flags, Notes& notes);

/// The metadata from which read_settings() gets these again. Sinks are a tensor.
std::vector<Entry> metadata_of(const Semantics& semantics);

}  // namespace attnfuzz::recording
