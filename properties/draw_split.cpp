#include "properties/draw_split.hpp"

#include <algorithm>

namespace attnfuzz {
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

void draw_requests(Choices& choices, int count, SplitCase& c) {
  const int usual = c.threshold + 1 - choices.between(1, c.threshold);
  const bool mostly_usual = choices.one_in(2);
  for (int i = 0; i < count; ++i) {
    const int scheduled = draw_scheduled(choices, c.threshold, usual, mostly_usual);
    c.requests.push_back(draw_request(choices, scheduled, c.reorder));
  }
}

/// As for a graph that was captured with a larger batch.
void draw_padding(Choices& choices, SplitCase& c) {
  if (!choices.one_in(4)) return;
  const int requests = choices.between(0, 3);
  const int q_len = c.requests.empty() ? 1 : c.requests[0].scheduled;
  for (int i = 0; i < requests; ++i) c.requests.push_back(draw_request(choices, 0, c.reorder));
  c.padding_tokens = choices.pick({requests * q_len, 0, 1, 7});
}

void draw_cuts(Choices& choices, SplitCase& c) {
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

}  // namespace

SplitCase draw_split(Choices& choices) {
  SplitCase c;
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

}  // namespace attnfuzz
