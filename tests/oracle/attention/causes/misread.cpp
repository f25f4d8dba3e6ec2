#include "tests/oracle/attention/causes/misread.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace attnfuzz::oracle::test {
namespace {

class Row {
 public:
  Row(const Call& call, const Mistakes& mistakes, const RowId& id, std::int64_t packed_row)
      : call_(call),
        options_(call.semantics.options),
        request_(call.requests[id.request]),
        mistakes_(mistakes),
        id_(id),
        packed_row_(static_cast<double>(packed_row)),
        row_(static_cast<double>(id.row)),
        lengths_(static_cast<double>(request_.kv_len - request_.q_len)) {
    const bool top_left =
        has("top_left") || (options_.alignment == Alignment::top_left && !has("bottom_right"));
    own_ = row_ + (top_left ? 0 : lengths_) + number("position_shift", 0);
  }

  int kv_head() const {
    const Heads& heads = call_.semantics.heads;
    if (has("kv_head_modulo")) return id_.head % heads.kv;
    if (has("kv_head_divided")) return id_.head / heads.kv % heads.kv;
    return has("kv_head_first") ? 0 : id_.head / heads.group();
  }

  bool sees(double key) const {
    if (key >= number("key_limit", static_cast<double>(request_.kv_len) - number("last_keys_lost", 0)))
      return false;
    const double at = has("mask_top_left") ? row_ + number("position_shift", 0) : own_;
    double left = has("windows_swapped") ? options_.window_right : options_.window_left;
    double right = has("windows_swapped") ? options_.window_left : options_.window_right;
    if (has("no_window")) left = right = -1;
    left = number("window_left", left);
    right = number("window_right", causal() ? 0 : right);
    const double back = at + number("mask_shift", 0) - key;
    return (left < 0 || back <= left) && ((right < 0 && !has("window_right")) || -back <= right);
  }

  double score(double dot, int key) const {
    const double distance = (has("alibi_at_row") ? row_ : position_for("alibi_shift")) - key;
    const double alibi = -slope() * (has("alibi_signed") ? distance : std::abs(distance));
    double s = has("cap_before_scale") ? capped(dot) * scale() : dot * scale();
    if (has("temperature_before_cap")) s *= temperature();
    if (has("alibi_before_cap")) s += alibi;
    if (!has("cap_before_scale")) s = capped(s);
    if (has("alibi_before_temperature")) s += alibi;
    if (!has("temperature_before_cap")) s *= temperature();
    if (!has("alibi_before_cap") && !has("alibi_before_temperature"))
      s += alibi * (has("alibi_before_scale") ? scale() : 1);
    if (request_.bias.view().data == nullptr || has("no_dense_mask")) return s;
    const double mask = request_.bias.at(id_.row, has("dense_mask_of_first_head") ? 0 : id_.head, key);
    if (has("dense_mask_inverted")) return mask == -kInfinity ? s : -kInfinity;
    if (mask == -kInfinity) return mask;
    return s + mask * (has("dense_mask_before_scale")  ? scale()
                       : has("dense_mask_lacks_log2e") ? std::numbers::ln2
                                                       : 1);
  }

  double sink() const {
    if (options_.sinks.empty() || has("no_sinks")) return -kInfinity;
    const int reversed = call_.semantics.heads.q - 1 - id_.head;
    const double sink = options_.sinks[has("sinks_reversed")    ? reversed
                                       : has("sink_of_kv_head") ? group_of_head()
                                                                : id_.head];
    if (has("sinks_capped")) return capped(sink);
    return sink * (has("sinks_negated")      ? -1
                   : has("sinks_scaled")     ? scale()
                   : has("sinks_lack_log2e") ? std::numbers::ln2
                                             : 1);
  }

  double lse(double natural, bool has_keys) const {
    if (natural == -kInfinity) return has("empty_lse") ? kInfinity : natural;
    const double slopes = has("lse_shift_position")            ? own_
                          : has("lse_shift_length_difference") ? lengths_
                          : has("lse_shift_row")               ? row_
                                                               : 0;
    const double gain = has("alibi_before_scale")         ? scale()
                        : has("alibi_before_temperature") ? temperature()
                                                          : 1;
    if (has_keys) natural += (causal() ? slope() * slopes * gain : 0) + number("lse_offset", 0);
    return has("lse_base_2") ? natural * std::numbers::log2e : natural;
  }

 private:
  bool has(const char* name) const { return mistakes_.contains(name); }
  double number(const char* name, double otherwise) const {
    return has(name) ? mistakes_.find(name)->second : otherwise;
  }
  /// An option's own shift takes the place of the one that all share.
  double position_for(const char* shift) const {
    return has(shift) ? own_ - number("position_shift", 0) + number(shift, 0) : own_;
  }
  bool causal() const { return has("causal") || (options_.causal && !has("no_causal")); }
  int group_of_head() const { return id_.head / call_.semantics.heads.group(); }

  double scale() const {
    const double usual = 1 / std::sqrt(call_.semantics.heads.qk_size);
    const double stated = options_.scale ? *options_.scale : usual;
    const std::array<std::pair<const char*, double>, 6> named{
        {{"default_scale", usual},
         {"no_scale", 1},
         {"scale_twice", stated * stated},
         {"scale_negated", -stated},
         {"scale_lacks_log2e", stated * std::numbers::ln2},
         {"scale_has_log2e", stated * std::numbers::log2e}}};
    for (const auto& [name, value] : named) {
      if (has(name)) return value;
    }
    return number("scale", stated);
  }

  double capped(double s) const {
    return options_.softcap > 0 && !has("no_softcap") ? options_.softcap * std::tanh(s / options_.softcap)
                                                      : s;
  }

