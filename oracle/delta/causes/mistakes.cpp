#include "oracle/delta/causes/mistakes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numbers>

namespace attnfuzz::oracle::linear {
namespace {

using delta::Gate;

Reading followed(Head head, Order order = Order::defined) {
  Results results = follow(head, order);
  return {std::move(head), std::move(results)};
}

Head head_of(const Problem& problem, HeadId id) {
  return read_head(problem, problem.sequences[id.sequence], id.head);
}

Head part_of(const Head& head, int first, int count, Matrix start) {
  Head part = head;
  for (const auto rows : {&Head::q, &Head::k, &Head::v, &Head::g, &Head::gate_error, &Head::beta})
    part.*rows = (head.*rows).slice(first, count);
  part.start = std::move(start);
  part.stops = {count};
  return part;
}

/// Follows a head chunk by chunk. `mend` changes the state that a chunk leaves, and is told if it is the
/// last.
Reading in_chunks(Head head, int size, const std::function<void(const Head&, bool, Matrix&)>& mend) {
  Results results{{head.tokens(), head.v.columns()}};
  Matrix state = head.start;
  for (int first = 0; first < head.tokens(); first += size) {
    const Head part = part_of(head, first, std::min(size, head.tokens() - first), state);
    Results own = follow(part);
    results.out.set_rows(first, own.out);
    state = std::move(own.states.front());
    mend(part, first + size >= head.tokens(), state);
  }
  results.states.assign(head.stops.size(), state);
  return {std::move(head), std::move(results)};
}

/// Gives the state that entered a chunk the decay of only the chunk's first `count` tokens.
void redecay(const Head& chunk, int count, Matrix& state) {
  for (int i = 0; i < state.rows(); ++i) {
    double some = 0;
    double all = 0;
    for (int t = 0; t < chunk.tokens(); ++t) (t < count ? some : all) += chunk.g[t][chunk.gate_of(i)];
    for (int c = 0; c < state.columns(); ++c)
      state[i][c] += (std::exp(some) - std::exp(some + all)) * chunk.start[i][c];
  }
}

class Catalogue {
 public:
  explicit Catalogue(const Problem& problem) : problem_(problem), rule_(problem.rule) {}

  std::vector<Mistake> list() {
    add_starts();
    add_stores();
    add_gates();
    add_betas();
    add_keys();
    add_steps();
    for (const int size : {16, 32, 64, 128}) add_chunks(size);
    return std::move(all_);
  }

 private:
  using Edit = std::function<void(Problem&, Sequence&)>;

  void add(bool applies, std::string name, std::string text, decltype(Mistake::read) read) {
    if (applies) all_.push_back({std::move(name), std::move(text), std::move(read)});
  }

  /// A mistake in how the stored inputs are understood.
  void misread(bool applies, std::string name, std::string text, const Edit& edit) {
    add(applies, std::move(name), std::move(text), [edit](const Problem& problem, HeadId id) {
      // This leaves out the lists, which may be long.
      Problem own{problem.heads, problem.rule, problem.rounding, problem.q,     problem.k,      problem.v,
                  problem.g,     problem.beta, problem.out,      problem.a_log, problem.dt_bias};
      Sequence sequence = problem.sequences[id.sequence];
      edit(own, sequence);
      return followed(read_head(own, sequence, id.head));
    });
  }

  /// A mistake in the activated inputs.
  void changed(bool applies, std::string name, std::string text, const std::function<void(Head&)>& edit) {
    add(applies, std::move(name), std::move(text), [edit](const Problem& problem, HeadId id) {
      Head head = head_of(problem, id);
      edit(head);
      return followed(std::move(head));
    });
  }

  /// A sequence starts from the earlier state with the index that `choose` gives.
  void misplaced(bool applies, std::string name, std::string text,
                 const std::function<std::int64_t(const Sequence&)>& choose) {
    add(applies, std::move(name), std::move(text),
        [choose](const Problem& problem, HeadId id) -> std::optional<Reading> {
          Sequence sequence = problem.sequences[id.sequence];
          const auto found = problem.earlier.find(choose(sequence));
          if (found == problem.earlier.end()) return std::nullopt;
          sequence.initial = found->second;
          return followed(read_head(problem, sequence, id.head));
        });
  }

