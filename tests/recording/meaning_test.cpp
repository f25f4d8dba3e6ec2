// What a file is taken to mean, and what is refused.
#include <gmock/gmock.h>

#include <cmath>

#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "support/text_file.hpp"
#include "tests/recording/verdicts.hpp"

namespace attnfuzz::recording::test {
namespace {

constexpr const char* kPacked = "right-fa2-causal-ragged";
constexpr const char* kPaged = "right-sglang-extend-temperature";

std::string verdict_on_file(const std::string& bytes) {
  return verdict([&] { return read_any(copy_of(bytes), "q"); });
}

TEST(Files, EveryTruncationIsRefused) {
  const std::string npy = read_file(kSamples + "jax/query.npy");
  for (const std::string& whole :
       {read_file(kSamples + "is-causal.safetensors"), read_file(kSamples + "words.npz"), npy}) {
    for (std::size_t size = 1; size < whole.size(); size += size < 200 ? 1 : 7)
      ASSERT_THAT(verdict_on_file(whole.substr(0, size)), is("refused", "cut short")) << size;
  }
}

TEST(Files, DamageIsRefused) {
  for (const char* name : {"words.npz", "boolean-mask.npz"}) {
    std::string bytes = read_file(kSamples + name);
    EXPECT_THAT(verdict_on_file(bytes), is("right"));
    bytes[200] ^= 1;
    EXPECT_THAT(verdict_on_file(bytes), is("refused", "q.npy: is damaged"));
  }
  const auto with_header = [](const std::string& header) {
    return verdict_on_file(static_cast<char>(header.size()) + std::string(7, '\0') + header + "12345678");
  };
  EXPECT_THAT(
      with_header(R"({"q": {"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}})"),
      is("refused", "impossible shape"));
  EXPECT_THAT(with_header(R"({"q": {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}})"),
              is("refused", "impossible shape"));
  EXPECT_THAT(with_header(R"({"q": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}})"),
              is("refused", "takes 12 bytes"));
  EXPECT_THAT(verdict_on_file(std::string(8, '\x7f') + "{}"), is("refused", "cut short"));
}

TEST(Shapes, ImpossibleOnesAreNamed) {
  const Archive packed = recorded(kPacked);
  const Archive paged = recorded(kPaged);
  EXPECT_THAT(verdict(with_entry(packed, "cu_seqlens_k", 5, 142)),
              is("refused", "according to cu_seqlens_k, request 4 ends at token 142"));
  EXPECT_THAT(verdict(with_entry(packed, "cu_seqlens_q", 1, 27)), is("refused", "cu_seqlens_q falls"));
  EXPECT_THAT(verdict(with_entry(packed, "cu_seqlens_q", 1, -1)), is("refused", "cu_seqlens_q[1] is -1"));
  EXPECT_THAT(verdict(reshaped(packed, "v", {94, 3, 64})), is("refused", "may differ only in head size"));
  EXPECT_THAT(verdict(reshaped(reshaped(packed, "k", {94, 3, 64}), "v", {94, 3, 64})),
              is("refused", "cannot share"));
  EXPECT_THAT(verdict(reshaped(packed, "out", {14, 8, 64})), is("refused", "cannot be the output"));
  EXPECT_THAT(verdict(reshaped(packed, "lse", {2, 56})), is("refused", "--lse none"));
  EXPECT_THAT(verdict(with_entry(paged, "block_table", 0, 139)),
              is("refused", "block_table has 139 for page 0 of request 0"));
  EXPECT_THAT(verdict(with_entry(paged, "block_table", 0, -1)), is("refused", "block_table has -1"));
  EXPECT_THAT(verdict(with_entry(paged, "seqused_k", 0, 1e9)), is("refused", "1,000,000,000 keys"));
  // The table fits this cache only as [H, P, S, D], which the output does not bear out.
  const Archive regrouped = reshaped(reshaped(paged, "k", {1, 139, 2, 64}), "v", {1, 139, 2, 64});
  EXPECT_THAT(verdict(regrouped), is("refused", "has 1 page; if the tensors are in another layout"));
  EXPECT_THAT(verdict(without(paged, {"seqused_k"})), is("refused", "--kv-lens"));
  EXPECT_THAT(verdict(without(packed, {"v"})), is("refused", "--tensor v=NAME"));
}

