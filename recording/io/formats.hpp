// The file formats in which people save tensors. A reader parses only the headers, and its errors give the
// cause but not the path. A writer takes contiguous, row-major, little-endian arrays.
#pragma once

#include <string>
#include <string_view>

#include "recording/io/array.hpp"
#include "recording/io/zip.hpp"

namespace attnfuzz::recording {

/// Whether the first bytes of a file are those of a format that read_any() takes.
bool looks_like_recording(std::string_view start);

/// Detects the format from the first bytes, not from the file name. An unnamed array is called `name`.
Archive read_any(const Bytes& file, const std::string& name);

Archive read_safetensors(const Bytes& file);
/// Reads a torch.save file. `folder` is the part of the member names before data.pkl.
Archive read_torch_zip(std::vector<ZipMember> members, const std::string& folder, const std::string& name);

/// Adds the data of one or more pickles, or of torch.save's older format. An unnamed value is called `name`.
/// With `as_member`, the bytes are part of a larger file, and `name` is also the prefix of every path.
void add_pickles(const Bytes& bytes, const std::string& name, bool as_member, Archive& archive);

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";
/// The header of an .npy file lies within this many bytes of its start.
inline constexpr std::int64_t kNpyStartBytes = 1 << 16;

/// Adds an .npy file of `size` bytes. `start` holds at least its first kNpyStartBytes, and `load` returns all
/// of it. A string becomes metadata, and Python objects are read by add_pickles().
void add_npy(const std::string& name, bool as_member, const Bytes& start, std::int64_t size,
             const std::function<Bytes()>& load, Archive& archive);

/// Takes the code of a NumPy type, such as "<f4". A type that attnfuzz does not read gets size 0.
Storage numpy_storage(std::string_view code);
/// Whether an array of this type and shape is a single short string.
bool is_numpy_text(std::string_view code, const Shape& shape);
/// Decodes such a string. No option contains non-ASCII characters, so those become question marks.
std::string numpy_text(std::string_view code, const Bytes& data);

std::string safetensors_bytes(const Archive& archive);
std::string npz_bytes(const Archive& archive, bool compressed);
/// bf16 and FP8 are written as opaque bytes. ml_dtypes does the same except for e5m2, whose files NumPy then
/// cannot load.
std::string npy_bytes(const Array& array);
/// Writes one ASCII string as an .npy file.
std::string npy_bytes(std::string_view text);

}  // namespace attnfuzz::recording
