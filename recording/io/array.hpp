// The named arrays and metadata of a file, without any meaning attached to the names.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "problem/tensor/dtype.hpp"
#include "recording/io/bytes.hpp"
#include "recording/io/errors.hpp"

namespace attnfuzz::recording {

using Shape = std::vector<std::int64_t>;

/// How the elements of an array are stored. NumPy has no bf16, so it saves that type as `opaque` pairs of
/// bytes, and it saves most 8-bit types as an `opaque_byte`. `other` is any type that attnfuzz does not read.
struct Storage {
  enum class Kind {
    boolean,
    signed_integer,
    unsigned_integer,
    floating,
    brain_floating,
    opaque,
    other,
    opaque_byte,
    e4m3,
    e5m2,
    e4m3fnuz,
    e5m2fnuz
  };

  Kind kind = Kind::other;
  int bytes = 1;
  bool big_endian = false;

  static Storage of(Dtype dtype) { return named(format_of(dtype).library_name); }
  /// Looks up a name that NumPy, PyTorch and ml_dtypes use, such as "bfloat16". An unknown type gets size 0.
  static Storage named(std::string_view name);

  bool is_integer() const { return kind == Kind::signed_integer || kind == Kind::unsigned_integer; }
  /// Whether this is a floating-point type of 16 bits or more.
  bool is_floating() const { return kind == Kind::floating || kind == Kind::brain_floating; }
  bool is_wider_than_16_bits() const { return is_floating() && bytes > 2; }
  /// Whether this is a boolean, an integer, or a floating-point type of 16 bits or more.
  bool is_plain() const { return kind < Kind::other; }
  /// Whether these are 16-bit words that could be the bits of either fp16 or bf16.
  bool is_raw_words() const { return bytes == 2 && (is_integer() || kind == Kind::opaque); }
  bool may_be_fp8() const { return kind > Kind::other || (is_integer() && bytes == 1); }
  /// Returns the number format among `formats` that is stored this way, in either byte order.
  std::optional<Dtype> dtype_among(EnumSet<Dtype> formats) const;
  std::optional<Dtype> fp8() const { return dtype_among(kFp8Dtypes); }
  /// Returns a name for messages, such as "int32" or "bf16".
  std::string name() const;
  /// Reads one element. Opaque pairs of bytes are read as bf16, and integers past 2^53 are rounded.
  double read(const std::byte* element) const;

  bool operator==(const Storage&) const = default;
};

/// One element type and its names. A name is empty where a file format lacks the type.
struct StorageType {
  Storage storage;
  std::string_view name;         ///< In messages.
  std::string_view library;      ///< In NumPy, PyTorch and ml_dtypes.
  std::string_view safetensors;  ///< In a safetensors header.
  std::string_view torch_class;  ///< In a torch.save file.
};
std::span<const StorageType> storage_types();
/// Looks `name` up in one column of that table. An unknown type gets size 0.
Storage storage_named(std::string_view StorageType::* column, std::string_view name);

/// A named tensor. Copies share its bytes, which are not read or decompressed until they are needed.
class Array {
 public:
  static constexpr std::size_t kMostAxes = 32;
  /// The limit on the elements of a view that repeats its memory, as an expanded tensor does.
  static constexpr std::int64_t kMostRepeated = std::int64_t{1} << 32;

  Array() = default;
  /// `load` must return `size` bytes. Throws an Error unless the shape takes exactly that many.
  Array(std::string called, Storage stored, Shape sizes, bool fortran_order, std::int64_t size,
        std::function<Bytes()> load);
  Array(std::string called, Storage stored, Shape sizes, const Bytes& bytes);
  static Array of(std::string called, const std::vector<double>& values);

  std::string name;
  Storage storage;
  Shape shape;
  Shape strides;            ///< In elements.
  std::int64_t offset = 0;  ///< Where the first element lies, in elements.

  std::int64_t count() const;
  int rank() const { return static_cast<int>(shape.size()); }
  std::int64_t last_size() const { return shape.empty() ? 0 : shape.back(); }
  /// Returns the name and shape for messages, such as "q [28, 4, 64]".
  std::string title() const;

  /// Returns the memory from the first element to the end of the underlying data.
  Bytes bytes() const;
  /// Returns all elements in row-major order. Throws an Error if they are not numbers, or more than `most`.
  std::vector<double> values(std::int64_t most) const;

  /// Returns a strided view of this array, which must be a flat array of bytes. `steps` and `first` count
  /// elements of `stored`. Throws an Error unless every element lies within the memory.
  Array viewed(Storage stored, Shape sizes, Shape steps, std::int64_t first) const;
  /// Returns the array in contiguous row-major order, copying it only if necessary.
  Array packed() const;
  /// Drops the axes of size 1.
  Array squeezed() const;
  /// Splits the last axis in two, of which the inner has `size`. The size must divide the axis.
  Array with_last_axis(std::int64_t size) const;
  /// Inserts an axis of size 1 before `axis`.
  Array with_new_axis(int axis) const;
  /// Takes `size` entries of an axis, `step` apart, starting at `first`.
  Array sliced(int axis, std::int64_t first, std::int64_t size, std::int64_t step = 1) const;
  /// Takes one entry of an axis, and drops the axis.
  Array at(int axis, std::int64_t index) const;

 private:
  struct Source {
    std::function<Bytes()> load;
    std::optional<Bytes> loaded;
  };

  /// Converts a row-major index to an offset from the first element.
  std::int64_t place_of(std::int64_t index) const;

  std::shared_ptr<Source> source_;
};

/// One item of metadata.
struct Entry {
  std::string key;
  std::string value;
  bool unread = false;  ///< The value is a pickled object that could only be built by running its code.
};

struct Archive {
  static constexpr std::size_t kMostArrays = 1 << 16;

  std::vector<Array> arrays;
  std::vector<Entry> metadata;

  const Array* find(std::string_view name) const;
  /// Whether the name of any array, or any metadata key, passes the test.
  bool has_name(const std::function<bool(const std::string&)>& test) const {
    return std::ranges::any_of(arrays, test, &Array::name) ||
           std::ranges::any_of(metadata, test, &Entry::key);
  }
};

// An item in a nested dict, or in a folder of a zip file, is named by its path, such as "inputs/q".
std::string path_to(const std::string& parent, const std::string& key);
std::string leaf_of(const std::string& path);

/// Formats a shape as "[28, 4, 64]".
std::string shape_text(const Shape& shape);

}  // namespace attnfuzz::recording
