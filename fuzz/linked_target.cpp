// Compiled once for each program, so that it links only the code that its target runs.
#include "fuzz/driver.hpp"
#include "fuzz/target.hpp"

std::unique_ptr<attnfuzz::fuzz::Target> attnfuzz::fuzz::linked_target() { return ATTNFUZZ_FUZZ_TARGET(); }
