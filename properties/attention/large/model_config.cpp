// Reads the attention layers from a Hugging Face model's config.json. Each family of models has its own names
// for the same things.
#include <algorithm>
#include <cmath>

#include "properties/attention/large/models.hpp"
#include "support/error.hpp"
#include "support/field.hpp"

namespace attnfuzz::attention {
namespace {

using Names = std::initializer_list<const char*>;

constexpr int kMostModelHeads = 4096;
constexpr int kShortestContext = 16;

/// The types of model whose attention is not causal, although no key of their configuration says so.
constexpr std::array kEncoderTypes{"bert",    "roberta", "xlm-roberta", "distilbert", "modernbert", "mpnet",
                                   "electra", "albert",  "deberta-v2",  "nomic_bert", "wav2vec2"};

class ConfigSection {
 public:
  ConfigSection(Field section, bool is_encoder, std::optional<Dtype> outer_dtype)
      : section_(std::move(section)), is_encoder_(is_encoder), dtype_(outer_dtype) {
    section_.read("model_type", type_);
    if (const auto stated = first_of({"dtype", "torch_dtype"})) {
      const auto name = stated->as<std::string>();
      for (const auto& [known, dtype] :
           {std::pair{"bfloat16", Dtype::bf16}, {"float16", Dtype::fp16}, {"float32", Dtype::fp32}}) {
        if (name == known) dtype_ = dtype;
      }
    }
  }

  void add_layers(std::vector<Model>& layers) const {
    if (const auto heads = count({"num_attention_heads", "n_head", "n_heads", "num_heads",
                                  "decoder_attention_heads", "encoder_attention_heads"},
                                 kMostModelHeads);
        heads && !type_.starts_with("mamba"))
      add_own_layers(*heads, layers);
    for (const auto& [key, is_encoder] : {std::pair{"text_config", false},
                                          {"llm_config", false},
                                          {"language_config", false},
                                          {"thinker_config", false},
                                          {"decoder", false},
                                          {"encoder", true},
                                          {"vision_config", true},
                                          {"audio_config", true}}) {
      if (const auto inner = section_.find(key); inner && inner->is_object())
        ConfigSection(*inner, is_encoder, dtype_).add_layers(layers);
    }
  }

 private:
  std::optional<Field> first_of(Names names) const {
    const auto nested = section_.find("attn_config");
    for (const char* name : names) {
      if (auto found = section_.find(name)) return found;
      if (auto found = nested ? nested->find(name) : std::nullopt) return found;
    }
    return std::nullopt;
  }

  std::optional<int> count(Names names, int most, int least = 1) const {
    const auto field = first_of(names);
    return field ? std::optional(static_cast<int>(field->integer(least, most))) : std::nullopt;
  }

  bool is_set(const char* name, bool otherwise = false) const {
    const auto field = first_of({name});
    return field ? field->as<bool>() : otherwise;
  }

  float positive(Names names) const {
    const auto field = first_of(names);
    const float value = field ? field->as<float>() : 0;
    if (!(value >= 0 && value <= limits::kGain)) field->refuse("must be a positive number of at most 2^20");
    return value;
  }

  int head_size(int heads) const {
    if (const auto stated =
            count({"head_dim", "d_kv", "attention_head_dim", "kv_channels"}, limits::kHeadSize))
      return *stated;
    const auto width = first_of({"embed_dim", "hidden_size", "n_embd", "n_embed", "d_model", "dim"});
    if (!width) section_.refuse("has a number of heads, but neither head_dim nor hidden_size");
    const std::int64_t columns = width->integer(heads, std::int64_t{heads} * limits::kHeadSize);
    if (columns % heads != 0)
      width->refuse("is not a multiple of the number of heads, and there is no head_dim");
    return static_cast<int>(columns / heads);
  }

  int kv_heads(int heads, Names names) const {
    if (is_set("multi_query") && !is_set("new_decoder_architecture")) return 1;
    const auto field = first_of(names);
    const int kv = field ? static_cast<int>(field->integer(1, heads)) : heads;
    if (heads % kv != 0) field->refuse("does not divide the number of query heads");
    return kv;
  }

  /// MLA models multiply their scale by the square of YaRN's magnitude correction.
  float yarn_gain() const {
    const auto rope = first_of({"rope_parameters", "rope_scaling"});
    if (!rope) return 1;
    const ConfigSection yarn(*rope, false, std::nullopt);
    const double correction = 1 + 0.1 * yarn.positive({"mscale_all_dim"}) *
                                      std::log(std::max<double>(yarn.positive({"factor"}), 1));
    return static_cast<float>(correction * correction);
  }

  /// Applies the entry that `per_layer_config` has for the layer. Its keys are numbers with leading zeros.
  Model with_own_settings(Model layer, std::size_t number) const {
    const auto all = section_.find("per_layer_config");
    for (const std::string& key : all ? all->keys() : std::vector<std::string>{}) {
      if (key.substr(std::min(key.find_first_not_of('0'), key.size() - 1)) != std::to_string(number))
        continue;
      const ConfigSection own(all->at(key), is_encoder_, dtype_);
      Heads& heads = layer.heads;
      if (const auto size = own.count({"head_dim"}, limits::kHeadSize)) heads.qk_size = heads.v_size = *size;
      if (own.first_of({"num_key_value_heads"})) heads.kv = own.kv_heads(heads.q, {"num_key_value_heads"});
    }
    return layer;
  }

