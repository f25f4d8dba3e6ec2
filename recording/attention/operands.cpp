// Finds Q, K and V in arrays that hold several of them, or only part of one.
#include <fmt/format.h>

#include <cctype>

#include "problem/attention/validate.hpp"
#include "recording/attention/scaled.hpp"

namespace attnfuzz::recording {
namespace {

void join_columns(TensorsByRole& tensors, Role whole, Array first, Array second) {
  if (second.rank() >= 1 && second.rank() + 1 == first.rank())
    second = second.with_new_axis(second.rank() - 1);
  if (first.storage != second.storage) {
    reject("{} is stored as {} and {} as {}, but the parts of {} must have the same type", first.name,
           first.storage.name(), second.name, second.storage.name(), name_of(whole));
  }
  tensors.inputs.insert_or_assign(whole, std::move(first));
  tensors.further_columns[whole] = {std::move(second)};
}

void join_parts(TensorsByRole& tensors, Notes& notes) {
  const auto& all = tensors.inputs;
  if (const Array* qv = tensors.find(Role::qv)) {
    if (!all.contains(Role::k) || !all.contains(Role::v)) throw Error(qv->name + " needs both k and v");
    add_note(notes, "{} times {} is added to the scores, as in FlashAttention-3", qv->name,
             all.at(Role::v).name);
    join_columns(tensors, Role::q, *qv, all.at(Role::q));
    join_columns(tensors, Role::k, all.at(Role::v), all.at(Role::k));
    return;
  }
  if (all.contains(Role::q_nope) && all.contains(Role::q_pe))
    join_columns(tensors, Role::q, all.at(Role::q_nope), all.at(Role::q_pe));
  if (all.contains(Role::k_nope) && all.contains(Role::k_pe))
    join_columns(tensors, Role::k, all.at(Role::k_nope), all.at(Role::k_pe));
}

/// Returns V's head size from the setting, or else from the output. It is 0 if neither gives it.
std::int64_t v_size_of(const TensorsByRole& tensors, const Settings& settings) {
  if (settings.head_dim_v) return *settings.head_dim_v;
  if (tensors.outputs.empty()) return 0;
  const Array& q = tensors.inputs.at(Role::q);
  const std::int64_t rows = q.last_size() == 0 ? 0 : q.count() / q.last_size();
  const std::int64_t count = tensors.outputs.front().out.count();
  return rows == 0 || count % rows != 0 ? 0 : count / rows;
}

/// Recognises absorbed MLA, where the cache is as wide as Q and its first columns are V.
bool find_v_in_k(TensorsByRole& tensors, const Settings& settings, Notes& notes) {
  const Role role = tensors.has(Role::k) ? Role::k : Role::kv;
  const Array cache = tensors.inputs.at(role);
  std::int64_t columns = v_size_of(tensors, settings);
  // This is FlashMLA's default.
  if (columns == 0 && tensors.outputs.empty() && tensors.has(Role::indices)) columns = kAbsorbedHeads.v_size;
  // In DeepSeek-V4, V is all of K. Only a single head with lists or scales tells that from a fused cache.
  const bool may_be_all = (tensors.has(Role::indices) || !tensors.scaled.empty()) && cache.rank() >= 2 &&
                          (role == Role::k || cache.shape[cache.rank() - 2] == 1);
  if (tensors.columns_of(role) != tensors.columns_of(Role::q) || columns == 0 ||
      (columns == tensors.columns_of(role) && !may_be_all) || columns > cache.last_size() || cache.rank() > 4)
    return false;
  // These are the sizes of MLA before it is absorbed, where V is not part of K.
  if (tensors.columns_of(role) == kMlaHeads.qk_size && columns == kMlaHeads.v_size) return false;
  const auto values_in = [&](const Array& keys) {
    Array values = keys.sliced(keys.rank() - 1, 0, columns);
    values.name = "V of " + keys.name;
    return values;
  };
  tensors.inputs.insert_or_assign(Role::k, cache);
  tensors.inputs.emplace(Role::v, values_in(cache));
  if (const Array* keys = tensors.find(Role::k_extend); keys != nullptr && keys->last_size() > columns)
    tensors.inputs.emplace(Role::v_extend, values_in(*keys));
  tensors.v_in_k = true;
  add_note(notes, "there is no v, so it is taken to be the first {} columns of {}, as in absorbed MLA",
           columns, cache.name);
  return true;
}

/// Infers the value of --fused-kv from the shape, or throws an Error if the shape does not decide it.
/// `both_sizes` is the sum of K's and V's head sizes.
std::string fused_form(const Array& both, const Array& q, bool paged, std::int64_t both_sizes,
                       const Settings& settings) {
  std::vector<std::string> forms;
  if (both.rank() == 5 || (both.rank() == 4 && !paged)) {
    for (int axis = 0; axis < both.rank() - 2; ++axis) {
      if (both.shape[axis] == 2) forms.push_back(std::to_string(axis));
    }
  }
  // FlashInfer's NHD and HND name the last three axes, so axis 2 cannot be the one between K and V.
  if (forms.size() > 1 && is_among(settings.kv_layout, "nhd hnd")) std::erase(forms, "2");
  if (forms.empty() && both.rank() >= 3 && q.rank() > 0) {
    const bool wide = both.shape.back() == 2 * q.shape.back() || both.shape.back() == both_sizes;
    forms.emplace_back(wide ? "columns" : "heads");
  }
  if (forms.size() == 1) return forms.front();
  reject("cannot tell what separates K from V in {}; give --fused-kv {}", both.title(),
         forms.empty() ? "AXIS" : fmt::format("{}", fmt::join(forms, " or --fused-kv ")));
}

/// On a TPU, alternating heads are packed in groups that fill 32 bits: [P, S, 2H / n, n, D].
bool may_have_grouped_heads(const Array& both) {
  return both.rank() == 5 && both.shape[3] <= 4 && both.strides[2] == both.shape[3] * both.strides[3];
}

std::pair<Array, Array> split_kv(Array both, const std::string& how, std::int64_t k_size) {
  const bool own_axis = how.size() == 1 && std::isdigit(static_cast<unsigned char>(how[0])) != 0;
  if (!own_axis && how != "heads" && how != "columns")
    reject("--fused-kv must be the number of an axis, heads or columns, not \"{}\"", excerpt(how));
  if (how == "heads" && may_have_grouped_heads(both)) {
    both.shape[3] *= both.shape[2];
    both = both.at(2, 0);
  }
  const int axis = own_axis ? how[0] - '0' : both.rank() - (how == "heads" ? 2 : 1);
  const bool uneven = how == "columns" && k_size > 0;
  if (axis < 0 || axis >= both.rank() || (!uneven && both.shape[axis] % 2 != 0) ||
      (own_axis && both.shape[axis] != 2))
    reject("{} cannot be split into K and V by --fused-kv {}", both.title(), how);
  const std::int64_t size = both.shape[axis];
  if (own_axis) return {both.at(axis, 0), both.at(axis, 1)};
  if (how == "heads") return {both.sliced(axis, 0, size / 2, 2), both.sliced(axis, 1, size / 2, 2)};
  const std::int64_t cut = uneven ? k_size : size / 2;
  return {both.sliced(axis, 0, cut), both.sliced(axis, cut, size - cut)};
}

/// `scaled_k_bytes` is the width of a row of a scaled K, or 0.
void split_fused(TensorsByRole& tensors, const Settings& settings, Notes& notes, int scaled_k_bytes = 0) {
  const Array& both = tensors.inputs.at(Role::kv);
  const std::int64_t k_size = scaled_k_bytes > 0 ? scaled_k_bytes : tensors.columns_of(Role::q);
  const std::int64_t v_size = v_size_of(tensors, settings);
  std::int64_t both_sizes = v_size > 0 ? k_size + v_size : -1;
  if (scaled_k_bytes > 0) both_sizes = both.last_size() > k_size ? both.last_size() : -1;
  std::string how = settings.fused_kv;
  if (how.empty())
    how = fused_form(both, tensors.inputs.at(Role::q), tensors.is_paged(), both_sizes, settings);
  // [P, S, H, 2, D] is the same memory as [P, S, H, 2D].
  if (how == "columns" && both.rank() == 5 && both.shape[3] == 2) how = "3";
  // In a layout such as [P, S, 2H, D], the 2 belongs to the axis of the heads.
  if (how == "2" && both.rank() == 4 && settings.kv_layout.size() == 4) how = "heads";
  auto [k, v] = split_kv(both, how, both.last_size() == both_sizes ? k_size : 0);
  if (settings.fused_kv.empty()) {
    add_note(notes, "{} is taken to hold {} (--fused-kv)", both.name,
             how == "heads"     ? "K and V in alternating heads"
             : how == "columns" ? "V after K in its last axis"
                                : "K and V along axis " + how);
    if (how == "2" && may_have_grouped_heads(both)) tensors.ambiguous_kv_axis = how;
  }
  k.name = "K of " + both.name;
  v.name = "V of " + both.name;
  tensors.inputs.emplace(Role::k, std::move(k));
  tensors.inputs.emplace(Role::v, std::move(v));
}

/// K [P, H, D / x, S, x] and V [P, H, D, S] both become [P, H, S, D].
void ungroup_columns(TensorsByRole& tensors, Notes& notes) {
  const Array k = tensors.inputs.at(Role::k);
  Array& v = tensors.inputs.at(Role::v);
  if (v.rank() != 4 || k.shape[0] != v.shape[0] || k.shape[1] != v.shape[1] || k.shape[3] != v.shape[3] ||
      k.shape[2] == 0 || k.shape[2] > limits::kHeadSize || !tensors.is_paged()) {
    reject(
        "{} has five axes, as only the older vLLM's [P, H, D / x, S, x] does; that needs a block_table and a "
        "V of [P, H, D, S], and V is {}",
        k.title(), v.title());
  }
  add_note(notes, "{} and {} are read as the older vLLM's [P, H, D / x, S, x] and [P, H, D, S]", k.title(),
           v.title());
  std::swap(v.shape[2], v.shape[3]);
  std::swap(v.strides[2], v.strides[3]);
  tensors.inputs.at(Role::k) = k.at(2, 0);
  for (std::int64_t group = 1; group < k.shape[2]; ++group)
    tensors.further_columns[Role::k].push_back(k.at(2, group));
  tensors.kv_layout = "phsd";
}

void assemble_scaled(TensorsByRole& tensors, const ScaledFormat& format, const Settings& settings,
                     Notes& notes) {
  if (const Array* both = tensors.find(Role::kv)) {
    const int bytes = scaled_key_rows(tensors, format).stored_bytes();
    const bool has_one_head = both->rank() < 4 || (both->rank() == 4 && both->shape[2] == 1);
    if (settings.fused_kv.empty() && has_one_head && both->last_size() == bytes) {
      tensors.inputs.emplace(Role::k, *both);
    } else {
      split_fused(tensors, settings, notes, bytes);
    }
  }
  set_codes_aside(tensors, format);
  if (!tensors.has(Role::v)) find_v_in_k(tensors, settings, notes);
}

}  // namespace

void assemble_operands(TensorsByRole& tensors, const Settings& settings, Notes& notes) {
  join_parts(tensors, notes);
  const Array* both = tensors.find(Role::kv);
  for (const Role role : {Role::k, Role::v}) {
    if (const Array* own = tensors.find(role); own != nullptr && both != nullptr)
      reject_both(own->name, both->name);
  }
  if (const std::optional<ScaledFormat> format = choose_format(tensors, settings, notes)) {
    assemble_scaled(tensors, *format, settings, notes);
  } else if (tensors.has(Role::v)) {
    if (tensors.inputs.at(Role::k).rank() == 5 && tensors.further_columns.empty())
      ungroup_columns(tensors, notes);
  } else if (both == nullptr) {
    find_v_in_k(tensors, settings, notes);
  } else if (!settings.fused_kv.empty() || !find_v_in_k(tensors, settings, notes)) {
    split_fused(tensors, settings, notes);
  }
}

}  // namespace attnfuzz::recording
