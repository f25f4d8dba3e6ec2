// The formats in which people save tensors. A reader looks only at headers, and throws an Error that gives
// the cause but not the path. A writer takes little-endian arrays whose last axis is the fastest.
#pragma once

#include <string>
#include <string_view>

#include "problem/error.hpp"
#include "recording/array.hpp"

namespace attnfuzz::recording {

/// The file holds Python's pickles, which can run any code and so are never loaded.
class Pickled : public Error {
 public:
  enum class Maker { numpy, torch_save };

  /// `start` is searched for signs of PyTorch's tensors.
  Pickled(const std::string& what, Maker made_by, std::string_view start)
      : Error(what),
        maker(made_by),
        has_torch_tensors(made_by == Maker::torch_save ||
                          start.find("torch._utils") != std::string_view::npos) {}

  /// The same, said of a member of a file or folder.
  Pickled within(const std::string& member) const {
    Pickled named(member + " " + what(), maker, "");
    named.has_torch_tensors = has_torch_tensors;
    return named;
  }

  /// A line for a shell that saves the contents of `path` as plain arrays in the new file `npz`. Both are
  /// words for a shell.
  std::string conversion(const std::string& path, bool is_folder, const std::string& npz) const;

  Maker maker;
  bool has_torch_tensors;
};

/// Goes by the first bytes, whatever the file is called. A lone .npy array gets `name`.
Archive read_any(const Bytes& file, const std::string& name);

Archive read_safetensors(const Bytes& file);
Archive read_npz(const Bytes& file);

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";
/// Enough of an .npy file for its header, and for all of one that holds text.
inline constexpr std::int64_t kNpyStartBytes = 1 << 16;

/// Adds an .npy file of `size` bytes, of which `start` has the first kNpyStartBytes or more and `load` gives
/// all. Text becomes metadata, and None is left out.
void add_npy(const std::string& name, const Bytes& start, std::int64_t size,
             const std::function<Bytes()>& load, Archive& archive);

std::string safetensors_bytes(const Archive& archive);
std::string npz_bytes(const Archive& archive, bool compressed);
/// bf16 and FP8 are written as opaque bytes. So does ml_dtypes, but for e5m2, which NumPy then cannot load.
std::string npy_bytes(const Array& array);
/// One string of ASCII.
std::string npy_bytes(std::string_view text);

}  // namespace attnfuzz::recording
