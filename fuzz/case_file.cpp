// Fuzzes the readers of cases, contracts and gate files. A reader may reject an input only with an Error.
// Whatever it accepts must be safe to use, and must be unchanged after it is written and read again.

#include "fuzz/json_mutator.hpp"
#include "fuzz/target.hpp"
#include "problem/gate/gate_file.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/case_source.hpp"
#include "support/field.hpp"

namespace attnfuzz::fuzz {
namespace {

enum class Kind { not_json, case_refused, case_read, contract_refused, contract_read, gate };
constexpr auto names(Kind) {
  return std::array{"not-json", "case-refused", "case-read", "contract-refused", "contract-read", "gate"};
}

constexpr const char* kWideContract = R"({"dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"max": 256},
  "page_sizes": {"multiple_of": 1}, "alignment": 1, "strided_columns": true, "strided_lse": true,
  "strided_table": true, "nonpositive_scale": true, "any_unused_memory": true, "any_table_padding": true,
  "features": ["causal", "top_left", "right_window", "scale", "softcap", "temperature", "alibi_per_request",
    "sinks", "gqa", "lse", "v_head_size", "packed", "paged", "splits", "graph", "broadcast_kv"]})";

/// This has spellings that users may write, but that attnfuzz itself never does.
constexpr const char* kNarrowContract = R"({"dtypes": ["BF16"], "head_dims": [128, 64], "page_sizes": [16],
  "features": ["paged", "window"], "without": ["strides", "stream"], "always": ["causal"], "max_q_len": 1,
  "max_kv_len": 4096, "max_batch": 8, "max_heads": 32, "max_splits": 4, "max_work": 1000000,
  "index_alignment": 4, "zeroed_workspace": true, "zeroed_output": true, "bitwise": ["batch"], "lse_base": "2",
  "empty_lse": "+inf", "alibi_shift": "row", "arithmetic": ["narrow_partials"], "keys_per_partial": 64})";
constexpr const char* kPlannerContract = R"({"features": ["planner"], "without": ["reorder"]})";
constexpr const char* kBackwardContract = R"({"dtypes": ["fp16", "bf16"], "head_dims": [64], "form": "bhsd",
  "features": ["causal", "lse", "additive_mask"],
  "backward": {"with_forward": true, "features": ["dlse", "dmask", "strided_dout", "deterministic"]}})";
/// Its formats are both named and spelt out.
constexpr const char* kStagesContract = R"({"dtypes": ["bf16"], "head_dims": [32, 192], "form": "bshd",
  "page_sizes": [4, 16], "lengths": [], "list_widths": {"max": 64}, "list_blocks": [[4, 8]],
  "any_invalid_index": true, "sinks_in_lse": false,
  "scaled_formats": ["nvfp4_interleaved", "q4_0", "flashmla_584", {"code": "int8", "block": 8, "scale": "fp16",
    "place": "after_codes", "wide_columns": 16, "powers_of_two": true, "has_descale": true}],
  "features": ["paged", "list_gaps", "list_repeats", "topk_length_per_row", "max_logits", "rotary_interleaved",
    "partial_rotary", "cache_batch_idx", "cache_leftpad"]})";
constexpr const char* kDeltaContract =
    R"({"features": ["delta", "channel_gate", "softplus_gate", "bounded_gate",
    "l2norm", "pooled_prefill", "drafts", "null_slots", "has_initial_state"], "always": ["state_pool"],
  "without": ["scale"], "apart": [["channel_gate", "gqa"]], "dtypes": ["bf16"], "head_dims": [16, 24],
  "algorithm": "chunked", "chunk_sizes": [16], "narrow_norm": true, "null_slot": 0, "max_len": 99})";
/// A gate file, after its TOML has been converted to JSON.
constexpr const char* kGate = R"({"version": 1, "seed": 3, "cases": 9, "jobs": 2, "generator_version": 1,
  "watchdog": "10m", "saved": ["a"], "subject": [{"name": "plain", "contract": "c", "cases": 5}],
  "known": [{"subject": "plain", "reason": "r", "fault": "crash", "when": {"features": ["paged"],
    "without": "causal", "dtype": "fp16", "kv_len": {"min": 2, "max": 9}, "page_size": [4], "group": 1}}]})";
