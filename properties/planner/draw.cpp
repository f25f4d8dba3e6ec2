#include "properties/planner/draw.hpp"

#include <algorithm>

namespace attnfuzz::planner {
namespace {

constexpr int kMostDrawnSingly = 12;

int draw_threshold(Choices& choices) {
  if (choices.one_in(8)) return choices.pick({8, 17, 128, 512, 65536});
  return choices.between(1, 5);
}

int draw_count(Choices& choices) {
  if (choices.one_in(64)) return choices.pick({0, 0, 33, 70, 257});
  const int most = choices.pick({3, 6, kMostDrawnSingly});
  return choices.between(1, most);
}

/// `usual` is the length of the batch's speculative decodes.
int draw_scheduled(Choices& choices, int threshold, int usual, bool mostly_usual) {
  if (mostly_usual && !choices.one_in(5)) return usual;
  switch (choices.below(8)) {
    case 0: return 1;
    case 1: return usual;
    case 2: return threshold;
    case 3: return threshold + 1;
    case 4: return 0;
    case 5: return choices.between(1, threshold);
    case 6: return threshold + choices.between(1, 9);
    default: return choices.pick({threshold - 1, usual + 1, 2 * threshold, 300, 70000});
  }
}

SplitRequest draw_request(Choices& choices, int scheduled, bool reorder) {
  const int context = choices.pick({1, 2, 16, 100, 70000});
  const int computed = scheduled == 0 && reorder ? 0 : context;
  switch (choices.below(8)) {
    case 0:
    case 1: return {scheduled, computed, computed};
    case 2: return {scheduled, computed, (computed + 1) / 2};
    case 3: return {scheduled, 0, scheduled};
    case 4: return {scheduled, computed, computed + scheduled};
    case 5: return {scheduled, computed, computed + 1};
    case 6: return {scheduled, computed, computed + scheduled + 1};
    default: return {scheduled, 0, scheduled + 1};
  }
}

void draw_requests(Choices& choices, int count, Case& c) {
  const int usual = c.threshold + 1 - choices.between(1, c.threshold);
  const bool mostly_usual = choices.one_in(2);
  for (int i = 0; i < count; ++i) {
    const int scheduled = draw_scheduled(choices, c.threshold, usual, mostly_usual);
    c.requests.push_back(draw_request(choices, scheduled, c.reorder));
  }
}

/// Pads the batch, as an engine does for a graph that was captured with a larger one.
void draw_padding(Choices& choices, Case& c) {
  if (!choices.one_in(4)) return;
  const int requests = choices.between(0, 3);
  const int q_len = c.requests.empty() ? 1 : c.requests[0].scheduled;
  for (int i = 0; i < requests; ++i) c.requests.push_back(draw_request(choices, 0, c.reorder));
  c.padding_tokens = choices.pick({requests * q_len, 0, 1, 7});
}

void draw_cuts(Choices& choices, Case& c) {
  const int tokens = static_cast<int>(c.real_tokens()) + c.padding_tokens;
  for (int left = choices.pick({0, 0, 1, 1, 2, 5}); left > 0; --left) {
    const int requests = choices.between(0, static_cast<int>(c.requests.size()));
    int cut = choices.pick({0, 1, -1});
    for (int i = 0; i < requests; ++i) cut += c.requests[i].scheduled;
    if (choices.one_in(3)) cut = choices.between(1, tokens - 1);
    if (cut > 0 && cut < tokens) c.cuts.push_back(cut);
  }
  std::ranges::sort(c.cuts);
  c.cuts.erase(std::ranges::unique(c.cuts).begin(), c.cuts.end());
}

/// Longer lists are shrunk by whole ranges first, so that the candidates of a huge case fit in memory.
constexpr std::size_t kMostEditedSingly = 64;
constexpr std::size_t kMostCopiedItems = std::size_t{1} << 23;

/// Returns smaller values, down to `least`, with the smallest first.
std::vector<int> below(int value, int least) {
  std::vector<int> values;
  for (const int smaller : {least, least + 1, least + 2, value / 2, value - value / 8, value - 1}) {
    if (smaller >= least && smaller < value && (values.empty() || smaller > values.back()))
      values.push_back(smaller);
  }
  return values;
}

class Candidates {
 public:
  explicit Candidates(const Case& c) : original_(c) {}

  /// Cuts that the edit leaves past the end are dropped.
  template <class Edit>
  void add(Edit edit) {
    if (cases_.size() * (original_.requests.size() + original_.cuts.size()) > kMostCopiedItems) return;
    Case c = original_;
    edit(c);
    const std::int64_t tokens = c.real_tokens() + c.padding_tokens;
    std::erase_if(c.cuts, [&](int cut) { return cut >= tokens; });
    if (c != original_ && is_valid(c)) cases_.push_back(std::move(c));
  }

