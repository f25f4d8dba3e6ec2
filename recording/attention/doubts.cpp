#include "recording/attention/doubts.hpp"

#include <fmt/core.h>

#include "recording/attention/input_types.hpp"
#include "recording/attention/mask.hpp"

namespace attnfuzz::recording {

std::vector<Doubt> doubts_about(const Recording& recording, const RecordedOutput& output) {
  const Arrangement& call = recording.arrangement();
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
  if (is_unnamed(call.q) || is_unnamed(call.k) || is_unnamed(call.v)) {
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
    const bool is_top_left = output.semantics.options.alignment == Alignment::top_left;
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
  return doubts;
}

}  // namespace attnfuzz::recording
