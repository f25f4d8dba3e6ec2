#include "recording/attention/appended.hpp"

#include <cmath>
#include <set>
#include <utility>

#include "oracle/attention/cpu/key_cache.hpp"
#include "oracle/attention/written_rows.hpp"
#include "recording/attention/arrangement.hpp"
#include "recording/numbers.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::recording {
namespace {

Grid appended_grid(const Array& array, const Grid& cache, const Arrangement& call) {
  Grid grid = grid_of(array, call.q.layout);
  if (grid.outer.size != call.q.outer.size || grid.head.size != cache.head.size ||
      grid.column.size != cache.column.size || !cache.further_columns.empty()) {
    reject("{} must have the batch of {}, and the heads and head size of {}", array.title(),
           call.q.array.title(), cache.array.title());
  }
  if (!call.scaled.empty()) {
    check_numeric(array);
  } else if (array.storage != cache.array.storage) {
    reject("{} is stored as {} and {} as {}, but all of a request's keys must have the same type", array.name,
           array.storage.name(), cache.array.name, cache.array.storage.name());
  }
  return grid;
}

void read_tables(const TensorsByRole& tensors, const Settings& settings, Arrangement& call, Appended& added) {
  if (!tensors.has(Role::rotary_cos) || !tensors.has(Role::rotary_sin))
    throw Error("rotary_cos and rotary_sin must both be present");
  added.cos = tensors.inputs.at(Role::rotary_cos);
  added.sin = tensors.inputs.at(Role::rotary_sin);
  if (!call.scaled.empty() || call.k.array.storage.may_be_fp8() || call.q.array.storage.may_be_fp8() ||
      settings.kv_fp8 || settings.q_fp8)
    reject_unmodelled(added.cos.name, " with 8-bit or scaled inputs");
  for (const Array* table : {&added.cos, &added.sin}) {
    check_numeric(*table);
    if (table->rank() != 2 || table->shape != added.cos.shape || table->last_size() == 0 ||
        2 * table->last_size() > call.q.column.size) {
      reject("{} must be [positions, at most {}], and both tables must have that shape", table->title(),
             call.q.column.size / 2);
    }
  }
  added.rotary = {2 * static_cast<int>(added.cos.last_size()), settings.rotary_interleaved.value_or(true)};
  if (!settings.rotary_interleaved) {
    call.notes.emplace_back(
        "the rotation is taken to pair neighbouring columns, as FlashAttention's default does "
        "(--rotary-interleaved)");
  }
}

/// Rotates rows with a recording's tables.
class TableRotation {
 public:
  /// Tables of raw 16-bit words are taken to have Q's type.
  TableRotation(const Appended& added, Dtype dtype, std::vector<Bytes>& kept)
      : rotary_(added.rotary.value_or(Rotary{})), cos_array_(added.cos) {
    if (!added.rotary) return;
    const auto view = [&](const Array& table) {
      const Dtype type = table.storage.is_raw_words() && dtype != Dtype::fp32
                             ? dtype
                             : table.storage.dtype_among(k16BitDtypes).value_or(Dtype::fp32);
      return views_of(grid_of(table, "td"), {{.len = table.shape[0]}}, type, kept).front();
    };
    cos_ = view(added.cos);
    sin_ = view(added.sin);
  }

  const Rotary& rotary() const { return rotary_; }
  /// Whether any row was turned by an angle at which the result can need rounding.
  bool has_rounded() const { return has_rounded_; }

  void rotate(std::int64_t position, std::span<float> row) {
    if (rotary_.size > 0 && position >= cos_array_.shape[0])
      reject("{} has no row for position {}", cos_array_.title(), position);
    for (int pair = 0; pair < rotary_.size / 2; ++pair) {
      const auto [first, second] = rotary_.columns_of(pair);
      const double cos = cos_.at(position, 0, pair);
      const double sin = sin_.at(position, 0, pair);
      has_rounded_ = has_rounded_ || cos * sin != 0 || std::abs(cos + sin) != 1;
      const double x = row[first];
      const double y = row[second];
      row[first] = to_fp32(x * cos - y * sin);
      row[second] = to_fp32(x * sin + y * cos);
    }
  }

