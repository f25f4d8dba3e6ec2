#include "driver/subjects/find_subjects.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <future>

#include "driver/subjects/python_subjects.hpp"
#include "harness/worker/machine_errors.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::driver {
namespace {

namespace fs = std::filesystem;

constexpr int kMostIdleServers = 3;

fs::path own_path() { return fs::read_symlink("/proc/self/exe"); }

struct Candidate {
  std::string library;
  int index = 0;
  Listing listing;
  Command worker;
  std::shared_ptr<ForkServer> forks;
};
using Candidates = std::vector<Candidate>;

std::vector<std::string> names_in(const Candidates& candidates) {
  std::vector<std::string> names;
  for (const Candidate& candidate : candidates) {
    if (std::ranges::count(names, candidate.listing.name) == 0) names.push_back(candidate.listing.name);
  }
  return names;
}

Contract read_contract(const std::string& text, const std::string& source, const std::string& amends = "") {
  return naming_file(source,
                     [&] { return parse_contract(amends.empty() ? text : amended_contract(amends, text)); });
}

bool is_backward(const Contract& contract) { return contract.operation().marker == Feature::backward; }

/// Under --backward, a word that names several subjects stands only for those with a backward pass.
std::vector<std::string> names_to_run(Candidates candidates, const Calling& calling,
                                      const std::string& source) {
  if (calling.backward) {
    std::erase_if(candidates, [&](const Candidate& one) {
      return !is_backward(read_contract(one.listing.contract, source));
    });
    if (candidates.empty()) throw Error(source + R"( has no subject whose contract has the key "backward")");
  }
  return names_in(candidates);
}

/// Says so if a bundled subject has a kernel for Hopper that this run cannot reach.
std::string hopper_remark(const Listing& listing, const GpuInfo& gpu) {
  constexpr std::array kWithHopperKernel{"prefill", "decode",   "decode-invariant", "mixed",
                                         "cascade", "backward", "sparse-mla"};
  if (std::ranges::count(kWithHopperKernel, listing.name) == 0) return "";
  const std::string remark = "this does not cover the kernel for Hopper, which ";
  if (listing.device != DeviceKind::cuda || !gpu.name.ends_with("(sm_90)"))
    return remark + "runs only on sm_90";
  return ATTNFUZZ_HOPPER ? "" : remark + "this build leaves out";
}

class Finder {
 public:
  explicit Finder(const Options& options, Use use = Use::run)
      : options_(options), use_(use), command_(worker_settings(options).command) {}

  FoundSubjects find(const std::vector<SubjectWord>& words) {
    if (options_.device == DeviceChoice::cuda && !has_gpu()) throw Error("--device cuda: " + *why_no_gpu_);
    if (options_.sanitizer != Sanitizer::none && !has_gpu())
      throw Error("--sanitizer needs a GPU, but " + *why_no_gpu_);
    if (options_.untrusted && options_.contract_file.empty())
      throw Error("--untrusted needs --contract, so that the subject cannot choose its own test");
    word_ = {"", options_.contract_file, options_.calling};
    if (words.empty()) {
      for (const std::string& name : names_to_run(bundled(), word_.calling, "attnfuzz"))
        add(name, bundled(), name);
    }
    for (std::size_t i = 0; i < words.size(); ++i) {
      word_ = words[i];
      add_word(words[i].word);
      found_.word_of_subject.resize(found_.subjects.size(), i);
    }
    return std::move(found_);
  }

 private:
  bool has_gpu() {
    if (!why_no_gpu_) {
      try {
        found_.gpu = probe_.valid() ? probe_.get() : probe_gpu(command_);
        why_no_gpu_ = "";
      } catch (const Error& error) {
        // A busy GPU counts as present, so that a check of GPU code does not silently run on the CPU. A
        // subject that needs it then gets no verdict when its worker starts.
        why_no_gpu_ = tells_of_busy_gpu(error.what()) ? "" : error.what();
      }
    }
    return why_no_gpu_->empty();
  }

  void load(const std::string& library, Candidates& candidates) const {
    int index = 0;
    for (Listing& listing : list_library(command_, library))
      candidates.push_back({library, index++, std::move(listing)});
  }

  const Candidates& bundled() {
    if (!bundled_.empty()) return bundled_;
    const fs::path folder = installed_path("lib/attnfuzz");
    load(folder / "libattnfuzz_bundled_cpu.so", bundled_);
    if (options_.device == DeviceChoice::cpu) return bundled_;
    if (const auto why_not = has_gpu() ? too_old_for_bundled_kernels(found_.gpu.name) : why_no_gpu_) {
      if (options_.device == DeviceChoice::cuda) throw Error("--device cuda: " + *why_not);
      found_.why_no_gpu = *why_not;
    } else {
      load(folder / "libattnfuzz_bundled_cuda.so", bundled_);
    }
    return bundled_;
  }

