// A plain model of attention that makes the mistakes it is told to. It shares nothing with
// oracle/attention/causes.
#pragma once

#include <map>
#include <string>

#include "oracle/attention/explain.hpp"
#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {

/// By the names that explanations use, each with its number as they report it, or 0.
using Mistakes = std::map<std::string, double>;

/// Changes the score of one key. Minus infinity hides it.
using Meddling = std::function<double(const RowId& id, std::int64_t key, double score)>;

/// Writes all outputs. Under "other_keys" each request reads the K and V of `other`'s.
void misread(Call& call, const Mistakes& mistakes, const Call* other = nullptr, const Meddling& meddle = {});

Explanation explain(const Call& call, const Call* other = nullptr);

/// Whether `cause` has the model write exactly what it wrote: a mask shifted past all keys is no mask.
bool is_same_function(const Call& planted, const Call& other, const Cause& cause, const Mistakes& truth);

std::string text_of(const Explanation& explanation);

}  // namespace attnfuzz::oracle::test
