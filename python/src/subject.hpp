// What the operations share in presenting a Python object as a subject of the C interface.
#pragma once

#include <functional>

#include "problem/operations.hpp"
#include "python/src/bindings.hpp"

namespace attnfuzz::python {

/// Sets the functions of the C interface that belong to the operation. Each has a source file of its own.
void connect(attention::Operation, AttnfuzzSubject& subject);
inline void connect(backward::Operation, AttnfuzzSubject& subject) {
  connect(attention::Operation{}, subject);
}
void connect(delta::Operation, AttnfuzzSubject& subject);
void connect(merge::Operation, AttnfuzzSubject& subject);
void connect(planner::Operation, AttnfuzzSubject& subject);

/// Runs one step in Python. `describe` fills the step's fields, and `take` gets its result if there is one.
AttnfuzzStatus run_step(const char* name, AttnfuzzReason* reason,
                        const std::function<void(nb::dict&)>& describe = nullptr,
                        const std::function<void(nb::handle)>& take = nullptr);

/// Wraps a tensor on the device of the subject that is running.
nb::object subject_tensor(const AttnfuzzTensor& tensor);
nb::list list_of(const std::int32_t* values, std::int64_t count);

}  // namespace attnfuzz::python