TEST(Shapes, WithoutLengthsThereIsOneRequest) {
  EXPECT_THAT(verdict(without(recorded("right-cudnn-mqa"), {"cu_seqlens_q", "cu_seqlens_k"})),
              is("right", "taken to be one request"));
  EXPECT_THAT(verdict(without(recorded("right-sglang-decode-sinks"), {"cu_seqlens_q"})),
              is("right", "one row"));
  EXPECT_THAT(verdict(without(recorded(kPaged), {"cu_seqlens_q"})), is("refused", "--q-lens"));
  const Archive packed = recorded(kPacked);
  EXPECT_THAT(verdict(packed, {{{"q_lens", "28"}, {"kv_lens", "141"}}}), is("wrong", "1 request"));
}

TEST(Shapes, AKernelThatMistookTheLayoutDoesNotPass) {
  // Four rows of 33 heads over one key, which the output reads as 33 rows of four heads.
  const Archive heads_first = dense(recorded("right-cudnn-mqa"), true);
  EXPECT_THAT(verdict(heads_first), is("right", "[B, H, S, D]"));
  std::vector<double> one_key;
  for (int row = 0; row < 4; ++row) {
    for (const double value : values_of(*heads_first.find("v"))) one_key.push_back(value);
  }
  const Archive mistaken = with(with(heads_first, "causal", "false"),
                                make("out", Storage::of(Dtype::bf16), {1, 4, 33, 128}, one_key));
  EXPECT_THAT(verdict(mistaken), is("refused", "--layout bhsd or --layout bshd"));
  EXPECT_THAT(verdict(mistaken, {{{"layout", "bshd"}}}), is("right"));
  EXPECT_THAT(verdict(mistaken, {{{"layout", "BNSD"}}}), is("wrong"));
}

TEST(Shapes, OtherLayoutsAreTaken) {
  const Archive packed = recorded(kPacked);
  EXPECT_THAT(verdict(with(packed, transposed(*packed.find("lse"), {1, 0}))), is("right", "with LSE"));
  EXPECT_THAT(verdict(reshaped(reshaped(packed, "out", {28, 256}), "q", {28, 256})), is("right"));
  const Archive flat = reshaped(reshaped(reshaped(packed, "q", {28, 256}), "k", {141, 128}), "v", {141, 128});
  EXPECT_THAT(verdict(flat), is("refused", "--head-dim"));
  EXPECT_THAT(verdict(flat, {{{"head_dim", "64"}}}), is("right"));

  const Archive paged = recorded(kPaged);
  const auto cache = [&](const std::vector<int>& order) {
    return with(with(paged, transposed(*paged.find("k"), order)), transposed(*paged.find("v"), order));
  };
  EXPECT_THAT(verdict(cache({0, 2, 1, 3})), is("refused", "--kv-layout phsd"));
  EXPECT_THAT(verdict(cache({0, 2, 1, 3}), {{{"kv_layout", "HND"}}}), is("right"));
  EXPECT_THAT(verdict(cache({2, 0, 1, 3})), is("right", "[H, P, S, D]"));
  EXPECT_THAT(verdict(reshaped(reshaped(paged, "k", {139, 2, 64}), "v", {139, 2, 64})),
              is("right", "pages of 1"));

  std::vector<double> both = values_of(*paged.find("k"));
  for (const double value : values_of(*paged.find("v"))) both.push_back(value);
  const Array stacked = make("kv_cache", paged.find("k")->storage, {2, 139, 1, 2, 64}, both);
  const Archive rest = without(paged, {"k", "v"});
  EXPECT_THAT(verdict(with(rest, stacked)), is("right", "along axis 0"));
  const Archive by_head = with(rest, transposed(stacked, {1, 2, 3, 0, 4}));
  EXPECT_THAT(verdict(reshaped(by_head, "kv_cache", {139, 1, 4, 64})), is("right", "alternating heads"));
  EXPECT_THAT(verdict(reshaped(by_head, "kv_cache", {139, 1, 2, 128})), is("right", "V after K"));

  std::vector<double> slots = values_of(*paged.find("block_table"));
  std::erase(slots, -1);
  std::vector<double> offsets{0};
  for (const double len : values_of(*paged.find("seqused_k"))) offsets.push_back(offsets.back() + len);
  const Archive csr =
      with(with(without(paged, {"block_table", "seqused_k"}), make("kv_indptr", kInt32, {5}, offsets)),
           make("kv_indices", kInt32, {std::ssize(slots)}, slots));
  EXPECT_THAT(verdict(csr), is("right", "pages of 1"));
}

