// The steps of coarser arithmetic as fault models, the most common first.
#include <fmt/core.h>

#include "oracle/attention/causes/hypothesis.hpp"

namespace attnfuzz::oracle {

std::vector<FaultModel> arithmetic_faults(const Semantics& semantics,
                                          std::span<const RequestInputs> requests) {
  EnumSet<Dtype> dtypes;
  bool descaled = false;
  for (const RequestInputs& request : requests) {
    dtypes.set(is_fp8(request.q.dtype) ? semantics.out_dtype : request.q.dtype);
    if (!semantics.scaled) dtypes = dtypes | EnumSet{request.k.dtype, request.v.dtype};
    descaled = descaled || !request.descales.empty();
  }
  std::vector<FaultModel> faults;
  const auto step = [&](bool applies, Step taken, const char* text) {
    if (!applies || semantics.arithmetic.steps.has(taken)) return;
    const std::string name(name_of(taken));
    faults.push_back({name, Aspect::arithmetic, fmt::format("{} (the step \"{}\")", text, name),
                      [=](Semantics& s) { s.arithmetic.steps.set(taken); }});
  };
  const bool narrow = dtypes.has(Dtype::fp16) || dtypes.has(Dtype::bf16);
  const bool fp8 = !(dtypes & kFp8Dtypes).empty();
  step((fp8 && descaled) || semantics.scaled, Step::descaled_kv,
       "K and V are descaled and then rounded to 16 bits");
  step(fp8, Step::fp8_weights, "weights are rounded to FP8");
  step(fp8, Step::fp8_q, "Q is rounded to FP8");
  step(fp8, Step::fp8_sums, "FP8 products are summed with 13 fraction bits");
  step(dtypes.has(Dtype::fp32), Step::tf32, "fp32 operands are cut to TF32");
  step(dtypes.has(Dtype::fp32), Step::bf16_operands, "fp32 operands are rounded to bf16, as on a TPU");
  step(narrow, Step::narrow_scores, "scores are stored in Q's type, as in eager attention");
  step(narrow, Step::scaled_q, "Q is scaled and then rounded to its type");
  step(semantics.options.softcap > 0, Step::approx_tanh, "the soft cap uses tanh.approx");
  step(narrow, Step::narrow_partials, "partial results are kept in 16 bits");
  step(dtypes.has(Dtype::fp16), Step::flush_fp16, "fp16 subnormals are flushed to zero");
  step(narrow, Step::truncation,
       "numbers are truncated to 16 bits instead of rounded, as in AMD's default kernels");
  return faults;
}

}  // namespace attnfuzz::oracle