  /// Opening a GPU takes most of a second. If there is a driver and no quick refusal, this does not wait for
  /// that.
  bool probably_has_gpu() {
    using namespace std::chrono_literals;
    if (why_no_gpu_ || !is_there("/dev/nvidiactl")) return has_gpu();
    probe_ = std::async(std::launch::async, [this] { return probe_gpu(command_); });
    return probe_.wait_for(100ms) == std::future_status::timeout || has_gpu();
  }

  /// Triton's interpreter must be chosen before a kernel is imported, so the device is fixed for each worker.
  void add_python(const std::string& word, const std::string& target) {
    const bool wants_gpu = options_.device != DeviceChoice::cpu && probably_has_gpu();
    if (options_.device == DeviceChoice::automatic && !wants_gpu) found_.why_no_gpu = *why_no_gpu_;
    const Command worker = python_worker(options_, word_.calling, wants_gpu);
    const auto forks = std::make_shared<ForkServer>(worker, target);
    std::vector<Listing> listings;
    try {
      listings = forks->list();
    } catch (const Error&) {
      if (!wants_gpu || has_gpu()) throw;
    }
    if (wants_gpu && !has_gpu()) return add_python(word, target);
    // Each server holds hundreds of megabytes, so a long list of subjects starts them again when they are
    // due.
    if (++fork_servers_ > kMostIdleServers) forks->stop();
    for (const Listing& listing : listings) {
      const std::string suffix = listings.size() == 1 ? "" : ":" + listing.name;
      add(word + suffix, {target + suffix, 0, listing, worker, forks});
    }
  }

  void add_word(const std::string& word) {
    if (const auto target = python_target(word)) return add_python(word, *target);
    if (word.find_first_of("/.:") == std::string::npos) {
      const std::vector<std::string> names = names_in(bundled());
      if (std::ranges::count(names, word) > 0) return add(word, bundled(), word);
      if (!is_there(word))
        throw Error(
            fmt::format("{} is neither a file nor a bundled subject ({}), nor a ready one that `list` shows",
                        word, fmt::join(names, ", ")));
    }
    const std::size_t colon = is_there(word) ? std::string::npos : word.rfind(':');
    const std::string library = word.substr(0, colon);
    Candidates candidates;
    load(library, candidates);
    const std::vector<std::string> names = names_in(candidates);
    if (colon == std::string::npos) {
      for (const std::string& name : names_to_run(candidates, word_.calling, library))
        add(names.size() == 1 ? word : fmt::format("{}:{}", word, name), candidates, name);
      return;
    }
    const std::string name = word.substr(colon + 1);
    if (std::ranges::count(names, name) == 0)
      throw Error(fmt::format("{} has no subject named {}, only: {}", library, name, fmt::join(names, ", ")));
    add(word, candidates, name);
  }

  const Candidate& choose_device(const std::string& label, const Candidates& candidates,
                                 const std::string& name) {
    const auto on = [&](DeviceKind device) {
      const auto found = std::ranges::find_if(candidates, [&](const Candidate& c) {
        return c.listing.name == name && c.listing.device == device;
      });
      return found == candidates.end() ? nullptr : &*found;
    };
    const Candidate* gpu = on(DeviceKind::cuda);
    const Candidate* cpu = on(DeviceKind::cpu);
    if (options_.device != DeviceChoice::automatic) {
      // The bundled planner is host code, whatever device the kernels run on.
      const bool host_only = &candidates == &bundled_ && gpu == nullptr;
      const Candidate* chosen = options_.device == DeviceChoice::cuda && !host_only ? gpu : cpu;
      if (chosen == nullptr)
        throw Error(fmt::format("{} has no build for --device {}", label, name_of(options_.device)));
      return *chosen;
    }
    if (gpu != nullptr && has_gpu()) return *gpu;
    if (cpu == nullptr) {
      const std::string why = fmt::format("{} needs a GPU, but {}", label, *why_no_gpu_);
      if (use_ == Use::run || gpu == nullptr) throw Error(why);
      found_.cannot_run[label] = why;
      return *gpu;
    }
    if (gpu != nullptr) found_.why_no_gpu = *why_no_gpu_;
    return *cpu;
  }

  void add(const std::string& label, const Candidates& candidates, const std::string& name) {
    const Candidate& chosen = choose_device(label, candidates, name);
    add(label, chosen);
    if (&candidates == &bundled_) found_.subjects.back().remark = hopper_remark(chosen.listing, found_.gpu);
  }

