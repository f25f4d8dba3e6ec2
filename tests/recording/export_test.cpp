// `export`, and `judge` on the folders that it writes.
#include <fmt/core.h>

#include <cmath>
#include <numbers>

#include "problem/attention/cache_layout.hpp"
#include "problem/attention/option_features.hpp"
#include "problem/feature.hpp"
#include "tests/recording/commands.hpp"

namespace attnfuzz::recording::test {
namespace {

TEST_F(Judge, AnExportedFolderGetsOneReport) {
  write(
      "contract.json",
      R"({"dtypes": ["bf16"], "head_dims": [16], "features": ["causal", "window", "gqa"], "max_work": 400000})");
  expect("attnfuzz export calls --cases 8 --contract contract.json", 0, {"attnfuzz judge calls"});
  expect("attnfuzz export calls", 2, {"is not empty"});
  expect("attnfuzz export again --cases 8 --contract contract.json && diff -r calls again", 0);
  expect("attnfuzz judge calls", 2, {"no output yet in 8 of 8"});
  EXPECT_THAT(read_file(folder_ / "calls" / kManifestName), HasSubstr("probe V"));
  const std::vector<Source> cases = cases_in("calls");
  for (const Source& source : std::span(cases).subspan(1)) save_beside(source, answer(source));
  expect("attnfuzz judge calls", 2, {"no output yet in 1 of 8 recordings: case-001"});

  // Saved again with its output, and without its metadata.
  Archive first = read_recording(cases.front());
  put(first, answer(cases.front()));
  first.metadata.clear();
  replace_file(cases.front().path, safetensors_bytes(first));
  Ran ran = expect("attnfuzz judge calls --json", 0);
  EXPECT_EQ(ran.json().at("subjects").size(), 1U);
  // In one case a request's values leave nothing to judge, so it does not count as passed.
  EXPECT_EQ(ran.subject().at("cases").at("passed").as<int>(), 7);
  EXPECT_EQ(ran.subject().at("cases").at("not_judged").as<int>(), 1);
  EXPECT_GT(ran.subject().at("features").at("window").as<int>(), 0);

  for (const Source& source : cases_in("again"))
    save_beside(source, answer(source, [](Options& options) {
                  options.window_left += options.window_left >= 0 ? 1 : 0;
                }));
  Ran wrong = expect("attnfuzz judge again --json", 1);
  EXPECT_EQ(first_departure(wrong.finding().at("explanation").at("causes").at(0)), "window_left");
  expect(wrong.finding().at("replay").as<std::string>(), 1, {"cause"});
  expect("rm calls/case-002.*; attnfuzz judge calls", 0,
         {"missing from the folder: case-002", "no log-sum-exp was saved"});
  expect("rm calls/case-00[134678].*; attnfuzz judge calls", 2, {"not judged in 1 of 1 case"});
}

TEST_F(Judge, AMissingOutputDeniesNoOtherItsVerdict) {
  write("contract.json",
        R"({"dtypes": ["bf16"], "head_dims": [16], "features": ["causal"], "max_work": 400000})");
  expect("attnfuzz export calls --cases 3 --contract contract.json", 0);
  for (const Source& source : cases_in("calls")) {
    Archive archive = read_recording(source);
    Array out = answer(source);
    for (const char* name : {"out_a", "out_b"}) {
      out.name = name;
      if (out.name == "out_a" || source.path.stem() != "case-002") put(archive, out);
    }
    replace_file(source.path, safetensors_bytes(archive));
  }
  const Ran ran = expect("attnfuzz judge calls --output out_a,out_b", 2, {"no output yet in 1 of 3"});
  EXPECT_THAT(ran.out, HasSubstr("\nright       calls:out_a\nno verdict  calls:out_b\n"));
}

TEST_F(Judge, ExportsEveryOptionInEveryFormat) {
  write("contract.json", R"({"dtypes": ["fp16", "bf16", "fp32"], "head_dims": [8, 16], "page_sizes": [1, 4],
    "features": ["causal", "top_left", "right_window", "scale", "softcap", "temperature", "alibi_per_request", "sinks",
    "gqa", "v_head_size", "paged", "graph", "chunk"], "any_unused_memory": true, "any_table_padding": true, "max_work": 200000})");
  for (const std::string format : {"safetensors", "npz", "npy"}) {
    expect(fmt::format("attnfuzz export {0} --cases 22 --contract contract.json --format {0}", format), 0);
    for (const Source& source : cases_in(format)) save_beside(source, answer(source));
    Ran ran = expect("attnfuzz judge --json " + format, 0);
    EXPECT_EQ(ran.subject().at("cases").at("passed").as<int>(), 21);
    EXPECT_EQ(ran.subject().at("cases").at("not_judged").as<int>(), 1);
    for (const Feature feature : (kMathFeatures - Features{Feature::tree, Feature::descale}).members())
      EXPECT_GT(ran.subject().at("features").at(name_of(feature)).as<int>(), 0) << name_of(feature);
  }
}

TEST_F(Judge, ExportsFp8MlaAndTrees) {
  write("contract.json", R"({"dtypes": ["fp16", "bf16"], "head_dims": [16], "max_work": 900000,
    "features": ["gqa", "tree", "fp8_qkv", "descale_per_head", "mla", "mla_absorbed", "paged"], "page_sizes": [4]})");
  for (const std::string format : {"safetensors", "npz"}) {
    expect(fmt::format("attnfuzz export {0} --cases 16 --contract contract.json --format {0}", format), 0);
    const std::vector<Source> cases = cases_in(format);
    for (const Source& source : cases) save_beside(source, answer(source));
    Ran ran = expect("attnfuzz judge --json " + format, 0);
    EXPECT_EQ(ran.subject().at("cases").at("passed").as<int>(), 16);
    for (const char* feature : {"tree", "descale"})
      EXPECT_GT(ran.subject().at("features").at(feature).as<int>(), 0) << feature;
  }
  EXPECT_THAT(read_file(folder_ / "npz/README.md"), HasSubstr("mask_indptr"));
  // The plain cases are every second one, in the order of the features.
  expect("attnfuzz judge npz/case-004.npz --ignore custom_mask --causal", 1);
  expect("attnfuzz judge npz/case-006.npz --ignore v_descale", 1);
  expect("attnfuzz judge npz/case-008.npz", 0, {"descales per head"});
  expect("attnfuzz judge npz/case-012.npz", 0, {"e4m3 Q, K and V"});
  expect("attnfuzz judge npz/case-014.npz", 0, {"192 (V 128)"});
  expect("attnfuzz judge npz/case-016.npz", 0, {"576 (V 512)", "V inside K"});
}