  bool has_drafts() const {
    return std::ranges::any_of(problem_.sequences, [](const Sequence& one) { return one.slots.size() > 1; });
  }

  /// The same memory, read in the other order of its axes.
  static TensorView other_layout(TensorView state, const delta::Heads& heads) {
    const bool is_k_first = state.column_stride == 1;
    state.head_stride = is_k_first ? 1 : heads.v_size;
    state.column_stride = is_k_first ? heads.k_size : 1;
    return state;
  }

  void add_starts() {
    const bool has_states = !problem_.earlier.empty();
    const bool pooled = problem_.is_pooled;
    misread(has_states, "initial_state_ignored", "the initial state is ignored",
            [](Problem&, Sequence& sequence) { sequence.initial = {}; });
    misplaced(pooled, "stale_slot", "a new sequence starts from what its slot held, and not from zeros",
              [](const Sequence& one) { return one.slots.empty() ? -1 : one.slots.at(one.column); });
    misplaced(pooled, "slots_ignored",
              "sequence n starts from slot n, and not from the slot that its table names",
              [](const Sequence& one) { return one.request; });
    misplaced(has_states && !pooled, "first_state_for_all",
              "every sequence starts from the first sequence's initial state",
              [](const Sequence&) { return 0; });
    misplaced(has_drafts(), "accepted_ignored",
              "the accepted count is ignored, so a sequence starts from its first slot",
              [](const Sequence& one) { return one.slots.empty() ? -1 : one.slots.front(); });
    for (const int step : {-1, 1}) {
      misplaced(has_drafts(), step < 0 ? "rolled_back_too_far" : "rolled_back_too_little",
                fmt::format("a sequence starts from the slot {} that of its last accepted token",
                            step < 0 ? "before" : "after"),
                [step](const Sequence& one) {
                  const auto last = static_cast<int>(one.slots.size()) - 1;
                  return one.slots.empty() ? -1 : one.slots.at(std::clamp(one.column + step, 0, last));
                });
    }
    add(problem_.sequences.size() > 1, "state_not_reset",
        "a sequence starts from the final state of the one before it", [](const Problem& problem, HeadId id) {
          Head head = head_of(problem, {0, id.head});
          for (std::size_t n = 1; n <= id.sequence; ++n) {
            head.stops = {head.tokens()};
            Matrix state = std::move(follow(head).states.front());
            head = head_of(problem, {n, id.head});
            head.start = std::move(state);
          }
          return followed(std::move(head));
        });
  }

  void add_layout(bool in_reading, bool in_writing) {
    const char* where = !in_writing  ? "the initial state is read"
                        : in_reading ? "states are read and stored"
                                     : "the final state is stored";
    add(!in_reading || !problem_.earlier.empty(),
        !in_writing  ? "read_transposed"
        : in_reading ? "state_layout"
                     : "stored_transposed",
        fmt::format("{} as {}", where,
                    problem_.v_first ? "[K, V], and not as [V, K]" : "[V, K], and not as [K, V]"),
        [=](const Problem& problem, HeadId id) {
          Sequence sequence = problem.sequences[id.sequence];
          if (in_reading) sequence.initial = other_layout(sequence.initial, problem.heads);
          Reading reading = followed(read_head(problem, sequence, id.head));
          if (!in_writing) return reading;
          // Undoing the mistake in the subject's states keeps each element with its own bound.
          for (Snapshot& snapshot : sequence.snapshots)
            snapshot.state = other_layout(snapshot.state, problem.heads);
          reading.got = read_results(problem, sequence, id.head);
          return reading;
        });
  }

  void add_stores() {
    add_layout(true, true);
    add_layout(true, false);
    add_layout(false, true);
    changed(true, "state_one_token_old", "each stored state lacks its last token", [](Head& head) {
      for (int& stop : head.stops) stop = std::max(stop - 1, 0);
    });
    changed(!problem_.earlier.empty(), "state_not_updated", "the stored state is the initial one",
            [](Head& head) { std::ranges::fill(head.stops, 0); });
    changed(std::ranges::count(problem_.sequences, 0, &Sequence::length) > 0, "empty_state_zeroed",
            "a sequence without tokens gets a final state of zeros, and does not keep its initial one",
            [](Head& head) {
              if (head.tokens() == 0) std::ranges::fill(head.start.all(), 0);
            });
  }

