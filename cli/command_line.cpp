#include "cli/command_line.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <random>

#include "driver/subjects/find_subjects.hpp"
#include "fuzz/catalogue.hpp"
#include "problem/gate/gate_file.hpp"
#include "properties/operations.hpp"
#include "recording/roles.hpp"
#include "report/text.hpp"
#include "support/duration.hpp"

namespace attnfuzz::driver {
namespace {

constexpr int kMostJobs = 256;
constexpr std::size_t kHelpIndent = 30;
constexpr const char* kSubjectHelp =
    "The kernel to test: a name that `list` shows, a shared library, LIBRARY:NAME, or a Python function as "
    "file.py:function or module:function [the bundled kernels]";

/// Reads a decimal number, which may have commas or underscores between its digits.
template <class T>
T whole_number(const char* flag, const std::string& text, T low, T high) {
  std::string digits = text;
  std::erase_if(digits, [](char c) { return c == '_' || c == ','; });
  T value{};
  const char* last = digits.data() + digits.size();
  const auto [end, error] = std::from_chars(digits.data(), last, value);
  if (error == std::errc() && end == last && value >= low && value <= high) return value;
  throw Error(fmt::format("{} must be a whole number from {} to {}, not \"{}\"", flag, low, high, text));
}

std::string names_in(const auto& table) {
  std::string text;
  for (const auto& row : table) text.append(text.empty() ? "" : ", ").append(row.name);
  return text;
}

// The following functions each add one flag or positional argument. `value` names its value in the help.

CLI::Option* add_flag(CLI::App& command, const std::string& flag, const std::string& value,
                      const std::string& help, const std::function<void(const std::string&)>& read) {
  return command.add_option_function<std::string>(flag, read, help)->type_name(value);
}

void add_text(CLI::App& command, const char* flag, const char* value, auto& target, const std::string& help) {
  add_flag(command, flag, value, help, [&target](const std::string& text) { target = text; });
}

void add_count(CLI::App& command, const char* flag, std::optional<std::int64_t>& target,
               const std::string& help) {
  add_flag(command, flag, "N", help, [flag, &target](const std::string& text) {
    target = whole_number<std::int64_t>(flag, text, 1, kMostCases);
  });
}

void add_time(CLI::App& command, const char* flag, auto& target, const std::string& help) {
  add_flag(command, flag, "TIME", help,
           [flag, &target](const std::string& text) { target = parse_duration(flag, text); });
}

template <NamedEnum E>
void add_choice(CLI::App& command, const char* flag, E& target, const char* help) {
  const std::string all = fmt::format("{}", fmt::join(names(E{}), "|"));
  add_flag(command, flag, all, help, [=, &target](const std::string& text) {
    const auto value = from_name<E>(text);
    if (!value) throw Error(fmt::format("{} must be one of {}, not \"{}\"", flag, all, text));
    target = *value;
  });
}

/// The flag takes one value each time that it is repeated, so that it does not swallow a positional argument.
CLI::Option* add_repeatable(CLI::App& command, const char* flag, const char* value,
                            std::vector<std::string>& target, const std::string& help) {
  return command.add_option(flag, target, help)->type_name(value)->allow_extra_args(false);
}

CLI::Option* add_positional(CLI::App& command, const char* name, auto& target, const std::string& help) {
  return command.add_option(name, target, help)->type_name("");
}

void add_jobs(CLI::App& command, Options& options, const char* help) {
  add_flag(command, "-j,--jobs", "N", help,
           [&](const std::string& text) { options.jobs = whole_number("--jobs", text, 1, kMostJobs); });
}

void add_seed(CLI::App& command, Options& options, const char* chosen, const char* usual = "1") {
  add_flag(command, "--seed", "N|random", fmt::format("The seed that decides the {} [{}]", chosen, usual),
           [&](const std::string& text) {
             options.seed_is_set = true;
             options.seed_is_random = text == "random";
             options.seed = options.seed_is_random
                                ? std::random_device()() >> 1U
                                : whole_number<std::uint64_t>("--seed", text, 0, UINT64_MAX);
           });
}

void add_out(CLI::App& command, Options& options, const char* contents) {
  add_text(command, "--out", "DIR", options.out,
           fmt::format("The folder for {} [{}]", contents, kDefaultOut));
}

void add_oracle(CLI::App& command, Options& options) {
  add_choice(command, "--oracle", options.oracle,
             "How the reference is computed. fp64 runs on the GPU if that is faster, gpu and cpu are fp64 on "
             "that processor, and exact uses multiprecision and is far slower [fp64]");
}

void add_verbose(CLI::App& command, Options& options) {
  command.add_flag("-v,--verbose", options.verbose, "Also print the counts for each property and feature");
}

void add_subject_flags(CLI::App& command, Options& options, bool with_contract = true) {
  add_choice(command, "--device", options.device, "Where the subject runs; auto prefers a GPU [auto]");
  if (with_contract) {
    add_text(command, "--contract", "FILE", options.contract_file,
             "Replaces a declared contract, or amends the one that a function's signature implies. It may "
             "also be the JSON itself");
    add_text(command, "--layout", "AXES", options.calling.layout,
             "The order of the axes of a Python function's Q: thd, bshd or bhsd");
    add_repeatable(command, "--bind", "PARAMETER=ROLE", options.calling.bound,
                   "Gives a Python function's parameter the meaning of a usual one, as in "
                   "mask_future=causal. May be repeated");
    add_repeatable(
        command, "--set", "PARAMETER=VALUE", options.calling.set,
        "Passes this value to a Python function in every call, as in fa_version=3. May be repeated");
    command.add_flag("--backward", options.calling.backward,
                     "Check the gradients too: those of a Python function through autograd, or the backward "
                     "kernels of a library");
  }
  add_text(command, "--python", "PROGRAM", options.python, "The interpreter that runs Python subjects");
  command.add_flag("--json", options.json, "Print the result as JSON");
}

void add_running_flags(CLI::App& command, Options& options, bool with_contract = true) {
  add_subject_flags(command, options, with_contract);
  add_verbose(command, options);
  command.add_flag("--profile", options.profile, "Print where the time went, on standard error");
  add_oracle(command, options);
  add_time(command, "--hang-timeout", options.hang_seconds,
           fmt::format("Report a hang if a small call takes longer than this [{}s]", kDefaultHangSeconds));
}

void add_harness_flags(CLI::App& command, Options& options) {
  command.add_flag("--strict", options.strict, "Count failures outside the contract as faults");
  add_choice(command, "--sanitizer", options.sanitizer,
             "Run the subject on the GPU under this tool of compute-sanitizer [none]");
}

void add_generating_flags(CLI::App& command, Options& options, const char* usual_seed) {
  add_seed(command, options, "cases", usual_seed);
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
             options.shard_is_set = true;
           });
  command.add_flag("--resume", options.resume,
                   "Record progress in the --out folder, and continue from the record if there is one");
  add_jobs(command, options,
           "The number of workers, spread over the GPUs [one per core, or the gate file's]");
  add_out(command, options, "failing cases and reports");
}

