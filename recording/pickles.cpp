#include <fmt/core.h>

#include "recording/formats.hpp"

namespace attnfuzz::recording {

std::string Pickled::conversion(const std::string& path, bool is_folder, const std::string& npz) const {
  const char* source = maker == Maker::torch_save ? "torch.load(a,map_location='cpu')"
                       : is_folder
                           ? "{p.stem:np.load(p,allow_pickle=True) for p in pathlib.Path(a).glob('*.npy')}"
                           : "np.load(a,allow_pickle=True)";
  // NumPy cannot take PyTorch's bf16 or FP8. The judge finds bf16 again in widened values, and is told of
  // FP8.
  const char* leaf =
      has_torch_tensors
          ? "(v.float() if v.dtype==torch.bfloat16 or 'float8' in str(v.dtype) else v).detach().cpu() "
            "if torch.is_tensor(v) else v"
          : "v";
  return fmt::format(
      "python3 -c \"import sys,{}{}numpy as np; a,b=sys.argv[1:]; "
      "f=lambda k,v: f(k,v.item()) if getattr(v,'dtype',0)==object else "
      "[x for i in v.items() for x in f(*i)] if hasattr(v,'items') else "
      "f(k,{{k+str(i):u for i,u in enumerate(v)}}) if k=='array' and type(v) in (list,tuple) else "
      "[(k,{})] if np.isscalar(v) or type(v)==list or hasattr(v,'__array__') else [(k,str(v))]; "
      "d=dict(f('array',{})); np.savez(open(b,'xb'),**d)\" {} {}",
      has_torch_tensors ? "torch," : "", is_folder ? "pathlib," : "", leaf, source, path, npz);
}

}  // namespace attnfuzz::recording