TEST_F(Judge, ExportsTheSameCallInEveryCacheLayout) {
  write("contract.json",
        R"({"dtypes": ["bf16"], "head_dims": [16], "page_sizes": [4], "max_work": 100000, "features": [],
    "cache_layouts": ["PSHD", "PHSD", "2PSHD", "P2SHD", "P2HSD", "PSH2D", "PHS2D", "vllm_v0"]})");
  expect("attnfuzz export calls --cases 16 --contract contract.json", 0);
  const std::vector<Source> cases = cases_in("calls");
  const Array plain = answer(cases.at(1));
  for (std::size_t i = 0; i < cases.size(); ++i) save_beside(cases[i], i % 2 == 1 ? plain : answer(cases[i]));
  expect("attnfuzz judge calls", 0, {"16 cases"});
  EXPECT_EQ(read_recording(cases.at(9)).find("kv")->rank(), 5);
  EXPECT_EQ(read_recording(cases.at(15)).find("k")->shape.back(), 8);
}

TEST_F(Judge, ExportsTheSameCallsInADenseFormWithTheirMasks) {
  const auto exported = [&](const std::string& form) {
    write(form + ".json",
          R"({"head_dims": [8], "max_work": 200000, "form": ")" + form + R"(", "mask_dtypes": ["fp32"],
      "features": ["causal", "gqa", "bool_mask", "additive_mask", "broadcast_mask", "append"]})");
    expect("attnfuzz export " + form + " --cases 12 --contract " + form + ".json", 0);
    return cases_in(form);
  };
  const std::vector<Source> tokens_first = exported("bshd");
  const std::vector<Source> heads_first = exported("bhsd");
  int masks = 0;
  for (std::size_t i = 0; i < tokens_first.size(); ++i) {
    save_beside(heads_first.at(i), transposed(answer(tokens_first[i]), {0, 2, 1, 3}));
    masks += read_recording(heads_first[i]).find("attn_mask") != nullptr ? 1 : 0;
  }
  EXPECT_GE(masks, 3);
  expect("attnfuzz judge bhsd", 0, {"12 cases"});
  expect("attnfuzz judge bhsd --ignore attn_mask", 1);
}

TEST_F(Judge, ExportsTheSameNpzBytesInEveryTimeZone) {
  write("contract.json", R"({"head_dims": [8], "features": [], "max_work": 20000})");
  const std::string command = " attnfuzz export --cases 2 --contract contract.json --format npz ";
  expect("TZ=AAA-13" + command + "east && TZ=BBB+11" + command + "west && diff -r east west", 0);
}

struct MergeExport {
  const char* name;
  const char* format;
  const char* contract_keys;
  double base;
  bool fp32_partials;
};

class ExportedMerges : public Judge, public ::testing::WithParamInterface<MergeExport> {
 protected:
  static constexpr int kCases = 12;

