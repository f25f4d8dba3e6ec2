// What the command line asks for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/worker/sanitizer.hpp"
#include "oracle/method.hpp"
#include "problem/gate/calling.hpp"
#include "recording/flags.hpp"

namespace attnfuzz::driver {

enum class DeviceChoice { automatic, cpu, cuda };
constexpr auto names(DeviceChoice) { return std::array{"auto", "cpu", "cuda"}; }

enum class ExportFormat { safetensors, npz, npy };
constexpr auto names(ExportFormat) { return std::array{"safetensors", "npz", "npy"}; }

inline constexpr std::int64_t kDefaultCases = 600;
inline constexpr std::int64_t kDefaultExportedCases = 50;
inline constexpr double kDefaultHangSeconds = 10;
inline constexpr double kDefaultFuzzSeconds = 60;
inline constexpr const char* kDefaultOut = "attnfuzz-out";
inline constexpr const char* kDefaultGateFile = "attnfuzz.toml";

struct Options {
  std::string program;                ///< The command that started this program, for printed commands.
  std::optional<std::string> worker;  ///< The program that workers run, if not this one.
  std::vector<std::string> subjects;
  std::vector<std::string> paths;
  DeviceChoice device = DeviceChoice::automatic;
  std::string contract_file;  ///< A path, or the JSON itself.
  Calling calling;
  std::string python;  ///< The interpreter for Python subjects; empty if the user named none.
  oracle::Precision oracle = oracle::Precision::fp64;
  double hang_seconds = kDefaultHangSeconds;
  bool json = false;
  bool verbose = false;
  bool profile = false;
  bool strict = false;
  bool untrusted = false;
  bool fail_fast = false;
  bool no_shrink = false;
  Sanitizer sanitizer = Sanitizer::none;

  std::uint64_t seed = 1;
  bool seed_is_set = false;
  bool seed_is_random = false;
  std::optional<std::int64_t> cases;
  std::optional<std::int64_t> first_cases;
  std::optional<double> seconds;
  int shard = 1;
  int shards = 1;
  bool shard_is_set = false;
  bool resume = false;
  bool mixed_builds = false;
  std::optional<int> jobs;
  std::vector<std::string> properties;
  std::string like;  ///< The path of a model's configuration, or empty.
  std::optional<std::string> out;
  std::optional<std::string> gate_file;

  std::string target;
  std::optional<std::string> corpus;
  bool no_seeds = false;
  std::optional<std::string> input;

  recording::Flags recording;
  std::optional<std::int64_t> rows;
  ExportFormat format = ExportFormat::safetensors;
};

// The commands. Each returns the exit code, or throws an Error.
int list(const Options& options);
int check(const Options& options);
int replay(const Options& given);
int gate(const Options& options);
int join_shards(const Options& options);
int contract(const Options& options);
int fuzz(const Options& options);
int judge(const Options& options);
int export_cases(const Options& options);

}  // namespace attnfuzz::driver
