// Chooses the tiles of the tensor-core backward pass, and launches its kernels.
#include "../hopper/hopper.hpp"
#include "../src/refusals.hpp"
#include "key_blocks.hpp"
#include "row_blocks.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

template <class KeyTiles, class RowTiles>
struct BackwardShape {
  using Keys = KeyTiles;
  using Rows = RowTiles;
  static constexpr std::size_t kSharedBytes =
      greater(sizeof(typename Keys::Shared), sizeof(typename Rows::Shared));

  static bool fits(const Arguments& args) {
    return greater(args.qk_size, args.v_size) <= Keys::kColumns && kSharedBytes <= simt::shared_bytes_limit();
  }
};

using Heads64 = BackwardShape<KeyShape<64, /*keys*/ 128, /*rows*/ 64, /*rows a patch*/ 32, /*swizzled*/ true>,
                              RowShape<64, /*rows*/ 128, /*rows a warp*/ 32, /*swizzled*/ false>>;
using Heads128 = BackwardShape<KeyShape<128, 128, 64, 32, true>, RowShape<128, 128, 32, false>>;
using Heads128InLittleMemory = BackwardShape<KeyShape<128, 64, 32, 16, false>, RowShape<128, 64, 16, false>>;
using Heads256 = BackwardShape<KeyShape<256, 64, 64, 16, true>, RowShape<256, 128, 16, false>>;

static_assert(Heads64::kSharedBytes <= 99 << 10 && Heads128InLittleMemory::kSharedBytes <= 99 << 10,
              "the least that any GPU from sm_80 on gives a block");
static_assert(Heads128::kSharedBytes <= 163 << 10, "what an A100 gives a block");

template <class S, class Element>
Status launch_products(const BackwardArguments& args) {
  using Keys = typename S::Keys;
  using Rows = typename S::Rows;
  const BackwardCall call = backward_call_of(args, Rows::kRows, !args.deterministic);
  const KeyCall key_call{call, key_grid_of(args, Keys::kKeys)};
  Status status = launch_blocks(key_blocks_kernel<Keys, Element>,
                                {key_call.key_tiles(), Keys::kThreads, sizeof(typename Keys::Shared)},
                                args.forward.stream, key_call);
  if (!status.ok()) return status;
  if (!args.deterministic) return finish_dq(args);
  return launch_blocks(row_blocks_kernel<Rows, Element>,
                       {call.tiles(), Rows::kThreads, sizeof(typename Rows::Shared)}, args.forward.stream,
                       call);
}

}  // namespace
}  // namespace detail

Status backward(const BackwardArguments& arguments) {
  using namespace detail;
  const int largest_head = Heads256::kSharedBytes <= simt::shared_bytes_limit() ? 256 : 128;
  if (Status status = check_for_tensor_cores(arguments, largest_head); !status.ok()) return status;
  if (Status status = prepare_rows(arguments, /*vectors*/ true, !arguments.deterministic); !status.ok())
    return status;
  if (std::optional<Status> status = hopper::backward_products(arguments))
    return status->ok() ? finish_dq(arguments) : *status;
  return with_shape<Heads64, Heads128, Heads128InLittleMemory, Heads256>(arguments.forward, [&](auto shape) {
    using S = decltype(shape);
    return arguments.forward.dtype == Dtype::fp16 ? launch_products<S, simt::Half>(arguments)
                                                  : launch_products<S, simt::BFloat16>(arguments);
  });
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
