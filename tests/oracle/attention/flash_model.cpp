#include "tests/oracle/attention/flash_model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace attnfuzz::oracle::test {
namespace {

using Floats = std::vector<float>;

constexpr float kLog2e = std::numbers::log2e_v<float>;
constexpr float kLn2 = std::numbers::ln2_v<float>;
constexpr std::size_t kMatrixStep = 4;
constexpr int kPageSize = 16;

float keep_bits(float x, std::uint32_t mask) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(x) & mask);
}

/// Cuts `sum` and each product towards zero at `bits` bits below the largest of them, and adds them exactly.
double aligned_sum(float sum, const float* a, const float* b, std::size_t count, int bits) {
  double largest = std::abs(sum);
  for (std::size_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(double{a[i]} * b[i]));
  if (largest == 0 || !std::isfinite(largest)) return largest;
  const double unit = std::ldexp(1.0, std::ilogb(largest) - bits);
  double units = std::trunc(sum / unit);
  for (std::size_t i = 0; i < count; ++i) units += std::trunc(double{a[i]} * b[i] / unit);
  return units * unit;
}

/// The coarsest matrix unit that the bound allows: a step cuts its few terms towards zero at 24 bits below
/// the largest, and cuts their sum to fp32.
float matrix_step(float sum, const float* a, const float* b, std::size_t count) {
  const double total = aligned_sum(sum, a, b, count, 24);
  const auto nearest = static_cast<float>(total);
  return std::abs(nearest) > std::abs(total) ? std::nextafter(nearest, 0.0F) : nearest;
}

/// The same for FP8, with 13 fraction bits in the terms and in the sum.
float fp8_matrix_step(float sum, const float* a, const float* b, std::size_t count) {
  return keep_bits(static_cast<float>(aligned_sum(sum, a, b, count, 13)), 0xfffffc00U);
}

struct Partial {
  Floats out;
  float lse = -INFINITY;
};

/// One row in one head. Scores are in base 2.
class RowModel {
 public:
  RowModel(const FlashModel& model, const Semantics& semantics, const Request& request, std::int64_t row,
           int head)
      : model_(model),
        semantics_(semantics),
        options_(semantics.options),
        request_(request),
        dtype_(semantics.out_dtype),
        own_(options_.alignment == Alignment::top_left ? row : request.kv_len - request.q_len + row),
        head_(head),
        stored_(request.k.view().dtype),
        descale_(request.descales().of(head / semantics.heads.group())) {
    score_keys(row);
  }

  /// Splits meet through their log-sum-exps, and the sink joins as one more.
  Partial result() const {
    std::vector<Partial> partials;
    const std::size_t length = (keys_.size() + model_.splits - 1) / model_.splits;
    for (std::size_t begin = 0; begin < keys_.size(); begin += length) {
      partials.push_back(split(begin, std::min(begin + length, keys_.size())));
    }
    if (!options_.sinks.empty()) partials.push_back({Floats(semantics_.heads.v_size), options_.sinks[head_]});
    if (partials.size() == 1) return partials.front();

    float max = -INFINITY;
    for (const Partial& partial : partials) max = std::max(max, partial.lse);
    float sum = 0;
    for (const Partial& partial : partials) sum += exp2((partial.lse - max) * kLog2e);
    Partial merged{Floats(semantics_.heads.v_size), partials.empty() ? max : max + log2(sum) * kLn2};
    for (const Partial& partial : partials) {
      const float weight = exp2((partial.lse - merged.lse) * kLog2e);
      for (std::size_t c = 0; c < merged.out.size(); ++c)
        merged.out[c] += weight * partial_kept(partial.out[c]);
    }
    return merged;
  }

  float narrowed(float x) const { return flushed(converted(dtype_, x)); }

 private:
  bool takes(Step step) const {
    return semantics_.arithmetic.steps.has(step) && (is_fp8(stored_) || !kFp8Steps.has(step));
  }
  float converted(Dtype dtype, float x) const {
    const float nearest = round_to(dtype, x);
    if (!takes(Step::truncation) || dtype == Dtype::fp32 || !(std::abs(nearest) > std::abs(x)))
      return nearest;
    if (dtype == Dtype::bf16) return keep_bits(x, 0xffff0000U);
    return fp16_to_float(float_to_fp16(x) - 1);
  }
  float descaled(float x, float descale) const {
    return takes(Step::descaled_kv) ? operand(narrowed(x * descale)) : operand(x);
  }
  /// What is left to apply after that.
  float late(float descale) const { return takes(Step::descaled_kv) ? 1 : descale; }
  bool cuts() const { return (takes(Step::tf32) || takes(Step::bf16_operands)) && dtype_ == Dtype::fp32; }
  float flushed(float x) const {
    return takes(Step::flush_fp16) && dtype_ == Dtype::fp16 && std::abs(x) < 0x1p-14F ? 0 : x;
  }
  float operand(float x) const {
    if (!cuts()) return flushed(x);
    return takes(Step::bf16_operands) ? converted(Dtype::bf16, x) : keep_bits(x, 0xffffe000U);
  }
  float score_kept(float x) const { return takes(Step::narrow_scores) ? narrowed(x) : x; }
  float partial_kept(float x) const { return takes(Step::narrow_partials) ? narrowed(x) : x; }

