// A Python object as a subject, behind the same C interface as any other.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <string>

#include <unistd.h>
#include "harness/worker/channel.hpp"
#include "harness/worker/serve.hpp"
#include "problem/case.hpp"
#include "python/src/bindings.hpp"
#include "support/error.hpp"

namespace attnfuzz::python {
namespace {

struct Entry {
  nb::handle steps;  ///< Never released, since a worker keeps its subject until it exits.
  std::string name;
  std::string summary;
  std::string contract;
  AttnfuzzSubject subject{.device = ATTNFUZZ_CPU};
};

/// The C interface passes no context before `setup`. A worker opens only the subject that it loaded last.
std::deque<Entry>& entries() {
  static std::deque<Entry> all;
  return all;
}

/// `Status.UNCLEAR` of the Python package.
constexpr int kUnclear = 4;

/// A step raises nothing: it answers with a status, a reason and a value.
template <class Step>
AttnfuzzStatus ask(AttnfuzzReason* reason, Step step, const std::function<void(nb::handle)>& take = nullptr) {
  const nb::gil_scoped_acquire lock;
  try {
    const auto answer = nb::cast<nb::tuple>(step(entries().back().steps));
    const int status = nb::cast<int>(answer[0]);
    auto words = nb::cast<std::string>(answer[1]);
    if (status == kUnclear)
      return attnfuzz_because(reason, ATTNFUZZ_FAILED, words.append(kMayBeRefusal).c_str());
    if (status == ATTNFUZZ_OK && take) take(answer[2]);
    return attnfuzz_because(reason, static_cast<AttnfuzzStatus>(status), words.c_str());
  } catch (const nb::python_error& error) {
    return attnfuzz_because(reason, ATTNFUZZ_FAILED, error.what());
  }
}

nb::list list_of(const std::int32_t* values, std::int64_t count) {
  nb::list list;
  for (std::int64_t i = 0; i < count; ++i) list.append(values[i]);
  return list;
}

nb::dict call_fields(const AttnfuzzCall& call, const AttnfuzzHostIndices& host, AttnfuzzDevice device) {
  using Member = std::pair<const char*, AttnfuzzTensor AttnfuzzCall::*>;
  using C = AttnfuzzCall;
  nb::dict fields;
  for (const auto& [name, member] : {Member{"q", &C::q},
                                     {"k", &C::k},
                                     {"v", &C::v},
                                     {"out", &C::out},
                                     {"lse", &C::lse},
                                     {"cu_seqlens_q", &C::cu_seqlens_q},
                                     {"cu_seqlens_k", &C::cu_seqlens_k},
                                     {"seqused_k", &C::seqused_k},
                                     {"block_table", &C::block_table},
                                     {"alibi_slopes", &C::alibi_slopes},
                                     {"mask", &C::mask},
                                     {"k_new", &C::k_new},
                                     {"v_new", &C::v_new},
                                     {"q_descale", &C::q_descale},
                                     {"k_descale", &C::k_descale},
                                     {"v_descale", &C::v_descale}}) {
    fields[name] = tensor_object(call.*member, device);
  }
  const AttnfuzzTensor workspace{call.workspace,
                                 call.workspace == nullptr ? 0 : 1,
                                 {ATTNFUZZ_INT, 8, 1},
                                 {static_cast<std::int64_t>(call.workspace_bytes)},
                                 {1}};
  fields["workspace"] = tensor_object(workspace, device);
  fields["max_seqlen_q"] = call.max_seqlen_q;
  fields["max_seqlen_k"] = call.max_seqlen_k;
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    const auto& value = option.slot(call);
    if constexpr (Option<T, Slot>::kIsPerHead) {
      fields[option.in_python] = tensor_object(value, device);
    } else if constexpr (std::is_same_v<T, bool> || std::is_enum_v<T>) {
      fields[option.in_python] = value != 0;
    } else {
      fields[option.in_python] = value;
    }
  });
  fields["cache_layout"] = call.cache_layout == nullptr ? nb::none() : nb::cast(call.cache_layout);
  fields["num_splits"] = call.num_splits;
  fields["in_graph"] = call.in_graph != 0;
  fields["stream"] = reinterpret_cast<std::uintptr_t>(call.stream);

