// Linked into every subject that runs on the CPU back end, so that each call gets its own order of warps.
#include <attnfuzz/subject.h>

#include <attnfuzz/simt/cpu_runtime.hpp>

void attnfuzz_seed_schedule(std::uint64_t seed) { attnfuzz::simt::cpu::settings().seed = seed; }
