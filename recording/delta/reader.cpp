#include "recording/delta/reader.hpp"

#include <set>

#include "problem/delta/case.hpp"
#include "recording/numbers.hpp"

namespace attnfuzz::recording {
namespace {

/// Every entry of the outer axis, whole.
Places whole_places(const Grid& grid) {
  Places places;
  for (std::int64_t outer = 0; outer < grid.outer.size; ++outer) places.push_back({grid.token.size, outer});
  return places;
}

void check_shape(const Array& array, const Shape& wanted, const char* axes) {
  if (array.shape != wanted) reject("{} must be {}, which is {}", array.title(), axes, shape_text(wanted));
}

class DeltaReader {
  using Problem = oracle::linear::Problem;
  using enum DeltaRole;

 public:
  DeltaReader(const DeltaItems& items, const Array& output) : items_(items), out_(output) {}

  RecordedDelta read() {
    read_sizes();
    read_rule();
    read_rounding();
    read_tokens();
    check_growth();
    read_lengths();
    for (const bool v_first : state_orders()) recorded_.readings.push_back(with_states(v_first));
    return std::move(recorded_);
  }

 private:
  void read_sizes() {
    const Array& queries = items_.require(q);
    if (queries.rank() != 3 && queries.rank() != 4)
      reject("{} must be [B, T, H, K] or [T, H, K]", queries.title());
    const OptionValue* stated = items_.option("layout");
    layout_ = stated != nullptr            ? layout_letters("layout", stated->text, queries.rank())
              : queries.rank() == 3        ? "thd"
              : items_.is_on("head_first") ? "bhsd"
                                           : "bshd";
    const Grid of_q = grid_of(queries, layout_);
    const Grid of_v = grid_of(items_.require(v), layout_);
    batch_ = of_q.outer.size;
    per_entry_ = of_q.token.size;
    if (std::min({of_q.head.size, of_v.head.size, of_q.column.size, of_v.column.size, batch_}) < 1 ||
        of_v.head.size > delta::kMostHeads || of_q.column.size > delta::kLargestSize ||
        of_v.column.size > delta::kLargestSize || batch_ > delta::kMostSequences ||
        per_entry_ > delta::kMostTokens)
      reject("{} or {} has an empty axis, or more sequences, tokens, heads or columns than the limit",
             queries.title(), of_v.array.title());
    if (of_v.head.size % of_q.head.size != 0)
      reject("the heads of {} must be a multiple of those of {}", of_v.array.title(), queries.title());
    base_.heads = {static_cast<int>(of_q.head.size), static_cast<int>(of_v.head.size),
                   static_cast<int>(of_q.column.size), static_cast<int>(of_v.column.size)};
    base_.tokens = batch_ * per_entry_;
  }

  void read_rule() {
    delta::Rule& rule = base_.rule;
    const Array* gates = items_.find(g);
    rule.channel_gate = gates != nullptr && gates->rank() == std::ssize(layout_);
    rule.l2norm = items_.is_on("l2norm");
    rule.beta_sigmoid = items_.is_on("beta_sigmoid");
    rule.negative_eigenvalues = items_.is_on("negative_eigenvalues");
    if (const OptionValue* scale = items_.option("scale")) rule.scale = to_fp32(scale->number());
    const OptionValue* lowest = items_.option("lower_bound");
    if (lowest != nullptr) rule.lower_bound = to_fp32(lowest->number());
    if (!(rule.lower_bound < 0)) lowest->refuse("a negative number");
    const bool has_parameters = items_.find(a_log) != nullptr || items_.find(dt_bias) != nullptr;
    if (const OptionValue* stated = items_.option("gate_activation")) {
      rule.gate = stated->choice<delta::Gate>();
    } else if (items_.option("use_gate_in_kernel") != nullptr ? items_.is_on("use_gate_in_kernel")
                                                              : has_parameters) {
      rule.gate = lowest != nullptr ? delta::Gate::bounded : delta::Gate::softplus;
    }
    if (rule.gate == delta::Gate::softplus) items_.require(a_log);
    if (rule.gate == delta::Gate::log) return;
    items_.require(g);
    base_.a_log = per_head(a_log, 1);
    base_.dt_bias = per_head(dt_bias, rule.gate_size(base_.heads));
  }

