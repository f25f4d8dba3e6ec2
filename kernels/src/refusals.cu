#include "refusals.hpp"

#include <cfloat>

#include "scores.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {
namespace {

constexpr int kMaxHeads = 1 << 20;
/// This limit keeps both the end of a padded tile and the distance from any row to any key within an int.
constexpr int kMaxLength = (1 << 30) - 1024;

/// Keeps the first unmet requirement.
class Requirements {
 public:
  bool met() const { return status_.ok(); }
  Status status() const { return status_; }

  void require(bool holds, const char* name, const char* complaint) {
    if (!holds && met()) status_ = {Status::Code::refused, std::string(name) + " " + complaint};
  }

  void in_range(const char* name, int64_t value, int64_t low, int64_t high) {
    if (value >= low && value <= high) return;
    require(
        false, name,
        ("is " + std::to_string(value) + ", outside " + std::to_string(low) + " to " + std::to_string(high))
            .c_str());
  }

  void multiple(const char* name, const char* lead, int64_t value, int of) {
    if (value % of == 0) return;
    require(false, name, (std::string(lead) + " not a multiple of " + std::to_string(of)).c_str());
  }

  void known(const char* name, Dtype dtype) {
    require(dtype == Dtype::fp16 || dtype == Dtype::bf16 || dtype == Dtype::fp32, name,
            "is not fp16, bf16 or fp32");
  }

  void known_input(const char* name, Dtype dtype) {
    require(dtype >= Dtype::fp16 && dtype <= Dtype::e5m2, name, "is not fp16, bf16, fp32, e4m3 or e5m2");
  }

  void aligned(const char* name, const void* pointer, int bytes) {
    if (reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0) return;
    require(false, name, ("is not aligned to " + std::to_string(bytes) + " bytes").c_str());
  }

  void given(const char* name, const void* pointer, int alignment) {
    require(pointer != nullptr, name, "is null");
    aligned(name, pointer, alignment);
  }