void add_untrusted(CLI::App& command, Options& options) {
  command.add_flag("--untrusted", options.untrusted,
                   "Judge in a process that never loads the subject, under the contract of --contract alone. "
                   "The seed is then random by default");
}

// The following functions each declare the arguments of one command.

void declare_check(CLI::App& command, Options& options) {
  add_positional(command, "SUBJECT", options.subjects, kSubjectHelp);
  add_count(command, "--cases", options.cases,
            fmt::format("The number of cases for each subject [{}, or no limit with --time]", kDefaultCases));
  add_time(command, "--time", options.seconds, "Stop after this much time in total, such as 30s or 10m");
  add_repeatable(command, "--property", "NAME", options.properties,
                 fmt::format("Generate cases only for this property. May be repeated. The names are {}, {}",
                             names_in(all_properties()), kMemoryProperty));
  add_text(command, "--like", "FILE", options.like,
           "Spend the run on the shapes of one model, given its Hugging Face config.json or its folder");
  add_untrusted(command, options);
  add_running_flags(command, options);
  add_harness_flags(command, options);
  add_generating_flags(command, options, "1");
}

void declare_replay(CLI::App& command, Options& options) {
  add_positional(command, "CASE_OR_FOLDER", options.paths, "Case files, or folders to search for them")
      ->required();
  add_repeatable(command, "--subject", "SUBJECT", options.subjects, kSubjectHelp);
  add_untrusted(command, options);
  add_running_flags(command, options);
  add_harness_flags(command, options);
  add_text(command, "--out", "DIR", options.out, "Write the HTML report and any scripts to this folder");
}