  void read_rounding() {
    delta::Rounding& rounding = base_.rounding;
    const OptionValue* algorithm = items_.option("algorithm");
    if (algorithm != nullptr) rounding.algorithm = algorithm->choice<delta::Algorithm>();
    if (const OptionValue* size = items_.option("chunk_size"))
      rounding.chunk_sizes = size->wholes(1, delta::kLargestChunk);
    rounding.narrow_norm = items_.is_on("narrow_norm");
    recorded_.states_algorithm = algorithm != nullptr;
  }

  /// Returns a view in which the tokens of all entries of the batch follow one another.
  TensorView flat_view(const Grid& grid, Dtype dtype) {
    Places places = whole_places(grid);
    // A place with slots is always copied, and the copies of all places are contiguous.
    if (places.size() > 1 && grid.outer.stride != grid.token.size * grid.token.stride) {
      for (std::int64_t token = 0; token < grid.token.size; ++token) places.front().slots.push_back(token);
    }
    return views_of(grid, places, dtype, recorded_.kept).front();
  }

  TensorView constant(float value) {
    return {
        recorded_.kept.emplace_back(copy_of({reinterpret_cast<const char*>(&value), sizeof value})).data(),
        Dtype::fp32, 0, 0, 0};
  }

  TensorView per_head(DeltaRole role, std::int64_t columns) {
    const Array* array = items_.find(role);
    if (array == nullptr) return {};
    check_numeric(*array);
    const std::int64_t count = base_.heads.v * columns;
    if (array->count() != count) reject("{} must have {} numbers", array->title(), count);
    const std::vector<double> values = array->values(count);
    std::vector<float> narrow(values.size());
    std::ranges::transform(values, narrow.begin(), to_fp32);
    const Bytes& kept = recorded_.kept.emplace_back(
        copy_of({reinterpret_cast<const char*>(narrow.data()), narrow.size() * sizeof(float)}));
    return {kept.data(), Dtype::fp32, 0, columns};
  }

  Grid token_grid(const Array& array, int heads, std::optional<int> columns) const {
    check_numeric(array);
    std::string layout = layout_;
    if (!columns) std::erase(layout, 'd');
    Shape wanted;
    for (const char axis : layout)
      wanted.push_back(axis == 'b' ? batch_ : axis == 'h' ? heads : axis == 'd' ? *columns : per_entry_);
    check_shape(array, wanted, layout_text(layout).c_str());
    return grid_of(array, layout);
  }

  Dtype input_type(const std::array<Grid, 3>& grids) {
    const Storage& storage = grids[0].array.storage;
    const OptionValue* stated = items_.option("dtype");
    if (const auto own = storage.dtype_among(k16BitDtypes)) return *own;
    if (stated != nullptr && (!storage.is_raw_words() || stated->dtype() != Dtype::fp32))
      return stated->dtype();
    if (storage.kind == Storage::Kind::opaque) return Dtype::bf16;
    if (storage.is_raw_words())
      reject("{} holds raw 16-bit words; give {}", grids[0].array.title(),
             type_choices("--dtype", k16BitDtypes));
    EnumSet<Dtype> fitting = kWideDtypes;
    for (const Grid& grid : grids) fitting = fitting & types_that_hold(grid, whole_places(grid));
    check_fits_fp32("q, k and v are", fitting);
    return widened_type("q, k and v are", narrowest_of(fitting), "--dtype", recorded_.notes);
  }

  /// The type of an input that is either fp32 or like Q.
  Dtype side_type(const Grid& grid) const {
    const Storage& storage = grid.array.storage;
    if (!storage.is_wider_than_16_bits())
      return storage.dtype_among(k16BitDtypes)
          .value_or(base_.q.dtype == Dtype::fp16 ? Dtype::fp16 : Dtype::bf16);
    return types_that_hold(grid, whole_places(grid)).has(base_.q.dtype) ? base_.q.dtype : Dtype::fp32;
  }

