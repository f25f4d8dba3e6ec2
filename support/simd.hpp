// Chooses vector instructions at run time.
#pragma once

namespace attnfuzz {

enum class Simd { baseline, avx2, avx512 };

/// The widest instruction set that this processor has. It also has all the narrower ones.
inline Simd widest_simd() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                            __builtin_cpu_supports("avx512bw");
    return has_avx512 ? Simd::avx512 : Simd::avx2;
  }
#endif
  return Simd::baseline;
}

#if defined(__x86_64__)
template <class Loops>
[[gnu::target("avx512f,avx512vl,avx512dq,avx512bw,fma"), gnu::flatten]] void run_avx512(const Loops& loops) {
  loops();
}

template <class Loops>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_avx2(const Loops& loops) {
  loops();
}
#endif

/// Calls `loops`, as compiled for `simd`.
template <class Loops>
void vectorised(const Loops& loops, [[maybe_unused]] Simd simd = widest_simd()) {
#if defined(__x86_64__)
  if (simd == Simd::avx512) return run_avx512(loops);
  if (simd == Simd::avx2) return run_avx2(loops);
#endif
  loops();
}

}  // namespace attnfuzz
