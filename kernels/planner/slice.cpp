// Turns a range of requests or tokens into a batch of its own.
#include <algorithm>

#include "checks.hpp"

namespace attnfuzz::kernels {
namespace {

using namespace planning;
using std::to_string;

Status check_range(const char* name, Range range, std::int64_t size) {
  if (range.begin >= 0 && range.begin <= range.end && range.end <= size) return {};
  return refuse(name + (" from " + to_string(range.begin)) + " up to " + to_string(range.end) +
                " are not a range within " + to_string(size));
}

Status check_batch(Ints q_lens, Ints kv_lens, int padding_tokens) {
  if (Status status = check_tokens("q_lens", q_lens, padding_tokens); !status.ok()) return status;
  if (Status status = check_lengths("kv_lens", kv_lens, q_lens.size()); !status.ok()) return status;
  for (std::size_t i = 0; i < q_lens.size(); ++i) {
    if (kv_lens[i] < q_lens[i]) return refuse_entry("kv_lens", i, kv_lens[i], "below its q_len");
  }
  return {};
}

/// Ranges must be taken in increasing order, so that all micro-batches cost one pass over the batch.
class Slicer {
 public:
  Slicer(Ints q_lens, Ints kv_lens) : q_lens_(q_lens), kv_lens_(kv_lens) {}

  MicroBatch take(Range tokens) {
    while (request_ < std::ssize(q_lens_) && start_ + q_lens_[request_] <= tokens.begin)
      start_ += q_lens_[request_++];
    MicroBatch batch{tokens, {request_, request_}};
    if (tokens.begin == tokens.end) return batch;
    for (int i = request_, start = start_; i < std::ssize(q_lens_) && start < tokens.end;
         start += q_lens_[i++]) {
      const int front_cut = std::max(tokens.begin - start, 0);
      const int tail_cut = std::max(start + q_lens_[i] - tokens.end, 0);
      batch.q_lens.push_back(q_lens_[i] - front_cut - tail_cut);
      batch.kv_lens.push_back(kv_lens_[i] - tail_cut);
      if (q_lens_[i] > 0) batch.requests.end = i + 1;
    }
    batch.q_lens.resize(batch.requests.end - batch.requests.begin);
    batch.kv_lens.resize(batch.q_lens.size());
    return batch;
  }

 private:
  Ints q_lens_;
  Ints kv_lens_;
  int request_ = 0;
  int start_ = 0;  ///< The first token of that request.
};

}  // namespace

Expected<std::vector<std::int32_t>> slice_requests(Ints cu_seqlens, Range requests) {
  if (Status status = check_starts("cu_seqlens", cu_seqlens); !status.ok()) return {status};
  if (Status status = check_range("requests", requests, std::ssize(cu_seqlens) - 1); !status.ok())
    return {status};
  std::vector<std::int32_t> starts(cu_seqlens.begin() + requests.begin,
                                   cu_seqlens.begin() + requests.end + 1);
  for (std::int32_t& start : starts) start -= cu_seqlens[requests.begin];
  return {{}, std::move(starts)};
}

Expected<MicroBatch> slice_tokens(Ints q_lens, Ints kv_lens, Range tokens, int padding_tokens) {
  if (Status status = check_batch(q_lens, kv_lens, padding_tokens); !status.ok()) return {status};
  if (Status status = check_range("tokens", tokens, sum_of(q_lens) + padding_tokens); !status.ok())
    return {status};
  return {{}, Slicer(q_lens, kv_lens).take(tokens)};
}

Expected<std::vector<MicroBatch>> cut_batch(Ints q_lens, Ints kv_lens, Ints cuts, int padding_tokens) {
  if (Status status = check_batch(q_lens, kv_lens, padding_tokens); !status.ok()) return {status};
  const int tokens = sum_of(q_lens) + padding_tokens;
  Slicer slicer(q_lens, kv_lens);
  std::vector<MicroBatch> batches;
  int begin = 0;
  for (std::size_t i = 0; i < cuts.size(); begin = cuts[i++]) {
    if (cuts[i] < begin || cuts[i] > tokens)
      return {refuse_entry("cuts", i, cuts[i], "outside " + to_string(begin) + " to " + to_string(tokens))};
    batches.push_back(slicer.take({begin, cuts[i]}));
  }
  batches.push_back(slicer.take({begin, tokens}));
  return {{}, std::move(batches)};
}

}  // namespace attnfuzz::kernels