TEST(Types, AreWorkedOutAndSaid) {
  const Archive half = recorded("right-fa2-noncausal-scale");
  EXPECT_THAT(verdict(widened(half, 4)), is("right", "wider than fp16"));
  EXPECT_THAT(verdict(widened(half, 4), {{{"dtype", "fp32"}}}), is("wrong"));
  Archive words = half;
  for (Array& array : words.arrays)
    array.storage.kind = array.storage.bytes == 2 ? Storage::Kind::signed_integer : array.storage.kind;
  EXPECT_THAT(verdict(words), is("refused", "--dtype fp16"));
  EXPECT_THAT(verdict(with(words, "dtype", "torch.float16")), is("right"));

  // Inputs that were dumped before they were rounded to bf16.
  const Archive wide = widened(recorded(kPacked), 4);
  const Archive unrounded = with_entry(wide, "q", 0, values_of(*wide.find("q"))[0] * (1 + 0x1p-12));
  EXPECT_THAT(verdict(unrounded), is("refused", "give --dtype bf16"));
  EXPECT_THAT(verdict(unrounded, {{{"dtype", "fp32"}}}), is("wrong"));
  EXPECT_THAT(verdict(unrounded, {{{"dtype", "bf16"}}}), is("right", "rounded to bf16"));
  EXPECT_THAT(verdict(with_entry(widened(wide, 8), "q", 0, 0.1)), is("refused", "--dtype"));
  EXPECT_THAT(verdict(with_entry(wide, "out", 9, 0.1)), is("wrong", "fp32"));
  EXPECT_THAT(verdict(with_entry(wide, "out", 9, NAN)), is("wrong"));
  const Array bytes{"k", {Storage::Kind::unsigned_integer, 1}, {141, 2, 64}, copy_of(std::string(18048, 0))};
  EXPECT_THAT(verdict(with(wide, bytes)), is("refused", "FP8"));
}

TEST(Types, ALogSumExpThatWasNeverWrittenIsNotTakenForOneOf16Bits) {
  const Archive wide = widened(recorded(kPacked), 4);
  const Array& lse = *wide.find("lse");
  for (const double filler : {0.0, -HUGE_VAL})
    EXPECT_THAT(verdict(with(wide, make("lse", lse.storage, lse.shape, std::vector(lse.count(), filler)))),
                is("wrong"));
}

TEST(Metadata, IsReadAsPeopleWriteIt) {
  const Archive bare = without(recorded("right-fa2-window"), {"window_size_left", "window_size_right"});
  EXPECT_THAT(verdict(bare), is("wrong"));
  EXPECT_THAT(verdict(with(bare, "window_size", "(7, 2)")), is("right"));
  EXPECT_THAT(verdict(with(bare, make("window_size", kInt32, {2}, {7, 2}))), is("right"));
  EXPECT_THAT(verdict(with(with(bare, "Sliding-Window", " 8 "), "window_right", "2.0")),
              is("right", "own key"));
  EXPECT_THAT(verdict(with(bare, "window_size", "7")), is("refused", "--window-left 7"));
  EXPECT_THAT(verdict(with(bare, "window_size", "7"), {{{"window_left", "7"}, {"window_right", "2"}}}),
              is("right"));
  EXPECT_THAT(verdict(with(bare, "windw_size", "(7, 2)")), is("refused", "close to window_size"));

  const Archive packed = recorded(kPacked);
  EXPECT_THAT(verdict(with(packed, "softmax_scale", "None")), is("right"));
  EXPECT_THAT(verdict(with(packed, "scale", "0,125")), is("refused", "scale must be a number"));
  EXPECT_THAT(verdict(with(packed, "is_causal", "False")), is("refused", "--causal settles it"));
  EXPECT_THAT(verdict(with(without(packed, {"causal"}), "is_causal", "True")), is("right", "bottom-right"));
  EXPECT_THAT(verdict(without(packed, {"causal"})), is("wrong", "taken not to be"));
  EXPECT_THAT(verdict(with(packed, "dropout_p", "0.0")), is("right"));
  EXPECT_THAT(verdict(with(packed, make("k_descale", kFp32, {2}, {1, 2}))),
              is("refused", "--ignore k_descale"));
  Array other = *packed.find("v");
  other.name = "key_cache";
  EXPECT_THAT(verdict(with(packed, other)), is("refused", "--tensor k=key_cache"));
  EXPECT_THAT(verdict(with(packed, other), {.tensors = {"k=k"}}), is("right"));
  EXPECT_THAT(verdict(with(packed, other), {.tensors = {"k=key_cache"}}), is("wrong"));
}

TEST(Metadata, AnOptionUnderAnUnknownNameIsNotPassedOver) {
  EXPECT_THAT(verdict(with(recorded(kPacked), "attn_logits_soft_cap", "1")), is("wrong"));
  EXPECT_THAT(verdict(with(recorded(kPacked), "tanh_cap", "1")), is("refused", "--ignore tanh_cap"));
}

