#include "harness/worker/channel.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>

namespace attnfuzz {
namespace {

using Header = std::array<char, 1 + sizeof(std::uint32_t)>;

bool receive_exactly(int socket, char* target, std::size_t bytes) {
  while (bytes > 0) {
    const ssize_t count = recv(socket, target, bytes, 0);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    target += count;
    bytes -= count;
  }
  return true;
}

/// A message of one byte, with room for two descriptors beside it.
class FileMessage {
 public:
  msghdr* get() { return &message_; }

 private:
  char byte_ = 0;
  iovec part_{&byte_, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(WorkerFiles))> control_{};
  msghdr message_{
      .msg_iov = &part_, .msg_iovlen = 1, .msg_control = control_.data(), .msg_controllen = control_.size()};
};

}  // namespace

std::string framed(Tag tag, std::string_view body) {
  Header header{static_cast<char>(tag)};
  const auto size = static_cast<std::uint32_t>(body.size());
  std::memcpy(&header[1], &size, sizeof size);
  return std::string(header.begin(), header.end()).append(body);
}

bool send_message(int socket, Tag tag, std::string_view body) {
  const std::string frame = framed(tag, body);
  for (std::size_t sent = 0; sent < frame.size();) {
    const ssize_t count = send(socket, frame.data() + sent, frame.size() - sent, MSG_NOSIGNAL);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    sent += count;
  }
  return true;
}

std::optional<Message> receive_message(int socket) {
  Header header{};
  if (!receive_exactly(socket, header.data(), header.size())) return std::nullopt;
  std::uint32_t size = 0;
  std::memcpy(&size, &header[1], sizeof size);
  Message message{static_cast<Tag>(header[0]), std::string(size, 0)};
  if (!receive_exactly(socket, message.body.data(), size)) return std::nullopt;
  return message;
}

bool send_files(int socket, const WorkerFiles& files) {
  FileMessage message;
  cmsghdr* header = CMSG_FIRSTHDR(message.get());
  header->cmsg_len = CMSG_LEN(sizeof files);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &files, sizeof files);
  return TEMP_FAILURE_RETRY(sendmsg(socket, message.get(), MSG_NOSIGNAL)) == 1;
}

std::optional<WorkerFiles> receive_files(int socket) {
  FileMessage message;
  if (TEMP_FAILURE_RETRY(recvmsg(socket, message.get(), MSG_CMSG_CLOEXEC)) != 1) return std::nullopt;
  const cmsghdr* header = CMSG_FIRSTHDR(message.get());
  WorkerFiles files;
  if (header == nullptr || header->cmsg_len != CMSG_LEN(sizeof files)) return std::nullopt;
  std::memcpy(&files, CMSG_DATA(header), sizeof files);
  return files;
}

}  // namespace attnfuzz
