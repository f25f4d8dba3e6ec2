#include "harness/attention/stages/stage_causes.hpp"

#include <algorithm>
#include <numeric>

#include "harness/attention/judging.hpp"
#include "harness/attention/stages/gather.hpp"
#include "harness/attention/stages/stored_values.hpp"
#include "problem/attention/stage_mistakes.hpp"

namespace attnfuzz {
namespace {

/// What a kernel with the mistake would attend to. `relist` gets a call with only the options and the lists.
struct StageMistake {
  const char* name;
  const char* text;
  std::function<void(Call& call, LogicalInputs& inputs)> misread;
  std::function<void(Call& call, const Request& request, int row, KeyList& list)> relist;
};

void add_list_mistakes(std::vector<StageMistake>& all) {
  const auto add = [&](const char* name, const char* text, decltype(StageMistake::relist) relist) {
    all.push_back({name, text, nullptr, std::move(relist)});
  };
  for (const ListMistake& mistake : list_mistakes()) {
    add(mistake.name, mistake.text,
        [edit = mistake.edit](const Call&, const Request&, int, KeyList& list) { edit(list); });
  }
  add("other_list", "each row takes its request's first list",
      [](const Call& call, const Request& request, int, KeyList& list) {
        list = key_list(call, request, 0);
      });
  add("other_list", "each row takes the next list, if its request has one",
      [](const Call& call, const Request& request, int row, KeyList& list) {
        list = key_list(call, request,
                        std::min(row / call.lists->block.rows + 1, lists_of(*call.lists, request) - 1));
      });
  add(kListsIgnored.name, kListsIgnored.text, [](const Call&, const Request& request, int, KeyList& list) {
    list = {std::vector<int>(request.kv_len), request.kv_len};
    std::iota(list.entries.begin(), list.entries.end(), 0);
  });
  add("causal", "the causal mask is not applied to the listed keys",
      [](Call& call, const Request&, int, KeyList&) { call.options.causal = false; });
}

/// Gives each block of `tensor` the scale of the token and the block of `from_tensor` that `source` returns.
void move_scales(const Call& call, Tensor tensor, const StoredInputs& from, Tensor from_tensor,
                 StoredInputs& to,
                 const std::function<std::pair<std::int64_t, int>(std::int64_t token, int block)>& source) {
  const ScaledRows rows = scaled_rows(call, tensor);
  const std::vector<std::byte>& sources = from_tensor == Tensor::k ? from.k : from.v;
  std::vector<std::byte>& targets = tensor == Tensor::k ? to.k : to.v;
  if (sources.size() != targets.size()) return;
  const std::int64_t heads = call.heads.kv;
  const std::int64_t count = std::ssize(targets) / rows.plain_bytes();
  for (std::int64_t n = 0; n < count; ++n) {
    for (int b = 0; b < rows.blocks(); ++b) {
      const auto [token, block] = source(n / heads, b);
      const std::int64_t other = token * heads + n % heads;
      if (other >= count) continue;
      std::copy_n(&sources[other * rows.plain_bytes() + rows.scale_offset(block)],
                  bytes_of(rows.format().scale), &targets[n * rows.plain_bytes() + rows.scale_offset(b)]);
    }
  }
}

void add_scale_mistakes(const Call& failing, std::vector<StageMistake>& all) {
  using Source = std::pair<std::int64_t, int> (*)(std::int64_t token, int block, int blocks);
  const auto add = [&](const char* name, const char* text, const std::vector<std::array<Tensor, 2>>& moves,
                       Source source) {
    all.push_back({name, text, [=](Call& call, LogicalInputs& inputs) {
                     const StoredInputs before = inputs.stored;
                     for (const auto& [tensor, from] : moves) {
                       const int blocks = scaled_rows(call, tensor).blocks();
                       move_scales(
                           call, tensor, before, from, inputs.stored,
                           [&](std::int64_t token, int block) { return source(token, block, blocks); });
                     }
                     dequantise_cache(call, inputs);
                   }});
  };
  using enum Tensor;
  const Source same = [](std::int64_t token, int block, int) { return std::pair(token, block); };
  add(kScalesOfKForV.name, kScalesOfKForV.text, {{v, k}}, same);
  add("scales_swapped", "the scales of K and V are exchanged", {{k, v}, {v, k}}, same);
  add(kFirstScaleOfRow.name, kFirstScaleOfRow.text, {{k, k}, {v, v}},
      [](std::int64_t token, int, int) { return std::pair(token, 0); });
  add("first_scale", "every key takes the first key's scales", {{k, k}, {v, v}},
      [](std::int64_t, int block, int) { return std::pair(std::int64_t{0}, block); });
  const ScaledFormat& format = failing.scaled->format;
  if (format.place == ScalePlace::interleaved) {
    add("scale_order", "V's scales are interleaved, but are read in plain order", {{v, v}},
        [](std::int64_t token, int block, int blocks) {
          const std::int64_t index = token % 4 * blocks + block;
          return std::pair(token / 4 * 4 + index % 4, static_cast<int>(index / 4));
        });
  } else if (format.place == ScalePlace::apart) {
    add("scale_order", "V's scales are in plain order, but are read as if they were interleaved", {{v, v}},
        [](std::int64_t token, int block, int blocks) {
          const std::int64_t index = std::int64_t{4} * block + token % 4;
          return std::pair(token / 4 * 4 + index / blocks, static_cast<int>(index % blocks));
        });
  }
  if (format.has_descale) {
    all.push_back({"descale", "the descales of the whole tensors are left out",
                   [](Call& call, LogicalInputs&) { call.scaled->k_descale = call.scaled->v_descale = 1; }});
  }
  if (format.code != Code::e2m1 && format.code != Code::uint4) return;
  all.push_back({kNibblesExchanged.name, kNibblesExchanged.text, [](Call& call, LogicalInputs& inputs) {
                   for (const Tensor tensor : {k, v}) {
                     const ScaledRows rows = scaled_rows(call, tensor);
                     std::vector<std::byte>& bytes = tensor == k ? inputs.stored.k : inputs.stored.v;
                     for (std::int64_t n = 0; n < std::ssize(bytes); ++n) {
                       if (n % rows.plain_bytes() < rows.scale_offset(0))
                         bytes[n] = bytes[n] << 4U | bytes[n] >> 4U;
                     }
                   }
                   dequantise_cache(call, inputs);
                 }});
}

void add_rotary_mistakes(std::vector<StageMistake>& all) {
  using Position = std::int64_t (*)(const Call& call, std::int64_t request, std::int64_t row);
  const auto add = [&](const char* name, const char* text, Tensor tensor, void (*change)(Rotary&),
                       Position position) {
    all.push_back({name, text, [=](Call& call, LogicalInputs& inputs) {
                     change(*call.rotary);
                     const bool is_q = tensor == Tensor::q;
                     rotate_new_rows(
                         call, tensor,
                         [&](std::int64_t request, std::int64_t row) { return position(call, request, row); },
                         1, is_q ? inputs.stored.q : inputs.stored.k_new, is_q ? inputs.q : inputs.k);
                   }});
  };
  const Position right = [](const Call& call, std::int64_t request, std::int64_t row) {
    return rotary_position(call, request, row, true);
  };
  const auto none = [](Rotary& rotary) { rotary.size = 0; };
  const auto kept = [](Rotary&) {};
  add(kQNotRotated.name, kQNotRotated.text, Tensor::q, none, right);
  add("k_not_rotated", "the cache gets the rotated new keys, but attention reads them without their rotation",
      Tensor::k, none, right);
  add(
      "rotary_pairing", "Q is rotated with the other pairing of columns", Tensor::q,
      [](Rotary& rotary) { rotary.interleaved = !rotary.interleaved; }, right);
  add(kQAlwaysAdvances.name, kQAlwaysAdvances.text, Tensor::q, kept,
      [](const Call& call, std::int64_t request, std::int64_t row) {
        return rotary_position(call, request, row, false);
      });
  add(kQNeverAdvances.name, kQNeverAdvances.text, Tensor::q, kept,
      [](const Call& call, std::int64_t request, std::int64_t) {
        return rotary_position(call, request, 0, true);
      });
  add(kQWithoutPad.name, kQWithoutPad.text, Tensor::q, kept,
      [](const Call& call, std::int64_t request, std::int64_t row) {
        return rotary_position(call, request, row, true) - left_pad_of(call.placement, request);
      });
}

Verdict verdict_on(const ObservedCall& seen, const Call& call, const LogicalInputs& inputs, int threads) {
  return judge_call(call, seen.semantics, inputs, seen.outputs,
                    {oracle::Precision::cpu, threads, true, false}, false)
      .verdict;
}

Verdict verdict_under(const StageMistake& mistake, const ObservedCall& seen, int threads) {
  Call call = seen.given->call;
  LogicalInputs inputs = seen.given->inputs;
  if (mistake.misread) mistake.misread(call, inputs);
  if (!call.lists) return verdict_on(seen, call, inputs, threads);
  const Gathered rows = gathered(call, inputs, [&](const Request& request, int row, KeyList list) {
    Call changed{.options = call.options, .lists = call.lists};
    if (mistake.relist) mistake.relist(changed, request, row, list);
    return listed_keys(changed, request, row, list);
  });
  return verdict_on(seen, rows.call, rows.inputs, threads);
}

}  // namespace

std::vector<Cause> stage_causes(std::span<const ObservedCall* const> calls, int threads) {
  const Call& failing = calls.front()->given->call;
  std::vector<StageMistake> mistakes;
  if (failing.lists) add_list_mistakes(mistakes);
  if (failing.scaled) add_scale_mistakes(failing, mistakes);
  if (failing.rotary) add_rotary_mistakes(mistakes);
  std::vector<Cause> causes;
  for (const StageMistake& mistake : mistakes) {
    const auto fits = [&](const ObservedCall* seen) {
      const Verdict verdict = verdict_under(mistake, *seen, threads);
      return !verdict.mismatch && (seen != calls.front() || verdict.tally.judged > 0);
    };
    if (std::ranges::all_of(calls, fits)) causes.push_back({{{mistake.name}}, mistake.text});
  }
  return causes;
}

bool has_right_output(const ObservedCall& seen, int threads) {
  return !verdict_on(seen, seen.call, seen.inputs, threads).mismatch;
}

std::vector<Cause> statistics_causes(const ObservedCall& seen, int threads) {
  const oracle::Method method{oracle::Precision::cpu, threads};
  ObservedCall other = seen;
  LseBase& base = other.semantics.conventions.lse_base;
  base = base == LseBase::e ? LseBase::two : LseBase::e;
  if (!judge_statistics(other.call, other.semantics, other.inputs, other.outputs, method).mismatch)
    return {{{{"lse_base"}}, std::string("the logarithms are in base ").append(name_of(base))}};
  other.semantics = seen.semantics;
  other.outputs.lse = std::exchange(other.outputs.lse_of_keys, {});
  if (!seen.outputs.lse_of_keys.empty() && has_right_output(other, threads) &&
      !judge_statistics(other.call, other.semantics, other.inputs, other.outputs, method).mismatch)
    return {{{{"sinks_in_lse"}},
             "the log-sum-exp includes the sink, although the contract says that it does not"}};
  return {};
}

}  // namespace attnfuzz
