#include "harness/worker/serve.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <new>
#include <thread>
#include <utility>

#include "harness/device/gpu_code.hpp"
#include "harness/operations.hpp"
#include "harness/worker/channel.hpp"
#include "harness/worker/files_read.hpp"
#include "harness/worker/outside_signals.hpp"
#include "harness/worker/protocol.hpp"
#include "problem/case.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

std::atomic<int> socket_to_parent = -1;
std::atomic<int> current_call = kInHarness;
std::atomic<pid_t> serving_process = 0;

/// A child that the subject forked can return into this code, and must not answer in the worker's place.
void tell_parent(Tag tag, std::string_view body) {
  if (serving_process != 0 && getpid() != serving_process) _exit(0);
  send_message(socket_to_parent, tag, body);
}

/// Kills the worker's process group when the parent's socket closes, whatever the subject is doing.
void die_with_parent(int socket) {
  std::thread([socket] {
    pollfd hangup{.fd = socket, .events = POLLRDHUP};
    while (poll(&hangup, 1, -1) <= 0) {
    }
    kill(0, SIGKILL);
  }).detach();
}

/// Runs in a child of the server, which makes the new worker and exits, so that the program inherits it. Only
/// the new worker returns.
void become_worker(const WorkerHooks& hooks, const WorkerFiles& files, const std::string& gpu) {
  dup3(files.socket, socket_to_parent, O_CLOEXEC);
  dup2(files.output, STDOUT_FILENO);
  dup2(files.output, STDERR_FILENO);
  const pid_t worker = hooks.fork(gpu);
  if (worker != 0) {
    if (worker > 0 && setpgid(worker, worker) == 0)
      send_message(socket_to_parent, Tag::answer, std::to_string(worker));
    _exit(0);
  }
  setpgid(0, 0);
  serving_process = getpid();
  die_with_parent(socket_to_parent);
}

class Server {
 public:
  explicit Server(WorkerHooks hooks) : hooks_(std::move(hooks)) {}

  std::optional<Message> next_request() const {
    constexpr int kIdleMilliseconds = 50;
    pollfd readable{.fd = socket_to_parent, .events = POLLIN};
    while (has_copies_ && poll(&readable, 1, kIdleMilliseconds) == 0) hooks_.idle();
    return receive_message(socket_to_parent);
  }

  void answer(const Message& request) {
    try {
      if (request.tag == Tag::fork) return fork_worker(request.body);
      if (request.tag == Tag::warm) return warm(request.body);
      const std::string body = answer_to(request);
      libraries_.report();
      tell_parent(Tag::answer, body);
    } catch (const Error& error) {
      tell_parent(Tag::error, error.what());
    } catch (const std::bad_alloc&) {
      tell_parent(Tag::error, "out of memory");
    }
  }

 private:
  std::string answer_to(const Message& request) {
    switch (request.tag) {
      case Tag::list: return list(request.body);
      case Tag::probe: return probe();
      case Tag::open: return open(decode<Opening>(request.body));
      case Tag::run: {
        Observer nobody;
        return run(decode<RunRequest>(request.body), nobody);
      }
      case Tag::observe: return observe(decode<ObserveRequest>(request.body));
      case Tag::explain: return encode(runner_->explain(std::exchange(observations_, {})));
      case Tag::script: return hooks_.write_script(request.body);
      default: throw Error("the worker got a message that it does not know");
    }
  }

  void fork_worker(const std::string& gpu) {
    const std::optional<WorkerFiles> files = receive_files(socket_to_parent);
    if (!files) return tell_parent(Tag::answer, "");
    const pid_t child = hooks_.can_fork(files->socket) ? fork() : -1;
    if (child == 0) become_worker(hooks_, *files, gpu);
    close(files->socket);
    close(files->output);
    has_copies_ = child > 0;
    if (child == 0) return;
    if (child > 0) TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
    tell_parent(Tag::answer, child > 0 ? "forked" : "");
  }

  void warm(const std::string& library) {
    try {
      hooks_.load(library, false);
      device_ = open_cuda();
    } catch (const Error&) {
      // Opening the subject meets the same error, and reports it.
      device_.reset();
    }
  }

