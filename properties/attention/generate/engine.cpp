#include "properties/attention/generate/engine.hpp"

#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/row_slices.hpp"

namespace attnfuzz::attention {
namespace {

using Kind = EngineAction::Kind;

constexpr int kMostSequences = 4;
constexpr int kMostKeys = 400;

}  // namespace

Engine::Engine(Choices& choices, const Contract& contract) : contract_(contract) {
  contract_.features = contract_.features - Features{Feature::packed, Feature::alibi_per_request};
  // With small pages, short sequences take, share and free several.
  contract_.page_sizes.listed = {contract.page_sizes.nearest(choices.pick({4, 1, 3, 16}))};
  model_ = draw_causal_call(choices, contract_, Size::tiny);
  model_.requests.clear();
  if (model_.values.v == ValuePattern::probe) model_.values.v = ValuePattern::stripes;
  model_.values.probes.clear();
}

const Engine::Sequence* Engine::find(int id) const {
  const auto found = std::ranges::find(sequences_, id, [](const Sequence& s) { return s.request.sequence; });
  return found == sequences_.end() ? nullptr : &*found;
}

int Engine::tokens_for(const EngineAction& action, const Sequence& sequence) const {
  const int limit = std::min(action.kind == Kind::chunk ? sequence.prompt : kMostKeys, contract_.max_kv_len);
  return std::min({action.amount, contract_.max_q_len, limit - sequence.request.kv_len});
}

/// Only full pages are shared. A request has one prefix, so a fork of a fork shares only that prefix.
int Engine::forkable_pages(const Sequence& parent) const {
  const Request& request = parent.request;
  return (request.prefix ? request.prefix->len : request.kv_len) / model_.placement.paging->page_size;
}

bool Engine::allows(const EngineAction& action) const {
  const bool room = std::ssize(sequences_) < std::min(kMostSequences, contract_.max_batch);
  if (action.kind == Kind::admit) return room;
  if (action.kind == Kind::execute)
    return std::ranges::any_of(sequences_, [](const Sequence& s) { return s.request.q_len > 0; });
  const Sequence* sequence = find(action.sequence);
  if (sequence == nullptr || sequence->request.q_len > 0) return false;
  if (action.kind == Kind::free) return true;
  if ((action.kind == Kind::accept) != (sequence->unsettled > 0)) return false;
  if (action.kind == Kind::accept) return true;
  if (action.kind == Kind::fork) return room && forkable_pages(*sequence) > 0;
  const bool in_prompt = sequence->request.kv_len < sequence->prompt;
  return in_prompt == (action.kind == Kind::chunk) && tokens_for(action, *sequence) > 0;
}

EngineAction Engine::draw_action(Choices& choices) const {
  std::vector<EngineAction> weighted;
  const auto offer = [&](Kind kind, int sequence, int amount, int weight) {
    if (const EngineAction action{kind, sequence, amount}; allows(action))
      weighted.insert(weighted.end(), weight, action);
  };
  const int many = choices.between(1, 24);
  const int few = choices.between(1, 5);
  offer(Kind::execute, 0, 1, 3);
  for (const Sequence& sequence : sequences_) {
    const int id = sequence.request.sequence;
    offer(Kind::chunk, id, 2 * many, 6);
    offer(Kind::draft, id, few, 6);
    offer(Kind::accept, id, few, 8);
    offer(Kind::fork, id, few, 3);
    offer(Kind::free, id, 1, 1);
  }
  offer(Kind::admit, 0, many, 3);
  return choices.pick(weighted);
}

void Engine::resize(Sequence& sequence, int kv_len) {
  Request& request = sequence.request;
  request.kv_len = kv_len;
  const int needed = pages_needed(request, model_.placement.paging->page_size);
  for (; std::ssize(request.pages) > needed; request.pages.pop_back()) {
    if (--users_[request.pages.back()] == 0) free_pages_.push_back(request.pages.back());
  }
  for (; std::ssize(request.pages) < needed; free_pages_.pop_back()) {
    if (free_pages_.empty()) {
      free_pages_.push_back(static_cast<std::int32_t>(users_.size()));
      users_.push_back(0);
    }
    request.pages.push_back(free_pages_.back());
    ++users_[free_pages_.back()];
  }
}

void Engine::fork(const Sequence& parent, int more_prompt) {
  const Request& from = parent.request;
  const int pages = forkable_pages(parent);
  const int keys = pages * model_.placement.paging->page_size;
  Sequence child{.request = {.sequence = next_id_++,
                             .kv_len = keys,
                             .prefix = Prefix{from.sequence_at(0), keys},
                             .pages = {from.pages.begin(), from.pages.begin() + pages}},
                 .prompt = keys + more_prompt};
  for (const std::int32_t page : child.request.pages) ++users_[page];
  sequences_.push_back(std::move(child));
}

void Engine::apply(const EngineAction& action) {
  if (action.kind == Kind::admit) {
    sequences_.push_back({.request = {.sequence = next_id_++}, .prompt = action.amount});
    return;
  }
  if (action.kind == Kind::execute) {
    for (Sequence& sequence : sequences_) {
      Request& request = sequence.request;
      if (request.q_len > 1 && request.kv_len > sequence.prompt) sequence.unsettled = request.q_len;
      request.q_len = 0;
    }
    return;
  }
  const auto index = find(action.sequence) - sequences_.data();
  Sequence& sequence = sequences_[index];
  switch (action.kind) {
    case Kind::accept:
      resize(sequence, sequence.request.kv_len - std::max(sequence.unsettled - action.amount, 0));
      sequence.unsettled = 0;
      return;
    case Kind::fork: return fork(sequence, action.amount);
    case Kind::free:
      resize(sequence, 0);
      sequences_.erase(sequences_.begin() + index);
      return;
    default:
      sequence.request.q_len = tokens_for(action, sequence);
      return resize(sequence, sequence.request.kv_len + sequence.request.q_len);
  }
}

Call Engine::next_call() const {
  Call call = model_;
  call.placement.paging->pool_pages = static_cast<int>(users_.size()) + 1;
  for (const Sequence& sequence : sequences_) {
    if (sequence.request.q_len > 0) call.requests.push_back(sequence.request);
  }
  return call;
}

}  // namespace attnfuzz::attention
