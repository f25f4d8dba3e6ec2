// Absorbed MLA over the keys that a list names, from a 16-bit cache or FlashMLA's cache of 656 bytes a key.
#include "../../serving/lists.hpp"
#include "../hopper.hpp"
#include "kernel.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {
namespace latent {
namespace {

/// A tile is up to 64 heads of one query row.
struct KeyList : Piece {
  struct Parameters : Job {
    ListedCall listed;
  };
  static constexpr bool kIsListed = true;

  Work work;
  int first_valid;  ///< The range of the entries that name a visible key.
  int last_valid;

  static SIMT_DEVICE bool is_quantised(const Parameters& job) { return job.listed.scaling.is_on; }
  static SIMT_DEVICE bool needs_maximum(const Parameters& job) {
    return job.listed.max_logits.data != nullptr;
  }

  SIMT_DEVICE void find(const Parameters& job, int64_t block) {
    tile.rows = 0;
    if (!has_work(job.listed, block)) return;
    work = work_of(job.listed, block);
    tile.rows = work.heads;
    keys = {0, static_cast<int>(work.candidates)};
    const Arguments& args = job.call.args;
    if (args.block_table.page_size != 0) {
      first_valid = 0;
      last_valid = static_cast<int>(lesser<int64_t>(job.listed.lists.slots - 1, INT32_MAX));
    } else {
      first_valid = args.cu_seqlens_k[work.query.request] + work.scoring.keys.begin;
      last_valid = args.cu_seqlens_k[work.query.request] + work.scoring.keys.end - 1;
    }
  }

  /// The loader applies the masks, so here every entry counts as visible.
  SIMT_DEVICE Row row(const Parameters& /*job*/, int index) const {
    Row found{work.scoring, work.query.token, work.first_head + index};
    found.scoring.keys = keys;
    return found;
  }

  SIMT_DEVICE int entry_of(const Parameters& /*job*/, int index) const { return work.list[index]; }

  /// This is `candidate_slot` for lists of single keys, without its 64-bit divisions.
  SIMT_DEVICE const char* address_of(const Parameters& job, int /*index*/, int entry) const {
    if (entry < first_valid || entry > last_valid) return nullptr;
    const Input& k = job.call.args.k;
    const unsigned page_size = job.call.args.block_table.page_size;
    const unsigned page = page_size != 0 ? entry / page_size : 0;
    const int64_t offset = offset_of(k, Slot{page, entry - page * page_size}, work.kv_head);
    return static_cast<const char*>(k.data) + offset * (is_quantised(job) ? 1 : 2);
  }

  template <class Softmax>
  SIMT_DEVICE void finish(const Parameters& job, const Softmax& softmax, int live_rows,
                          float (&factors)[2]) const {
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const Mass mass = softmax.mass(r);
      const int head = softmax.row(r).head;
      const Normalizer normalizer = normalize(mass, sink_of(job.call.args.sinks, head));
      factors[r] = normalizer.factor;
      const float largest = softmax.largest(r);
      if (softmax.speaks_for(r, live_rows))
        store_statistics(job.listed, work.query, head, mass, normalizer, largest);
    }
  }
};

template <class Void>
bool has_aligned_rows(const Tensor<Void>& tensor, int heads, int element_bytes) {
  const int64_t strides = tensor.token_stride | tensor.page_stride | (heads > 1 ? tensor.head_stride : 0);
  return tensor.column_stride == 1 && strides * element_bytes % 16 == 0 &&
         reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
}

bool supports_cache(const ListedCall& call) {
  const Arguments& args = call.attention;
  const Scaling& format = call.scaling;
  if (!format.is_on) return call.kv_dtype == args.dtype && has_aligned_rows(args.k, args.kv_heads, 2);
  return args.dtype == Dtype::bf16 && args.qk_size == kTailColumn + Tail::kColumns && format.is_v_in_k &&
         format.code == Code::e4m3 && format.block == quantised::kBlock && format.scale == Scale::fp32 &&
         format.place == Scaling::Place::after_codes && format.wide_columns == Tail::kColumns &&
         format.powers_of_two && has_aligned_rows(args.k, args.kv_heads, 1);
}

bool takes(const ListedCall& call) {
  const Arguments& args = call.attention;
  const bool lists_keys =
      call.lists.indices != nullptr && call.lists.block_rows == 1 && call.lists.block_keys == 1;
  const bool has_plain_rows = args.dtype != Dtype::fp32 && call.q_dtype == args.dtype && !call.is_dense &&
                              call.rotary.cos == nullptr && args.qk_size % 8 == 0 && args.v_size % 8 == 0 &&
                              has_aligned_rows(args.q, args.q_heads, 2) &&
                              has_aligned_rows(args.out, args.q_heads, 2);
  return lists_keys && has_plain_rows && is_absorbed(args) && supports_cache(call) &&
         supports_options(args) && may_run(args);
}

}  // namespace
}  // namespace latent

std::optional<Status> serve_latent(const ListedCall& call) {
  using namespace latent;
  if (!takes(call)) return {};
  KeyList::Parameters parameters{job_of(call_of(call.attention, kRows), kUnsplit), call};
  parameters.listed.heads_per_block = kRows;
  return launch<KeyList>(parameters, blocks_of(parameters.listed));
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
