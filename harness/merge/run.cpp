#include "harness/merge/run.hpp"

#include <fmt/core.h>

#include <cmath>
#include <cstring>

#include "harness/attention/call_buffers.hpp"
#include "harness/invoke.hpp"

namespace attnfuzz {
namespace {

/// The buffers of one merge.
class MergeStage {
 public:
  MergeStage(Arena& arena, const Contract& contract, const MergeTensors& tensors)
      : device_(arena.device()), c_(tensors.c) {
    for (const MergeTensor tensor : every<MergeTensor>()) {
      if (!c_.has(tensor)) continue;
      const Placed& placed = place(arena, contract, tensor);
      if (is_result(tensor)) continue;
      for_each_element(placed,
                       [&](std::int64_t token, int head, std::int64_t in_row, std::int64_t in_buffer) {
                         std::memcpy(placed.buffer.before() + in_buffer,
                                     tensors[tensor].row(token, head) + in_row, placed.element);
                       });
    }
    arguments_.stream = device_.select(c_.launch);
  }

  void execute(const AttnfuzzSubject& subject) const {
    std::vector<Copy> copies;
    for (const Placed& placed : placed_) placed.buffer.add_uploads(copies);
    device_.upload(copies);
    try {
      invoke("merge", [&](AttnfuzzReason* reason) { return subject.merge(&arguments_, reason); });
    } catch (const SubjectFault&) {
      // Drains the stream. If the complaint came of an illegal address, this throws the graver fault.
      device_.download({});
      throw;
    }
    copies.clear();
    for (const Placed& placed : placed_) placed.buffer.add_downloads(copies);
    device_.download(copies);
  }

  /// Takes the result, and throws a SubjectFault if anything else has changed.
  void collect(MergeTensors& tensors) const {
    for (const Placed& placed : placed_) {
      const Buffer& buffer = placed.buffer;
      const bool result = is_result(placed.tensor);
      if (result) {
        DenseTensor& taken = tensors[placed.tensor] =
            DenseTensor(c_.dtype_of(placed.tensor), c_.tokens, c_.heads, placed.geometry.sizes[Axis::column]);
        for_each_element(
            placed, [&](std::int64_t token, int head, std::int64_t in_row, std::int64_t in_buffer) {
              std::memcpy(taken.row(token, head) + in_row, buffer.after() + in_buffer, placed.element);
              std::memcpy(buffer.after() + in_buffer, buffer.before() + in_buffer, placed.element);
            });
      }
      const auto change = buffer.first_change();
      if (!change) continue;
      throw SubjectFault{result ? Fault::stray_write : Fault::changed_input,
                         fmt::format("byte {} of the buffer of {} changed{}", *change, name_of(placed.tensor),
                                     result ? ", and no element lies there" : "")};
    }
  }

 private:
  struct Placed {
    MergeTensor tensor;
    int element;
    Geometry geometry;
    Buffer buffer;
  };

  /// The offsets count bytes.
  template <class Visit>
  void for_each_element(const Placed& placed, Visit visit) const {
    const Geometry& shape = placed.geometry;
    for (std::int64_t token = 0; token < c_.tokens; ++token) {
      for (int head = 0; head < c_.heads; ++head) {
        const std::int64_t row =
            shape.offset + token * shape.strides[Axis::token] + head * shape.strides[Axis::head];
        for (std::int64_t column = 0; column < shape.sizes[Axis::column]; ++column)
          visit(token, head, column * placed.element,
                (row + column * shape.strides[Axis::column]) * placed.element);
      }
    }
  }

  /// Makes the tensor's buffer, fills it with poison, and adds it to the arguments.
  const Placed& place(Arena& arena, const Contract& contract, MergeTensor tensor) {
    const auto index = static_cast<std::size_t>(tensor);
    const Dtype dtype = c_.dtype_of(tensor);
    const int element = bytes_of(dtype);
    const Geometry shape = geometry_of(c_, tensor, contract.lse_layout);
    const std::int64_t bytes = shape.span * element;
    const int alignment = std::max(is_lse(tensor) ? contract.index_alignment : contract.alignment, element);
    // Any distinct roles serve, since they only choose the arena's regions.
    const BufferShape wanted{static_cast<Role>(index), bytes, alignment, c_.guard, {{0, bytes}}};
    Placed& placed = placed_.emplace_back(Placed{tensor, element, shape, Buffer(arena, wanted)});
    std::array<std::byte, 4> poison = unwritten_mark(dtype);
    if (!is_result(tensor)) store(dtype, filler_value(Filler::loud, dtype), poison.data());
    placed.buffer.fill(std::span(poison).first(element));

    AttnfuzzMerge& all = arguments_;
    AttnfuzzTensor& passed =
        *std::array{&all.a, &all.b, &all.out, &all.a_lse, &all.b_lse, &all.lse}.at(index);
    passed.data = placed.buffer.device() + shape.offset * element;
    passed.dtype = {static_cast<std::uint8_t>(dtype == Dtype::bf16 ? ATTNFUZZ_BFLOAT : ATTNFUZZ_FLOAT),
                    static_cast<std::uint8_t>(8 * element), 1};
    for (const Axis axis : shape.axes) {
      passed.shape[passed.ndim] = shape.sizes[axis];
      passed.strides[passed.ndim++] = shape.strides[axis];
    }
    return placed;
  }

