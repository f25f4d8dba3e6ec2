// The rotation that an appending call applies to Q and to its new keys. The tables are part of the case
// format. docs/reference/kv-cache.md describes them.
#pragma once

#include <cstdint>

#include "problem/tensor/dtype.hpp"

namespace attnfuzz {

/// With `quarter_turns`, every rotation is exact in any arithmetic, so the bound needs no term for it.
enum class Angles { quarter_turns, any };
constexpr auto names(Angles) { return std::array{"quarter_turns", "any"}; }

struct Rotary {
  int size = 0;              ///< Only this many leading columns are rotated.
  bool interleaved = false;  ///< Pair c is the columns 2c and 2c + 1, instead of c and c + size / 2.
  Angles angles = Angles::quarter_turns;

  std::pair<int, int> columns_of(int pair) const {
    return interleaved ? std::pair(2 * pair, 2 * pair + 1) : std::pair(pair, pair + size / 2);
  }
  bool operator==(const Rotary&) const = default;
};

struct Turn2d {
  float cos = 1;
  float sin = 0;
};

/// One entry of the tables, as `dtype` holds it. The angles are random, so only the tables can tell them.
Turn2d table_entry(const Rotary& rotary, Dtype dtype, std::int64_t position, int pair);

/// Rotates a row in fp64, and rounds it to fp32. `direction` is 1, or -1 to turn it back.
void rotate_row(const Rotary& rotary, Dtype dtype, std::int64_t position, int direction,
                std::span<float> row);

class Members;
void members(Members& m, Rotary& rotary);

}  // namespace attnfuzz