void declare_gate(CLI::App& command, Options& options) {
  add_positional(command, "SUBJECT", options.subjects, "Run only these subjects of the gate file [all]");
  add_text(command, "--file", "FILE", options.gate_file, fmt::format("The gate file [{}]", kDefaultGateFile));
  add_count(command, "--cases", options.cases, "The number of cases for each subject [the gate file's]");
  add_count(command, "--first", options.first_cases,
            "Run at most the first N generated cases of each subject");
  add_time(command, "--time", options.seconds,
           "Stop with no verdict after this much time, such as 10m [the gate file's watchdog]");
  add_running_flags(command, options, /*with_contract=*/false);
  add_harness_flags(command, options);
  add_generating_flags(command, options, "the gate file's");
}

void declare_join_shards(CLI::App& command, Options& options) {
  add_positional(command, "DIR", options.paths, "The shards' --out folders, or their parents")->required();
  add_out(command, options, "failing cases and reports");
  command.add_flag("--mixed-builds", options.mixed_builds,
                   "Accept shards that ran different builds of a subject, as when each shard compiled it");
  command.add_flag("--json", options.json, "Print the result as JSON");
  add_verbose(command, options);
}

void declare_contract(CLI::App& command, Options& options) {
  add_positional(command, "SUBJECT", options.subjects, "One subject, named as for `check`")
      ->required()
      ->expected(1);
  add_subject_flags(command, options);
}

void declare_fuzz(CLI::App& command, Options& options) {
  add_positional(command, "TARGET", options.target, "What to fuzz: " + names_in(fuzz::kTargets))->required();
  add_time(command, "--time", options.seconds,
           fmt::format("Stop after this much time [{}s, or no limit with --cases]", kDefaultFuzzSeconds));
  add_count(command, "--cases", options.cases, "Stop after this many executions");
  add_jobs(command, options, "The number of fuzzing processes, which share their corpus [1]");
  add_seed(command, options, "mutations");
  add_out(command, options, "findings");
  add_text(command, "--corpus", "DIR", options.corpus,
           "Start from the inputs in this folder, and save new ones there [a temporary folder]");
  command.add_flag("--no-seeds", options.no_seeds, "Start without the seed corpus");
  add_text(command, "--replay", "FILE", options.input, "Run only this saved input, under sanitizers");
  add_repeatable(command, "--subject", "SUBJECT", options.subjects,
                 "Fuzz this subject, guided by the features of cases instead of code coverage");
  add_running_flags(command, options);
}

void add_setting(CLI::App& command, const recording::SettingInfo& setting, const std::string& group,
                 recording::Flags& flags) {
  const std::string name = setting.name;
  if (name == "causal") {
    const auto read = [&](std::int64_t count) { flags.settings["causal"] = count > 0 ? "true" : "false"; };
    command.add_flag_function("--causal,!--no-causal", read, setting.help)->group(group);
    return;
  }
  std::string spellings = recording::flag_of(name);
  // The setting's first alias, which is the usual spelling in metadata, is a flag too.
  if (const std::string_view others = setting.other_names; !others.empty())
    spellings += "," + recording::flag_of(others.substr(0, others.find(' ')));
  const auto read = [&flags, name](const std::string& text) { flags.settings[name] = text; };
  add_flag(command, spellings, setting.value, setting.help, read)->group(group);
}

void declare_judge(CLI::App& command, Options& options) {
  recording::Flags& flags = options.recording;
  add_positional(command, "RECORDING", options.paths,
                 "A safetensors, .npz, torch.save or pickle file, or a folder of recordings or .npy files")
      ->required();
  const auto add_list = [&](const char* flag, std::vector<std::string>& target, const char* help) {
    add_repeatable(command, flag, "NAME,NAME", target, help)->delimiter(',');
  };
  add_list("--output", flags.outputs, "The outputs to judge, each an array of the recording or a file");
  add_list("--lse", flags.lses, "The log-sum-exp of each output, or the word none to judge no log-sum-exp");
  add_list("--ignore", flags.ignored, "Arrays or metadata keys to leave out");
  std::string roles = fmt::format(
      "Use the array or key NAME in this role. Attention has the roles {}. Its gradients are "
      "dout, dlse, dq, dk, dv, dsinks, dmask and dbias. A merge has {}",
      fmt::join(names(recording::Role{}), ", "), fmt::join(names(merge::MergeTensor{}), ", "));
  for (const recording::OwnFlags& own : recording::own_flags())
    roles += fmt::format(". The roles of {} are {}", own.operation, fmt::join(own.roles, ", "));
  add_repeatable(command, "--tensor", "ROLE=NAME", flags.tensors, roles);
  add_count(command, "--rows", options.rows, "Judge only this many query rows, spread evenly [all]");
  add_oracle(command, options);
  add_jobs(command, options, "The number of threads [one per core]");
  add_text(command, "--out", "DIR", options.out, "Write the HTML report to this folder");
  command.add_flag("--json", options.json, "Print the result as JSON");
  add_verbose(command, options);

  constexpr const char* kGroup = "Options of the recorded call, which override the file's";
  for (const recording::SettingInfo& setting : recording::all_settings())
    add_setting(command, setting, kGroup, flags);
  for (const recording::OwnFlags& own : recording::own_flags()) {
    for (const recording::SettingInfo& setting : own.settings)
      add_setting(command, setting, fmt::format("Options of a recorded call of {}", own.operation), flags);
  }
}

