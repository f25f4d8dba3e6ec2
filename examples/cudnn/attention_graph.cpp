#include "attention_graph.hpp"

#include <cudnn_frontend.h>

#include <map>
#include <memory>
#include <string>
#include <unordered_map>

namespace cudnn_subject {
namespace {

namespace fe = cudnn_frontend;
using fe::DataType_t;
using fe::graph::Graph;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

enum Id : std::int64_t {
  kQ = 1,
  kK,
  kV,
  kOut,
  kLse,
  kKTable,
  kVTable,
  kSinks,
  kQLens,
  kKvLens,
  kQStarts,
  kOutStarts,
  kLseStarts,
  kScale
};

void require(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) throw std::runtime_error(cudnnGetErrorString(status));
}

void require(fe::error_t status) {
  if (status.is_good()) return;
  if (status.get_code() == fe::error_code_t::GRAPH_NOT_SUPPORTED) throw Unsupported(status.get_message());
  throw std::runtime_error(status.get_message());
}

cudnnHandle_t handle() {
  static cudnnHandle_t made = nullptr;
  if (made == nullptr) require(cudnnCreate(&made));
  return made;
}

Tensor describe(Tensor tensor, Id id, DataType_t type, const Shape& shape) {
  tensor->set_uid(id)
      .set_name(std::to_string(id))
      .set_data_type(type)
      .set_dim({shape.sizes.begin(), shape.sizes.end()})
      .set_stride({shape.strides.begin(), shape.strides.end()});
  return tensor;
}

Tensor input(Graph& graph, Id id, DataType_t type, const Shape& shape) {
  return describe(graph.tensor(fe::graph::Tensor_attributes()), id, type, shape);
}

Shape list_of(std::int64_t count) { return {{count, 1, 1, 1}, {1, 1, 1, 1}}; }

fe::graph::SDPA_attributes options_of(Graph& graph, const Configuration& c) {
  const Tensor scale = input(graph, kScale, DataType_t::FLOAT, list_of(1));
  scale->set_is_pass_by_value(true);
  const std::int64_t heads = c.q.sizes[1];
  fe::graph::SDPA_attributes options;
  options.set_generate_stats(c.lse.has_value())
      .set_attn_scale(scale)
      .set_padding_mask(true)
      .set_seq_len_q(input(graph, kQLens, DataType_t::INT32, list_of(c.q.sizes[0])))
      .set_seq_len_kv(input(graph, kKvLens, DataType_t::INT32, list_of(c.q.sizes[0])))
      .set_paged_attention_k_table(input(graph, kKTable, DataType_t::INT32, c.table))
      .set_paged_attention_v_table(input(graph, kVTable, DataType_t::INT32, c.table))
      .set_paged_attention_max_seq_len_kv(static_cast<int>(c.table.sizes[2] * c.k.sizes[2]))
      .set_diagonal_alignment(c.top_left ? fe::DiagonalAlignment_t::TOP_LEFT
                                         : fe::DiagonalAlignment_t::BOTTOM_RIGHT);
  if (c.left_bound) options.set_diagonal_band_left_bound(*c.left_bound);
  if (c.right_bound) options.set_diagonal_band_right_bound(*c.right_bound);
  if (c.sinks)
    options.set_sink_token(input(graph, kSinks, DataType_t::FLOAT, {{1, heads, 1, 1}, {heads, 1, 1, 1}}));
  return options;
}

std::unique_ptr<Graph> build(const Configuration& c) {
  const DataType_t type = c.bf16 ? DataType_t::BFLOAT16 : DataType_t::HALF;
  auto graph = std::make_unique<Graph>();
  graph->set_io_data_type(type)
      .set_intermediate_data_type(DataType_t::FLOAT)
      .set_compute_data_type(DataType_t::FLOAT);
  const auto starts = [&](Id id) { return input(*graph, id, DataType_t::INT64, list_of(c.q.sizes[0] + 1)); };

  const Tensor q = input(*graph, kQ, type, c.q);
  q->set_ragged_offset(starts(kQStarts));
  const auto [out, lse] =
      graph->sdpa(q, input(*graph, kK, type, c.k), input(*graph, kV, type, c.v), options_of(*graph, c));
  describe(out, kOut, type, c.out)->set_output(true).set_ragged_offset(starts(kOutStarts));
  if (c.lse)
    describe(lse, kLse, DataType_t::FLOAT, *c.lse)->set_output(true).set_ragged_offset(starts(kLseStarts));
  require(graph->build(handle(), {fe::HeurMode_t::A}));
  return graph;
}

const Graph& graph_for(const Configuration& configuration) {
  // Never freed, since CUDA may have shut down before static objects are destroyed.
  static auto& cache = *new std::map<Configuration, std::unique_ptr<Graph>>;
  auto found = cache.find(configuration);
  if (found == cache.end()) found = cache.emplace(configuration, build(configuration)).first;
  return *found->second;
}

}  // namespace

std::size_t prepare(const Configuration& configuration) {
  std::int64_t bytes = 0;
  require(graph_for(configuration).get_workspace_size(bytes));
  return bytes;
}

void execute(const Configuration& configuration, const Operands& operands) {
  float scale = operands.scale;
  std::unordered_map<std::int64_t, void*> pointers{{kQ, operands.q},
                                                   {kK, operands.k},
                                                   {kV, operands.v},
                                                   {kOut, operands.out},
                                                   {kKTable, operands.table},
                                                   {kVTable, operands.table},
                                                   {kQLens, operands.q_lens},
                                                   {kKvLens, operands.kv_lens},
                                                   {kQStarts, operands.q_starts},
                                                   {kOutStarts, operands.out_starts},
                                                   {kScale, &scale}};
  if (configuration.lse) pointers.insert({{kLse, operands.lse}, {kLseStarts, operands.lse_starts}});
  if (configuration.sinks) pointers.emplace(kSinks, operands.sinks);
  require(cudnnSetStream(handle(), static_cast<cudaStream_t>(operands.stream)));
  require(graph_for(configuration).execute(handle(), pointers, operands.workspace));
}

}  // namespace cudnn_subject
