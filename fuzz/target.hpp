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
#include "support/error.hpp"

namespace attnfuzz {
struct Subject;
struct WorkerSettings;
}  // namespace attnfuzz

namespace attnfuzz::fuzz {

/// Each choice consumes as few bytes as can hold it. After the last byte, every choice is 0.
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

/// The result of running one input.
struct Execution {
  std::size_t kind = 0;  ///< An index into Target::kinds().
  Outcome outcome;
  bool reached = true;     ///< Whether the code under test had work to do.
  bool too_large = false;  ///< The case was skipped because of the contract's max_work.
  /// Hashes of what is notable about the input, to guide the search where there is no code coverage.
  std::vector<std::uint64_t> traits;
  Tested tested;
};

/// What an input decodes to.
struct Shown {
  std::size_t kind = 0;
  std::string text;  ///< Describes whatever is not in the case.
  std::optional<Case> c;
  std::string subject;  ///< The bundled subject that would run the same code on the case.
};

class Target {
 public:
  virtual ~Target() = default;

  /// Returns the names of the kinds of input, which are counted separately.
  virtual std::vector<std::string> kinds() const = 0;

  /// Throws an Error for a problem that is not the fault of the code under test.
  virtual Execution run(std::string_view bytes) = 0;

  /// Decodes the input without running any of the code under test.
  virtual Shown show(std::string_view bytes) const = 0;

  /// Mutates the input using its structure, or returns false to let libFuzzer mutate it. By default, one call
  /// in four redraws all choices after some point, which changes to single bytes would take long to do.
  virtual bool mutate(std::string& bytes, std::size_t max_bytes, Choices& random) const {
    if (!random.one_in(4)) return false;
    bytes.resize(random.one_in(2) ? 0 : random.below(bytes.size() + 1));
    const std::size_t size = std::min(max_bytes, bytes.size() + 1 + random.below(max_bytes / 2 + 1));
    while (bytes.size() < size) bytes.push_back(static_cast<char>(random.below(256)));
    return true;
  }
};

/// Turns the target's own check into an outcome, which is a failure unless `complaint` is empty.
inline Outcome checked(const std::string& complaint) {
  if (complaint.empty()) return {};
  return {Failure{Fault::wrong_output, 0, complaint}};
}

/// Returns `read()`, or nothing if that throws an Error.
auto unless_refused(auto read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// A target for file readers, which may reject an input only by throwing an Error. The first Kind is for an
/// input that did not get past the syntax check.
template <NamedEnum Kind>
class ReaderTarget : public Target {
 public:
  std::vector<std::string> kinds() const override {
    constexpr auto kNames = names(Kind{});
    return {kNames.begin(), kNames.end()};
  }

  Execution run(std::string_view bytes) override {
    Kind kind{};
    Outcome outcome;
    try {
      outcome = checked(read(bytes, kind));
    } catch (const Error& error) {
      if (!may_refuse(kind))
        outcome = checked(std::string("an input was accepted and then refused: ") + error.what());
    } catch (const std::exception& error) {
      outcome.failure =
          Failure{Fault::error, 0, std::string("threw something other than an Error: ") + error.what()};
    }
    return {static_cast<std::size_t>(kind), outcome, kind != Kind{}};
  }

 private:
  /// Returns what is wrong, or an empty string. It updates `kind` after each stage that the input passes.
  virtual std::string read(std::string_view bytes, Kind& kind) const = 0;
  /// Whether read() may throw an Error at this stage.
  virtual bool may_refuse(Kind /*kind*/) const { return false; }
};

/// The target that this program was linked with.
std::unique_ptr<Target> linked_target();

// These run code that is linked into this program. `target` is an operation's OperationInfo::fuzz_target.
std::unique_ptr<Target> bundled(std::string_view target);
std::unique_ptr<Target> batch_split();
std::unique_ptr<Target> case_file();
std::unique_ptr<Target> key_lists();
std::unique_ptr<Target> state_slots();
std::unique_ptr<Target> page_table();
std::unique_ptr<Target> recordings();

/// Fuzzes a subject of any operation in a worker, guided by the traits of its cases.
std::unique_ptr<Target> through_worker(const Subject& subject, const WorkerSettings& settings);

/// Does the same with the subject loaded into this process, so that its code coverage guides the search too.
std::unique_ptr<Target> in_process(const Subject& subject, const WorkerSettings& settings);

}  // namespace attnfuzz::fuzz
