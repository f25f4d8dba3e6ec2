#include "harness/worker/channel.hpp"

#include <sys/socket.h>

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

}  // namespace attnfuzz
