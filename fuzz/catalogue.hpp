// The fuzz targets, for those who start them. See docs/fuzzing.md.
#pragma once

#include <array>

namespace attnfuzz::fuzz {

struct TargetInfo {
  const char* name;
  const char* program;
  const char* summary;
  int max_bytes;
  bool is_text;        ///< Otherwise the bytes are a generator's choices, and lower ones are simpler.
  bool takes_subject;  ///< It can also drive a subject in a worker.
};

inline constexpr std::array kTargets{
    TargetInfo{"attention", "attnfuzz_fuzz_attention",
               "whole cases on the kernels' source, or on any subject", 512, false, true},
    TargetInfo{"batch-split", "attnfuzz_fuzz_batch_split", "the planner against the model of a right split",
               256, false, true},
    TargetInfo{"case-file", "attnfuzz_fuzz_case_file", "the readers of cases and contracts", 4096, true,
               false},
    TargetInfo{"page-table", "attnfuzz_fuzz_page_table", "dense, CSR and per-token tables, valid and invalid",
               256, false, false},
    TargetInfo{"recordings", "attnfuzz_fuzz_recordings", "the readers of tensor files and pickles", 4096,
               true, false}};

}  // namespace attnfuzz::fuzz
