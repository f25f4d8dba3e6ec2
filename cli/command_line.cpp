// The commands' flags and help.
#include "cli/command_line.hpp"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <random>

#include "driver/fuzz/program.hpp"
#include "driver/options.hpp"
#include "driver/shards/journal.hpp"
#include "harness/worker/interrupt.hpp"
#include "problem/gate/gate_file.hpp"
#include "support/duration.hpp"
#include "support/error.hpp"

namespace attnfuzz::driver {
namespace {

constexpr const char* kOracleHelp =
    "fp64 takes the GPU where that pays, and cpu or gpu fixes the choice; exact is far slower";

/// In decimal, and with the separators that people write in large numbers.
template <class T>
T whole_number(const char* flag, std::string text, T low, T high) {
  const std::string given = text;
  std::erase_if(text, [](char c) { return c == '_' || c == ','; });
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size() && value >= low && value <= high) return value;
  throw Error(fmt::format("{} must be a whole number from {} to {}, not \"{}\"", flag, low, high, given));
}

void add_flag(CLI::App& command, const char* flag, const char* value, const std::string& help,
              const std::function<void(const std::string&)>& read) {
  command.add_option_function<std::string>(flag, read, help)->type_name(value);
}

template <NamedEnum E>
void add_choice(CLI::App& command, const char* flag, E& target, const char* help) {
  std::string all;
  for (const E value : every<E>()) all.append(all.empty() ? "" : "|").append(name_of(value));
  add_flag(command, flag, all.c_str(), help, [=, &target](const std::string& text) {
    const auto value = from_name<E>(text);
    if (!value) throw Error(fmt::format("{} must be one of {}, not \"{}\"", flag, all, text));
    target = *value;
  });
}

void add_seed_flag(CLI::App& command, Options& options, const char* help) {
  add_flag(command, "--seed", "N|random", help, [&](const std::string& text) {
    options.seed_given = true;
    options.seed_is_random = text == "random";
    options.seed = options.seed_is_random ? std::random_device()() >> 1U
                                          : whole_number<std::uint64_t>("--seed", text, 0, UINT64_MAX);
  });
}

void add_verbose_flag(CLI::App& command, Options& options) {
  command.add_flag("-v,--verbose", options.verbose, "Also print the counts for each property and feature");
}

void add_subject_flags(CLI::App& command, Options& options, bool with_contract = true) {
  add_choice(command, "--device", options.device, "Where to run; auto takes a GPU if there is one");
  if (with_contract)
    command
        .add_option("--contract", options.contract_file,
                    "Hold the subject to this contract instead of its own")
        ->type_name("FILE");
  command.add_option("--python", options.python, "The interpreter for Python subjects")->type_name("PROGRAM");
  command.add_flag("--json", options.json, "Print the result as JSON");
}

void add_judging_flags(CLI::App& command, Options& options, bool with_contract = true) {
  add_subject_flags(command, options, with_contract);
  add_verbose_flag(command, options);
  add_choice(command, "--oracle", options.oracle, kOracleHelp);
  add_flag(command, "--hang-timeout", "TIME",
           fmt::format("A small call that takes longer hangs [{}s]", kDefaultHangSeconds),
           [&](const std::string& text) { options.hang_seconds = parse_duration("--hang-timeout", text); });
}

void add_harness_flags(CLI::App& command, Options& options) {
  command.add_flag("--strict", options.strict, "Count failures outside the contract as faults");
  add_choice(command, "--sanitizer", options.sanitizer,
             "Run on the GPU under this tool of compute-sanitizer");
}

/// `cases` and `time` are the help for those flags.
void add_generating_flags(CLI::App& command, Options& options, const std::string& cases,
                          const std::string& time) {
  add_seed_flag(command, options, "Chooses the cases [1]");
  add_flag(command, "--cases", "N", cases, [&](const std::string& text) {
    options.cases = whole_number<std::int64_t>("--cases", text, 1, kMostCases);
  });
  add_flag(command, "--time", "TIME", time,
           [&](const std::string& text) { options.seconds = parse_duration("--time", text); });
  command.add_flag("--fail-fast", options.fail_fast, "Stop at the first finding");
  command.add_flag("--no-shrink", options.no_shrink,
                   "Stop at the first failing case, and neither shrink nor explain it");
  add_flag(command, "--shard", "i/n", "Run only the i-th of every n cases, counting from 1",
           [&](const std::string& text) {
             const std::size_t slash = text.find('/');
             if (slash == std::string::npos)
               throw Error(fmt::format("--shard must be like 1/4, not \"{}\"", text));
             options.shards = whole_number("n in --shard i/n", text.substr(slash + 1), 1, 1'000'000);
             options.shard = whole_number("i in --shard i/n", text.substr(0, slash), 1, options.shards);
             options.shard_given = true;
           });
  command.add_flag("--resume", options.resume,
                   "Keep a record in the --out folder, and go on from the one that is there");
  add_flag(command, "-j,--jobs", "N",
           "Worker processes, spread over the GPUs [one per core, or as a gate's file says]",
           [&](const std::string& text) { options.jobs = whole_number("--jobs", text, 1, 256); });
  add_flag(command, "--out", "DIR", fmt::format("Where to save failing cases [{}]", kDefaultOut),
           [&](const std::string& text) { options.out = text; });
}

/// For options that may be repeated but take one value each time, so that they do not swallow what follows.
void add_repeatable(CLI::App& command, const char* flag, const char* value, std::vector<std::string>& target,
                    const char* help) {
  command.add_option(flag, target, help)->type_name(value)->allow_extra_args(false);
}

void add_fuzzing_flags(CLI::App& command, Options& options) {
  command.add_option("TARGET", options.target, "One of those that `list` shows")->type_name("")->required();
  add_flag(command, "--time", "TIME", fmt::format("Stop after this long in all [{}s]", kDefaultFuzzSeconds),
           [&](const std::string& text) { options.seconds = parse_duration("--time", text); });
  add_flag(command, "--cases", "N", "Stop after this many executions instead", [&](const std::string& text) {
    options.cases = whole_number<std::int64_t>("--cases", text, 1, kMostCases);
  });
  add_flag(command, "-j,--jobs", "N", "Fuzzing processes, which share what they find [1]",
           [&](const std::string& text) { options.jobs = whole_number("--jobs", text, 1, 256); });
  add_seed_flag(command, options, "Chooses the mutations [1]");
  add_flag(command, "--out", "DIR", fmt::format("Where to save a finding [{}]", kDefaultOut),
           [&](const std::string& text) { options.out = text; });
  add_flag(command, "--corpus", "DIR", "Keep new inputs here, and go on from those it has [a scratch folder]",
           [&](const std::string& text) { options.corpus = text; });
  command.add_flag("--no-seeds", options.no_seeds, "Start without the seed corpus");
  add_flag(command, "--replay", "FILE", "Run only this saved input, under sanitizers",
           [&](const std::string& text) { options.input = text; });
  add_repeatable(command, "--subject", "SUBJECT", options.subjects,
                 "Fuzz this subject, guided by the features of cases instead of code coverage");
  add_judging_flags(command, options);
}

void add_recording_flags(CLI::App& command, Options& options) {
  recording::Flags& flags = options.recording;
  command
      .add_option(
          "RECORDING", options.paths,
          "A safetensors, .npz, torch.save or pickle file, a folder of .npy files, or a folder of recordings")
      ->type_name("")
      ->required();
  const auto add_list = [&](const char* flag, std::vector<std::string>& target, const char* help) {
    command.add_option(flag, target, help)->type_name("NAME,NAME")->allow_extra_args(false)->delimiter(',');
  };
  add_list("--output", flags.outputs, "The outputs to judge: arrays of the recording, or files");
  add_list("--lse", flags.lses, "Their log-sum-exps, or none");
  add_repeatable(command, "--tensor", "ROLE=NAME", flags.tensors,
                 "The array or key that is q, block_table, scale and so on");
  add_list("--ignore", flags.ignored, "Arrays or metadata to leave out");
  add_flag(command, "--rows", "N", "Judge only so many rows, spread evenly", [&](const std::string& text) {
    options.rows = whole_number<std::int64_t>("--rows", text, 1, kMostCases);
  });
  add_choice(command, "--oracle", options.oracle, kOracleHelp);
  add_flag(command, "-j,--jobs", "N", "Threads [one per core]",
           [&](const std::string& text) { options.jobs = whole_number("--jobs", text, 1, 256); });
  add_flag(command, "--out", "DIR", "Where to write the report as a page",
           [&](const std::string& text) { options.out = text; });
  command.add_flag("--json", options.json, "Print the result as JSON");
  add_verbose_flag(command, options);

  constexpr const char* kGroup = "The call; these win over the file";
  for (const recording::SettingInfo& setting : recording::all_settings()) {
    const std::string name = setting.name;
    if (name == "causal") {
      const auto read = [&](std::int64_t count) { flags.settings["causal"] = count > 0 ? "true" : "false"; };
      command.add_flag_function("--causal,!--no-causal", read, setting.help)->group(kGroup);
      continue;
    }
    std::string spellings = recording::flag_of(name);
    // As the recordings' metadata spells it.
    if (const std::string_view others = setting.other_names; !others.empty())
      spellings += "," + recording::flag_of(others.substr(0, others.find(' ')));
    const auto read = [&flags, name](const std::string& text) { flags.settings[name] = text; };
    command.add_option_function<std::string>(spellings, read, setting.help)
        ->type_name(setting.value)
        ->group(kGroup);
  }
}

void add_exporting_flags(CLI::App& command, Options& options) {
  command.add_option("DIR", options.paths, "A new or empty folder")->type_name("")->required()->expected(1);
  add_flag(command, "--cases", "N", fmt::format("How many [{}]", kDefaultExportedCases),
           [&](const std::string& text) {
             options.cases = whole_number<std::int64_t>("--cases", text, 1, kMostCases);
           });
  add_seed_flag(command, options, "Chooses the cases [1]");
  command
      .add_option("--contract", options.contract_file,
                  "What the kernel takes [bf16, heads of 64 and 128, causal, window, scale, gqa]")
      ->type_name("FILE");
  add_choice(command, "--format", options.format, "npy is a folder for each case [safetensors]");
  command.add_flag("--json", options.json, "Print the list of cases as JSON");
}

void add_merging_flags(CLI::App& command, Options& options) {
  command.add_option("DIR", options.paths, "The shards' --out folders, or folders above them")
      ->type_name("")
      ->required();
  add_flag(command, "--out", "DIR",
           fmt::format("Where to write the reports and failing cases [{}]", kDefaultOut),
           [&](const std::string& text) { options.out = text; });
  command.add_flag("--mixed-builds", options.mixed_builds,
                   "Accept shards whose files of a subject differ, as when each built its own");
  add_verbose_flag(command, options);
  command.add_flag("--json", options.json, "Print the result as JSON");
}

/// Last first, as the parser takes them. `--causal false` would otherwise name a recording.
std::vector<std::string> words_of(int argc, char** argv) {
  std::vector<std::string> words;
  for (const std::string word : std::span(argv, argc).subspan(1)) {
    const bool is_value =
        word == "true" || word == "false" || word == "True" || word == "False" || word == "0" || word == "1";
    if (is_value && !words.empty() && words.back() == "--causal") {
      words.back() += "=" + word;
    } else {
      words.push_back(word);
    }
  }
  return {words.rbegin(), words.rend()};
}

void settle_random_seed(Options& options) {
  if (options.shards > 1) {
    throw Error(
        fmt::format("all shards need the same seed, so --seed random cannot go with --shard; give each "
                    "of them one number, such as --seed {}",
                    options.seed));
  }
  options.seed = Journal::seed_to_resume(options).value_or(options.seed);
}

}  // namespace

