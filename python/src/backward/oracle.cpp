// Computes exact gradients, with their bounds, for a Python program's own arrays.
#include "python/src/attention/oracle.hpp"

#include <nanobind/stl/optional.h>

#include "recording/attention/mask.hpp"
#include "recording/backward/recorded_backward.hpp"
#include "recording/gradient_names.hpp"

namespace attnfuzz::python {
namespace {

/// Returns each gradient's layout, shape and answers by its name. `allocate` makes the arrays.
nb::dict evaluate_gradients(const Arrays& arrays, const Keywords& keywords, bool with_dmask,
                            const nb::callable& allocate) {
  const recording::GradientArrays given =
      recording::take_gradients(call_of(arrays, keywords, {.inputs_only = true, .prefers_top_left = true}));
  recording::RecordedBackward recorded(recording::Recording::read(given.forward.archive, given.forward.flags),
                                       given);
  if (with_dmask) recorded.ask_for_dmask();
  const oracle::backward::Gradients exact = [&] {
    const nb::gil_scoped_release unlocked;
    return recorded.exact({});
  }();

  nb::dict all;
  const auto add = [&](Output output, const recording::Grid& grid, const recording::Places& places) {
    const oracle::backward::Bounded& tensor = exact[output];
    const nb::object made =
        allocate(nb::make_tuple(2, grid.outer.size, grid.token.size, tensor.heads, tensor.columns));
    const auto target = nb::cast<Answers>(made, false);
    std::size_t n = 0;
    for (const recording::Place& place : places) {
      for (std::int64_t token = place.start; token < place.start + place.len; ++token) {
        for (int head = 0; head < tensor.heads; ++head) {
          for (std::int64_t c = 0; c < tensor.columns; ++c, ++n) {
            target(0, place.outer, token, head, c) = tensor.values[n];
            target(1, place.outer, token, head, c) = tensor.bounds[n];
          }
        }
      }
    }
    all[std::string(name_of(output)).c_str()] = nb::make_tuple(grid.layout, grid.array.shape, made);
  };
  const recording::Arrangement& call = recorded.forward().arrangement();
  add(Output::dq, call.q, call.lengths.q);
  if (!recorded.shares_keys()) {
    add(Output::dk, call.k, call.lengths.kv);
    add(Output::dv, call.v, call.lengths.kv);
  }
  if (!call.sinks.empty()) {
    const std::vector<double> sinks(call.sinks.begin(), call.sinks.end());
    add(Output::dsinks, recording::grid_of(recording::Array::of("sinks", sinks), "h"), {{.len = 1}});
  }
  if (with_dmask) add(Output::dmask, call.masks.back(), recording::entries_of_mask(call.masks.back()));
  return all;
}

}  // namespace

void bind_gradients(nb::module_& module) {
  module.def("evaluate_gradients", &evaluate_gradients);
  module.def("primal_named", [](const std::string& name) -> std::optional<std::string> {
    const std::optional<recording::Role> role = recording::primal_named(name);
    return role ? std::optional(std::string(name_of(*role))) : std::nullopt;
  });
}

}  // namespace attnfuzz::python
