// The attention layers of real models.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

/// One kind of attention layer.
struct Model {
  Heads heads;
  bool is_decoder = true;  ///< A decoder is causal and has a KV cache. Any other model sees whole sequences.
  int window = 0;          ///< The number of keys that a row sees, with its own, or 0 for all.
  int chunk = 0;
  float softcap = 0;
  float scale = 0;  ///< It is 0 for the default scale.
  bool has_sinks = false;
  bool has_alibi = false;
  bool is_absorbed = false;  ///< V is the first columns of K.
  int context = 131072;      ///< The longest sequence.
  std::optional<Dtype> dtype;

  Features features() const;
  bool operator==(const Model&) const = default;
};

std::span<const Model> real_models();

/// Returns the distinct attention layers in a Hugging Face config.json. Throws an Error that names the field.
std::vector<Model> read_model_config(std::string_view text);

/// Returns the layer with the nearest heads that the contract allows, and without the options that it lacks.
Model adapted(const Contract& contract, Model model);

struct TakenLayers {
  std::vector<Model> layers;
  std::string description;  ///< It also says what was left out.
};
/// Keeps the layers whose heads the contract allows. Throws an Error if there are none.
TakenLayers layers_taken(const Contract& contract, std::span<const Model> layers);

}  // namespace attnfuzz::attention
