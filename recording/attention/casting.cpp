// Gives each array of a call its role.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "recording/attention/operands.hpp"
#include "recording/io/metadata.hpp"
#include "recording/roles.hpp"
#include "recording/unknown.hpp"

namespace attnfuzz::recording {
namespace {

using Words = std::vector<std::string>;

std::string listed(const Words& words) {
  constexpr std::size_t kShown = 12;
  Words shown;
  for (std::size_t i = 0; i < std::min(words.size(), kShown); ++i) shown.push_back(excerpt(words[i]));
  if (words.size() > kShown) shown.emplace_back("...");
  return words.empty() ? "none" : fmt::format("{}", fmt::join(shown, ", "));
}

class Casting {
 public:
  Casting(const Archive& archive, const Flags& flags) : archive_(archive), flags_(flags) {
    // Short lists, such as lengths, often lie among the options.
    for (const Entry& entry : archive.metadata) {
      const auto role = role_named(entry.key);
      if (role < Role::cu_seqlens || role >= Role::q_nope || is_among(plain_word(entry.value), "none null"))
        continue;
      const auto numbers = numbers_in(entry.value);
      if (!numbers || archive_.find(entry.key) != nullptr) continue;
      // Such as causal_mask=True, which says that there is a mask but does not give it.
      if (is_among(plain_word(entry.value), "true false") || (role >= Role::mask && numbers->size() == 1))
        continue;
      archive_.arrays.push_back(Array::of(entry.key, *numbers));
    }
  }

  TensorsByRole cast(const Settings& settings, Notes& notes) {
    for (const std::string& pair : flags_.tensors) assign(pair);
    for (const std::string& name : flags_.outputs) cast_.outputs.push_back({take(name, "--output")});
    if (flags_.lses != Words{"none"}) take_named_lses();
    for (const Array& array : archive_.arrays) take_by_name(array);
    if (settings.q_lens) replace(Role::q_lens, *settings.q_lens);
    if (settings.kv_lens) replace(Role::kv_lens, *settings.kv_lens);
    take_operands();
    take_tables();
    if (cast_.outputs.empty() && !flags_.inputs_only) cast_.outputs.push_back({only_output()});
    assemble_operands(cast_, settings, notes);
    require(Role::v);
    if (cast_.v_in_k) rule_out_other_uses();
    for (std::size_t i = 0; i < cast_.outputs.size(); ++i) cast_.outputs[i].lse = lse_of(i);
    gather_unused(notes);
    return std::move(cast_);
  }

 private:
  std::string contents() const {
    Words names;
    for (const Array& array : archive_.arrays) names.push_back(array.name);
    const auto unread = std::ranges::find_if(archive_.metadata, &Entry::unread);
    if (unread == archive_.metadata.end()) return "its arrays are: " + listed(names);
    return fmt::format("its arrays are: {}; and {} is {}, which attnfuzz does not read", listed(names),
                       excerpt(unread->key), unread->value);
  }

  Array take(const std::string& name, const char* flag) {
    const Array* array = archive_.find(name);
    if (array == nullptr) {
      const std::string lack = fmt::format("has no array {} for {}; {}", excerpt(name), flag, contents());
      if (std::string_view(flag) == "--output") throw NoOutput(lack);
      throw Error(lack);
    }
    used_.insert(name);
    return *array;
  }

  void assign(const std::string& pair) {
    const std::size_t equals = pair.find('=');
    const auto role = role_named(pair.substr(0, equals));
    if (equals == std::string::npos || !role) {
      throw Error(fmt::format("--tensor must be ROLE=NAME with one of the roles {}, not \"{}\"",
                              fmt::join(names(Role{}), ", "), pair));
    }
    Array array = take(pair.substr(equals + 1), "--tensor");
    assigned_.insert(*role);
    if (role == Role::out) return cast_.outputs.push_back({std::move(array)});
    if (role == Role::lse) return lses_.push_back(std::move(array));
    cast_.inputs.insert_or_assign(*role, std::move(array));
  }

  void take_named_lses() {
    for (const std::string& name : flags_.lses) lses_.push_back(take(name, "--lse"));
    if (!lses_.empty() && lses_.size() != std::max<std::size_t>(cast_.outputs.size(), 1))
      throw Error("--lse must name one array for each output");
  }

  void take_by_name(const Array& array) {
    const auto role = role_named(array.name);
    if (!role || role == Role::out || role == Role::lse || role >= Role::q_nope ||
        assigned_.contains(*role) || used_.contains(array.name))
      return;
    const auto [first, fresh] = cast_.inputs.try_emplace(*role, array);
    used_.insert(array.name);
    if (fresh) return;
    throw Error(fmt::format("both {0} and {1} could be {2}; give --tensor {2}={0} or --tensor {2}={1}",
                            first->second.name, array.name, name_of(*role)));
  }

  bool has(Role role) const { return cast_.find(role) != nullptr; }

  /// Fills a vacant role with an array that has one of its names, or else one of the `spare` names.
  bool fill(Role role, std::string_view spare = "") {
    for (const Array& array : archive_.arrays) {
      if (has(role) || used_.contains(array.name)) continue;
      if (role_named(array.name) == role || is_among(plain_word(array.name), spare))
        cast_.inputs.emplace(role, take(array.name, "--tensor"));
    }
    return has(role);
  }

