// The parts of the extension attnfuzz._core. _core.pyi says what each gives Python.
#pragma once

#include <attnfuzz/subject.h>
#include <nanobind/nanobind.h>

namespace attnfuzz::python {

namespace nb = nanobind;

void bind_tensor(nb::module_& module);
void bind_subject(nb::module_& module);
void bind_oracle(nb::module_& module);

/// None for an absent tensor. It owns no memory.
nb::object tensor_object(const AttnfuzzTensor& tensor, AttnfuzzDevice device);

}  // namespace attnfuzz::python
