// Turns a Python program's arrays and keywords into a recorded call, without a copy.
#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>
#include <vector>

#include "python/src/bindings.hpp"
#include "recording/calls.hpp"

namespace attnfuzz::python {

/// The keyword, the name of the array's type, and its elements as unsigned words without negative strides.
using NamedArray = std::tuple<std::string, std::string, nb::ndarray<nb::ro, nb::device::cpu>>;
using Arrays = std::vector<NamedArray>;
using Keywords = std::vector<std::pair<std::string, std::string>>;
/// [value or bound, batch, token, head, column]
using Answers = nb::ndarray<double, nb::device::cpu, nb::ndim<5>>;

recording::RecordedCall call_of(const Arrays& arrays, const Keywords& keywords,
                                const recording::Flags& flags);

}  // namespace attnfuzz::python
