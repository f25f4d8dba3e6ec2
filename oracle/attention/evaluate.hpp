#pragma once

#include <functional>
#include <span>

#include "oracle/answer.hpp"
#include "oracle/attention/inputs.hpp"

namespace attnfuzz::oracle {

/// Receives a block of answers, which are valid only until it returns.
using Consumer = std::function<void(std::span<const RowAnswer>)>;

/// Streams the value and bound of every element of the wanted rows, each row and head once. Blocks come in no
/// fixed order and, with several threads, at the same time. The numbers do not depend on the thread count.
void evaluate(const Problem& problem, const Method& method, const Consumer& consume);

}  // namespace attnfuzz::oracle
