#include "recording/attention/suspects.hpp"

namespace attnfuzz::recording {

std::vector<Arrangement> suspects_in(const Arrangement& call) {
  std::vector<Arrangement> suspects;
  const auto add = [&](const NamedMistake& mistake) -> Arrangement& {
    Arrangement& suspect = suspects.emplace_back(call);
    suspect.mistake = &mistake;
    return suspect;
  };
  if (call.lists) {
    for (const ListMistake& mistake : list_mistakes()) add(mistake).lists->edit = mistake.edit;
    if (!call.paged || call.lists->has_table) add(kListsIgnored).lists.reset();
  }
  if (!call.scaled.empty()) {
    const ScaledRows& rows = call.scaled.front().rows();
    if (!call.v_in_k && call.scaled.back().rows().columns() == rows.columns()) add(kScalesOfKForV);
    add(kFirstScaleOfRow);
    if (rows.format().code == Code::e2m1 || rows.format().code == Code::uint4) add(kNibblesExchanged);
  }
  if (call.appended && call.appended->rotary) {
    for (const NamedMistake* mistake : {&kQNotRotated, &kQAlwaysAdvances, &kQNeverAdvances, &kQWithoutPad})
      add(*mistake);
  }
  return suspects;
}

}  // namespace attnfuzz::recording
