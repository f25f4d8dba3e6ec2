// Spreading a run over GPUs, with stand-ins for them, and joining the findings of shards.
#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>

#include "driver/shards/join_results.hpp"
#include "driver/suite/gpus.hpp"
#include "driver/suite/run_suite.hpp"
#include "support/error.hpp"
#include "support/text_file.hpp"

namespace attnfuzz {
namespace {

using Names = std::vector<std::string>;

Gpus gpus_of(const std::map<std::string, std::string>& models, const char* visible, int most = 64) {
  return find_gpus(visible, most, [&](const std::string& gpu) {
    if (!models.contains(gpu)) throw Error("no such device");
    return models.at(gpu);
  });
}

TEST(Gpus, AreThoseThatCudaWouldShow) {
  const std::map<std::string, std::string> four{{"0", "A"}, {"1", "A"}, {"2", "A"}, {"GPU-89", "A"}};
  EXPECT_EQ(gpus_of(four, nullptr).used, (Names{"0", "1", "2"}));
  EXPECT_EQ(gpus_of(four, nullptr, 2).used, (Names{"0", "1"}));
  EXPECT_EQ(gpus_of(four, "2, GPU-89").used, (Names{"2", "GPU-89"}));
  EXPECT_EQ(gpus_of(four, "0,2,-1,1").used, (Names{"0", "2"}));
}

TEST(Gpus, OneNeedsNoChoosing) {
  EXPECT_EQ(gpus_of({{"0", "A"}}, nullptr).used, Names{});
  const auto never = [](const std::string& gpu) {
    ADD_FAILURE() << "opened " << gpu;
    return gpu;
  };
  EXPECT_EQ(gpus_text(find_gpus("3", 8, never)), "");
  EXPECT_EQ(gpus_text(find_gpus(nullptr, 1, never)), "");
}

TEST(Gpus, OfAnotherModelAreLeftOutAndNamed) {
  const Gpus gpus = gpus_of({{"0", "A"}, {"1", "B"}, {"2", "A"}}, nullptr);
  EXPECT_EQ(gpus.used, (Names{"0", "2"}));
  EXPECT_EQ(gpus_text(gpus), ", 2 GPUs, without GPU 1 (another model)");
}

TEST(Gpus, EachWorkerSeesOnlyItsOwn) {
  namespace fs = std::filesystem;
  const fs::path build = fs::read_symlink("/proc/self/exe").parent_path().parent_path();
  const std::string program = build / "bin/attnfuzz";
  const std::string library = build / "lib/attnfuzz/libattnfuzz_bundled_cpu.so";
  const std::string log = fs::temp_directory_path() / ("attnfuzz-gpus-" + std::to_string(getpid()));
  const Subject subject{
      .label = "plain",
      .library = library,
      .contract = parse_contract(list_library({program, "worker"}, library).at(0).contract)};
  const Command logging{"sh", "-c",
                        R"(grep -az ^CUDA_VISIBLE_DEVICES= /proc/$$/environ >> "$1"; exec "$0" worker)",
                        program, log};
  setenv(kGpuVariable, "5,7", 1);
  SubjectResult result = empty_result(subject);
  run_suite(subject, {logging}, {.cases = 3, .jobs = 3, .gpus = {"5", "7"}}, {}, result);
  unsetenv(kGpuVariable);
  std::istringstream lines(read_file(log));
  fs::remove(log);
  Names seen;
  for (std::string line; std::getline(lines, line, '\0');) seen.push_back(line.substr(line.find('=') + 1));
  EXPECT_EQ(result.passed, 3) << result.trouble;
  EXPECT_THAT(seen, ::testing::UnorderedElementsAre("5", "7", "5"));
}

std::vector<std::int64_t> counts_after_joining(const Finding& a, const Finding& b) {
  const std::array parts{SubjectResult{.findings = {b}}, SubjectResult{.findings = {a}}};
  std::vector<std::int64_t> counts;
  for (const Finding& finding : join_results(parts).findings) counts.push_back(finding.failing_cases);
  return counts;
}

TEST(JoinResults, CountsAFindingWithAnEarlierOneOnlyOnEvidence) {
  using ::testing::ElementsAre;
  const Finding first{.failure = {Fault::wrong_output}, .needs = {Feature::causal}, .case_index = 0};
  Finding later{.failure = {Fault::crash},
                .needs = {Feature::causal, Feature::gqa},
                .failing_cases = 4,
                .case_index = 1};
  EXPECT_THAT(counts_after_joining(first, later), ElementsAre(1, 4));
  later.passes_without = later.needs;
  EXPECT_THAT(counts_after_joining(first, later), ElementsAre(5));
  later.failure.fault = Fault::refusal;
  EXPECT_THAT(counts_after_joining(first, later), ElementsAre(1, 4));
}

TEST(JoinResults, NamesEachDeviceOnce) {
  const std::array parts{SubjectResult{.device = "H100 NVL"}, SubjectResult{.device = "H100 + H100 NVL"}};
  EXPECT_EQ(join_results(parts).device, "H100 NVL + H100");
}

}  // namespace
}  // namespace attnfuzz
