// judge and export, as users run them.
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <sys/resource.h>

#include <cmath>
#include <fstream>
#include <numbers>

#include "oracle/attention/evaluate.hpp"
#include "problem/attention/cache_layout.hpp"
#include "problem/attention/option_features.hpp"
#include "problem/feature.hpp"
#include "recording/attention/recording.hpp"
#include "recording/folders.hpp"
#include "recording/io/formats.hpp"
#include "support/text_file.hpp"
#include "tests/recording/forms.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::recording::test {
namespace {

namespace fs = std::filesystem;
using attnfuzz::testing::Ran;
using ::testing::HasSubstr;

class Judge : public attnfuzz::testing::ProgramTest {
 protected:
  Judge() {
    fs::create_directory_symlink(kSamples, folder_ / "samples");
    fs::create_directory_symlink(kRecordings, folder_ / "recordings");
  }

  Ran expect(const std::string& command, int code, std::initializer_list<const char*> words = {}) {
    Ran ran = sh(command);
    EXPECT_EQ(ran.code, code) << command << '\n' << ran.out << ran.err;
    for (const char* word : words) EXPECT_THAT(ran.out + ran.err, HasSubstr(word)) << command;
    return ran;
  }

  /// Returns the output of an exact kernel, after `mistake` has changed the options of the call.
  static Array answer(const Source& source, void (*mistake)(Options&) = [](Options&) {}) {
    Archive archive = read_recording(source);
    const auto option = [&](const char* key) {
      const auto found = std::ranges::find(archive.metadata, key, &Entry::key);
      return found == archive.metadata.end() ? "" : found->value;
    };
    Array out = *archive.find("q");
    if (!option("head_dim_v").empty()) {
      out.shape.back() = std::stoi(option("head_dim_v"));
    } else if (const Array* v = archive.find("v")) {
      out.shape.back() = v->shape[v->rank() - (option("kv_layout") == "vllm_v0" ? 2 : 1)];
    }
    std::vector<double> values(out.count());
    const Storage storage = Storage::of(from_name<Dtype>(option("dtype")).value_or(Dtype::bf16));
    put(archive, make("out", storage, out.shape, values));
    const Recording recording = Recording::read(archive, {});
    const RecordedOutput& output = recording.outputs().front();
    const std::byte* start = archive.find("out")->bytes().data();
    Semantics semantics = output.semantics;
    mistake(semantics.options);
    oracle::evaluate({semantics, recording.requests(), recording.rows()}, {}, [&](auto answers) {
      for (const oracle::RowAnswer& row : answers) {
        const std::byte* first = output.views[row.id.request].out.address(row.id.row, row.id.head, 0);
        for (std::size_t c = 0; c < row.out.size(); ++c)
          values[(first - start) / storage.bytes + c] = row.out[c].value;
      }
    });
    return make("out", storage, out.shape, values);
  }

