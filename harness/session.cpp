#include "harness/session.hpp"

#include <fmt/format.h>

namespace attnfuzz {

void invoke(const char* name, const std::function<AttnfuzzStatus(AttnfuzzReason*)>& step) {
  AttnfuzzReason reason{};
  AttnfuzzStatus status = ATTNFUZZ_FAILED;
  try {
    status = step(&reason);
  } catch (const std::bad_alloc&) {
    status = ATTNFUZZ_OUT_OF_MEMORY;
  } catch (const std::exception& thrown) {
    attnfuzz_because(&reason, status, fmt::format("threw an exception: {}", thrown.what()).c_str());
  }
  if (status == ATTNFUZZ_OK) return;
  reason.text[sizeof reason.text - 1] = 0;
  const std::string detail =
      fmt::format("{}: {}", name, reason.text[0] == 0 ? "no reason given" : reason.text);
  if (status == ATTNFUZZ_OUT_OF_MEMORY) throw OutOfMemory("the subject ran out of memory in " + detail);
  throw SubjectFault{status == ATTNFUZZ_REFUSED ? Fault::refusal : Fault::error, detail};
}

void Session::launch(const GuardedTensors& tensors, Launch how, const Steps& steps, bool is_replay) {
  const auto execute = [&](const std::function<void()>& work) {
    on_entry(call);
    steps.before_upload();
    tensors.upload();
    try {
      steps.plan();
      work();
    } catch (const SubjectFault&) {
      // Synchronise first, so that an illegal address is reported as a crash and not as the subject's error.
      tensors.download();
      throw;
    }
    tensors.download();
  };
  if (observer.rehearse) {
    observer.rehearse(tensors);
    return execute(steps.run);
  }
  if (observer.images) {
    tensors.load_images(*observer.images);
    return steps.judge(true);
  }
  if (how == Launch::graph && !is_replay) {
    execute(steps.run);
    device.capture(steps.run);
  }
  execute(how == Launch::graph ? [&] { device.replay(); } : steps.run);
  on_entry(kInHarness);
  if (!method.judges) return;
  // A first launch synchronises the device, which hides a kernel that ignores our stream. So it runs again.
  if (how != Launch::graph && device.was_waited_for()) {
    const Tally before = outcome.tally;
    if (observer.saved_images == nullptr) steps.judge(false);
    outcome.tally = before;
    execute(steps.run);
    on_entry(kInHarness);
  }
  observer.saved_images != nullptr ? tensors.save_images(*observer.saved_images) : steps.judge(true);
  note_tuning();
}

void Session::note_tuning() {
  if (loaded.has_tuned && loaded.has_tuned()) last_tuned = call;
  cost.has_compiled = cost.has_compiled || last_tuned;
}

SubjectFault fault_at(const Mismatch& mismatch, std::string detail, const GuardedTensors& tensors,
                      std::int64_t token, std::vector<double> exact) {
  const PlacedTensor& tensor = tensors[mismatch.output == Output::out ? "out" : name_of(mismatch.output)];
  PerAxis at;
  at[Axis::batch] = mismatch.request;
  at[Axis::token] = token;
  at[Axis::head] = mismatch.head;
  at[Axis::column] = mismatch.column;
  ExpectedValue expected{std::string(tensor.name), {}, {mismatch.exact}, mismatch.bound};
  for (const Axis axis : tensor.geometry.axes) expected.index.push_back(at[axis]);
  if (const auto& excess = mismatch.excess) {
    expected.index.pop_back();
    expected.exact = std::move(exact);
    expected.bound = excess->limit;
  }
  return {fault_of(mismatch), std::move(detail), std::move(expected)};
}

void check_written(const DenseTensor& output, Fault fault) {
  if (const auto element = first_unwritten(output))
    throw SubjectFault{fault,
                       fmt::format("element {} in [token, head, column] order: never written", *element)};
}

}  // namespace attnfuzz