 private:
  Status status_;
};

void check_sizes(const Arguments& args, Requirements& needs) {
  needs.known("dtype", args.dtype);
  needs.known_input("q_dtype", q_dtype_of(args));
  needs.known_input("kv_dtype", kv_dtype_of(args));
  needs.in_range("batch", args.batch, 0, kMaxLength);
  needs.in_range("q_heads", args.q_heads, 1, kMaxHeads);
  needs.in_range("kv_heads", args.kv_heads, 1, kMaxHeads);
  needs.in_range("qk_size", args.qk_size, 1, kMaxQkSize);
  needs.in_range("v_size", args.v_size, 1, kMaxVSize);
  needs.in_range("total_q", args.total_q, 0, INT32_MAX);
  needs.in_range("max_seqlen_q", args.max_seqlen_q, 0, INT32_MAX);
  needs.in_range("max_seqlen_k", args.max_seqlen_k, 0, kMaxLength);
  needs.in_range("block_table.page_size", args.block_table.page_size, 0, INT32_MAX);
  needs.in_range("num_splits", args.num_splits, 0, INT32_MAX);
  needs.in_range("chunk", args.chunk, 0, INT32_MAX);
  needs.in_range("k_column_group", args.k_column_group, 0, kMaxQkSize);
  if (!needs.met()) return;
  needs.require(args.q_heads % args.kv_heads == 0, "q_heads", "is not a multiple of kv_heads");
  needs.in_range("total_q * q_heads", int64_t{args.total_q} * args.q_heads, 0, kMaxRows);
  needs.in_range("max_seqlen_q * q_heads / kv_heads",
                 int64_t{lesser(args.max_seqlen_q, args.total_q)} * (args.q_heads / args.kv_heads), 0,
                 kMaxLength);
}

void check_options(const Arguments& args, Requirements& needs) {
  // The largest temperature is log2(2^30) / log2(2).
  constexpr double kMaxFactor = FLT_MAX / kLog2E / 32;
  needs.require(args.dropout_p == 0, "dropout_p", "is not 0: there is no dropout");
  needs.require(!args.return_attn_probs, "return_attn_probs", "is set: the weights are never stored");
  needs.require(args.temperature_len != 1, "temperature_len", "is 1, whose logarithm is 0");
  needs.require(std::fabs(args.softmax_scale) <= kMaxFactor, "softmax_scale",
                "is not finite, or overflows scores");
  needs.require(args.softcap >= 0 && args.softcap <= kMaxFactor, "softcap",
                "is negative, not finite, or overflows scores");
  if (args.softcap > 0) {
    needs.require(std::isfinite(args.softmax_scale / args.softcap), "softmax_scale / softcap", "overflows");
  }
}

void check_pointers(const Arguments& args, Requirements& needs) {
  const int kv_element = bytes_of(kv_dtype_of(args));
  const bool paged = args.block_table.page_size != 0;
  needs.given("q", args.q.data, bytes_of(q_dtype_of(args)));
  needs.given("out", args.out.data, bytes_of(args.dtype));
  needs.given("cu_seqlens_q", args.cu_seqlens_q, 4);
  if (!paged || args.seqused_k == nullptr) needs.given("cu_seqlens_k", args.cu_seqlens_k, 4);
  needs.require(paged || args.block_table.data == nullptr, "block_table", "is given without a page_size");
  if (args.max_seqlen_k > 0) {
    needs.given("k", args.k.data, kv_element);
    needs.given("v", args.v.data, kv_element);
    if (paged) needs.given("block_table", args.block_table.data, 4);
  }
  needs.aligned("seqused_k", args.seqused_k, 4);
  needs.aligned("lse", args.lse.data, 4);
  needs.aligned("alibi_slopes", args.alibi_slopes.data, 4);
  needs.aligned("sinks", args.sinks, 4);
  needs.aligned("q_descale", args.q_descale.data, 4);
  needs.aligned("k_descale", args.k_descale.data, 4);
  needs.aligned("v_descale", args.v_descale.data, 4);
}

/// Tensor-core kernels move 16 bytes at a time. The stride of an axis of size 1 is never used.
template <class Void>
void check_vectors(const char* name, const Tensor<Void>& tensor, Dtype dtype, int heads, bool paged,
                   Requirements& needs) {
  const int piece = 16 / bytes_of(dtype);
  needs.require(tensor.column_stride == 1, name, "has a column_stride other than 1");
  needs.aligned(name, tensor.data, 16);
  needs.multiple(name, "has a token_stride that is", tensor.token_stride, piece);
  if (heads != 1) needs.multiple(name, "has a head_stride that is", tensor.head_stride, piece);
  if (paged) needs.multiple(name, "has a page_stride that is", tensor.page_stride, piece);
}

Requirements common_requirements(const Arguments& args) {
  Requirements needs;
  check_sizes(args, needs);
  check_options(args, needs);
  if (!has_no_rows(args)) check_pointers(args, needs);
  return needs;
}

Requirements backward_requirements(const BackwardArguments& arguments) {
  const Arguments& args = arguments.forward;
  Requirements needs;
  const auto absent = [&](const char* name, bool holds) {
    needs.require(holds, name, "is set, which no backward kernel takes");
  };
  absent("block_table", args.block_table.page_size == 0 && args.block_table.data == nullptr);
  absent("tree_mask", args.tree_mask.data == nullptr);
  absent("k_column_group", args.k_column_group == 0);
  absent("q_dtype", q_dtype_of(args) == args.dtype);
  absent("kv_dtype", kv_dtype_of(args) == args.dtype);
  absent("q_descale", args.q_descale.data == nullptr);
  absent("k_descale", args.k_descale.data == nullptr);
  absent("v_descale", args.v_descale.data == nullptr);
  if (!needs.met()) return needs;

  needs = common_requirements(args);
  needs.in_range("total_k", arguments.total_k, 0, INT32_MAX);
  needs.aligned("dsinks", arguments.dsinks, 4);
  const int element = bytes_of(args.dtype);
  if (!has_no_rows(args)) {
    needs.given("lse", args.lse.data, 4);
    needs.given("dout", arguments.dout.data, element);
    needs.given("dq", arguments.dq.data, element);
    needs.aligned("dlse", arguments.dlse.data, 4);
  }
  if (!has_no_keys(arguments)) {
    needs.given("cu_seqlens_q", args.cu_seqlens_q, 4);
    needs.given("cu_seqlens_k", args.cu_seqlens_k, 4);
    needs.aligned("seqused_k", args.seqused_k, 4);
    needs.given("dk", arguments.dk.data, element);
    needs.given("dv", arguments.dv.data, element);
  }
  return needs;
}

}  // namespace

