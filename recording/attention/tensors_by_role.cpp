#include "recording/attention/tensors_by_role.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "problem/attention/validate.hpp"
#include "recording/attention/lists.hpp"
#include "recording/unknown.hpp"

namespace attnfuzz::recording {
namespace {

using Words = std::vector<std::string>;

class RoleAssigner {
 public:
  RoleAssigner(const Archive& archive, const Flags& flags) : archive_(archive), flags_(flags) {
    // Short lists, such as lengths, are often saved as metadata, so those are turned into arrays.
    for (const Entry& entry : archive.metadata) {
      const auto role = role_named(entry.key);
      if (role == Role::indices && !is_spelled(entry.value, "none null"))
        reject("{0} must be saved as an array; if it changes nothing, give --ignore {0}", excerpt(entry.key));
      if (role < Role::cu_seqlens || role >= Role::q_nope || is_spelled(entry.value, "none null")) continue;
      const auto numbers = numbers_in(entry.value);
      if (!numbers || archive_.find(entry.key) != nullptr) continue;
      // A value such as causal_mask=True says that there is a mask, but is not the mask.
      if (is_spelled(entry.value, "true false") || (role >= Role::mask && numbers->size() == 1)) continue;
      archive_.arrays.push_back(Array::of(entry.key, *numbers));
    }
  }

  TensorsByRole assign_all(const Settings& settings, Notes& notes) {
    for (const std::string& pair : flags_.tensors) assign(pair);
    for (const std::string& name : flags_.outputs) tensors_.outputs.push_back({take(name, "--output")});
    if (flags_.lses != Words{"none"}) {
      for (const std::string& name : flags_.lses) lses_.push_back(take(name, "--lse"));
      check_lse_count(lses_.size(), tensors_.outputs.size());
    }
    take_new_keys();
    for (const Array& array : archive_.arrays) take_by_name(array);
    for (const std::string& name : settings.scale_tensors) take_scale_tensor(name);
    drop_zero_pads();
    if (settings.q_lens) replace(Role::q_lens, *settings.q_lens);
    if (settings.kv_lens) replace(Role::kv_lens, *settings.kv_lens);
    take_operands();
    take_tables();
    take_lists(settings);
    if (tensors_.outputs.empty() && !flags_.inputs_only) tensors_.outputs.push_back({only_output()});
    assemble_operands(tensors_, settings, notes);
    require(Role::v);
    if (tensors_.v_in_k) rule_out_other_uses();
    for (std::size_t i = 0; i < tensors_.outputs.size(); ++i) tensors_.outputs[i].lse = lse_of(i);
    gather_unused(notes);
    return std::move(tensors_);
  }

 private:
  Array take(const std::string& name, const char* flag) {
    used_.insert(name);
    return array_for_flag(archive_, name, flag);
  }

  void assign(const std::string& pair) {
    const auto [role, name] = split_assignment(pair, role_named);
    Array array = take(name, "--tensor");
    assigned_.insert(role);
    if (role == Role::out) return tensors_.outputs.push_back({std::move(array)});
    if (role == Role::lse) return lses_.push_back(std::move(array));
    tensors_.inputs.insert_or_assign(role, std::move(array));
  }

  void take_by_name(const Array& array) {
    const auto role = role_named(array.name);
    if (!role || role == Role::out || role == Role::lse || role >= Role::q_nope ||
        assigned_.contains(*role) || used_.contains(array.name))
      return;
    const auto [first, fresh] = tensors_.inputs.try_emplace(*role, array);
    used_.insert(array.name);
    if (fresh) return;
    reject("both {0} and {1} could be {2}; give --tensor {2}={0} or --tensor {2}={1}", first->second.name,
           array.name, name_of(*role));
  }

  bool has(Role role) const { return tensors_.has(role); }

  /// Beside its caches, flash_attn_with_kvcache calls the new keys and values k and v.
  void take_new_keys() {
    const auto is_free = [&](const char* name) {
      return archive_.find(name) != nullptr && !used_.contains(name);
    };
    if (assigned_.contains(Role::k) || archive_.find("cache_seqlens") == nullptr || !is_free("k_cache"))
      return;
    if (is_free("k") && !has(Role::k_new)) tensors_.inputs.emplace(Role::k_new, take("k", "--tensor"));
    if (is_free("v") && is_free("v_cache") && !has(Role::v_new))
      tensors_.inputs.emplace(Role::v_new, take("v", "--tensor"));
  }

