// The sizes and strides of the tensors that a call passes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "problem/attention/call.hpp"

namespace attnfuzz {

/// The largest sizes among some calls.
struct Extents {
  std::int64_t batch = 0;
  std::int64_t q_rows = 0;
  std::int64_t kv_rows = 0;
  int max_q_len = 0;
  int max_kv_len = 0;
  std::int64_t table_width = 0;
};
Extents extents_of(std::span<const Call> calls);
inline Extents extents_of(const Call& call) { return extents_of({&call, 1}); }

/// The size of the token axis of Q and the outputs in the form thd.
inline std::int64_t packed_rows(const Placement& placement, const Extents& extents) {
  return extents.q_rows + extents.batch * placement.unused_rows + placement.spare_tokens;
}

enum class Tensor { q, k, v, out, lse, mask, k_new, v_new };
constexpr auto names(Tensor) { return std::array{"q", "k", "v", "out", "lse", "mask", "k_new", "v_new"}; }

constexpr bool is_cache(Tensor tensor) { return tensor == Tensor::k || tensor == Tensor::v; }

/// The axes that the tensor's layout orders, in their usual order.
std::vector<Axis> axes_of(const Placement& placement, Tensor tensor);

/// A fused V has K's layout.
const Layout& layout_of(const Placement& placement, Tensor tensor);
Layout& layout_of(Placement& placement, Tensor tensor);

/// For a scaled cache, this is the type of the dequantised values.
Dtype dtype_of(const Call& call, Tensor tensor);

inline bool is_boolean(const Call& call, Tensor tensor) {
  return tensor == Tensor::mask && call.mask && call.mask->type == MaskType::boolean;
}

/// This is 1 for a boolean mask and for a scaled cache, whatever dtype_of() says.
int element_bytes(const Call& call, Tensor tensor);

/// Whether V lies in K's buffer.
bool shares_buffer(const Call& call);

std::vector<Tensor> tensors_of(const Call& call);

/// Fused K and V get geometries that differ in offset and share a span.
Geometry geometry_of(const Call& call, const Extents& extents, Tensor tensor);

/// The keys [first, end) that the causal mask, the window and the chunk leave to a row.
struct KeysSeen {
  std::int64_t first;
  std::int64_t end;
};
KeysSeen keys_seen(const Options& options, const Request& request, int row);

/// `extents` must be those of this call alone.
MaskRow mask_row(const Call& call, const Extents& extents, const Request& request, int head, int row);

/// The number of elements that each page of the pool adds to K or V. The call must be paged.
std::int64_t page_pitch(const Call& call, Tensor tensor);

int pages_needed(const Request& request, int page_size);

/// How many of the request's first pages have expired from the table. The call must be paged.
int expired_pages(const Call& call, const Request& request);

/// Gives the requests consecutive pages from 0, in a pool with one page to spare. The call must be paged.
void assign_pages_in_order(Call& call);

/// The page ids of all requests in ascending order. A shared page appears once for each use.
std::vector<std::int32_t> sorted_pages(const Call& call);

/// If the requests have consecutive pages from 0, returns how many there are.
std::optional<std::int64_t> pages_in_order(std::span<const Request> requests);

/// Estimates the call's multiply-adds. To allow for partly filled tiles, it adds 16 rows and 16 keys to each
/// request that has rows.
std::int64_t work_of(const Call& call);

}  // namespace attnfuzz