  void read_tokens() {
    const auto [qk_heads, heads, k_size, v_size] = base_.heads;
    const std::array inputs{token_grid(items_.require(q), qk_heads, k_size),
                            token_grid(items_.require(k), qk_heads, k_size),
                            token_grid(items_.require(v), heads, v_size)};
    const Dtype dtype = input_type(inputs);
    for (const Grid& grid : inputs) {
      if (grid.array.storage.bytes != inputs[0].array.storage.bytes ||
          grid.array.storage.kind != inputs[0].array.storage.kind)
        reject("{} and {} are of different types", inputs[0].array.title(), grid.array.title());
    }
    base_.q = flat_view(inputs[0], dtype);
    base_.k = flat_view(inputs[1], dtype);
    base_.v = flat_view(inputs[2], dtype);
    const auto side = [&](DeltaRole role, std::optional<int> columns, float otherwise) {
      if (items_.find(role) == nullptr) return constant(otherwise);
      const Grid grid = token_grid(items_.require(role), heads, columns);
      return flat_view(grid, side_type(grid));
    };
    base_.g = side(g, base_.rule.channel_gate ? std::optional(k_size) : std::nullopt, 0);
    base_.beta = side(beta, std::nullopt, 1);
    const Grid of_out = token_grid(out_, heads, v_size);
    Settings types{.dtype = dtype};
    if (const OptionValue* stated = items_.option("out_dtype")) types.out_dtype = stated->dtype();
    base_.out = flat_view(of_out, output_type(of_out, whole_places(of_out), dtype, types, recorded_.notes));
  }

  /// Such inputs far more often mean an activation that the file does not mention than a state that really
  /// grows.
  void check_growth() const {
    const delta::Rule& rule = base_.rule;
    if (items_.is_on("growing_state")) return;
    for (std::int64_t token = 0; token < base_.tokens; ++token) {
      for (int head = 0; head < base_.heads.v; ++head) check_growth_at(rule, token, head);
    }
  }

  void check_growth_at(const delta::Rule& rule, std::int64_t token, int head) const {
    constexpr const char* kAnyway = "If the state is meant to grow, give --growing-state true";
    for (int c = 0; c < rule.gate_size(base_.heads) && rule.gate == delta::Gate::log; ++c) {
      if (const float gate = base_.g.at(token, head, c); gate > 0) {
        reject(
            "g is {} at token {}, but the logarithm of a decay is at most 0. If the kernel activates g, save "
            "A_log and dt_bias too. If g holds the decay itself, save its logarithm. {}",
            gate, token, kAnyway);
      }
    }
    double squares = rule.l2norm ? 1 : 0;
    for (int c = 0; c < base_.heads.k_size && !rule.l2norm; ++c)
      squares += std::pow(base_.k.at(token, head / base_.heads.group(), c), 2);
    const double raw = base_.beta.at(token, head, 0);
    const double rate = rule.beta_sigmoid ? (rule.negative_eigenvalues ? 2 : 1) / (1 + std::exp(-raw)) : raw;
    // Rounding can make a unit key slightly longer.
    if (rate < 0 || rate * squares > 2.05) {
      reject(
          "beta times |k|^2 is {:.3g} at token {}, but must be from 0 to 2. If the kernel normalises Q and "
          "K, give --l2norm true. If it takes beta's sigmoid, give --beta-sigmoid true. {}",
          rate * squares, token, kAnyway);
    }
  }

  std::vector<int> integers(const Array& array, std::int64_t low, std::int64_t high) const {
    std::vector<int> all;
    for (const double value : array.values(std::int64_t{delta::kMostSequences} * delta::kMostDrafts)) {
      if (!(value >= static_cast<double>(low) && value <= static_cast<double>(high)) ||
          value != std::floor(value))
        reject("{} has {}, but must have whole numbers from {} to {}", array.title(), value, low, high);
      all.push_back(static_cast<int>(value));
    }
    return all;
  }

