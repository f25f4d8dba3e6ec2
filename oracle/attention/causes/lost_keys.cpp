#include "oracle/attention/causes/lost_keys.hpp"

#include <algorithm>

#include "oracle/attention/cpu/key_cache.hpp"

namespace attnfuzz::oracle {
namespace {

// If an output `got` lacks a run of keys, then exact - got is the sum of p · (v - got) over that run. This
// searches for the run that leaves the smallest remainder. Runs are indexed among the row's visible keys.
class RunSearch {
 public:
  RunSearch(const RowUnderTest& row, std::span<const double> got)
      : row_(row),
        got_(got),
        keys_(model_of(row, Correlation::ignored).keys),
        v_(got.size()),
        error_(got.size()) {
    for (std::int64_t n = 0; n < std::ssize(keys_); ++n) add(n, 1, error_);
    std::erase_if(keys_, [](const KeyErrors& key) { return key.key == KeyErrors::kSink; });
  }

  KeyRange best() {
    KeyRange run = first_guess();
    for (int round = 0; round < 2 && !run.empty(); ++round) {
      run.end = best_end(run.begin, 1) + 1;
      run.begin = best_end(run.end - 1, -1);
    }
    return run.empty() ? run : KeyRange{keys_[run.begin].key, keys_[run.end - 1].key + 1};
  }

 private:
  /// Adds `sign` times a key's term to `sum`, and returns the squared length of the result.
  double add(std::int64_t n, double sign, std::vector<double>& sum) {
    std::ranges::fill(v_, 0.0F);
    if (keys_[n].key != KeyErrors::kSink) read_vector(row_.request.v, keys_[n].key, row_.rule.kv_head, v_);
    double length = 0;
    for (std::size_t c = 0; c < sum.size(); ++c) {
      sum[c] += sign * keys_[n].weight * (v_[c] * row_.rule.descale.v - got_[c]);
      length += sum[c] * sum[c];
    }
    return length;
  }

  /// Assumes that the keys' terms are orthogonal, so that each reduces the squared remainder independently,
  /// and finds the run with the largest total reduction.
  KeyRange first_guess() {
    double whole = 0;
    for (const double element : error_) whole += element * element;
    KeyRange best;
    double most = 0;
    double gain = 0;
    std::vector<double> remainder;
    for (std::int64_t n = 0, begin = 0; n < std::ssize(keys_); ++n) {
      if (gain <= 0) std::tie(gain, begin) = std::pair(0.0, n);
      remainder = error_;
      gain += whole - add(n, -1, remainder);
      if (gain > most) std::tie(most, best) = std::pair(gain, KeyRange{begin, n + 1});
    }
    return best;
  }

  /// Grows a run from key `from` in `direction`, and returns the end key that leaves the smallest remainder.
  std::int64_t best_end(std::int64_t from, int direction) {
    std::vector<double> remainder = error_;
    std::pair best{kInfinity, from};
    for (std::int64_t n = from; n >= 0 && n < std::ssize(keys_); n += direction)
      best = std::min(best, {add(n, -1, remainder), n});
    return best.second;
  }

  const RowUnderTest& row_;
  std::span<const double> got_;
  std::vector<KeyErrors> keys_;
  std::vector<float> v_;
  std::vector<double> error_;
};

}  // namespace

KeyRange likeliest_lost_keys(const RowUnderTest& row, std::span<const double> got) {
  return RunSearch(row, got).best();
}

}  // namespace attnfuzz::oracle
