// Shows the harness's buffers to Python as arrays, without a copy, and lists the number formats.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vector>

#include "harness/memory/guarded_tensors.hpp"
#include "python/src/bindings.hpp"

namespace attnfuzz::python {
namespace {

struct Tensor {
  AttnfuzzTensor view;
  AttnfuzzDevice device;

  std::vector<std::size_t> shape() const { return {view.shape, view.shape + view.ndim}; }
  std::vector<std::int64_t> strides() const { return {view.strides, view.strides + view.ndim}; }

  const char* dtype() const {
    if (const auto format = format_in(view.dtype)) return format_of(*format).library_name;
    if (view.dtype.code == ATTNFUZZ_UINT) return "uint8";
    return view.dtype.code == ATTNFUZZ_BOOL ? "bool" : view.dtype.bits == 8 ? "int8" : "int32";
  }

  /// The DLPack code that presents bf16 and FP8 as unsigned words, for libraries that lack those types.
  std::uint8_t word_code() const {
    const std::uint8_t code = view.dtype.code;
    const bool is_rare = code != ATTNFUZZ_FLOAT && format_in(view.dtype);
    return is_rare ? static_cast<std::uint8_t>(nb::dlpack::dtype_code::UInt) : code;
  }

  Tensor with_axes(const std::vector<std::int64_t>& sizes, const std::vector<std::int64_t>& steps) const {
    if (sizes.size() != steps.size() || sizes.size() > std::size(view.shape))
      throw nb::value_error("a view needs a stride for each of its axes, of which there are at most six");
    Tensor other = *this;
    other.view.ndim = static_cast<std::int32_t>(sizes.size());
    std::copy(sizes.begin(), sizes.end(), other.view.shape);
    std::copy(steps.begin(), steps.end(), other.view.strides);
    return other;
  }

  template <class Framework>
  nb::object as(std::uint8_t code) const {
    const std::vector<std::size_t> sizes = shape();
    return nb::ndarray<Framework>(view.data, sizes.size(), sizes.data(), {}, view.strides,
                                  {code, view.dtype.bits, 1}, device)
        .cast(nb::rv_policy::reference);
  }
};

nb::list format_rows() {
  nb::list rows;
  for (const Dtype dtype : every<Dtype>()) {
    nb::dict fillers;
    for (const Filler filler : every<Filler>())
      fillers[nb::cast(name_of(filler))] = round_to(dtype, filler_value(filler, dtype));
    const Format format = format_of(dtype);
    rows.append(nb::make_tuple(format.name, format.library_name, format.bits, format.largest, fillers));
  }
  return rows;
}

std::vector<float> values_of_words(std::string_view name) {
  const Dtype dtype = from_name<Dtype>(name).value();
  std::vector<float> values(1U << std::min(format_of(dtype).bits, 16));
  for (std::size_t word = 0; word < values.size(); ++word)
    values[word] = load(dtype, reinterpret_cast<const std::byte*>(&word));
  return values;
}

}  // namespace

nb::object tensor_object(const AttnfuzzTensor& tensor, AttnfuzzDevice device) {
  return tensor.ndim == 0 ? nb::none() : nb::cast(Tensor{tensor, device});
}

void bind_tensor(nb::module_& module) {
  module.def("formats", format_rows);
  module.def("values_of_words", values_of_words);
  nb::class_<Tensor>(module, "Tensor")
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("strides", &Tensor::strides)
      .def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("itemsize", [](const Tensor& t) { return t.view.dtype.bits / 8; })
      .def_prop_ro("on_gpu", [](const Tensor& t) { return t.device == ATTNFUZZ_CUDA; })
      .def_prop_ro("address", [](const Tensor& t) { return reinterpret_cast<std::uintptr_t>(t.view.data); })
      .def("dlpack", [](const Tensor& t) { return t.as<nb::array_api>(t.view.dtype.code); })
      .def("dlpack_words", [](const Tensor& t) { return t.as<nb::array_api>(t.word_code()); })
      .def("numpy", [](const Tensor& t) { return t.as<nb::numpy>(t.word_code()); })
      .def("with_axes", &Tensor::with_axes);
}

}  // namespace attnfuzz::python
