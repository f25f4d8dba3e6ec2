// What a parent and its worker tell each other. Both are always the same release, so this has no version.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "oracle/attention/inputs.hpp"
#include "problem/result/cause.hpp"
#include "problem/result/outcome.hpp"
#include "problem/result/scope.hpp"
#include "support/enums.hpp"

namespace attnfuzz {

enum class DeviceKind { cpu, cuda };
constexpr auto names(DeviceKind) { return std::array{"cpu", "cuda"}; }

/// One subject of a library.
struct Listing {
  std::string name;
  std::string summary;
  DeviceKind device = DeviceKind::cpu;
  std::string contract;    ///< As the subject wrote it.
  bool amendable = false;  ///< The contract is attnfuzz's idea of the subject, so a file only amends it.
  Untested untested;
  /// The contract's max_work is attnfuzz's own guess for a slow device, and no limit of the subject's.
  bool has_default_budget = false;
};

struct Opening {
  std::string library;
  int index = 0;
  std::string contract;  ///< The one to hold the subject to.
  oracle::Method method;
};

/// What a kept call is to an explanation: see oracle::FurtherCalls.
enum class Purpose { failing, alike, probe };

struct Viewing {
  std::string case_text;
  int call = 0;
  Purpose purpose = Purpose::failing;
};

std::string encode(const std::vector<Listing>& listings);
std::string encode(const Opening& opening);
std::string encode(const Outcome& outcome);
std::string encode(const Viewing& viewing);
std::string encode(const Explanation& explanation);

std::vector<Listing> decode_listings(std::string_view bytes);
Opening decode_opening(std::string_view bytes);
Outcome decode_outcome(std::string_view bytes);
Viewing decode_viewing(std::string_view bytes);
Explanation decode_explanation(std::string_view bytes);

}  // namespace attnfuzz
