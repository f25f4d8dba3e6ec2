#include "recording/delta/names.hpp"

#include <set>

#include "problem/delta/rule.hpp"
#include "recording/roles.hpp"
#include "recording/settings.hpp"
#include "recording/unknown.hpp"

namespace attnfuzz::recording {
namespace {

/// These are the names of flash-linear-attention, vLLM, SGLang, Transformers and onnxruntime.
constexpr std::array<std::string_view, names(DeltaRole{}).size()> kDeltaNames{
    "q query",
    "k key",
    "v value",
    "g gk gate decay log_decay",
    "beta",
    "out o output core_attn_out",
    "cu_seqlens cu_seq_lens query_start_loc",
    "initial_state h0 past_state initial_state_source",
    "final_state ht present_state last_recurrent_state",
    "state_indices ssm_state_indices initial_state_indices cache_indices",
    "num_accepted num_accepted_tokens",
    "has_initial_state",
    "a_log",
    "dt_bias"};

const SettingInfo kDeltaSettings[] = {
    {"algorithm", choices<delta::Algorithm>(),
     "How the kernel works, which decides its bound [whichever fits]"},
    {"chunk_size", "N,...", "The tokens in a chunk, or each number that it may be [64,32,16]"},
    {"gate_activation", choices<delta::Gate>(),
     "How g gives the logarithm of the decay [log, unless the file has A_log]"},
    {"lower_bound", "X", "The limit of a bounded gate", "gate_lower_bound"},
    {"l2norm", "true|false", "Whether the kernel normalises Q and K [false]",
     "use_qk_l2norm_in_kernel qk_l2_norm"},
    {"narrow_norm", "true|false", "Whether it does that in their own 16-bit type [false]"},
    {"beta_sigmoid", "true|false", "Whether it takes the sigmoid of beta [false]",
     "use_beta_sigmoid_in_kernel"},
    {"negative_eigenvalues", "true|false", "Whether it doubles that sigmoid [false]", "allow_neg_eigval"},
    {"v_first", "true|false", "Whether a state is [V, K] [whichever fits]",
     "state_v_first transpose_state_layout"},
    {"state_dtype", choices(kWideDtypes), "The type in which the kernel stored the states [as in the file]"},
    {"null_slot", "-1|0", "The entry of state_indices that means no slot"},
    {"growing_state", "true|false", "Whether to accept gates above 0, and a beta * |k|^2 above 2 [false]"}};

/// The delta rule shares these settings with attention. The last three are only for files.
const SettingInfo kSharedWithAttention[] = {{"scale", "", ""},
                                            {"layout", "", ""},
                                            {"dtype", "", "", "q_dtype"},
                                            {"out_dtype", "", "", "output_dtype"},
                                            {"head_first", "", ""},
                                            {"use_gate_in_kernel", "", ""},
                                            {"output_final_state", "", ""}};

/// These tune a kernel, or repeat what the tensors say.
constexpr std::string_view kHarmlessForDelta =
    "safe_gate disable_recompute inplace_final_state inplace_update return_intermediate_states use_graph "
    "max_num_seqs cu_seqlens_cpu chunk_indices chunk_offsets";

const SettingInfo* delta_setting_named(std::string_view key) {
  for (const std::span<const SettingInfo> table :
       {delta_settings(), std::span<const SettingInfo>(kSharedWithAttention)}) {
    for (const SettingInfo& info : table) {
      if (is_spelled(key, info.name) || is_spelled(key, info.other_names)) return &info;
    }
  }
  return nullptr;
}

}  // namespace

std::span<const SettingInfo> delta_settings() { return kDeltaSettings; }

std::optional<DeltaRole> delta_role_named(std::string_view name) {
  for (const DeltaRole role : every<DeltaRole>()) {
    if (is_spelled(name, kDeltaNames.at(static_cast<std::size_t>(role)))) return role;
  }
  return std::nullopt;
}

bool is_delta_call(const Archive& archive, const Flags& flags) {
  const auto is_own = [](const Array& array) {
    const std::optional<DeltaRole> role = delta_role_named(array.name);
    if (role == DeltaRole::initial_state || role == DeltaRole::final_state) return array.rank() == 4;
    return role == DeltaRole::beta && array.rank() >= 2;
  };
  // Beside attention, an array named g may be a gradient, but then it has as many axes as Q.
  const auto has = [&](std::string_view names, int rank) {
    return std::ranges::any_of(archive.arrays, [&](const Array& array) {
      return is_spelled(array.name, names) && array.rank() == rank;
    });
  };
  const auto is_given = [&](const SettingInfo& info) { return flags.settings.contains(info.name); };
  return flags.assigns("beta") || flags.assigns("g") || std::ranges::any_of(archive.arrays, is_own) ||
         (has("g log_decay", 3) && has("q query", 4)) || std::ranges::any_of(delta_settings(), is_given);
}

DeltaItems::DeltaItems(const Archive& archive, const Flags& flags) {
  for (const auto& [name, text] : flags.settings) {
    if (delta_setting_named(name) == nullptr)
      reject("{} is only for attention, and this call is one of the delta rule", flag_of(name));
    options_[name] = {flag_of(name), text};
  }
  if (!flags.lses.empty()) throw Error("--lse is only for attention, and this call is one of the delta rule");
  std::set<std::string> used(flags.outputs.begin(), flags.outputs.end());
  for (const std::string& pair : flags.tensors) {
    const auto [role, name] = split_assignment(pair, delta_role_named);
    tensors_[role] = array_for_flag(archive, name, "--tensor");
    used.insert(name);
  }
  const std::map<DeltaRole, Array> assigned = tensors_;
  const auto add_tensor = [&](DeltaRole role, const Array& array) {
    if (assigned.contains(role) || (role == DeltaRole::out && !flags.outputs.empty())) return;
    if (const auto [earlier, is_new] = tensors_.try_emplace(role, array); !is_new)
      reject_both(earlier->second.name, array.name);
  };
  for (const Array& array : archive.arrays) {
    if (used.contains(array.name)) continue;
    const bool is_scalar = array.count() == 1 && array.rank() <= 1 && array.storage.is_plain();
    if (const auto role = delta_role_named(array.name)) {
      add_tensor(*role, array);
    } else if (is_spelled(leaf_of(array.name), "gv")) {
      reject_unmodelled(array.name, ", a gate for each column of V");
    } else if (!is_scalar ||
               !add_option({array.name, fmt::format("{}", array.values(1).front()), array}, flags)) {
      continue;
    }
    used.insert(array.name);
  }
  for (const Entry& entry : archive.metadata) {
    const auto role = delta_role_named(leaf_of(entry.key));
    const auto numbers = role >= DeltaRole::cu_seqlens ? numbers_in(entry.value) : std::nullopt;
    if (numbers) add_tensor(*role, Array::of(entry.key, *numbers));
    if (numbers || add_option({entry.key, entry.value}, flags)) used.insert(entry.key);
  }
  const auto is_used = [&](const std::string& name) {
    return used.contains(name) || is_spelled(leaf_of(name), kHarmlessForDelta);
  };
  rule_out_unknown(unused_items(archive, is_used), [](const Unused& item) {
    const bool is_suspect =
        !is_spare_result(item.name) &&
        has_word(item.name, "state states norm sigmoid softplus accepted slots indices bias");
    return is_suspect ? "sounds like a part of the delta rule, but is not a name that attnfuzz knows" : "";
  });
}

bool DeltaItems::add_option(const OptionValue& stated, const Flags& flags) {
  const SettingInfo* setting = delta_setting_named(leaf_of(stated.origin));
  if (setting == nullptr || stated.is_none() || flags.settings.contains(setting->name))
    return setting != nullptr;
  const OptionValue& first = options_.try_emplace(setting->name, stated).first->second;
  const auto numbers = numbers_in(stated.text);
  if (plain_word(first.text) != plain_word(stated.text) && !(numbers && numbers == numbers_in(first.text))) {
    reject(R"({} is "{}" but {} is "{}"; give --ignore for the wrong one)", first.origin, excerpt(first.text),
           stated.origin, excerpt(stated.text));
  }
  return true;
}

const Array* DeltaItems::find(DeltaRole role) const {
  const auto found = tensors_.find(role);
  return found == tensors_.end() ? nullptr : &found->second;
}

const Array& DeltaItems::require(DeltaRole role) const {
  if (const Array* array = find(role)) return *array;
  const std::string lack = fmt::format(
      "is a call of the delta rule, but has no array for {0}; give --tensor {0}=NAME", name_of(role));
  if (role == DeltaRole::out) throw NoOutput(lack);
  throw Error(lack);
}

const OptionValue* DeltaItems::option(const char* name) const {
  const auto found = options_.find(name);
  return found == options_.end() || found->second.is_none() ? nullptr : &found->second;
}

}  // namespace attnfuzz::recording
