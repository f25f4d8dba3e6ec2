// Absorbed MLA over a range of keys, with split-KV.
#include "../hopper.hpp"
#include "kernel.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {
namespace latent {
namespace {

struct KeyRange : Piece {
  struct Parameters : Job {
    Source source;
  };
  static constexpr bool kIsListed = false;

  static SIMT_DEVICE bool is_quantised(const Job& /*job*/) { return false; }
  static SIMT_DEVICE bool needs_maximum(const Job& /*job*/) { return false; }

  /// A request's tiles are neighbours in the grid, so they share its keys in L2.
  SIMT_DEVICE void find(const Job& job, int64_t block) {
    const int64_t tiles = job.call.slots * job.call.args.kv_heads;
    split = static_cast<int>(block / tiles);
    tile = find_tile<kRows>(job.call, block - split * tiles);
    if (tile.rows > 0) keys = job.splits.cut(keys_of(job.call, tile), split);
  }

  SIMT_DEVICE Row row(const Job& job, int index) const {
    Row found = row_of(job.call, tile, index);
    found.scoring.keys = found.scoring.keys.within(keys);
    return found;
  }

  SIMT_DEVICE int entry_of(const Job& job, int key) const {
    return look_up_key(job.call.args, tile, key).page;
  }

  SIMT_DEVICE const char* address_of(const Job& job, int key, int page) const {
    const Arguments& args = job.call.args;
    return static_cast<const char*>(args.k.data) + 2 * offsets_of(args, tile, {page, token_of(job, key)}).k;
  }

  SIMT_DEVICE int token_of(const Job& job, int key) const {
    const unsigned page_size = job.call.args.block_table.page_size;
    return page_size != 0 ? static_cast<int>(key % page_size) : tile.first_key + key;
  }

  template <class Softmax>
  SIMT_DEVICE void finish(const Job& /*job*/, const Softmax& softmax, int live_rows,
                          float (&factors)[2]) const {
    softmax.finish(live_rows, split, factors);
  }
};

}  // namespace
}  // namespace latent

std::optional<Status> decode_latent(const Arguments& args) {
  if (!latent::is_absorbed(args) || !supports_options(args) || !may_run(args)) return {};
  const Call call = call_of(args, latent::kRows);
  // A bulk copy must not lie wholly past the head, and the last one starts at the tail.
  const latent::KeyRange::Parameters job{
      job_of(call, choose_splits_for_blocks(args, call.tiles(), multiprocessors())),
      args.qk_size > latent::kTailColumn ? source_of_keys(args, args.k, args.qk_size) : Source{}};
  return merged(job, latent::launch<latent::KeyRange>(job, call.tiles() * job.splits.count));
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
