#include "oracle/attention/exercised.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "oracle/attention/cpu/blocked.hpp"
#include "oracle/attention/evaluate.hpp"

namespace attnfuzz::oracle {
namespace {

/// The number of tries for a feature lies between these. A larger problem gets more, as it costs more anyway.
constexpr std::int64_t kFewestTries = 3;
constexpr std::int64_t kMostTries = 16;
constexpr std::int64_t kRowsPerTry = 16;

/// A change of scores shows best among about this many keys. With many more, it averages out.
constexpr double kMostSensitiveKeys = 8;

struct Candidate {
  double chance = 0;
  std::int64_t request = 0;
  std::int64_t row = 0;
};

Semantics without(Feature feature, Semantics semantics) {
  turn_off(semantics.options, feature);
  if (feature == Feature::tree) semantics.options.causal = true;
  return semantics;
}

RequestInputs without(Feature feature, RequestInputs request, const RequestInputs& first) {
  if (feature == Feature::alibi) request.slopes = {};
  if (feature == Feature::alibi_per_request) request.slopes = first.slopes;
  if (feature == Feature::tree) request.bias = {};
  if (feature == Feature::descale) request.descales = {};
  return request;
}

/// Counts the keys that the dense mask does not hide, in the first head.
std::int64_t unmasked(const RequestInputs& request, std::int64_t row, const KeyRange& keys) {
  constexpr float kMasked = -100;
  if (request.bias.data == nullptr) return keys.size();
  std::int64_t count = 0;
  for (std::int64_t key = keys.begin; key < keys.end; ++key)
    count += request.bias.at(row, 0, key) > kMasked ? 1 : 0;
  return count;
}

/// The share of the keys in either range that are not in both.
double mask_change(const RequestInputs& request, std::int64_t row, const KeyRange& a, const KeyRange& b) {
  const std::int64_t begin = std::max(a.begin, b.begin);
  const std::int64_t both = unmasked(request, row, {begin, std::max(begin, std::min(a.end, b.end))});
  const std::int64_t either = unmasked(request, row, a) + unmasked(request, row, b) - both;
  return either == 0 ? 0 : static_cast<double>(either - both) / static_cast<double>(either);
}

bool differ(std::span<const Element> a, std::span<const Element> b) {
  for (std::size_t c = 0; c < a.size(); ++c) {
    if (std::abs(a[c].value - b[c].value) > a[c].bound + b[c].bound) return true;
  }
  return false;
}

/// Computes one row on the GPU, as if every query head read `kv_head`.
std::vector<Element> row_on_gpu(const Semantics& semantics, RequestInputs request, const RowId& id,
                                int kv_head) {
  for (TensorView* view : {&request.k, &request.v}) {
    view->data = view->address(0, kv_head, 0);
    view->head_stride = 0;
  }
  const RowRange row{0, id.row, id.row + 1};
  std::vector<Element> out;
  evaluate({semantics, {&request, 1}, {&row, 1}}, {Precision::gpu}, [&](std::span<const RowAnswer> answers) {
    for (const RowAnswer& answer : answers) {
      if (answer.id.head == id.head) out.assign(answer.out.begin(), answer.out.end());
    }
  });
  return out;
}

class FeatureSearch {
 public:
  FeatureSearch(const Problem& problem, bool on_gpu)
      : problem_(problem), heads_(problem.semantics.heads), on_gpu_(on_gpu) {
    std::int64_t rows = 0;
    for (const RowRange& range : problem.rows) rows += (range.end - range.begin) * heads_.q;
    tries_ = std::clamp(rows / kRowsPerTry, kFewestTries, kMostTries);
  }

  bool finds(Feature feature) {
    const Semantics other = without(feature, problem_.semantics);
    if (!in_use(feature, other.options)) return false;
    const std::vector<Candidate> candidates = best_rows(feature, other.options);
    const std::int64_t count = std::ssize(candidates);
    for (std::int64_t attempt = 0; attempt < std::min(tries_, count * heads_.q); ++attempt) {
      const Candidate& candidate = candidates[attempt % count];
      const std::int64_t head = (best_head(feature, candidate.request) + attempt / count) % heads_.q;
      if (shows(feature, other, {candidate.request, candidate.row, static_cast<int>(head)})) return true;
    }
    return false;
  }

 private:
  bool in_use(Feature feature, const Options& other) const {
    if (feature == Feature::gqa) return heads_.group() > 1;
    if (feature == Feature::tree)
      return !problem_.requests.empty() && problem_.requests.front().bias.data != nullptr;
    if (feature == Feature::descale)
      return !problem_.requests.empty() && !problem_.requests.front().descales.empty();
    if (feature == Feature::alibi || feature == Feature::alibi_per_request) {
      return std::any_of(problem_.requests.begin(), problem_.requests.end(),
                         [](const RequestInputs& request) { return !request.slopes.empty(); });
    }
    return other != problem_.semantics.options;
  }

