// Infers the kernel's types from the values that a file stores. The error bound depends on those types.
#pragma once

#include <vector>

#include "problem/tensor/view.hpp"
#include "recording/grid.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::recording {

/// A mask entry at or below this hides its key. Models use -10,000 (this value in bf16), -1e9 or a type's
/// lowest number as often as minus infinity.
inline constexpr float kMaskedScore = -9984;

/// Thrown if an output does not have the type that the file or a flag states.
class WrongType : public Error {
 public:
  using Error::Error;
};

/// Throws an Error unless the array is floating-point with 16 bits or more, or holds raw 16-bit words.
void check_numeric(const Array& array);

/// Throws an Error that names `flag` if raw 16-bit words look more like fp16 than bf16.
void check_words_look_like_bf16(const Grid& grid, const Places& places, const char* flag);

// In these two, `subject` starts the message, as in "q is" or "k, v are".
/// Returns `type`, which was inferred from values that are stored in fp32 or fp64, and notes that.
Dtype widened_type(const std::string& subject, Dtype type, const char* flag, Notes& notes);
/// Throws an Error if no type holds the values.
void check_fits_fp32(const std::string& subject, EnumSet<Dtype> fitting);

/// Infers the type in which the kernel wrote `out`. Like the functions below, it looks only at the elements
/// that belong to a request.
Dtype output_type(const Grid& out, const Places& rows, Dtype q_type, const Settings& settings, Notes& notes);

/// Returns the types that hold all the values exactly.
EnumSet<Dtype> types_that_hold(const Grid& grid, const Places& places);
/// Returns bf16 or else fp16 if it is among the types, and otherwise fp32.
Dtype narrowest_of(EnumSet<Dtype> types);

/// Whether there are two different finite values. A buffer that was never written has none, so its values say
/// nothing about its type.
bool varies(const Grid& grid, const Places& places);

/// Returns a view for each place. The views point into the file if possible, and otherwise into a copy
/// rounded to `dtype`. That memory is added to `kept`, which must outlive them.
std::vector<TensorView> views_of(const Grid& grid, const Places& places, Dtype dtype,
                                 std::vector<Bytes>& kept);

}  // namespace attnfuzz::recording
