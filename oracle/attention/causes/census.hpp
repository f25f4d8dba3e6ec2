// Finds which keys a row reads in place of which others.
//
// In a census, all scores are equal and each column of V is zero at all keys but one, where its value depends
// on the request, the head and the position. So each column of the output says how often that position was
// read, and from whose V.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "oracle/answer.hpp"
#include "oracle/attention/explain.hpp"

namespace attnfuzz::oracle {

struct Substitution {
  RowId row;
  std::vector<std::int64_t> missed;  ///< Its own keys that the row never reads.
  // It reads these keys of this request and KV head instead, or more often than it should.
  std::int64_t request = 0;
  int kv_head = 0;
  std::vector<std::int64_t> instead;
  std::string text;
};

/// Examines the first row that is wrong in a census. Returns nothing unless some keys replace others in it.
std::optional<Substitution> find_substitution(std::span<const Evidence> censuses);

}  // namespace attnfuzz::oracle