constexpr const char* kShortCase = R"({"format": "attnfuzz-case", "version": 1, "note": "Grüße", "calls": [
  {"compute": {"dtype": "fp16", "heads": {"q": 2, "qk_size": 8}, "cu_seqlens_q": [0, 1, 3],
   "cu_seqlens_k": [0, 5, 9]}, "placement": {"paging": {"page_size": 4}, "launch": "graph"}}]})";

class CaseFile final : public ReaderTarget<Kind> {
 public:
  Shown show(std::string_view bytes) const override {
    Shown shown;
    for (const char c : bytes) shown.text += c == '\0' ? std::string("\\0") : std::string(1, c);
    return shown;
  }

  bool mutate(std::string& bytes, std::size_t max_bytes, Choices& random) const override {
    if (random.one_in(32)) return false;
    if (donors_.empty()) donors_ = draw_donors(random);
    const bool is_json = unless_refused([&] { return parse_json(bytes); }).has_value();
    const std::string& donor = random.pick(donors_);
    if (!is_json || random.one_in(32) || !mutate_json(bytes, donor, random) || bytes.size() > max_bytes)
      bytes = donor;
    return true;
  }

 private:
  std::string read(std::string_view bytes, Kind& kind) const override {
    const auto document = unless_refused([&] { return parse_json(bytes); });
    if (!document) return "";
    const Field root(**document, "");
    if (root.is_object() && root.find("subject")) {
      kind = Kind::gate;
      for (const KnownFailure& known :
           unless_refused([&] { return read_gate(root); }).value_or(GateFile{}).known)
        known.excuses(sample_, {});
      return "";
    }
    if (root.is_object() && !root.find("format")) {
      kind = Kind::contract_refused;
      const auto contract = unless_refused([&] { return parse_contract(bytes); });
      if (!contract) return "";
      kind = Kind::contract_read;
      violation(*contract, sample_);
      const std::string text = contract_text(*contract);
      return parse_contract(text) == *contract ? "" : "the contract changes when it is written as " + text;
    }
    kind = Kind::case_refused;
    const auto c = unless_refused([&] { return parse_case(bytes); });
    if (!c) return "";
    kind = Kind::case_read;
    violation(narrow_, *c);
    violation(wide_, *c);
    violation(backward_, *c);
    violation(stages_, *c);
    violation(delta_, *c);
    if (work_of(*c) < 0) return "the work is negative";
    describe(*c);
    const std::string text = case_text(*c);
    return parse_case(text) == *c ? "" : "the case changes when it is written as " + text;
  }

  std::vector<std::string> draw_donors(Choices& random) const {
    std::vector<std::string> donors;
    for (int i = 0; i < 32; ++i) {
      donors.emplace_back(random.pick({kWideContract, kNarrowContract, kNarrowContract, kPlannerContract,
                                       kBackwardContract, kStagesContract, kDeltaContract, kGate}));
      if (i % 2 == 0) donors.emplace_back(kShortCase);
      // Attention and its backward pass have no usable default contract, so their cases are drawn below.
      Operations::for_each([&]<class Operation>(Operation) {
        if (Operation::kInfo.marker && Operation::kInfo.base_key == nullptr)
          donors.push_back(
              case_text(CaseSource(typename Operation::Contract{}, 0).draw(random, Size::tiny).c));
      });
      if (i % 2 == 0) donors.push_back(case_text(CaseSource(delta_, 0).draw(random, Size::tiny).c));
      donors.push_back(case_text(CaseSource(backward_, 0).draw(random, Size::tiny).c));
      donors.push_back(
          case_text(attention::Case{{draw_call(random, stages_.as<attention::Contract>(), Size::tiny)}}));
      attention::Case c{{draw_call(random, wide_.as<attention::Contract>(), Size::tiny)}};
      donors.push_back(case_text(c));
      c.calls.front().placement.launch = Launch::graph;
      if (i % 4 == 0) donors.push_back(case_text(attention::Case{{c.calls.front(), c.calls.front()}}));
    }
    return donors;
  }

  Contract wide_ = parse_contract(kWideContract);
  Contract narrow_ = parse_contract(kNarrowContract);
  Contract delta_ = parse_contract(kDeltaContract);
  Contract backward_ = parse_contract(kBackwardContract);
  Contract stages_ = parse_contract(kStagesContract);
  Case sample_ = parse_case(kShortCase);
  mutable std::vector<std::string> donors_;
};

}  // namespace

std::unique_ptr<Target> case_file() { return std::make_unique<CaseFile>(); }

}  // namespace attnfuzz::fuzz
