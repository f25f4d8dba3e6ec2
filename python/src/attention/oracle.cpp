// Computes verdicts and exact answers for a Python program's own arrays. The arrays and keywords go through
// the reader of recordings, without a copy.
#include "python/src/attention/oracle.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "oracle/attention/evaluate.hpp"
#include "recording/attention/recording.hpp"
#include "recording/judge.hpp"
#include "recording/unknown.hpp"
#include "report/json.hpp"
#include "report/text.hpp"

namespace attnfuzz::python {
namespace {

recording::Array array_of(const NamedArray& named) {
  const auto& [name, type, words] = named;
  const recording::Shape shape(words.shape_ptr(), words.shape_ptr() + words.ndim());
  const recording::Shape strides(words.stride_ptr(), words.stride_ptr() + words.ndim());
  std::int64_t span = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) span += (shape[axis] - 1) * strides[axis];
  const auto size = static_cast<std::int64_t>(words.size() == 0 ? 0 : span * words.itemsize());
  // The caller keeps the array alive, so the pointer owns nothing.
  const recording::Bytes memory{{std::shared_ptr<void>(), static_cast<const std::byte*>(words.data())}, size};
  recording::Array array = recording::Array(name, recording::Storage::named("uint8"), {size}, memory)
                               .viewed(recording::Storage::named(type), shape, strides, 0);
  array.name = name;
  return array;
}

/// Returns the result as JSON, the lines of its finding if it has one, and the lines of its scope.
std::tuple<std::string, std::string, std::string> judge(const Arrays& arrays, const Keywords& keywords,
                                                        std::optional<std::int64_t> rows, int threads) {
  if (rows && *rows < 1) throw Error("--rows must be 1 or more");
  const nb::gil_scoped_release unlocked;
  const recording::Judging judging{{.threads = threads}, rows};
  SubjectResult subject =
      recording::judge_call(call_of(arrays, keywords, {.prefers_top_left = true}), judging).front().result;
  subject.subject = "out";
  std::string finding =
      subject.findings.empty() ? "" : report::finding_text("", subject.findings.front(), false);
  finding.erase(0, finding.find('\n') + 1);
  const Result result{.command = "judge",
                      .oracle = std::string(name_of(judging.method.precision)),
                      .subjects = {subject},
                      .seconds = subject.seconds};
  return {report::result_json(result), finding, report::scope_text(result)};
}

/// Returns Q's layout, the output and the log-sum-exp. `allocate` makes the two arrays.
nb::tuple evaluate(const Arrays& arrays, const Keywords& keywords, const nb::callable& allocate,
                   int threads) {
  const recording::RecordedCall call =
      call_of(arrays, keywords, {.inputs_only = true, .prefers_top_left = true});
  const auto recorded = recording::Recording::read(call.archive, call.flags);
  if (!recorded.wrong_cache().empty()) throw Error("the cache is wrong: " + recorded.wrong_cache());
  const recording::Arrangement& arranged = recorded.arrangement();
  const auto answers = [&](std::int64_t columns) {
    const recording::Grid& q = arranged.q;
    return allocate(nb::make_tuple(2, q.outer.size, q.token.size, q.head.size, columns));
  };
  const nb::object out = answers(arranged.v.column.size);
  const nb::object lse = answers(1);
  const auto out_array = nb::cast<Answers>(out, false);
  const auto lse_array = nb::cast<Answers>(lse, false);
  const auto store = [&](const Answers& target, const oracle::RowId& id, std::size_t column,
                         const oracle::Element& element) {
    const recording::Place& place = arranged.lengths.q[id.request];
    target(0, place.outer, place.start + id.row, id.head, column) = element.value;
    target(1, place.outer, place.start + id.row, id.head, column) = element.bound;
  };
  {
    const nb::gil_scoped_release unlocked;
    oracle::evaluate({recorded.semantics(), recorded.requests(), recorded.rows()}, {.threads = threads},
                     [&](std::span<const oracle::RowAnswer> block) {
                       for (const oracle::RowAnswer& answer : block) {
                         for (std::size_t c = 0; c < answer.out.size(); ++c)
                           store(out_array, answer.id, c, answer.out[c]);
                         store(lse_array, answer.id, 0, answer.lse);
                       }
                     });
    if (Semantics of_keys = recorded.semantics(); !of_keys.conventions.sinks_in_lse) {
      of_keys.options.sinks.clear();
      oracle::evaluate({of_keys, recorded.requests(), recorded.rows()}, {.threads = threads},
                       [&](std::span<const oracle::RowAnswer> block) {
                         for (const oracle::RowAnswer& answer : block)
                           store(lse_array, answer.id, 0, answer.lse);
                       });
    }
  }
  return nb::make_tuple(arranged.q.layout, out, lse);
}

}  // namespace

recording::RecordedCall call_of(const Arrays& arrays, const Keywords& keywords,
                                const recording::Flags& flags) {
  recording::Archive archive;
  for (const NamedArray& named : arrays) archive.arrays.push_back(array_of(named));
  for (const auto& [key, value] : keywords) archive.metadata.push_back({key, value});
  return recording::calls_in(std::move(archive), flags).front();
}

void bind_oracle(nb::module_& module) {
  module.def("judge", &judge, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("evaluate", &evaluate);
  module.def("is_known_name", &recording::is_known_name);
}

}  // namespace attnfuzz::python