int run_command_line(int argc, char** argv, Options& options) {
  constexpr const char* kSubjectHelp =
      "A bundled or ready name, a shared library or LIBRARY:NAME, or a Python file.py:function or "
      "module:function [the bundled kernels]";
  CLI::App app("Tells whether an attention kernel is right, with no tolerance to tune.", "attnfuzz");
  app.footer("Exit codes: 0 pass; 1 the subject is at fault; 2 no verdict.");
  app.set_version_flag("--version", "attnfuzz " ATTNFUZZ_VERSION);
  app.require_subcommand(0, 1);

  CLI::App& checking = *app.add_subcommand("check", "Run the property suites");
  checking.add_option("SUBJECT", options.subjects, kSubjectHelp)->type_name("");
  add_judging_flags(checking, options);
  add_harness_flags(checking, options);
  add_generating_flags(checking, options,
                       fmt::format("Cases per subject [{}, or no limit with --time]", kDefaultCases),
                       "Stop after this long in all, such as 30s or 10m");
  add_repeatable(checking, "--property", "NAME", options.properties,
                 "Draw cases only for this property; may be repeated");

  CLI::App& replaying = *app.add_subcommand("replay", "Run saved cases again");
  replaying.add_option("CASE_OR_FOLDER", options.paths, "Case files, or folders to search for them")
      ->type_name("")
      ->required();
  add_repeatable(replaying, "--subject", "SUBJECT", options.subjects, kSubjectHelp);
  add_judging_flags(replaying, options);
  add_harness_flags(replaying, options);
  add_flag(replaying, "--out", "DIR", "Where to write the report as a page, and scripts",
           [&](const std::string& text) { options.out = text; });

  CLI::App& gating =
      *app.add_subcommand("gate", "Replay saved cases and run the suites, as a file says; for CI");
  gating.add_option("SUBJECT", options.subjects, "Only these of the file's subjects")->type_name("");
  add_flag(gating, "--file", "FILE", fmt::format("The gate file [{}]", kDefaultGateFile),
           [&](const std::string& text) { options.gate_file = text; });
  add_flag(gating, "--first", "N", "No more than the first N generated cases of each subject",
           [&](const std::string& text) {
             options.first_cases = whole_number<std::int64_t>("--first", text, 1, kMostCases);
           });
  add_judging_flags(gating, options, /*with_contract=*/false);
  add_harness_flags(gating, options);
  add_generating_flags(gating, options, "Cases per subject, instead of the file's",
                       "The watchdog, instead of the file's: give no verdict after this long");

  CLI::App& merging = *app.add_subcommand("merge", "Join the results of shards into one report");
  add_merging_flags(merging, options);

  // The Python package takes this command before it starts the program.
  CLI::App& spreading = *app.add_subcommand("campaign", "Spread shards over a Ray cluster, and merge them");
  spreading.prefix_command()->set_help_flag();

  CLI::App& printing =
      *app.add_subcommand("contract", "Print a subject's whole contract, probing for what it leaves out");
  printing.add_option("SUBJECT", options.subjects)->type_name("")->required()->expected(1);
  add_subject_flags(printing, options);

  CLI::App& fuzzing = *app.add_subcommand("fuzz", "Search for faults with libFuzzer");
  add_fuzzing_flags(fuzzing, options);

  CLI::App& judging =
      *app.add_subcommand("judge", "Give the verdict and the cause for tensors dumped from any kernel");
  add_recording_flags(judging, options);

  CLI::App& exporting =
      *app.add_subcommand("export", "Write generated inputs, to run on other hardware and judge");
  add_exporting_flags(exporting, options);

  CLI::App& listing = *app.add_subcommand("list", "Show subjects, properties and fuzz targets");
  listing.add_option("SUBJECT", options.subjects, "Show the contracts of these")->type_name("");
  add_subject_flags(listing, options);

  try {
    app.parse(words_of(argc, argv));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    throw Error(fmt::format("{}; see {} --help", error.what(), options.program));
  }
  if (spreading.parsed())
    throw Error("campaign is a command of the Python package; in the checkout, run: pip install '.[ray]'");
  if (options.seed_is_random) settle_random_seed(options);
  if (judging.parsed()) return judge(options);
  if (merging.parsed()) return merge(options);
  catch_interrupts();
  if (exporting.parsed()) return export_cases(options);
  options.worker = sanitized_worker(options);
  if (checking.parsed()) return check(options);
  if (replaying.parsed()) return replay(options);
  if (gating.parsed()) return gate(options);
  if (printing.parsed()) return contract(options);
  if (fuzzing.parsed()) return fuzz(options);
  if (listing.parsed()) return list(options);
  fmt::print(stderr, "{}", app.help());
  return kNoVerdict;
}

}  // namespace attnfuzz::driver
