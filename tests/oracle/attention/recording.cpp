#include "tests/oracle/attention/recording.hpp"

#include "recording/attention/recording.hpp"
#include "recording/files.hpp"

namespace attnfuzz::oracle::test {

Call read_recording(const std::string& name) {
  const recording::Source source{ATTNFUZZ_SOURCE_DIR "/tests/oracle/recordings/" + name + ".safetensors"};
  const auto recorded = recording::Recording::read(recording::read_recording(source), {});
  const recording::RecordedOutput& output = recorded.outputs().front();
  Call call(output.semantics.heads, output.semantics.out_dtype);
  call.semantics = output.semantics;
  call.has_lse = output.has_lse;
  const auto copy = [](const TensorView& from, Tensor& to) {
    to.fill([&](std::int64_t token, int head, int column) { return from.at(token, head, column); });
  };
  for (std::size_t b = 0; b < recorded.requests().size(); ++b) {
    const RequestInputs& inputs = recorded.requests()[b];
    Request& request = call.add(inputs.q_len, inputs.kv_len);
    copy(inputs.q, request.q);
    copy(inputs.k, request.k);
    copy(inputs.v, request.v);
    copy(output.views[b].out, request.out);
    if (call.has_lse) copy(output.views[b].lse, request.lse);
    request.slopes.assign(inputs.slopes.begin(), inputs.slopes.end());
  }
  return call;
}

}  // namespace attnfuzz::oracle::test
