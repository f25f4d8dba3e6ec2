#include "harness/delta/buffers.hpp"

#include <fmt/format.h>

namespace attnfuzz::delta {

Buffers::Buffers(Arena& arena, const Contract& contract, const LogicalCall& logical)
    : contract_(contract), call_(logical.call), tensors_(arena, call_.guard) {
  const Model& model = call_.model;
  add_tokens(logical);
  add_states(logical);
  add_indices();
  if (model.rule.gate != Gate::log) {
    const AttnfuzzDtype fp32 = passed_as(Dtype::fp32);
    const std::int64_t heads = model.heads.v;
    arguments_.a_log = add_numbers("a_log", fp32, {heads}, logical.a_log.bytes());
    arguments_.dt_bias =
        add_numbers("dt_bias", fp32, {heads * logical.dt_bias.columns()}, logical.dt_bias.bytes());
  }
  arguments_.gate = static_cast<std::int32_t>(model.rule.gate);
  arguments_.lower_bound = model.rule.lower_bound;
  arguments_.scale = model.rule.scale_for(model.heads);
  arguments_.l2norm = model.rule.l2norm ? 1 : 0;
  arguments_.beta_sigmoid = model.rule.beta_sigmoid ? 1 : 0;
  arguments_.negative_eigenvalues = model.rule.negative_eigenvalues ? 1 : 0;
  arguments_.v_first = model.v_first ? 1 : 0;
}

RowMap Buffers::rows() const {
  return [this](const Geometry& geometry, const RowVisitor& visit) {
    for (std::int64_t token = 0, per_entry = geometry.sizes[Axis::token], all = call_.tokens(); token < all;
         ++token) {
      visit({.token = token,
             .offset = geometry.offset + token / per_entry * geometry.strides[Axis::batch] +
                       token % per_entry * geometry.strides[Axis::token]});
    }
  };
}

void Buffers::add_tokens(const LogicalCall& logical) {
  const std::array passed{&arguments_.q, &arguments_.k,    &arguments_.v,
                          &arguments_.g, &arguments_.beta, &arguments_.out};
  for (const Tensor tensor : every<Tensor>()) {
    const Dtype dtype = call_.dtype_of(tensor);
    const PlacedTensor& placed = tensors_.add({name_of(tensor), tensor == Tensor::out, passed_as(dtype),
                                               geometry_of(call_, tensor), contract_.alignment});
    *passed.at(static_cast<std::size_t>(tensor)) = placed.passed;
    if (placed.is_output) {
      placed.fill_unwritten();
    } else {
      placed.fill(filler_value(call_.values.filler, dtype));
      placed.write(logical.tensors.at(tensor), rows());
    }
  }
}

const PlacedTensor& Buffers::add_state(std::string_view name, bool is_output, const States& held) {
  const DenseTensor shape = blank_state(call_.model);
  PerAxis sizes;
  sizes[Axis::page] = call_.pool ? call_.pool->slots : std::ssize(call_.sequences);
  sizes[Axis::head] = call_.model.heads.v;
  sizes[Axis::token] = shape.heads();
  sizes[Axis::column] = shape.columns();
  Layout layout;
  layout.pad[Axis::page] = call_.pool ? call_.pool->pad : 0;
  TensorSpec spec{name, is_output, passed_as(shape.dtype()),
                  lay_out(layout, {Axis::page, Axis::head, Axis::token, Axis::column}, sizes),
                  contract_.alignment};
  const std::int64_t stride = call_.slot_stride() * bytes_of(shape.dtype());
  if (call_.pool) {
    spec.used.emplace();
    for (const auto& [slot, state] : held)
      spec.used->push_back({slot * stride, slot * stride + std::ssize(state->bytes())});
  }
  const PlacedTensor& placed = tensors_.add(std::move(spec));
  held.empty() && !call_.pool ? placed.fill_unwritten()
                              : placed.fill(filler_value(call_.values.filler, shape.dtype()));
  for (const auto& [index, state] : held)
    std::ranges::copy(state->bytes(), placed.buffer->before() + index * stride);
  return placed;
}

void Buffers::add_states(const LogicalCall& logical) {
  if (call_.pool) {
    arguments_.initial_state = arguments_.final_state = add_state("final_state", true, logical.before).passed;
    return;
  }
  if (call_.initial_state)
    arguments_.initial_state = add_state("initial_state", false, logical.before).passed;
  if (call_.final_state) arguments_.final_state = add_state("final_state", true, {}).passed;
}

AttnfuzzTensor Buffers::add_numbers(std::string_view name, AttnfuzzDtype dtype,
                                    std::vector<std::int64_t> shape, std::span<const std::byte> bytes) {
  const PlacedTensor& placed = tensors_.add_array(name, dtype, std::move(shape), contract_.index_alignment);
  placed.fill(format_in(dtype) ? filler_value(call_.values.filler, Dtype::fp32) : 1);
  std::ranges::copy(bytes, placed.buffer->before());
  return placed.passed;
}

void Buffers::add_indices() {
  std::vector<std::int32_t> starts{0};
  std::vector<std::int32_t> slots;
  std::vector<std::int32_t> accepted;
  std::vector<std::uint8_t> has_state;
  for (const Sequence& sequence : call_.sequences) {
    starts.push_back(starts.back() + sequence.len);
    std::ranges::replace_copy(sequence.slots, std::back_inserter(slots), kNoSlot, contract_.null_slot);
    accepted.push_back(sequence.accepted);
    has_state.push_back(sequence.is_new ? 0 : 1);
  }
  const std::int64_t count = std::ssize(call_.sequences);
  const auto bytes = [](const auto& list) { return std::as_bytes(std::span(list)); };
  if (call_.packed) arguments_.cu_seqlens = add_numbers("cu_seqlens", kInt32, {count + 1}, bytes(starts));
  if (!call_.pool) return;
  std::vector shape{count};
  if (call_.pool->drafts > 0) {
    arguments_.num_accepted = add_numbers("num_accepted", kInt32, shape, bytes(accepted));
    shape.push_back(call_.pool->drafts);
  }
  arguments_.state_indices = add_numbers("state_indices", kInt32, shape, bytes(slots));
  if (call_.pool->has_initial_state)
    arguments_.has_initial_state = add_numbers("has_initial_state", kBool, {count}, bytes(has_state));
}

void Buffers::take(LogicalCall& logical) const {
  logical.tensors[Tensor::out] = tensors_["out"].take(call_.tokens(), rows());
  for (std::size_t n = 0; n < call_.sequences.size(); ++n) {
    for (const Store& stored : stores_of(call_, n)) {
      const PlacedTensor& states = tensors_["final_state"];
      const std::int64_t offset = stored.index * call_.slot_stride() * states.element();
      DenseTensor state = blank_state(call_.model);
      const std::size_t size = state.bytes().size();
      std::copy_n(states.buffer->after() + offset, size, state.row(0, 0));
      std::copy_n(states.buffer->before() + offset, size, states.buffer->after() + offset);
      logical.after[stored.index] = std::make_shared<const DenseTensor>(std::move(state));
    }
  }
}

void Buffers::check_the_rest() const {
  if (const auto byte = call_.pool ? tensors_["final_state"].buffer->first_change() : std::nullopt) {
    const std::int64_t element = *byte / tensors_["final_state"].element();
    const std::int64_t slot = element / call_.slot_stride();
    if (*byte >= 0 && slot < call_.pool->slots && element % call_.slot_stride() < call_.model.state_size()) {
      throw SubjectFault{
          Fault::stray_write,
          fmt::format("slot {} in the buffer of final_state changed, and no sequence stores a state there",
                      slot)};
    }
  }
  tensors_.check_the_rest();
}

}  // namespace attnfuzz::delta
