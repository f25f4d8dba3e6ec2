// The definition of a merge, computed to 50 digits.
#include <boost/multiprecision/cpp_bin_float.hpp>

#include "oracle/merge/row.hpp"

namespace attnfuzz::oracle {

PartRow merge_exactly(const PartRow& a, const PartRow& b, LseBase base) {
  using Digits50 = boost::multiprecision::cpp_bin_float_50;
  const Digits50 unit = base == LseBase::two ? log(Digits50(2)) : Digits50(1);
  const Digits50 top = a.is_empty() ? b.lse : b.is_empty() ? a.lse : std::max(a.lse, b.lse);
  // Below e^-2000 a term is lost even among 50 digits, whatever fp32 number it multiplies.
  const auto term_of = [&](const PartRow& part) {
    if (part.is_empty()) return Digits50(0);
    const Digits50 power = (Digits50(part.lse) - top) * unit;
    return power < -2000 ? Digits50(0) : exp(power);
  };
  const Digits50 of_a = term_of(a);
  const Digits50 of_b = term_of(b);
  const Digits50 sum = of_a + of_b;
  PartRow row{Digits50(top + log(sum) / unit).convert_to<double>(), std::vector<double>(a.values.size())};
  for (std::size_t c = 0; c < row.values.size(); ++c) {
    Digits50 value = 0;
    if (!a.is_empty()) value += of_a * Digits50(a.values[c]);
    if (!b.is_empty()) value += of_b * Digits50(b.values[c]);
    row.values[c] = Digits50(value / sum).convert_to<double>();
  }
  return row;
}

}  // namespace attnfuzz::oracle
