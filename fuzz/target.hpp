// A fuzz target is a plain function of bytes, so that tests can run it without libFuzzer.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "problem/case.hpp"
#include "problem/result/outcome.hpp"
#include "problem/result/scope.hpp"
#include "properties/choices.hpp"

namespace attnfuzz {
struct Subject;
struct WorkerSettings;
}  // namespace attnfuzz

namespace attnfuzz::fuzz {

/// A choice takes as few bytes as can hold it. Past their end all choices are 0, so any bytes will do.
class ByteChoices final : public Choices {
 public:
  explicit ByteChoices(std::string_view bytes) : rest_(bytes) {}

  std::uint64_t below(std::uint64_t bound) override {
    std::uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && (bound - 1) >> shift != 0 && !rest_.empty(); shift += 8) {
      value |= std::uint64_t{static_cast<unsigned char>(rest_.front())} << shift;
      rest_.remove_prefix(1);
    }
    return value % bound;
  }

 private:
  std::string_view rest_;
};

/// What came of one input.
struct Execution {
  std::size_t kind = 0;  ///< An index into Target::kinds().
  Outcome outcome;
  bool reached = true;     ///< Whether the code under test had work to do.
  bool too_large = false;  ///< Not run, because of the contract's max_work.
  /// Hashes of what is notable about the input, to guide the search where there is no code coverage.
  std::vector<std::uint64_t> traits;
  Tested tested;
};

/// What an input stands for.
struct Shown {
  std::size_t kind = 0;
  std::string text;  ///< Whatever the case does not say.
  std::optional<Case> c;
  std::string subject;  ///< The bundled subject that would run the same code on the case.
};

class Target {
 public:
  virtual ~Target() = default;

  /// The sorts of input that are counted apart.
  virtual std::vector<std::string> kinds() const = 0;

  /// Throws an Error for trouble that is not the fault of the code under test.
  virtual Execution run(std::string_view bytes) = 0;

  /// Runs none of the code under test.
  virtual Shown show(std::string_view bytes) const = 0;

  /// Changes the input with knowledge of its structure, or returns false to leave that to the fuzzer. By
  /// default it now and then draws all choices from some point on afresh, which single bytes do slowly.
  virtual bool mutate(std::string& bytes, std::size_t max_bytes, Choices& random) const {
    if (!random.one_in(4)) return false;
    bytes.resize(random.one_in(2) ? 0 : random.below(bytes.size() + 1));
    const std::size_t size = std::min(max_bytes, bytes.size() + 1 + random.below(max_bytes / 2 + 1));
    while (bytes.size() < size) bytes.push_back(static_cast<char>(random.below(256)));
    return true;
  }
};

/// The outcome of a check that the target makes itself: a failure, unless there is no complaint.
inline Outcome checked(const std::string& complaint) {
  if (complaint.empty()) return {};
  return {Failure{Fault::wrong_output, 0, complaint}};
}

// These run the code that is linked into this program.
/// `target` is the fuzz target of an operation.
std::unique_ptr<Target> bundled(std::string_view target);
std::unique_ptr<Target> batch_split();
std::unique_ptr<Target> case_file();
std::unique_ptr<Target> page_table();
std::unique_ptr<Target> recordings();

/// Cases for any subject, be it a kernel or a planner, guided by their traits.
std::unique_ptr<Target> through_worker(const Subject& subject, const WorkerSettings& settings);

/// The same with the subject's library loaded into this process, so that its own coverage guides too.
std::unique_ptr<Target> in_process(const Subject& subject, const WorkerSettings& settings);

}  // namespace attnfuzz::fuzz
