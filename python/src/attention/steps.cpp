// Passes the steps of an attention kernel to Python, with the members of Capacities and Call.
#include <cmath>

#include "python/src/subject.hpp"

namespace attnfuzz::python {
namespace {

void describe_call(const AttnfuzzCall& call, const AttnfuzzHostIndices& host, nb::dict& fields) {
  // clang-format off
  for (const auto& [name, tensor] : {std::pair{"q", &call.q}, {"k", &call.k}, {"v", &call.v}, {"out", &call.out},
       {"lse", &call.lse}, {"cu_seqlens_q", &call.cu_seqlens_q}, {"cu_seqlens_k", &call.cu_seqlens_k},
       {"seqused_k", &call.seqused_k}, {"block_table", &call.block_table}, {"alibi_slopes", &call.alibi_slopes},
       {"mask", &call.mask}, {"k_new", &call.k_new}, {"v_new", &call.v_new}, {"q_descale", &call.q_descale},
       {"k_descale", &call.k_descale}, {"v_descale", &call.v_descale}, {"seqused_q", &call.seqused_q},
       {"dout", &call.dout}, {"dlse", &call.dlse}, {"dq", &call.dq}, {"dk", &call.dk}, {"dv", &call.dv},
       {"dsinks", &call.dsinks}, {"dmask", &call.dmask}, {"key_lists", &call.indices},
       {"topk_length", &call.topk_length}, {"max_logits", &call.max_logits}, {"k_scale", &call.k_scale},
       {"v_scale", &call.v_scale}, {"rotary_cos", &call.rotary_cos}, {"rotary_sin", &call.rotary_sin},
       {"cache_batch_idx", &call.cache_batch_idx}, {"cache_leftpad", &call.cache_leftpad}})
    fields[name] = subject_tensor(*tensor);
  // clang-format on
  const auto bytes = static_cast<std::int64_t>(call.workspace_bytes);
  fields["workspace"] =
      subject_tensor({call.workspace, bytes > 0 ? 1 : 0, {ATTNFUZZ_INT, 8, 1}, {bytes}, {1}});
  fields["max_seqlen_q"] = call.max_seqlen_q;
  fields["max_seqlen_k"] = call.max_seqlen_k;
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    const auto& value = option.slot(call);
    if constexpr (Option<T, Slot>::kIsPerHead) {
      fields[option.in_python] = subject_tensor(value);
    } else if constexpr (std::is_same_v<T, bool> || std::is_enum_v<T>) {
      fields[option.in_python] = value != 0;
    } else {
      fields[option.in_python] = value;
    }
  });
  const std::int64_t head_size = call.q.shape[call.q.ndim - 1];
  fields["default_scale"] = call.softmax_scale == static_cast<float>(1 / std::sqrt(head_size));
  fields["cache_layout"] = call.cache_layout == nullptr ? nb::none() : nb::cast(call.cache_layout);
  fields["scaled_format"] = call.scaled.name == nullptr ? nb::none() : nb::cast(call.scaled.name);
  fields["block_rows"] = call.block_rows;
  fields["block_keys"] = call.block_keys;
  fields["rotary_interleaved"] = call.rotary_interleaved != 0;
  fields["num_splits"] = call.num_splits;
  fields["in_graph"] = call.in_graph != 0;
  fields["deterministic"] = call.deterministic != 0;
  fields["stream"] = reinterpret_cast<std::uintptr_t>(call.stream);

  const std::int64_t batch = call.seqused_k.shape[0];
  const std::int64_t page_size = host.block_table != nullptr ? call.k.shape[1] : 0;
  nb::list q_lens;
  nb::list pages;
  for (std::int64_t i = 0; i < batch; ++i) {
    q_lens.append(host.seqused_q != nullptr ? host.seqused_q[i]
                                            : host.cu_seqlens_q[i + 1] - host.cu_seqlens_q[i]);
    if (page_size == 0) continue;
    pages.append(list_of(host.block_table + i * call.block_table.strides[0],
                         (host.seqused_k[i] + page_size - 1) / page_size));
  }
  fields["q_lens"] = q_lens;
  fields["kv_lens"] = list_of(host.seqused_k, batch);
  fields["pages"] = pages;
  fields["page_size"] = page_size;
}

}  // namespace

void connect(attention::Operation /*operation*/, AttnfuzzSubject& subject) {
  subject.setup = [](const AttnfuzzCapacities* most, void**, std::size_t* bytes, AttnfuzzReason* reason) {
    const auto describe = [&](nb::dict& fields) {
      fields["sizes"] =
          nb::make_tuple(most->batch, most->total_q, most->max_seqlen_q, most->max_seqlen_k, most->q_heads,
                         most->kv_heads, most->qk_size, most->v_size, most->num_splits, most->total_k);
    };
    return run_step("setup", reason, describe,
                    [&](nb::handle size) { *bytes = nb::cast<std::size_t>(size); });
  };
  subject.plan = [](void*, const AttnfuzzCall* call, const AttnfuzzHostIndices* host,
                    AttnfuzzReason* reason) {
    return run_step("plan", reason, [&](nb::dict& fields) { describe_call(*call, *host, fields); });
  };
  subject.run = [](void*, const AttnfuzzCall*, AttnfuzzReason* reason) { return run_step("run", reason); };
  subject.teardown = [](void*) {
    AttnfuzzReason ignored;
    run_step("teardown", &ignored);
  };
}

void bind_options(nb::module_& module) {
  module.def("options", [] {
    nb::list rows;
    for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
      nb::object off = std::is_enum_v<T> ? nb::cast(false) : nb::none();
      if constexpr (std::is_arithmetic_v<T>) off = nb::cast(option.off());
      rows.append(nb::make_tuple(option.in_python, option.feature, option.aliases, option.is_opt_in, off));
    });
    return rows;
  });
}

}  // namespace attnfuzz::python
