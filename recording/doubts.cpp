#include "recording/doubts.hpp"

#include <fmt/core.h>

#include "recording/fp8.hpp"
#include "recording/mask.hpp"

namespace attnfuzz::recording {

std::vector<Doubt> doubts_about(const Recording& recording, const RecordedOutput& output) {
  const Arrangement& call = recording.arrangement();
  const Settings& settings = recording.settings();
  std::vector<Doubt> doubts;
  const auto add = [&](std::string condition) -> Doubt& {
    return doubts.emplace_back(Doubt{std::move(condition), call, settings});
  };

  // The inputs may have been widened before they were saved, or cast afterwards, as autocast does.
  const InputTypes& types = recording.input_types();
  const Dtype narrow = types.also_fits.value_or(output.semantics.out_dtype);
  if (!settings.dtype && types.q == Dtype::fp32 && narrow != Dtype::fp32) {
    add(fmt::format("the kernel was given its fp32 inputs as {0}; give --dtype {0} or --dtype fp32",
                    name_of(narrow)))
        .settings.dtype = narrow;
  }
  if (has_unnamed_fp8(call, settings)) {
    for (const Dtype type : kFp8Dtypes.members()) {
      add(fmt::format("its 8-bit inputs are {}fnuz, which the oracle does not model; if they are e4m3, give "
                      "--kv-dtype e4m3",
                      name_of(type)))
          .settings.fnuz = type;
    }
  }
  if (!settings.mask_true && may_choose_keys(call)) {
    add(fmt::format("the ones and zeros of {} choose keys; give --mask-true keeps or --mask-true adds",
                    call.masks.front().array.name))
        .settings.mask_true = MaskTrue::keeps;
  }
  if (recording.judges_masked_rows()) {
    add("the rows that the mask leaves no key go unjudged. Libraries differ on such rows, so "
        "give --masked-rows zero or --masked-rows skip")
        .settings.masked_rows = MaskedRows::skip;
  }
  if (!settings.alignment_stated && settings.top_left_key == "is_causal" && call.q.layout == "thd") {
    const bool is_top_left = output.semantics.options.alignment == Alignment::top_left;
    Settings& other =
        add(fmt::format(
                "is_causal aligns packed rows {}; give --alignment top_left or --alignment bottom_right",
                is_top_left ? "bottom-right, as in SGLang" : "top-left, as in PyTorch"))
            .settings;
    other.alignment_stated = true;
    other.options.alignment = is_top_left ? Alignment::bottom_right : Alignment::top_left;
  }
  if (call.lengths.may_count_rows) {
    add("the keys' lengths also count the rows, and the rows after them are padding; give --q-lens")
        .call.lengths.q = call.lengths.kv;
  }
  return doubts;
}

}  // namespace attnfuzz::recording
