// A check on the choice of layout. Judged under the wrong one, a right kernel would fail. Under whichever one
// its output suits, a kernel that mistook the layout would pass. So shapes choose, and values can only veto.
#pragma once

#include <vector>

#include "recording/arrangement.hpp"

namespace attnfuzz::recording {

/// Throws an Error that names the flag if an output is much nearer the answer under any reading but the
/// first.
void rule_out_rivals(const std::vector<Arrangement>& all, const Settings& settings);

/// Without an output nothing can veto the first reading. So this throws an Error that names the flag unless
/// that reading is the only usual one, or the names agree with the shapes.
void rule_out_guess(const std::vector<Arrangement>& all, const Settings& settings);

/// What rule_out_rivals() does, for a fused cache that was parted along `axis`, and in the rival by
/// alternating heads.
void rule_out_parting(const Arrangement& chosen, const Arrangement& rival, const std::string& axis,
                      const Settings& settings);

}  // namespace attnfuzz::recording
