/* How an attention kernel plugs into attnfuzz: a shared library that exports attnfuzz_subject().
 *
 * Minor versions only add members at the ends of structures, so an adapter's source needs no change. attnfuzz
 * asks for a library to be rebuilt if it cannot load its version. This header is valid C99 and C++. */
#ifndef ATTNFUZZ_SUBJECT_H
#define ATTNFUZZ_SUBJECT_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define ATTNFUZZ_ABI_MAJOR 1
#define ATTNFUZZ_ABI_MINOR 4

#ifdef __cplusplus
extern "C" {
#endif

/* The numbers are DLPack's. */
typedef enum AttnfuzzDevice { ATTNFUZZ_CPU = 1, ATTNFUZZ_CUDA = 2 } AttnfuzzDevice;
enum {
  ATTNFUZZ_INT = 0,
  ATTNFUZZ_UINT = 1,
  ATTNFUZZ_FLOAT = 2,
  ATTNFUZZ_BFLOAT = 4,
  ATTNFUZZ_BOOL = 6,
  ATTNFUZZ_E4M3 = 10, /* float8_e4m3fn */
  ATTNFUZZ_E5M2 = 12
};

typedef struct AttnfuzzDtype {
  uint8_t code; /* One of those above. */
  uint8_t bits;
  uint16_t lanes; /* 1 */
} AttnfuzzDtype;

/* An absent tensor is all zeros. One without elements still has an address, which must not be read. */
typedef struct AttnfuzzTensor {
  void* data; /* The first element, on the subject's device. */
  int32_t ndim;
  AttnfuzzDtype dtype;
  int64_t shape[6];
  int64_t strides[6]; /* In elements. */
} AttnfuzzTensor;

/* The format of a scaled cache. docs/reference/scaled-caches.md defines each value. */
enum { ATTNFUZZ_CODE_INT8, ATTNFUZZ_CODE_E4M3, ATTNFUZZ_CODE_E2M1, ATTNFUZZ_CODE_UINT4 };
enum { ATTNFUZZ_SCALE_FP32, ATTNFUZZ_SCALE_FP16, ATTNFUZZ_SCALE_E4M3, ATTNFUZZ_SCALE_E8M0 };
enum {
  ATTNFUZZ_APART,
  ATTNFUZZ_INTERLEAVED,
  ATTNFUZZ_AFTER_CODES,
  ATTNFUZZ_BEFORE_EACH_BLOCK,
  ATTNFUZZ_PAGE_END
};
typedef struct AttnfuzzScaled {
  const char*
      name; /* Such as "q8_0", or "" if the contract describes the format. Null if nothing is scaled. */
  int32_t code;
  int32_t block; /* The columns that share a scale; 0 is all of a row's codes. */
  int32_t scale;
  int32_t place;
  int32_t wide_columns;
  int32_t powers_of_two;
} AttnfuzzScaled;

/* B requests, Hq query heads, Hkv KV heads. docs/reference/semantics.md defines the function. The shapes are
 * those of the form "thd". If the contract has a dense form, [total, H, D] is [B, S, H, D] or [B, H, S, D]
 * instead, and lse is [B, Hq, S]. */
typedef struct AttnfuzzCall {
  AttnfuzzTensor q;            /* [total_q, Hq, Dqk] */
  AttnfuzzTensor k;            /* [total_k, Hkv, Dqk], or with a block table [pages, page_size, Hkv, Dqk] */
  AttnfuzzTensor v;            /* The same, with Dv columns. */
  AttnfuzzTensor out;          /* [total_q, Hq, Dv] */
  AttnfuzzTensor lse;          /* fp32 [Hq, total_q], or absent */
  AttnfuzzTensor cu_seqlens_q; /* int32 [B + 1] */
  AttnfuzzTensor cu_seqlens_k; /* int32 [B + 1] */
  AttnfuzzTensor seqused_k;    /* int32 [B]: the differences of cu_seqlens_k. Use either. */
  AttnfuzzTensor block_table;  /* int32 [B, width], or absent */
  AttnfuzzTensor alibi_slopes; /* fp32 [Hq] or [B, Hq], or absent */
  AttnfuzzTensor sinks;        /* fp32 [Hq], or absent */

  /* In a graph these two, total_q and total_k are the largest of all its replays. */
  int32_t max_seqlen_q;
  int32_t max_seqlen_k;

  float softmax_scale;
  float softcap;           /* 0 is off. */
  int32_t causal;          /* 0 or 1 */
  int32_t top_left;        /* 1: row i has position i, not kv_len - q_len + i. */
  int32_t window_left;     /* Keys seen before the row's position; -1 is no limit. */
  int32_t window_right;    /* Keys seen after it; -1 is no limit. */
  int32_t temperature_len; /* The length in xAI's temperature; 0 is off. */
  int32_t num_splits;      /* 0 lets the subject choose. */
  int32_t in_graph;        /* 1: what `run` enqueues will be replayed with other lengths and tables. */

  void* workspace; /* 256-byte aligned, and the same from setup to teardown. */
  size_t workspace_bytes;
  void* stream; /* A cudaStream_t. Copies of the inputs may be pending in it. Null on the CPU. */

  /* These are absent unless the contract claims them. */
  AttnfuzzTensor mask;  /* Broadcasts to [B, Hq, max_seqlen_q, max_seqlen_k]. Additive, or true if visible. */
  AttnfuzzTensor k_new; /* [total_q, Hkv, Dqk]: each request's last q_len keys, to be written into k. */
  AttnfuzzTensor v_new; /* [total_q, Hkv, Dv]. The lengths of K and V already count them. */

  /* These too are absent or 0 unless claimed. A draft tree comes as a `mask`, of bool
   * [B, 1, max_seqlen_q, max_seqlen_k]; with mla_absorbed, v.data is k.data. */
  AttnfuzzTensor q_descale; /* fp32 [B, Hkv], with a stride of 0 where it does not vary. Absent is 1. */
  AttnfuzzTensor k_descale;
  AttnfuzzTensor v_descale;
  int32_t chunk; /* A row sees only keys whose position / chunk is its own; 0 is off. */
  /* One of the contract's "cache_layouts", or null. k and v keep their order of axes, and their strides imply
   * the same layout. Under "vllm_v0", k is [pages, page_size, Hkv, Dqk / x, x]. */
  const char* cache_layout;
  /* int32 [B], or absent. Only the first seqused_q[b] of a request's rows in cu_seqlens_q are queries, and
   * that count is its q_len. */
  AttnfuzzTensor seqused_q;

  /* Only a contract with the key "backward" gets these. If dout is present, the call is the backward pass:
   * out and lse are inputs, and the subject writes each gradient that is present. See
   * docs/reference/backward.md. */
  AttnfuzzTensor dout; /* It has the shape of out, and may have strides of 0. */
  AttnfuzzTensor dlse; /* It has the shape of lse, or is absent. */
  AttnfuzzTensor dq;   /* These three have the shapes and the type of q, k and v. */
  AttnfuzzTensor dk;
  AttnfuzzTensor dv;
  AttnfuzzTensor dsinks; /* fp32 [Hq], present with sinks */
  AttnfuzzTensor dmask;  /* It has the shape and the type of an additive mask, or is absent. */
  int32_t deterministic; /* 1: every run must give the same bits. */

  /* Sparse attention, which docs/reference/sparse.md describes. An entry is a key's index along K's token
   * axis, or page * page_size + slot. With blocks, it is a block's index within its request. */
  AttnfuzzTensor indices;     /* int32 [total_q, width]; [B, lists, width] in a dense form or with blocks */
  AttnfuzzTensor topk_length; /* int32, of that shape without its last axis, or absent */
  AttnfuzzTensor max_logits;  /* An output of the shape of lse, or absent */
  int32_t block_rows; /* So many rows share a list, and an entry names so many keys. 1 without blocks. */
  int32_t block_keys;

  /* With a scaled cache, k and v are uint8, and their last axis has the bytes of a row. */
  AttnfuzzScaled scaled;
  AttnfuzzTensor k_scale; /* Like k, with a column for each block, if the scales lie apart. e8m0 is uint8. */
  AttnfuzzTensor v_scale;

  /* docs/reference/kv-cache.md describes these. The lengths of K and V do not count the left pad. */
  AttnfuzzTensor rotary_cos; /* [positions, rotary size / 2] of Q's type, or absent */
  AttnfuzzTensor rotary_sin;
  int32_t rotary_interleaved;
  AttnfuzzTensor cache_batch_idx; /* int32 [B], or absent */
  AttnfuzzTensor cache_leftpad;   /* int32 [B], or absent */
} AttnfuzzCall;

/* The largest sizes among the calls that follow. */
typedef struct AttnfuzzCapacities {
  int32_t batch;
  int32_t total_q;
  int32_t max_seqlen_q;
  int32_t max_seqlen_k;
  int32_t q_heads;
  int32_t kv_heads;
  int32_t qk_size;
  int32_t v_size;
  int32_t num_splits; /* Calls may also pass 0. */
  int32_t total_k;    /* The keys of all requests together */
} AttnfuzzCapacities;

/* The call's index arrays in host memory, valid until its work on the stream is done. */
typedef struct AttnfuzzHostIndices {
  const int32_t* cu_seqlens_q;
  const int32_t* cu_seqlens_k;
  const int32_t* seqused_k;
  const int32_t* block_table; /* With the strides of the call's, or null. */
  const int32_t* seqused_q;   /* It is null if the call has none. */
} AttnfuzzHostIndices;

/* A planner's input: one step of a serving engine, in host memory. See docs/reference/planner.md. */
typedef struct AttnfuzzBatch {
  int32_t requests;
  const int32_t* scheduled; /* Each request's tokens in this step; 0 is padding. */
  const int32_t* computed;  /* Its tokens from earlier steps. */
  const int32_t* prompt;    /* The length of its prompt. */
  int32_t padding_tokens;
  int32_t threshold;
  int32_t uniform; /* 0 or 1, like the next two */
  int32_t short_extends_as_decodes;
  int32_t reorder;
  int32_t cut_count;
  const int32_t* cuts; /* The micro-batch boundaries, as token indices in the planned order. */
} AttnfuzzBatch;

typedef struct AttnfuzzPart {
  int32_t requests;
  int32_t tokens;
} AttnfuzzPart;

/* The part of one slot's request that is in one micro-batch. */
typedef struct AttnfuzzPiece {
  int32_t micro_batch;
  int32_t request;
  int32_t q_len;
  int32_t kv_len;
} AttnfuzzPiece;

typedef struct AttnfuzzSplit {
  int32_t* order; /* [requests]: which request is in each slot. Starts as 0, 1, 2, ... */
  AttnfuzzPart decodes;
  AttnfuzzPart prefills;
  int32_t has_three_way;     /* Set this to 1 if you fill in the optional three_way. */
  AttnfuzzPart three_way[3]; /* Decodes, extends, prefills. */
  AttnfuzzPiece* pieces;     /* List these in order if there are cuts. Empty ones may be left out. */
  int32_t piece_capacity;
  int32_t piece_count;
} AttnfuzzSplit;

/* Two results of attention over disjoint sets of keys, to be merged. See docs/reference/merge.md. */
typedef struct AttnfuzzMerge {
  AttnfuzzTensor a;     /* [tokens, heads, size], of the type of `out` or fp32 */
  AttnfuzzTensor a_lse; /* fp32 [heads, tokens], or [tokens, heads] if the contract says so */
  AttnfuzzTensor b;
  AttnfuzzTensor b_lse;
  AttnfuzzTensor out;
  AttnfuzzTensor lse; /* May be absent. */
  void* stream;       /* The same as in AttnfuzzCall. */
} AttnfuzzMerge;

/* How g gives the logarithm of the decay. */
enum {
  ATTNFUZZ_GATE_LOG,      /* It is that logarithm. */
  ATTNFUZZ_GATE_SOFTPLUS, /* -exp(a_log) * softplus(g + dt_bias) */
  ATTNFUZZ_GATE_BOUNDED   /* lower_bound * sigmoid(exp(a_log) * (g + dt_bias)) */
};

/* One call of the gated delta rule or of KDA, on N sequences with H key heads and HV value heads. See
 * docs/reference/delta-rule.md. Without cu_seqlens N is B, and with it B is 1. */
typedef struct AttnfuzzDelta {
  AttnfuzzTensor q;          /* [B, T, H, K] */
  AttnfuzzTensor k;          /* [B, T, H, K] */
  AttnfuzzTensor v;          /* [B, T, HV, V] */
  AttnfuzzTensor g;          /* [B, T, HV], or [B, T, HV, K] with a gate per channel */
  AttnfuzzTensor beta;       /* [B, T, HV] */
  AttnfuzzTensor out;        /* [B, T, HV, V] */
  AttnfuzzTensor cu_seqlens; /* int32 [N + 1], or absent */

  /* [N, HV, K, V], or [N, HV, V, K] with v_first. Each state is contiguous, and either tensor may be absent.
   * With state_indices both are the same pool, whose first axis has its slots. */
  AttnfuzzTensor initial_state;
  AttnfuzzTensor final_state;
  /* int32 [N]: the slot that a sequence starts from, and that gets its final state. Or [N, W]: it starts from
   * column num_accepted[n] - 1, and the state after its token t goes to column t. */
  AttnfuzzTensor state_indices;
  AttnfuzzTensor num_accepted; /* int32 [N], present with [N, W] */
  AttnfuzzTensor
      has_initial_state; /* bool [N], or absent. Where it is false, the sequence starts from zeros. */

  AttnfuzzTensor a_log;   /* fp32 [HV], present unless the gate is ATTNFUZZ_GATE_LOG */
  AttnfuzzTensor dt_bias; /* fp32 [HV], or [HV * K] with a gate per channel, likewise */
  int32_t gate;
  float lower_bound;
  float scale;
  int32_t l2norm;               /* 1: Q and K become x / sqrt(sum(x * x) + 1e-6). */
  int32_t beta_sigmoid;         /* 1: beta becomes its sigmoid. */
  int32_t negative_eigenvalues; /* 1: beta goes up to 2, so its sigmoid is doubled. */
  int32_t v_first;
  void* stream; /* The same as in AttnfuzzCall. */
} AttnfuzzDelta;

typedef enum AttnfuzzStatus {
  ATTNFUZZ_OK = 0,
  ATTNFUZZ_REFUSED = 1,      /* The arguments are not supported. Inside the contract this is a fault. */
  ATTNFUZZ_FAILED = 2,       /* For example, a launch failed. This is always a fault. */
  ATTNFUZZ_OUT_OF_MEMORY = 3 /* Leaves the run without a verdict. */
} AttnfuzzStatus;

typedef struct AttnfuzzReason {
  char text[1024];
} AttnfuzzReason;

/* For `return attnfuzz_because(reason, ATTNFUZZ_REFUSED, "no fp32");` */
static inline AttnfuzzStatus attnfuzz_because(AttnfuzzReason* reason, AttnfuzzStatus status,
                                              const char* text) {
  snprintf(reason->text, sizeof reason->text, "%s", text);
  return status;
}

/* Each case is one `setup`, then `plan` and `run` for each of its calls, then `teardown`. For a graph, `run`
 * is called once to warm up and once to be captured, and `plan` comes before each replay. Only `run` is
 * required. */
typedef struct AttnfuzzSubject {
  uint32_t abi_major; /* ATTNFUZZ_ABI_MAJOR */
  uint32_t abi_minor; /* ATTNFUZZ_ABI_MINOR */
  const char* name;
  const char* summary; /* One line, or null. */
  AttnfuzzDevice device;
  const char* contract; /* JSON, as in docs/reference/contract.md, or null. */

  /* `*state` starts as null and `*workspace_bytes` as 0. */
  AttnfuzzStatus (*setup)(const AttnfuzzCapacities* capacities, void** state, size_t* workspace_bytes,
                          AttnfuzzReason* reason);
  AttnfuzzStatus (*plan)(void* state, const AttnfuzzCall* call, const AttnfuzzHostIndices* host,
                         AttnfuzzReason* reason);
  AttnfuzzStatus (*run)(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason);
  void (*teardown)(void* state);

  /* A batch planner sets this instead of the four functions above, and its device is ATTNFUZZ_CPU. */
  AttnfuzzStatus (*split)(const AttnfuzzBatch* batch, AttnfuzzSplit* answer, AttnfuzzReason* reason);

  /* A subject that merges sets this instead of all five above. */
  AttnfuzzStatus (*merge)(const AttnfuzzMerge* merge, AttnfuzzReason* reason);

  /* A kernel of the delta rule sets this instead of all six above. */
  AttnfuzzStatus (*delta)(const AttnfuzzDelta* call, AttnfuzzReason* reason);
} AttnfuzzSubject;

/* Returns the library's subjects for index 0, 1, ..., then null. It must not need a GPU. */
__attribute__((visibility("default"))) const AttnfuzzSubject* attnfuzz_subject(uint32_t index);

/* Optional, for kernels on the CPU back end, and supplied by attnfuzz_add_subject(). Called before each `run`
 * with the seed for the order of warps. */
__attribute__((visibility("default"))) void attnfuzz_seed_schedule(uint64_t seed);

/* Optional, for a library that autotunes by trial runs on the caller's buffers. Returns nonzero if it has
 * tuned since this was last called. A wrong result of the call that tuned is then a warm-up, and the case
 * runs again. */
__attribute__((visibility("default"))) int attnfuzz_has_tuned(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
