// Recognises the calls with which NumPy, PyTorch and JAX pickle their arrays. The calls are never executed.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "recording/io/array.hpp"
#include "recording/io/pickle.hpp"

namespace attnfuzz::recording {

/// The storages of a torch.save file by key, each as an array of bytes.
struct TorchMemory {
  std::map<std::string, Array, std::less<>> by_key;
  bool big_endian = false;
};

/// Whether the bytes start like torch.save's older format, which is not a zip file.
bool is_older_torch_file(std::string_view start);

/// Reads such a file from `reader`, fills `memory`, and returns the value that was saved.
const Pickled& read_older_torch_file(PickleReader& reader, TorchMemory& memory);

/// Each function returns nothing for a value of another kind, and throws an Error for a damaged value.
class PickledArrays {
 public:
  explicit PickledArrays(TorchMemory memory) : memory_(std::move(memory)) {}

  /// Reads a PyTorch tensor, or a numeric NumPy array or scalar.
  std::optional<Array> array(const Pickled& value);
  /// Reads a NumPy string.
  std::optional<std::string> text(const Pickled& value);
  /// For a NumPy array of Python objects, returns its list, or its only element if it has no axes.
  static const Pickled* objects(const Pickled& value);
  /// Returns the name of a NumPy dtype object, such as "fp16".
  static std::optional<std::string> type_name(const Pickled& value);

 private:
  std::optional<Array> numpy_array(const Pickled& value);
  std::optional<Array> tensor(const std::string& maker, const Pickled& arguments);
  Array torch_storage(const Pickled& value);
  Bytes bytes_in(const Pickled& value);

  TorchMemory memory_;
  // Many arrays can share one pickled value, so decoded values are cached.
  std::map<const Pickled*, Bytes> decoded_;
  std::map<const std::byte*, Array> embedded_;
};

}  // namespace attnfuzz::recording
