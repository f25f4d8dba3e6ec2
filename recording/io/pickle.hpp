// Python's pickle format, read as data. A pickle is a program for a stack machine, and Python calls the
// functions that it names. This reader only records that a call was asked for, so no code from a file runs.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "recording/io/bytes.hpp"

namespace attnfuzz::recording {

/// One value of a pickle. Values can be shared, and can contain themselves.
struct Pickled {
  enum class Kind {
    none,
    boolean,
    integer,
    real,
    text,
    bytes,
    sequence,    ///< A tuple, a list or a set.
    dict,        ///< `items` holds keys and values in turn.
    global,      ///< A class or a function, of which `items` holds the module and the name.
    call,        ///< What Python would get by calling `callee` with `arguments`.
    persistent,  ///< A reference to data outside the pickle, which `arguments` identifies.
  };

  Kind kind = Kind::none;
  double number = 0;  ///< Integers past 2^53 are rounded.
  Bytes data;
  std::vector<Pickled*> items;
  // The members below describe a call. Its `items` are the keys and values that were then set on its result.
  const Pickled* callee = nullptr;
  const Pickled* arguments = nullptr;
  const Pickled* state = nullptr;
  bool has_appended_items = false;

  /// Returns "module.name" for a global or for a call of one, and an empty string for anything else.
  std::string name() const;

  // These throw an Error if the value is of another kind.
  const Pickled& at(std::size_t index) const;
  const Pickled& argument(std::size_t index) const;
  std::int64_t integer() const;
  std::vector<std::int64_t> integers() const;
  std::string_view text() const;
};

/// Whether the bytes start as a pickle of protocol 2 or later does.
bool is_pickle(std::string_view start);

/// Reads pickles that are stored one after another. The values live as long as the reader.
class PickleReader {
 public:
  /// This limit applies to all the pickles together. A tensor takes about 30 instructions.
  static constexpr std::int64_t kMostInstructions = 1 << 22;

  explicit PickleReader(Bytes bytes) : rest_(std::move(bytes)) {}

  /// Throws an Error if the next pickle is damaged or past the limit.
  const Pickled& next();

  /// Returns the bytes that follow the pickles read so far.
  const Bytes& rest() const { return rest_; }
  const std::deque<Pickled>& values() const { return values_; }

 private:
  class Machine;

  Bytes rest_;
  std::deque<Pickled> values_;
  std::int64_t instructions_ = 0;
};

}  // namespace attnfuzz::recording