  /// Until the parts are joined, the first stands for the whole.
  void fill_from_parts(Role whole, Role first, Role second) {
    if (has(whole) || !fill(first)) return;
    fill(second);
    require(second);
    cast_.inputs.emplace(whole, cast_.inputs.at(first));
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
    const std::string cache = plain_word(cast_.inputs.at(has(Role::k) ? Role::k : Role::kv).name);
    if (!cast_.is_paged() && (cache.ends_with("buffer") || cache.ends_with("cache")))
      fill(Role::block_table, kSlotTables);
    if (const Array* table = cast_.find(Role::block_table)) {
      if (is_among(plain_word(table->name), kSlotTables)) fill(Role::table_rows);
    } else if (cast_.is_paged()) {
      if (!has(Role::kv_last_page_len)) fill(Role::kv_lens, kSpareLengths);
      if (fill(Role::k_extend)) fill(Role::v_extend);
    }
    // Beside its cache sglang-jax takes the new keys, which must not pass for one of single slots.
    if (cast_.is_paged() && has(Role::k) && cast_.inputs.at(Role::k).rank() == 3)
      fill(Role::kv, "kv_cache_fused");
    fill(Role::tree_mask, kSpareTrees);
  }

  /// V was not found, and an absorbed call is only one reason for that.
  void rule_out_other_uses() const {
    for (const Array& array : archive_.arrays) {
      if (used_.contains(array.name)) continue;
      if (plain_word(array.name) == "indices")
        throw Error(
            "has indices, as sparse MLA does, which the oracle does not model; if they had no effect, give "
            "--ignore indices");
      if (array.shape != cast_.inputs.at(Role::v).shape || is_result_name(array.name)) continue;
      throw Error(fmt::format(
          "has no v; give --tensor v={0} if that is it, or --ignore {0} if V is the first columns of K",
          excerpt(array.name)));
    }
  }

  void replace(Role lengths, const std::vector<double>& values) {
    cast_.inputs.insert_or_assign(lengths, Array::of(flag_of(name_of(lengths)), values));
  }

  void require(Role role) const {
    if (cast_.find(role) != nullptr) return;
    throw Error(fmt::format("has no {0}; {1}. If one of them is it, give --tensor {0}=NAME", name_of(role),
                            contents()));
  }

  /// Unused arrays that are as large as Q, but for the head size.
  Words could_be_outputs() const {
    const auto rows = [](const Array& array) {
      return array.count() / std::max<std::int64_t>(array.shape.back(), 1);
    };
    const Array& q = cast_.inputs.at(Role::q);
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
    if (named.empty()) throw NoOutput("has no output; " + contents());
    std::string list = listed(named);
    std::erase(list, ' ');
    throw Error("does not say which output to judge; give --output " + list);
  }

  /// out_tpu goes with lse_tpu, a with a_lse or lse_a, and a lone output with lse.
  std::optional<Array> lse_of(std::size_t index) {
    if (!flags_.lses.empty() || !lses_.empty())
      return index < lses_.size() ? std::optional(lses_[index]) : std::nullopt;
    const std::string name = plain_word(cast_.outputs[index].out.name);
    const auto own = tag_of(name, Role::out);
    const auto is_out = [](const Array& array) { return role_named(array.name) == Role::out; };
    const bool lone = cast_.outputs.size() == 1 && could_be_outputs().empty() &&
                      std::ranges::none_of(archive_.arrays, is_out);
    for (const Array& array : archive_.arrays) {
      const auto tag = tag_of(array.name, Role::lse);
      if (tag && (tag == own || tag == name + "_" || tag == "_" + name || (lone && tag->empty())))
        return take(array.name, "--lse");
    }
    return std::nullopt;
  }

  void gather_unused(Notes& notes) {
    Words names;
    const auto is_unused = [&](const std::string& name) {
      return !used_.contains(name) && !is_setting(name) && !is_harmless(name);
    };
    for (const Array& array : archive_.arrays) {
      if (!is_unused(array.name)) continue;
      cast_.unused.arrays.push_back(array);
      names.push_back(array.name);
    }
    for (const Entry& entry : archive_.metadata) {
      if (!is_unused(entry.key) || is_among(plain_word(entry.value), "none null")) continue;
      cast_.unused.metadata.push_back(entry);
      names.push_back(entry.key);
    }
    if (names.empty()) return;
    notes.push_back("not used: " + listed(names));
    if (const Words others = could_be_outputs();
        !others.empty() && flags_.outputs.empty() && !flags_.inputs_only)
      notes.back() += fmt::format("; to compare outputs, give --output {},{}", cast_.outputs.front().out.name,
                                  excerpt(others.front()));
  }

  Archive archive_;
  const Flags& flags_;
  TensorsByRole cast_;
  std::vector<Array> lses_;
  std::set<Role> assigned_;
  std::set<std::string> used_;
};

}  // namespace

std::int64_t TensorsByRole::columns_of(Role role) const {
  const auto last = [](const Array& array) { return array.rank() == 0 ? 0 : array.shape.back(); };
  std::int64_t columns = last(inputs.at(role));
  if (const auto more = further_columns.find(role); more != further_columns.end()) {
    for (const Array& array : more->second) columns += last(array);
  }
  return columns;
}

TensorsByRole cast_roles(const Archive& archive, const Flags& flags, const Settings& settings, Notes& notes) {
  return Casting(archive, flags).cast(settings, notes);
}

}  // namespace attnfuzz::recording
