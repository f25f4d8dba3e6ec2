// What a file holds, before anyone knows what it means.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "problem/tensor/dtype.hpp"
#include "recording/io/bytes.hpp"

namespace attnfuzz::recording {

using Shape = std::vector<std::int64_t>;

/// How elements are stored. NumPy has no bf16, so it saves that type as `opaque` pairs of bytes, and
/// most 8-bit types as an `opaque_byte`.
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
  /// The type that NumPy, PyTorch and ml_dtypes call so, such as "bfloat16". An unknown one has no size.
  static Storage named(std::string_view name);

  bool is_integer() const { return kind == Kind::signed_integer || kind == Kind::unsigned_integer; }
  /// Of 16 bits or more.
  bool is_floating() const { return kind == Kind::floating || kind == Kind::brain_floating; }
  /// A truth value, an integer, or a floating type of 16 bits or more.
  bool is_plain() const { return kind < Kind::other; }
  bool may_be_fp8() const { return kind > Kind::other || (is_integer() && bytes == 1); }
  /// Set for the two that the oracle has.
  std::optional<Dtype> fp8() const {
    if (kind != Kind::e4m3 && kind != Kind::e5m2) return std::nullopt;
    return kind == Kind::e4m3 ? Dtype::e4m3 : Dtype::e5m2;
  }
  /// Such as "int32" or "bf16".
  std::string name() const;
  /// Opaque pairs of bytes read as bf16. Integers past 2^53 are rounded.
  double read(const std::byte* element) const;

  bool operator==(const Storage&) const = default;
};

/// A named tensor. Copies share its bytes, which are not touched, or inflated, until they are asked for.
class Array {
 public:
  static constexpr std::size_t kMostAxes = 32;
  /// The limit for an array that repeats its memory, as an expanded tensor does.
  static constexpr std::int64_t kMostRepeated = std::int64_t{1} << 32;

  Array() = default;
  /// Throws an Error unless the shape takes exactly `size` bytes, which is what `load` must give.
  Array(std::string called, Storage stored, Shape sizes, bool fortran_order, std::int64_t size,
        std::function<Bytes()> load);
  Array(std::string called, Storage stored, Shape sizes, const Bytes& bytes);
  static Array of(std::string called, const std::vector<double>& values);

  std::string name;
  Storage storage;
  Shape shape;
  Shape strides;            ///< In elements.
  std::int64_t offset = 0;  ///< Of the first element.

  std::int64_t count() const;
  int rank() const { return static_cast<int>(shape.size()); }
  /// Such as "q [28, 4, 64]".
  std::string title() const;

  /// From the first element on.
  Bytes bytes() const;
  /// All elements, with the last axis fastest. Throws an Error for more than `most`, or for what is no
  /// number.
  std::vector<double> values(std::int64_t most) const;

  /// Another array over the memory of this one, which must be a plain list of bytes. Steps and `first` count
  /// elements of `stored`. Throws an Error unless every element lies within the memory.
  Array viewed(Storage stored, Shape sizes, Shape steps, std::int64_t first) const;
  /// The same elements end to end, with the last axis fastest. It copies them only if they do not lie so.
  Array packed() const;
  /// The same without its axes of size 1.
  Array squeezed() const;
  /// With the last axis cut into runs of `size`, which must divide it.
  Array with_last_axis(std::int64_t size) const;
  /// With an axis of size 1 before `axis`.
  Array with_new_axis(int axis) const;
  /// Every `step`-th entry of an axis, `size` of them from `first`.
  Array sliced(int axis, std::int64_t first, std::int64_t size, std::int64_t step = 1) const;
  /// One entry of an axis, without that axis.
  Array at(int axis, std::int64_t index) const;

 private:
  struct Source {
    std::function<Bytes()> load;
    std::optional<Bytes> loaded;
  };

  /// Where the element with this index lies, counted from the first element.
  std::int64_t place_of(std::int64_t index) const;

  std::shared_ptr<Source> source_;
};

struct Entry {
  std::string key;
  std::string value;
  bool unread = false;  ///< The file has an object here that only its own code could build.
};

struct Archive {
  static constexpr std::size_t kMostArrays = 1 << 16;

  std::vector<Array> arrays;
  std::vector<Entry> metadata;

  const Array* find(std::string_view name) const;
};

// What lies in a nested dict, or in a folder of a zip file, is named by its path, such as "inputs/q".
std::string path_to(const std::string& parent, const std::string& key);
std::string leaf_of(const std::string& path);

/// Such as "[28, 4, 64]".
std::string shape_text(const Shape& shape);

/// A file's words, cut short enough for a message.
std::string excerpt(std::string_view text);

}  // namespace attnfuzz::recording