void declare_export(CLI::App& command, Options& options) {
  add_positional(command, "DIR", options.paths, "A new or empty folder")->required()->expected(1);
  add_count(command, "--cases", options.cases,
            fmt::format("The number of cases [{}]", kDefaultExportedCases));
  add_seed(command, options, "cases");
  add_text(command, "--contract", "FILE", options.contract_file,
           "What the kernel supports [bf16, head dimensions 64 and 128, causal, window, scale, gqa]");
  command.add_flag(
      "--backward", options.calling.backward,
      "Add a gradient of the output to each case, so that the kernel's gradients are judged too");
  add_choice(command, "--format", options.format,
             "The file format; npy writes a folder for each case [safetensors]");
  command.add_flag("--json", options.json, "Print the list of cases as JSON");
}

void declare_list(CLI::App& command, Options& options) {
  add_positional(command, "SUBJECT", options.subjects, "Show only these subjects, with their contracts");
  add_subject_flags(command, options);
}

/// The Python package runs `campaign` itself, so the program sees it only if it was started directly.
int refuse_campaign(const Options& /*options*/) {
  throw Error("campaign is a command of the Python package; in the checkout, run: pip install '.[ray]'");
}

struct CommandInfo {
  const char* name;
  const char* summary;
  void (*declare)(CLI::App&, Options&);
  CommandFunction run;
};

constexpr CommandInfo kCommands[] = {
    {"check", "Test kernels on generated cases", declare_check, check},
    {"replay", "Run saved cases again", declare_replay, replay},
    {"gate", "Run the saved and generated cases that a gate file names, for CI", declare_gate, gate},
    {"merge", "Join the results of shards into one report", declare_join_shards, join_shards},
    {"campaign", "Run shards on a Ray cluster, and join their results",
     [](CLI::App& command, Options&) { command.prefix_command()->set_help_flag(); }, refuse_campaign},
    {"contract", "Print a subject's contract, probing for any omitted fields", declare_contract, contract},
    {"fuzz", "Search for faults with libFuzzer", declare_fuzz, fuzz},
    {"judge", "Check tensors dumped from any kernel, and explain a wrong output", declare_judge, judge},
    {"export", "Write generated inputs, to run on other hardware and judge", declare_export, export_cases},
    {"list", "Show subjects, properties and fuzz targets", declare_list, list}};

/// Returns the arguments in reverse order, as CLI11 takes them. `--causal false` becomes `--causal=false`,
/// because the parser would otherwise take `false` for the name of a recording.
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

}  // namespace

CommandFunction parse_command_line(int argc, char** argv, Options& options) {
  CLI::App app("Tells whether an attention kernel is right, with no tolerance to tune.", "attnfuzz");
  app.footer("Defaults are in [brackets]. Exit codes: 0 pass; 1 the subject is at fault; 2 no verdict.");
  app.set_version_flag("--version", "attnfuzz " ATTNFUZZ_VERSION);
  app.add_flag_callback(
      "--include-dir", [] { throw CLI::CallForVersion(installed_path("include"), 0); },
      "Print the folder that has attnfuzz/subject.h, for a compiler's -I, and exit");
  app.require_subcommand(0, 1);
  for (const CommandInfo& info : kCommands) {
    CLI::App& command = *app.add_subcommand(info.name, info.summary);
    info.declare(command, options);
    for (CLI::Option* flag : command.get_options())
      flag->description(report::folded(flag->get_description(), kHelpIndent));
  }
  try {
    app.parse(words_of(argc, argv));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0)
      throw Error(fmt::format("{}; see {} --help", error.what(), options.program));
    app.exit(error);
    return nullptr;
  }
  for (const CommandInfo& info : kCommands) {
    if (app.got_subcommand(info.name)) return info.run;
  }
  fmt::print(stderr, "{}", app.help());
  return [](const Options&) { return kNoVerdict; };
}

}  // namespace attnfuzz::driver
