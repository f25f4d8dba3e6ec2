// From the numbers as a file stores them to the numbers that the kernel had. The bound depends on their type.
#pragma once

#include <optional>
#include <vector>

#include "problem/tensor/view.hpp"
#include "recording/attention/arrangement.hpp"

namespace attnfuzz::recording {

struct InputTypes {
  Dtype q = Dtype::fp32;
  Dtype k = Dtype::fp32;
  Dtype v = Dtype::fp32;
  /// For inputs that are taken as fp32 although a 16-bit type holds all their values: that type.
  std::optional<Dtype> also_fits;
};

/// An output is not of the type that it was said to have.
class WrongType : public Error {
 public:
  using Error::Error;
};

/// Looks only at elements that belong to a request.
InputTypes input_types(const Arrangement& call, const Settings& settings, Notes& notes);
Dtype output_type(const Grid& out, const Places& rows, Dtype given, const Settings& settings, Notes& notes);

/// The types that hold all the values exactly.
EnumSet<Dtype> types_that_hold(const Grid& grid, const Places& places);

/// Whether there are two different finite values. What was never written has none, and so tells of no type.
bool varies(const Grid& grid, const Places& places);

/// One for each place. They point into the file where they can, and otherwise into a copy that is rounded to
/// `dtype`. `kept` gets either.
std::vector<TensorView> views_of(const Grid& grid, const Places& places, Dtype dtype,
                                 std::vector<Bytes>& kept);

}  // namespace attnfuzz::recording
