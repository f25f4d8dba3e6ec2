#include "oracle/planner/rules.hpp"

#include <fmt/core.h>

#include <initializer_list>

namespace attnfuzz::planner {
namespace {

using std::int64_t;

Violation check_order(const Case& c, const std::vector<int>& order) {
  const int64_t count = std::ssize(c.requests);
  if (std::ssize(order) != count)
    return fmt::format("order is a permutation: it has {} entries for a batch of {}", order.size(), count);
  std::vector<bool> seen(count);
  for (int slot = 0; slot < count; ++slot) {
    const int request = order[slot];
    if (request < 0 || request >= count)
      return fmt::format("order is a permutation: slot {} holds {}, which is not a request", slot, request);
    if (seen[request])
      return fmt::format("order is a permutation: slot {} holds request {} again", slot, request);
    seen[request] = true;
  }
  for (int slot = 0; !c.reorder && slot < count; ++slot) {
    if (order[slot] != slot)
      return fmt::format("order is kept unless asked: slot {} holds request {}", slot, order[slot]);
  }
  return {};
}

/// A case in the planned order, which is known to be a permutation.
class Model {
 public:
  Model(const Case& c, const SplitPlan& plan)
      : c_(c), plan_(plan), count_(static_cast<int>(c.requests.size())) {}

  Violation check_two_way() const {
    if (Violation broken = check_parts({{"decodes", plan_.decodes}, {"prefills", plan_.prefills}}))
      return broken;
    if (Violation broken = check_short("decodes", plan_.decodes.requests)) return broken;
    if (Violation broken = check_modes()) return broken;
    if (Violation broken = check_longest()) return broken;
    if (!c_.reorder) return {};
    if (Violation broken = check_none_hidden()) return broken;
    return c_.uniform ? check_none_lost() : Violation();
  }

  Violation check_three_way(const ThreeWay& parts) const {
    if (Violation broken = check_parts({{"three-way decodes", parts.decodes},
                                        {"three-way extends", parts.extends},
                                        {"three-way prefills", parts.prefills}}))
      return broken;
    const int extends = parts.decodes.requests;
    if (Violation broken = check_short("three-way decodes", extends)) return broken;
    // The three-way split may follow either the threshold alone, or the two-way split with all its modes.
    const int next = next_real(extends);
    if (next < count_ && at(next).scheduled <= c_.threshold && next != next_real(plan_.decodes.requests))
      return fmt::format("three-way decodes are as many as allowed: {} could be a decode", name(next));
    return check_contexts(extends, extends + parts.extends.requests);
  }

  Violation check_micro_batches(const std::vector<std::vector<SplitPiece>>& batches) const {
    if (batches.size() != c_.cuts.size() + 1)
      return fmt::format("micro-batches end at the cuts: there are {}, not {}", batches.size(),
                         c_.cuts.size() + 1);
    const int64_t real = c_.real_tokens();
    Cursor cursor{next_real(0)};
    for (std::size_t m = 0; m < batches.size(); ++m) {
      for (const SplitPiece& piece : batches[m]) {
        if (Violation broken = advance(cursor, piece, m)) return broken;
      }
      const int64_t end = m < c_.cuts.size() ? std::min<int64_t>(c_.cuts[m], real) : real;
      if (cursor.token != end)
        return fmt::format("micro-batches end at the cuts: micro-batch {} ends at token {}, not {}", m,
                           cursor.token, end);
    }
    return {};
  }

 private:
  struct NamedPart {
    const char* name;
    SplitPart part;
  };

  /// The next token that a micro-batch must take.
  struct Cursor {
    int slot = 0;
    int row = 0;
    int64_t token = 0;
  };

  const SplitRequest& at(int slot) const { return c_.requests[plan_.order[slot]]; }

  std::string name(int slot) const {
    return fmt::format("request {} in slot {}, with q_len {},", plan_.order[slot], slot, at(slot).scheduled);
  }

  int next_real(int slot) const {
    while (slot < count_ && at(slot).scheduled == 0) ++slot;
    return slot;
  }

  /// The slot after the last decode that has a token. The padding after it may belong to either part.
  int end_of_real_decodes() const {
    int end = plan_.decodes.requests;
    while (end > 0 && at(end - 1).scheduled == 0) --end;
    return end;
  }

  bool may_decode(const SplitRequest& r) const {
    return r.scheduled > 0 && r.scheduled <= c_.threshold &&
           (c_.short_extends_as_decodes || r.computed >= r.prompt);
  }

  /// Whether the request could join the real decodes, which end at `end`.
  bool may_join(const SplitRequest& r, int end) const {
    return may_decode(r) && (!c_.uniform || end == 0 || r.scheduled == at(end - 1).scheduled);
  }

  /// Padding tokens come after every real one, and may be counted there or left out.
  Violation check_parts(std::initializer_list<NamedPart> parts) const {
    constexpr const char* kRule = "every real token is in exactly one part";
    const int64_t real = c_.real_tokens();
    int slot = 0;
    int64_t real_so_far = 0;
    int64_t counted = 0;
    for (const auto& [part_name, part] : parts) {
      if (part.requests < 0 || part.requests > count_ - slot)
        return fmt::format("{}: {} take {} of the {} requests left", kRule, part_name, part.requests,
                           count_ - slot);
      int64_t own = 0;
      for (const int end = slot + part.requests; slot < end; ++slot) own += at(slot).scheduled;
      real_so_far += own;
      const int64_t most = real_so_far < real ? own : real + c_.padding_tokens - counted;
      if (part.tokens < own || part.tokens > most)
        return fmt::format("{}: {} count {} tokens, but their requests have {}", kRule, part_name,
                           part.tokens, own);
      counted += part.tokens;
    }
    if (slot != count_) return fmt::format("{}: {} is in no part", kRule, name(slot));
    return {};
  }