  /// Nothing that the subject says about itself is used, apart from its device.
  void add_untrusted(const std::string& label, const Candidate& chosen) {
    if (!word_.calling.layout.empty())
      throw Error(R"(--untrusted takes the layout from the contract, so give it there as "form")");
    const Contract contract = read_contract(contract_given_by(word_.contract_file), source_of_contract());
    if (!contract->unstated.empty()) {
      // Only the features can tell whether page sizes are needed.
      EnumSet<Probed> lacking = contract->unstated;
      if (lacking.has(Probed::features)) lacking.set(Probed::page_sizes, false);
      throw Error(
          fmt::format("--untrusted does not probe, because a subject could refuse what it cannot do. So the "
                      "contract must state its {}",
                      lacking.text()));
    }
    if (contract.operation().marker || word_.calling.backward)
      throw Error("--untrusted is only for the forward pass of attention kernels");
    found_.subjects.push_back({.label = label,
                               .library = chosen.library,
                               .index = chosen.index,
                               .device = chosen.listing.device,
                               .contract = contract,
                               .worker = chosen.worker,
                               .remark = "a process that never loaded the subject judged it. That protects "
                                         "the verdict, but is no sandbox",
                               .gpu = found_.gpu,
                               .forks = chosen.forks,
                               .is_untrusted = true});
    found_.words[label] = word_;
  }

  static Contract with_autograd(const std::string& label, const Candidate& chosen, const Contract& forward) {
    const OperationInfo& operation = forward.operation();
    if (operation.marker) {
      throw Error(
          fmt::format("--backward: {} is {}, and attnfuzz does not check the gradients of that operation",
                      label, operation.subject));
    }
    if (!chosen.forks)
      throw Error(fmt::format("--backward: {} is {} without a backward pass", label, operation.subject));
    return read_contract(R"({"backward": {"with_forward": true}})", "--backward on " + label,
                         contract_text(forward));
  }

  std::string source_of_contract() const {
    return word_.contract_file.starts_with('{') ? "--contract" : word_.contract_file;
  }

  void add(const std::string& label, const Candidate& chosen) {
    if (options_.untrusted) return add_untrusted(label, chosen);
    Contract contract = read_contract(chosen.listing.contract, "the contract of " + label);
    const std::int64_t own_limit = contract->max_work;
    if (!word_.contract_file.empty()) {
      contract = read_contract(contract_given_by(word_.contract_file), source_of_contract(),
                               chosen.listing.amendable ? chosen.listing.contract : "");
      // Use the larger limit, because one file serves both devices and a subject must not be able to lower
      // it.
      contract->max_work = std::max(contract->max_work, own_limit);
    }
    if (word_.calling.backward && !is_backward(contract)) contract = with_autograd(label, chosen, contract);
    if (!chosen.forks && word_.calling != Calling{.backward = word_.calling.backward})
      throw Error(label + " is not a Python function, so --layout, --bind and --set do not apply to it");
    found_.words[label] = word_;
    if (options_.sanitizer != Sanitizer::none && chosen.listing.device == DeviceKind::cpu &&
        contract.operation().has_tensors) {
      throw Error(fmt::format("--sanitizer is for kernels on a GPU, and {} would run on the CPU", label));
    }
    found_.subjects.push_back({label, chosen.listing.summary, chosen.library, chosen.index,
                               chosen.listing.device, contract, chosen.worker, chosen.listing.amendable,
                               chosen.listing.untested,
                               chosen.listing.has_default_budget && contract->max_work == own_limit});
    found_.subjects.back().forks = chosen.forks;
    found_.subjects.back().gpu = found_.gpu;
    if (is_backward(contract)) found_.subjects.back().untested.gradients = false;
  }

  const Options& options_;
  Use use_;
  Command command_;
  SubjectWord word_;
  std::optional<std::string> why_no_gpu_;
  Candidates bundled_;
  std::future<GpuInfo> probe_;
  FoundSubjects found_;
  int fork_servers_ = 0;
};

}  // namespace

std::string installed_path(const std::string& relative) {
  return own_path().parent_path().parent_path() / relative;
}

std::string contract_given_by(const std::string& word) {
  return word.starts_with('{') && !is_there(word) ? word : read_file(word);
}

WorkerSettings worker_settings(const Options& options) {
  // A sanitizer would slow the oracle's kernels as much as the subject's.
  const bool keep_off_gpu = options.sanitizer != Sanitizer::none && options.oracle == oracle::Precision::fp64;
  return {.command = {options.worker.value_or(own_path().string()), "worker"},
          .method = {.precision = keep_off_gpu ? oracle::Precision::cpu : options.oracle},
          .hang_seconds = options.hang_seconds,
          .sanitizer = options.sanitizer};
}

Options options_for(Options options, const FoundSubjects& found, const Subject& subject) {
  if (const auto named = found.words.find(subject.label); named != found.words.end()) {
    options.contract_file = named->second.contract_file;
    options.calling = named->second.calling;
  }
  return options;
}

FoundSubjects find_subjects(const Options& options, const std::vector<SubjectWord>& words) {
  return Finder(options).find(words);
}

FoundSubjects find_subjects(const Options& options, Use use) {
  std::vector<SubjectWord> words;
  words.reserve(options.subjects.size());
  for (const std::string& word : options.subjects)
    words.push_back({word, options.contract_file, options.calling});
  return Finder(options, use).find(words);
}

}  // namespace attnfuzz::driver