TEST(Metadata, SurvivesEditorsAndPythonsOwnSpelling) {
  const Archive bare{recorded("right-fa2-noncausal-scale").arrays};
  for (const char* text : {"\xef\xbb\xbf{\r\n\"scale\": 0.3,\r\n}\r\n", "// Typed\r{\"scale\": \"0.3\"}\r",
                           R"({"scale": 3e-1, "mask_value": -Infinity})",
                           "{'kwargs': {'scale': np.float32(0.3), 'dtype': torch.float16, 'softcap': None}}"})
    EXPECT_THAT(verdict(Archive{bare.arrays, parse_metadata(text)}), is("right", "scale 0.3")) << text;
  EXPECT_THROW(parse_metadata(""), Error);
}

TEST(Metadata, MustBeUtf8) {
  using namespace std::string_literals;
  EXPECT_EQ(parse_metadata("{\"note\": \"caf\xc3\xa9\"}").at(0).value, "caf\xc3\xa9");
  for (const std::string& text : {"{\"note\": \"caf\xe9\"}"s, "\xff\xfe{\0}\0"s})
    EXPECT_THAT(verdict([&] { return Archive{{}, parse_metadata(text)}; }), is("refused", "is not UTF-8"));
  EXPECT_THROW(parse_metadata("```json\n{}\n```\n"), Error);
}

TEST(Metadata, EitherInfinityIsAConventionButNotBoth) {
  const Archive archive = recorded("right-fa2-rows-without-keys");
  EXPECT_THAT(verdict(archive), is("right", "+inf for rows without keys"));
  EXPECT_THAT(verdict(archive, {{{"empty_lse", "-inf"}}}), is("wrong"));
  const std::vector<double> lse = values_of(*archive.find("lse"));
  EXPECT_THAT(verdict(with_entry(archive, "lse", std::ranges::find(lse, INFINITY) - lse.begin(), -INFINITY)),
              is("wrong"));
}

TEST(Masks, AreTheSameAsTheOptionsThatTheySpell) {
  const Archive archive = without(dense(recorded("right-cudnn-mqa"), true), {"causal"});
  const auto causal = [](const char* name, Storage storage, double seen, double hidden) {
    std::vector<double> values;
    for (int row = 0; row < 33; ++row) {
      for (int key = 0; key < 33; ++key) values.push_back(key <= row ? seen : hidden);
    }
    return make(name, storage, {33, 33}, values);
  };
  constexpr Storage kBoolean{Storage::Kind::boolean, 1};
  EXPECT_THAT(verdict(with(archive, causal("attn_mask", kBoolean, 1, 0))), is("right"));
  EXPECT_THAT(verdict(with(archive, causal("attn_mask", kBoolean, 1, 1))), is("wrong"));
  EXPECT_THAT(verdict(with(archive, causal("atten_mask", kBoolean, 0, 1))), is("right", "hides a key"));
  EXPECT_THAT(verdict(with(archive, causal("mask", kInt32, 0, -10000))), is("refused", "not a boolean mask"));
  EXPECT_THAT(verdict(with(archive, causal("mask", kFp32, 1, 0))), is("refused", "--mask-true keeps"));
  EXPECT_THAT(verdict(with(archive, causal("mask", kFp32, 1, 0)), {{{"mask_true", "keeps"}}}), is("right"));
  for (const double hidden : {-1e4, -1e9, -largest_finite(Dtype::fp32), -HUGE_VAL}) {
    EXPECT_THAT(verdict(with(archive, causal("attn_mask", kFp32, 0, hidden))), is("right")) << hidden;
    EXPECT_THAT(verdict(with_entry(with(archive, causal("attn_mask", kFp32, 0, hidden)), "out", 300, 5)),
                is("wrong"))
        << hidden;
  }
  const std::int64_t heads = archive.find("q")->shape[1];
  std::vector<double> one_head_hidden(heads, 1);
  one_head_hidden.back() = 0;
  EXPECT_THAT(verdict(with(archive, make("mask", kBoolean, {1, heads, 1, 1}, one_head_hidden))),
              is("refused", "--masked-rows"));
  EXPECT_THAT(verdict(without(archive, {"q_lens"}), {{{"kv_lens", "9"}}}), is("refused", "--q-lens"));
  const Archive masked = with(archive, causal("mask", kBoolean, 1, 0));
  EXPECT_THAT(verdict(with(masked, causal("bias", kFp32, 2, 9))), is("right"));
  EXPECT_THAT(verdict(with(masked, transposed(causal("bias", kFp32, 2, 0), {1, 0}))), is("wrong"));
  EXPECT_THAT(verdict(reshaped(masked, "mask", {11, 99})), is("refused", "does not broadcast"));
}

}  // namespace
}  // namespace attnfuzz::recording::test
