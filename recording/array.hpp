// What a file holds, before anyone knows what it means.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "problem/dtype.hpp"
#include "recording/bytes.hpp"

namespace attnfuzz::recording {

using Shape = std::vector<std::int64_t>;

/// How elements are stored. NumPy has no bf16, so it saves that type as `opaque` pairs of bytes.
struct Storage {
  enum class Kind { boolean, signed_integer, unsigned_integer, floating, brain_floating, opaque, other };

  Kind kind = Kind::other;
  int bytes = 1;
  bool big_endian = false;

  static Storage of(Dtype dtype) {
    return {dtype == Dtype::bf16 ? Kind::brain_floating : Kind::floating, bytes_of(dtype)};
  }
  bool is_integer() const { return kind == Kind::signed_integer || kind == Kind::unsigned_integer; }
  bool is_floating() const { return kind == Kind::floating || kind == Kind::brain_floating; }
  /// Such as "int32" or "bf16".
  std::string name() const;
  /// Opaque bytes read as bf16. Integers past 2^53 are rounded.
  double read(const std::byte* element) const;

  bool operator==(const Storage&) const = default;
};

/// A named tensor. Copies share its bytes, which are not touched, or inflated, until they are asked for.
class Array {
 public:
  static constexpr std::size_t kMostAxes = 32;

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

  /// The same without its axes of size 1.
  Array squeezed() const;
  /// With the last axis cut into runs of `size`, which must divide it.
  Array with_last_axis(std::int64_t size) const;

 private:
  struct Source {
    std::function<Bytes()> load;
    std::optional<Bytes> loaded;
  };
  std::shared_ptr<Source> source_;
};

struct Entry {
  std::string key;
  std::string value;
};

struct Archive {
  static constexpr std::size_t kMostArrays = 1 << 16;

  std::vector<Array> arrays;
  std::vector<Entry> metadata;

  const Array* find(std::string_view name) const;
};

/// Such as "[28, 4, 64]".
std::string shape_text(const Shape& shape);

/// A file's words, cut short enough for a message.
std::string excerpt(std::string_view text);

}  // namespace attnfuzz::recording
