// Reading a Hugging Face configuration, and limiting a run to its shapes. The configurations are shortened.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "problem/attention/shapes.hpp"
#include "properties/attention/large/models.hpp"
#include "tests/properties/attention/contracts.hpp"
#include "tests/support/errors.hpp"

namespace attnfuzz::attention {
namespace {

std::string layers_in(const char* config) {
  Contract contract = widest_contract();
  contract.head_dims.max = 512;
  return layers_taken(contract, read_model_config(config)).description;
}

TEST(ModelConfig, GivesTheLayersOfEachFamily) {
  for (
      const auto& [config, layers] : std::initializer_list<std::pair<const char*, const char*>>{
          {R"({"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": null})",
           "64/8 heads of 128"},
          {R"({"hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2, "sliding_window": 32768,
                "use_sliding_window": false})",
           "14/2 heads of 64"},
          {R"({"model_type": "gpt_oss", "hidden_size": 2880, "head_dim": 64, "num_attention_heads": 64,
                "num_key_value_heads": 8, "sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]})",
           "64/8 heads of 64, sinks\n64/8 heads of 64, a window of 128 keys, sinks"},
          {R"({"head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 16, "query_pre_attn_scalar": 144,
                "attn_logit_softcapping": 50.0})",
           "32/16 heads of 128, cap 50, scale 0.08333"},
          {R"({"num_attention_heads": 128, "head_dim": 64, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
                "qk_rope_head_dim": 64, "v_head_dim": 128})",
           "128/128 heads of 192 (V 128)\n128/1 heads of 576 (V 512), scale 0.07217"},
          {R"({"num_attention_heads": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
                "v_head_dim": 128, "rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0}})",
           "128/128 heads of 192 (V 128), scale 0.1352\n128/1 heads of 576 (V 512), scale 0.1352"},
          {R"({"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 512,
                "layer_types": ["sliding_attention", "full_attention"], "per_layer_config": {"01": {"head_dim": 512}}})",
           "8/4 heads of 512\n8/4 heads of 256, a window of 512 keys"},
          {R"({"decoder": {"d_model": 1024, "decoder_attention_heads": 16},
                "encoder": {"hidden_size": 768, "num_attention_heads": 12}})",
           "16/16 heads of 64\n12/12 heads of 64, not causal"},
          {R"({"hidden_size": 4544, "num_attention_heads": 71, "num_kv_heads": 71, "multi_query": true})",
           "71/1 heads of 64"},
          {R"({"d_model": 4096, "n_heads": 32, "attn_config": {"alibi": true}})",
           "32/32 heads of 128, ALiBi"},
          {R"({"model_type": "bert", "hidden_size": 768, "num_attention_heads": 12})",
           "12/12 heads of 64, not causal"},
          {R"({"text_config": {"head_dim": 128, "num_attention_heads": 40, "num_key_value_heads": 8,
                "attention_chunk_size": 8192}, "vision_config": {"hidden_size": 1408, "num_attention_heads": 16}})",
           "40/8 heads of 128\n40/8 heads of 128, chunks of 8192\n16/16 heads of 88, not causal"}})
    EXPECT_EQ(layers_in(config), layers);
}

TEST(ModelConfig, NamesWhatIsWrong) {
  for (const auto& [config, message] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"vocab_size": 3})", "no num_attention_heads"},
           {R"({"model_type": "mamba2", "num_heads": 128, "head_dim": 64})", "no attention layer"},
           {R"([1])", "no num_attention_heads"},
           {R"({"num_attention_heads": 12})", "neither head_dim nor hidden_size"},
           {R"({"num_attention_heads": "many", "head_dim": 64})", "num_attention_heads"},
           {R"({"num_attention_heads": 12, "head_dim": 64, "num_key_value_heads": 5})",
            "num_key_value_heads: does not divide"},
           {R"({"num_attention_heads": 12, "hidden_size": 100})", "hidden_size: is not a multiple"},
           {R"({"num_attention_heads": 12, "head_dim": 1000})", "does not allow the head sizes"}})
    EXPECT_THAT(error_of(layers_in, config), testing::HasSubstr(message));
}

TEST(ModelConfig, SaysWhatTheContractLeavesOut) {
  EXPECT_EQ(layers_taken(dense_contract(), read_model_config(R"({"text_config": {"head_dim": 128,
      "num_attention_heads": 8, "attn_logit_softcapping": 30}, "vision_config": {"head_dim": 72, "num_heads": 16}})"))
                .description,
            "8/8 heads of 128 (the contract lacks the model's softcap)\n"
            "left out, because the contract lacks their head sizes: 16/16 heads of 72, not causal");
  Contract without_window = dense_contract();
  without_window.features.set(Feature::window, false);
  const char* windowed = R"({"head_dim": 128, "num_attention_heads": 8, "sliding_window": 4096})";
  EXPECT_THAT(layers_taken(without_window, read_model_config(windowed)).description,
              testing::HasSubstr("the contract lacks the model's window"));
}

TEST(ModelConfig, LimitsEveryCaseOfARunToTheModel) {
  const attnfuzz::Contract contract = general_contract();
  RunScale scale(Speed::gpu);
  scale.like = model_like(R"({"head_dim": 96, "num_attention_heads": 28, "num_key_value_heads": 4,
      "sliding_window": 1000, "max_position_embeddings": 32768, "torch_dtype": "float16"})",
                          &contract)
                   .shapes;
  const CaseSource source(contract, 1, {}, scale);
  int longest = 0;
  int whole_and_windowed = 0;
  for (int index = 0; index < 300; ++index) {
    const Case c = case_at(source, index);
    ASSERT_TRUE(is_valid(c)) << case_text(c);
    const Call& call = c.calls.front();
    ASSERT_EQ(std::tuple(call.heads.group(), call.heads.qk_size, call.heads.v_size, call.dtype),
              std::tuple(7, 96, 96, Dtype::fp16))
        << describe(c).front();
    longest = std::max(longest, extents_of(call).max_kv_len);
    whole_and_windowed += call.heads.q == 28 && call.options.window_left == 999 ? 1 : 0;
  }
  EXPECT_GT(longest, 16384);
  EXPECT_LE(longest, 32768);
  EXPECT_GT(whole_and_windowed, 20);
}

}  // namespace
}  // namespace attnfuzz::attention
