#include "report/scope.hpp"

#include <fmt/format.h>

#include "support/words.hpp"

namespace attnfuzz::report {
namespace {

using Phrases = std::vector<std::string>;

std::string joined(const Phrases& phrases, std::string_view gap) {
  return fmt::format("{}", fmt::join(phrases, gap));
}

double share_of(std::int64_t some, std::int64_t others) {
  return some == 0 ? 0 : static_cast<double>(some) / static_cast<double>(some + others);
}

double skipped_share(const SubjectResult& result) {
  return share_of(cases_skipped(result), cases_run(result));
}

double not_judged_share(const SubjectResult& result) {
  return share_of(result.tally.output_not_judged(), result.tally.output_judged());
}

/// This never rounds to 0% or 100%, which would claim none or all.
std::string percent(double share) {
  if (share > 0 && share < 0.001) return "under 0.1%";
  if (share > 0.99 && share < 1) return "over 99%";
  return fmt::format("{:.{}f}%", 100 * share, share > 0 && share < 0.1 ? 1 : 0);
}

std::string head_sizes_text(const std::set<std::pair<int, int>>& sizes) {
  constexpr std::size_t kMostListed = 8;
  Phrases listed;
  std::set<int> all;
  bool unequal = false;
  for (const auto& [qk, v] : sizes) {
    listed.push_back(qk == v ? std::to_string(qk) : fmt::format("{}/{}", qk, v));
    all.insert({qk, v});
    unequal = unequal || qk != v;
  }
  if (listed.size() <= kMostListed)
    return (listed.size() == 1 ? "head size " : "head sizes ") + joined(listed, ", ");
  return (all.size() <= kMostListed
              ? fmt::format("head sizes {}", fmt::join(all, ", "))
              : fmt::format("{} head sizes from {} to {}", all.size(), *all.begin(), *all.rbegin())) +
         (unequal ? ", some with a different size for V" : "");
}

std::string tested_text(const SubjectResult& result) {
  const Tested& tested = result.scope.tested;
  if (tested == Tested{})
    return result.passed > 0 ? counted(result.passed, "case") + ", whose types and sizes are not known"
                             : "nothing";
  Phrases sizes;
  if (tested.longest_q > 0) sizes.push_back("longest query " + with_commas(tested.longest_q));
  if (tested.longest_kv > 0) sizes.push_back("longest KV " + with_commas(tested.longest_kv));
  if (tested.largest_batch > 0) sizes.push_back("largest batch " + with_commas(tested.largest_batch));
  Phrases parts;
  if (!tested.dtypes.empty()) parts.push_back(tested.dtypes.text());
  if (!tested.head_sizes.empty()) parts.push_back(head_sizes_text(tested.head_sizes));
  if (!sizes.empty()) parts.push_back(joined(sizes, ", "));
  return joined(parts, "; ");
}

std::string shares_text(const SubjectResult& result) {
  std::string text = percent(skipped_share(result)) + " of the cases";
  if (cases_skipped(result) > 0) text += fmt::format(" ({})", with_commas(cases_skipped(result)));
  text += fmt::format("; {} of the output was not judged", percent(not_judged_share(result)));
  if (result.unjudged > 0)
    text += fmt::format(", which left {} without evidence", counted(result.unjudged, "case"));
  if (const std::int64_t some = result.tally.by_statistics; some > 0) {
    text += fmt::format(
        "\nthe bound was too wide for {} of what was judged, and only the statistical test judged that",
        percent(share_of(some, result.tally.judged - some)));
  }
  if (result.sampled > 0)
    text += fmt::format("\nonly a sample of the rows was judged in {}", counted(result.sampled, "case"));
  if (result.thinned > 0) {
    text += fmt::format("\nthis device is slow, so calls with a single request were run instead of {}",
                        counted(result.thinned, "larger case"));
  }
  return text;
}

std::string coverage_text(const Coverage& coverage) {
  const Combinations all = coverage.all();
  const auto part = [](std::int64_t seen, std::int64_t possible, const char* noun) {
    return fmt::format("{} of {}", percent(share_of(seen, possible - seen)), counted(possible, noun));
  };
  return fmt::format("{} and {} of features, types and size classes",
                     part(coverage.seen.pairs(), all.pairs(), "pair"),
                     part(coverage.seen.triples(), all.triples(), "triple"));
}

/// The contract, the device or a short run may be the reason. The other quantities are the contract's own
/// choice.
Phrases sizes_never_reached(const Coverage& coverage) {
  using enum Quantity;
  const bool is_paged = coverage.seen.has_any_with(item_of(Feature::paged));
  Phrases phrases;
  for (Item item = 0; item < kFirstDtypeItem && coverage.is_planned(); ++item) {
    const auto& [quantity, low, high] = kSizeClasses.at(item);
    const bool is_wanted =
        EnumSet{q_len, kv_len, batch, q_heads}.has(quantity) || (quantity == page_id && is_paged);
    if (!is_wanted || coverage.seen.has_any_with(item)) continue;
    phrases.push_back(fmt::format("{} {}{}", name_of(quantity), with_commas(low),
                                  high == INT_MAX ? " or more"
                                  : high == low   ? ""
                                                  : " to " + with_commas(high)));
  }
  return phrases;
}

std::string left_out_text(const LeftOut& left) {
  Phrases parts;
  if (!left.dtypes.empty()) parts.push_back(left.dtypes.text());
  if (!left.head_sizes.empty())
    parts.push_back(fmt::format("head sizes {}", fmt::join(left.head_sizes, ", ")));
  if (!left.page_sizes.empty())
    parts.push_back(fmt::format("page sizes {}", fmt::join(left.page_sizes, ", ")));
  if (!left.features.empty()) parts.push_back(left.features.text());
  return joined(parts, "; ");
}

/// A feature that only failing cases had was tested, although no passing case exercised it.
Features never_reached(const SubjectResult& result) {
  return result.findings.empty() ? unreached_features(result) : Features{};
}

Phrases properties_without_cases(const SubjectResult& result) {
  Phrases names;
  for (const PropertyCount& property : result.properties) {
    if (property.cases == 0) names.push_back(property.name);
  }
  return names;
}

std::string not_tested_text(const SubjectResult& result) {
  const auto& [tested, untested, excluded, coverage, like] = result.scope;
  Phrases lines;
  const auto add = [&](const char* kind, const std::string& words) {
    if (!words.empty()) lines.push_back(fmt::format("{}: {}", kind, words));
  };
  add("parameters left at their defaults", joined(untested.parameters, ", "));
  add("refused by the subject", left_out_text(excluded.refused));
  add("not in its contract", left_out_text(excluded.unclaimed));
  add("beyond its contract's limits", joined(excluded.limits, "; "));
  add("sizes that no judged case had", joined(sizes_never_reached(coverage), "; "));
  add(result.contract.empty() ? "options that did not change the answer"
                              : "claimed, but reached by no passing case",
      never_reached(result).text());
  add("properties that had no case", joined(properties_without_cases(result), ", "));
  if (untested.gradients)
    lines.emplace_back("gradients: the subject has a backward pass, which --backward checks");
  std::ranges::copy(excluded.never_checked, std::back_inserter(lines));
  return joined(lines, "\n");
}

ScopeBlock block_of(const SubjectResult& result) {
  ScopeBlock block{result.subject, {{"tested", tested_text(result)}}};
  if (!result.scope.like.empty()) block.lines.push_back({"model", result.scope.like});
  if (const Phrases& assumed = result.scope.excluded.assumed; !assumed.empty())
    block.lines.push_back({"assumed", joined(assumed, "\n")});
  if (result.scope.coverage.is_planned())
    block.lines.push_back({"combined", coverage_text(result.scope.coverage)});
  block.lines.push_back({"skipped", shares_text(result)});
  if (std::string text = not_tested_text(result); !text.empty()) block.lines.push_back({"not tested", text});
  return block;
}

SubjectResult all_recordings(const std::vector<SubjectResult>& recordings) {
  SubjectResult all{.subject = "all the recordings"};
  for (const SubjectResult& one : recordings) {
    for (const auto count :
         {&SubjectResult::passed, &SubjectResult::failed, &SubjectResult::unjudged, &SubjectResult::sampled})
      all.*count += one.*count;
    all.tally += one.tally;
    all.scope.tested.add(one.scope.tested);
    add_caveats(all.scope.excluded, one.scope.excluded);
  }
  return all;
}

Json left_out_json(const LeftOut& left) {
  return {{"dtypes", json_of(left.dtypes)},
          {"head_sizes", left.head_sizes},
          {"page_sizes", left.page_sizes},
          {"features", json_of(left.features)}};
}

}  // namespace

std::vector<ScopeBlock> scope_blocks(const Result& result) {
  const bool pooled = result.command == "judge" && result.subjects.size() > 1;
  const std::vector<SubjectResult> pool =
      pooled ? std::vector{all_recordings(result.subjects)} : std::vector<SubjectResult>{};
  std::vector<ScopeBlock> blocks;
  for (const SubjectResult& subject : pooled ? pool : result.subjects) {
    if (cases_done(subject) > 0 || subject.tally.not_judged > 0) blocks.push_back(block_of(subject));
  }
  return blocks;
}

void add_caveats(Exclusions& all, const Exclusions& one) {
  for (const auto list : {&Exclusions::assumed, &Exclusions::never_checked}) {
    for (const std::string& line : one.*list) {
      if (std::ranges::count(all.*list, line) == 0) (all.*list).push_back(line);
    }
  }
}

Json scope_json(const SubjectResult& result) {
  const auto& [tested, untested, excluded, coverage, like] = result.scope;
  Json head_sizes = Json::array();
  for (const auto& [qk, v] : tested.head_sizes) head_sizes.push_back(Json::array({qk, v}));
  const Combinations all = coverage.all();
  const Json combinations{{"pairs", coverage.seen.pairs()},
                          {"possible_pairs", all.pairs()},
                          {"triples", coverage.seen.triples()},
                          {"possible_triples", all.triples()}};
  return {{"tested",
           {{"dtypes", json_of(tested.dtypes)},
            {"head_sizes", head_sizes},
            {"longest_q", tested.longest_q},
            {"longest_kv", tested.longest_kv},
            {"largest_batch", tested.largest_batch},
            {"model", like.empty() ? Json() : Json(like)},
            {"combinations", coverage.is_planned() ? combinations : Json()},
            {"assumed", excluded.assumed},
            {"share_skipped", skipped_share(result)},
            {"share_not_judged", not_judged_share(result)},
            {"share_judged_only_statistically",
             share_of(result.tally.by_statistics, result.tally.judged - result.tally.by_statistics)}}},
          {"not_tested",
           {{"default_parameters", untested.parameters},
            {"refused", left_out_json(excluded.refused)},
            {"not_in_contract", left_out_json(excluded.unclaimed)},
            {"contract_limits", excluded.limits},
            {"unreached_sizes", sizes_never_reached(coverage)},
            {"unreached_features", json_of(never_reached(result))},
            {"gradients", untested.gradients},
            {"never_checked", excluded.never_checked}}}};
}

}  // namespace attnfuzz::report
