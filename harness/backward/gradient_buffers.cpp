#include "harness/backward/gradient_buffers.hpp"

#include "harness/attention/rows.hpp"

namespace attnfuzz::backward {
namespace {

/// The mask's gradient has the shape of the mask as the subject gets it, and is contiguous.
Geometry mask_gradient_geometry(const Geometry& mask) {
  Geometry geometry = lay_out({}, {kMaskAxes.begin(), kMaskAxes.end()}, mask.sizes);
  geometry.axes = mask.axes;
  return geometry;
}

void visit_mask_gradient(const Geometry& geometry, const RowVisitor& visit) {
  Row row;
  for (; row.request < geometry.sizes[Axis::batch]; ++row.request) {
    for (row.index = 0; row.index < geometry.sizes[Axis::token]; ++row.index, ++row.token) {
      row.offset = row.request * geometry.strides[Axis::batch] + row.index * geometry.strides[Axis::token];
      visit(row);
    }
  }
}

}  // namespace

RowMap gradient_rows(const Call& call, Tensor primal) {
  // With its keys taken for rows, a call shows the padding of dK and dV too, which a subject may write.
  Call shape{.requests = call.requests, .placement = {.form = call.placement.form}};
  if (is_cache(primal)) {
    for (Request& request : shape.requests) request.q_len = request.kv_len;
  } else {
    shape.placement.unused_rows = call.placement.unused_rows;
  }
  return [shape = std::move(shape)](const Geometry& geometry, const RowVisitor& visit) {
    for_each_row(shape, Tensor::q, geometry, visit);
  };
}

std::int64_t token_index(const Call& call, Tensor primal, std::int64_t request, std::int64_t index) {
  if (call.placement.form != Form::thd) return index;
  for (const Request& earlier : std::span(call.requests).first(request))
    index += is_cache(primal) ? earlier.kv_len : earlier.q_len + call.placement.unused_rows;
  return index;
}

GradientBuffers::GradientBuffers(Arena& arena, const Contract& contract, const Pass& c)
    : contract_(contract),
      case_(c),
      forward_(arena, contract, {&c.call, 1}, /*may_use_gpu=*/false, /*are_results_given=*/true),
      arguments_(forward_.arguments()) {
  GuardedTensors& tensors = forward_.tensors();
  const auto add = [&](std::string_view name, bool is_output, Dtype dtype, Geometry geometry) {
    return tensors
        .add({name, is_output, passed_as(dtype), std::move(geometry), std::max(contract.alignment, 16)})
        .passed;
  };
  AttnfuzzCall& a = arguments_;
  const std::array passed{&a.dout, &a.dq, &a.dk, &a.dv};
  for (const Gradient gradient : every<Gradient>()) {
    *passed.at(static_cast<std::size_t>(gradient)) =
        add(name_of(gradient), gradient != Gradient::dout, c.call.dtype, geometry_of(c, gradient));
  }
  if (c.with_dlse) {
    const Geometry& lse = tensors["lse"].geometry;
    a.dlse = add("dlse", false, Dtype::fp32, lay_out({}, lse.axes, lse.sizes));
  }
  if (!c.call.options.sinks.empty()) {
    PerAxis sizes;
    sizes[Axis::token] = sizes[Axis::column] = 1;
    sizes[Axis::head] = c.call.heads.q;
    a.dsinks = add("dsinks", true, Dtype::fp32, lay_out({}, {Axis::head}, sizes));
  }
  if (c.with_dmask)
    a.dmask =
        add("dmask", true, dtype_of(c.call, Tensor::mask), mask_gradient_geometry(tensors["mask"].geometry));
  a.deterministic = c.deterministic ? 1 : 0;
}

void GradientBuffers::prepare(const LogicalInputs& inputs, const LogicalOutputs& outputs,
                              const LogicalUpstream& upstream) const {
  const Call& call = case_.call;
  forward_.prepare(call, inputs);
  if (!outputs.lse.empty()) forward_.give(call, outputs);
  for (const auto& [name, values] : {std::pair{"dout", &upstream.dout}, {"dlse", &upstream.dlse}}) {
    const PlacedTensor* tensor = tensors().find(name);
    if (tensor == nullptr) continue;
    tensor->fill(filler_value(call.placement.unused, values->dtype()));
    tensor->write(*values, gradient_rows(call, Tensor::out));
  }
  for (const PlacedTensor& tensor : tensors().all()) {
    if (tensor.is_output) contract_.zeroed_output ? tensor.fill(0) : tensor.fill_unwritten();
  }
}

LogicalGradients GradientBuffers::collect() const {
  const Call& call = case_.call;
  const Extents extents = extents_of(call);
  const RowMap keys = gradient_rows(call, Tensor::k);
  LogicalGradients gradients;
  gradients[Output::dq] = tensors()["dq"].take(extents.q_rows, gradient_rows(call, Tensor::q));
  gradients[Output::dk] = tensors()["dk"].take(extents.kv_rows, keys);
  gradients[Output::dv] = tensors()["dv"].take(extents.kv_rows, keys);
  if (const PlacedTensor* dsinks = tensors().find("dsinks")) gradients[Output::dsinks] = dsinks->take(1);
  if (const PlacedTensor* dmask = tensors().find("dmask")) {
    const PerAxis& sizes = dmask->geometry.sizes;
    gradients[Output::dmask] = dmask->take(sizes[Axis::batch] * sizes[Axis::token], visit_mask_gradient);
  }
  return gradients;
}

}  // namespace attnfuzz::backward