  float pushed(float x, int direction) const {
    return model_.bias == 0 ? x : std::nextafter(x, static_cast<float>(direction * model_.bias) * INFINITY);
  }
  float exp2(float x) const { return x == 0 ? 1 : x < -126 ? 0 : pushed(std::exp2(x), 1); }
  /// A cubic that is off by up to 1.1e-4, even at 0. Only weights that are rounded to 16 bits may use it.
  float weight_exp2(float x) const {
    if (!model_.cubic_exp || dtype_ == Dtype::fp32 || x < -126) return exp2(x);
    const double part = x - std::floor(x);
    const double correction = ((-0.07920424 * part - 0.22433836) * part + 0.30354261) * part + 1.0703435e-4;
    const double value = part - correction;
    return static_cast<float>(
        std::ldexp(value < 0 ? 1 + value / 2 : 1 + value, static_cast<int>(std::floor(x))));
  }
  float log2(float x) const { return pushed(std::log2(x), 1); }
  float divide(float a, float b) const { return a * pushed(1 / b, -1); }
  float tanh(float x) const {
    if (takes(Step::approx_tanh)) return keep_bits(std::tanh(x), 0xfffff000U);
    return model_.tanh_by_exp ? divide(2, 1 + exp2(std::min(-2 * kLog2e * x, 100.0F))) - 1 : std::tanh(x);
  }