  Device& device_;
  const MergeCase& c_;
  std::vector<Placed> placed_;
  AttnfuzzMerge arguments_{};
};

void judge_merge_tensors(const MergeTensors& tensors, oracle::Precision precision, Outcome& outcome) {
  const oracle::Merged merged = tensors.view();
  const Verdict verdict = oracle::judge_merge(merged, precision);
  outcome.tally = verdict.tally;
  if (verdict.tally.output_not_judged() > verdict.tally.output_judged())
    outcome.unjudged =
        "most of the merged output could not be judged, because a right kernel could give any value there";
  if (const auto& wrong = verdict.mismatch) {
    const bool in_lse = wrong->output == Output::lse;
    const TensorView& view = in_lse ? merged.result.lse : merged.result.out;
    const bool unwritten = is_unwritten(view.dtype, view.address(wrong->row, wrong->head, wrong->column));
    throw SubjectFault{in_lse ? Fault::wrong_lse : Fault::wrong_output, describe_merged(*wrong, unwritten)};
  }
  // An infinite bound admits any value, but not none.
  if (merged.has_unwritten) {
    throw SubjectFault{tensors.unwritten() == MergeTensor::lse ? Fault::wrong_lse : Fault::wrong_output,
                       "an element without a bound was never written"};
  }
}

}  // namespace

MergeTensors::MergeTensors(MergeCase merge, const Contract& contract)
    : c(std::move(merge)), conventions(contract.conventions), lse_layout(contract.lse_layout) {
  const Dtype dtype = c.dtype_of(MergeTensor::a);
  const float of_empty = c.values.empty_output ? filler_value(*c.values.empty_output, dtype) : 0;
  std::vector<float> columns(c.head_dim);
  for (const int part : {0, 1}) {
    DenseTensor& out = (*this)[part == 0 ? MergeTensor::a : MergeTensor::b];
    DenseTensor& lses = (*this)[part == 0 ? MergeTensor::a_lse : MergeTensor::b_lse];
    out = DenseTensor(dtype, c.tokens, c.heads, c.head_dim);
    lses = DenseTensor(Dtype::fp32, c.tokens, c.heads, 1);
    for (std::int64_t token = 0; token < c.tokens; ++token) {
      for (int head = 0; head < c.heads; ++head) {
        const float lse = part_lse(c.values, part, {token, head});
        store(Dtype::fp32, lse, lses.row(token, head));
        if (std::isinf(lse)) {
          for (std::int64_t column = 0; column < c.head_dim; ++column)
            store(dtype, of_empty, out.row(token, head) + column * bytes_of(dtype));
        } else {
          fill_part(c.values, part, {token, head}, columns);
          store_saturating(dtype, columns, out.row(token, head));
        }
      }
    }
  }
}

std::optional<MergeTensor> MergeTensors::unwritten() const {
  for (const MergeTensor tensor : {MergeTensor::out, MergeTensor::lse}) {
    const Dtype dtype = (*this)[tensor].dtype();
    const std::span<const std::byte> bytes = (*this)[tensor].bytes();
    for (std::size_t at = 0; at < bytes.size(); at += bytes_of(dtype)) {
      if (is_unwritten(dtype, &bytes[at])) return tensor;
    }
  }
  return std::nullopt;
}

oracle::Merged MergeTensors::view() const {
  const auto whole = [&](MergeTensor tensor) {
    return c.has(tensor) ? (*this)[tensor].from(0) : TensorView{};
  };
  return {c.tokens,
          c.heads,
          c.head_dim,
          conventions,
          {whole(MergeTensor::a), whole(MergeTensor::a_lse)},
          {whole(MergeTensor::b), whole(MergeTensor::b_lse)},
          {whole(MergeTensor::out), whole(MergeTensor::lse)},
          lse_layout,
          unwritten().has_value()};
}

Explanation explain(std::span<const MergeTensors> observed) {
  std::vector<oracle::Merged> evidence;
  evidence.reserve(observed.size());
  for (const MergeTensors& tensors : observed) evidence.push_back(tensors.view());
  return oracle::explain_merge(evidence);
}

void run_merge(const MergeRun& run, const MergeCase& c, Outcome& outcome) {
  MergeTensors tensors(c, run.contract);
  const MergeStage stage(run.arena, run.contract, tensors);
  const auto once = [&] {
    run.in_subject(true);
    stage.execute(run.subject);
    run.in_subject(false);
    stage.collect(tensors);
    if (run.seen != nullptr) *run.seen = tensors;
    judge_merge_tensors(tensors, run.precision, outcome);
  };
  once();
  // Loading a kernel for its first launch waits for the device, which lets late inputs arrive in time.
  if (run.arena.device().was_waited_for()) once();
  outcome.exercised = features_used(c);
}

}  // namespace attnfuzz
