#include "driver/export/exporter.hpp"

#include <fmt/format.h>

#include "harness/runner.hpp"
#include "properties/case_source.hpp"
#include "recording/settings.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz::driver {
namespace {

constexpr const char* kGeneralInstructions = R"(# Calls to run

Each case holds the inputs of one call of {}. Run your kernel on each, and save each output beside the case, as in
`case-N.out.npy`, or add it to the case under its name. Then `attnfuzz judge` on this folder gives one report. Delete any
case that the kernel does not take.

| Tensor | Axes | Use |
|---|---|---|
{}
The options are strings, in each case and in `attnfuzz-export.json`. `dtype` is the type of the first input, and `out_dtype`
is the type of the first output, which may be saved widened to fp32. The other options are the keys of the same names in the
contract. NumPy has no bf16, so it loads those arrays as pairs of bytes: `.view(ml_dtypes.bfloat16)` restores them.
)";

recording::Array array_of(const PlacedTensor& tensor) {
  using recording::Storage;
  const AttnfuzzTensor& passed = tensor.passed;
  const auto format = format_in(tensor.dtype);
  const Storage storage =
      format ? Storage::of(*format) : Storage::named(tensor.element() == 1 ? "bool" : "int32");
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

/// The types of the tensors, and those keys of the contract that `judge` takes as options.
std::vector<recording::Entry> metadata_for(const Case& c, const Contract& contract) {
  std::vector<recording::Entry> entries;
  rehearse(c, contract, [&](const GuardedTensors& tensors) {
    for (const bool is_output : {false, true}) {
      const PlacedTensor& first = *std::ranges::find(tensors.all(), is_output, &PlacedTensor::is_output);
      entries.push_back({is_output ? "out_dtype" : "dtype", std::string(name_of(*format_in(first.dtype)))});
    }
  });
  const Json keys = Json::parse(contract_text(contract, /*with_defaults=*/true));
  for (const auto& [key, value] : keys.items()) {
    if (value.is_string() && recording::is_setting(key)) entries.push_back({key, value});
  }
  return entries;
}

std::string general_instructions(const Contract& contract) {
  std::vector<std::string> rows;
  for (const DirectedCase& directed : directed_cases_for(contract)) {
    rehearse(directed.c, contract, [&](const GuardedTensors& tensors) {
      for (const PlacedTensor& tensor : tensors.all()) {
        std::vector<std::string_view> axes;
        for (const Axis axis : tensor.geometry.axes) axes.push_back(name_of(axis));
        std::string row = fmt::format("| `{}` | {} | {} |\n", tensor.name, fmt::join(axes, ", "),
                                      tensor.is_output ? "output" : "input");
        if (std::ranges::count(rows, row) == 0) rows.push_back(std::move(row));
      }
    });
  }
  return fmt::format(kGeneralInstructions, contract.operation().subject, fmt::join(rows, ""));
}

/// This is for an operation without an exporter of its own. It exports the cases that `check` would run.
template <class Own>
Exporter own_exporter(Own own, std::uint64_t seed) {
  own.features = own.features - kOfMemory;
  const Contract contract = own;
  auto next = [contract, source = CaseSource(contract, seed), index = 0]() mutable {
    constexpr int kTries = 1000;
    for (int attempt = 0; attempt < kTries; ++attempt) {
      const Case c = source.at(index++).c;
      if (work_of(c) > contract->max_work || violation(contract, c)) continue;
      return Exported{{placed_inputs(c, contract).arrays, metadata_for(c, contract)}, describe(c).front()};
    }
    throw Error("the contract leaves no case that is small enough; see its max_work");
  };
  return {contract, general_instructions(contract), next};
}

}  // namespace

recording::Archive placed_inputs(const Case& c, const Contract& contract) {
  recording::Archive archive;
  rehearse(call_alone(c, 0), contract, [&](const GuardedTensors& tensors) {
    for (const PlacedTensor& tensor : tensors.all()) {
      if (!tensor.is_output && tensor.inside.empty()) archive.arrays.push_back(array_of(tensor));
    }
  });
  return archive;
}

Exporter exporter_for(const Contract& contract, std::uint64_t seed) {
  if (!contract.operation().has_tensors)
    throw Error(
        fmt::format("the contract is for {}, which has no tensors to export", contract.operation().subject));
  return std::visit([&](const auto& own) { return own_exporter(own, seed); }, contract.body);
}

}  // namespace attnfuzz::driver
