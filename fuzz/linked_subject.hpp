// The bundled subjects, as linked into this program and run on the CPU back end.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "harness/runner.hpp"

namespace attnfuzz::fuzz {

class LinkedSubject {
 public:
  explicit LinkedSubject(const AttnfuzzSubject& entry)
      : entry_(entry),
        contract_(parse_contract(contract_text_of(entry))),
        runner_({&entry_, attnfuzz_seed_schedule}, contract_, *device_, {}) {}

  std::string name() const { return entry_.name; }
  const Contract& contract() const { return contract_; }
  Outcome run(const Case& c, Observer* observer = nullptr) {
    return runner_.run(c, [](int) {}, observer);
  }

 private:
  AttnfuzzSubject entry_;
  Contract contract_;
  std::unique_ptr<Device> device_ = open_cpu();
  Runner runner_;
};

/// The bundled subjects of the operation that has this fuzz target. Only its contract tells a backward
/// pass from a forward one.
inline std::vector<const AttnfuzzSubject*> linked_subjects(std::string_view target) {
  std::vector<const AttnfuzzSubject*> found;
  for (std::uint32_t i = 0; attnfuzz_subject(i) != nullptr; ++i) {
    // On the CPU back end, this one runs the same code as `sparse`.
    if (std::string_view(attnfuzz_subject(i)->name) == "sparse-mla") continue;
    if (parse_contract(contract_text_of(*attnfuzz_subject(i))).operation().fuzz_target == target)
      found.push_back(attnfuzz_subject(i));
  }
  return found;
}

}  // namespace attnfuzz::fuzz