  /// At the end of a sequence, a shifted input is zero, or the end's own, or that of the neighbouring
  /// sequence.
  void add_shift(Matrix Head::* rows, const char* name, const char* noun, int step) {
    for (const int at_end : {0, 1, 2}) {
      add(true, fmt::format("{}_{}", name, step < 0 ? "late" : "early"),
          fmt::format("each token gets the {} of the token {} it", noun, step < 0 ? "before" : "after"),
          [=](const Problem& problem, HeadId id) {
            Head head = head_of(problem, id);
            const Sequence& own = problem.sequences[id.sequence];
            const std::int64_t beyond =
                (step < 0 ? own.first + problem.tokens - 1 : own.first + own.length) % problem.tokens;
            const Matrix neighbour = read_head(problem, {.first = beyond, .length = 1}, id.head).*rows;
            const Matrix old = head.*rows;
            head.*rows = Matrix::of(old.rows(), old.columns(), [&](int t, int c) {
              if (t + step >= 0 && t + step < old.rows()) return old[t + step][c];
              return at_end == 0 ? 0 : at_end == 1 ? old[t][c] : neighbour[0][c];
            });
            return followed(std::move(head));
          });
    }
  }

  void add_gates() {
    const bool is_activated = rule_.gate != Gate::log;
    changed(true, "gate_ignored", "the gate is ignored", [](Head& head) { head.g = 0 * head.g; });
    changed(true, "gate_base", "the decay is 2^g, and not e^g",
            [](Head& head) { head.g = std::numbers::ln2 * head.g; });
    changed(rule_.channel_gate, "first_channel_gate", "every channel gets the gate of the first",
            [](Head& head) {
              head.g = Matrix::of(head.g.rows(), head.g.columns(), [&](int t, int) { return head.g[t][0]; });
            });
    for (const int step : {-1, 1}) add_shift(&Head::g, "gate", "gate", step);
    misread(is_activated, "gate_not_activated", "g is used as it is, without its activation",
            [](Problem& problem, Sequence&) { problem.rule.gate = Gate::log; });
    misread(!is_activated, "gate_activated",
            "g is passed through -softplus, although it is already a logarithm",
            [](Problem& problem, Sequence&) { problem.rule.gate = Gate::softplus; });
    misread(rule_.gate == Gate::bounded, "lower_bound_ignored",
            "lower_bound is ignored, so the gate is the softplus one",
            [](Problem& problem, Sequence&) { problem.rule.gate = Gate::softplus; });
    misread(is_activated, "dt_bias_ignored", "dt_bias is ignored",
            [](Problem& problem, Sequence&) { problem.dt_bias = {}; });
    misread(is_activated, "a_log_ignored", "A_log is ignored",
            [](Problem& problem, Sequence&) { problem.a_log = {}; });
  }

  void add_betas() {
    changed(true, "beta_ignored", "beta is ignored, so it is 1",
            [](Head& head) { std::ranges::fill(head.beta.all(), 1); });
    for (const int step : {-1, 1}) add_shift(&Head::beta, "beta", "beta", step);
    misread(true, "beta_sigmoid",
            rule_.beta_sigmoid ? "beta is used without its sigmoid" : "beta is passed through a sigmoid",
            [](Problem& problem, Sequence&) { problem.rule.beta_sigmoid = !problem.rule.beta_sigmoid; });
    misread(rule_.beta_sigmoid, "beta_doubling",
            rule_.negative_eigenvalues ? "beta's sigmoid is not doubled" : "beta's sigmoid is doubled",
            [](Problem& problem, Sequence&) {
              problem.rule.negative_eigenvalues = !problem.rule.negative_eigenvalues;
            });
  }

