#pragma once

#include <attnfuzz/subject.h>

#include <functional>
#include "support/error.hpp"

namespace attnfuzz {

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// Calls one step of a subject. Throws a SubjectFault for anything but success, or an Error if memory ran
/// out.
void invoke(const char* name, const std::function<AttnfuzzStatus(AttnfuzzReason*)>& step);

}  // namespace attnfuzz
