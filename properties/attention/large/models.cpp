#include "properties/attention/large/models.hpp"

#include <fmt/format.h>

#include "support/error.hpp"

namespace attnfuzz::attention {
namespace {

// The figures are from each model's published configuration. A model with two kinds of layer has two rows.
// clang-format off
constexpr std::array kRealModels{
    Model{{32, 32, 128, 128}},                                       // Llama 2 7B
    Model{{32, 8, 64, 64}},                                          // Llama 3.2 1B
    Model{{24, 8, 128, 128}},                                        // Llama 3.2 3B
    Model{{32, 8, 128, 128}},                                        // Llama 3.1 8B
    Model{{64, 8, 128, 128}},                                        // Llama 3.1 70B
    Model{{128, 8, 128, 128}},                                       // Llama 3.1 405B
    Model{.heads = {40, 8, 128, 128}, .chunk = 8192},                // Llama 4 Scout
    Model{{32, 4, 64, 64}},                                          // TinyLlama
    Model{.heads = {32, 8, 128, 128}, .window = 4096},               // Mistral 7B v0.1
    Model{{96, 8, 128, 128}},                                        // Mistral Large 2, GLM-4.5
    Model{{14, 2, 64, 64}},                                          // Qwen2.5 0.5B
    Model{{16, 2, 128, 128}},                                        // Qwen2.5 3B
    Model{{28, 4, 128, 128}},                                        // Qwen2.5 7B
    Model{{16, 8, 128, 128}},                                        // Qwen3 0.6B
    Model{{32, 4, 128, 128}},                                        // Qwen3 30B-A3B
    Model{{64, 4, 128, 128}},                                        // Qwen3 235B-A22B
    Model{{16, 2, 256, 256}},                                        // Qwen3-Next
    Model{.heads = {16, 8, 256, 256}, .window = 4096, .softcap = 50},                        // Gemma 2 9B
    Model{.heads = {32, 16, 128, 128}, .softcap = 50, .scale = 1 / 12.0F},                   // Gemma 2 27B
    Model{.heads = {4, 1, 256, 256}, .window = 512},                 // Gemma 3 1B
    Model{.heads = {32, 4, 512, 512}, .scale = 1},                   // Gemma 4 31B, global layers
    Model{.heads = {64, 8, 64, 64}, .has_sinks = true},              // gpt-oss
    Model{.heads = {64, 8, 64, 64}, .window = 128, .has_sinks = true},
    Model{{128, 128, 192, 128}},                                     // DeepSeek-V3, prefill
    Model{.heads = {128, 1, 576, 512}, .scale = 0.1352F, .is_absorbed = true},               // and decode
    Model{.heads = {64, 1, 576, 512}, .scale = 0.1309F, .is_absorbed = true},                // Kimi K2
    Model{{64, 4, 192, 128}},                                        // MiMo-V2-Flash
    Model{.heads = {32, 32, 96, 96}, .window = 2047},                // Phi-3 mini
    Model{{32, 32, 80, 80}},                                         // Phi-2
    Model{{71, 1, 64, 64}},                                          // Falcon 7B
    Model{{48, 1, 128, 128}},                                        // StarCoder
    Model{.heads = {32, 32, 128, 128}, .has_alibi = true},           // BLOOM 7B
    Model{{16, 16, 64, 64}, false},                                  // ViT-L
    Model{{16, 16, 72, 72}, false},                                  // SigLIP So400m
    Model{{16, 16, 80, 80}, false},                                  // Qwen2.5-VL's vision tower
    Model{{8, 8, 40, 40}, false},                                    // Stable Diffusion 1.5
    Model{{1, 1, 512, 512}, false},                                  // Its autoencoder
    Model{{24, 24, 128, 128}, false},                                // FLUX.1, HunyuanVideo
    Model{{40, 40, 128, 128}, false},                                // Wan2.1 14B
    Model{{48, 48, 64, 64}, false}};                                 // CogVideoX 5B
// clang-format on

std::string layer_text(const Model& model) {
  const Heads& heads = model.heads;
  std::string text = fmt::format("{}/{} heads of {}", heads.q, heads.kv, heads.qk_size);
  if (heads.v_size != heads.qk_size) text += fmt::format(" (V {})", heads.v_size);
  if (!model.is_decoder) text += ", not causal";
  if (model.window > 0) text += fmt::format(", a window of {} keys", model.window);
  if (model.chunk > 0) text += fmt::format(", chunks of {}", model.chunk);
  if (model.softcap > 0) text += fmt::format(", cap {}", model.softcap);
  if (model.scale > 0) text += fmt::format(", scale {:.4g}", model.scale);
  return text + (model.has_sinks ? ", sinks" : "") + (model.has_alibi ? ", ALiBi" : "");
}

}  // namespace

std::span<const Model> real_models() { return kRealModels; }

Features Model::features() const {
  Features used;
  used.set(Feature::window, window > 0);
  used.set(Feature::chunk, chunk > 0);
  used.set(Feature::softcap, softcap > 0);
  used.set(Feature::scale, scale > 0);
  used.set(Feature::sinks, has_sinks);
  used.set(Feature::alibi, has_alibi);
  return used;
}

Model adapted(const Contract& contract, Model model) {
  Heads& heads = model.heads;
  if (!contract.has(Feature::window)) model.window = 0;
  if (!contract.has(Feature::chunk)) model.chunk = 0;
  if (!contract.has(Feature::softcap)) model.softcap = 0;
  if (!contract.has(Feature::scale)) model.scale = 0;
  model.has_sinks = model.has_sinks && contract.has(Feature::sinks);
  model.has_alibi = model.has_alibi && contract.has(Feature::alibi);
  if (model.dtype && !contract.dtypes.has(*model.dtype)) model.dtype.reset();

  model.is_absorbed = contract.always.has(Feature::mla_absorbed) ||
                      (model.is_absorbed && contract.has(Feature::mla_absorbed));
  if (model.is_absorbed) {
    heads = {heads.q, 1, contract.absorbed_size, kAbsorbedHeads.v_size};
  } else if (contract.always.has(Feature::mla)) {
    heads = {heads.q, heads.kv, kMlaHeads.qk_size, kMlaHeads.v_size};
  } else if (!contract.has(Feature::mla) || !have_same_sizes(heads, kMlaHeads)) {
    const Sizes& sizes = contract.always.has(Feature::fp8_kv) && contract.fp8_head_dims
                             ? *contract.fp8_head_dims
                             : contract.head_dims;
    heads.qk_size = sizes.nearest(heads.qk_size);
    heads.v_size = contract.has(Feature::v_head_size) ? sizes.nearest(heads.v_size) : heads.qk_size;
  }
  if (!contract.has(Feature::gqa)) heads.q = heads.kv = model.is_absorbed ? 1 : heads.q;
  return model;
}

TakenLayers layers_taken(const Contract& contract, std::span<const Model> layers) {
  TakenLayers taken;
  std::vector<std::string> lines;
  std::vector<std::string> refused;
  for (const Model& layer : layers) {
    const Model own = adapted(contract, layer);
    // Without GQA, a model repeats its KV heads before the call.
    if (!have_same_sizes(own.heads, layer.heads) || own.is_absorbed != layer.is_absorbed) {
      refused.push_back(layer_text(layer));
      continue;
    }
    if (std::ranges::count(taken.layers, own) == 0) taken.layers.push_back(own);
    lines.push_back(layer_text(own));
    if (const Features lacking = layer.features() - own.features(); !lacking.empty())
      lines.back() += fmt::format(" (the contract lacks the model's {})", lacking.text());
    if (layer.dtype && !own.dtype)
      lines.back() += fmt::format(" (the contract lacks {})", name_of(*layer.dtype));
    if (std::ranges::count(lines, lines.back()) > 1) lines.pop_back();
  }
  const std::string left_out = fmt::format("{}", fmt::join(refused, "; "));
  if (taken.layers.empty())
    throw Error("the subject's contract does not allow the head sizes of the model given to --like: " +
                left_out);
  if (!refused.empty()) lines.push_back("left out, because the contract lacks their head sizes: " + left_out);
  taken.description = fmt::format("{}", fmt::join(lines, "\n"));
  return taken;
}

}  // namespace attnfuzz::attention
