// The parts of the extension attnfuzz._core. _core.pyi documents what Python sees.
#pragma once

#include <attnfuzz/subject.h>
#include <nanobind/nanobind.h>

namespace attnfuzz::python {

namespace nb = nanobind;

void bind_tensor(nb::module_& module);
void bind_subject(nb::module_& module);
void bind_oracle(nb::module_& module);
void bind_gradients(nb::module_& module);
void bind_options(nb::module_& module);

/// Returns a view that owns no memory, or None for an absent tensor.
nb::object tensor_object(const AttnfuzzTensor& tensor, AttnfuzzDevice device);

}  // namespace attnfuzz::python