  Model full_layer(int heads) const {
    const bool sees_images = first_of({"patch_size", "num_mel_bins", "in_channels"}).has_value();
    Model model{.is_decoder = !is_encoder_ && !sees_images && !is_set("use_bidirectional_attention") &&
                              std::ranges::count(kEncoderTypes, type_) == 0,
                .softcap = positive({"attn_logit_softcapping"}),
                .scale = positive({"attention_multiplier"}),
                .has_sinks = type_ == "gpt_oss",
                .has_alibi = type_ == "bloom" || is_set("alibi"),
                .dtype = dtype_};
    if (const float scalar = positive({"query_pre_attn_scalar"}); scalar > 0)
      model.scale = 1 / std::sqrt(scalar);
    if (type_.ends_with("t5") || type_.starts_with("gemma4") || type_.starts_with("gemma3n") ||
        type_ == "gpt_neo")
      model.scale = 1;
    if (const auto longest = count({"max_position_embeddings", "n_positions", "max_seq_len"}, INT32_MAX))
      model.context = std::clamp(*longest, kShortestContext, limits::kLength);

    const auto rope = count({"qk_rope_head_dim"}, limits::kHeadSize / 2, 0);
    const auto rest = count({"qk_nope_head_dim"}, limits::kHeadSize / 2);
    const int size = rope && rest ? *rope + *rest : head_size(heads);
    model.heads = {
        heads,
        kv_heads(heads, {"num_key_value_heads", "num_kv_heads", "kv_n_heads", "multi_query_group_num"}), size,
        count({"v_head_dim"}, limits::kHeadSize).value_or(size)};
    if (const float gain = rope && rest ? yarn_gain() : 1; gain != 1)
      model.scale = gain / std::sqrt(static_cast<float>(size));
    if (model.scale == 1 / std::sqrt(static_cast<float>(size))) model.scale = 0;
    return model;
  }

  void add_own_layers(int heads, std::vector<Model>& layers) const {
    const auto add = [&](const Model& layer) {
      if (std::ranges::count(layers, layer) == 0) layers.push_back(layer);
    };
    std::vector<std::string> kinds;
    section_.read("layer_types", kinds);
    if (type_ == "gpt_neo") kinds = {"full_attention", "sliding_attention"};
    const auto may_have = [&](const char* kind) {
      return kinds.empty() || std::ranges::count(kinds, kind) > 0;
    };

    const Model usual = full_layer(heads);
    Model full = usual;
    if (const auto size = count({"global_head_dim"}, limits::kHeadSize))
      full.heads = {heads, kv_heads(heads, {"num_global_key_value_heads", "num_key_value_heads"}), *size,
                    *size};
    // A window that is as long as the context hides nothing, but kernels are still given it.
    Model local = usual;
    if (usual.is_decoder && is_set("use_sliding_window", true) && may_have("sliding_attention"))
      local.window = count({"sliding_window", "window_size"}, INT32_MAX, 0).value_or(0);
    if (may_have("chunked_attention"))
      local.chunk = count({"attention_chunk_size"}, INT32_MAX, 0).value_or(0);
    for (const bool is_local : {false, true}) {
      // Without a list, the layers may alternate.
      if (kinds.empty() && (!is_local || local != usual)) add(is_local ? local : full);
      for (std::size_t n = 0; n < kinds.size(); ++n) {
        if (is_local == (kinds[n] == "sliding_attention" || kinds[n] == "chunked_attention"))
          add(with_own_settings(is_local ? local : full, n));
      }
    }
    if (is_set("is_encoder_decoder")) {
      Model other = usual;
      other.is_decoder = !usual.is_decoder;
      add(other);
    }
    if (const auto rank = count({"kv_lora_rank"}, limits::kHeadSize)) {
      Model absorbed = usual;
      absorbed.heads = {heads, 1, *rank + count({"qk_rope_head_dim"}, limits::kHeadSize / 2, 0).value_or(0),
                        *rank};
      if (absorbed.scale == 0) absorbed.scale = 1 / std::sqrt(static_cast<float>(usual.heads.qk_size));
      absorbed.is_absorbed = true;
      add(absorbed);
    }
  }

  Field section_;
  bool is_encoder_;
  std::optional<Dtype> dtype_;
  std::string type_;
};

}  // namespace

std::vector<Model> read_model_config(std::string_view text) {
  const auto document = parse_json(text);
  const Field root(*document, "");
  std::vector<Model> layers;
  if (root.is_object()) ConfigSection(root, false, std::nullopt).add_layers(layers);
  if (layers.empty())
    throw Error("no attention layer was found in this configuration, which has no num_attention_heads");
  return layers;
}

}  // namespace attnfuzz::attention