  void take_scale_tensor(const std::string& name) {
    const Role role = is_spelled(name, "k_scale") ? Role::k_scales : Role::v_scales;
    if (used_.contains(name)) return;
    if (has(role)) reject_both(tensors_.inputs.at(role).name, name);
    tensors_.inputs.emplace(role, take(name, "--tensor"));
  }

  void drop_zero_pads() {
    const Array* pads = tensors_.find(Role::cache_leftpad);
    if (pads != nullptr && std::ranges::count(pads->values(limits::kRequests), 0) == pads->count())
      tensors_.inputs.erase(Role::cache_leftpad);
  }

  void take_lists(const Settings& settings) {
    const Array& q = tensors_.inputs.at(Role::q);
    for (const Array& array : archive_.arrays) {
      if (role_named(array.name) != Role::indices || used_.contains(array.name)) continue;
      // FlashAttention's unpad_input returns the place of each packed token under this name.
      if (is_spelled(array.name, "indices") && q.rank() == 3 && array.shape == Shape{q.shape[0]}) continue;
      if (has(Role::indices)) reject_both(tensors_.inputs.at(Role::indices).name, array.name);
      tensors_.inputs.emplace(Role::indices, take(array.name, "--tensor"));
    }
    // The older vLLM has a workspace of this name, beside exp_sums.
    if (archive_.find("exp_sums") == nullptr) fill(Role::max_logits);
    tensors_.is_pool = is_pool_of_slots(tensors_, settings);
  }

  /// Fills a vacant role with an array that has one of its names, or else one of the `spare` names.
  bool fill(Role role, std::string_view spare = "") {
    for (const Array& array : archive_.arrays) {
      if (has(role) || used_.contains(array.name)) continue;
      if (role_named(array.name) == role || is_spelled(array.name, spare))
        tensors_.inputs.emplace(role, take(array.name, "--tensor"));
    }
    return has(role);
  }

  /// Handles MLA, where Q or K comes in two parts. The first stands for the whole until they are joined.
  void fill_from_parts(Role whole, Role first, Role second) {
    if (has(whole) || !fill(first)) return;
    fill(second);
    require(second);
    tensors_.inputs.emplace(whole, tensors_.inputs.at(first));
  }

  void take_operands() {
    fill(Role::q, kSpareQ);
    fill_from_parts(Role::q, Role::q_nope, Role::q_pe);
    require(Role::q);
    if (!has(Role::k) && fill(Role::kv, kSpareCache)) return;
    fill_from_parts(Role::k, Role::k_nope, Role::k_pe);
    require(Role::k);
    if (has(Role::v)) fill(Role::qv);
  }

  void take_tables() {
    const std::string cache = plain_word(tensors_.inputs.at(has(Role::k) ? Role::k : Role::kv).name);
    if (!tensors_.is_paged() && (cache.ends_with("buffer") || cache.ends_with("cache")))
      fill(Role::block_table, kSlotTables);
    if (const Array* table = tensors_.find(Role::block_table)) {
      if (is_spelled(table->name, kSlotTables)) fill(Role::table_rows);
    } else if (tensors_.is_paged()) {
      if (!has(Role::kv_last_page_len)) fill(Role::kv_lens, kSpareLengths);
      if (fill(Role::k_extend)) fill(Role::v_extend);
    }
    // sglang-jax passes the new keys beside its cache, and they must not be mistaken for the cache.
    if (tensors_.is_paged() && has(Role::k) && tensors_.inputs.at(Role::k).rank() == 3)
      fill(Role::kv, "kv_cache_fused");
    fill(Role::tree_mask, kSpareTrees);
  }

  /// V is assumed to lie inside K because no array was found for it. This refuses the other likely reasons.
  void rule_out_other_uses() const {
    for (const Array& array : archive_.arrays) {
      if (used_.contains(array.name)) continue;
      if (role_named(array.name) == Role::indices)
        reject("{} must have a list of keys for each row", array.title());
      if (array.shape != tensors_.inputs.at(Role::v).shape || is_result_name(array.name)) continue;
      reject(
          "has no v; give --tensor v={0} if that array is V, or --ignore {0} if V is the first columns of K",
          excerpt(array.name));
    }
  }

