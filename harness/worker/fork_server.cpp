#include "harness/worker/fork_server.hpp"

#include "harness/worker/profile.hpp"

namespace attnfuzz {

std::string ForkServer::start() {
  const ProfiledPhase phase(Activity::import);
  auto process = std::make_unique<Process>(command_);
  std::string listings = process->ask(Tag::list, library_, "loading " + library_);
  process_ = std::move(process);
  return listings;
}

std::vector<Listing> ForkServer::list() {
  const std::scoped_lock lock(mutex_);
  return decode<std::vector<Listing>>(start());
}

std::unique_ptr<Process> ForkServer::launch(const std::string& gpu) {
  const std::scoped_lock lock(mutex_);
  if (can_fork_) {
    if (!process_) start();
    // If an interrupt ends the wait, the process is dropped, because its answer would be read by mistake
    // later.
    std::unique_ptr<Process> server = std::move(process_);
    if (std::unique_ptr<Process> copy = server->fork(gpu)) {
      process_ = std::move(server);
      return copy;
    }
    can_fork_ = false;
    // The process has already loaded the subject, so it can still be one worker.
    if (gpu.empty() && !server->has_died()) return server;
  }
  return std::make_unique<Process>(command_, gpu);
}

void ForkServer::stop() {
  const std::scoped_lock lock(mutex_);
  process_.reset();
}

}  // namespace attnfuzz
