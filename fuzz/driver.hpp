// Between libFuzzer and a target.
#pragma once

#include <memory>

namespace attnfuzz::fuzz {

class Target;

/// The target of this program.
std::unique_ptr<Target> linked_target();

}  // namespace attnfuzz::fuzz