 private:
  Rotary rotary_;
  Array cos_array_;
  TensorView cos_;
  TensorView sin_;
  bool has_rounded_ = false;
};

/// Returns a copy of a view, whose row at each token and head is what `fill` leaves in its last argument.
TensorView rebuilt(Dtype dtype, std::int64_t tokens, const Grid& grid, std::vector<Bytes>& kept,
                   const std::function<void(std::int64_t, int, std::span<float>)>& fill) {
  const std::int64_t heads = grid.head.size;
  std::vector<float> row(grid.column.size);
  const Scratch copy(saturating_product({tokens, heads, grid.column.size, bytes_of(dtype)}));
  std::byte* target = copy.data();
  for (std::int64_t n = 0; n < tokens * heads; ++n) {
    fill(n / heads, static_cast<int>(n % heads), row);
    for (const float value : row) store(dtype, value, std::exchange(target, target + bytes_of(dtype)));
  }
  return {kept.emplace_back(copy.bytes()).data(), dtype, heads * grid.column.size, grid.column.size};
}

/// The new rows of K or V.
class NewRows {
 public:
  NewRows(const Arrangement& call, bool is_k, Dtype dtype, TableRotation& rotation, std::vector<Bytes>& kept)
      : call_(call),
        added_(call.appended.value()),
        is_k_(is_k),
        rotation_(rotation),
        given_(views_of(is_k ? added_.k : added_.v, added_.places, dtype, kept)) {}

  /// Says what is wrong with the first wrong row of a request's cache, or returns an empty text.
  std::string first_wrong(std::size_t b, const oracle::RequestInputs& request) {
    std::vector<float> wanted(cache().column.size);
    for (std::int64_t token = first_new(b); token < request.kv_len; ++token) {
      for (int head = 0; head < cache().head.size; ++head) {
        read_new(b, token, head, wanted);
        const std::string wrong = wrong_in_row(b, request, token, head, wanted);
        if (wrong.empty()) continue;
        return fmt::format("{} of request {}, position {}, head {}, {}", is_k_ ? "k" : "v", b, token, head,
                           wrong);
      }
    }
    return "";
  }

  void put_in(std::size_t b, oracle::RequestInputs& request, std::vector<Bytes>& kept) {
    TensorView& view = is_k_ ? request.k : request.v;
    view = rebuilt(view.dtype, request.kv_len, cache(), kept,
                   [&](std::int64_t token, int head, std::span<float> row) {
                     if (token < first_new(b)) return oracle::read_vector(view, token, head, row);
                     read_new(b, token, head, row);
                   });
  }

 private:
  const Grid& cache() const { return is_k_ ? call_.k : call_.v; }
  std::int64_t first_new(std::size_t b) const { return call_.lengths.kv[b].len - added_.places[b].len; }

  void read_new(std::size_t b, std::int64_t token, int head, std::span<float> row) {
    oracle::read_vector(given_[b], token - first_new(b), head, row);
    if (is_k_) rotation_.rotate(call_.lengths.kv[b].left_pad + token, row);
  }

  std::string wrong_in_row(std::size_t b, const oracle::RequestInputs& request, std::int64_t token, int head,
                           std::span<const float> wanted) const {
    if (!call_.scaled.empty()) {
      const ScaledGrid& scaled = is_k_ ? call_.scaled.front() : call_.scaled.back();
      const oracle::Descale descale = request.descales.of(head);
      return oracle::judge_quantised_row(scaled.rows(),
                                         scaled.plain_row(call_.lengths.kv[b], token, head).data(), wanted,
                                         is_k_ ? descale.k : descale.v);
    }
    const TensorView& view = is_k_ ? request.k : request.v;
    std::vector<double> bounds(wanted.size());
    for (int pair = 0; is_k_ && pair < rotation_.rotary().size / 2; ++pair) {
      const auto [first, second] = rotation_.rotary().columns_of(pair);
      bounds[first] = oracle::rotation_bound(view.dtype, wanted[first], wanted[second]);
      bounds[second] = oracle::rotation_bound(view.dtype, wanted[second], wanted[first]);
    }
    for (int c = 0; c < std::ssize(wanted); ++c) {
      const float got = view.at(token, head, c);
      if (got == round_to(view.dtype, wanted[c]) || (std::isnan(got) && std::isnan(wanted[c]))) continue;
      if (!(std::abs(double{got} - wanted[c]) <= bounds[c]))
        return fmt::format("column {}: got {}, and the new value is {}", c, got, wanted[c]);
    }
    return "";
  }

  const Arrangement& call_;
  const Appended& added_;
  bool is_k_;
  TableRotation& rotation_;
  std::vector<TensorView> given_;
};

}  // namespace

