#include "tests/oracle/recording.hpp"

#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>

namespace attnfuzz::oracle::test {
namespace {

/// An 8-byte length, a JSON header of that length, then the tensors' bytes.
class Safetensors {
 public:
  explicit Safetensors(const std::string& path) {
    std::ostringstream contents;
    if (!(contents << std::ifstream(path, std::ios::binary).rdbuf()))
      throw std::runtime_error("cannot read " + path);
    const std::string file = contents.str();
    std::uint64_t length = 0;
    std::memcpy(&length, file.data(), sizeof length);
    header_ = nlohmann::json::parse(file.substr(sizeof length, length));
    data_ = file.substr(sizeof length + length);
  }

  bool has(const char* name) const { return header_.contains(name); }
  std::string setting(const char* name, const char* fallback) const {
    return header_.at("__metadata__").value(name, fallback);
  }
  std::vector<int> shape(const char* name) const { return header_.at(name).at("shape"); }
  Dtype dtype(const char* name) const {
    const std::string text = header_.at(name).at("dtype");
    return text == "F16" ? Dtype::fp16 : text == "BF16" ? Dtype::bf16 : Dtype::fp32;
  }

  std::vector<int> integers(const char* name) const {
    const std::span<const std::byte> source = bytes(name);
    std::vector<int> values(source.size() / sizeof(int));
    std::memcpy(values.data(), source.data(), source.size());
    return values;
  }

  /// Empty if there is no such tensor.
  std::vector<float> floats(const char* name) const {
    if (!has(name)) return {};
    const std::span<const std::byte> source = bytes(name);
    const Dtype type = dtype(name);
    std::vector<float> values(source.size() / bytes_of(type));
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = load(type, &source[i * bytes_of(type)]);
    return values;
  }

 private:
  std::span<const std::byte> bytes(const char* name) const {
    const std::vector<std::size_t> offsets = header_.at(name).at("data_offsets");
    return std::as_bytes(std::span(data_)).subspan(offsets.at(0), offsets.at(1) - offsets.at(0));
  }

  nlohmann::json header_;
  std::string data_;
};

Options options_of(const Safetensors& file) {
  Options options{.causal = file.setting("causal", "false") == "true",
                  .window_left = std::stoi(file.setting("window_size_left", "-1")),
                  .window_right = std::stoi(file.setting("window_size_right", "-1")),
                  .softcap = std::stof(file.setting("softcap", "0")),
                  .temperature_len = std::stoi(file.setting("xai_temperature_len", "0")),
                  .sinks = file.floats("sinks")};
  if (const std::string scale = file.setting("softmax_scale", ""); !scale.empty())
    options.scale = std::stof(scale);
  return options;
}

/// Which row of the file's K and V holds each key of a request.
std::vector<std::int64_t> slots_of(const Safetensors& file, int request) {
  std::vector<std::int64_t> slots;
  if (file.has("cu_seqlens_k")) {
    const std::vector<int> starts = file.integers("cu_seqlens_k");
    for (int slot = starts.at(request); slot < starts.at(request + 1); ++slot) slots.push_back(slot);
    return slots;
  }
  const std::vector<int> table = file.integers("block_table");
  const int width = file.shape("block_table").at(1);
  const int page_size = file.shape("k").at(1);
  slots.resize(file.integers("seqused_k").at(request));
  for (int j = 0; j < std::ssize(slots); ++j) {
    slots[j] = table.at(request * width + j / page_size) * page_size + j % page_size;
  }
  return slots;
}

}  // namespace

Call read_recording(const std::string& name) {
  const Safetensors file(ATTNFUZZ_SOURCE_DIR "/tests/oracle/recordings/" + name + ".safetensors");
  const std::vector<int> v_shape = file.shape("v");
  const Heads heads{file.shape("q").at(1), v_shape.at(v_shape.size() - 2), file.shape("q").at(2),
                    v_shape.back()};
  Call call(heads, file.dtype("q"));
  call.semantics.options = options_of(file);
  // Only FlashAttention-2's recordings have a log-sum-exp.
  call.semantics.conventions.empty_lse = EmptyLse::plus_infinity;
  call.has_lse = file.has("lse");

  const std::vector<int> starts = file.integers("cu_seqlens_q");
  for (int b = 0; b + 1 < std::ssize(starts); ++b) {
    const std::vector<std::int64_t> slots = slots_of(file, b);
    Request& request = call.add(starts[b + 1] - starts[b], std::ssize(slots));
    const auto rows = [&](const char* tensor, int size) {
      return [&, size, values = file.floats(tensor)](std::int64_t row, int head, int column) {
        return values.at(((starts[b] + row) * heads.q + head) * size + column);
      };
    };
    const auto keys = [&](const char* tensor, int size) {
      return [&, size, values = file.floats(tensor)](std::int64_t key, int head, int column) {
        return values.at((slots[key] * heads.kv + head) * size + column);
      };
    };
    request.q.fill(rows("q", heads.qk_size));
    request.out.fill(rows("out", heads.v_size));
    request.k.fill(keys("k", heads.qk_size));
    request.v.fill(keys("v", heads.v_size));
    request.slopes = file.floats("alibi_slopes");
    if (!call.has_lse) continue;
    request.lse.fill([&, values = file.floats("lse")](std::int64_t row, int head, int) {
      return values.at(std::int64_t{head} * starts.back() + starts[b] + row);
    });
  }
  return call;
}

}  // namespace attnfuzz::oracle::test
