#include "properties/attention/probe/limits.hpp"

#include <fmt/format.h>

#include "problem/attention/features_used.hpp"
#include "properties/attention/generate/directed.hpp"

namespace attnfuzz::attention {
namespace {

constexpr std::array kTiles{1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256};

constexpr int kSmallestTile = 8;

using Lengths = std::pair<int, int>;

/// A plain call is tried with and without a causal mask, as far as the contract leaves that open.
std::vector<Contract> with_each_mask(const Contract& trial) {
  std::vector<Contract> all{trial};
  const bool may_be_causal = trial.has(Feature::causal) ||
                             (trial.unstated.has(Probed::features) && !trial.not_probed.has(Feature::causal));
  if (!may_be_causal || trial.always.has(Feature::causal)) return all;
  all.push_back(trial);
  all.back().always.set(Feature::causal);
  all.back().features.set(Feature::causal);
  return all;
}

}  // namespace

/// A mask counts only if the subject is right with it in the narrowest call, or a kernel without a causal
/// mask would seem to take no lengths at all.
Reply Limits::worst_reply(const Contract& trial, std::span<const Lengths> lengths) const {
  Reply worst = Reply::right;
  for (const Contract& masked : with_each_mask(trial)) {
    if (masked.always.has(Feature::causal) && !trial.always.has(Feature::causal) && !takes_causal_) continue;
    for (const auto& [rows, keys] : lengths) {
      const Case c{{call_with_lengths(masked, rows, keys)}};
      if (is_valid(c)) worst = std::max(worst, ask_(c));
    }
  }
  // If the narrowest call is wrong too, then a wrong result says nothing about limits.
  return worst == Reply::wrong && !is_right_when_narrow_ ? Reply::right : worst;
}

void Limits::lower_multiple(Contract& narrow, bool of_rows, bool of_keys) {
  const int known = of_rows ? narrow.q_len_multiple : narrow.kv_len_multiple;
  if (known == (of_rows ? stated_.q_len_multiple : stated_.kv_len_multiple)) return;
  const auto with_multiple = [&](int tile) {
    Contract trial = narrow;
    if (of_rows) trial.q_len_multiple = tile;
    if (of_keys) trial.kv_len_multiple = tile;
    return trial;
  };
  const auto lengths_with = [&](int length) {
    return Lengths(of_rows ? length : narrow.q_len_multiple,
                   of_keys ? length : 2 * known + narrow.kv_len_multiple);
  };
  const int tile = *std::ranges::find_if(kTiles, [&](int one) {
    // The second length is an odd multiple that is longer than the tile that is known to work.
    const std::array lengths{lengths_with(one), lengths_with(one * (known / one / 2 * 2 + 1))};
    return one == known || (known % one == 0 && worst_reply(with_multiple(one), lengths) == Reply::right);
  });
  const auto replies_to = [&](std::initializer_list<int> lengths) {
    EnumSet<Reply> replies;
    for (const int length : lengths) {
      if (length % tile != 0) replies.set(worst_reply(with_multiple(1), std::array{lengths_with(length)}));
    }
    return replies;
  };
  const EnumSet<Reply> shorter = replies_to({1, tile / 2, tile - 1});
  const EnumSet<Reply> longer = replies_to({known + 1, known + 7, known + tile / 2, 2 * known - 1});
  // The kernel declines every other length, or only those below a minimum. Anything else is a fault that
  // the run must meet, so the limit is only for probing.
  const bool is_limit =
      shorter == EnumSet{Reply::declined} && longer.members().size() == 1 && !longer.has(Reply::wrong);
  narrow = with_multiple(tile);
  if (is_limit) return;
  lifts_rows_ = lifts_rows_ || of_rows;
  lifts_keys_ = lifts_keys_ || of_keys;
  // A kernel that is right on some such lengths is meant for them.
  if (!longer.has(Reply::wrong) || longer.has(Reply::right) || tile < kSmallestTile) return;
  if (of_rows) silent_["q_len_multiple"] = tile;
  if (of_keys) silent_["kv_len_multiple"] = tile;
  wrong_calls_.push_back(fmt::format("{} that are not multiples of {}",
                                     !of_keys  ? "query lengths"
                                     : of_rows ? "lengths"
                                               : "KV lengths",
                                     tile));
}

void Limits::try_unequal_lengths(Contract& narrow) {
  const int tile = std::max(narrow.q_len_multiple, narrow.kv_len_multiple);
  const std::array fewer_rows{Lengths(tile, 2 * tile)};
  Contract trial = narrow;
  trial.lengths.set(LengthRule::q_equals_kv, false);
  Reply reply = worst_reply(trial, fewer_rows);
  if (stated_.guesses.has(Guess::diagonal) && (takes_causal_ || trial.always.has(Feature::causal))) {
    Contract top_left = trial;
    top_left.always.set(Feature::top_left);
    top_left.features.set(Feature::top_left);
    const auto has_right_mask = [&](const Contract& one) {
      Call call = call_with_lengths(with_each_mask(one).back(), tile, 2 * tile);
      call.values.scores = ScorePattern::flat;
      return ask_({{call}}) == Reply::right;
    };
    if (has_right_mask(trial)) {
      notes_.remarks.emplace_back("a small call showed that its causal mask is aligned bottom-right");
    } else if (has_right_mask(top_left)) {
      notes_.remarks.emplace_back("a small call showed that its causal mask is aligned top-left");
      trial = top_left;
      reply = worst_reply(trial, fewer_rows);
    }
  }
  if (reply == Reply::wrong) {
    silent_["lengths"] = json_of(narrow.lengths);
    wrong_calls_.emplace_back("fewer query rows than keys");
  }
  if (reply != Reply::right) return;
  narrow = trial;
  narrow.features.set(Feature::rows_without_keys);
  Call more_rows = call_with_lengths(with_each_mask(narrow).back(), 2 * tile, tile);
  if (!takes_causal_) more_rows = call_with_lengths(narrow, 2 * tile, tile);
  if (ask_({{more_rows}}) == Reply::declined) narrow.lengths.set(LengthRule::q_within_kv);
  narrow.features.set(Feature::rows_without_keys, trial.has(Feature::rows_without_keys));
}

void Limits::widen_lengths(Contract& narrow) {
  const bool may_be_unequal =
      narrow.lengths.has(LengthRule::q_equals_kv) && !stated_.lengths.has(LengthRule::q_equals_kv);
  if (!narrow.has_length_multiples() && !stated_.guesses.has(Guess::limits)) return;
  is_right_when_narrow_ = ask_({{plain_call(narrow)}}) == Reply::right;
  const Reply with_mask = ask_({{plain_call(with_each_mask(narrow).back())}});
  takes_causal_ = with_each_mask(narrow).size() > 1 && with_mask != Reply::declined;
  is_right_when_narrow_ = is_right_when_narrow_ && with_mask != Reply::wrong;
  if (may_be_unequal && stated_.guesses.has(Guess::limits)) try_unequal_lengths(narrow);
  const bool is_square = narrow.lengths.has(LengthRule::q_equals_kv);
  lower_multiple(narrow, is_square, true);
  if (!is_square) lower_multiple(narrow, true, false);
}

void Limits::add_features(Contract& found) {
  const Features open = kUnpromised - stated_.not_probed - (kExpectedFeatures - stated_.features);
  for (const Feature feature : open.members()) {
    Contract trial = found;
    trial.features.set(feature);
    if (!consistent(trial.features).has(feature)) continue;
    const Case c = directed_case(trial, feature);
    if (!is_valid(c) || !features_used(c).has(feature)) continue;
    // What lies beyond 2^31 elements is a matter of correctness, and no ability of its own.
    const Reply reply = feature == Feature::far_offsets ? Reply::right : ask_(c);
    // Attention over no keys has no agreed result.
    if (reply == Reply::declined || (reply == Reply::wrong && feature == Feature::rows_without_keys))
      continue;
    found.features.set(feature);
    if (reply == Reply::wrong && is_right_when_narrow_ &&
        consistent(found.features - silent_features_).has(feature))
      silent_features_.set(feature);
  }
}

void Limits::finish(Contract& found) const {
  Json keys = silent_;
  std::vector<std::string> calls = wrong_calls_;
  if (lifts_rows_) found.q_len_multiple = stated_.q_len_multiple;
  if (lifts_keys_) found.kv_len_multiple = stated_.kv_len_multiple;
  if (keys.contains("lengths")) found.lengths.set(LengthRule::q_equals_kv, false);
  if (!silent_features_.empty()) {
    keys["without"] = json_of(silent_features_);
    calls.push_back(silent_features_.text());
  }
  if (calls.empty()) return;
  notes_.remarks.push_back(fmt::format(
      "it is right on a simple call, but neither right nor refusing with: {}.\nIf it is not meant for those, "
      "make it refuse them, or say so with: --contract '{}'",
      fmt::join(calls, "; "), keys.dump()));
}

}  // namespace attnfuzz::attention
