// Gives a block one query row in some heads of one KV head, and finds the keys that the row's list names.
#pragma once

#include "../src/softmax.hpp"
#include "cache.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

struct ListedCall : ServingCall {
  Scoring scoring;
  int group;
  int heads_per_block;

  SIMT_HOST_DEVICE int blocks_per_group() const { return divide_up(group, heads_per_block); }
};

inline int64_t blocks_of(const ListedCall& call) {
  return int64_t{call.attention.total_q} * call.attention.kv_heads * call.blocks_per_group();
}

/// total_q is an upper bound, so the last blocks may have no row.
SIMT_DEVICE bool has_work(const ListedCall& call, int64_t block) {
  const Arguments& args = call.attention;
  return block / call.blocks_per_group() / args.kv_heads < args.cu_seqlens_q[args.batch];
}

/// What one block works on.
struct Work {
  QueryRow query;
  int kv_head;
  int first_head;
  int heads;
  RowScoring scoring;
  float tanh_gain;
  const std::int32_t* list;  ///< It is null without lists.
  int64_t candidates;        ///< The keys that the list's entries stand for, valid or not.
};

SIMT_DEVICE Work work_of(const ListedCall& call, int64_t block) {
  const Arguments& args = call.attention;
  const int64_t group_index = block / call.blocks_per_group();
  Work work{query_row(call, static_cast<int>(group_index / args.kv_heads)),
            static_cast<int>(group_index % args.kv_heads)};
  const QueryRow& query = work.query;
  const int first_in_group = static_cast<int>(block % call.blocks_per_group()) * call.heads_per_block;
  work.first_head = work.kv_head * call.group + first_in_group;
  work.heads = lesser(call.heads_per_block, call.group - first_in_group);
  const double descale = double{factor_of(args.q_descale, query.request, work.kv_head)} *
                         factor_of(args.k_descale, query.request, work.kv_head);
  work.scoring = row_scoring(args, call.scoring, query.request, 0,
                             position_of(args, query.row, query.q_len, query.kv_len), query.kv_len, descale);
  work.tanh_gain = static_cast<float>(call.scoring.tanh_gain * descale);

  const KeyLists& lists = call.lists;
  work.candidates = work.scoring.keys.end - work.scoring.keys.begin;
  if (lists.indices == nullptr) return work;
  const int64_t list = lists.lists_per_request == 0
                           ? query.token
                           : int64_t{query.request} * lists.lists_per_request + query.row / lists.block_rows;
  work.list = lists.indices + list * lists.width;
  work.candidates = int64_t{lists.lengths != nullptr ? lists.lengths[list] : lists.width} * lists.block_keys;
  return work;
}

constexpr Slot kNoSlot{-1, -1};

/// Returns kNoSlot if the candidate is invalid or hidden.
SIMT_DEVICE Slot candidate_slot(const ListedCall& call, const Work& work, int64_t candidate) {
  const KeyLists& lists = call.lists;
  const int request = work.query.request;
  if (work.list == nullptr)
    return slot_of(call, request, work.scoring.keys.begin + static_cast<int>(candidate));
  const int64_t entry = work.list[candidate / lists.block_keys];
  if (entry < 0) return kNoSlot;
  int64_t key = entry * lists.block_keys + candidate % lists.block_keys;
  if (lists.block_rows == 1 && lists.block_keys == 1) {
    const int page_size = call.attention.block_table.page_size;
    if (page_size > 0) return entry < lists.slots ? Slot{entry / page_size, entry % page_size} : kNoSlot;
    if (!call.is_dense) key -= call.attention.cu_seqlens_k[request];
  }
  const bool is_seen = key >= work.scoring.keys.begin && key < work.scoring.keys.end;
  return is_seen ? slot_of(call, request, static_cast<int>(key)) : kNoSlot;
}

/// Stores the log-sum-exp and the largest score of one head, if the call asks for them.
SIMT_DEVICE void store_statistics(const ListedCall& call, const QueryRow& query, int head, Mass keys,
                                  const Normalizer& normalizer, float largest) {
  const Lse<float>& lse = call.attention.lse;
  if (lse.data != nullptr) {
    (&element_of(lse, query.token, head))[query.request * call.lse_request_stride] =
        call.sinks_in_lse ? normalizer.lse : normalize(keys, -kInfinity).lse;
  }
  if (call.max_logits.data != nullptr) element_of(call.max_logits, query.token, head) = largest;
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