  const std::int64_t batch = call.seqused_k.shape[0];
  fields["q_starts"] = list_of(host.cu_seqlens_q, batch + 1);
  fields["kv_lens"] = list_of(host.seqused_k, batch);
  nb::list pages;
  for (std::int64_t i = 0; host.block_table != nullptr && i < batch; ++i) {
    const std::int64_t page_size = call.k.shape[1];
    pages.append(list_of(host.block_table + i * call.block_table.strides[0],
                         (host.seqused_k[i] + page_size - 1) / page_size));
  }
  fields["pages"] = pages;
  return fields;
}

AttnfuzzStatus set_up(const AttnfuzzCapacities* most, void** /*state*/, std::size_t* workspace_bytes,
                      AttnfuzzReason* reason) {
  return ask(
      reason,
      [&](nb::handle steps) {
        return steps.attr("setup")(most->batch, most->total_q, most->max_seqlen_q, most->max_seqlen_k,
                                   most->q_heads, most->kv_heads, most->qk_size, most->v_size,
                                   most->num_splits);
      },
      [&](nb::handle bytes) { *workspace_bytes = nb::cast<std::size_t>(bytes); });
}

AttnfuzzStatus plan(void* /*state*/, const AttnfuzzCall* call, const AttnfuzzHostIndices* host,
                    AttnfuzzReason* reason) {
  return ask(reason, [&](nb::handle steps) {
    return steps.attr("plan")(call_fields(*call, *host, entries().back().subject.device));
  });
}

AttnfuzzStatus run(void* /*state*/, const AttnfuzzCall* /*call*/, AttnfuzzReason* reason) {
  return ask(reason, [](nb::handle steps) { return steps.attr("run")(); });
}

void tear_down(void* /*state*/) {
  AttnfuzzReason ignored;
  ask(&ignored, [](nb::handle steps) { return steps.attr("teardown")(); });
}

bool has_tuned() {
  const nb::gil_scoped_acquire lock;
  return nb::cast<bool>(entries().back().steps.attr("has_tuned")());
}

AttnfuzzPart part_of(nb::handle pair) { return {nb::cast<int>(pair[0]), nb::cast<int>(pair[1])}; }

/// Python has checked the sizes.
void take_split(nb::handle given, AttnfuzzSplit& answer) {
  int slot = 0;
  for (const nb::handle request : given["order"]) answer.order[slot++] = nb::cast<int>(request);
  answer.decodes = part_of(given["decodes"]);
  answer.prefills = part_of(given["prefills"]);
  const nb::object three_way = given["three_way"];
  answer.has_three_way = nb::len(three_way) == 3 ? 1 : 0;
  for (int i = 0; i < 3 * answer.has_three_way; ++i) answer.three_way[i] = part_of(three_way[i]);
  for (const nb::handle piece : given["pieces"]) {
    if (answer.piece_count++ >= answer.piece_capacity) continue;
    answer.pieces[answer.piece_count - 1] = {nb::cast<int>(piece[0]), nb::cast<int>(piece[1]),
                                             nb::cast<int>(piece[2]), nb::cast<int>(piece[3])};
  }
}

AttnfuzzStatus split(const AttnfuzzBatch* batch, AttnfuzzSplit* answer, AttnfuzzReason* reason) {
  return ask(
      reason,
      [&](nb::handle steps) {
        return steps.attr("split")(
            list_of(batch->scheduled, batch->requests), list_of(batch->computed, batch->requests),
            list_of(batch->prompt, batch->requests), batch->padding_tokens, batch->threshold,
            batch->uniform != 0, batch->short_extends_as_decodes != 0, batch->reorder != 0,
            list_of(batch->cuts, batch->cut_count));
      },
      [&](nb::handle given) { take_split(given, *answer); });
}

AttnfuzzStatus merge(const AttnfuzzMerge* call, AttnfuzzReason* reason) {
  return ask(reason, [&](nb::handle steps) {
    nb::dict fields;
    for (const auto& [name, tensor] : {std::pair{"a", &call->a},
                                       {"a_lse", &call->a_lse},
                                       {"b", &call->b},
                                       {"b_lse", &call->b_lse},
                                       {"out", &call->out},
                                       {"lse", &call->lse}})
      fields[name] = tensor_object(*tensor, entries().back().subject.device);
    fields["stream"] = reinterpret_cast<std::uintptr_t>(call->stream);
    return steps.attr("merge")(fields);
  });
}

