// The source of every decision that a generator makes.
#pragma once

#include <any>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

#include "problem/feature.hpp"
#include "support/mix_bits.hpp"

namespace attnfuzz {

struct Call;

/// The sizes of random calls. `tiny` suits a fuzzer. Large calls have generators of their own.
enum class Size { tiny, small, medium };

/// Choices come from RapidCheck or from a fuzzer's bytes. A choice of 0 is always the simplest.
///
/// Draw once per statement: compilers evaluate the parts of an expression in different orders, and one seed
/// must give the same cases everywhere. So generators also use no <cmath> function that rounds.
class Choices {
 public:
  virtual ~Choices() = default;

  /// Returns a number from 0 to bound - 1. The bound is at least 1.
  virtual std::uint64_t below(std::uint64_t bound) = 0;

  /// For a subject that compiles, new calls keep this call's type, heads, options and layouts.
  const Call* model = nullptr;
  /// This does the same for any other operation, in a type of its own.
  std::any configuration;
  /// Generators use these features wherever the contract has them, instead of leaving it to chance.
  Features forced;

  /// Both ends are included. Returns `low` if `high` is not above it.
  int between(int low, int high) {
    return high <= low
               ? low
               : static_cast<int>(low + static_cast<std::int64_t>(below(std::int64_t{high} - low + 1)));
  }

  bool one_in(int n) { return between(1, n) == n; }

  /// Whether a call uses a feature that one in `n` calls have by chance.
  bool uses(Feature feature, int n) { return one_in(n) || forced.has(feature); }
  /// The same for a feature that one in `n` calls lack by chance.
  bool mostly_uses(Feature feature, int n) { return !one_in(n) || forced.has(feature); }

  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[below(options.size())];
  }

  template <class List>
  const typename List::value_type& pick(const List& options) {
    return options[below(options.size())];
  }

  template <class T>
  void shuffle(std::vector<T>& items) {
    for (std::size_t i = 0; i + 1 < items.size(); ++i)
      std::swap(items[i], items[i + below(items.size() - i)]);
  }
};

/// A stream of choices seeded by a single choice, for long lists that would use up a fuzzer's bytes.
class DerivedChoices final : public Choices {
 public:
  explicit DerivedChoices(Choices& parent) : state_(parent.below(std::uint64_t{1} << 16U)) {}
  std::uint64_t below(std::uint64_t bound) override { return mix_bits(state_ += kGoldenStep) % bound; }

 private:
  std::uint64_t state_;
};

}  // namespace attnfuzz