  double temperature() const {
    double at = position_for("temperature_shift");
    if (has("temperature_at_kv_len")) at = static_cast<double>(request_.kv_len);
    if (has("temperature_at_row")) at = row_;
    if (has("temperature_at_packed_row")) at = packed_row_;
    if (options_.temperature_len == 0 || has("no_temperature") || at <= options_.temperature_len) return 1;
    const double factor = std::log(at) / std::log(options_.temperature_len);
    return has("temperature_inverted") ? 1 / factor : factor;
  }

  double slope() const {
    if (request_.slopes.empty() || has("no_alibi")) return 0;
    if (has("slopes_of_first_request")) return call_.requests[0].slopes[id_.head];
    if (has("slopes_reversed")) return request_.slopes[request_.slopes.size() - 1 - id_.head];
    return request_.slopes[has("slope_of_kv_head") ? group_of_head() : id_.head] *
           (has("alibi_negated") ? -1.0 : 1.0);
  }

  const Call& call_;
  const Options& options_;
  const Request& request_;
  const Mistakes& mistakes_;
  RowId id_;
  double packed_row_;
  double row_;
  double lengths_;
  double own_ = 0;
};

void write_row(Call& call, const Row& row, const RowId& id, const Request& keys, const Meddling& meddle) {
  Request& request = call.requests[id.request];
  const Heads& heads = call.semantics.heads;
  const int kv_head = row.kv_head();
  std::vector<double> scores(request.kv_len, -kInfinity);
  double top = row.sink();
  bool has_keys = false;
  for (int key = 0; key < request.kv_len; ++key) {
    double dot = 0;
    for (int c = 0; c < heads.qk_size; ++c)
      dot += double{request.q.at(id.row, id.head, c)} * keys.k.at(key, kv_head, c);
    if (row.sees(key)) scores[key] = row.score(dot, key);
    if (meddle) scores[key] = meddle(id, key, scores[key]);
    top = std::max(top, scores[key]);
    has_keys = has_keys || scores[key] > -kInfinity;
  }
  const auto term = [&](double score) { return score == -kInfinity ? 0 : std::exp(score - top); };
  double sum = term(row.sink());
  std::vector<double> out(heads.v_size);
  for (int key = 0; key < request.kv_len; ++key) {
    const double weight = term(scores[key]);
    sum += weight;
    const double rounded = round_to(call.semantics.out_dtype, static_cast<float>(weight));
    for (int c = 0; c < heads.v_size; ++c) out[c] += rounded * keys.v.at(key, kv_head, c);
  }
  for (int c = 0; c < heads.v_size; ++c) request.out.set(id.row, id.head, c, has_keys ? out[c] / sum : 0);
  request.lse.set(id.row, id.head, 0, row.lse(top + std::log(sum), has_keys));
}

bool writes_the_same(const Call& planted, const Call& other, const Mistakes& mistakes) {
  Call again = planted;
  misread(again, mistakes, &other);
  const Heads& heads = planted.semantics.heads;
  for (std::size_t r = 0; r < again.requests.size(); ++r) {
    for (int n = 0; n < again.requests[r].q_len * heads.q * heads.v_size; ++n) {
      const auto at = [&](const Call& call) { return call.requests[r].out.at(0, 0, n); };
      if (at(again) != at(planted)) return false;
    }
    for (int n = 0; n < again.requests[r].q_len * heads.q && planted.has_lse; ++n) {
      if (again.requests[r].lse.at(0, 0, n) != planted.requests[r].lse.at(0, 0, n)) return false;
    }
  }
  return true;
}

}  // namespace

void misread(Call& call, const Mistakes& mistakes, const Call* other, const Meddling& meddle) {
  std::int64_t packed_row = 0;
  for (RowId id; id.request < std::ssize(call.requests); ++id.request) {
    const Request& keys = (mistakes.contains("other_keys") ? *other : call).requests[id.request];
    for (id.row = 0; id.row < keys.q_len; ++id.row, ++packed_row) {
      for (id.head = 0; id.head < call.semantics.heads.q; ++id.head)
        write_row(call, Row(call, mistakes, id, packed_row), id, keys, meddle);
    }
  }
}

Explanation explain(const Call& call, const Call* other) {
  const std::vector<RequestInputs> others = other != nullptr ? other->inputs() : std::vector<RequestInputs>{};
  const OtherInputs other_keys{"other_keys", "it reads other keys", others};
  return oracle::explain({{call.semantics, call.inputs(), call.rows},
                          call.outputs(),
                          {&other_keys, other != nullptr ? 1U : 0U}});
}

bool is_same_function(const Call& planted, const Call& other, const Cause& cause, const Mistakes& truth) {
  Mistakes mistakes;
  for (const auto& [name, fit] : cause.departures)
    mistakes[name] = !fit ? 0
                     : truth.contains(name) && fit->low <= truth.at(name) && truth.at(name) <= fit->high
                         ? truth.at(name)
                         : fit->value;
  if (writes_the_same(planted, other, mistakes)) return true;
  // A whole number may be any in its range.
  for (const auto& [name, fit] : cause.departures) {
    Mistakes moved = mistakes;
    for (int n = -64; n <= 64 && fit; ++n) {
      moved[name] = n;
      if (fit->low <= n && n <= fit->high && writes_the_same(planted, other, moved)) return true;
    }
  }
  return false;
}

std::string text_of(const Explanation& explanation) {
  std::string text;
  for (const Cause& cause : explanation.causes) text += "\n  cause: " + cause.text;
  for (const Cause& cause : explanation.consistent_with) text += "\n  consistent with: " + cause.text;
  return explanation.nearest ? text + "\n  nearest: " + explanation.nearest->text : text;
}

}  // namespace attnfuzz::oracle::test
