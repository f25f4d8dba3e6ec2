#include "driver/output/report_files.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "driver/session.hpp"
#include "driver/shards/shard_record.hpp"
#include "harness/worker/interrupt.hpp"
#include "report/html.hpp"
#include "report/json.hpp"
#include "report/junit.hpp"
#include "report/markdown.hpp"
#include "report/text.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::driver {
namespace {

namespace fs = std::filesystem;

struct ReportFile {
  const char* name;
  std::array<const char*, 3> marks;  ///< Every such report has one of these near its start.
  std::string (*render)(const Result&);
};
constexpr std::array kReports{
    ReportFile{"junit.xml", {R"(<testsuites name="attnfuzz">)"}, report::result_junit},
    ReportFile{"result.json", {R"("format": "attnfuzz-result")"}, report::result_json},
    ReportFile{"summary.md",
               {"## attnfuzz gate\n", "## attnfuzz check\n", "## attnfuzz merge\n"},
               report::result_markdown}};

/// This file holds the checksums of the reports as last written, to detect edits.
constexpr const char* kChecksumFile = ".attnfuzz-reports";

bool starts_as_report(const fs::path& path, const ReportFile& file) {
  constexpr std::size_t kStart = 128;
  const std::string start = read_start(path, kStart);
  return std::ranges::any_of(
      file.marks, [&](const char* mark) { return mark != nullptr && start.find(mark) != std::string::npos; });
}

enum class Missing { create, leave };

/// CI needs fixed names, so earlier reports are replaced, after making a copy of any that was edited. A file
/// that is not a report belongs to the user and is left alone. Returns the first such file.
std::optional<fs::path> write_reports(const fs::path& folder, const Result& result,
                                      Missing missing = Missing::create) {
  const std::string written = is_there(folder / kChecksumFile) ? read_file(folder / kChecksumFile) : "";
  std::optional<fs::path> foreign;
  std::string checksums;
  for (const ReportFile& file : kReports) {
    const fs::path path = folder / file.name;
    if (!is_there(path)) {
      if (missing == Missing::leave) continue;
    } else if (!starts_as_report(path, file)) {
      foreign = foreign.value_or(path);
      continue;
    } else if (written.find(checksum_of_file(path)) == std::string::npos) {
      const fs::path kept = write_new_file(path.string() + ".old", read_file(path));
      fmt::print(stderr, "attnfuzz: {} may have been edited, so it is kept as {}\n",
                 report::printable(path.string()), report::printable(kept.string()));
    }
    const std::string text = file.render(result);
    replace_file(path, text);
    checksums += fmt::format("{} {}\n", file.name, checksum_of(text));
  }
  if (!checksums.empty()) replace_file(folder / kChecksumFile, checksums);
  return foreign;
}

}  // namespace

void withdraw_reports(const std::vector<std::string>& words, const std::string& why) {
  constexpr std::string_view kJoined = "--out=";
  const std::string command = words.empty() ? "" : words.front();
  std::optional<std::string> out;
  for (std::size_t i = 1; i < words.size(); ++i) {
    if (words[i - 1] == "--out") out = words[i];
    if (words[i].starts_with(kJoined)) out = words[i].substr(kJoined.size());
  }
  const bool writes_all = command == "gate" || command == "merge";
  const bool writes_page =
      command == "check" || command == "replay" || command == "fuzz" || command == "judge";
  const fs::path folder = out.value_or(kDefaultOut);
  const Result result{.command = command, .trouble = why};
  if (writes_all) write_reports(folder, result, Missing::leave);
  if (writes_all || (writes_page && out)) report::replace_page(folder, result);
}

int with_report_files(const Options& options, const std::string& command,
                      const std::function<Result()>& work) {
  const fs::path out = options.out.value_or(kDefaultOut);
  prepare_folder(out);
  // Write "no verdict" first, so that an earlier PASS does not remain if this run is killed.
  Result result{.command = command, .trouble = fmt::format("the {} did not finish", command)};
  if (const auto foreign = write_reports(out, result)) {
    throw Error(fmt::format(
        "{} is not a report of attnfuzz, and will not be overwritten; move it, or choose another --out",
        foreign->string()));
  }
  report::write_page(out, result);
  try {
    result = work();
  } catch (const Interrupted&) {
    result.trouble = interrupt_reason();
  } catch (const Error& error) {
    result.trouble = error.what();
  }
  result.must_finish = true;
  write_reports(out, result);
  Options with_out = options;
  with_out.out = out.string();
  return conclude(with_out, result);
}

}  // namespace attnfuzz::driver
