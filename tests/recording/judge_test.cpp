// `judge`, as users run it.
#include <fmt/core.h>
#include <sys/resource.h>

#include <fstream>

#include "problem/attention/cache_layout.hpp"
#include "tests/recording/commands.hpp"

namespace attnfuzz::recording::test {
namespace {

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

}  // namespace
}  // namespace attnfuzz::recording::test