  void add_keys() {
    const delta::Heads& heads = problem_.heads;
    add(heads.group() > 1 && heads.qk > 1, "heads_interleaved",
        "value head h uses key head h % H, and not h / (HV / H)", [](const Problem& problem, HeadId id) {
          return followed(
              read_head(problem, problem.sequences[id.sequence], id.head, id.head % problem.heads.qk));
        });
    misread(true, "l2norm", rule_.l2norm ? "Q and K are not normalised" : "Q and K are normalised",
            [](Problem& problem, Sequence&) { problem.rule.l2norm = !problem.rule.l2norm; });
    misread(rule_.scale.has_value(), "scale_ignored", "the scale is ignored, so it is 1 / sqrt(K)",
            [](Problem& problem, Sequence&) { problem.rule.scale.reset(); });
    changed(true, "no_scale", "no scale is applied", [](Head& head) { head.scale = 1; });
    changed(true, "scale_twice", "the scale is applied twice", [](Head& head) { head.scale *= head.scale; });
    changed(heads.k_size != heads.v_size, "scale_of_v", "the scale is 1 / sqrt(V), and not 1 / sqrt(K)",
            [](Head& head) { head.scale = 1 / std::sqrt(head.v.columns()); });
  }

  void add_steps() {
    for (const auto& [order, name, text] :
         {std::tuple{Order::read_before_write, "read_before_write",
                     "the output is read before the token's own write"},
          {Order::decay_after_write, "decay_after_write",
           "the state is decayed after the token's write, and not before it"},
          {Order::retrieve_before_decay, "retrieve_before_decay",
           "the key's old value is read before the state is decayed"},
          {Order::no_retrieval, "no_retrieval",
           "the key's old value is not subtracted, as in plain linear attention"}}) {
      add(true, name, text,
          [own = order](const Problem& problem, HeadId id) { return followed(head_of(problem, id), own); });
    }
  }

  void add_chunks(int size) {
    const auto chunked = [&](const char* name, const std::string& text,
                             const std::function<void(const Head&, bool, Matrix&)>& mend) {
      add(!has_drafts(), name, text,
          [=](const Problem& problem, HeadId id) { return in_chunks(head_of(problem, id), size, mend); });
    };
    chunked("state_dropped", fmt::format("the state is dropped after every {} tokens", size),
            [](const Head&, bool is_last, Matrix& state) { state = (is_last ? 1 : 0) * state; });
    chunked("carry_undecayed",
            fmt::format("the state that enters a chunk of {} tokens is passed on without the chunk's decay",
                        size),
            [](const Head& chunk, bool, Matrix& state) { redecay(chunk, 0, state); });
    chunked(
        "carry_lacks_last_gate",
        fmt::format("the state that enters a chunk of {} tokens is passed on without the last token's decay",
                    size),
        [](const Head& chunk, bool, Matrix& state) { redecay(chunk, chunk.tokens() - 1, state); });
    chunked(
        "last_gate_from_padding",
        fmt::format("a last chunk of fewer than {} tokens takes its summed gate from padding, where it is 0",
                    size),
        [size](const Head& chunk, bool, Matrix& state) {
          for (int i = 0; i < state.rows() && chunk.tokens() < size; ++i) {
            double sum = 0;
            for (int t = 0; t < chunk.tokens(); ++t) sum += chunk.g[t][chunk.gate_of(i)];
            for (int c = 0; c < state.columns(); ++c) state[i][c] *= std::exp(-sum);
          }
        });
  }

  const Problem& problem_;
  const delta::Rule& rule_;
  std::vector<Mistake> all_;
};

}  // namespace

std::vector<Mistake> mistakes_for(const Problem& problem) { return Catalogue(problem).list(); }

std::vector<Mistake> slips_for(const Problem& problem, HeadId id, int first_wrong) {
  // A slip shows only once a query reads the row that it has spoiled.
  constexpr int kFarthest = 32;
  std::vector<Mistake> slips;
  const int last = std::min(first_wrong, problem.sequences[id.sequence].length - 1);
  for (int token = last; token >= std::max(last - kFarthest, 0); --token) {
    for (const auto& [rows, name, noun] :
         {std::tuple{&Head::beta, "write_lost", "write"}, {&Head::g, "decay_lost", "decay"}}) {
      slips.push_back({name, fmt::format("the {} of token {} is lost", noun, token),
                       [token, lost = rows](const Problem& of, HeadId own) {
                         Head head = head_of(of, own);
                         if (token < head.tokens())
                           std::fill_n((head.*lost)[token], (head.*lost).columns(), 0);
                         return followed(std::move(head));
                       }});
    }
  }
  return slips;
}

}  // namespace attnfuzz::oracle::linear