  static std::string probe() {
    const std::unique_ptr<Device> gpu = open_cuda();
    return encode(GpuInfo{gpu->name(), gpu->memory_bytes(), gpu->count()});
  }

  std::string list(const std::string& library) const {
    std::vector<Listing> listings;
    for (const LoadedSubject& subject : hooks_.load(library, true)) {
      const AttnfuzzSubject& entry = *subject.entry;
      listings.push_back({entry.name, entry.summary != nullptr ? entry.summary : "",
                          entry.device == ATTNFUZZ_CUDA ? DeviceKind::cuda : DeviceKind::cpu,
                          contract_text_of(entry), subject.amendable, subject.untested,
                          subject.has_default_budget});
    }
    return encode(listings);
  }

  std::string open(const Opening& opening) {
    only_judges_ = opening.library.empty();
    if (only_judges_) {
      device_ = open_cpu();
      runner_.emplace(LoadedSubject{&kIdleSubject}, parse_contract(opening.contract), *device_,
                      opening.method);
      return device_->name();
    }
    const std::vector<LoadedSubject> subjects = hooks_.load(opening.library, false);
    if (opening.index >= std::ssize(subjects)) throw Error(opening.library + " changed during the run");
    const LoadedSubject& subject = subjects[opening.index];
    if (!device_) device_ = subject.entry->device == ATTNFUZZ_CUDA ? open_cuda() : open_cpu();
    hooks_.open(opening.contract);
    runner_.emplace(subject, parse_contract(opening.contract), *device_, opening.method);
    if (subject.entry->device == ATTNFUZZ_CUDA) unchecked_library_ = opening.library;
    report_outside_signals(socket_to_parent);
    if (!subject.device_name.empty()) return subject.device_name;
    return subject.seed_schedule != nullptr ? "the CPU back end" : device_->name();
  }

  std::string run(const RunRequest& request, Observer& observer) {
    std::vector<std::string> images;
    if (request.saves_images) observer.saved_images = &images;
    if (only_judges_) observer.images = request.images;
    runner_->set_method(request.method);
    const auto on_entry = [](int call) {
      current_call = call;
      report_progress();
    };
    const Outcome outcome = runner_->run(parse_case(request.case_text), on_entry, &observer);
    // If a subject does not look at CUDA's errors, a launch that failed shows only as a wrong output.
    if (outcome.failed_with(Fault::wrong_output) && !unchecked_library_.empty())
      check_gpu_loads_any(fat_binaries_in(std::exchange(unchecked_library_, {})));
    return encode(CaseAnswer{outcome, runner_->last_cost(), std::move(images)});
  }

  std::string observe(const ObserveRequest& wanted) {
    if (wanted.purpose == Purpose::failing) observations_.clear();
    Observer observer{wanted.call};
    std::string outcome = run(wanted.run, observer);
    if (observer.seen.has_value()) observations_.emplace(wanted.purpose, std::move(observer.seen));
    return outcome;
  }

  WorkerHooks hooks_;
  bool has_copies_ = false;
  bool only_judges_ = false;
  LibraryWatch libraries_;
  std::string unchecked_library_;  ///< Set until its device code is known to load on this GPU.
  std::unique_ptr<Device> device_;
  std::optional<Runner> runner_;
  Observations observations_;
};

}  // namespace

void report_progress() { tell_parent(Tag::position, std::to_string(current_call)); }

int serve(const WorkerHooks& hooks) {
  struct stat input{};
  if (fstat(STDIN_FILENO, &input) != 0 || !S_ISSOCK(input.st_mode))
    throw Error("only attnfuzz itself starts workers");
  const int socket = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3);
  if (std::freopen("/dev/null", "r", stdin) == nullptr) throw Error("cannot open /dev/null");
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  die_with_parent(socket);

  // Core dumps are turned off, because a run may cause hundreds of crashes.
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  // malloc keeps freed memory, because each case frees a few megabytes that the next one needs again.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);

  socket_to_parent = socket;
  serving_process = getpid();
  Server server(hooks);
  while (const auto request = server.next_request()) {
    if (request->tag == Tag::quit) break;
    server.answer(*request);
  }
  return 0;
}

}  // namespace attnfuzz
