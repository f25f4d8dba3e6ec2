// The mask and score options of an attention call, and the table that describes them.
//
// Case files, validation, descriptions, generators, the shrinker, the C and Python interfaces, `judge` and
// `export` all walk the table. docs/internals/extending.md explains how to add an option.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "support/enums.hpp"

namespace attnfuzz {

/// The position of a request's row i among its keys is either kv_len - q_len + i, or i. The causal mask, the
/// window, ALiBi and the temperature all follow from that position.
enum class Alignment { bottom_right, top_left };
constexpr auto names(Alignment) { return std::array{"bottom_right", "top_left"}; }

/// These hold for every request of a call. The default value of each member turns the option off.
struct Options {
  bool causal = false;
  Alignment alignment = Alignment::bottom_right;
  int window_left = -1;
  int window_right = -1;  ///< A causal mask acts as a right window of 0.
  int chunk = 0;
  std::optional<float> scale;
  float softcap = 0;
  int temperature_len = 0;
  std::vector<float> sinks;  ///< One logit for each query head.

  bool operator==(const Options&) const = default;
};

struct OptionInfo {
  const char* name;     ///< Its key in case files, and its flag in `judge`.
  const char* feature;  ///< The feature that a call uses if the option is on.
  const char* text;     ///< How the description of a call shows it. {} stands for the value.
  const char* help;
  const char* aliases = "";  ///< Its names in libraries and dumps, separated by spaces.
  double example = 1;        ///< A value that clearly changes the answer of a small call.
  int least = 0;             ///< The smallest whole number that turns it on.
  int one_in = 4;            ///< Generators turn it on in one of this many calls.
  /// Set if a kernel would ignore the option rather than refuse it, so that probing cannot find it.
  bool is_opt_in = false;
  bool is_positional = false;  ///< Its effect depends on a row's position among the keys.
  const char* refines = "";    ///< A broader feature, which the call then uses too.
  const char* exported_as = name;
  const char* in_python = name;
};

/// `slot` returns the member of AttnfuzzCall, in <attnfuzz/subject.h>, through which a subject gets the
/// option.
template <class T, class Slot>
struct Option : OptionInfo {
  constexpr Option(T Options::* in_options, Slot in_call, OptionInfo info)
      : OptionInfo(info), member(in_options), slot(in_call) {}

  using Type = T;
  static constexpr bool kIsPerHead = std::is_same_v<T, std::vector<float>>;
  T off() const { return Options{}.*member; }
  bool is_on(const Options& options) const { return options.*member != off(); }

  T Options::* member;
  Slot slot;
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are names of members.
#define ATTNFUZZ_MEMBERS(in_options, in_call) \
  &Options::in_options, [](auto& call) -> auto& { return call.in_call; }

// clang-format off
inline constexpr std::tuple kOptions{
  Option(ATTNFUZZ_MEMBERS(causal, causal), {
    .name = "causal", .feature = "causal", .text = "causal",
    .help = "Each row sees only the keys up to its own; --no-causal says the opposite",
    .aliases = "is_causal use_causal_mask"}),
  Option(ATTNFUZZ_MEMBERS(alignment, top_left), {
    .name = "alignment", .feature = "top_left", .text = "top-left",
    .help = "Where the rows stand among the keys; PyTorch's is_causal means top_left",
    .one_in = 5, .is_positional = true, .in_python = "top_left"}),
  Option(ATTNFUZZ_MEMBERS(window_left, window_left), {
    .name = "window_left", .feature = "window", .text = "window {}",
    .help = "How many keys a row sees before its own; -1 means all",
    .aliases = "window_size_left left_window",
    .example = 3, .one_in = 3, .is_positional = true, .exported_as = "window_size_left"}),
  Option(ATTNFUZZ_MEMBERS(window_right, window_right), {
    .name = "window_right", .feature = "right_window", .text = "right window {}",
    .help = "How many keys a row sees after its own; -1 means all",
    .aliases = "window_size_right right_window",
    .one_in = 3, .is_positional = true, .refines = "window", .exported_as = "window_size_right"}),
  Option(ATTNFUZZ_MEMBERS(chunk, chunk), {
    .name = "chunk", .feature = "chunk", .text = "chunks of {}",
    .help = "The keys form chunks of this size, and a row sees only its own chunk",
    .aliases = "attention_chunk attention_chunk_size", .example = 7, .least = 1, .one_in = 6,
    .is_opt_in = true, .is_positional = true, .exported_as = "attention_chunk"}),
  Option(ATTNFUZZ_MEMBERS(scale, softmax_scale), {
    .name = "scale", .feature = "scale", .text = "scale {}",
    .help = "The factor on the scores [1/sqrt(head size)]",
    .aliases = "softmax_scale sm_scale scaling scale_value",
    .example = 0.4, .one_in = 3, .exported_as = "softmax_scale"}),
  Option(ATTNFUZZ_MEMBERS(softcap, softcap), {
    .name = "softcap", .feature = "softcap", .text = "cap {}", .help = "The soft cap on the scores",
    .aliases = "soft_cap logit_cap logits_soft_cap attn_logit_softcapping attn_logits_soft_cap "
               "logit_soft_cap logits_cap"}),
  Option(ATTNFUZZ_MEMBERS(temperature_len, temperature_len), {
    .name = "temperature_len", .feature = "temperature", .text = "temperature {}",
    .help = "The length in xAI's temperature", .aliases = "xai_temperature_len",
    .example = 2, .least = 2, .is_positional = true, .exported_as = "xai_temperature_len"}),
  Option(ATTNFUZZ_MEMBERS(sinks, sinks), {
    .name = "sinks", .feature = "sinks", .text = "sinks", .help = "One logit for each query head",
    .example = 3})};
// clang-format on
#undef ATTNFUZZ_MEMBERS

template <class Visit>
constexpr void for_each_option(Visit visit) {
  std::apply([&](const auto&... option) { (visit(option), ...); }, kOptions);
}

/// Whether the rows have the types of the members of `Aggregate`, in order, with no member left over.
template <class Aggregate, class... Row>
consteval bool has_a_row_for_each_member(const std::tuple<Row...>& /*rows*/) {
  return requires { Aggregate{typename Row::Type{}...}; } &&
         !requires { Aggregate{typename Row::Type{}..., {}}; };
}
static_assert(has_a_row_for_each_member<Options>(kOptions), "each member of Options needs a row in kOptions");

}  // namespace attnfuzz