  /// Estimates how likely a row is to show the feature, or returns 0 if it cannot.
  double chance(Feature feature, const Options& other, const RequestInputs& request, std::int64_t row) const {
    const Options& options = problem_.semantics.options;
    const KeyRange keys = visible(options, request, row);
    const auto count = static_cast<double>(unmasked(request, row, keys));
    const bool competing = count >= (options.sinks.empty() ? 2 : 1);
    const double sensitivity =
        competing ? std::sqrt(std::min(count / kMostSensitiveKeys, kMostSensitiveKeys / count)) : 0;
    const double changed = mask_change(request, row, keys, visible(other, request, row));
    switch (feature) {
      case Feature::causal:
      case Feature::chunk:
      case Feature::window: return changed;
      case Feature::tree:
        return 1 - count / std::max(static_cast<double>(visible(other, request, row).size()), 1.0);
      case Feature::top_left: {
        const bool positional = !request.slopes.empty() || options.temperature_len > 0;
        return changed + (positional && request.q_len != request.kv_len ? sensitivity : 0);
      }
      case Feature::temperature:
        return sensitivity * (temperature_factor(options, position(options, request, row)) - 1);
      case Feature::alibi_per_request: {
        const std::span<const float> first = problem_.requests.front().slopes;
        return std::equal(first.begin(), first.end(), request.slopes.begin(), request.slopes.end())
                   ? 0
                   : sensitivity;
      }
      case Feature::sinks:
      case Feature::descale:
      case Feature::gqa: return count == 0 ? 0 : 1 / count;
      default: return changed + sensitivity;
    }
  }

  /// Picks the rows with the best chance, among the ends of each range and a few rows between them.
  std::vector<Candidate> best_rows(Feature feature, const Options& other) const {
    std::vector<Candidate> best;
    for (const RowRange& range : problem_.rows) {
      const std::int64_t count = std::min(range.end - range.begin, tries_ + 1);
      for (std::int64_t n = 0; n < count; ++n) {
        const std::int64_t row =
            range.begin + n * (range.end - 1 - range.begin) / std::max<std::int64_t>(count - 1, 1);
        const double value = chance(feature, other, problem_.requests[range.request], row);
        if (!(value > (std::ssize(best) < tries_ ? 0 : best.back().chance))) continue;
        const auto worse = [&](const Candidate& candidate) { return candidate.chance < value; };
        best.insert(std::find_if(best.begin(), best.end(), worse), {value, range.request, row});
        if (std::ssize(best) > tries_) best.pop_back();
      }
    }
    return best;
  }

  int best_head(Feature feature, std::int64_t request) const {
    const auto slope = [&](std::int64_t of, int head) {
      const std::span<const float> slopes = problem_.requests[of].slopes;
      return slopes.empty() ? 0 : slopes[head];
    };
    const auto strength = [&](int head) {
      switch (feature) {
        case Feature::sinks: return problem_.semantics.options.sinks[head];
        case Feature::alibi: return std::abs(slope(request, head));
        case Feature::alibi_per_request: return std::abs(slope(request, head) - slope(0, head));
        case Feature::gqa: return head % heads_.kv != head / heads_.group() ? 1.0F : 0.0F;
        // A steep slope leaves few keys for anything else to act on.
        default: return -std::abs(slope(request, head));
      }
    };
    int best = 0;
    for (int head = 1; head < heads_.q; ++head) {
      if (strength(head) > strength(best)) best = head;
    }
    return best;
  }

  bool shows(Feature feature, const Semantics& other, const RowId& id) {
    const RequestInputs& request = problem_.requests[id.request];
    const KeyRange keys =
        hull(visible(problem_.semantics.options, request, id.row), visible(other.options, request, id.row));
    const int kv_head = id.head / heads_.group();
    const auto solve = [&](const Semantics& semantics, const RequestInputs& inputs, int from_head) {
      if (on_gpu_) return row_on_gpu(semantics, inputs, id, from_head);
      const auto out = solver_.solve(semantics, inputs, cached(id.request, from_head, keys), {&id, 1})[0].out;
      return std::vector<Element>(out.begin(), out.end());
    };
    const std::vector<Element> with = solve(problem_.semantics, request, kv_head);
    if (feature == Feature::gqa && heads_.kv == 1) return std::ranges::any_of(with, &Element::judged);
    return differ(with, solve(other, without(feature, request, problem_.requests.front()),
                              feature == Feature::gqa ? id.head % heads_.kv : kv_head));
  }

  const KeyCache& cached(std::int64_t request, int kv_head, const KeyRange& keys) {
    if (request != cached_request_ || kv_head != cached_head_ || keys.begin < cached_keys_.begin ||
        keys.end > cached_keys_.end) {
      cache_.load(heads_, problem_.requests[request], kv_head, keys);
      cached_request_ = request;
      cached_head_ = kv_head;
      cached_keys_ = keys;
    }
    return cache_;
  }

  const Problem& problem_;
  const Heads& heads_;
  bool on_gpu_;
  std::int64_t tries_ = 0;
  KeyCache cache_;
  std::int64_t cached_request_ = -1;
  int cached_head_ = 0;
  KeyRange cached_keys_;
  BlockSolver solver_;
};

}  // namespace

Features exercised(const Problem& problem, Features wanted, bool on_gpu) {
  FeatureSearch search(problem, on_gpu);
  Features found;
  for (const Feature feature : (kMathFeatures & wanted).members()) found.set(feature, search.finds(feature));
  return found;
}

}  // namespace attnfuzz::oracle
