#include <fmt/format.h>

#include <algorithm>

#include "driver/export/exporter.hpp"
#include "driver/session.hpp"
#include "driver/subjects/find_subjects.hpp"
#include "harness/worker/interrupt.hpp"
#include "properties/case_source.hpp"
#include "recording/folders.hpp"
#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "report/text.hpp"
#include "support/json_writer.hpp"
#include "support/text_file.hpp"
#include "support/words.hpp"

namespace attnfuzz::driver {
namespace {

namespace fs = std::filesystem;
using recording::Archive;

constexpr std::int64_t kMostFiles = 100'000;

void write_case(const fs::path& stem, ExportFormat format, const Archive& archive) {
  const std::string path = fmt::format("{}.{}", stem.string(), name_of(format));
  if (format != ExportFormat::npy) {
    write_new_file(path, format == ExportFormat::npz ? recording::npz_bytes(archive, true)
                                                     : recording::safetensors_bytes(archive));
    return;
  }
  for (const recording::Array& array : archive.arrays)
    write_new_file(stem / (array.name + ".npy"), recording::npy_bytes(array));
  write_new_file(stem / "metadata.json", recording::metadata_text(archive.metadata));
}

/// As in `check`, --backward asks for both passes of a kernel whose contract describes only the forward one.
Contract contract_to_export(const std::string& text, const Options& options) {
  Contract contract = parse_contract(text);
  const std::optional<Feature> marker = contract.operation().marker;
  if (!options.calling.backward || marker == Feature::backward) return contract;
  if (marker) {
    throw Error(
        fmt::format("--backward: attnfuzz does not check the gradients of {}", contract.operation().subject));
  }
  return parse_contract(amended_contract(text, R"({"backward": {"with_forward": true}})"));
}

}  // namespace

int export_cases(const Options& options) {
  const fs::path folder = options.paths.front();
  const std::string text = options.contract_file.empty() ? "{}" : contract_given_by(options.contract_file);
  const Exporter exporter = naming_file(
      options.contract_file, [&] { return exporter_for(contract_to_export(text, options), options.seed); });
  const Contract& contract = exporter.contract;
  const std::int64_t count = options.cases.value_or(kDefaultExportedCases);
  if (count > kMostFiles)
    throw Error(fmt::format("--cases is past the limit of {} files", with_commas(kMostFiles)));
  prepare_folder(folder);
  if (!fs::is_empty(folder))
    throw Error(folder.string() + " is not empty; name a new folder, so that nothing is overwritten");

  Json cases = Json::array();
  const std::size_t digits = std::max<std::size_t>(std::to_string(count).size(), 3);
  for (std::int64_t index = 0; index < count && !interrupted(); ++index) {
    const auto [archive, values] = exporter.next();
    const std::string name = fmt::format("case-{:0{}}", index + 1, digits);
    write_case(folder / name, options.format, archive);
    cases.push_back({{"name", name},
                     {"values", values},
                     {"options", Json::parse(recording::metadata_text(archive.metadata))}});
  }
  const std::string manifest = pretty({{"format", recording::kManifestFormat},
                                       {"version", recording::kManifestVersion},
                                       {"seed", options.seed},
                                       {"generator_version", kGeneratorVersion},
                                       {"contract", Json::parse(contract_text(contract))},
                                       {"cases", cases}});
  write_new_file(folder / recording::kManifestName, manifest);
  write_new_file(folder / "README.md", exporter.instructions);
  if (interrupted()) throw Interrupted();
  if (options.json) fmt::print("{}", manifest);
  say(options,
      fmt::format("Wrote {} of seed {} to {}, with: {}.\nAdd each one's output as {} says, then run:\n  {} "
                  "judge {}\n",
                  counted(count, "case"), options.seed, report::printable(folder.string()),
                  (contract->features - contract.operation().expected).text(),
                  report::printable((folder / "README.md").string()), options.program, path_word(folder)));
  return 0;
}

}  // namespace attnfuzz::driver
