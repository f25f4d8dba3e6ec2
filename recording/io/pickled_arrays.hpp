// The calls by which NumPy, PyTorch and JAX pickle their arrays, recognised by name and never made.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "recording/io/array.hpp"
#include "recording/io/pickle.hpp"

namespace attnfuzz::recording {

/// The memory of a torch.save file's tensors by its key, each as an array of bytes.
struct TorchMemory {
  std::map<std::string, Array, std::less<>> by_key;
  bool big_endian = false;
};

/// Whether the bytes start as torch.save's older format does, which is no zip file.
bool is_older_torch_file(std::string_view start);

/// Reads such a file from `reader`, fills `memory`, and returns the value that was saved.
const Pickled& read_older_torch_file(PickleReader& reader, TorchMemory& memory);

/// Each function returns nothing for a value of another sort, and throws an Error for a damaged one.
class PickledArrays {
 public:
  explicit PickledArrays(TorchMemory memory) : memory_(std::move(memory)) {}

  /// A tensor, or a NumPy array or scalar that holds numbers.
  std::optional<Array> array(const Pickled& value);
  /// A NumPy string.
  std::optional<std::string> text(const Pickled& value);
  /// The list of a NumPy array of Python objects, or its only element if it has no axes.
  static const Pickled* objects(const Pickled& value);
  /// The name of a NumPy type, such as "fp16".
  static std::optional<std::string> type_name(const Pickled& value);

 private:
  std::optional<Array> numpy_array(const Pickled& value);
  std::optional<Array> tensor(const std::string& maker, const Pickled& arguments);
  Array torch_storage(const Pickled& value);
  Bytes bytes_in(const Pickled& value);

  TorchMemory memory_;
  // Many arrays can share one value, which must then be decoded only once.
  std::map<const Pickled*, Bytes> decoded_;
  std::map<const std::byte*, Array> embedded_;
};

}  // namespace attnfuzz::recording