LoadedSubject add_entry(nb::handle steps) {
  const auto text = [&](const char* name) { return nb::cast<std::string>(steps.attr(name)); };
  Entry& entry =
      entries().emplace_back(Entry{steps.inc_ref(), text("name"), text("summary"), text("contract")});
  entry.subject = {ATTNFUZZ_ABI_MAJOR,
                   ATTNFUZZ_ABI_MINOR,
                   entry.name.c_str(),
                   entry.summary.c_str(),
                   nb::cast<bool>(steps.attr("on_gpu")) ? ATTNFUZZ_CUDA : ATTNFUZZ_CPU,
                   entry.contract.c_str()};
  if (nb::cast<bool>(steps.attr("is_planner"))) {
    entry.subject.split = split;
  } else if (nb::cast<bool>(steps.attr("is_merger"))) {
    entry.subject.merge = merge;
  } else {
    entry.subject.setup = set_up;
    entry.subject.plan = plan;
    entry.subject.run = run;
    entry.subject.teardown = tear_down;
  }
  return {.entry = &entry.subject,
          .has_tuned = has_tuned,
          .device_name = text("device_name"),
          .amendable = nb::cast<bool>(steps.attr("amendable")),
          .untested = {nb::cast<std::vector<std::string>>(steps.attr("default_parameters")),
                       nb::cast<bool>(steps.attr("has_gradients"))},
          .has_default_budget = nb::cast<bool>(steps.attr("has_default_budget"))};
}

int serve_python(nb::handle load) {
  const nb::gil_scoped_release unlocked;
  return serve([load](const std::string& target) {
    const nb::gil_scoped_acquire lock;
    try {
      const nb::object loaded = load(nb::bytes(target.data(), target.size()));
      if (nb::isinstance<nb::str>(loaded)) throw Error(nb::cast<std::string>(loaded));
      std::vector<LoadedSubject> subjects;
      for (const nb::handle steps : loaded) subjects.push_back(add_entry(steps));
      return subjects;
    } catch (const nb::python_error& error) {
      throw Error(error.what());
    }
  });
}

void answer_once(nb::handle answer) {
  const auto request = receive_message(STDIN_FILENO);
  if (!request) return;
  try {
    send_message(STDIN_FILENO, Tag::answer, nb::cast<std::string>(answer(request->body)));
  } catch (const nb::python_error& error) {
    send_message(STDIN_FILENO, Tag::error, error.what());
  }
}

/// Runs a case on `steps` in host memory, and judges nothing. Returns the detail of any failure.
std::string rehearse_python(const std::string& case_file, const std::string& contract_file,
                            nb::handle steps) {
  const Outcome outcome = rehearse(
      parse_case(case_file), parse_contract(contract_file), [](const GuardedTensors&) {},
      add_entry(steps).entry);
  return outcome.failure ? outcome.failure->detail : "";
}

/// The table of options. `off` is the value that a Call has when the option is off.
nb::list option_rows() {
  nb::list rows;
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    nb::dict row;
    row["name"] = option.in_python;
    row["feature"] = option.feature;
    row["aliases"] = option.aliases;
    row["is_opt_in"] = option.is_opt_in;
    if constexpr (std::is_arithmetic_v<T>) {
      row["off"] = option.off();
    } else {
      row["off"] = std::is_enum_v<T> ? nb::cast(false) : nb::none();
    }
    rows.append(row);
  });
  return rows;
}

nb::list format_rows() {
  nb::list rows;
  for (const Dtype dtype : every<Dtype>()) {
    const Format format = format_of(dtype);
    rows.append(nb::make_tuple(format.name, format.library_name, format.bits, format.largest));
  }
  return rows;
}

}  // namespace

void bind_subject(nb::module_& module) {
  module.def("serve", serve_python);
  module.def("report_progress", report_progress);
  module.def("rehearse", rehearse_python);
  module.def("options", option_rows);
  module.def("formats", format_rows);
  module.def("answer_once", answer_once);
  module.def("check_contract", [](const std::string& text) { parse_contract(text); });
  module.def("amended_contract", [](const std::string& base, const std::string& changes) {
    return amended_contract(base, changes);
  });
}

}  // namespace attnfuzz::python