  /// Merges the parts in fp64, with log-sum-exps in `base`. Returns the output and its log-sum-exp.
  static Archive merged(const Archive& inputs, double base) {
    const auto option = [&](const char* key) {
      return std::ranges::find(inputs.metadata, key, &Entry::key)->value;
    };
    const Shape& shape = inputs.find("a")->shape;
    const auto [a, b] = std::pair{values_of(*inputs.find("a")), values_of(*inputs.find("b"))};
    const auto [a_lse, b_lse] = std::pair{values_of(*inputs.find("a_lse")), values_of(*inputs.find("b_lse"))};
    std::vector<double> out(a.size());
    std::vector<double> lse(a_lse.size(), -HUGE_VAL);
    for (std::int64_t row = 0; row < shape[0] * shape[1]; ++row) {
      const std::int64_t at = option("lse_layout") == "th" ? row : row % shape[1] * shape[0] + row / shape[1];
      const double top = std::max(a_lse[at], b_lse[at]);
      if (std::isinf(top)) continue;
      const double of_a = std::pow(base, a_lse[at] - top);
      const double of_b = std::pow(base, b_lse[at] - top);
      lse[at] = top + std::log(of_a + of_b) / std::log(base);
      for (std::int64_t i = row * shape[2]; i < (row + 1) * shape[2]; ++i)
        out[i] = (of_a * a[i] + of_b * b[i]) / (of_a + of_b);
    }
    return {{make("out", Storage::of(*from_name<Dtype>(option("out_dtype"))), shape, out),
             make("lse", kFp32, inputs.find("a_lse")->shape, lse)}};
  }

  std::vector<Source> exported(const std::string& folder) {
    write("contract.json", fmt::format(R"({{"dtypes": ["fp16", "bf16"], "head_dims": [8, 16], "max_tokens": 9,
      "max_heads": 3, {}}})",
                                       GetParam().contract_keys));
    expect(fmt::format("attnfuzz export {} --cases {} --contract contract.json --format {}", folder, kCases,
                       GetParam().format),
           0);
    return cases_in(folder);
  }

  static void save_outputs(const Source& source, double base) {
    for (const Array& array : merged(read_recording(source), base).arrays)
      replace_file(fs::path(source.path).replace_extension("." + array.name + ".npy"), npy_bytes(array));
  }
};

TEST_P(ExportedMerges, PassWithRightOutputs) {
  const std::vector<Source> cases = exported("calls");
  ASSERT_EQ(std::ssize(cases), kCases);
  EXPECT_EQ(std::ranges::any_of(
                cases, [](const Source& one) { return read_recording(one).find("a")->storage == kFp32; }),
            GetParam().fp32_partials);
  expect("attnfuzz judge calls", 2, {"no output yet in 12 of 12"});
  for (const Source& source : std::span(cases).subspan(2)) save_outputs(source, GetParam().base);

  // The second case gets one file of outputs, which repeats the inputs.
  const auto with_outputs = [](const Source& source) {
    Archive archive{read_recording(source).arrays};
    for (const Array& array : merged(read_recording(source), GetParam().base).arrays) put(archive, array);
    return archive;
  };
  write("calls/case-002.out.npz", npz_bytes(with_outputs(cases[1]), false));
  expect("attnfuzz judge calls", 2, {"no output yet in 1 of 12 recordings: case-001"});

  // The first is saved again with its outputs inside, and without its metadata.
  const Archive first = with_outputs(cases[0]);
  const std::string bytes = npz_bytes(first, true);
  fs::remove_all(cases[0].path);
  write("calls/case-001.npz", bytes);
  Ran ran = expect("attnfuzz judge calls --json", 0);
  EXPECT_EQ(ran.json().at("subjects").size(), 1U);
  EXPECT_EQ(ran.subject().at("cases").at("passed").as<int>(), kCases);
  EXPECT_THAT(ran.out, ::testing::Not(HasSubstr("read as")));
}

TEST_P(ExportedMerges, FailInGroupsWithWrongOutputs) {
  const double other_base = GetParam().base == 2 ? std::numbers::e : 2;
  for (const Source& source : exported("calls")) save_outputs(source, other_base);
  Ran ran = expect("attnfuzz judge calls --json", 1);
  ASSERT_EQ(ran.json().at("subjects").size(), 1U);
  // As for attention, cases with a wrong output are one finding, and those with only a wrong LSE another.
  const Field findings = ran.subject().at("findings");
  ASSERT_EQ(findings.size(), 2U);
  int grouped = 0;
  for (std::size_t i = 0; i < findings.size(); ++i) {
    EXPECT_EQ(findings.at(i).at("fault").as<std::string>(), i == 0 ? "wrong-output" : "wrong-lse");
    EXPECT_EQ(first_departure(findings.at(i).at("explanation").at("causes").at(0)), "lse_base");
    grouped += findings.at(i).at("failing_cases").as<int>();
  }
  EXPECT_EQ(grouped, ran.subject().at("cases").at("failed").as<int>());
  EXPECT_GT(grouped, kCases / 2);
  expect(ran.finding().at("replay").as<std::string>(), 1, {"--lse-base"});
}

const MergeExport kMergeExports[] = {
    {"plain", "safetensors", R"("features": ["merge", "lse"])", std::numbers::e, false},
    {"fp32_partials", "npz", R"("features": ["merge", "lse", "fp32_partials"])", std::numbers::e, true},
    {"base_2", "npy", R"("features": ["merge", "lse"], "lse_base": "2", "lse_layout": "th")", 2, false}};

INSTANTIATE_TEST_SUITE_P(Each, ExportedMerges, ::testing::ValuesIn(kMergeExports),
                         [](const auto& one) { return one.param.name; });

}  // namespace
}  // namespace attnfuzz::recording::test
