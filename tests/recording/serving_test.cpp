// FP8, MLA, trees, chunks and the caches of serving stacks. The samples' outputs are PyTorch's.
#include <cmath>

#include "recording/folders.hpp"
#include "tests/recording/verdicts.hpp"

namespace attnfuzz::recording::test {
namespace {

constexpr Storage kBytes{Storage::Kind::unsigned_integer, 1};
constexpr Storage kTruths{Storage::Kind::boolean, 1};

Archive sample(const std::string& name) {
  return read_recording(find_recordings({kSamples + name}).found.front());
}
Archive tensors(const std::string& name) { return sample(name + ".safetensors"); }

/// A copy, whatever the view's strides.
Array named(const std::string& name, const Array& view) {
  const bool words = view.storage.kind == Storage::Kind::opaque;
  return make(name, words ? Storage::of(Dtype::bf16) : view.storage, view.shape, values_of(view));
}
Archive renamed(const Archive& archive, const char* from, const char* to) {
  return with(without(archive, {from}), named(to, *archive.find(from)));
}
Archive stored_as(Archive archive, Storage storage, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const Array old = *archive.find(name);
    put(archive, storage.bytes == old.storage.bytes ? Array(name, storage, old.shape, old.bytes())
                                                    : make(name, storage, old.shape, values_of(old)));
  }
  return archive;
}
Flags flag(const std::string& name, const std::string& value) { return {{{name, value}}}; }

TEST(EightBits, DescalesBelongToARequestAndAKvHead) {
  const Archive fa3 = tensors("fa3-fp8");
  EXPECT_THAT(verdict(fa3), is("right", "bf16, e4m3 Q, K and V, descales per head"));
  for (const char* name : {"q_descale", "k_descale", "v_descale"}) {
    EXPECT_THAT(verdict(without(fa3, {name})), is("wrong")) << name;
    EXPECT_THAT(verdict(with(fa3, transposed(*fa3.find(name), {1, 0}))), is("wrong")) << name;
    EXPECT_THAT(verdict(with(fa3, named(name, fa3.find(name)->at(0, 0)))), is("wrong")) << name;
    EXPECT_THAT(verdict(reshaped(fa3, name, {4})), is("right")) << name;
    EXPECT_THAT(verdict(reshaped(fa3, name, {4, 1})), is("refused", "each request and KV head [2, 2]"));
  }
  for (const double value : {0.0, -1.0, 0x1p21, 0x1p-21, double{NAN}})
    EXPECT_THAT(verdict(with_entry(fa3, "k_descale", 3, value)), is("refused", "2^-20 to 2^20")) << value;
  EXPECT_THAT(verdict(with(fa3, "k_scale", "2")), is("refused", "--k-descale settles it"));
  EXPECT_THAT(verdict(with(fa3, "output_scale", "2")), is("refused", "--ignore output_scale"));
  EXPECT_THAT(verdict(with(fa3, "output_scale", "1.0")), is("right"));
}

TEST(EightBits, TheOutputKeepsATypeOfItsOwn) {
  const Archive fa3 = tensors("fa3-fp8");
  const Archive wide = stored_as(fa3, kFp32, {"out"});
  EXPECT_THAT(verdict(wide), is("right", "wider than bf16"));
  std::vector<double> coarse = values_of(*fa3.find("out"));
  for (double& value : coarse) value = round_to(Dtype::e4m3, static_cast<float>(value));
  const Archive rounded = with(fa3, make("out", kFp32, fa3.find("out")->shape, coarse));
  EXPECT_THAT(verdict(rounded), is("wrong"));
  EXPECT_THAT(verdict(rounded, flag("arithmetic", "fp8_weights,fp8_sums")), is("right"));
  EXPECT_THAT(verdict(rounded, flag("out_dtype", "e4m3")), is("refused", "one of fp16, bf16, fp32"));
  EXPECT_THAT(verdict(stored_as(fa3, Storage::of(Dtype::e4m3), {"out"})), is("refused", "16 bits or more"));
  EXPECT_THAT(verdict(with(with(fa3, "dtype", "torch.bfloat16"), "q_dtype", "torch.float8_e4m3fn")),
              is("right"));
  EXPECT_THAT(verdict(with(fa3, make("mask", Storage::of(Dtype::e4m3), {1}, {1}))),
              is("refused", "is stored as e4m3"));
}

TEST(EightBits, ItsTypeIsSaidAndNeverFoundFromValues) {
  const Archive e4m3 = sample("e4m3.npz");
  const Archive e5m2 = sample("e5m2.npz");
  EXPECT_THAT(verdict(e4m3), is("right", "does not name its 8-bit type"));
  EXPECT_THAT(verdict(e4m3, flag("kv_dtype", "e5m2")), is("wrong"));
  EXPECT_THAT(verdict(e5m2), is("right", "e5m2 K and V"));
  EXPECT_THAT(verdict(e5m2, flag("kv_dtype", "e4m3")), is("refused", "stored as e5m2"));
  EXPECT_THAT(verdict(with(e5m2, "q_scale", "2")), is("refused", "--ignore q_scale"));
  EXPECT_THAT(verdict(tensors("fnuz")), is("refused", "k is stored as e4m3fnuz"));

  const Archive raw = stored_as(e5m2, kBytes, {"k", "v"});
  EXPECT_THAT(verdict(with(raw, "kv_cache_dtype", "auto")), is("refused", "--kv-dtype e5m2"));
  EXPECT_THAT(verdict(with(with(raw, "kv_cache_dtype", "fp8_e5m2"), "kv_data_type", "torch.float8_e5m2")),
              is("right"));
  EXPECT_THAT(verdict(with(raw, "kv_dtype", "torch.float8_e5m2fnuz")),
              is("refused", "is stored as e5m2fnuz"));
  EXPECT_THAT(verdict(stored_as(with_entry(raw, "k", 0, 0x7f), {Storage::Kind::opaque_byte}, {"k"})),
              is("refused", "largest number of e4m3fnuz"));

  const Archive wide = stored_as(e5m2, kFp32, {"k", "v"});
  EXPECT_THAT(verdict(wide), is("refused", "k is not FP8"));
  EXPECT_THAT(verdict(without(wide, {"k_scale", "v_scale"})), ::testing::Not(::testing::HasSubstr("e5m2")));
  EXPECT_THAT(verdict(wide, flag("kv_dtype", "e5m2")), is("right", "e5m2 K and V"));
  EXPECT_THAT(verdict(wide, flag("kv_dtype", "fp8_e4m3fnuz")), is("refused", "is stored as e4m3fnuz"));
  EXPECT_THAT(verdict(with_entry(wide, "k", 0, 1.125), flag("kv_dtype", "e5m2")),
              is("refused", "does not hold"));

  // What engines say of every call, FP8 or not.
  Archive plain = with(tensors("vllm-tree"), make("k_descale", kFp32, {3, 5}, std::vector(15, 1.0)));
  plain = with(with(with(plain, "k_scale", "1.0"), "kv_cache_dtype", "fp8"), "descale_q", "0.5");
  EXPECT_THAT(verdict(plain), is("right", "not taken to be FP8"));
}

TEST(Mla, VIsFoundInK) {
  const Archive mla = tensors("flashmla");
  EXPECT_THAT(verdict(mla), is("right", "first 8 columns of k_cache"));
  EXPECT_THAT(verdict(without(mla, {"head_dim_v"})), is("right", "V inside K"));
  EXPECT_THAT(verdict(without(mla, {"softmax_scale"})), is("wrong", "1/sqrt(12); DeepSeek"));
  EXPECT_THAT(verdict(with(mla, named("v", mla.find("k_cache")->sliced(3, 4, 8)))), is("wrong"));
  EXPECT_THAT(verdict(reshaped(renamed(mla, "k_cache", "kv_cache"), "kv_cache", {4, 4, 12})), is("right"));
  EXPECT_THAT(verdict(with(mla, named("vals", mla.find("k_cache")->sliced(3, 4, 8)))),
              is("refused", "--tensor v=vals"));
  EXPECT_THAT(verdict(reshaped(mla, "k_cache", {2, 4, 2, 12})), is("refused", "absorbed MLA has one"));
  EXPECT_THAT(verdict(with(mla, make("indices", kInt32, {1}, {0}))), is("refused", "a list of keys"));
}

TEST(Mla, VTakesTheDescaleOfK) {
  Archive call{{make("q", Storage::of(Dtype::bf16), {1, 1, 2}, {1, 1}),
                make("k", Storage::of(Dtype::e4m3), {1, 1, 2}, {3, 5}), make("out", kFp32, {1, 1, 1}, {6})}};
  call = with(call, "descale_k", "2");
  EXPECT_THAT(verdict(call), is("right", "taken as K's"));
  EXPECT_THAT(verdict(call, flag("v_descale", "1")), is("wrong"));
}

TEST(Mla, QAndKMayComeInTwoParts) {
  const Archive parts = sample("flashinfer-mla");
  EXPECT_THAT(verdict(parts), is("right", "of 12 (V 8)"));
  EXPECT_THAT(verdict(with_entry(parts, "q_pe", 5, 9)), is("wrong"));
  EXPECT_THAT(verdict(without(parts, {"kpe_cache"})), is("refused", "--tensor k_pe=NAME"));
  EXPECT_THAT(verdict(reshaped(parts, "kpe_cache", {2, 8, 4})),
              is("refused", "may differ only in head size"));
  const Archive whole_cache =
      with(without(parts, {"ckv_cache", "kpe_cache"}),
           named("kv_c_and_k_pe_cache", tensors("flashmla").find("k_cache")->at(2, 0)));
  EXPECT_THAT(verdict(whole_cache), is("right"));

  Archive fa3 = renamed(renamed(parts, "q_nope", "qv"), "q_pe", "q");
  fa3 = reshaped(renamed(fa3, "ckv_cache", "v_cache"), "v_cache", {4, 4, 1, 8});
  fa3 = reshaped(renamed(fa3, "kpe_cache", "k_cache"), "k_cache", {4, 4, 1, 4});
  EXPECT_THAT(verdict(fa3), is("right", "as in FlashAttention-3"));
  EXPECT_THAT(verdict(without(fa3, {"qv"})), is("wrong"));
}

TEST(Mla, BeforeItIsAbsorbedVIsApart) {
  const auto filled = [](const char* name, const Shape& shape, double value) {
    return make(name, Storage::of(Dtype::bf16), shape, std::vector(shape[0] * shape[1] * shape[2], value));
  };
  // The second key's score is 64 / sqrt(192) lower, by the part that both heads share.
  std::vector<double> rope(64, 1);
  rope.resize(128, 0);
  std::vector<double> values(256, 0);
  values.resize(512, 1);
  const double weight = 1 / (1 + std::exp(64 / std::sqrt(192)));
  const Archive call{{filled("q", {1, 2, 192}, 1), filled("k_nope", {2, 2, 128}, 0),
                      make("k_pe", Storage::of(Dtype::bf16), {2, 64}, rope),
                      make("v", Storage::of(Dtype::bf16), {2, 2, 128}, values),
                      filled("out", {1, 2, 128}, weight)}};
  EXPECT_THAT(verdict(call), is("right", "1/sqrt(192)"));
  EXPECT_THAT(verdict(call, flag("scale", "0.0883883")), is("wrong"));
  EXPECT_THAT(verdict(without(call, {"v"})), is("refused", "has no v"));
}

TEST(Trees, AreReadInEachLibrarysForm) {
  for (const auto& [name, mask] : {std::pair{"vllm-tree", "qq_bias"},
                                   {"flashinfer-tree", "packed_custom_mask"},
                                   {"sglang-tree", "custom_mask"}}) {
    EXPECT_THAT(verdict(tensors(name)), is("right", "tree mask")) << name;
    EXPECT_THAT(verdict(without(tensors(name), {mask}), flag("causal", "true")), is("wrong")) << name;
  }
  const Archive flat = tensors("sglang-tree");
  std::vector<double> longer = values_of(*flat.find("custom_mask"));
  longer.resize(50);
  const Archive spare = with(flat, make("custom_mask", kFp32, {50}, longer));
  EXPECT_THAT(verdict(spare), is("right"));
  EXPECT_THAT(verdict(without(flat, {"mask_indptr"})), is("right"));
  EXPECT_THAT(verdict(without(spare, {"mask_indptr"})), is("refused", "takes 36 elements"));
  EXPECT_THAT(verdict(with_entry(spare, "mask_indptr", 1, 20)), is("refused", "--ignore mask_indptr"));
  EXPECT_THAT(verdict(with(flat, "custom_mask", "tensor([True, ...])")),
              is("refused", "save it as an array"));
}

TEST(Trees, PaddedOnesSayWhereTheirKeysStart) {
  const Archive bare = without(tensors("vllm-tree"), {"qq_bias"});
  // A request's last row does not see the key before its own.
  const auto mask = [](const char* name, std::int64_t rows, std::int64_t keys, std::array<int, 2> first) {
    std::vector<double> values;
    for (const int start : first) {
      for (std::int64_t i = 0; i < rows * keys; ++i) {
        const std::int64_t node = i % keys - start;
        values.push_back(node <= 0 || node == i / keys ? 1 : 0);
      }
    }
    return make(name, kTruths, {2, rows, keys}, values);
  };
  EXPECT_THAT(verdict(with(bare, mask("tree_mask", 3, 7, {4, 2}))), is("right"));
  EXPECT_THAT(verdict(with(bare, mask("tree_mask", 3, 7, {4, 4}))), is("wrong"));
  EXPECT_THAT(verdict(with(bare, mask("tree_mask", 3, 3, {0, 0}))), is("right", "draft's own keys"));
  EXPECT_THAT(verdict(with(bare, mask("tree_mask", 3, 6, {4, 2}))), is("refused", "which is [2, 3, 7]"));
  EXPECT_THAT(verdict(with(bare, mask("attn_mask", 3, 7, {4, 2}))),
              is("refused", "--tensor tree_mask=attn_mask"));
  const Archive square = with(bare, mask("tree_mask", 7, 7, {4, 2}));
  EXPECT_THAT(verdict(square), is("refused", "--tree-keys all or --tree-keys draft"));
  EXPECT_THAT(verdict(square, flag("tree_keys", "all")), is("right"));
  EXPECT_THAT(verdict(square, flag("tree_keys", "draft")), is("wrong"));
}

TEST(Trees, ReplaceTheCausalTestButForVllms) {
  const Archive full = with(recorded("right-fa2-noncausal-scale"), "causal", "true");
  const Archive causal = recorded("right-fa2-causal-ragged");
  const auto showing_all = [](const Archive& archive, const char* name, double entry) {
    const std::vector<double> rows = values_of(*archive.find("cu_seqlens_q"));
    double count = 0;
    for (std::size_t b = 1; b < rows.size(); ++b) count += std::pow(rows[b] - rows[b - 1], 2);
    return with(archive, make(name, kFp32, {std::llround(count)}, std::vector(std::llround(count), entry)));
  };
  EXPECT_THAT(verdict(showing_all(full, "custom_mask", 1)), is("right", "replaces the causal mask"));
  EXPECT_THAT(verdict(showing_all(causal, "custom_mask", 1)), is("wrong"));
  EXPECT_THAT(verdict(showing_all(causal, "qq_bias", 0)), is("right", "on top of the causal mask"));
}

TEST(Chunks, AreReadUnderEachName) {
  const Archive bare = without(tensors("sglang-jax-chunks"), {"attention_chunk_size"});
  for (const char* name : {"chunk", "attention_chunk", "attention_chunk_size"}) {
    EXPECT_THAT(verdict(with(bare, name, "3")), is("right", "chunks of 3")) << name;
    EXPECT_THAT(verdict(with(bare, name, "4")), is("wrong")) << name;
  }
  EXPECT_THAT(verdict(with(bare, "sliding_window", "3")), is("wrong"));
}

TEST(Caches, EveryFusedLayoutIsTaken) {
  const Archive flashinfer = tensors("flashinfer-tree");
  const Archive bare = without(flashinfer, {"kv_layout"});
  const auto cache = [&](const std::vector<int>& order, const Shape& shape) {
    return reshaped(with(bare, transposed(*flashinfer.find("paged_kv_cache"), order)), "paged_kv_cache",
                    shape);
  };
  const std::pair<const char*, Archive> layouts[] = {{"2PSHD", cache({1, 0, 3, 2, 4}, {2, 4, 4, 2, 8})},
                                                     {"P2SHD", cache({0, 1, 3, 2, 4}, {4, 2, 4, 2, 8})},
                                                     {"P2HSD", bare},
                                                     {"PSH2D", cache({0, 3, 2, 1, 4}, {4, 4, 2, 16})},
                                                     {"PHS2D", cache({0, 2, 3, 1, 4}, {4, 2, 4, 16})},
                                                     {"[P, S, 2H, D]", cache({0, 3, 2, 1, 4}, {4, 4, 4, 8})}};
  for (const auto& [name, archive] : layouts) {
    EXPECT_THAT(verdict(archive, flag("kv_layout", name)), is("right")) << name;
    EXPECT_THAT(verdict(with_entry(archive, "paged_kv_indices", 0, 0), flag("kv_layout", name)), is("wrong"))
        << name;
  }
  EXPECT_THAT(verdict(bare), is("refused", "--fused-kv 1 or --fused-kv 2"));
  const Archive grouped = cache({0, 3, 2, 1, 4}, {4, 4, 2, 2, 8});
  EXPECT_THAT(verdict(grouped), is("refused", "--fused-kv 2 or --fused-kv heads"));
  EXPECT_THAT(verdict(grouped, flag("fused_kv", "heads")), is("right"));
  EXPECT_THAT(verdict(cache({0, 3, 2, 1, 4}, {4, 4, 1, 4, 8})), is("right", "alternating heads"));
}

TEST(Caches, ASecondLayoutThatFitsIsNamed) {
  const Archive paged = recorded("right-sglang-decode-sinks");
  EXPECT_THAT(verdict(paged), is("right", "[P, H, S, D] would fit too (--kv-layout)"));
}

TEST(Caches, TheOlderVllmsHasColumnsInGroups) {
  const Archive old = tensors("vllm-v0");
  EXPECT_THAT(verdict(old), is("right", "older vLLM's"));
  EXPECT_THAT(verdict(with(old, transposed(*old.find("key_cache"), {0, 2, 1, 3, 4}))), is("wrong"));
  EXPECT_THAT(verdict(with(old, transposed(*old.find("value_cache"), {0, 1, 3, 2}))),
              is("refused", "[P, H, D, S]"));
}

TEST(Caches, TablesMayBeFlatOrListSlots) {
  const Archive jax = tensors("sglang-jax-chunks");
  EXPECT_THAT(verdict(jax), is("right", "as in sglang-jax"));
  EXPECT_THAT(verdict(with_entry(jax, "cu_kv_lens", 1, 4)), is("refused", "lists 1"));
  EXPECT_THAT(verdict(with(jax, named("keys", *jax.find("queries")))),
              is("refused", "both keys and kv_cache_fused"));
  const Archive no_offsets = without(jax, {"cu_kv_lens"});
  EXPECT_THAT(verdict(no_offsets), is("refused", "[requests, width]"));
  EXPECT_THAT(verdict(with(no_offsets, make("page_indices", kInt32, {4}, {3, 1, 0, 2}))), is("right"));

  const std::vector<double> slots{0, 1, 2, 3, 8, 0, 0, 9, 9, 9, 9, 9, 9, 9, 12, 13, 14, 15, 4, 5, 6};
  Archive by_slot = without(tensors("vllm-tree"), {"block_table"});
  by_slot = reshaped(renamed(by_slot, "k", "k_buffer"), "k_buffer", {16, 2, 8});
  by_slot = with(reshaped(by_slot, "v", {16, 2, 8}), make("req_to_token", kInt32, {3, 7}, slots));
  by_slot = with(by_slot, make("req_pool_indices", kInt32, {2}, {2, 0}));
  EXPECT_THAT(verdict(by_slot), is("right", "pages of 1"));
  EXPECT_THAT(verdict(with_entry(by_slot, "req_pool_indices", 0, 1)), is("wrong"));
  EXPECT_THAT(verdict(with_entry(by_slot, "req_pool_indices", 0, 3)), is("refused", "has row 3"));

  const Archive extend = tensors("sglang-tree");
  EXPECT_THAT(verdict(with(extend, make("seq_lens", kInt32, {2}, {7, 5}))),
              is("right", "come after the keys"));
  EXPECT_THAT(verdict(with_entry(extend, "v_extend", 0, 9)), is("wrong"));
  Archive cached = with(with(extend, *by_slot.find("k_buffer")), named("v_buffer", *by_slot.find("v")));
  cached = with(cached, make("kv_indices", kInt32, {12}, {12, 13, 14, 15, 4, 5, 6, 0, 1, 2, 3, 8}));
  EXPECT_THAT(verdict(with(cached, make("kv_indptr", kInt32, {3}, {0, 7, 12}))),
              is("right", "already end with"));
}

}  // namespace
}  // namespace attnfuzz::recording::test
