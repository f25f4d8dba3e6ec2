#include "fuzz/planner/calls.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <attnfuzz/kernels/mixed.hpp>
#include <climits>
#include <numeric>

namespace attnfuzz::fuzz {
namespace {

using namespace kernels;
using std::int64_t;
using Numbers = std::vector<std::int32_t>;

/// Draws a number from `low` to `high`, or occasionally an extreme one.
int draw_number(Choices& choices, int low, int high) {
  return choices.one_in(24) ? choices.pick({low - 1, -1, 1 << 30, INT_MAX, INT_MIN})
                            : choices.between(low, high);
}

Numbers draw_numbers(Choices& choices, std::size_t count, int low, int high) {
  Numbers numbers(choices.one_in(24) ? count + 1 : count);
  for (std::int32_t& number : numbers) number = draw_number(choices, low, high);
  return numbers;
}

Numbers draw_starts(Choices& choices) {
  Numbers starts(choices.below(12));
  int sum = 0;
  for (std::int32_t& start : starts) start = sum += choices.between(0, 4);
  if (!starts.empty() && choices.one_in(8)) {
    const std::size_t at = choices.below(starts.size());
    starts[at] = choices.pick({-1, 0, INT_MAX});
  }
  return starts;
}

std::string list(const Numbers& numbers) { return fmt::format("[{}]", fmt::join(numbers, ", ")); }
int64_t sum_of(const Numbers& numbers) { return std::accumulate(numbers.begin(), numbers.end(), int64_t{0}); }
bool are_lengths(const Numbers& numbers) {
  return std::ranges::none_of(numbers, [](int n) { return n < 0; });
}
bool are_starts(const Numbers& starts) {
  return !starts.empty() && starts[0] >= 0 && std::ranges::is_sorted(starts);
}
bool are_tokens(const Numbers& q_lens, int padding) {
  return are_lengths(q_lens) && padding >= 0 && sum_of(q_lens) + padding <= INT_MAX;
}
bool is_within(Range range, int64_t size) {
  return range.begin >= 0 && range.begin <= range.end && range.end <= size;
}

/// `is_right` is called only if the arguments are valid.
template <class T, class IsRight>
std::string judge(const Expected<T>& answer, bool valid, const IsRight& is_right) {
  if (!valid)
    return answer.ok()                    ? "invalid arguments were accepted"
           : answer.status.reason.empty() ? "the refusal gives no reason"
                                          : "";
  if (!answer.ok()) return "valid arguments were refused: " + answer.status.reason;
  return is_right(answer.value) ? "" : "the answer is wrong";
}

PlannerCall threshold(Choices& choices) {
  const int base = draw_number(choices, 1, 9);
  const int drafts = draw_number(choices, 0, 9);
  const bool parallel = choices.one_in(2);
  const int64_t rows = int64_t{1} + drafts + (parallel ? drafts : 0);
  return {fmt::format("decode_threshold({}, {}, {})", base, drafts, parallel), [=] {
            return judge(decode_threshold(base, drafts, parallel),
                         base >= 1 && drafts >= 0 && rows <= INT_MAX,
                         [&](int found) { return found == std::max<int64_t>(base, rows); });
          }};
}

/// A planner::Case is always valid and its plan is judged elsewhere, so this mainly tests refusals.
PlannerCall any_schedule(Choices& choices) {
  const Numbers scheduled = draw_numbers(choices, choices.below(4), 0, 4);
  const Numbers computed = draw_numbers(choices, scheduled.size(), 0, 4);
  const Numbers prompt = draw_numbers(choices, scheduled.size(), 0, 4);
  const int padding = draw_number(choices, 0, 2);
  const SplitRules rules{draw_number(choices, 1, 3)};
  const Numbers cuts = draw_numbers(choices, choices.below(3), 0, 6);
  bool valid = are_tokens(scheduled, padding) && are_lengths(computed) && are_lengths(prompt) &&
               computed.size() == scheduled.size() && prompt.size() == scheduled.size() &&
               rules.threshold >= 1;
  for (std::size_t i = 0; valid && i < scheduled.size(); ++i)
    valid = int64_t{scheduled[i]} + computed[i] <= INT_MAX;
  const int64_t tokens = sum_of(scheduled) + padding;
  const bool valid_cuts = cuts.empty() || (are_starts(cuts) && cuts.back() <= tokens);
  return {fmt::format("scheduled {}, computed {}, prompt {}, padding_tokens {}, threshold {}, cuts {}",
                      list(scheduled), list(computed), list(prompt), padding, rules.threshold, list(cuts)),
          [=] {
            const Schedule schedule{scheduled, computed, prompt, padding};
            if (reorder_batch(schedule, rules.threshold).ok() != valid ||
                split_batch(schedule, rules).ok() != valid ||
                split_three_ways(schedule, rules.threshold).ok() != valid)
              return std::string(valid ? "a valid schedule was refused" : "an invalid schedule was accepted");
            return judge(plan_batch(schedule, rules, true, cuts), valid && valid_cuts,
                         [&](const BatchPlan& plan) {
                           return int64_t{plan.split.decodes.tokens} + plan.split.prefills.tokens == tokens;
                         });
          }};
}

PlannerCall requests_slice(Choices& choices) {
  const Numbers starts = draw_starts(choices);
  const int begin = draw_number(choices, 0, 4);
  const Range range{begin, draw_number(choices, 0, 8)};
  const auto is_right = [=](const Numbers& slice) {
    Numbers wanted;
    for (int i = range.begin; i <= range.end; ++i) wanted.push_back(starts[i] - starts[range.begin]);
    return slice == wanted;
  };
  return {fmt::format("slice_requests({}, {{{}, {}}})", list(starts), range.begin, range.end), [=] {
            const bool valid = are_starts(starts) && is_within(range, std::ssize(starts) - 1);
            return judge(slice_requests(starts, range), valid, is_right);
          }};
}

/// Whether the micro-batch has each request's tokens in the range, and a KV length that ends at the last.
bool keeps_positions(const Numbers& q_lens, const Numbers& kv_lens, Range range, const MicroBatch& batch) {
  const std::size_t count = batch.requests.end - batch.requests.begin;
  if (batch.tokens != range || batch.q_lens.size() != count || batch.kv_lens.size() != count) return false;
  int64_t end = 0;
  for (int i = 0; i < std::ssize(q_lens); ++i) {
    end += q_lens[i];
    const int64_t last = std::min<int64_t>(end, range.end);
    const int64_t inside = std::max<int64_t>(last - std::max<int64_t>(end - q_lens[i], range.begin), 0);
    const int at = i - batch.requests.begin;
    if ((at >= 0 && i < batch.requests.end ? batch.q_lens[at] : 0) != inside) return false;
    if (inside > 0 && batch.kv_lens[at] != kv_lens[i] - (end - last)) return false;
  }
  return true;
}

PlannerCall tokens_slice(Choices& choices) {
  const Numbers q_lens = draw_numbers(choices, choices.below(6), 0, 4);
  const Numbers kv_lens = draw_numbers(choices, q_lens.size(), 3, 20);
  const int padding = draw_number(choices, 0, 3);
  const int begin = draw_number(choices, 0, 6);
  const Range range{begin, draw_number(choices, 2, 10)};
  const bool valid = are_tokens(q_lens, padding) && std::ranges::equal(q_lens, kv_lens, std::less_equal()) &&
                     is_within(range, sum_of(q_lens) + padding);
  return {fmt::format("slice_tokens({}, {}, {{{}, {}}}, {})", list(q_lens), list(kv_lens), range.begin,
                      range.end, padding),
          [=] {
            return judge(slice_tokens(q_lens, kv_lens, range, padding), valid, [&](const MicroBatch& batch) {
              return keeps_positions(q_lens, kv_lens, range, batch);
            });
          }};
}

PlannerCall with_query_axis(Choices& choices) {
  const int q_len = choices.between(0, 4);
  const int longest = q_len + (choices.one_in(4) ? 2 : 0);
  Numbers q_lens = draw_numbers(choices, choices.below(5), q_len, longest);
  q_lens.resize(q_lens.size() + choices.below(3), 0);
  const int requests = static_cast<int>(q_lens.size());
  const int tokens = choices.one_in(4) ? draw_number(choices, 0, 12) : requests * q_len;
  const TokenAxis packed{tokens, choices.pick<int64_t>({8, 0, -8, INT64_MAX})};

  const int each = requests == 0 || tokens < 0 ? 0 : tokens / requests;
  const auto rest = std::ranges::find_if(q_lens, [&](int q) { return q != each; });
  const bool valid = each * requests == tokens && (packed.token_stride != INT64_MAX || each <= 1) &&
                     std::all_of(rest, q_lens.end(), [](int q) { return q == 0; });
  return {fmt::format("add_query_axis({{{}, {}}}, {})", tokens, packed.token_stride, list(q_lens)), [=] {
            return judge(add_query_axis(packed, q_lens), valid, [&](const QueryAxes& axes) {
              return axes.requests == requests && axes.q_len == each &&
                     axes.token_stride == packed.token_stride &&
                     axes.request_stride == each * packed.token_stride;
            });
          }};
}

PlannerCall without_query_axis(Choices& choices) {
  QueryAxes axes;
  axes.requests = draw_number(choices, 0, 4);
  axes.q_len = draw_number(choices, 0, 4);
  axes.token_stride = choices.pick({8, 0, -8});
  axes.request_stride = axes.token_stride * axes.q_len + choices.pick({0, 0, 1, 8});
  const int64_t tokens = int64_t{axes.requests} * axes.q_len;
  const bool evenly_spaced =
      axes.requests <= 1 || axes.q_len <= 1 || axes.request_stride == axes.token_stride * axes.q_len;
  const bool valid = axes.requests >= 0 && axes.q_len >= 0 && tokens <= INT_MAX && evenly_spaced;
  const int64_t step = axes.q_len > 1 ? axes.token_stride : axes.request_stride;
  return {fmt::format("drop_query_axis({{{}, {}, {}, {}}})", axes.requests, axes.q_len, axes.request_stride,
                      axes.token_stride),
          [=] {
            return judge(drop_query_axis(axes), valid, [&](const TokenAxis& packed) {
              return packed.tokens == tokens && (tokens <= 1 || packed.token_stride == step);
            });
          }};
}

/// Whether the runs cover the batch with bounds that hold, and only decodes go to the decode kernel.
bool routes_rightly(const Numbers& starts, const Numbers& kv_lens, MixedOptions options,
                    const MixedPlan& plan) {
  int next = 0;
  int decode_runs = 0;
  for (const MixedRun& run : plan.runs) {
    if (run.requests.begin != next || run.requests.end <= next || run.requests.end > std::ssize(kv_lens))
      return false;
    decode_runs += run.decodes ? 1 : 0;
    for (; next < run.requests.end; ++next) {
      const int q_len = starts[next + 1] - starts[next];
      if (q_len > run.max_seqlen_q || kv_lens[next] > run.max_seqlen_k || starts[next + 1] > run.total_q)
        return false;
      const bool is_decode = q_len <= options.threshold;
      if (run.decodes ? !is_decode : is_decode && q_len > 0 && plan.routes_every_decode) return false;
    }
  }
  return next == std::ssize(kv_lens) && decode_runs <= options.max_decode_runs &&
         (plan.routes_every_decode || decode_runs == options.max_decode_runs);
}

PlannerCall mixed_plan(Choices& choices) {
  const Numbers starts = draw_starts(choices);
  const Numbers kv_lens = draw_numbers(choices, starts.empty() ? 0 : starts.size() - 1, 0, 20);
  MixedOptions options;
  options.threshold = draw_number(choices, 1, 3);
  options.max_decode_runs = draw_number(choices, 1, 3);
  const bool valid = are_starts(starts) && are_lengths(kv_lens) && kv_lens.size() + 1 == starts.size() &&
                     options.threshold >= 1 && options.max_decode_runs >= 1;
  return {fmt::format("plan_mixed({}, {}, {{{}, {}}})", list(starts), list(kv_lens), options.threshold,
                      options.max_decode_runs),
          [=] {
            return judge(plan_mixed(starts, kv_lens, options), valid, [&](const MixedPlan& plan) {
              return routes_rightly(starts, kv_lens, options, plan);
            });
          }};
}

}  // namespace

std::span<const PlannerFunction> planner_functions() {
  static constexpr PlannerFunction kAll[] = {
      {"any-schedule", any_schedule},      {"decode-threshold", threshold},
      {"slice-requests", requests_slice},  {"slice-tokens", tokens_slice},
      {"add-query-axis", with_query_axis}, {"drop-query-axis", without_query_axis},
      {"plan-mixed", mixed_plan}};
  return kAll;
}

}  // namespace attnfuzz::fuzz
