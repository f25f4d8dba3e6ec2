#include "python/src/bindings.hpp"
#include "support/error.hpp"

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro declares the parameter.
NB_MODULE(_core, module) {
  using namespace attnfuzz::python;
  module.attr("version") = ATTNFUZZ_VERSION;
  const nb::exception<attnfuzz::Error> error(module, "Error", PyExc_ValueError);
  bind_tensor(module);
  bind_subject(module);
  bind_oracle(module);
  bind_gradients(module);
  bind_options(module);
}
