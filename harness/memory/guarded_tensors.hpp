// The named tensors of a call in guarded device memory. Every operation places its tensors through this.
#pragma once

#include <attnfuzz/subject.h>

#include <deque>

#include "harness/memory/buffer.hpp"
#include "harness/memory/dense_tensor.hpp"

namespace attnfuzz {

inline constexpr AttnfuzzDtype kInt32{ATTNFUZZ_INT, 32, 1};
inline constexpr AttnfuzzDtype kUint8{ATTNFUZZ_UINT, 8, 1};
inline constexpr AttnfuzzDtype kBool{ATTNFUZZ_BOOL, 8, 1};
constexpr AttnfuzzDtype passed_as(Dtype dtype) {
  return {format_of(dtype).dlpack_code, static_cast<std::uint8_t>(format_of(dtype).bits), 1};
}
/// Returns nothing for integers and booleans.
std::optional<Dtype> format_in(AttnfuzzDtype passed);

/// What the unused memory of an input holds.
float filler_value(Filler filler, Dtype dtype);
/// Whether an element still holds the NaN that outputs start with.
bool is_unwritten(Dtype dtype, const std::byte* element);
/// The index of the first such element.
std::optional<std::int64_t> first_unwritten(const DenseTensor& output);

enum class RowRole {
  used,
  padding,    ///< An unused row of a dense tensor or of a graph's buffer. K and V have none.
  to_append,  ///< A slot of K or V that the subject is to fill.
};

/// The columns of one head of one token.
struct Row {
  RowRole role = RowRole::used;
  std::int64_t request = 0;
  std::int64_t index = 0;  ///< Among the request's rows or keys.
  std::int64_t token = 0;  ///< Its index in logical order. A new key or value counts among all keys.
  int head = 0;
  std::int64_t offset = 0;  ///< The offset of its first element in the buffer.
  std::int64_t outer = 0;   ///< Its entry on the batch or page axis.
  std::int64_t slot = 0;    ///< Its entry on the token axis.
};

using RowVisitor = std::function<void(const Row&)>;
/// Visits each row of a tensor with this geometry. If it is null, token t of the logical tensor is entry t of
/// the token axis.
using RowMap = std::function<void(const Geometry&, const RowVisitor&)>;

struct TensorSpec {
  std::string_view name;
  bool is_output = false;
  AttnfuzzDtype dtype;
  Geometry geometry;
  int alignment = 16;
  std::string_view inside;  ///< If not empty, the tensor lies in the buffer of this earlier one.
  /// For a buffer beyond kDenseBytes: the bytes that hold elements. If this is unset, all of them do.
  std::optional<std::vector<Extent>> used;
  bool may_stay_on_gpu = false;  ///< As in BufferShape. It suits a tensor that the host seldom reads.
};

struct PlacedTensor : TensorSpec {
  Buffer* buffer = nullptr;
  AttnfuzzTensor passed{};  ///< What the subject is given.

  int element() const { return dtype.bits / 8; }
  /// Fills all of the buffer, margins included. For integers and booleans, `value` goes in every byte.
  void fill(float value) const;
  /// Fills it with the mark of an element that was never written.
  void fill_unwritten() const;
  void write(const DenseTensor& values, const RowMap& rows = nullptr) const;
  template <class T>
  std::span<T> before() const {
    return {reinterpret_cast<T*>(buffer->before()), static_cast<std::size_t>(geometry.span)};
  }
  /// After a download: returns an output's rows, and restores their old bytes in Buffer::after(), so that any
  /// remaining difference is a stray write. Rows of padding are restored too, since a subject may write them.
  DenseTensor take(std::int64_t tokens, const RowMap& rows = nullptr) const;
  /// Does the same for a whole array of integers.
  std::vector<std::int32_t> take_integers() const;
};

class GuardedTensors {
 public:
  GuardedTensors(Arena& arena, Guard guard) : arena_(arena), guard_(guard) {}

  const PlacedTensor& add(TensorSpec spec);
  /// Adds an array of one or two axes of 4-byte elements, with `row_pad` more elements after each row.
  const PlacedTensor& add_array(std::string_view name, AttnfuzzDtype dtype, std::vector<std::int64_t> shape,
                                int alignment, std::int64_t row_pad = 0, bool is_output = false);
  /// Null if there is no such tensor.
  const PlacedTensor* find(std::string_view name) const;
  const PlacedTensor& operator[](std::string_view name) const { return *find(name); }
  const std::deque<PlacedTensor>& all() const { return tensors_; }

  void upload() const;
  void download() const;
  /// After download(), appends an image of each stretch of memory, or an empty one if it has not changed. The
  /// tensors must be on the host.
  void save_images(std::vector<std::string>& images) const;
  /// Takes the place of upload() and download(), and removes the images that it uses. Throws a SubjectFault
  /// if they do not fit.
  void load_images(std::span<const std::string>& images) const;
  /// Call this after taking the outputs. It throws a SubjectFault if any other byte has changed.
  void check_the_rest() const;

 private:
  /// Each stretch of memory before the call, and after it.
  std::vector<std::pair<Copy, Copy>> stretches() const;

  Arena& arena_;
  Guard guard_;
  std::deque<Buffer> buffers_;
  std::deque<PlacedTensor> tensors_;
};

}  // namespace attnfuzz
