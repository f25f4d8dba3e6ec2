// The source of every decision that a generator makes.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

#include "support/mix_bits.hpp"

namespace attnfuzz {

struct Call;

/// `tiny` suits a fuzzer. `large` passes the limits of 8-bit and 16-bit integers and of grids.
enum class Size { tiny, small, medium, large };

/// Backed by RapidCheck's random numbers or by a fuzzer's bytes. A choice of 0 is always the simplest.
///
/// Draw once per statement: compilers evaluate the parts of an expression in different orders, and one seed
/// must give the same cases everywhere. For the same reason, generators use no function of <cmath> that may
/// round.
class Choices {
 public:
  virtual ~Choices() = default;

  /// From 0 to bound - 1. The bound is at least 1.
  virtual std::uint64_t below(std::uint64_t bound) = 0;

  /// For a subject that compiles: the call whose type, heads, options and layouts the calls drawn keep.
  const Call* model = nullptr;
  /// For a large call: which count passes a limit, taken modulo their number. Unset, that is drawn too.
  std::optional<std::int64_t> extreme;

  /// Large calls are too few for chance to cross each with each option. So most take every option that
  /// depends on a position or a head, and leave the splits to the subject.
  bool forces_options() const { return extreme && *extreme % 3 != 0; }

  /// Both ends included; `low` if there is nothing above it.
  int between(int low, int high) {
    return high <= low
               ? low
               : static_cast<int>(low + static_cast<std::int64_t>(below(std::int64_t{high} - low + 1)));
  }

  bool one_in(int n) { return between(1, n) == n; }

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

/// A fast stream of choices grown from one, for long lists that would otherwise use up a fuzzer's bytes.
class DerivedChoices final : public Choices {
 public:
  explicit DerivedChoices(Choices& parent) : state_(parent.below(std::uint64_t{1} << 16U)) {}
  std::uint64_t below(std::uint64_t bound) override { return mix_bits(state_ += kGoldenStep) % bound; }

 private:
  std::uint64_t state_;
};

}  // namespace attnfuzz
