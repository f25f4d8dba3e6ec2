#include "driver/export/exporter.hpp"

#include <fmt/format.h>

#include "harness/runner.hpp"
#include "properties/case_source.hpp"
#include "recording/settings.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz::driver {
namespace {

/// The README of an exported folder, with gaps for the kind of subject and the operation's instructions.
constexpr const char* kReadme = R"(# Calls to run

Each case holds the inputs of one call of {}.

Run your kernel on each. Save each output beside the case under the output's name, as in `case-N.out.npy`, or
add it to the case under that name. Then run `attnfuzz judge` on this folder to get one report for all of them.
Delete any case that your kernel does not support.

The options of a call are stored as strings, both in its case and in `attnfuzz-export.json`. You may save any
output as fp32, after rounding it to its own type. NumPy has no bf16, so it loads such arrays as pairs of
bytes. Call `.view(ml_dtypes.bfloat16)` to get their values.

{})";

constexpr const char* kGeneralInstructions = R"(| Tensor | Axes | Use |
|---|---|---|
{}
The option `dtype` is the type of the first input, and `out_dtype` is the type of the first output. The other
options mean the same as the contract's keys of those names.
)";

/// The metadata has the types of the tensors, and those keys of the contract that `judge` takes as options.
recording::Archive general_archive(const Case& c, const Contract& contract) {
  recording::Archive archive = placed_inputs(c, contract);
  const Json keys = Json::parse(contract_text(contract, /*with_defaults=*/true));
  for (const auto& [key, value] : keys.items()) {
    if (value.is_string() && recording::is_setting(key)) archive.metadata.push_back({key, value});
  }
  return archive;
}

std::string general_instructions(const Contract& contract) {
  std::vector<std::string> rows;
  for (const DirectedCase& directed : directed_cases_for(contract)) {
    rehearse(directed.c, contract, [&](const GuardedTensors& tensors) {
      for (const PlacedTensor& tensor : tensors.all()) {
        std::vector<std::string_view> axes(tensor.geometry.axes.size());
        std::ranges::transform(tensor.geometry.axes, axes.begin(), name_of<Axis>);
        std::string row = fmt::format("| `{}` | {} | {} |\n", tensor.name, fmt::join(axes, ", "),
                                      tensor.is_output ? "output" : "input");
        if (std::ranges::count(rows, row) == 0) rows.push_back(std::move(row));
      }
    });
  }
  return fmt::format(kGeneralInstructions, fmt::join(rows, ""));
}

/// The default for an operation without an exporter of its own. It exports the cases that `check` would run.
template <class Own>
Exporter own_exporter(Own own, std::uint64_t seed) {
  own.features = own.features - kNotExportable;
  const Contract contract = own;
  auto next = [contract, source = CaseSource(contract, seed), index = 0]() mutable {
    constexpr int kTries = 1000;
    for (int attempt = 0; attempt < kTries; ++attempt) {
      const Case c = source.at(index++).c;
      if (work_of(c) > contract->max_work || violation(contract, c)) continue;
      return Exported{general_archive(c, contract), describe(c).front()};
    }
    throw Error("the contract leaves no case that is small enough; see its max_work");
  };
  return {contract, general_instructions(contract), next};
}

}  // namespace

recording::Array array_of(const PlacedTensor& tensor) {
  using recording::Storage;
  const AttnfuzzTensor& passed = tensor.passed;
  const auto format = format_in(tensor.dtype);
  const char* other = tensor.element() > 1 ? "int32" : tensor.dtype.code == ATTNFUZZ_BOOL ? "bool" : "uint8";
  const Storage storage = format ? Storage::of(*format) : Storage::named(other);
  const std::int64_t bytes = tensor.geometry.span * tensor.element();
  const recording::Array memory(std::string(tensor.name), Storage::named("uint8"), {bytes},
                                recording::copy_of({reinterpret_cast<const char*>(tensor.buffer->before()),
                                                    static_cast<std::size_t>(bytes)}));
  recording::Array array = memory
                               .viewed(storage, {passed.shape, passed.shape + passed.ndim},
                                       {passed.strides, passed.strides + passed.ndim}, tensor.geometry.offset)
                               .packed();
  array.name = tensor.name;
  return array;
}

recording::Archive placed_inputs(const Case& c, const Contract& contract) {
  recording::Archive archive;
  rehearse(call_alone(c, 0), contract, [&](const GuardedTensors& tensors) {
    for (const PlacedTensor& tensor : tensors.all()) {
      if (!tensor.is_output && tensor.inside.empty()) archive.arrays.push_back(array_of(tensor));
    }
    for (const bool is_output : {false, true}) {
      const PlacedTensor& first = *std::ranges::find(tensors.all(), is_output, &PlacedTensor::is_output);
      archive.metadata.push_back(
          {is_output ? "out_dtype" : "dtype", std::string(name_of(*format_in(first.dtype)))});
    }
  });
  return archive;
}

Exporter exporter_for(const Contract& contract, std::uint64_t seed) {
  if (!contract.operation().has_tensors)
    throw Error(
        fmt::format("the contract is for {}, which has no tensors to export", contract.operation().subject));
  Exporter exporter = std::visit([&](const auto& own) { return own_exporter(own, seed); }, contract.body);
  exporter.instructions = fmt::format(kReadme, contract.operation().subject, exporter.instructions);
  return exporter;
}

}  // namespace attnfuzz::driver