  Violation check_short(const char* part_name, int end) const {
    for (int slot = 0; slot < end; ++slot) {
      if (at(slot).scheduled > c_.threshold)
        return fmt::format("{} are within the threshold: {} is past {}", part_name, name(slot), c_.threshold);
    }
    return {};
  }

  Violation check_modes() const {
    const int first = next_real(0);
    for (int slot = first; slot < plan_.decodes.requests; slot = next_real(slot + 1)) {
      if (c_.uniform && at(slot).scheduled != at(first).scheduled)
        return fmt::format("uniform decodes are equally long: {} follows one with {}", name(slot),
                           at(first).scheduled);
      if (!may_decode(at(slot)))
        return fmt::format("short extends are prefills: {} is a decode though still in its prompt",
                           name(slot));
    }
    return {};
  }

  Violation check_longest() const {
    const int end = end_of_real_decodes();
    const int next = next_real(end);
    // Uniform decodes are viewed as [requests, q_len], which padding breaks, so a planner may stop there.
    if (next == count_ || (c_.uniform && next != end) || !may_join(at(next), end)) return {};
    return fmt::format("decodes are as many as allowed: {} could be a decode", name(next));
  }

  /// A request with no context may stay behind, since engines group those for kernels that read no cache.
  Violation check_none_hidden() const {
    const int end = end_of_real_decodes();
    int obstacle = end;
    while (obstacle < count_ && may_decode(at(obstacle))) ++obstacle;
    for (int slot = obstacle; slot < count_; ++slot) {
      if (at(slot).computed > 0 && may_join(at(slot), end))
        return fmt::format("reordering puts decodes first: {} is behind {} which cannot be a decode",
                           name(slot), name(obstacle));
    }
    return {};
  }

  /// Sorting by length would put one short request ahead of a batch of speculative decodes, and lose them
  /// all.
  Violation check_none_lost() const {
    int leading = 0;
    for (const SplitRequest& r : c_.requests) {
      if (!may_decode(r) || r.computed == 0 || r.computed < r.prompt ||
          r.scheduled != c_.requests[0].scheduled)
        break;
      ++leading;
    }
    int kept = 0;
    for (int slot = next_real(0); slot < plan_.decodes.requests; slot = next_real(slot + 1)) ++kept;
    if (kept >= leading || at(next_real(0)).scheduled > c_.requests[0].scheduled) return {};
    return fmt::format(
        "reordering loses no decodes: the batch came with {} of q_len {} in front, and is left with {}",
        leading, c_.requests[0].scheduled, kept);
  }

  /// Without reordering, a batch may have no boundary that separates the requests with and without context.
  Violation check_contexts(int extends, int prefills) const {
    for (int slot = next_real(prefills); slot < count_; slot = next_real(slot + 1)) {
      if (at(slot).computed > 0)
        return fmt::format("three-way prefills have no context: {} has context", name(slot));
      if (!c_.reorder) break;
    }
    for (int slot = count_ - 1; slot >= extends; --slot) {
      // A planner that chose the order could have moved any of them behind those with context.
      if (at(slot).scheduled > 0 && at(slot).computed > 0) {
        if (c_.reorder) continue;
        break;
      }
      if (slot < prefills && at(slot).scheduled > c_.threshold)
        return fmt::format("three-way prefills are as many as allowed: {} could be a prefill", name(slot));
    }
    return {};
  }

  Violation advance(Cursor& cursor, const SplitPiece& piece, std::size_t m) const {
    constexpr const char* kRule = "every real token is in exactly one micro-batch";
    if (piece.request < 0 || piece.request >= count_)
      return fmt::format("{}: micro-batch {} names slot {}, which does not exist", kRule, m, piece.request);
    if (piece.q_len == 0) return {};
    if (piece.request != cursor.slot)
      return fmt::format("{}: micro-batch {} gives token {} to slot {}, which does not own it", kRule, m,
                         cursor.token, piece.request);
    const SplitRequest& request = at(cursor.slot);
    if (piece.q_len < 0 || piece.q_len > request.scheduled - cursor.row)
      return fmt::format("{}: micro-batch {} takes {} tokens of {} which has {} left", kRule, m, piece.q_len,
                         name(cursor.slot), request.scheduled - cursor.row);
    cursor.row += piece.q_len;
    cursor.token += piece.q_len;
    if (piece.kv_len != request.computed + cursor.row)
      return fmt::format("positions are kept: micro-batch {} gives {} kv_len {}, not {}", m,
                         name(cursor.slot), piece.kv_len, request.computed + cursor.row);
    if (cursor.row == request.scheduled) cursor = {next_real(cursor.slot + 1), 0, cursor.token};
    return {};
  }

  const Case& c_;
  const SplitPlan& plan_;
  int count_;
};

}  // namespace

std::optional<std::string> judge_split(const Case& c, const SplitPlan& plan) {
  if (Violation broken = check_order(c, plan.order)) return broken;
  const Model model(c, plan);
  if (Violation broken = model.check_two_way()) return broken;
  if (plan.three_way) {
    if (Violation broken = model.check_three_way(*plan.three_way)) return broken;
  }
  return plan.micro_batches ? model.check_micro_batches(*plan.micro_batches) : Violation();
}

}  // namespace attnfuzz::planner