  void read_lengths() {
    const Array* cumulative = items_.find(cu_seqlens);
    if (cumulative == nullptr) return recorded_.lengths.assign(batch_, static_cast<int>(per_entry_));
    const std::vector<int> starts = integers(*cumulative, 0, per_entry_);
    if (batch_ != 1) reject("{} needs a batch of 1, and q has {}", cumulative->title(), batch_);
    if (starts.size() < 2 || starts.size() > delta::kMostSequences || starts.front() != 0 ||
        !std::ranges::is_sorted(starts))
      reject("{} must start at 0, never decrease, and have from 2 to {} entries", cumulative->title(),
             delta::kMostSequences);
    for (std::size_t n = 1; n < starts.size(); ++n) recorded_.lengths.push_back(starts[n] - starts[n - 1]);
    if (starts.back() < per_entry_)
      add_note(recorded_.notes, "the tokens from {} on belong to no sequence, and were not judged",
               starts.back());
  }

  std::vector<bool> state_orders() const {
    const Array* any =
        items_.find(initial_state) != nullptr ? items_.find(initial_state) : items_.find(final_state);
    if (any == nullptr || items_.option("v_first") != nullptr) return {items_.is_on("v_first")};
    if (base_.heads.k_size != base_.heads.v_size) return {any->last_size() == base_.heads.k_size};
    const bool is_pooled = items_.find(state_indices) != nullptr;
    return {is_pooled, !is_pooled};
  }

  /// Returns a view of each slot, or none if the file lacks the tensor.
  std::vector<TensorView> states_of(DeltaRole role, std::int64_t count, bool v_first) {
    const Array* array = items_.find(role);
    if (array == nullptr) return {};
    check_numeric(*array);
    const auto [qk_heads, heads, k_size, v_size] = base_.heads;
    check_shape(*array, {count, heads, v_first ? v_size : k_size, v_first ? k_size : v_size},
                v_first ? "[N, HV, V, K]" : "[N, HV, K, V]");
    const Grid grid = grid_of(*array, v_first ? "bsdh" : "bshd");
    const OptionValue* stated = items_.option("state_dtype");
    const Dtype dtype = !array->storage.is_wider_than_16_bits() ? side_type(grid)
                        : stated != nullptr                     ? stated->dtype()
                                                                : Dtype::fp32;
    return views_of(grid, whole_places(grid), dtype, recorded_.kept);
  }

  std::vector<int> per_sequence(DeltaRole role, int low, int high) const {
    const Array* array = items_.find(role);
    if (array != nullptr) check_shape(*array, {std::ssize(recorded_.lengths)}, "[N]");
    return array != nullptr ? integers(*array, low, high) : std::vector(recorded_.lengths.size(), 1);
  }

  /// Describes the call as a case does, so that one function says where each state goes.
  delta::Call slots_of_call(std::int64_t slots) const {
    delta::Call call{.final_state = items_.find(final_state) != nullptr};
    for (const int length : recorded_.lengths) call.sequences.push_back({.len = length});
    const Array* table = items_.find(state_indices);
    if (table == nullptr) {
      if (items_.find(num_accepted) != nullptr) items_.require(state_indices);
      return call;
    }
    if (table->rank() < 1 || table->rank() > 2 || table->shape[0] != std::ssize(call.sequences) ||
        table->count() == 0)
      reject("{} must be [N] or [N, W], with N = {}", table->title(), call.sequences.size());
    call.pool = delta::Pool{.drafts = table->rank() == 2 ? static_cast<int>(table->shape[1]) : 0};
    std::vector<int> entries = integers(*table, delta::kNoSlot, slots - 1);
    const OptionValue* null_slot = items_.option("null_slot");
    if (null_slot == nullptr && std::ranges::count(entries, 0) > 0)
      reject(
          "{} has slot 0, which vLLM takes for none and others do not; give --null-slot 0 or --null-slot=-1",
          table->title());
    if (null_slot != nullptr) std::ranges::replace(entries, null_slot->whole(-1, 0), delta::kNoSlot);
    const int width = call.pool->width();
    const std::vector<int> accepted = per_sequence(num_accepted, 1, width);
    for (std::int64_t n = 0; n < std::ssize(call.sequences); ++n) {
      delta::Sequence& sequence = call.sequences[n];
      sequence.slots.assign(entries.begin() + n * width, entries.begin() + (n + 1) * width);
      sequence.accepted = accepted[n];
      if (call.pool->drafts > 0 && sequence.len > width)
        reject("sequence {} has {} tokens, but {} has only {} columns", n, sequence.len, table->title(),
               width);
    }
    return call;
  }

