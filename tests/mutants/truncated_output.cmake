# The output is cut to bf16 rather than rounded, which stays within the worst-case bound on long rows.
replace(src/common.hpp "simt::from_float<simt::BFloat16>(value)"
  "simt::from_float<simt::BFloat16>(__builtin_bit_cast(float, __builtin_bit_cast(uint32_t, value) & 0xffff0000U))")
