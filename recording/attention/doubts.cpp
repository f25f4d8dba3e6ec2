#include "recording/attention/doubts.hpp"

#include <fmt/core.h>

#include "recording/attention/input_types.hpp"
#include "recording/attention/mask.hpp"

namespace attnfuzz::recording {
namespace {

void add_stage_doubts(const Arrangement& call, const Settings& settings,
                      const std::function<Doubt&(std::string)>& add) {
  if (has_two_index_kinds(call) && !settings.index_kind) {
    add("the lists hold positions within a request; give --index-kind positions or --index-kind slots")
        .settings.index_kind = IndexKind::positions;
  }
  if (call.lists && !call.sinks.empty() && !settings.is_sinks_in_lse_settled) {
    add("the log-sum-exp leaves out the sink; give --sinks-in-lse false or --sinks-in-lse true")
        .settings.conventions.sinks_in_lse = false;
  }
  // The values of these two are not consulted when their layout is chosen.
  const auto has_choice = [&](const OutputGrids& grids) {
    return grids.max_logits.size() > 1 || (!settings.conventions.sinks_in_lse && grids.lse.size() > 1);
  };
  if (std::ranges::any_of(call.outputs, has_choice)) {
    Doubt& doubt = add("the log-sum-exp and max_logits have rows and heads swapped; give --lse-layout");
    for (OutputGrids& grids : doubt.call.outputs) {
      std::ranges::reverse(grids.lse);
      std::ranges::reverse(grids.max_logits);
    }
  }
  if (!call.scaled.empty() && call.scaled.front().rows().format().powers_of_two && !settings.scales_in_bf16) {
    add("the kernel rounds each scale to bf16, as FlashMLA does on SM90; give --scales-in-bf16 true or "
        "--scales-in-bf16 false")
        .settings.scales_in_bf16 = true;
  }
  if (!call.appended || !call.appended->rotary) return;
  if (!settings.rotary_interleaved) {
    Doubt& doubt =
        add("the rotation pairs the two halves of its columns; give --rotary-interleaved false or "
            "--rotary-interleaved true");
    doubt.call.appended->rotary->interleaved = false;
  }
  const Options& options = settings.options;
  const auto hides_nothing = [&](int side) { return side < 0 || side >= longest_of(call.lengths.kv); };
  if (!options.causal && std::max(options.window_left, options.window_right) >= 0 &&
      hides_nothing(options.window_left) && hides_nothing(options.window_right)) {
    Doubt& doubt =
        add("the window, which hides nothing, is dropped before Q is rotated, as in FlashAttention; give "
            "--window-left -1 --window-right -1");
    doubt.settings.options.window_left = doubt.settings.options.window_right = -1;
  }
}

}  // namespace

std::vector<Doubt> doubts_about(const Recording& recording, const RecordedOutput& output) {
  const Arrangement& call = recording.given();
  const Settings& settings = recording.settings();
  std::vector<Doubt> doubts;
  const auto add = [&](std::string condition) -> Doubt& {
    return doubts.emplace_back(Doubt{std::move(condition), call, settings});
  };

  // The inputs may have been widened before they were saved, or narrowed afterwards by autocast.
  const InputTypes& types = recording.input_types();
  const Dtype narrow = types.also_fits.value_or(output.semantics.out_dtype);
  if (!settings.dtype && types.q == Dtype::fp32 && narrow != Dtype::fp32) {
    add(fmt::format("the kernel received its fp32 inputs as {0}; give --dtype {0} or --dtype fp32",
                    name_of(narrow)))
        .settings.dtype = narrow;
  }
  const auto is_unnamed = [&](const Grid& grid) { return is_unnamed_fp8(grid.array, settings); };
  if (call.scaled.empty() && (is_unnamed(call.q) || is_unnamed(call.k) || is_unnamed(call.v))) {
    for (const Dtype type : kFp8Dtypes.members()) {
      add(fmt::format("its 8-bit inputs are {}fnuz, which the oracle does not model; if they are e4m3, give "
                      "--kv-dtype e4m3",
                      name_of(type)))
          .settings.fnuz = type;
    }
  }
  if (!settings.mask_true && may_choose_keys(call)) {
    // GPT-2 and nanoGPT keep their causal triangle in a buffer named bias.
    const std::string& name = call.masks.front().array.name;
    Doubt& doubt = add(fmt::format(
        "the ones and zeros of {} are a boolean mask; give {}--mask-true keeps or --mask-true adds", name,
        call.first_is_mask ? "" : "--tensor mask=" + name + " with "));
    doubt.call.first_is_mask = true;
    doubt.settings.mask_true = MaskTrue::keeps;
  }
  if (recording.judges_masked_rows()) {
    add("fully masked rows are not judged. Libraries differ on such rows, so give --masked-rows zero or "
        "--masked-rows skip")
        .settings.masked_rows = MaskedRows::skip;
  }
  // A model keeps is_causal set during decoding, although it then passes no mask to its kernel.
  const bool is_decode = longest_of(call.lengths.q) == 1;
  if (!settings.alignment_stated && settings.top_left_key == "is_causal" &&
      (call.q.layout == "thd" || is_decode)) {
    const bool is_top_left = recording.outline().options.alignment == Alignment::top_left;
    Settings& other =
        add(fmt::format("is_causal aligns the rows {}; give --alignment top_left or --alignment bottom_right",
                        is_top_left ? "bottom-right, as in SGLang" : "top-left, as in PyTorch"))
            .settings;
    other.alignment_stated = true;
    other.options.alignment = is_top_left ? Alignment::bottom_right : Alignment::top_left;
  }
  const Options& options = settings.options;
  if (settings.window_is_one_number && !options.causal && !settings.window_right_stated) {
    add(fmt::format("the window has two sides; give --window-right {} or --window-right -1",
                    options.window_left))
        .settings.options.window_right = options.window_left;
  }
  if (!settings.masked_rows && call.first_is_mask && call.masks.front().token.size == 1 && !is_decode) {
    add("the rows whose own key is masked are padding; give --masked-rows padding or --masked-rows skip")
        .settings.masked_rows = MaskedRows::padding;
  }
  if (call.lengths.may_count_rows) {
    add("the KV lengths are also the query lengths, and the remaining rows are padding; give --q-lens")
        .call.lengths.q = call.lengths.kv;
  }
  add_stage_doubts(call, settings, add);
  return doubts;
}

}  // namespace attnfuzz::recording