  bool are_equal(const TensorView& a, const TensorView& b) const {
    for (std::int64_t i = 0; i < std::int64_t{base_.heads.v} * base_.heads.k_size; ++i) {
      for (int c = 0; c < base_.heads.v_size; ++c) {
        const float one = a.at(i / base_.heads.k_size, i % base_.heads.k_size, c);
        const float other = b.at(i / base_.heads.k_size, i % base_.heads.k_size, c);
        if (one != other && !(std::isnan(one) && std::isnan(other))) return false;
      }
    }
    return true;
  }

  Problem with_states(bool v_first) {
    Problem problem = base_;
    problem.v_first = v_first;
    problem.is_pooled = items_.find(state_indices) != nullptr;
    if (problem.is_pooled && (items_.find(initial_state) == nullptr || items_.find(final_state) == nullptr))
      throw Error(
          "has a pool of states, so it needs a copy from before the call as initial_state, and one from "
          "after it as final_state");
    if (items_.is_on("output_final_state")) items_.require(final_state);
    const Array* pool = problem.is_pooled ? items_.find(initial_state) : nullptr;
    const std::int64_t count =
        pool != nullptr && pool->rank() > 0 ? pool->shape.front() : std::ssize(recorded_.lengths);
    const std::vector<TensorView> before = states_of(initial_state, count, v_first);
    const std::vector<TensorView> after = states_of(final_state, count, v_first);
    for (std::int64_t n = 0; n < std::ssize(before); ++n) problem.earlier[n] = before[n];
    const std::set<std::int64_t> written = add_sequences(slots_of_call(count), before, after, problem);
    recorded_.are_states_equal = !before.empty() && !after.empty();
    for (std::int64_t n = count - 1; n >= 0 && !before.empty() && !after.empty(); --n) {
      if (are_equal(before[n], after[n])) continue;
      recorded_.are_states_equal = false;
      if (!written.contains(n)) recorded_.changed_slot = n;
    }
    return problem;
  }

  /// Returns the indices of the states that the call must store.
  std::set<std::int64_t> add_sequences(const delta::Call& call, const std::vector<TensorView>& before,
                                       const std::vector<TensorView>& after, Problem& problem) const {
    const std::vector<int> has_state = per_sequence(has_initial_state, 0, 1);
    std::map<std::int64_t, std::int64_t> owners;
    std::set<std::int64_t> written;
    for (std::int64_t n = 0, first = 0; n < std::ssize(call.sequences); first += call.sequences[n++].len) {
      const delta::Sequence& sequence = call.sequences[n];
      if (sequence.is_padding()) continue;
      auto& own = problem.sequences.emplace_back(oracle::linear::Sequence{.request = n,
                                                                          .first = first,
                                                                          .length = sequence.len,
                                                                          .slots = sequence.slots,
                                                                          .column = sequence.accepted - 1});
      const auto claim = [&](std::int64_t slot) {
        if (owners.try_emplace(slot, n).first->second != n)
          reject("sequences {} and {} both use slot {}, so the result is not defined", owners[slot], n, slot);
        return slot;
      };
      const std::int64_t start = claim(call.pool ? sequence.first_slot() : n);
      if (!before.empty() && has_state[n] != 0) own.initial = before[start];
      for (const auto [tokens, index] : stores_of(call, n)) {
        // Of two stores to one slot, the later stays.
        if (!written.insert(claim(index)).second)
          std::erase_if(own.snapshots, [slot = index](const auto& one) { return one.index == slot; });
        own.snapshots.push_back({tokens, index, after[index]});
      }
    }
    return written;
  }

  const DeltaItems& items_;
  const Array& out_;
  std::string layout_;
  std::int64_t batch_ = 0;
  std::int64_t per_entry_ = 0;  ///< The tokens in each entry of the batch.
  Problem base_;
  RecordedDelta recorded_;
};

}  // namespace

RecordedDelta read_delta(const DeltaItems& items, const Array& out) { return DeltaReader(items, out).read(); }

}  // namespace attnfuzz::recording
