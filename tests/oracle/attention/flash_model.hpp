// A model of flash attention in fp32, with the choices in which right kernels differ, and faults to plant.
#pragma once

#include <string>

#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {

enum class Fault { none, own_key_missed, next_key_leaks, page_lost, scale_high };
constexpr auto names(Fault) {
  return std::array{"none", "own_key_missed", "next_key_leaks", "page_lost", "scale_high"};
}

/// The model also takes each step that the call's arithmetic declares.
struct FlashModel {
  int tile = 64;  ///< Keys between rescalings. Tiles of fewer than four keep their weights in fp32.
  int splits = 1;
  bool backwards = false;
  bool normalise_first = false;
  bool rounded_denominator = false;  ///< Sums the weights after they are rounded.
  bool truncating = false;           ///< Sums products as a matrix unit does.
  bool scale_q_first = false;        ///< In fp32.
  bool tanh_by_exp = false;
  int bias = 0;  ///< -1 or 1 pushes every approximate function a whole step that way.
  Fault fault = Fault::none;
  bool cubic_exp = false;

  std::string text() const;

  /// Writes the wanted rows of the call's outputs.
  void run(Call& call) const;
};

}  // namespace attnfuzz::oracle::test