  void replace(Role lengths, const std::vector<double>& values) {
    tensors_.inputs.insert_or_assign(lengths, Array::of(flag_of(name_of(lengths)), values));
  }

  void require(Role role) const {
    if (!has(role))
      reject("has no {0}; {1}. If one of them is {0}, give --tensor {0}=NAME", name_of(role),
             contents_of(archive_));
  }

  /// Returns the unused arrays that have as many rows as Q, or that are named like an output.
  Words could_be_outputs() const {
    const auto rows = [](const Array& one) {
      return one.count() / std::max<std::int64_t>(one.last_size(), 1);
    };
    const Array& q = tensors_.inputs.at(Role::q);
    Words found;
    for (const Array& array : archive_.arrays) {
      if (used_.contains(array.name) || array.rank() < 2 || q.rank() < 2 || tag_of(array.name, Role::lse))
        continue;
      if (rows(array) == rows(q) || array.count() == q.count() || tag_of(array.name, Role::out))
        found.push_back(array.name);
    }
    return found;
  }

  Array only_output() {
    Words named;
    for (const Array& array : archive_.arrays) {
      if (role_named(array.name) == Role::out && !used_.contains(array.name)) named.push_back(array.name);
    }
    if (named.size() == 1) return take(named.front(), "--output");
    if (named.empty()) named = could_be_outputs();
    if (std::ranges::count(named, "o_extend") > 0) return take("o_extend", "--output");
    if (named.empty()) throw NoOutput("has no output; " + contents_of(archive_));
    std::string list = listed(named);
    std::erase(list, ' ');
    throw Error("does not say which output to judge; give --output " + list);
  }

  /// Pairs out_tpu with lse_tpu, x with x_lse or lse_x, and the only output with lse.
  std::optional<Array> lse_of(std::size_t index) {
    if (!flags_.lses.empty() || !lses_.empty())
      return index < lses_.size() ? std::optional(lses_[index]) : std::nullopt;
    const std::string name = plain_word(tensors_.outputs[index].out.name);
    const auto own = tag_of(name, Role::out);
    const auto is_out = [](const Array& array) { return role_named(array.name) == Role::out; };
    const bool lone = tensors_.outputs.size() == 1 && could_be_outputs().empty() &&
                      std::ranges::none_of(archive_.arrays, is_out);
    for (const Array& array : archive_.arrays) {
      const auto tag = tag_of(array.name, Role::lse);
      if (tag && (tag == own || tag == name + "_" || tag == "_" + name || (lone && tag->empty())))
        return take(array.name, "--lse");
    }
    return std::nullopt;
  }

  void gather_unused(Notes& notes) {
    tensors_.unused = unused_items(archive_, [&](const std::string& name) { return used_.contains(name); });
    Words names;
    for (const Array& array : tensors_.unused.arrays) names.push_back(array.name);
    for (const Entry& entry : tensors_.unused.metadata) names.push_back(entry.key);
    if (names.empty()) return;
    notes.push_back("not used: " + listed(names));
    if (const Words others = could_be_outputs();
        !others.empty() && flags_.outputs.empty() && !flags_.inputs_only)
      notes.back() += fmt::format("; to compare outputs, give --output {},{}",
                                  tensors_.outputs.front().out.name, excerpt(others.front()));
  }

  Archive archive_;
  const Flags& flags_;
  TensorsByRole tensors_;
  std::vector<Array> lses_;
  std::set<Role> assigned_;
  std::set<std::string> used_;
};

}  // namespace

std::int64_t TensorsByRole::columns_of(Role role) const {
  std::int64_t columns = inputs.at(role).last_size();
  if (const auto more = further_columns.find(role); more != further_columns.end()) {
    for (const Array& array : more->second) columns += array.last_size();
  }
  return columns;
}

TensorsByRole assign_roles(const Archive& archive, const Flags& flags, const Settings& settings,
                           Notes& notes) {
  return RoleAssigner(archive, flags).assign_all(settings, notes);
}

}  // namespace attnfuzz::recording
