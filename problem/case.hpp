// A test case of any operation, and its file, which docs/reference/case-format.md describes.
#pragma once

#include <filesystem>

#include "problem/operations.hpp"

namespace attnfuzz {

inline constexpr const char* kCaseFormat = "attnfuzz-case";
inline constexpr int kCaseVersion = 2;

struct Case : OfAnyOperation<Operations::Case> {
  Case() = default;
  template <class Body>
    requires requires(const Body* own) { Operations::contract_for(own); }
  Case(Body own) : OfAnyOperation{std::move(own)} {}

  std::string note;  ///< This is for people, and changes nothing.

  /// Whether this is a placeholder without a case, as in a finding about a recording.
  bool empty() const { return body == Operations::Case{}; }
  bool operator==(const Case&) const = default;
};

/// Reads and validates a case. Throws an Error that names the field.
Case parse_case(std::string_view bytes);
/// The same for a file, whose path starts the message of an Error.
Case load_case(const std::filesystem::path& path);
/// Leaves out whatever has its default value.
std::string case_text(const Case& c);
/// The same on one line, which is quicker to write and to read.
std::string compact_case_text(const Case& c);

/// Whether the case is possible and within the limits. This takes time and memory in proportion to the
/// description, not to the tensors. All the functions below need a valid case.
bool is_valid(const Case& c);
/// The features that the case uses, whether or not they change its answer.
Features features_used(const Case& c);
/// A rough cost, in multiply-adds.
std::int64_t work_of(const Case& c);
// These two have an entry for each call.
std::vector<CallSizes> sizes_of(const Case& c);
std::vector<std::string> describe(const Case& c);

// Only some operations have cases of several calls. For the others, a case is its own only call.
Case call_alone(const Case& c, int index);
/// A case with the calls of all of these, in order. It may be invalid.
std::optional<Case> joined(std::span<const Case> cases);
/// Has an entry for each call, or is empty if the operation defines no Configuration.
std::vector<Configuration> configurations_of(const Case& c);

}  // namespace attnfuzz
