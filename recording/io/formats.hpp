// The formats in which people save tensors. A reader looks only at headers, and throws an Error that gives
// the cause but not the path. A writer takes little-endian arrays whose last axis is the fastest.
#pragma once

#include <string>
#include <string_view>

#include "recording/io/array.hpp"
#include "recording/io/zip.hpp"
#include "support/error.hpp"

namespace attnfuzz::recording {

/// Whether the first bytes of a file are those of a format that read_any() takes.
bool looks_like_recording(std::string_view start);

/// Goes by the first bytes, whatever the file is called. A lone array gets `name`.
Archive read_any(const Bytes& file, const std::string& name);

Archive read_safetensors(const Bytes& file);
/// Reads an .npz file or a torch.save file.
Archive read_zip(const Bytes& file, const std::string& name);
/// `pickle` is the member named data.pkl.
Archive read_torch_zip(const std::vector<ZipMember>& members, const ZipMember& pickle,
                       const std::string& name);

/// Adds the data in a run of pickles, or in torch.save's older format. A lone value gets `name`. For a member
/// of a larger file, the name also starts every path.
void add_pickles(const Bytes& bytes, const std::string& name, bool as_member, Archive& archive);

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";
/// Enough of an .npy file for its header.
inline constexpr std::int64_t kNpyStartBytes = 1 << 16;

/// Adds an .npy file of `size` bytes, of which `start` has the first kNpyStartBytes or more and `load` gives
/// all. Text becomes metadata, and Python objects are read as by add_pickles().
void add_npy(const std::string& name, bool as_member, const Bytes& start, std::int64_t size,
             const std::function<Bytes()>& load, Archive& archive);

// Each takes the code of a NumPy type, such as "<f4".
/// Elements of a kind that attnfuzz does not read get no size.
Storage numpy_storage(std::string_view code);
/// Whether an array of this type and shape is a single short string.
bool is_numpy_text(std::string_view code, const Shape& shape);
/// Characters that are not ASCII cannot be part of an option, and become question marks.
std::string numpy_text(std::string_view code, const Bytes& data);

std::string safetensors_bytes(const Archive& archive);
std::string npz_bytes(const Archive& archive, bool compressed);
/// bf16 and FP8 are written as opaque bytes. So does ml_dtypes, but for e5m2, which NumPy then cannot load.
std::string npy_bytes(const Array& array);
/// One string of ASCII.
std::string npy_bytes(std::string_view text);

}  // namespace attnfuzz::recording
