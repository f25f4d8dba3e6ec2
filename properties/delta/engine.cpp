#include "properties/delta/engine.hpp"

#include <numeric>

namespace attnfuzz::delta {
namespace {

using Kind = EngineAction::Kind;

constexpr int kMostRequests = 3;

}  // namespace

Engine::Engine(Choices& choices, const Contract& contract, Size largest) : contract_(contract) {
  choices.forced = {Feature::state_pool, Feature::drafts, Feature::packed};
  model_ = draw_outline(choices, contract, largest, {Feature::initial_state, Feature::final_state});
  choices.forced = {};
  longest_chunk_ = std::clamp(token_budget(model_, contract, largest) / 2, 1, std::min(contract.max_len, 70));
  if (!model_.pool) return;
  const int first = contract.null_slot == 0 ? 1 : 0;
  free_slots_.resize(static_cast<std::size_t>(kMostRequests) * model_.pool->width());
  std::iota(free_slots_.begin(), free_slots_.end(), first);
  choices.shuffle(free_slots_);
  model_.pool->slots = first + static_cast<int>(free_slots_.size());
}

const Engine::Request* Engine::find(int id) const {
  const auto found = std::ranges::find(requests_, id, &Request::id);
  return found == requests_.end() ? nullptr : &*found;
}

bool Engine::stores_each_token(const Request& request) const {
  const bool may_prefill = contract_.has(Feature::pooled_prefill) && !contract_.always.has(Feature::drafts);
  return model_.pool && model_.pool->drafts > 0 && (request.done >= request.prompt || !may_prefill);
}

bool Engine::allows(const EngineAction& action) const {
  if (action.kind == Kind::admit) return std::ssize(requests_) < kMostRequests;
  if (action.kind == Kind::execute)
    return std::ranges::any_of(requests_, [](const Request& one) { return one.scheduled > 0; });
  const Request* request = find(action.request);
  if (request == nullptr || request->scheduled > 0) return false;
  if (action.kind == Kind::free) return request->done + request->unsettled > 0;
  if ((action.kind == Kind::accept) != (request->unsettled > 0)) return false;
  if (action.kind == Kind::accept) return true;
  if (action.kind == Kind::draft && !stores_each_token(*request)) return false;
  return (request->done < request->prompt) == (action.kind == Kind::chunk);
}

EngineAction Engine::draw_action(Choices& choices) const {
  std::vector<EngineAction> weighted;
  const auto offer = [&](Kind kind, int request, int amount, int weight) {
    if (const EngineAction action{kind, request, amount}; allows(action))
      weighted.insert(weighted.end(), weight, action);
  };
  const int longest =
      model_.pool && !contract_.has(Feature::pooled_prefill) ? model_.pool->width() : longest_chunk_;
  const int many = draw_length(choices, longest);
  const int few = choices.between(1, model_.pool ? model_.pool->width() : 1);
  offer(Kind::execute, 0, 1, 4);
  for (const Request& request : requests_) {
    offer(Kind::chunk, request.id, choices.one_in(2) ? many : longest, 8);
    offer(Kind::decode, request.id, 1, 2);
    offer(Kind::draft, request.id, few + 1, 8);
    offer(Kind::accept, request.id, few, 10);
    offer(Kind::free, request.id, 1, 2);
  }
  offer(Kind::admit, 0, many, 5);
  return choices.pick(weighted);
}

void Engine::settle(Request& request, int tokens) const {
  if (stores_each_token(request)) request.column = tokens - 1;
  request.done += tokens;
  request.unsettled = 0;
}

void Engine::apply(const EngineAction& action) {
  if (action.kind == Kind::admit) {
    const auto taken = free_slots_.end() - (model_.pool ? model_.pool->width() : 0);
    requests_.push_back({.id = next_id_++, .prompt = action.amount, .slots = {taken, free_slots_.end()}});
    free_slots_.erase(taken, free_slots_.end());
    return;
  }
  if (action.kind == Kind::execute) {
    for (Request& request : requests_) {
      const int tokens = std::exchange(request.scheduled, 0);
      if (tokens > 1 && request.done >= request.prompt) {
        request.unsettled = tokens;
      } else if (tokens > 0) {
        settle(request, tokens);
      }
    }
    return;
  }
  const auto index = find(action.request) - requests_.data();
  Request& request = requests_[index];
  if (action.kind == Kind::accept) return settle(request, std::min(action.amount, request.unsettled));
  if (action.kind == Kind::free) {
    free_slots_.insert(free_slots_.end(), request.slots.begin(), request.slots.end());
    requests_.erase(requests_.begin() + index);
    return;
  }
  Call kind = model_;
  if (kind.pool && !stores_each_token(request)) kind.pool->drafts = 0;
  const int wanted =
      action.kind == Kind::chunk ? std::min(action.amount, request.prompt - request.done) : action.amount;
  request.scheduled = action.kind == Kind::decode ? 1 : std::min(wanted, longest_allowed(kind, contract_));
}

void Engine::add_to(std::vector<Call>& calls, const Request& request) const {
  Call call = model_;
  Sequence sequence{
      .id = request.id, .start = request.done, .len = request.scheduled, .is_new = request.done == 0};
  if (stores_each_token(request)) {
    sequence.slots = request.slots;
    sequence.accepted = request.column + 1;
  } else if (call.pool) {
    sequence.slots = {request.slots[request.column]};
    call.pool->drafts = 0;
  }
  const bool joins = !calls.empty() && calls.back().pool == call.pool && call.packed &&
                     contract_.has(Feature::several_requests) &&
                     std::ssize(calls.back().sequences) < contract_.max_batch;
  (joins ? calls.back() : calls.emplace_back(std::move(call))).sequences.push_back(std::move(sequence));
}

std::vector<Call> Engine::next_calls() const {
  std::vector<Call> calls;
  for (const bool each_token : {false, true}) {
    for (const Request& request : requests_) {
      if (request.scheduled > 0 && stores_each_token(request) == each_token) add_to(calls, request);
    }
  }
  return calls;
}

}  // namespace attnfuzz::delta
