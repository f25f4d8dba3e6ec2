// The table of fuzz targets. See docs/reference/fuzzing.md.
#pragma once

#include <array>

namespace attnfuzz::fuzz {

struct TargetInfo {
  const char* name;
  const char* program;
  const char* summary;
  int max_bytes;
  bool is_text;  ///< If false, the bytes are a generator's choices, and lower ones are simpler.
};

inline constexpr std::array kTargets{
    TargetInfo{"attention", "attnfuzz_fuzz_attention",
               "attention cases, run on the bundled kernels or on any subject", 512, false},
    TargetInfo{"backward", "attnfuzz_fuzz_backward",
               "backward cases, run on the bundled backward kernels or on any subject", 512, false},
    TargetInfo{"batch-split", "attnfuzz_fuzz_batch_split",
               "the planner, checked against the rules for a correct split", 256, false},
    TargetInfo{"case-file", "attnfuzz_fuzz_case_file", "the readers of cases and contracts", 4096, true},
    TargetInfo{"delta", "attnfuzz_fuzz_delta",
               "cases of the delta rule, run on the bundled kernels or on any subject", 512, false},
    TargetInfo{"key-lists", "attnfuzz_fuzz_key_lists",
               "lists of keys and of blocks with any entries, run on the bundled sparse kernels", 1024,
               false},
    TargetInfo{"merge", "attnfuzz_fuzz_merge",
               "merge cases, run on the bundled merge kernel or on any subject", 256, false},
    TargetInfo{"page-table", "attnfuzz_fuzz_page_table",
               "valid and invalid block tables in dense, CSR and per-token form", 256, false},
    TargetInfo{"recordings", "attnfuzz_fuzz_recordings", "the readers of tensor files and pickles", 4096,
               true},
    TargetInfo{"state-slots", "attnfuzz_fuzz_state_slots",
               "tables of state slots and accepted counts, run on the bundled kernels of the delta rule", 256,
               false}};

}  // namespace attnfuzz::fuzz
