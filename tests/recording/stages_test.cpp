// Lists of keys, scaled caches and flash_attn_with_kvcache. The outputs are computed here from the
// definitions.
#include <cmath>
#include <numeric>

#include "support/mix_bits.hpp"
#include "tests/recording/verdicts.hpp"

namespace attnfuzz::recording::test {
namespace {

using Numbers = std::vector<double>;

const Storage kHalf = Storage::of(Dtype::bf16);
const Storage kRawBytes = Storage::named("uint8");

/// Numbers from -1 to 1 that bf16 holds.
Numbers noise(std::int64_t count, std::uint64_t seed) {
  Numbers all(count);
  for (std::int64_t i = 0; i < count; ++i)
    all[i] = static_cast<double>(mix_bits(mix_bits(seed) + i) % 257) / 128 - 1;
  return all;
}

Numbers row_in(const Numbers& all, std::int64_t row, std::int64_t size) {
  return {all.begin() + row * size, all.begin() + (row + 1) * size};
}

Flags with_setting(const std::string& name, const std::string& value) { return {{{name, value}}}; }

/// The results of one row and head after another. The log-sum-exp leaves out the sink.
struct Attended {
  Numbers out;
  Numbers lse;
  Numbers max_logits;

  void add(const Numbers& q, const Numbers& k, const Numbers& v, std::int64_t v_size,
           const std::vector<int>& keys, double scale, double sink = -HUGE_VAL) {
    Numbers sums(v_size);
    double total = 0;
    double largest = -HUGE_VAL;
    for (const int key : keys) {
      const double score = scale * std::inner_product(q.begin(), q.end(), &k[key * q.size()], 0.0);
      largest = std::max(largest, score);
      total += std::exp(score);
      for (int c = 0; c < v_size; ++c) sums[c] += std::exp(score) * v[key * q.size() + c];
    }
    for (const double sum : sums) out.push_back(keys.empty() ? 0 : sum / (total + std::exp(sink)));
    lse.push_back(keys.empty() ? HUGE_VAL : std::log(total));
    max_logits.push_back(largest);
  }
};

/// A call of flash_mla_sparse_fwd with 3 rows and 3 heads, in which V is the first `v_size` of 32 columns.
Archive sparse_prefill(std::int64_t v_size, const Numbers& sinks = {0.5, -1, 2}) {
  const Numbers q = noise(3L * 3 * 32, 1);
  const Numbers kv = noise(6L * 32, 2);
  const std::vector<std::vector<int>> keys{{4, 0, 4}, {}, {5, 1}};
  Attended all;
  for (int n = 0; n < 9; ++n) all.add(row_in(q, n, 32), kv, kv, v_size, keys[n / 3], 0.25, sinks[n % 3]);
  return {{make("q", kHalf, {3, 3, 32}, q), make("kv", kHalf, {6, 1, 32}, kv),
           make("indices", kInt32, {3, 1, 4}, {4, -1, 0, 4, 6, -7, -1, 2, 5, 1, 3, 2}),
           make("topk_length", kInt32, {3}, {4, 3, 2}), make("attn_sink", kFp32, {3}, sinks),
           make("out", kHalf, {3, 3, v_size}, all.out), make("lse", kFp32, {3, 3}, all.lse),
           make("max_logits", kFp32, {3, 3}, all.max_logits)},
          {{"sm_scale", "0.25"}, {"d_v", std::to_string(v_size)}}};
}

TEST(Sparse, ThePrefillOfFlashMlaNeedsNoFlags) {
  const Archive call = sparse_prefill(16);
  EXPECT_THAT(verdict(call), is("right", "left out of the log-sum-exp"));
  EXPECT_THAT(verdict(sparse_prefill(32)), is("right"));
  EXPECT_THAT(verdict(sparse_prefill(16, {-HUGE_VAL, HUGE_VAL, 1})), is("right"));
  EXPECT_THAT(verdict(with_entry(call, "indices", 3, -1)), is("wrong", "row 0"));
  EXPECT_THAT(verdict(with_entry(call, "topk_length", 2, 3)), is("wrong", "row 2"));
  EXPECT_THAT(verdict(without(call, {"attn_sink"})), is("wrong"));
  EXPECT_THAT(verdict(with_entry(call, "lse", 7, 0)), is("wrong", "row 2, head 1"));
  EXPECT_THAT(verdict(with_entry(call, "max_logits", 2, 9)), is("wrong", "max_logits, row 0, head 2"));
  EXPECT_THAT(verdict(call, with_setting("sinks_in_lse", "true")), is("wrong"));
}

TEST(Sparse, AMistakeWithTheListsIsNamed) {
  EXPECT_THAT(verdict(with(sparse_prefill(16), make("topk_length", kInt32, {3}, {3, 2, 1}))),
              is("wrong", "cause: one entry past topk_length counts too"));
  const Archive shorter = with(sparse_prefill(16), make("topk_length", kInt32, {3}, {3, 0, 2}));
  EXPECT_THAT(
      verdict(with(shorter, make("indices", kInt32, {3, 1, 4}, {4, -1, 4, 3, 0, 0, 0, 0, 5, 1, 3, 2}))),
      is("wrong", "cause: an invalid entry is taken as key 0"));
}

TEST(Sparse, EntriesOutOfRangeAreCountedAndAloneGiveNoVerdict) {
  const Archive call = sparse_prefill(16);
  EXPECT_THAT(verdict(call), is("right", "indices has 2 entries out of range"));
  const Archive without_keys =
      with(without(call, {"lse", "max_logits"}), make("out", kHalf, {3, 3, 16}, Numbers(144, 0)));
  const Archive all_out = with(without_keys, make("indices", kInt32, {3, 1, 4}, Numbers(12, 99)));
  EXPECT_THAT(verdict(all_out), is("refused", "indices names no key"));
  EXPECT_THAT(verdict(all_out, with_setting("skipped_indices", "any")), is("right"));
}

TEST(Sparse, WhatCannotBeReadIsNamed) {
  const Archive call = sparse_prefill(16);
  EXPECT_THAT(verdict(call, with_setting("skipped_indices", "minus_one")), is("refused", "indices has 6"));
  EXPECT_THAT(verdict(with_entry(call, "topk_length", 0, 5)), is("refused", "topk_length has 5"));
  EXPECT_THAT(verdict(reshaped(call, "indices", {3, 2, 2})), is("refused", "indices [3, 2, 2] must be"));
  EXPECT_THAT(verdict(without(call, {"indices"})), is("refused", "no indices"));
  EXPECT_THAT(verdict(with(call, make("alibi_slopes", kFp32, {3}, {1, 1, 1}))),
              is("refused", "beside lists"));
  EXPECT_THAT(verdict(with(call, make("extra_k_cache", kRawBytes, {1}, {0}))),
              is("refused", "extra_k_cache"));
  const Archive upstream = with(call, make("dout", kHalf, {3, 3, 16}, noise(144, 3)));
  EXPECT_THAT(verdict(with(upstream, make("dq", kHalf, {3, 3, 32}, noise(288, 4)))),
              is("refused", "has gradients and lists"));
}

TEST(Sparse, BlocksAreCutByTheLengthAndTheMask) {
  const Numbers q = noise(3L * 16, 1);
  const Numbers k = noise(7L * 16, 2);
  const Numbers v = noise(7L * 16, 3);
  const std::vector<std::vector<int>> keys{{3, 4}, {3, 4, 5}, {6, 0, 1, 2}};
  Attended all;
  for (int row = 0; row < 3; ++row) all.add(row_in(q, row, 16), k, v, 16, keys[row], 0.25);
  const Archive call{{make("q", kHalf, {3, 1, 16}, q), make("k", kHalf, {7, 1, 16}, k),
                      make("v", kHalf, {7, 1, 16}, v), make("indices", kInt32, {1, 2, 2}, {1, 0, 2, 0}),
                      make("topk_length", kInt32, {1, 2}, {1, 2}), make("out", kHalf, {3, 1, 16}, all.out)},
                     {{"causal", "true"}, {"block_rows", "2"}, {"block_keys", "3"}}};
  EXPECT_THAT(verdict(call), is("right"));
  EXPECT_THAT(verdict(call, with_setting("causal", "false")), is("wrong", "row 0"));
  EXPECT_THAT(verdict(without(call, {"topk_length"})), is("wrong"));
  EXPECT_THAT(verdict(without(call, {"block_rows"})), is("refused", "--block-rows"));
}

/// A call of flash_mla_with_kvcache on 3 pages of 2 slots. `factor` multiplies each fp32 scale.
Archive sparse_decode(int bytes, float factor = 1) {
  const int columns = bytes == 656 ? 576 : 512;
  const int coded = bytes == 584 ? 448 : 512;
  const int block = bytes == 656 ? 128 : bytes == 584 ? 64 : 32;
  Numbers k = noise(6L * columns, 1);
  std::vector<std::byte> cache(6UL * bytes);
  for (std::int64_t slot = 0; slot < 6; ++slot) {
    const int data = bytes != 584 ? bytes : coded + 2 * (columns - coded);
    std::byte* row = &cache[slot / 2 * 2 * bytes + slot % 2 * data];
    std::byte* scales = bytes != 584 ? row + 512 : row + (2 - slot % 2) * data + slot % 2 * (bytes - data);
    for (std::int64_t c = 0; c < columns; ++c) {
      double& value = k[slot * columns + c];
      if (c >= coded) {
        store(Dtype::bf16, static_cast<float>(value), row + (bytes == 656 ? 528 : 448) + 2 * (c - coded));
        continue;
      }
      const int exponent = static_cast<int>(slot + c / block) % 3 - 1;
      store(Dtype::e4m3, static_cast<float>(value), row + c);
      if (bytes == 656) store(Dtype::fp32, std::ldexp(factor, exponent), scales + c / block * 4);
      if (bytes != 656) scales[c / block] = static_cast<std::byte>(127 + exponent);
      value = round_to(Dtype::bf16,
                       load(Dtype::e4m3, row + c) * round_to(Dtype::bf16, std::ldexp(factor, exponent)));
    }
  }
  Numbers q = noise(2L * 2 * columns, 2);
  // With a query that is parallel to a key, a small error in that key's scales shows in the log-sum-exp.
  std::ranges::copy(row_in(k, 5, columns), q.begin());
  const std::vector<std::vector<int>> keys{{5, 0, 2}, {3}};
  Attended all;
  for (int n = 0; n < 4; ++n) all.add(row_in(q, n, columns), k, k, 512, keys[n / 2], 0.0625);
  return {{make("q", kHalf, {2, 1, 2, columns}, q),
           Array("k_cache", kRawBytes, {3, 2, 1, bytes},
                 copy_of({reinterpret_cast<const char*>(cache.data()), cache.size()})),
           make("indices", kInt32, {2, 1, 4}, {5, -1, 0, 2, 3, 1, 1, 1}),
           make("topk_length", kInt32, {2}, {4, 1}), make("out", kHalf, {2, 1, 2, 512}, all.out),
           make("lse", kFp32, {2, 2, 1}, all.lse)},
          {{"softmax_scale", "0.0625"}, {"is_fp8_kvcache", "True"}, {"block_table", "None"}}};
}

TEST(Sparse, TheDecodeOfFlashMlaNeedsNoFlags) {
  for (const int bytes : {656, 584, 528}) {
    const Archive call = sparse_decode(bytes);
    EXPECT_THAT(verdict(call), is("right", "flashmla_" + std::to_string(bytes)));
    EXPECT_THAT(verdict(with_entry(call, "indices", 4, 2)), is("wrong", "request 1, row 0")) << bytes;
    EXPECT_THAT(verdict(with_entry(call, "indices", 1, 6)), is("refused", "indices has 6")) << bytes;
    EXPECT_THAT(verdict(with_entry(call, "indices", 1, -2)), is("refused", "indices has -2")) << bytes;
    EXPECT_THAT(verdict(with(call, "causal", "true")), is("refused", "no block_table")) << bytes;
  }
  const Archive rounded = sparse_decode(656, 1.0035F);
  EXPECT_THAT(verdict(rounded), is("refused", "--scales-in-bf16 true"));
  EXPECT_THAT(verdict(rounded, with_setting("scales_in_bf16", "true")), is("right"));
}

/// One row and 7 keys in the pages 1 and 0, of 4 slots each. The logical `k` and `v` are [8 slots, 32].
Archive paged_call(const Numbers& k, const Numbers& v, std::vector<Array> arrays) {
  const Numbers q = noise(32, 9);
  Attended all;
  all.add(q, k, v, 32, {4, 5, 6, 7, 0, 1, 2}, 0.125);
  arrays.insert(arrays.end(), {make("q", kHalf, {1, 1, 32}, q), make("block_table", kInt32, {1, 2}, {1, 0}),
                               make("seqused_k", kInt32, {1}, {7}), make("out", kHalf, {1, 1, 32}, all.out)});
  return {arrays, {{"scale", "0.125"}}};
}

TEST(ScaledCaches, AScaleForEachTokenAndHeadIsRecognised) {
  const Numbers scales{0.01, 0.02, 0.005, 0.015, 0.007, 0.03, 0.011, 0.002};
  Numbers codes = noise(256, 1);
  Numbers values(256);
  for (int i = 0; i < 256; ++i) values[i] = (codes[i] = std::round(127 * codes[i])) * scales[i / 32];
  std::string bytes;
  for (const double code : codes) bytes += static_cast<char>(code);
  const auto cache = [&](const char* name, const char* type) {
    return Array(name, Storage::named(type), {2, 4, 1, 32}, copy_of(bytes));
  };
  const Archive call =
      paged_call(values, values,
                 {cache("k", "int8"), cache("v", "int8"), make("k_scale_cache", kFp32, {2, 4, 1}, scales),
                  make("v_scale", kFp32, {2, 4, 1, 1}, scales)});
  EXPECT_THAT(verdict(call), is("right", "the scaled format int8"));
  EXPECT_THAT(verdict(with_entry(call, "k_scale_cache", 5, 0.01)), is("wrong"));
  EXPECT_THAT(verdict(with_entry(call, "v_scale", 5, 0.01)),
              is("wrong", "cause: V is multiplied by K's scales"));
  EXPECT_THAT(verdict(reshaped(call, "v_scale", {2, 1, 4})), is("refused", "v_scale [2, 1, 4] must be"));
  EXPECT_THAT(verdict(without(call, {"v_scale"})), is("refused", "needs the tensor v_scales"));
  EXPECT_THAT(verdict(with(call, "k_descale", "2")), is("refused", "--ignore k_descale"));
  const Archive untyped = with(with(call, cache("k", "uint8")), cache("v", "uint8"));
  EXPECT_THAT(verdict(untyped), is("refused", "--kv-format int8 or --kv-format fp8"));
  EXPECT_THAT(verdict(untyped, with_setting("kv_format", "int8")), is("right"));
  EXPECT_THAT(verdict(untyped, with_setting("kv_format", "q8_0")), is("refused", "has k_scale_cache"));
  EXPECT_THAT(
      verdict(with(untyped, make("q", kHalf, {1, 1, 24}, noise(24, 1))), with_setting("kv_format", "mxfp8")),
      is("refused", "the head size of q [1, 1, 24] is 24, which the format's block of 32"));
}

TEST(ScaledCaches, Nvfp4MustSayHowItsScalesAreOrdered) {
  constexpr std::array kMagnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  Numbers bytes(128);
  Numbers linear(16);
  Numbers interleaved(16);
  Numbers k(256);
  Numbers v(256);
  for (int i = 0; i < 256; ++i) {
    const auto code = static_cast<unsigned>(mix_bits(i + 1) % 16);
    const int slot = i / 32;
    const int block = i % 32 / 16;
    const double scale = 1 + (i / 16 * 5 % 8) / 4.0;
    bytes[i / 2] += code << (i % 2 * 4U);
    linear[i / 16] = interleaved[slot / 4 * 8 + 4 * block + slot % 4] = scale;
    k[i] = kMagnitudes.at(code % 8) * (code < 8 ? scale : -scale) * 0.25;
    v[i] = k[i] * 3;
  }
  const Storage e4m3 = Storage::of(Dtype::e4m3);
  Archive call = paged_call(
      k, v,
      {make("k", kRawBytes, {2, 4, 1, 16}, bytes), make("v", kRawBytes, {2, 4, 1, 16}, bytes),
       make("k_cache_sf", e4m3, {2, 4, 1, 2}, linear), make("v_cache_sf", e4m3, {2, 4, 1, 2}, interleaved)});
  call = with(with(call, "k_scale", "0.25"), "v_scale", "0.75");
  EXPECT_THAT(verdict(call), is("refused", "--kv-format nvfp4 or --kv-format nvfp4_interleaved"));
  EXPECT_THAT(verdict(call, with_setting("kv_format", "nvfp4")), is("wrong"));
  call = with(call, "kv_format", "nvfp4_interleaved");
  EXPECT_THAT(verdict(call), is("right"));
  EXPECT_THAT(verdict(without(call, {"v_scale"})), is("wrong", "--v-descale"));
  for (double& byte : bytes) byte = std::fmod(byte, 16) * 16 + std::floor(byte / 16);
  for (const char* name : {"k", "v"}) call = with(call, make(name, kRawBytes, {2, 4, 1, 16}, bytes));
  EXPECT_THAT(verdict(call), is("wrong", "cause: the two codes in each byte are exchanged"));
}

/// A causal call of flash_attn_with_kvcache with 2 requests of 2 rows, on a cache of [3, 8, 1, 16] whose
/// first 8 columns are rotated in halves.
Archive appending_call(bool is_after, bool q_has_pad = true) {
  const std::array entries{2, 0};
  const std::array pads{1, 3};
  const std::array lengths{4, 5};
  const Numbers q = noise(64, 1);
  const Numbers k = noise(64, 2);
  const Numbers v = noise(64, 3);
  const Numbers cos = noise(32, 4);
  const Numbers sin = noise(32, 5);
  const auto rotated = [&](const Numbers& from, int position) {
    Numbers to = from;
    for (int c = 0, at = position * 4; c < 4; ++c, ++at) {
      to[c] = round_to(Dtype::bf16, static_cast<float>(from[c] * cos[at] - from[c + 4] * sin[at]));
      to[c + 4] = round_to(Dtype::bf16, static_cast<float>(from[c] * sin[at] + from[c + 4] * cos[at]));
    }
    return to;
  };
  const std::array before{noise(384, 6), noise(384, 7)};
  std::array after = before;
  Attended all;
  for (int n = 0; n < 4; ++n) {
    const int position = lengths.at(n / 2) + n % 2;
    const std::int64_t slot = entries.at(n / 2) * 8 + position;
    std::ranges::copy(rotated(row_in(k, n, 16), position), after[0].begin() + slot * 16);
    std::ranges::copy(row_in(v, n, 16), after[1].begin() + slot * 16);
    std::vector<int> keys(position + 1 - pads.at(n / 2));
    std::iota(keys.begin(), keys.end(), entries.at(n / 2) * 8 + pads.at(n / 2));
    all.add(rotated(row_in(q, n, 16), position - (q_has_pad ? 0 : pads.at(n / 2))), after[0], after[1], 16,
            keys, 0.25);
  }
  const Shape rows{2, 2, 1, 16};
  const auto& cache = is_after ? after : before;
  return {
      {make("q", kHalf, rows, q), make("k_cache", kHalf, {3, 8, 1, 16}, cache[0]),
       make("v_cache", kHalf, {3, 8, 1, 16}, cache[1]), make("k", kHalf, rows, k), make("v", kHalf, rows, v),
       make("rotary_cos", kHalf, {8, 4}, cos), make("rotary_sin", kHalf, {8, 4}, sin),
       make("cache_seqlens", kInt32, {2}, {4, 5}), make("cache_batch_idx", kInt32, {2}, {2, 0}),
       make("cache_leftpad", kInt32, {2}, {1, 3}), make("out", kHalf, rows, all.out)},
      {{"causal", "True"}, {"rotary_interleaved", "False"}}};
}

TEST(KvCache, TheWrittenKeysAreJudgedWithTheOutput) {
  const Archive call = appending_call(true);
  const Flags after = with_setting("cache_state", "after");
  EXPECT_THAT(verdict(call), is("right", "saved after the call"));
  EXPECT_THAT(verdict(with_entry(call, "cache_leftpad", 1, 2)), is("wrong", "request 1"));
  EXPECT_THAT(verdict(with_entry(call, "out", 3, 2)), is("wrong", "request 0"));
  EXPECT_THAT(verdict(appending_call(true, false)),
              is("wrong", "cause: Q's positions leave out cache_leftpad"));
  const Archive miswritten = with_entry(call, "k_cache", 6 * 16 + 2, 7);
  EXPECT_THAT(verdict(miswritten, after), is("wrong", "k of request 1, position 3, head 0, column 2"));
  EXPECT_THAT(verdict(miswritten), is("refused", "--cache-state before or --cache-state after"));
  EXPECT_THAT(verdict(with(call, "rotary_interleaved", "True"), after), is("wrong", "k of request 0"));
  EXPECT_THAT(verdict(without(call, {"rotary_interleaved"}), after),
              is("refused", "--rotary-interleaved false"));
}

TEST(KvCache, ACacheFromBeforeTheCallMustBeDeclared) {
  const Archive call = appending_call(false);
  const Flags before = with_setting("cache_state", "before");
  EXPECT_THAT(verdict(call), is("refused", "--cache-state before or --cache-state after"));
  EXPECT_THAT(verdict(call, before), is("right", "is not judged"));
  EXPECT_THAT(verdict(call, with_setting("cache_state", "after")), is("wrong"));
  EXPECT_THAT(verdict(without(call, {"rotary_cos", "rotary_sin"}), before), is("wrong"));
  EXPECT_THAT(verdict(without(call, {"k", "v"}), before), is("refused", "without new keys"));
  EXPECT_THAT(verdict(with_entry(call, "cache_batch_idx", 0, 3), before),
              is("refused", "cache_batch_idx has 3"));
  EXPECT_THAT(verdict(with_entry(call, "cache_batch_idx", 0, 0), before), is("refused", "the same cache"));
  EXPECT_THAT(verdict(with_entry(call, "cache_leftpad", 0, 5), before), is("refused", "cache_leftpad has 5"));
  EXPECT_THAT(verdict(with_entry(call, "cache_seqlens", 0, 7), before), is("refused", "cache_seqlens"));
}

}  // namespace
}  // namespace attnfuzz::recording::test
