// Reads the lists of keys of a sparse call. docs/reference/judge-serving.md gives the rules.
#pragma once

#include "problem/attention/key_lists.hpp"
#include "recording/attention/lengths.hpp"

namespace attnfuzz::recording {

struct Arrangement;

struct RecordedLists {
  /// `outer` is the batch, `token` the lists and `column` their entries. Grid::by_request tells whether the
  /// lists are indexed within each request, or as Q's rows are.
  Grid entries;
  std::optional<Grid> lengths;  ///< It has the same axes, with a stride of 0 where lists share a length.
  ListBlock block;
  bool has_table = false;            ///< Whether a table says which pages each request has.
  void (*edit)(KeyList&) = nullptr;  ///< That of Arrangement::mistake, if it has one.
};

/// Whether K is a pool of pages whose slots the lists name, although no table says so.
bool is_pool_of_slots(const TensorsByRole& tensors, const Settings& settings);

/// Returns nothing for a call without lists. Throws an Error for a shape that does not suit the call.
std::optional<RecordedLists> find_lists(const TensorsByRole& tensors, const Settings& settings,
                                        const Arrangement& call);

/// Whether an entry could count from the start of K or from the start of its request, with different results.
bool has_two_index_kinds(const Arrangement& call);

/// A sparse call in which each query row has become a request of its own, whose keys are those of its list.
struct GatheredRows {
  struct Origin {
    std::int64_t request = 0;
    std::int64_t row = 0;
  };

  Lengths lengths;
  std::vector<Origin> origins;
  bool do_masks_hide_keys = false;
};

/// Gathers all rows, or `sample` rows that are spread evenly. Throws an Error for an entry that is neither a
/// key nor to be skipped.
GatheredRows gather_rows(const Arrangement& call, const Settings& settings, const Options& options,
                         std::optional<std::int64_t> sample, Notes& notes);

}  // namespace attnfuzz::recording