  /// Tries dropping the whole list, then each half, then each quarter, and so on.
  template <class Drop>
  void drop_stretches(std::size_t size, Drop drop) {
    for (std::size_t length = size; length > 0; length /= 2) {
      // Each candidate is a whole copy, so a long list is cut only near its start and at its end.
      const std::size_t limit = size > kMostEditedSingly ? std::min(size, 2 * length) : size;
      if (limit < size) add([&](Case& c) { drop(c, size - length, size); });
      for (std::size_t begin = 0; begin < limit; begin += length)
        add([&](Case& c) { drop(c, begin, std::min(begin + length, size)); });
    }
  }

  std::vector<Case> take() { return std::move(cases_); }

 private:
  const Case& original_;
  std::vector<Case> cases_;
};

/// Shifts the cuts for the removal of some tokens, so that each cut stays at the same token.
void close_up_cuts(Case& c, int first, int tokens) {
  for (int& cut : c.cuts) cut -= std::clamp(cut - first, 0, tokens);
  std::erase(c.cuts, 0);
  c.cuts.erase(std::ranges::unique(c.cuts).begin(), c.cuts.end());
}

int tokens_before(const Case& c, std::size_t request) {
  int tokens = 0;
  for (std::size_t i = 0; i < request; ++i) tokens += c.requests[i].scheduled;
  return tokens;
}

void drop_requests(Case& c, std::size_t begin, std::size_t end) {
  close_up_cuts(c, tokens_before(c, begin), tokens_before(c, end) - tokens_before(c, begin));
  c.requests.erase(c.requests.begin() + begin, c.requests.begin() + end);
}

/// Lengths at the threshold stay at it, equal ones stay equal, and those past it stay past it.
void lower_threshold(Case& c, int threshold) {
  for (SplitRequest& r : c.requests)
    r.scheduled = r.scheduled > c.threshold ? threshold + 1 : std::min(r.scheduled, threshold);
  c.threshold = threshold;
}

void simplify_request(Candidates& candidates, const SplitRequest& r, std::size_t i) {
  for (const int value : below(r.scheduled, 0)) {
    candidates.add([&](Case& c) {
      close_up_cuts(c, tokens_before(c, i) + value, r.scheduled - value);
      c.requests[i].scheduled = value;
    });
  }
  for (const int value : below(r.computed, 0)) {
    // Prompt and context shrink together, so that the request stays in its prompt or out of it.
    const int prompt = r.computed < r.prompt ? value + 1 : std::min(r.prompt, value);
    candidates.add([&](Case& c) { c.requests[i] = {r.scheduled, value, prompt}; });
  }
  for (const int value : below(r.prompt, 0)) candidates.add([&](Case& c) { c.requests[i].prompt = value; });
}

}  // namespace

Case draw_split(Choices& choices) {
  Case c;
  c.threshold = draw_threshold(choices);
  c.uniform = choices.one_in(2);
  c.short_extends_as_decodes = !choices.one_in(3);
  c.reorder = choices.one_in(2);
  const int count = draw_count(choices);
  if (count <= kMostDrawnSingly) {
    draw_requests(choices, count, c);
  } else {
    DerivedChoices derived(choices);
    draw_requests(derived, count, c);
  }
  draw_padding(choices, c);
  draw_cuts(choices, c);
  return c;
}

std::vector<Case> simpler_cases(const Case& c, const Contract& /*contract*/) {
  Candidates candidates(c);
  candidates.drop_stretches(c.requests.size(), drop_requests);
  candidates.drop_stretches(c.cuts.size(), [](Case& s, std::size_t begin, std::size_t end) {
    s.cuts.erase(s.cuts.begin() + begin, s.cuts.begin() + end);
  });
  candidates.add([](Case& s) { s.reorder = false; });
  candidates.add([](Case& s) { s.uniform = false; });
  candidates.add([](Case& s) { s.short_extends_as_decodes = true; });
  for (const int value : below(c.padding_tokens, 0))
    candidates.add([&](Case& s) { s.padding_tokens = value; });
  for (const int value : below(c.threshold, 1)) {
    candidates.add([&](Case& s) { lower_threshold(s, value); });
    candidates.add([&](Case& s) { s.threshold = value; });
  }
  for (std::size_t i = 0; i < std::min(c.cuts.size(), kMostEditedSingly); ++i) {
    for (const int value : below(c.cuts[i], 1)) candidates.add([&](Case& s) { s.cuts[i] = value; });
  }
  for (std::size_t i = 0; i < (c.requests.size() > kMostEditedSingly ? 2 : c.requests.size()); ++i)
    simplify_request(candidates, c.requests[i], i);
  return candidates.take();
}

}  // namespace attnfuzz::planner
