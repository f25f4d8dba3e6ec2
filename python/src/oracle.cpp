// The oracle, for arrays that a Python program has in hand.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tuple>
#include <vector>

#include "oracle/evaluate.hpp"
#include "oracle/explain.hpp"
#include "oracle/judge.hpp"
#include "problem/contract.hpp"
#include "problem/describe.hpp"
#include "problem/error.hpp"
#include "python/src/bindings.hpp"
#include "report/text.hpp"

namespace attnfuzz::python {
namespace {

/// [token, head, column], of fp16, fp32, or bf16 or FP8 as words.
using Array = nb::ndarray<nb::ro, nb::device::cpu, nb::ndim<3>>;
using Results = nb::ndarray<double, nb::device::cpu, nb::ndim<3>, nb::c_contig>;
using Floats = std::vector<float>;
/// Q, K, V, the mask, ALiBi's slopes, and the three descales.
using Inputs = std::tuple<Array, Array, Array, std::optional<Array>, Floats, Floats, Floats, Floats>;
using Outputs = std::tuple<Array, std::optional<Array>>;

Dtype dtype_named(nb::handle name) {
  const auto text = nb::cast<std::string>(name);
  for (const Dtype dtype : every<Dtype>()) {
    if (name_of(dtype) == text) return dtype;
  }
  throw Error("there is no type named " + text);
}

class Problem {
 public:
  Problem(std::vector<Inputs> inputs, const nb::dict& options, const std::string& contract_text)
      : inputs_(std::move(inputs)) {
    if (inputs_.empty()) throw Error("there are no requests");
    const auto& [q0, k0, v0, bias0, slopes0, q_descale0, k_descale0, v_descale0] = inputs_.front();
    const auto size = [](const Array& array, int axis) { return static_cast<int>(array.shape(axis)); };
    read_options(options);
    const Heads heads = call_.heads = {size(q0, 1), size(k0, 1), size(q0, 2), size(v0, 2)};
    if (is_fp8(dtype_of(k0)))
      call_.fp8 = Fp8{fp8_dtype_, is_fp8(dtype_of(q0)), q_descale0, k_descale0, v_descale0};
    for (const auto& [q, k, v, bias, slopes, q_descale, k_descale, v_descale] : inputs_) {
      const int rows = size(q, 0);
      const int keys = size(k, 0);
      if (rows > 0) rows_.push_back({std::ssize(requests_), 0, rows});
      starts_.push_back(starts_.back() + rows);
      call_.requests.push_back({.q_len = rows, .kv_len = keys, .slopes = slopes});
      requests_.push_back({rows,
                           keys,
                           view_of("q", q, rows, heads.q, heads.qk_size),
                           view_of("k", k, keys, heads.kv, heads.qk_size),
                           view_of("v", v, keys, heads.kv, heads.v_size),
                           slopes,
                           bias ? view_of("the mask", *bias, rows, heads.q, keys) : TensorView{},
                           {q_descale, k_descale, v_descale}});
    }
    try {
      validate_sizes(call_, "");
    } catch (const Error& error) {
      // The path is that of a case file, which these arguments are not.
      const std::string_view why = error.what();
      throw Error(
          std::string(why.substr(why.starts_with(".compute.") ? std::string_view(".compute.").size() : 0)));
    }
    const Contract contract = parse_contract(contract_text);
    semantics_ = {heads, call_.options, contract.conventions, contract.arithmetic, call_.dtype};
  }

  /// Each array is [all rows, heads, columns], with one column for the log-sum-exp.
  void evaluate(const Results& out, const Results& out_bound, const Results& lse, const Results& lse_bound,
                int threads) const {
    const auto count = static_cast<std::size_t>(starts_.back() * call_.heads.q);
    const auto columns = static_cast<std::size_t>(call_.heads.v_size);
    if (out.size() != count * columns || out_bound.size() != count * columns || lse.size() != count ||
        lse_bound.size() != count)
      throw Error("an array for results has the wrong size");
    const nb::gil_scoped_release unlocked;
    oracle::evaluate({semantics_, requests_, rows_}, {.threads = threads},
                     [&](std::span<const oracle::RowAnswer> answers) {
                       for (const oracle::RowAnswer& answer : answers) {
                         const std::size_t row =
                             (starts_[answer.id.request] + answer.id.row) * call_.heads.q + answer.id.head;
                         for (std::size_t column = 0; column < columns; ++column) {
                           out.data()[row * columns + column] = answer.out[column].value;
                           out_bound.data()[row * columns + column] = answer.out[column].bound;
                         }
                         lse.data()[row] = answer.lse.value;
                         lse_bound.data()[row] = answer.lse.bound;
                       }
                     });
  }

