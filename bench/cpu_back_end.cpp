// Measures how many small calls per second each kernel runs on one core of the CPU back end.
#include <cstdio>
#include <ctime>
#include <numeric>
#include <random>
#include <vector>

#include "attnfuzz/kernels/attention.hpp"
#include "attnfuzz/simt.hpp"

namespace {

namespace kernels = attnfuzz::kernels;
namespace simt = attnfuzz::simt;

constexpr int kRequests = 4;
constexpr int kRows = 8;
constexpr int kKeys = 64;
constexpr int kHeads = 8;
constexpr int kHeadSize = 64;
constexpr int kPageSize = 16;
constexpr std::int64_t kToken = std::int64_t{kHeads} * kHeadSize;

std::vector<simt::BFloat16> random_tokens(int count, unsigned seed) {
  std::minstd_rand random(seed);
  std::normal_distribution<float> normal;
  std::vector<simt::BFloat16> values(count * kToken);
  for (simt::BFloat16& value : values) value = simt::from_float<simt::BFloat16>(normal(random));
  return values;
}

bool report(const char* name, kernels::Status (*kernel)(const kernels::Arguments&),
            const kernels::Arguments& arguments) {
  // This measures CPU time, so that other programs on the machine have little effect.
  const std::clock_t start = std::clock();
  const auto seconds = [&] { return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC; };
  int calls = 0;
  for (; seconds() < 1; ++calls) {
    if (const kernels::Status status = kernel(arguments); !status.ok()) {
      std::fprintf(stderr, "%s: %s\n", name, status.reason.c_str());
      return false;
    }
  }
  std::printf("%-8s %6.0f calls/s\n", name, calls / seconds());
  return true;
}

}  // namespace

int main() {
  const auto q = random_tokens(kRequests * kRows, 1);
  const auto k = random_tokens(kRequests * kKeys, 2);
  const auto v = random_tokens(kRequests * kKeys, 3);
  auto out = q;
  const std::vector<std::int32_t> starts = {0, kRows, 2 * kRows, 3 * kRows, 4 * kRows};
  const std::vector<std::int32_t> kv_lens(kRequests, kKeys);
  std::vector<std::int32_t> table(kRequests * kKeys / kPageSize);
  std::iota(table.rbegin(), table.rend(), 0);

  kernels::Arguments arguments{
      .batch = kRequests,
      .q_heads = kHeads,
      .kv_heads = kHeads,
      .qk_size = kHeadSize,
      .v_size = kHeadSize,
      .q = {q.data(), kToken, kHeadSize},
      .k = {k.data(), kToken, kHeadSize, 1, kPageSize * kToken},
      .v = {v.data(), kToken, kHeadSize, 1, kPageSize * kToken},
      .out = {out.data(), kToken, kHeadSize},
      .cu_seqlens_q = starts.data(),
      .seqused_k = kv_lens.data(),
      .block_table = {table.data(), kKeys / kPageSize, 1, kPageSize},
      .total_q = kRequests * kRows,
      .max_seqlen_q = kRows,
      .max_seqlen_k = kKeys,
      .softmax_scale = 0.125F,
      .causal = true,
      .num_splits = 2,
  };
  std::vector<std::byte> workspace(kernels::workspace_size(arguments));
  arguments.workspace = workspace.data();
  arguments.workspace_bytes = workspace.size();

  std::printf("%d requests of %d rows and %d keys, %d heads of %d, bf16, causal; decode in 2 splits\n",
              kRequests, kRows, kKeys, kHeads, kHeadSize);
  const bool ok = report("plain", kernels::plain, arguments) &&
                  report("prefill", kernels::prefill, arguments) &&
                  report("decode", kernels::decode, arguments);
  return ok ? 0 : 1;
}
