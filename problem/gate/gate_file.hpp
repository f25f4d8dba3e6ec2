// The checked-in file that says what `attnfuzz gate` runs. See docs/reference/gate-file.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "problem/gate/calling.hpp"
#include "problem/gate/known_failure.hpp"

namespace attnfuzz {

inline constexpr int kGateVersion = 1;
inline constexpr std::int64_t kMostCases = 1'000'000'000'000;

/// Paths are kept as the gate file has them, relative to its folder.
struct GateSubject {
  std::string name;
  std::string contract;  ///< If this is empty, the subject's own contract applies.
  std::optional<std::int64_t> cases;
  Calling calling;
};

struct GateFile {
  std::uint64_t seed = 1;
  std::int64_t cases = 1000;
  int jobs = 4;  ///< This is fixed, because the verdict on a subject that keeps state can depend on it.
  bool strict = false;
  bool corpus = true;
  double watchdog_seconds = 3600;
  std::vector<std::string> saved;
  std::vector<GateSubject> subjects;
  std::vector<KnownFailure> known;
};

/// Parses TOML. Throws an Error that names the line or the key.
GateFile parse_gate_file(std::string_view bytes);

/// Does the same for a document that has already been parsed.
GateFile read_gate(const Field& root);

}  // namespace attnfuzz
