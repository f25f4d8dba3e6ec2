// Checks the choice of layout. A right kernel would fail under the wrong layout, and a kernel that mistook
// the layout would pass under whichever one its output suits. So the layout is inferred from shapes and names
// only. If the output fits another layout much better, the user is asked.
#pragma once

#include <vector>

#include "recording/attention/arrangement.hpp"

namespace attnfuzz::recording {

/// The dense layout that the names of one library imply, if the shapes chose another but every output suits
/// this one much better. If the outputs do not, and the names rule out the shapes' choice, it throws an Error
/// that names the flag. Otherwise the result is empty.
std::string layout_by_names_and_values(const std::vector<Arrangement>& all, const Settings& settings);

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