  std::vector<Source> cases_in(const std::string& name) const {
    return find_recordings({folder_ / name}).found;
  }
  static void save_beside(const Source& source, const Array& out) {
    replace_file(fs::path(source.path).replace_extension(".out.npy"), npy_bytes(out));
  }
};

std::string first_departure(const Field& cause) {
  return cause.at("departures").at(0).at("name").as<std::string>();
}

struct Form {
  const char* name;
  void (*write)(const fs::path& stem, const Archive& archive);
};

void write_safetensors(fs::path stem, const Archive& archive) {
  write_new_file(stem += ".safetensors", safetensors_bytes(archive));
}
void write_npz(fs::path stem, const Archive& archive, bool compressed) {
  write_new_file(stem += ".npz", npz_bytes(archive, compressed));
}

const Form kForms[] = {
    {"as_recorded", [](const fs::path& to, const Archive& all) { write_safetensors(to, all); }},
    {"npz_of_raw_words",
     [](const fs::path& to, const Archive& all) { write_npz(to, with_raw_words(all), false); }},
    {"compressed_and_widened",
     [](const fs::path& to, const Archive& all) { write_npz(to, widened(all, 4), true); }},
    {"fortran_folder_with_other_names",
     [](const fs::path& to, const Archive& all) { write_folder(to, with_other_names(all), true); }},
    {"bshd", [](const fs::path& to, const Archive& all) { write_folder(to, dense(all, false), false); }},
    {"bhsd_in_fp64",
     [](const fs::path& to, const Archive& all) { write_safetensors(to, widened(dense(all, true), 8)); }}};

class Forms : public Judge, public ::testing::WithParamInterface<Form> {};

TEST_P(Forms, EveryRecordingGetsItsVerdictAndCause) {
  const std::map<std::string, std::string> causes{{"wrong-top-left-causal", "top_left"},
                                                  {"wrong-window-one-wider", "window_left"},
                                                  {"wrong-temperature-left-out", "no_temperature"},
                                                  {"wrong-gqa-heads-interleaved", "kv_head_modulo"},
                                                  {"wrong-lse-base-2", "lse_base_2"}};
  for (const Source& source : find_recordings({kRecordings}).found)
    GetParam().write(folder_ / "all" / source.path.stem(), read_recording(source));
  Ran ran = expect("attnfuzz judge all --json", 1);
  const Field subjects = ran.json().at("subjects");
  ASSERT_EQ(subjects.size(), 16U);
  for (std::size_t i = 0; i < subjects.size(); ++i) {
    const Field subject = subjects.at(i);
    const std::string name = fs::path(subject.at("subject").as<std::string>()).stem();
    SCOPED_TRACE(name);
    const bool right = name.starts_with("right");
    ASSERT_EQ(subject.at("status").as<std::string>(), right ? "pass" : "fail") << subject.text();
    const Archive archive = recorded(name);
    const Field elements = subject.at("elements");
    EXPECT_EQ(
        elements.at("judged").as<int>() + elements.at("not_judged").as<int>(),
        archive.find("out")->count() + (archive.find("lse") != nullptr ? archive.find("lse")->count() : 0));
    if (right) continue;
    const Field why = subject.at("findings").at(0).at("explanation");
    if (name == "wrong-prefix-length") {
      EXPECT_EQ(why.at("causes").size(), 0U);
      EXPECT_EQ(first_departure(why.at("nearest")), "no_causal");
      continue;
    }
    EXPECT_EQ(first_departure(why.at("causes").at(0)), causes.at(name));
    if (name == "wrong-window-one-wider") {
      EXPECT_EQ(why.at("causes").at(0).at("departures").at(0).at("value").as<int>(), 16);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Forms, ::testing::ValuesIn(kForms),
                         [](const auto& form) { return form.param.name; });

TEST_F(Judge, TakesWhatPyTorchAndJaxSave) {
  expect("attnfuzz judge samples/is-causal.safetensors", 0, {"[B, H, S, D]", "top-left"});
  expect("attnfuzz judge samples/words.npz", 0, {"raw 16-bit words", "one request"});
  expect("attnfuzz judge samples/zip64.npz", 0);
  expect("attnfuzz judge samples/boolean-mask.npz", 0,
         {"every value fits", "fp16", "keeps a key", "--masked-rows"});
  expect("attnfuzz judge samples/boolean-mask.npz --masked-rows zero", 0);
  expect("attnfuzz judge samples/boolean-mask.npz --mask-true hides", 1);
  expect("attnfuzz judge samples/additive-mask.safetensors", 0, {"added to the scores"});
  expect("attnfuzz judge samples/additive-mask.safetensors --ignore attention_mask", 1);
  expect("attnfuzz judge samples/jax", 0, {"[B, S, H, D]", "lse has only 16 bits"});
  expect("attnfuzz judge samples/jax/*.npy --causal --window-left 2 --alignment top_left", 0);
  expect("attnfuzz judge samples/square.safetensors", 2, {"--layout bshd or --layout bhsd"});
  expect("attnfuzz judge samples/square.safetensors --layout bhsd", 0, {"with LSE"});
  expect("attnfuzz judge samples/square.safetensors --layout bshd", 1);
}

TEST_F(Judge, TakesTheFlagsOfServingKernels) {
  const std::string command = "attnfuzz judge samples/vllm-v0.safetensors --ignore kv_cache_dtype,k_scale ";
  expect(command, 2, {"--kv-dtype e4m3 or --kv-dtype e5m2"});
  expect(command + "--kv-cache-dtype fp8 --k-scale 0.37", 0, {"e4m3 K and V"});
  Ran ran = expect(command + "--kv-dtype e4m3 --k-descale 0.37,0.5 --json", 1);
  expect(ran.finding().at("replay").as<std::string>(), 1, {"descales per head"});
  expect("attnfuzz judge samples/flashinfer-mla", 0, {"V inside K"});

  Archive chain = read_recording({kSamples + "vllm-tree.safetensors"});
  const Array tree = *chain.find("qq_bias");
  remove(chain, "qq_bias");
  write("chain.safetensors", safetensors_bytes(chain));
  put(chain, answer({folder_ / "chain.safetensors"}));
  put(chain, tree);
  write("chain.safetensors", safetensors_bytes(chain));
  Ran untreed = expect("attnfuzz judge chain.safetensors --json", 1);
  EXPECT_EQ(first_departure(untreed.finding().at("explanation").at("causes").at(0)), "no_tree");
}

TEST_F(Judge, FlagsWinAndTheReplayLineWorks) {
  const std::string command = "attnfuzz judge recordings/wrong-window-one-wider.safetensors ";
  expect(command + "--window-left 16", 0);
  expect(command + "--window-size-left 16 --causal false", 1);
  Ran ran = expect(command + "--window-left=-1 --no-causal --json", 1);
  EXPECT_EQ(expect(ran.finding().at("replay").as<std::string>() + " --json", 1).finding().at("detail").text(),
            ran.finding().at("detail").text());
  expect("attnfuzz judge recordings/wrong-top-left-causal.safetensors --out page", 1,
         {"--alignment top_left"});
  EXPECT_THAT(read_file(folder_ / "page/report.html"), HasSubstr("wrong-top-left-causal"));
  expect("attnfuzz judge recordings/wrong-lse-base-2.safetensors --lse none --rows 3 --oracle exact", 0,
         {"sample of the rows"});
}

TEST_F(Judge, SaysWhichOutputIsRight) {
  const std::string command = "attnfuzz judge samples/three-outputs.safetensors";
  expect(command, 2, {"--output out_gpu,out_npu,out_ref"});
  expect(command + " --output out_ref,out_gpu", 0, {"differs from out_ref by up to"});
  Ran ran = expect(command + " --output out_npu,out_gpu --json", 1);
  EXPECT_EQ(first_departure(ran.finding().at("explanation").at("causes").at(0)), "no_causal");
  EXPECT_EQ(ran.json().at("subjects").at(1).at("status").as<std::string>(), "pass");
  write("tpu.npy", npy_bytes(*read_recording({kSamples + "three-outputs.safetensors"}).find("out_gpu")));
  const Ran text = expect(command + " --output out_npu,tpu.npy", 1);
  EXPECT_THAT(text.out, ::testing::ContainsRegex("\nwrong +[^ ]*:out_npu\nright +[^ ]*:tpu.npy\n"));
  expect(command + " --output out_tpu", 2, {"has no array out_tpu"});
}

TEST_F(Judge, TakesAFolderWhole) {
  expect(
      "mkdir -p all/rank1/deep; cp samples/words.npz samples/plain.pkl all; echo done > all/run.log; "
      "ln -s .. all/rank1/loop; cp samples/older.pt all/rank1/deep/.no-extension; attnfuzz judge all",
      0, {"3 recordings", "all/run.log"});
  for (const std::string name : {"rank1/deep/bad.safetensors", "bad.bin", ".bad"}) {
    expect(fmt::format("cp recordings/wrong-lse-base-2.safetensors all/{}; attnfuzz judge all", name), 1,
           {name.c_str()});
    fs::remove(folder_ / "all" / name);
  }
  for (const std::string name : {"q.bin", "dump.h5", "cut.pt", "words_out.npy"}) {
    expect(fmt::format("cp {} all/{}; attnfuzz judge all",
                       name.ends_with("npy") ? "samples/jax/out.npy" : "all/run.log", name),
           2);
    fs::remove(folder_ / "all" / name);
  }
  // A folder that is a recording can hold further ones.
  expect("cp -r samples/jax one; cp recordings/wrong-lse-base-2.safetensors one; attnfuzz judge one", 1,
         {"2 recordings"});
  expect("rm one/wrong*; mkdir one/mine; mv one/out.npy one/mine; attnfuzz judge one", 2, {"one/mine"});
  expect("attnfuzz judge one --output one/mine/out.npy", 0);
}

TEST_F(Judge, JudgesEveryCallAndOutputOfANestedFile) {
  expect("attnfuzz judge samples/nested.pt", 1,
         {"wrong       samples/nested.pt:mine/out", "right       samples/nested.pt:reference/out"});
  expect("attnfuzz judge samples/nested.pt --output reference/out", 0);
  expect("attnfuzz judge samples/layers.pkl", 1,
         {"right       samples/layers.pkl:0", "wrong       samples/layers.pkl:1"});
  expect("attnfuzz judge samples/one-each && attnfuzz judge samples/one-each/*", 0, {"1 recording"});
}

TEST_F(Judge, GivesNoVerdictOnWhatIsNoRecording) {
  expect("attnfuzz judge nowhere", 2, {"cannot read nowhere"});
  expect("mkdir empty; attnfuzz judge empty --json", 2, {"holds no .safetensors", "\"no-verdict\""});
  expect("mkfifo pipe; attnfuzz judge pipe", 2, {"not an ordinary file"});
  expect("echo some other text > a.npz; attnfuzz judge a.npz", 2, {"a.npz: is not a safetensors"});
  expect("attnfuzz replay a.npz", 2, {"use `attnfuzz judge` for dumped tensors"});
  expect(
      "mkdir two; cp recordings/right-fa2-window.safetensors two; head -c 9000 two/* > cut; mv cut "
      "two/cut.safetensors; attnfuzz judge two",
      2, {"is cut short", "\nright  "});
}

TEST_F(Judge, MapsAFileOfManyGigabytes) {
  constexpr std::int64_t kPages = 1 << 24;
  constexpr std::int64_t kPageBytes = 256;
  Archive archive = recorded("right-sglang-decode-sinks");
  std::vector<double> table = values_of(*archive.find("block_table"));
  const std::int64_t moved = kPages - archive.find("k")->shape[0];
  for (double& page : table) page += page < 0 ? 0 : static_cast<double>(moved);
  put(archive, make("block_table", kInt32, archive.find("block_table")->shape, table));
  write_folder(folder_ / "huge", archive, false);
  // Each cache becomes 4 GiB, of which all but the end is a hole.
  for (const std::string name : {"k", "v"}) {
    const std::string small = npy_bytes(*archive.find(name));
    std::string header = small.substr(0, small.find('\n') + 1);
    header.replace(header.find("(106, 1, 2, 64), }     "), 23, "(16777216, 1, 2, 64), }");
    write("huge/" + name + ".npy", header);
    fs::resize_file(folder_ / "huge" / (name + ".npy"), header.size() + moved * kPageBytes);
    std::ofstream(folder_ / "huge" / (name + ".npy"), std::ios::app) << small.substr(header.size());
  }
  expect("attnfuzz judge huge", 0);
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  EXPECT_LT(usage.ru_maxrss, 1 << 20) << "KiB";
}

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

TEST_F(Judge, HelpListsTheValuesOfEachFlag) {
  const std::string help = expect("attnfuzz judge --help", 0).out;
  const auto expect_listed = [&](const auto& values) {
    for (const auto& value : values) EXPECT_THAT(help, HasSubstr(value));
  };
  expect_listed(names(Step{}));
  expect_listed(names(AlibiShift{}));
  expect_listed(names(Dtype{}));
  expect_listed(names(CacheLayout{}));
  expect_listed(kDenseLayouts);
  expect_listed(kDenseLseLayouts);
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
