// An attention call that owns its tensors, for handing to the oracle.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "oracle/answer.hpp"
#include "oracle/attention/judge.hpp"
#include "problem/feature.hpp"

namespace attnfuzz::oracle::test {

template <NamedEnum E>
inline constexpr auto kEvery = every<E>();
// FP8 and its steps have a meaning only together, so tests draw them apart.
template <>
inline constexpr auto kEvery<Dtype> = std::array{Dtype::fp16, Dtype::bf16, Dtype::fp32};
template <>
inline constexpr auto kEvery<Step> =
    std::array{Step::scaled_q,      Step::approx_tanh, Step::tf32,       Step::narrow_partials,
               Step::narrow_scores, Step::flush_fp16,  Step::truncation, Step::bf16_operands};

/// [tokens, heads, columns], zeros at first.
class Tensor {
 public:
  Tensor() = default;
  Tensor(Dtype dtype, std::int64_t tokens, int heads, int columns);

  TensorView view() const;
  float at(std::int64_t token, int head, int column) const { return view().at(token, head, column); }
  void set(std::int64_t token, int head, int column, double value);
  /// The nearest finite values of another type.
  Tensor as(Dtype dtype) const;
  void fill(const std::function<double(std::int64_t token, int head, int column)>& value);

 private:
  Dtype dtype_ = Dtype::fp32;
  std::int64_t tokens_ = 0;
  int heads_ = 0;
  int columns_ = 0;
  std::vector<std::byte> bytes_;
};

struct Request {
  std::int64_t q_len = 0;
  std::int64_t kv_len = 0;
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  Tensor lse;
  std::vector<float> slopes;
  Tensor bias;  ///< [q_len, heads.q, kv_len], or empty.
  std::vector<float> q_descale;
  std::vector<float> k_descale;
  std::vector<float> v_descale;

  Descales descales() const { return {q_descale, k_descale, v_descale}; }
};

struct Answer {
  std::vector<Element> out;
  Element lse;
};
using Answers = std::map<RowId, Answer>;

Answers answers_on(const gpu::Oracle& oracle, const Problem& problem);
/// Here and in Call, Precision::gpu stands for the GPU oracle's kernels on the CPU back end.
Answers answers_to(const Problem& problem, const Method& method);

struct Call {
  Semantics semantics;
  std::vector<Request> requests;
  std::vector<RowRange> rows;
  bool has_lse = true;

  Call(const Heads& heads, Dtype dtype);

  /// Adds a request of zeros and wants all its rows. The reference lasts until the next one is added.
  Request& add(std::int64_t q_len, std::int64_t kv_len);
  /// Writes the oracle's own values to the outputs.
  void answer_rightly();

  // They point into the call.
  std::vector<RequestInputs> inputs() const;
  std::vector<RequestOutputs> outputs() const;

  Answers answers(const Method& method = {}) const;
  Verdict verdict(const Method& method = {}) const;
  Features features() const;
};

/// The same numbers with every compiler and standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  /// In [0, 1).
  double uniform();
  /// Bell-shaped, with mean 0 and variance 1.
  double normal();
  int below(int limit) { return static_cast<int>(uniform() * limit); }

 private:
  std::uint64_t state_;
};

template <class T>
T one_of(Random& random, std::initializer_list<T> values) {
  return values.begin()[random.below(static_cast<int>(values.size()))];
}

void fill_normal(Request& request, Random& random);

/// Makes column c of V zero but for the key `first + c`, where it is 1.
void aim_probes(Request& request, std::int64_t first);

}  // namespace attnfuzz::oracle::test
