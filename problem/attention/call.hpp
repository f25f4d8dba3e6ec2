// One call of an attention kernel, as plain data.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "problem/attention/cache_layout.hpp"
#include "problem/attention/key_lists.hpp"
#include "problem/attention/mask.hpp"
#include "problem/attention/rotary.hpp"
#include "problem/attention/semantics.hpp"
#include "problem/attention/values.hpp"
#include "problem/tensor/layout.hpp"
#include "problem/tensor/scaled_format.hpp"

namespace attnfuzz {

/// The first `len` keys and values of a request are those of another sequence.
struct Prefix {
  int sequence = 0;
  int len = 0;

  bool operator==(const Prefix&) const = default;
};

struct Request {
  int sequence = 0;  ///< Selects the request's values.
  int q_len = 0;
  int kv_len = 0;
  std::optional<Prefix> prefix;
  std::vector<float> slopes;        ///< Its own ALiBi slopes, one per query head.
  std::vector<std::int32_t> pages;  ///< Its row of the page table, without padding.
  /// The last tokens take the values of these positions, as if they were a path through a draft tree.
  std::vector<int> path;

  int total_len() const { return q_len + kv_len; }
  /// The position whose values the token at `index` has.
  std::int64_t position_at(std::int64_t index) const {
    const std::int64_t step = index - (kv_len - std::ssize(path));
    return step >= 0 && step < std::ssize(path) ? path[step] : index;
  }

  /// The sequence whose K and V the request has at `position`.
  int sequence_at(std::int64_t position) const {
    return prefix && position < prefix->len ? prefix->sequence : sequence;
  }
  bool operator==(const Request&) const = default;
};

/// What fills the entries of a page table that no request needs.
enum class TablePadding { spare_page, minus_one, huge };
constexpr auto names(TablePadding) { return std::array{"spare_page", "minus_one", "huge"}; }

/// What the table holds for pages that lie wholly before every row's window, which an engine frees. With
/// `reused`, it holds a page that comes later in the same row of the table.
enum class Expired { kept, padding, reused };
constexpr auto names(Expired) { return std::array{"kept", "padding", "reused"}; }

struct Paging {
  int page_size = 16;
  int pool_pages = 1;
  int spare_columns = 0;  ///< The table is this much wider than its longest row.
  int table_pad = 0;      ///< Entries between the end of one row of the table and the start of the next.
  TablePadding padding = TablePadding::spare_page;
  Expired expired = Expired::kept;

  bool operator==(const Paging&) const = default;
};

/// The default order of axes. In `thd`, all requests' tokens lie end to end. The others have a batch axis,
/// and pad each request to the longest. A paged K or V is the same in every form.
enum class Form { thd, bshd, bhsd };
constexpr auto names(Form) { return std::array{"thd", "bshd", "bhsd"}; }

struct Placement {
  std::optional<Paging> paging;  ///< If this is unset, K and V are packed like Q.
  Layout q;
  Layout k;  ///< With `fused_kv`, the layout of the buffer that holds K and V.
  Layout v;
  Layout out;
  Layout lse;
  bool fused_kv = false;
  Filler unused = Filler::loud;
  Guard guard = Guard::after;
  bool with_lse = false;
  int splits = 0;  ///< 0 lets the subject choose.
  Launch launch = Launch::default_stream;
  Form form = Form::thd;
  int spare_keys = 0;  ///< A dense K and V are this much longer than the longest request.
  /// In the form thd, each packed tensor has this many more tokens than its cu_seqlens reach.
  int spare_tokens = 0;
  /// In the form thd, this many unused rows follow each request's rows. cu_seqlens_q counts them, and
  /// seqused_q does not.
  int unused_rows = 0;
  Layout mask;
  Layout k_new;
  Layout v_new;
  std::optional<CacheLayout> cache;  ///< If set, it replaces `k`, `v` and `fused_kv`. It needs paging.
  /// If this is not 0, a dense cache has so many more rows than there are requests, and cache_batch_idx says
  /// which row each request has.
  int spare_requests = 0;
  int left_pad = 0;  ///< The first request's cache_leftpad. No other request has more.
  bool with_max_logits = false;

  bool operator==(const Placement&) const = default;
};

/// K and V are stored in 8 bits. Their real values are the stored ones times their descales.
struct Fp8 {
  Dtype dtype = Dtype::e4m3;
  bool with_q = false;  ///< Q is stored in 8 bits too. The output keeps the call's type.
  // Each list has no entry, one for all heads, or one per KV head.
  std::vector<float> q_descale;
  std::vector<float> k_descale;
  std::vector<float> v_descale;
  bool per_request = false;  ///< Each request's descales are those above times a factor of its sequence.

  float factor_of(const Request& request) const {
    return per_request ? 1 + static_cast<float>(request.sequence % 8 * 5 % 8) / 8 : 1;
  }

  bool operator==(const Fp8&) const = default;
};
inline constexpr std::array kDescales{&Fp8::q_descale, &Fp8::k_descale, &Fp8::v_descale};
inline constexpr std::array kDescaleNames{"q_descale", "k_descale", "v_descale"};

/// K and V are codes with scales. The descales are 1 unless the format has them.
struct Scaled {
  ScaledFormat format;
  float k_descale = 1;
  float v_descale = 1;

  bool operator==(const Scaled&) const = default;
};

struct Call {
  Dtype dtype = Dtype::bf16;
  Heads heads;
  Options options;
  std::vector<float> slopes;  ///< ALiBi slopes of all requests, one per query head.
  bool broadcast_kv = false;  ///< All KV heads are the same memory.
  std::vector<Request> requests;
  Values values;
  Placement placement;
  std::optional<Mask> mask;
  /// Each request's last q_len keys and values come separately, and the subject must write them to the cache.
  bool append = false;
  std::optional<Fp8> fp8;
  bool v_in_k = false;  ///< V is the first columns of K, in the same memory.
  std::optional<Scaled> scaled;
  std::optional<Rotary> rotary;
  std::optional<KeyLists> lists;

  bool has_tree() const { return mask && mask->pattern == MaskPattern::tree; }
  std::span<const float> slopes_of(const Request& request) const {
    return slopes.empty() ? request.slopes : slopes;
  }
  bool has_request_slopes() const { return !requests.empty() && !requests.front().slopes.empty(); }
  bool operator==(const Call&) const = default;
};

void members(Members& m, Call& call);

}  // namespace attnfuzz
