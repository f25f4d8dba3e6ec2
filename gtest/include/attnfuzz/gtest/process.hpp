// Runs a program without a shell, for attnfuzz/gtest.hpp. This is not part of the public interface.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace attnfuzz::gtest::detail {

struct Ran {
  std::optional<int> exit_code;  ///< Empty if the program did not start, or did not exit by itself.
  std::string output;            ///< Its stdout and stderr, and the reason if there is no exit code.
};

/// Returns 0, or an errno value.
inline int spawn(std::vector<std::string> words, int output, pid_t& child) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  if (const int error = posix_spawn_file_actions_init(&actions); error != 0) return error;
  int error = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  if (error == 0) error = posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  if (error == 0) error = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  if (error == 0) error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

inline std::string contents_of(int file) {
  std::string text;
  char block[4096];
  for (ssize_t count = 0; (count = pread(file, block, sizeof block, static_cast<off_t>(text.size()))) > 0;)
    text.append(block, static_cast<std::size_t>(count));
  return text;
}

inline Ran run_program(const std::vector<std::string>& words) {
  const auto failure = [&](const char* what, int error) {
    return Ran{std::nullopt, what + words.front() + ": " + std::strerror(error)};
  };
  // Use a file, because a process that the subject leaves behind could hold a pipe open for ever.
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> output(std::tmpfile(), std::fclose);
  if (!output) return failure("cannot make a file for the output of ", errno);

  pid_t child = 0;
  if (const int error = spawn(words, fileno(output.get()), child); error != 0)
    return failure("cannot start ", error);
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return failure("cannot wait for ", errno);
  }
  const std::string text = contents_of(fileno(output.get()));
  if (WIFEXITED(status)) return {WEXITSTATUS(status), text};
  return {std::nullopt, text + words.front() + " was ended by signal " + std::to_string(WTERMSIG(status))};
}

}  // namespace attnfuzz::gtest::detail