  /// The counts, and for wrong outputs the lines of a report.
  nb::tuple judge(const std::vector<Outputs>& given, int threads) const {
    if (given.size() != requests_.size()) throw Error("there must be an output for each request");
    std::vector<oracle::RequestOutputs> outputs;
    for (const auto& [out, lse] : given) {
      const std::int64_t rows = requests_[outputs.size()].q_len;
      outputs.push_back({view_of("out", out, rows, call_.heads.q, call_.heads.v_size),
                         lse ? view_of("lse", *lse, rows, call_.heads.q, 1) : TensorView{}});
    }
    oracle::Problem problem{semantics_, requests_, rows_};
    problem.semantics.out_dtype = outputs.front().out.dtype;
    Verdict verdict;
    std::string report;
    {
      const nb::gil_scoped_release unlocked;
      verdict = oracle::judge(problem, outputs, {.threads = threads});
      if (const auto& wrong = verdict.mismatch) {
        Finding finding{.failure = {wrong->output == Output::lse ? Fault::wrong_lse : Fault::wrong_output, 0,
                                    describe(*wrong, call_, false)}};
        finding.recorded_call = describe(call_);
        finding.explanation = oracle::explain({problem, outputs}, threads);
        report = report::finding_text("", finding, false);
        report.erase(0, report.find('\n') + 1);
      }
    }
    const Tally& tally = verdict.tally;
    return nb::make_tuple(tally.judged, tally.not_judged, tally.wrong, tally.worst_ratio, report);
  }

 private:
  Dtype dtype_of(const Array& array) const {
    if (array.dtype() == nb::dtype<float>()) return Dtype::fp32;
    if (array.dtype() == nb::dtype<std::uint16_t>()) return Dtype::bf16;
    if (array.dtype() == nb::dtype<std::uint8_t>()) return fp8_dtype_;
    if (array.dtype().code == ATTNFUZZ_FLOAT && array.dtype().bits == 16) return Dtype::fp16;
    throw Error("a tensor must be fp16, bf16, fp32 or FP8");
  }

  TensorView view_of(const char* name, const Array& array, std::int64_t tokens, std::int64_t heads,
                     std::int64_t columns) const {
    const std::int64_t* shape = array.shape_ptr();
    if (shape[0] != tokens || shape[1] != heads || shape[2] != columns)
      throw Error(std::string(name) + " does not have the shape that the other tensors give it");
    return {static_cast<const std::byte*>(array.data()), dtype_of(array), array.stride(0), array.stride(1),
            array.stride(2)};
  }

  void read_options(const nb::dict& given) {
    fp8_dtype_ = dtype_named(given["fp8_dtype"]);
    call_.dtype = dtype_named(given["out_dtype"]);
    Options& options = call_.options;
    options.causal = nb::cast<bool>(given["causal"]);
    options.alignment = nb::cast<bool>(given["top_left"]) ? Alignment::top_left : Alignment::bottom_right;
    options.window_left = nb::cast<int>(given["window_left"]);
    options.window_right = nb::cast<int>(given["window_right"]);
    options.scale = nb::cast<std::optional<float>>(given["scale"]);
    options.softcap = nb::cast<float>(given["softcap"]);
    options.temperature_len = nb::cast<int>(given["temperature_len"]);
    options.sinks = nb::cast<std::vector<float>>(given["sinks"]);
    options.chunk = nb::cast<int>(given["chunk"]);
  }

  std::vector<Inputs> inputs_;
  Dtype fp8_dtype_ = Dtype::e4m3;  ///< What 8-bit words hold.
  Call call_;
  Semantics semantics_;
  std::vector<oracle::RequestInputs> requests_;
  std::vector<oracle::RowRange> rows_;
  std::vector<std::int64_t> starts_{0};
};

}  // namespace

void bind_oracle(nb::module_& module) {
  nb::class_<Problem>(module, "Problem")
      .def(nb::init<std::vector<Inputs>, const nb::dict&, const std::string&>())
      .def("evaluate", &Problem::evaluate)
      .def("judge", &Problem::judge);
}

}  // namespace attnfuzz::python
