#include "recording/attention/side.hpp"

#include <cmath>

#include "problem/attention/validate.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {

Counts counts_of(const Array& array) {
  if (array.squeezed().rank() > 1) throw Error(array.title() + " must be a list");
  Counts counts;
  for (const double value : array.values(limits::kRequests + 1)) {
    if (!(value >= 0 && value < 0x1p40) || value != std::floor(value))
      reject("{}[{}] is {}, which is not a valid length", array.name, counts.size(), value);
    counts.push_back(static_cast<std::int64_t>(value));
  }
  return counts;
}

Places between_offsets(const Array& array) {
  const Counts starts = counts_of(array);
  if (starts.empty() || starts.front() != 0) {
    throw Error(array.name +
                " must start with 0 and have one more entry than there are requests; to give lengths "
                "instead, use --q-lens and --kv-lens");
  }
  Places places;
  for (std::size_t i = 1; i < starts.size(); ++i) {
    if (starts[i] < starts[i - 1])
      reject("{} falls from {} to {} at entry {}", array.name, starts[i - 1], starts[i], i);
    places.push_back({.len = starts[i] - starts[i - 1], .start = starts[i - 1]});
  }
  return places;
}

Places end_to_end(const Counts& lengths) {
  Places places;
  std::int64_t start = 0;
  for (const std::int64_t len : lengths) {
    places.push_back({.len = len, .start = start});
    start += len;
  }
  return places;
}

void check_batch(std::int64_t has, const std::string& name, std::int64_t wanted, const std::string& other) {
  if (has != wanted)
    reject("{} is for {}, but {} is for {}", name, counted(has, "request"), other, with_commas(wanted));
}

std::optional<Places> Side::stated() const {
  if (lengths == nullptr) return offsets == nullptr ? std::nullopt : std::optional(between_offsets(*offsets));
  const Counts used = counts_of(*lengths);
  if (offsets == nullptr) return end_to_end(used);
  Places places = between_offsets(*offsets);
  check_batch(std::ssize(used), lengths->name, std::ssize(places), offsets->name);
  for (std::size_t i = 0; i < places.size(); ++i) places[i].len = used[i];
  return places;
}

std::optional<Places> Side::places() const {
  std::optional<Places> places = stated();
  if (grid.is_dense() && !places) places = Places(grid.outer.size, {.len = grid.token.size});
  // A batch of one may hold packed requests.
  if (grid.is_dense() && grid.outer.size != 1) {
    check_batch(std::ssize(*places), origin(), grid.outer.size, grid.array.title());
    for (std::int64_t b = 0; b < grid.outer.size; ++b) (*places)[b] = {.len = (*places)[b].len, .outer = b};
  }
  for (std::size_t b = 0; places && b < places->size(); ++b) {
    const std::int64_t end = (*places)[b].start + (*places)[b].len;
    if (end <= grid.token.size) continue;
    reject("according to {}, request {} ends at token {}, but {} has only {}", origin(), b, with_commas(end),
           grid.array.title(), with_commas(grid.token.size));
  }
  return places;
}

}  // namespace attnfuzz::recording
