// Presents a Python object as a subject, behind the same C interface as any other.
#include "python/src/subject.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "harness/worker/serve.hpp"
#include "problem/case.hpp"
#include "support/error.hpp"

namespace attnfuzz::python {
namespace {

struct Entry {
  nb::handle steps;  ///< A worker never releases this, because it keeps its subject until it exits.
  std::string name;
  std::string summary;
  std::string contract;
  AttnfuzzSubject subject{ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, name.c_str(),
                          summary.c_str(),    ATTNFUZZ_CPU,       contract.c_str()};
};

/// The C interface passes no context before `setup`, so every step goes to the subject that was loaded last.
std::deque<Entry>& entries() {
  static std::deque<Entry> all;
  return all;
}

/// `Status.UNCLEAR` of the Python package.
constexpr int kUnclear = 4;

void connect_by_marker(std::optional<Feature> marker, AttnfuzzSubject& subject) {
  Operations::for_each([&]<class Operation>(Operation operation) {
    if (Operation::kInfo.marker == marker) connect(operation, subject);
  });
}

bool has_tuned() {
  const nb::gil_scoped_acquire lock;
  return nb::cast<bool>(entries().back().steps.attr("has_tuned")());
}

OwnScores own_scores(const OwnScores::Shape& shape) {
  const nb::gil_scoped_acquire lock;
  try {
    using Bias = nb::ndarray<const float, nb::ndim<4>, nb::c_contig, nb::device::cpu>;
    const auto found = entries().back().steps.attr("own_scores")(shape[0], shape[1], shape[2], shape[3]);
    const auto [gain, cap, bias] = nb::cast<std::tuple<double, double, Bias>>(found);
    OwnScores own{.gain = gain, .cap = cap, .bias = {bias.data(), bias.data() + bias.size()}};
    std::copy_n(bias.shape_ptr(), own.shape.size(), own.shape.begin());
    return own;
  } catch (const nb::python_error& error) {
    throw Error(std::string("the score_mod or the mask could not be evaluated: ") + error.what());
  }
}

LoadedSubject add_entry(nb::handle steps) {
  const auto text = [&](const char* name) { return nb::cast<std::string>(steps.attr(name)); };
  const auto flag = [&](const char* name) { return nb::cast<bool>(steps.attr(name)); };
  Entry& entry = entries().emplace_back(steps.inc_ref(), text("name"), text("summary"), text("contract"));
  if (flag("on_gpu")) entry.subject.device = ATTNFUZZ_CUDA;
  connect_by_marker(from_name<Feature>(text("marker")), entry.subject);
  return {.entry = &entry.subject,
          .has_tuned = has_tuned,
          .device_name = text("device_name"),
          .amendable = flag("amendable"),
          .untested = {nb::cast<std::vector<std::string>>(steps.attr("default_parameters")),
                       flag("has_gradients")},
          .has_default_budget = flag("has_default_budget"),
          .own_scores = steps.attr("own_scores").is_none() ? OwnScoresFor{} : own_scores};
}

/// Wraps a function that calls Python, so that it takes the interpreter's lock and throws only an Error.
auto with_python(auto function) {
  return [function](const auto&... arguments) {
    const nb::gil_scoped_acquire lock;
    try {
      return function(arguments...);
    } catch (const nb::python_error& error) {
      throw Error(error.what());
    }
  };
}

/// The worker's methods return a string to report an error that needs no traceback.
nb::object unless_reason(nb::object result) {
  if (nb::isinstance<nb::str>(result)) throw Error(nb::cast<std::string>(result));
  return result;
}

int serve_python(nb::handle worker) {
  const auto load = [worker](const std::string& target, bool may_abandon) {
    std::vector<LoadedSubject> subjects;
    for (const nb::handle steps :
         unless_reason(worker.attr("load")(nb::bytes(target.data(), target.size()), may_abandon)))
      subjects.push_back(add_entry(steps));
    return subjects;
  };
  const nb::gil_scoped_release unlocked;
  return serve({
      .load = with_python(load),
      .open = with_python(
          [worker](const std::string& contract) { unless_reason(worker.attr("open")(contract)); }),
      .write_script = with_python([worker](const std::string& request) {
        return nb::cast<std::string>(worker.attr("write_script")(request));
      }),
      .can_fork =
          with_python([worker](int socket) { return nb::cast<bool>(worker.attr("can_fork")(socket)); }),
      .idle = with_python([worker] { worker.attr("idle")(); }),
      .fork =
          with_python([worker](const std::string& gpu) { return nb::cast<int>(worker.attr("fork")(gpu)); }),
  });
}

void rehearse_python(const std::string& case_file, const std::string& contract_file, nb::handle steps) {
  const Case c = parse_case(case_file);
  const Contract contract = parse_contract(contract_file);
  if (&c.operation() != &contract.operation()) throw Error(*violation(contract, c));
  AttnfuzzSubject& subject = entries().emplace_back(steps).subject;
  connect_by_marker(c.operation().marker, subject);
  const Outcome outcome = rehearse(c, contract, [](const GuardedTensors&) {}, &subject);
  entries().pop_back();
  if (outcome.failure) throw Error(outcome.failure->detail);
}

}  // namespace

AttnfuzzStatus run_step(const char* name, AttnfuzzReason* reason,
                        const std::function<void(nb::dict&)>& describe,
                        const std::function<void(nb::handle)>& take) {
  const nb::gil_scoped_acquire lock;
  try {
    nb::dict fields;
    if (describe) describe(fields);
    const nb::object answer = entries().back().steps(name, fields);
    if (answer.is_none()) return ATTNFUZZ_OK;
    const int status = nb::cast<int>(answer[0]);
    auto words = nb::cast<std::string>(answer[1]);
    if (status == kUnclear)
      return attnfuzz_because(reason, ATTNFUZZ_FAILED, words.append(kMayBeRefusal).c_str());
    if (status == ATTNFUZZ_OK && take) take(answer[2]);
    return attnfuzz_because(reason, static_cast<AttnfuzzStatus>(status), words.c_str());
  } catch (const nb::python_error& error) {
    return attnfuzz_because(reason, ATTNFUZZ_FAILED, error.what());
  }
}

nb::object subject_tensor(const AttnfuzzTensor& tensor) {
  return tensor_object(tensor, entries().back().subject.device);
}

nb::list list_of(const std::int32_t* values, std::int64_t count) {
  nb::list list;
  for (std::int64_t i = 0; i < count; ++i) list.append(values[i]);
  return list;
}

void bind_subject(nb::module_& module) {
  module.def("serve", serve_python);
  module.def("report_progress", report_progress);
  module.def("rehearse", rehearse_python);
  module.def("check_contract", [](const std::string& text) { parse_contract(text); });
  module.def("amended_contract", [](const std::string& base, const std::string& changes) {
    return amended_contract(base, changes);
  });
}

}  // namespace attnfuzz::python
