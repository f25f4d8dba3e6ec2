// Runs the grid, or attnfuzz's own cases, on one library and judges by tolerances. It prints a line for each
// case:
//
//   index  hash of the outputs  allclose rejects  twice eager rejects  processor seconds so far
//
// With `like FILE`, it reads those lines as printed for the correct kernel and runs the same cases. It prints
// only the cases that a rule newly rejects, and stops once both rules have. A crash of the kernel ends the
// program.
#include <fmt/core.h>

#include <ctime>
#include <fstream>
#include <iostream>

#include "harness/library.hpp"
#include "mutation/baselines/grid.hpp"
#include "mutation/baselines/rules.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/case_source.hpp"
#include "support/error.hpp"

namespace attnfuzz::baselines {
namespace {

struct Line {
  std::int64_t index = 0;
  std::size_t hash = 0;
  Rejections rejected;
};

double processor_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

void print(const Line& line) {
  fmt::print("{} {} {:d} {:d} {:.3f}\n", line.index, line.hash, line.rejected.allclose,
             line.rejected.twice_eager, processor_seconds());
  std::fflush(stdout);
}

void add_to_hash(Line& line, const DenseTensor& output) {
  const std::string_view text(reinterpret_cast<const char*>(output.bytes().data()), output.bytes().size());
  line.hash = mix_bits(line.hash + std::hash<std::string_view>()(text));
}

class Baseline {
 public:
  Baseline(const std::string& library, bool grid, std::uint64_t seed)
      : subject_(load_subjects(library).at(0)),
        contract_(parse_contract(contract_text_of(*subject_.entry))),
        runner_(subject_, contract_, *device_, {}),
        source_(contract_, seed),
        grid_(grid) {}

  /// Returns nothing for a case that a gate would skip. Outputs with the hash `known` are not judged again.
  std::optional<Line> run(std::int64_t index, std::optional<std::size_t> known = {}) {
    const Case c = grid_ ? point(index) : source_.at(index).c;
    std::visit([](const auto& body) { validate(body); }, c.body);
    if (violation(contract_, c) || (!grid_ && work_of(c) > contract_->max_work)) return std::nullopt;
    return is_backward() ? run_backward(c, {index}, known) : run_forward(c, {index}, known);
  }

 private:
  bool is_backward() const { return std::holds_alternative<backward::Contract>(contract_.body); }

  Case point(std::int64_t index) const {
    if (is_backward()) return grid_case(contract_.as<backward::Contract>(), index);
    return grid_case(contract_.as<attention::Contract>(), index);
  }

  Line run_forward(const Case& c, Line line, std::optional<std::size_t> known) {
    std::vector<ObservedCall> calls;
    Observer observer{
        .other_judge = [&](const std::any& call) { calls.push_back(std::any_cast<ObservedCall>(call)); }};
    const Outcome outcome = runner_.run(c, [](int) {}, &observer);
    // A tolerance test notices an exception, but does not check for changed inputs or stray writes.
    if (outcome.failed_with(Fault::refusal) || outcome.failed_with(Fault::error))
      line.rejected = {true, true};
    for (const ObservedCall& call : calls) {
      add_to_hash(line, call.outputs.out);
      add_to_hash(line, call.outputs.lse);
    }
    if (line.hash == known) return line;
    for (const ObservedCall& call : calls) {
      const Rejections rejected = judge_by_tolerance(call);
      line.rejected.allclose |= rejected.allclose;
      line.rejected.twice_eager |= rejected.twice_eager;
    }
    return line;
  }

  /// A changed input or a stray write ends the case before its gradients are read. The rules get the benefit
  /// of the doubt for those.
  Line run_backward(const Case& c, Line line, std::optional<std::size_t> known) {
    Observer observer{.call = 0};
    runner_.run(c, [](int) {}, &observer);
    const auto* call = std::any_cast<backward::BackwardCall>(&observer.seen);
    if (call == nullptr) return {line.index, 0, {true, true}};
    for (const auto& [output, tensor] : call->gradients) add_to_hash(line, tensor);
    if (line.hash != known) line.rejected = judge_by_tolerance(*call);
    return line;
  }

  std::unique_ptr<Device> device_ = open_cpu();
  LoadedSubject subject_;
  Contract contract_;
  Runner runner_;
  CaseSource source_;
  bool grid_;
};

void compare(Baseline& baseline, std::istream& right_lines) {
  Rejections so_far;
  Line right;
  double seconds = 0;
  while (!(so_far.allclose && so_far.twice_eager) && right_lines >> right.index >> right.hash >>
                                                         right.rejected.allclose >>
                                                         right.rejected.twice_eager >> seconds) {
    const bool can_tell = (!so_far.allclose && !right.rejected.allclose) ||
                          (!so_far.twice_eager && !right.rejected.twice_eager);
    if (!can_tell) continue;
    Line line = baseline.run(right.index, right.hash).value_or(right);
    line.rejected = {line.rejected.allclose && !right.rejected.allclose,
                     line.rejected.twice_eager && !right.rejected.twice_eager};
    so_far = {so_far.allclose || line.rejected.allclose, so_far.twice_eager || line.rejected.twice_eager};
    if (line.rejected.allclose || line.rejected.twice_eager) print(line);
  }
}

void run(const std::vector<std::string>& words) {
  if (words.size() != 5 || (words[1] != "grid" && words[1] != "own"))
    throw Error("usage: attnfuzz_baselines LIBRARY grid|own SEED (cases N | seconds S | like FILE)");
  Baseline baseline(words[0], words[1] == "grid", std::stoull(words[2]));
  if (words[3] == "like") {
    std::ifstream right_lines(words[4]);
    if (!right_lines) throw Error("cannot read " + words[4]);
    return compare(baseline, right_lines);
  }
  const double limit = std::stod(words[4]);
  for (std::int64_t index = 0;
       (words[3] == "cases" ? static_cast<double>(index) : processor_seconds()) < limit; ++index) {
    if (const auto line = baseline.run(index)) print(*line);
  }
}

}  // namespace
}  // namespace attnfuzz::baselines

int main(int argc, char** argv) {
  try {
    attnfuzz::baselines::run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "attnfuzz_baselines: " << error.what() << '\n';
    return 2;
  }
}
