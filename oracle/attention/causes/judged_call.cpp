#include "oracle/attention/causes/judged_call.hpp"

#include <mutex>
#include <set>

#include "oracle/attention/cpu/blocked.hpp"
#include "oracle/attention/evaluate.hpp"
#include "oracle/attention/statistical/screen.hpp"
#include "oracle/parallel.hpp"

namespace attnfuzz::oracle {
namespace {

constexpr std::size_t kRecheckRows = 48;
constexpr std::int64_t kSampleRows = 32;
constexpr std::int64_t kWrongSampleRows = 16;

/// A thread is started only for this many (row, key) pairs.
constexpr std::int64_t kPairsPerThread = 1 << 15;

/// The rows of one request that read one KV head.
struct HeadJob {
  std::vector<RowId> rows;
  KeyRange keys;
};

std::vector<HeadJob> jobs_by_kv_head(const CallUnderHypothesis& assumed,
                                     std::span<const RowRange> of_request) {
  const Heads& heads = assumed.semantics().heads;
  std::vector<HeadJob> jobs(heads.kv);
  for (const RowRange& range : of_request) {
    for (RowId id{range.request, range.begin}; id.row < range.end; ++id.row) {
      for (id.head = 0; id.head < heads.q; ++id.head) {
        const RowRule rule = assumed.rule(id);
        jobs[rule.kv_head].rows.push_back(id);
        jobs[rule.kv_head].keys = hull(jobs[rule.kv_head].keys, rule.keys);
      }
    }
  }
  return jobs;
}

}  // namespace

double error_over_bound(const Element& element, double got) {
  if (element.bound == kInfinity) return ErrorMap::kNotJudged;
  const double error = element.error(got);
  if (error == 0) return 0;
  return std::isnan(error) || element.bound == 0 ? kInfinity : error / element.bound;
}

float narrowed_ratio(double ratio, bool wrong) {
  const auto narrow = static_cast<float>(ratio > 1e30 ? kInfinity : ratio);
  return wrong ? std::max(narrow, std::nextafter(1.0F, 2.0F)) : std::min(narrow, 1.0F);
}

Residual& Residual::operator+=(const Residual& other) {
  elements += other.elements;
  judged += other.judged;
  wrong += other.wrong;
  telling += other.telling;
  squares += other.squares;
  wrong_squares += other.wrong_squares;
  for (std::size_t i = 0; i < errors.size(); ++i) {
    errors[i] += other.errors[i];
    sizes[i] += other.sizes[i];
  }
  if (other.first_wrong && (!first_wrong || *other.first_wrong < *first_wrong))
    first_wrong = other.first_wrong;
  return *this;
}

JudgedCall::JudgedCall(const Evidence& evidence, int threads)
    : evidence_(evidence),
      threads_(std::max(threads, 1)),
      first_rows_{0},
      index_(evidence.problem),
      wrong_columns_(heads().v_size) {
  for (const RequestInputs& request : evidence.problem.requests)
    first_rows_.push_back(first_rows_.back() + request.q_len);
  ratios_.resize(index_.size());
  suspicions_.resize(index_.size());
  std::mutex mutex;
  evaluate(evidence.problem, {.threads = threads_}, [&](std::span<const RowAnswer> answers) {
    Residual block;
    for (const RowAnswer& answer : answers) block += compare(answer);
    const std::scoped_lock lock(mutex);
    residual_ += block;
    for (const RowAnswer& answer : answers) survey(answer);
  });
  choose_sample();
}

Residual JudgedCall::compare(const RowAnswer& answer) const {
  const RowId& id = answer.id;
  const RequestOutputs& outputs = evidence_.outputs[id.request];
  Residual sums;
  const auto add = [&](std::size_t output, const Element& element, double got) {
    const double cut = std::clamp(error_over_bound(element, got), 0.0, 100.0);
    const auto square = static_cast<std::int64_t>(cut * cut * 0x1p12);
    const bool wrong = !element.admits(got);
    ++sums.elements;
    sums.judged += element.judged ? 1 : 0;
    sums.wrong += wrong ? 1 : 0;
    sums.telling += element.judged && std::isnormal(element.value) ? 1 : 0;
    sums.squares += square;
    sums.wrong_squares += wrong ? square : 0;
    if (!std::isfinite(got)) return;
    const double error =
        std::isfinite(element.value) && element.bound < kInfinity ? got - element.value : got;
    sums.errors.at(output) += error * error;
    sums.sizes.at(output) += got * got;
  };
  for (int c = 0; c < std::ssize(answer.out); ++c) add(0, answer.out[c], outputs.out.at(id.row, id.head, c));
  if (outputs.lse.data != nullptr) add(1, answer.lse, outputs.lse.at(id.row, id.head, 0));
  if (sums.wrong > 0) sums.first_wrong = id;
  return sums;
}

void JudgedCall::survey(const RowAnswer& answer) {
  const RowId& id = answer.id;
  const RequestOutputs& outputs = evidence_.outputs[id.request];
  double worst = ErrorMap::kNotJudged;
  bool wrong = false;
  const Setting setting = setting_of(evidence_.problem.semantics, evidence_.problem.requests[id.request]);
  RowErrors errors;
  for (int c = 0; c < std::ssize(answer.out); ++c) {
    const double got = outputs.out.at(id.row, id.head, c);
    errors.add(answer.out[c], got, roundoff(setting.out, setting.arithmetic));
    worst = std::max(worst, error_over_bound(answer.out[c], got));
    if (answer.out[c].admits(got)) continue;
    wrong = true;
    wrong_columns_[c] = true;
    symptoms_.not_finite += std::isfinite(got) ? 0 : 1;
    symptoms_.zero += got == 0 ? 1 : 0;
    symptoms_.too_small += std::abs(got) < std::abs(answer.out[c].value) ? 1 : 0;
  }
  if (outputs.lse.data != nullptr) {
    const double got = outputs.lse.at(id.row, id.head, 0);
    worst = std::max(worst, error_over_bound(answer.lse, got));
    symptoms_.lse += answer.lse.admits(got) ? 0 : 1;
    wrong = wrong || !answer.lse.admits(got);
  }
  ratios_[index_.of(id)] = narrowed_ratio(worst, wrong);
  suspicions_[index_.of(id)] = errors.note(setting, answer.largest_weight).suspicion;
}

void JudgedCall::blame_rows_like(const RowId& id, double ratio) {
  const double limit = std::max(suspicions_[index_.of(id)] / ratio, 1.0);
  for (std::int64_t index = 0; index < index_.size(); ++index) {
    if (suspicions_[index] >= limit) ratios_[index] = narrowed_ratio(suspicions_[index] / limit, true);
  }
}

void JudgedCall::choose_sample() {
  const std::int64_t rows = index_.size() / heads().q;
  std::vector<std::int64_t> wrong;
  for (std::int64_t index = 0; index < std::ssize(ratios_); ++index) {
    const std::int64_t row = index / heads().q;
    if (ratios_[index] > 1 && (wrong.empty() || wrong.back() != row)) wrong.push_back(row);
  }
  std::set<std::int64_t> chosen;
  for (std::int64_t n = 0; n < kSampleRows && rows > 0; ++n)
    chosen.insert(n * (rows - 1) / (kSampleRows - 1));
  for (std::int64_t n = 0; n < kWrongSampleRows && !wrong.empty(); ++n)
    chosen.insert(wrong[n * (std::ssize(wrong) - 1) / (kWrongSampleRows - 1)]);
  for (const std::int64_t row : chosen) {
    const RowId id = id_at(row * heads().q);
    sample_.push_back({id.request, id.row, id.row + 1});
  }
}

bool JudgedCall::may_be_unbounded(const RowId& id) const {
  if (ratios_[index_.of(id)] == ErrorMap::kNotJudged) return true;
  for (int c = 0; c < heads().v_size; ++c) {
    if (!std::isfinite(evidence_.outputs[id.request].out.at(id.row, id.head, c))) return true;
  }
  return false;
}

Residual JudgedCall::recheck(const Hypothesis& hypothesis, std::span<const RowRange> rows, Stop stop) const {
  const CallUnderHypothesis assumed = under(hypothesis);
  const auto unbounded = [](const Element& element) { return element.bound == kInfinity; };
  std::vector<BlockSolver> solvers(threads_);
  KeyCache cache;
  Residual total;
  while (!rows.empty()) {
    const std::int64_t request = rows.front().request;
    const auto others =
        std::find_if(rows.begin(), rows.end(), [&](const RowRange& r) { return r.request != request; });
    const std::vector<HeadJob> jobs = jobs_by_kv_head(assumed, {rows.begin(), others});
    rows = {others, rows.end()};
    for (int kv_head = 0; kv_head < heads().kv; ++kv_head) {
      const HeadJob& job = jobs[kv_head];
      cache.load(heads(), assumed.request(request), kv_head, job.keys);
      std::vector<Residual> blocks((job.rows.size() + kRecheckRows - 1) / kRecheckRows);
      const auto threads =
          std::min<std::int64_t>(threads_, 1 + std::ssize(job.rows) * job.keys.size() / kPairsPerThread);
      parallel_for(std::ssize(blocks), static_cast<int>(threads), [&](int worker, std::int64_t block) {
        const std::size_t first = block * kRecheckRows;
        const auto ids = std::span(job.rows).subspan(first, std::min(kRecheckRows, job.rows.size() - first));
        std::vector<RowRule> rules;
        for (const RowId& id : ids) rules.push_back(assumed.rule(id));
        for (const RowAnswer& answer :
             solvers[worker].solve(assumed.semantics(), assumed.request(request), cache, ids, rules)) {
          Residual row = compare(answer);
          if (std::all_of(answer.out.begin(), answer.out.end(), unbounded) && !may_be_unbounded(answer.id)) {
            row.wrong = row.elements;
            row.first_wrong = answer.id;
          }
          blocks[block] += row;
        }
      });
      for (const Residual& block : blocks) total += block;
      if (total.first_wrong && stop == Stop::at_first_wrong) return total;
    }
  }
  return total;
}

OwnedAnswer JudgedCall::answer(const Hypothesis& hypothesis, const RowId& id) const {
  const CallUnderHypothesis assumed = under(hypothesis);
  const RowRule rule = assumed.rule(id);
  KeyCache cache;
  cache.load(heads(), assumed.request(id.request), rule.kv_head, rule.keys);
  BlockSolver solver;
  const RowAnswer row =
      solver.solve(assumed.semantics(), assumed.request(id.request), cache, {&id, 1}, {&rule, 1})[0];
  return {{row.out.begin(), row.out.end()}, row.lse};
}

bool JudgedCall::has_free_weights(const Hypothesis& hypothesis, std::int64_t count) const {
  const CallUnderHypothesis assumed = under(hypothesis);
  for (std::int64_t index = 0; index < std::ssize(ratios_) && count > 0; ++index) {
    if (ratios_[index] == ErrorMap::kNotJudged) continue;
    count -= std::clamp<std::int64_t>(assumed.keys(id_at(index)).size() - 1, 0, heads().v_size);
  }
  return count <= 0;
}

bool JudgedCall::has_same_effect(const Hypothesis& a, const Hypothesis& b) const {
  const CallUnderHypothesis one = under(a);
  const CallUnderHypothesis other = under(b);
  const auto outside_rules = [](const CallUnderHypothesis& assumed) {
    const Semantics& s = assumed.semantics();
    return std::tuple(assumed.other_inputs(), s.options.softcap, s.conventions.lse_base,
                      s.conventions.empty_lse, s.arithmetic);
  };
  if (outside_rules(one) != outside_rules(other)) return false;
  for (std::int64_t index = 0; index < std::ssize(ratios_); ++index) {
    const RowId id = id_at(index);
    if (one.rule(id) != other.rule(id)) return false;
  }
  return true;
}

}  // namespace attnfuzz::oracle