std::optional<Appended> find_appended(const TensorsByRole& tensors, const Settings& settings,
                                      Arrangement& call) {
  const Array* table = tensors.find(tensors.has(Role::rotary_cos) ? Role::rotary_cos : Role::rotary_sin);
  if (!tensors.has(Role::k_new) && !tensors.has(Role::v_new)) {
    if (table != nullptr) reject_unmodelled(table->name, " without new keys (k_new, v_new)");
    return std::nullopt;
  }
  if (!tensors.has(Role::k_new) || !tensors.has(Role::v_new) || call.v_in_k || tensors.has(Role::k_extend))
    throw Error("k_new and v_new must both be present, together with a cache of K and one of V");
  Appended added{appended_grid(tensors.inputs.at(Role::k_new), call.k, call),
                 appended_grid(tensors.inputs.at(Role::v_new), call.v, call), call.lengths.appended};
  if (added.k.token.size != added.v.token.size)
    reject("{} and {} may differ only in head size", added.k.array.title(), added.v.array.title());
  std::set<std::int64_t> used;
  for (std::size_t b = 0; tensors.has(Role::cache_batch_idx) && b < added.places.size(); ++b) {
    const Place& place = call.lengths.kv[b];
    if (place.len == 0 || used.insert(place.locate(call.k, place.len - 1).first).second) continue;
    reject("{} gives two requests the same cache, so either may overwrite the other's new keys",
           tensors.inputs.at(Role::cache_batch_idx).name);
  }
  if (table != nullptr) read_tables(tensors, settings, call, added);
  return added;
}

AppendedOutcome apply_appended(const Arrangement& call, const Settings& settings,
                               std::span<oracle::RequestInputs> requests, std::vector<Bytes>& kept,
                               Notes& notes) {
  if (requests.empty()) return {};
  const Appended& added = call.appended.value();
  const oracle::RequestInputs first = requests.front();
  const Options& options = settings.options;
  const bool has_mask =
      options.causal || options.window_left >= 0 || options.window_right >= 0 || options.chunk > 0;
  const bool advances = call.mistake == &kQAlwaysAdvances || (has_mask && call.mistake != &kQNeverAdvances);
  TableRotation rotation(added, first.q.dtype, kept);
  for (std::size_t b = 0; added.rotary && call.mistake != &kQNotRotated && b < requests.size(); ++b) {
    TensorView& q = requests[b].q;
    const std::int64_t pad = call.mistake == &kQWithoutPad ? 0 : call.lengths.kv[b].left_pad;
    const std::int64_t position = pad + requests[b].kv_len - added.places[b].len;
    q = rebuilt(q.dtype, requests[b].q_len, call.q, kept,
                [&](std::int64_t row, int head, std::span<float> to) {
                  oracle::read_vector(q, row, head, to);
                  rotation.rotate(position + (advances ? row : 0), to);
                });
  }
  const bool is_scaled = !call.scaled.empty();
  std::array both{NewRows(call, true, is_scaled ? first.q.dtype : first.k.dtype, rotation, kept),
                  NewRows(call, false, is_scaled ? first.q.dtype : first.v.dtype, rotation, kept)};
  std::string wrong;
  for (std::size_t b = 0; settings.cache_state != CacheState::before && b < requests.size(); ++b) {
    for (NewRows& rows : both) wrong = wrong.empty() ? rows.first_wrong(b, requests[b]) : wrong;
  }
  const std::string& name = added.k.array.name;
  if (!settings.cache_state && wrong.empty()) {
    add_note(notes, "the cache holds {}, so it is taken to be saved after the call (--cache-state)", name);
  } else if (!settings.cache_state && !call.outputs.empty()) {
    reject(
        "the cache does not hold the new keys and values ({}), so it was saved before the call or the "
        "kernel wrote it wrongly; give --cache-state before or --cache-state after",
        wrong);
  } else if (settings.cache_state != CacheState::after) {
    if (is_scaled) {
      reject(
          "writers differ in how they quantise {}, so a scaled cache must be saved after the call "
          "(--cache-state)",
          name);
    }
    add_note(notes, "the cache was saved before the call, so the writing of {} to it is not judged", name);
    for (std::size_t b = 0; b < requests.size(); ++b) {
      for (NewRows& rows : both) rows.put_in(b, requests[b], kept);
    }
    wrong.clear();
  }
  return {rotation.has_rounded(), wrong};
}

}  // namespace attnfuzz::recording
