// Reads a recorded call of attention for the oracle. docs/reference/judge.md gives the rules.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "oracle/attention/explain.hpp"
#include "oracle/attention/key_statistics.hpp"
#include "problem/attention/call.hpp"
#include "problem/feature.hpp"
#include "recording/attention/input_types.hpp"
#include "recording/numbers.hpp"

namespace attnfuzz::recording {

struct RecordedOutput {
  std::string name;
  Semantics semantics;  ///< Outputs of one call may differ in type and conventions.
  std::vector<oracle::RequestOutputs> views;
  bool has_lse = false;  ///< Whether `views` have one. A log-sum-exp without the sinks is in `statistics`.
  std::vector<oracle::KeyStatistics> statistics;  ///< One for each request, or none.
  std::string wrong_type;  ///< Says how its type differs from the stated one. It is empty if it does not.
  Notes notes;
};

/// With lists of keys, each query row is a request of its own to the oracle, and has the keys of its list.
class Recording {
 public:
  /// An Error from this gives the cause, and names the flag that would resolve it, if any.
  /// With lists of keys, `sample` limits the number of rows whose keys are gathered.
  static Recording read(const Archive& archive, const Flags& flags, std::optional<std::int64_t> sample = {});

  Recording(Arrangement call, Settings stated, std::optional<std::int64_t> sample = {});
  Recording(Recording&&) = default;
  Recording& operator=(Recording&&) = default;

  const std::vector<oracle::RequestInputs>& requests() const { return requests_; }
  const std::vector<RecordedOutput>& outputs() const { return outputs_; }
  const Notes& notes() const { return call_.notes; }
  const Arrangement& arrangement() const { return call_; }
  /// The same before any rows became requests. Only this can make another Recording.
  const Arrangement& given() const { return sparse_ ? sparse_->call : call_; }
  /// Whether a sample left out some rows with lists.
  bool lacks_rows() const { return total_length(call_.lengths.q) < total_length(given().lengths.q); }
  /// Describes a new row that the cache holds wrongly. It is empty if there is none.
  const std::string& wrong_cache() const { return wrong_cache_; }
  const Settings& settings() const { return settings_; }
  const InputTypes& input_types() const { return types_; }
  /// The output type in these is the stated one, or else that of Q, or bf16 for an FP8 Q. Each output also
  /// has semantics of its own.
  const Semantics& semantics() const { return semantics_; }
  /// The number of rows that are not judged because the mask hides all their keys.
  std::int64_t masked_rows() const { return masked_rows_; }
  /// Whether fully masked rows are judged although no flag says what is right for them. That happens if a row
  /// is fully masked in only some heads, or if most rows are fully masked.
  bool judges_masked_rows() const { return judges_masked_rows_; }

  /// All the rows that are to be judged.
  const std::vector<oracle::RowRange>& rows() const { return rows_; }
  /// Returns at most `count` of those rows, spread evenly from the first to the last.
  std::vector<oracle::RowRange> some_rows(std::int64_t count) const;
  /// Returns an upper bound on the multiply-adds for these rows.
  double work(const std::vector<oracle::RowRange>& rows) const;

  /// Returns the lengths, heads and options in the form of a case, without values or memory layout.
  Call outline() const;
  /// Returns the features of the call that change the answer.
  Features math_features() const;
  /// Returns the masks that are gone from the semantics because they have removed keys from the lists.
  Features masks_in_lists() const;
  /// Describes a wrong element by the request and row that it has in the file.
  std::string describe(Mismatch mismatch) const;
  /// Describes the call in one line, in the same way as a case.
  std::string describe(const RecordedOutput& output) const;

  /// Returns the inputs that a kernel would read if it ignored the page table. They are built lazily.
  const std::vector<oracle::OtherInputs>& other_inputs();

 private:
  struct Sparse {
    Arrangement call;
    Options options;
    std::vector<GatheredRows::Origin> origins;
    bool do_masks_hide_keys = false;
  };

  void gather(std::optional<std::int64_t> sample);
  void add_lse(const Grid& lse, const Grid& out, RecordedOutput& output);
  /// Points the requests' K and V at these places in the file's K and V.
  void set_keys(const Places& places, std::vector<oracle::RequestInputs>& requests);
  void add_output(const OutputGrids& grids);
  void choose_rows(bool judges_all);

  Arrangement call_;
  std::optional<Sparse> sparse_;
  std::string wrong_cache_;
  Settings settings_;
  Semantics semantics_;
  InputTypes types_;
  std::vector<Bytes> kept_;
  std::vector<oracle::RequestInputs> requests_;
  std::vector<RecordedOutput> outputs_;
  std::vector<oracle::RowRange> rows_;
  std::int64_t masked_rows_ = 0;
  bool judges_masked_rows_ = false;
  std::list<std::vector<oracle::RequestInputs>> other_requests_;
  std::vector<oracle::OtherInputs> other_inputs_;
};

}  // namespace attnfuzz::recording
