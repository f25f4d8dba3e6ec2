#include "harness/worker/fork_server.hpp"

#include "harness/worker/profile.hpp"

#include <thread>
#include <utility>

namespace attnfuzz {

std::vector<Listing> ForkServer::list() {
  const ProfiledPhase phase(Activity::import);
  // A copy lists nothing if it has asked the server to import a library first, which happens once for each.
  for (;;) {
    std::unique_ptr<Process> worker = launch("");
    auto listings = decode<std::vector<Listing>>(worker->ask(Tag::list, library_, "loading " + library_));
    if (listings.empty()) continue;
    const std::scoped_lock lock(mutex_);
    ready_.push_back(std::move(worker));
    return listings;
  }
}

/// Returns null if the process cannot be copied.
std::unique_ptr<Process> ForkServer::fork(const std::string& gpu) {
  if (!can_fork_) return nullptr;
  if (!process_) process_ = std::make_unique<Process>(command_);
  // If an interrupt ends the wait, the process is dropped, because its answer would be read by mistake later.
  std::unique_ptr<Process> server = std::move(process_);
  std::unique_ptr<Process> copy = server->fork(gpu);
  can_fork_ = copy != nullptr;
  process_ = std::move(server);
  return copy;
}

std::unique_ptr<Process> ForkServer::launch(const std::string& gpu) {
  const std::scoped_lock lock(mutex_);
  if (gpu.empty() && !ready_.empty()) {
    std::unique_ptr<Process> copy = std::move(ready_.front());
    ready_.pop_front();
    refill();
    return copy;
  }
  if (std::unique_ptr<Process> copy = fork(gpu)) return copy;
  process_.reset();
  return std::make_unique<Process>(command_, gpu);
}

/// The caller holds the lock. The new thread takes it for one fork at a time, so that a launch can come
/// between.
void ForkServer::refill() {
  if (std::ssize(ready_) >= wanted_ready_ || std::exchange(is_refilling_, true)) return;
  refill_ = std::async(std::launch::async, [this] {
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      const std::scoped_lock lock(mutex_);
      std::unique_ptr<Process> copy = std::ssize(ready_) < wanted_ready_ ? fork("") : nullptr;
      is_refilling_ = copy != nullptr;
      if (!copy) return;
      copy->send(Tag::warm, library_);
      ready_.push_back(std::move(copy));
    }
  });
}

bool ForkServer::keep_ready(int count) {
  const std::scoped_lock lock(mutex_);
  wanted_ready_ = count;
  if (can_fork_) refill();
  return can_fork_;
}

void ForkServer::stop() {
  keep_ready(0);
  if (refill_.valid()) refill_.wait();
  const std::scoped_lock lock(mutex_);
  for (const std::unique_ptr<Process>& copy : ready_) copy->send(Tag::quit, "");
  ready_.clear();
  process_.reset();
}

}  // namespace attnfuzz