Status check(const Arguments& args) { return common_requirements(args).status(); }

Status check_for_tensor_cores(const Arguments& args, HeadLimits limits) {
  Requirements needs = common_requirements(args);
  needs.require(args.dtype != Dtype::fp32, "dtype", "is fp32, which only the plain kernel takes");
  needs.require(q_dtype_of(args) == args.dtype, "q_dtype",
                "differs from dtype, which only the plain kernel takes");
  needs.require(args.k_column_group == 0, "k_column_group", "is not 0, which only the plain kernel takes");
  const Dtype kv_dtype = kv_dtype_of(args);
  needs.require(kv_dtype == args.dtype || is_fp8(kv_dtype), "kv_dtype",
                "is neither dtype nor FP8, which only the plain kernel takes");
  const int piece = 16 / bytes_of(kv_dtype);
  if (is_fp8(kv_dtype)) limits = kFp8Heads;
  needs.in_range("qk_size", args.qk_size, piece, limits.qk);
  needs.in_range("v_size", args.v_size, piece, limits.v);
  needs.multiple("qk_size", "is", args.qk_size, piece);
  needs.multiple("v_size", "is", args.v_size, piece);
  if (has_no_rows(args)) return needs.status();
  check_vectors("q", args.q, args.dtype, args.q_heads, false, needs);
  check_vectors("out", args.out, args.dtype, args.q_heads, false, needs);
  if (args.max_seqlen_k > 0) {
    check_vectors("k", args.k, kv_dtype, args.kv_heads, args.block_table.page_size != 0, needs);
    check_vectors("v", args.v, kv_dtype, args.kv_heads, args.block_table.page_size != 0, needs);
  }
  return needs.status();
}

Status check_workspace(const Arguments& args, std::size_t bytes_needed) {
  Requirements needs;
  if (args.workspace_bytes < bytes_needed) {
    needs.require(false, "workspace_bytes",
                  ("is " + std::to_string(args.workspace_bytes) + ", but workspace_size is " +
                   std::to_string(bytes_needed))
                      .c_str());
  }
  if (bytes_needed > 0) needs.given("workspace", args.workspace, 16);
  return needs.status();
}

Status check(const BackwardArguments& args) { return backward_requirements(args).status(); }

Status check_for_tensor_cores(const BackwardArguments& arguments, int largest_head) {
  const Arguments& args = arguments.forward;
  Requirements needs = backward_requirements(arguments);
  if (!needs.met()) return needs.status();
  if (Status status = check_for_tensor_cores(args, {largest_head, largest_head}); !status.ok()) return status;
  if (!has_no_rows(args)) {
    check_vectors("dout", arguments.dout, args.dtype, args.q_heads, false, needs);
    check_vectors("dq", arguments.dq, args.dtype, args.q_heads, false, needs);
  }
  if (!has_no_keys(arguments)) {
    check_vectors("dk", arguments.dk, args.dtype, args.kv_heads, false, needs);
    check_vectors("dv", arguments.dv, args.dtype, args.kv_heads, false, needs);
  }
  return needs.status();
}

Status check(const MergeArguments& args) {
  Requirements needs;
  needs.known("dtype", args.dtype);
  needs.require(args.partial_dtype == args.dtype || args.partial_dtype == Dtype::fp32, "partial_dtype",
                "is neither dtype nor fp32");
  needs.in_range("tokens", args.tokens, 0, INT32_MAX);
  needs.in_range("heads", args.heads, 1, kMaxHeads);
  needs.in_range("v_size", args.v_size, 1, kMaxLength);
  if (args.tokens == 0) return needs.status();
  needs.given("a.out", args.a.out.data, bytes_of(args.partial_dtype));
  needs.given("b.out", args.b.out.data, bytes_of(args.partial_dtype));
  needs.given("a.lse", args.a.lse.data, 4);
  needs.given("b.lse", args.b.lse.data, 4);
  needs.given("out", args.out.data, bytes_of(args.dtype));
  needs.aligned("lse", args.lse.data, 4);
  return needs.status();
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
