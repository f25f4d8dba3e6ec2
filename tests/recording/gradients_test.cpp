// Exported backward cases, and their gradients in files beside them. tests/python/test_gradients.py checks
// the gradients against PyTorch's.
#include <cmath>

#include "recording/backward/recorded_backward.hpp"
#include "tests/recording/commands.hpp"
#include "tests/recording/verdicts.hpp"

namespace attnfuzz::recording::test {
namespace {

/// Returns a packed case with its exact dQ, dK and dV, in fp32.
Archive with_exact_gradients(const Archive& given) {
  const GradientArrays arrays = take_gradients({"", without(given, {kWantedKey}), {}});
  const RecordedBackward recorded(Recording::read(arrays.forward.archive, arrays.forward.flags), arrays);
  const oracle::backward::Gradients exact = recorded.exact({});
  Archive answered = given;
  for (const Output output : {Output::dq, Output::dk, Output::dv}) {
    const std::string name(name_of(output));
    put(answered, make(name, kFp32, given.find(name.substr(1))->shape, exact[output].values));
  }
  return answered;
}

TEST_F(Judge, ABackwardKernelAloneIsJudgedOnEachGradient) {
  write("contract.json", R"({"head_dims": [16], "max_work": 400000, "backward": true})");
  expect("attnfuzz export calls --cases 4 --format npz --contract contract.json", 0);
  // The output in each case is the oracle's own, so it is no evidence.
  expect("attnfuzz judge calls/case-001.npz", 2, {"has no dq"});
  Archive call;
  for (const Source& source : cases_in("calls")) {
    call = with_exact_gradients(read_recording(source));
    for (const std::string name : {"dq", "dk", "dv"})
      replace_file(fs::path(source.path).replace_extension(name + ".npy"), npy_bytes(*call.find(name)));
  }
  expect("attnfuzz judge calls", 0, {"passed  4 cases"});
  expect("rm calls/case-002.dv.npy && attnfuzz judge calls", 2, {"no output yet in 1 of 4"});

  call = without(call, {kWantedKey});
  EXPECT_THAT(verdict(call), is("right", "with LSE, backward to dQ, dK, dV"));
  EXPECT_THAT(verdict(with_entry(call, "dk", 3, NAN)), is("wrong", "key 0, head 0, column 3: got nan"));
  EXPECT_THAT(verdict(without(call, {"dout"})), is("refused", "but no dout"));
  EXPECT_THAT(verdict(reshaped(call, "dv", {call.find("dv")->count() / 2, 2})),
              is("refused", "the shape of v"));
}

}  // namespace
}  // namespace attnfuzz::recording::test