  float add_products(float sum, const Floats& a, const Floats& b, bool both_fp8) const {
    if (both_fp8 && takes(Step::fp8_sums)) {
      for (std::size_t i = 0; i < a.size(); i += kMatrixStep)
        sum = fp8_matrix_step(sum, &a[i], &b[i], std::min(kMatrixStep, a.size() - i));
      return sum;
    }
    // A matrix unit takes only operands whose products it can hold.
    if (model_.truncating && (dtype_ != Dtype::fp32 || cuts()) && model_.tile >= 4) {
      for (std::size_t i = 0; i < a.size(); i += kMatrixStep) {
        sum = matrix_step(sum, &a[i], &b[i], std::min(kMatrixStep, a.size() - i));
      }
    } else {
      for (std::size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
    }
    return sum;
  }

  bool sees(std::int64_t key) const {
    if (model_.fault == Fault::own_key_missed && key == own_) return false;
    if (model_.fault == Fault::next_key_leaks && key == own_ + 1) return true;
    if (model_.fault == Fault::page_lost && key / kPageSize == own_ / kPageSize - 1) return false;
    const int right = options_.causal ? 0 : options_.window_right;
    return (options_.window_left < 0 || own_ - key <= options_.window_left) &&
           (right < 0 || key - own_ <= right);
  }

  void score_keys(std::int64_t row) {
    const int size = semantics_.heads.qk_size;
    float scale = options_.scale.value_or(static_cast<float>(1 / std::sqrt(size)));
    if (model_.fault == Fault::scale_high) scale *= 1.01F;
    scale = scale * descale_.q * late(descale_.k);
    const bool rounds_q = takes(Step::fp8_q) && !is_fp8(request_.q.view().dtype);
    const bool early = takes(Step::scaled_q) ||
                       (model_.scale_q_first && !model_.truncating && !rounds_q && !takes(Step::fp8_sums));
    Floats q(size);
    Floats k(size);
    for (int c = 0; c < size; ++c) {
      const float scaled = flushed(request_.q.at(row, head_, c)) * (early ? scale * kLog2e : 1);
      q[c] = takes(Step::scaled_q) ? operand(narrowed(scaled)) : cuts() ? operand(scaled) : scaled;
      if (rounds_q) q[c] = round_to(stored_, q[c]);
    }
    for (std::int64_t key = 0; key < request_.kv_len; ++key) {
      const float mask =
          request_.bias.view().data != nullptr ? request_.bias.at(row, head_, static_cast<int>(key)) : 0;
      if (!sees(key) || mask == -INFINITY) continue;
      for (int c = 0; c < size; ++c)
        k[c] = descaled(request_.k.at(key, head_ / semantics_.heads.group(), c), descale_.k);
      const float dot = add_products(0, q, k, rounds_q || is_fp8(request_.q.view().dtype));
      const float score = finish_score(score_kept(early ? dot * kLn2 : score_kept(dot) * scale), key);
      const float with_mask = masked(score, mask, scale);
      // A mask that overflows hides its key, as minus infinity does.
      if (with_mask == -INFINITY && mask != 0) continue;
      keys_.push_back(key);
      scores_.push_back(with_mask);
    }
    if (model_.backwards) {
      std::reverse(keys_.begin(), keys_.end());
      std::reverse(scores_.begin(), scores_.end());
    }
  }

  float finish_score(float score, std::int64_t key) const {
    if (const float cap = options_.softcap; cap > 0) {
      score = score_kept(cap * score_kept(tanh(score_kept(divide(score, cap)))));
    }
    if (const int length = options_.temperature_len; length > 0 && own_ > length) {
      score = score_kept(
          score * score_kept(divide(log2(static_cast<float>(own_)), log2(static_cast<float>(length)))));
    }
    if (request_.slopes.empty()) return score;
    const std::int64_t steps = shifts_alibi() ? key : -std::abs(own_ - key);
    return score_kept(score + score_kept(request_.slopes[head_] * static_cast<float>(steps)));
  }

  /// Adds the dense mask in one of the ways that kernels do, and goes to base 2.
  float masked(float score, float mask, float scale) const {
    if (takes(Step::narrow_scores) || mask == 0) return score_kept(score + score_kept(mask)) * kLog2e;
    if (model_.scale_q_first || scale == 0) return score * kLog2e + mask * kLog2e;
    return (score + divide(mask, scale) * scale) * kLog2e;
  }

  bool shifts_alibi() const {
    return options_.causal && semantics_.conventions.alibi_shift == AlibiShift::position;
  }

  float weight_kept(float weight) const {
    if (model_.tile < 4) return weight;
    return takes(Step::fp8_weights) ? round_to(stored_, weight) : operand(narrowed(weight));
  }

  Partial split(std::size_t begin, std::size_t end) const {
    Floats out(semantics_.heads.v_size);
    float max = -INFINITY;
    float sum = 0;
    if (model_.normalise_first) {
      for (std::size_t n = begin; n < end; ++n) max = std::max(max, scores_[n]);
      for (std::size_t n = begin; n < end; ++n) sum += weight_exp2(scores_[n] - max);
    }
    for (std::size_t first = begin; first < end; first += model_.tile) {
      Floats weights(scores_.data() + first, scores_.data() + std::min(first + model_.tile, end));
      const float old_max = max;
      max = std::max(max, *std::max_element(weights.begin(), weights.end()));
      const float rescale = exp2(old_max - max);
      sum *= rescale;
      for (float& weight : weights) {
        const float term = weight_exp2(weight - max);
        weight = weight_kept(model_.normalise_first ? divide(term, sum) : term);
        if (!model_.normalise_first) sum += model_.rounded_denominator ? weight : term;
      }
      add_tile(out, rescale, weights, first);
    }
    if (!model_.normalise_first) {
      for (float& element : out) element = divide(element, sum);
    }
    for (float& element : out) element *= late(descale_.v);
    return {out, (max + log2(sum)) * kLn2};
  }

  /// An unsplit row keeps its running output narrow, and a split one its partial results.
  void add_tile(Floats& out, float rescale, const Floats& weights, std::size_t first) const {
    Floats v(weights.size());
    const TensorView values = request_.v.view();
    const int kv_head = head_ / semantics_.heads.group();
    for (int c = 0; c < std::ssize(out); ++c) {
      for (std::size_t n = 0; n < v.size(); ++n)
        v[n] = descaled(values.at(keys_[first + n], kv_head, c), descale_.v);
      out[c] = add_products(out[c] * rescale, weights, v, takes(Step::fp8_weights) && model_.tile >= 4);
      if (model_.splits == 1 && options_.sinks.empty()) out[c] = partial_kept(out[c]);
    }
  }

  const FlashModel& model_;
  const Semantics& semantics_;
  const Options& options_;
  const Request& request_;
  Dtype dtype_;
  std::int64_t own_;
  int head_;
  Dtype stored_;  ///< The type of K and V.
  Descale descale_;
  std::vector<std::int64_t> keys_;
  Floats scores_;
};

}  // namespace

std::string FlashModel::text() const {
  return fmt::format(
      "tile {}, splits {}, backwards {}, normalise_first {}, rounded_denominator {}, truncating {}, "
      "scale_q_first {}, tanh_by_exp {}, bias {}, cubic_exp {}",
      tile, splits, backwards, normalise_first, rounded_denominator, truncating, scale_q_first, tanh_by_exp,
      bias, cubic_exp);
}

void FlashModel::run(Call& call) const {
  for (const RowRange& range : call.rows) {
    Request& request = call.requests[range.request];
    for (std::int64_t row = range.begin; row < range.end; ++row) {
      for (int head = 0; head < call.semantics.heads.q; ++head) {
        const RowModel model(*this, call.semantics, request, row, head);
        const Partial result = model.result();
        for (int c = 0; c < std::ssize(result.out); ++c)
          request.out.set(row, head, c, model.narrowed(result.out[c]));
        request.lse.set(row, head, 0, result.lse);
      }
    }
  }
}

}  // namespace attnfuzz::oracle::test
