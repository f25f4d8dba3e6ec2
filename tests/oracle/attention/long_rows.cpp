#include "tests/oracle/attention/long_rows.hpp"

#include <fmt/core.h>

#include <cmath>

namespace attnfuzz::oracle::test {
namespace {

enum class Tokens { distinct, few, runs, low_rank };
constexpr auto names(Tokens) { return std::array{"distinct", "few", "runs", "low_rank"}; }

enum class Link { unrelated, v_is_k, offset, halves, sign_of_score };
constexpr auto names(Link) { return std::array{"unrelated", "v_is_k", "offset", "halves", "sign_of_score"}; }

/// Two vectors for each key, one for K and one for V.
std::vector<std::vector<double>> draw_tokens(Random& random, Tokens kind, int keys, int size) {
  const int vocabulary = kind == Tokens::distinct ? keys : one_of(random, {2, 3, 20});
  std::vector<std::vector<double>> words(vocabulary, std::vector<double>(2L * size));
  for (auto& word : words) {
    for (double& element : word) element = random.normal();
  }
  if (kind == Tokens::distinct) return words;
  std::vector<std::vector<double>> tokens;
  for (int key = 0; key < keys; ++key) {
    tokens.push_back(words[kind == Tokens::runs ? key * vocabulary / keys : random.below(vocabulary)]);
    if (kind != Tokens::low_rank) continue;
    const double a = random.normal();
    const double b = random.normal();
    for (int c = 0; c < 2 * size; ++c) tokens.back()[c] = a * words[0][c] + b * words[1][c];
  }
  return tokens;
}

void fill_v(Request& request, const std::vector<std::vector<double>>& tokens, Link link, int size) {
  request.v.fill([&](std::int64_t key, int, int c) {
    const double own = tokens[key][size + c];
    double dot = 0;
    for (int d = 0; d < size && link == Link::sign_of_score; ++d)
      dot += request.q.at(0, 0, d) * request.k.at(key, 0, d);
    switch (link) {
      case Link::unrelated: return own;
      case Link::v_is_k: return tokens[key][c];
      case Link::offset: return own + c % 5;
      case Link::halves: return own / 8 + (2 * key < request.kv_len ? 1 : -1);
      case Link::sign_of_score: return own / 8 + (dot > 0 ? 1 : -1);
    }
    return own;
  });
}

}  // namespace

Hostile draw_long_row(Random& random, EnumSet<Step> steps, bool fp8) {
  const int size = one_of(random, {16, 32});
  const int keys = one_of(random, {20, 100, 100, 700, 700, 700, 3000, 3000, 20'000}) + random.below(20);
  const Dtype dtype = kEvery<Dtype>.at(random.below(3));
  const Tokens kind = kEvery<Tokens>.at(random.below(4));
  const Link link = kEvery<Link>.at(random.below(5));
  // The small gains spread the scores over about one rounding of a weight.
  const double gain = one_of(random, {1.0, 1.0, 1.0, 4.0, 0.1, 3e-3, 3e-4, 0.0});
  const double first_key = one_of(random, {1.0, 1.0, 1.0, 12.0});
  const double massive = one_of(random, {0.0, 0.0, 0.0, 30.0});

  Call call({1, 1, size, size}, dtype);
  Request& request = call.add(1, keys);
  const auto tokens = draw_tokens(random, kind, keys, size);
  request.q.fill([&](std::int64_t, int, int) { return gain * random.normal(); });
  request.k.fill([&](std::int64_t key, int, int c) {
    return tokens[key][c] * (key == 0 ? first_key : 1) + (c == 0 ? massive : 0);
  });
  fill_v(request, tokens, link, size);
  call.semantics.options.softcap = one_of(random, {0.0F, 0.0F, 0.0F, 3.0F});
  if (random.below(5) == 0) request.slopes = {one_of(random, {1e-2F, 1e-4F})};
  if (random.below(5) == 0) call.semantics.options.sinks = {one_of(random, {0.0F, 8.0F})};
  if (random.below(5) == 0) {
    request.bias = Tensor(Dtype::fp32, 1, 1, keys);
    request.bias.fill(
        [&](std::int64_t, int, int) { return one_of(random, {-kInfinity, -kInfinity, 0.0, 1.3}); });
  }
  if (fp8) {
    const Dtype stored = one_of(random, {Dtype::e4m3, Dtype::e4m3, Dtype::e5m2});
    request.k = request.k.as(stored);
    request.v = request.v.as(stored);
    if (random.below(2) == 0) request.q = request.q.as(stored);
    request.k_descale = {one_of(random, {1.0F, 0.77F})};
    request.v_descale = {one_of(random, {1.0F, 0.013F})};
  }

  FlashModel model = any_model(random);
  model.cubic_exp = random.below(3) == 0;
  if (steps.has(Step::fp8_weights)) model.normalise_first = false;
  call.semantics.arithmetic = {steps, model.splits == 1 ? model.tile : std::max(keys / model.splits, 1)};
  return {std::move(call), model,
          fmt::format("{}, {} keys, {} tokens, V {}, gain {}, first key {}, massive {}, {}", name_of(dtype),
                      keys, name_of(kind), name_of(link), gain, first_key, massive, model.text())};
}

}  // namespace attnfuzz::oracle::test
