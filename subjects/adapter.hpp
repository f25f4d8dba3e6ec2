// Helpers for the adapters that expose the bundled kernels through the C interface.
#pragma once

#include <attnfuzz/subject.h>

#include <attnfuzz/kernels/attention.hpp>
#include <string>

namespace attnfuzz::subjects {

/// A K whose columns are stored in groups has five axes, of which the fourth indexes the groups.
template <class Void>
kernels::Tensor<Void> tensor_of(const AttnfuzzTensor& tensor) {
  const bool paged = tensor.ndim > 3;
  const std::int64_t* strides = tensor.strides + (paged ? 1 : 0);
  return {tensor.data, strides[0], strides[1], tensor.ndim > 0 ? tensor.strides[tensor.ndim - 1] : 1,
          paged ? tensor.strides[0] : 0};
}

inline const std::int32_t* indices_of(const AttnfuzzTensor& tensor) {
  return static_cast<const std::int32_t*>(tensor.data);
}

kernels::Dtype kernel_dtype(AttnfuzzDtype type);
kernels::Arguments arguments_of(const AttnfuzzCall& call);
AttnfuzzStatus status_of(const kernels::Status& status, AttnfuzzReason* reason);

template <kernels::Status (*kKernel)(const kernels::Arguments&)>
AttnfuzzStatus run(void* /*state*/, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  return status_of(kKernel(arguments_of(*call)), reason);
}

/// Runs a kernel's code for all GPUs, even where it has other code for sm_90.
template <kernels::Status (*kKernel)(const kernels::Arguments&)>
kernels::Status portably(const kernels::Arguments& arguments) {
  kernels::Arguments portable = arguments;
  portable.portable = true;
  return kKernel(portable);
}

/// Returns a workspace size that covers both forced splits up to `most`, and splits that the kernel chooses.
std::size_t workspace_for(const AttnfuzzCapacities& most, std::size_t (*size_of)(const kernels::Arguments&));

/// Returns the line of a contract that limits the work on the CPU back end, after a comma. It is empty on a
/// GPU. The unit is 2^20.
std::string work_limit(int mebi_units = 320);
/// Builds a contract with the promises about memory that all bundled kernels make, `features` and `fields`.
std::string any_memory_contract(const std::string& features, const std::string& fields);
/// Adds the promises about pages to those.
std::string paged_contract(const std::string& features, const std::string& fields);

/// Builds a contract that also has the features of all bundled attention kernels, plus `more_features`.
std::string contract(const std::string& more_features, const std::string& fields);

inline constexpr const char* kTensorCoreFields =
    R"("dtypes": ["fp16", "bf16"], "head_dims": {"multiple_of": 8, "max": 256}, )";

/// Builds the contract for `prefill`, `decode` and the subjects that combine them.
std::string tensor_core_contract(const std::string& more_features, const std::string& fields);

/// Describes a subject that runs on this build's device. The strings must outlive the result.
AttnfuzzSubject subject(const char* name, const char* summary, const std::string& contract,
                        decltype(AttnfuzzSubject::run) run);

// Each of these is defined in the file that is named after its kernel.
const AttnfuzzSubject* plain();
const AttnfuzzSubject* prefill();
const AttnfuzzSubject* prefill_portable();
const AttnfuzzSubject* decode();
const AttnfuzzSubject* decode_portable();
const AttnfuzzSubject* decode_invariant();
const AttnfuzzSubject* mixed();
const AttnfuzzSubject* cascade();
const AttnfuzzSubject* planner();
const AttnfuzzSubject* merge();
const AttnfuzzSubject* plain_backward();
const AttnfuzzSubject* backward();
const AttnfuzzSubject* sparse();
const AttnfuzzSubject* sparse_mla();
const AttnfuzzSubject* block_sparse();
const AttnfuzzSubject* kvcache();
const AttnfuzzSubject* delta_recurrent();
const AttnfuzzSubject* delta_chunked();

}  // namespace attnfuzz::subjects
