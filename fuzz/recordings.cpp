// Fuzzes the readers of recordings. A reader may reject an input only with an Error, and the oracle must be
// able to judge whatever it accepts without reading outside the file.
#include "recording/attention/recording.hpp"

#include <fmt/core.h>

#include "fuzz/json_mutator.hpp"
#include "fuzz/target.hpp"
#include "recording/attention/doubts.hpp"
#include "recording/calls.hpp"
#include "recording/delta/reader.hpp"
#include "recording/io/formats.hpp"
#include "recording/io/pickle.hpp"
#include "recording/merge/reader.hpp"

namespace attnfuzz::fuzz {
namespace {

using recording::Archive;
using recording::Shape;
using recording::Storage;
using Stored = Storage::Kind;

enum class Reading { file_refused, call_refused, judged };
constexpr auto names(Reading) { return std::array{"file-refused", "call-refused", "judged"}; }

constexpr double kMostWork = 1 << 16;
constexpr std::int64_t kMostElements = 1 << 16;

/// Draws a small recording in one of the forms that users save. Occasionally a size or an entry is wrong.
class RandomRecording {
 public:
  explicit RandomRecording(Choices& random) : random_(random) {}

  Archive draw() && {
    batch_ = random_.between(1, 3);
    rows_ = random_.between(1, 3);
    keys_ = random_.between(1, 5);
    kv_heads_ = random_.between(1, 2);
    heads_ = kv_heads_ * random_.between(1, 2);
    numbers_ = random_.pick<Storage>({Storage::of(Dtype::bf16),
                                      Storage::of(Dtype::fp16),
                                      Storage::of(Dtype::fp32),
                                      {Stored::floating, 8},
                                      {Stored::unsigned_integer, 2}});
    indices_ = {Stored::signed_integer, random_.pick({4, 4, 8})};
    keys_as_ = numbers_;
    if (random_.one_in(5))
      keys_as_ = random_.pick<Storage>(
          {Storage::of(Dtype::e4m3), Storage::of(Dtype::e5m2), {Stored::unsigned_integer, 1}});
    absorbed_ = random_.one_in(8);
    if (absorbed_) kv_heads_ = 1;
    const std::string layout = random_.pick({"thd", "thd", "bshd", "bhsd"});
    add_queries(layout);
    if (random_.one_in(2)) {
      add_pages();
    } else {
      add_keys(layout);
    }
    add_options(layout);
    if (keys_as_ != numbers_) add_descales();
    if (random_.one_in(8)) add_tree();
    return std::move(archive_);
  }

 private:
  std::int64_t nearly(std::int64_t value) {
    return random_.one_in(96) ? value + random_.pick({1, -1, 2, 7}) : value;
  }

  /// If `values` is empty, the array holds small random numbers.
  void add(const std::string& name, Storage storage, Shape shape, const Shape& values = {}) {
    std::int64_t count = 1;
    for (std::int64_t& size : shape) count *= size = std::max<std::int64_t>(nearly(size), 0);
    if (random_.one_in(64))
      storage = {random_.pick({Stored::signed_integer, Stored::unsigned_integer}), random_.pick({1, 2, 8})};
    std::string bytes;
    for (std::int64_t i = 0; i < count; ++i) {
      std::uint64_t bits = values.empty() ? random_.below(2) : nearly(values[i % std::ssize(values)]);
      const float number =
          values.empty() ? static_cast<float>(random_.between(-8, 8)) / 4 : static_cast<float>(bits);
      if (storage.bytes == 8 && storage.is_floating()) {
        bits = std::bit_cast<std::uint64_t>(static_cast<double>(number));
      } else if (storage == Storage::of(Dtype::fp32)) {
        bits = std::bit_cast<std::uint32_t>(number);
      } else if (const auto fp8 = storage.fp8()) {
        bits = float_to_fp8(*fp8, number);
      } else if (storage.bytes == 2) {
        bits = storage.kind == Stored::floating ? float_to_fp16(number) : float_to_bf16(number);
      }
      for (int byte = 0; byte < storage.bytes; ++byte) bytes += static_cast<char>(bits >> (8 * byte));
    }
    if (!random_.one_in(64)) archive_.arrays.emplace_back(name, storage, shape, recording::copy_of(bytes));
  }

  Shape shaped(const std::string& layout, std::int64_t tokens, std::int64_t heads) const {
    if (layout == "thd") return {batch_ * tokens, heads, kColumns};
    return layout == "bshd" ? Shape{batch_, tokens, heads, kColumns} : Shape{batch_, heads, tokens, kColumns};
  }
  void add_offsets(const char* name, std::int64_t step) {
    add(name, indices_, {batch_ + 1}, {0, step, 2 * step, 3 * step});
  }

  /// In absorbed MLA, Q and K have an extra column, which may be in a separate array.
  void add_operand(const std::string& name, Storage storage, Shape shape) {
    const bool in_parts = absorbed_ && random_.one_in(2);
    if (absorbed_ && !in_parts) ++shape.back();
    add(in_parts ? name.substr(0, 1) + "_nope" : name, storage, shape);
    shape.back() = 1;
    if (in_parts) add(name.substr(0, 1) + "_pe", storage, shape);
  }

  void add_queries(const std::string& layout) {
    add_operand(random_.pick({"q", "query"}), random_.one_in(4) ? keys_as_ : numbers_,
                shaped(layout, rows_, heads_));
    const bool flat = layout == "bshd" && random_.one_in(4);
    add(random_.pick({"out", "o"}), numbers_,
        flat ? Shape{batch_, rows_, heads_ * kColumns} : shaped(layout, rows_, heads_));
    if (layout == "thd") add_offsets("cu_seqlens_q", rows_);
    if (layout != "thd" && random_.one_in(4)) add("q_lens", indices_, {batch_}, {rows_, 0, 1});
    if (random_.one_in(2))
      add("lse", Storage::of(Dtype::fp32),
          layout == "thd" ? Shape{heads_, batch_ * rows_} : Shape{batch_, heads_, rows_});
  }

  void add_keys(const std::string& layout) {
    add_operand("k", keys_as_, shaped(layout, keys_, kv_heads_));
    if (!absorbed_) add("v", keys_as_, shaped(layout, keys_, kv_heads_));
    if (layout == "thd") add_offsets(random_.pick({"cu_seqlens_k", "kv_indptr"}), keys_);
    if (random_.one_in(4)) add("seq_lens", indices_, {batch_}, {keys_, 1, 0});
  }

  void add_pages() {
    constexpr std::int64_t kPool = 3;
    const std::int64_t page = random_.between(1, 3);
    const std::int64_t width = (keys_ + page - 1) / page;
    if (absorbed_) {
      add_operand("k_cache", keys_as_,
                  random_.pick<Shape>({{kPool, page, kColumns}, {kPool, page, 1, kColumns}}));
    } else if (random_.one_in(8)) {
      add("key_cache", keys_as_, {kPool, kv_heads_, kColumns, page, 1});
      add("value_cache", keys_as_, {kPool, kv_heads_, kColumns, page});
    } else if (random_.one_in(4)) {
      add("kv_cache", keys_as_,
          random_.pick<Shape>({{kPool, 2, page, kv_heads_, kColumns},
                               {kPool, page, kv_heads_, 2, kColumns},
                               {kPool, page, 2 * kv_heads_, kColumns},
                               {kPool, page, kv_heads_, 2 * kColumns}}));
    } else {
      const Shape shape = random_.one_in(4) ? Shape{kPool, kv_heads_, page, kColumns}
                                            : Shape{kPool, page, kv_heads_, kColumns};
      add("key_cache", keys_as_, shape);
      add("value_cache", keys_as_, shape);
    }
    if (random_.one_in(4)) {
      add_offsets("kv_indptr", width);
      add("kv_indices", indices_, {batch_ * width}, {2, 0, 1});
      add("kv_last_page_len", indices_, {batch_}, {keys_ - (width - 1) * page});
      if (random_.one_in(4)) {
        for (const char* name : {"k_extend", "v_extend"})
          add(name, keys_as_, shaped("thd", rows_, kv_heads_));
      }
    } else if (random_.one_in(8)) {
      add("page_indices", indices_, {batch_ * width}, {2, 0, 1});
      add_offsets("cu_kv_lens", width * page);
      add("kv_lens", indices_, {batch_}, {keys_, 1, 0});
    } else {
      add("block_table", indices_, {batch_, width}, {2, 0, 1, 1});
      add("seqused_k", indices_, {batch_}, {keys_, 1, 0});
    }
  }

  void add_descales() {
    if (keys_as_.is_integer())
      archive_.metadata.push_back({"kv_cache_dtype", random_.pick({"fp8", "fp8_e5m2"})});
    for (const char* name : {"k_descale", "v_scale"}) {
      if (random_.one_in(2))
        add(name, Storage::of(Dtype::fp32), random_.pick<Shape>({{1}, {kv_heads_}, {batch_, kv_heads_}}),
            {2, 3, 1});
    }
  }

  void add_tree() {
    if (random_.one_in(4)) return add("qq_bias", Storage::of(Dtype::fp32), {rows_, rows_});
    if (random_.one_in(4))
      return add("packed_custom_mask", {Stored::unsigned_integer, 1}, {batch_ * ((rows_ * keys_ + 7) / 8)});
    add("custom_mask", {Stored::boolean, 1},
        random_.pick<Shape>({{batch_ * rows_ * keys_}, {batch_, rows_, keys_}, {rows_, rows_}}));
    if (random_.one_in(2)) add_offsets("mask_indptr", rows_ * keys_);
  }

  void add_options(const std::string& layout) {
    const std::vector<recording::Entry> options{{"causal", "True"},
                                                {"is_causal", "1"},
                                                {"window_size", "(1, None)"},
                                                {"sliding_window", "2"},
                                                {"softmax_scale", "0.25"},
                                                {"softcap", "2"},
                                                {"attention_chunk", "2"},
                                                {"xai_temperature_len", "2"},
                                                {"dtype", "torch.bfloat16"},
                                                {"layout", layout},
                                                {"kv_layout", "NHD"},
                                                {"head_dim", "2"},
                                                {"fused_kv", "1"},
                                                {"masked_rows", "zero"},
                                                {"mask_true", "hides"},
                                                {"empty_lse", "+inf"},
                                                {"dropout_p", "0.0"},
                                                {"sinks", "[1, 2]"},
                                                {"kv_len", "2"},
                                                {"useAlibi", "False"},
                                                {"out_dtype", "float32"},
                                                {"arithmetic", "scaled_q, tf32"},
                                                {"meta", "{'lse_base': 2, 'out_layout': 'bnsd'}"}};
    for (const recording::Entry& option : options) {
      if (random_.one_in(12)) archive_.metadata.push_back(option);
    }
    if (random_.one_in(2) && std::ranges::count(archive_.metadata, "layout", &recording::Entry::key) == 0)
      archive_.metadata.push_back({"layout", layout});
    if (random_.one_in(6))
      add("alibi_slopes", Storage::of(Dtype::fp32), random_.pick<Shape>({{heads_}, {batch_, heads_}}));
    for (const char* name : {"attn_mask", "bias"}) {
      if (layout == "thd" || !random_.one_in(4)) continue;
      const Storage storage = random_.one_in(2) ? Storage{Stored::boolean, 1} : numbers_;
      add(name, storage,
          random_.pick<Shape>({{rows_, keys_}, {batch_, 1, 1, keys_}, {batch_, heads_, rows_, keys_}}));
    }
  }

  static constexpr std::int64_t kColumns = 2;

  Choices& random_;
  Archive archive_;
  Storage numbers_;
  Storage keys_as_;
  Storage indices_;
  bool absorbed_ = false;
  std::int64_t batch_ = 0;
  std::int64_t rows_ = 0;
  std::int64_t keys_ = 0;
  std::int64_t heads_ = 0;
  std::int64_t kv_heads_ = 0;
};

/// Mutates the JSON header of a safetensors file, and updates the stored length of the header.
bool mutate_header(std::string& file, const std::string& donor, Choices& random) {
  const auto length_of = [](const std::string& bytes) {
    return recording::read_unsigned(reinterpret_cast<const std::byte*>(bytes.data()), 8);
  };
  if (file.size() <= 8 || file[8] != '{' || length_of(file) > file.size() - 8) return false;
  std::string header = file.substr(8, length_of(file));
  if (!mutate_json(header, donor.substr(8, length_of(donor)), random)) return false;
  file.replace(8, length_of(file), header);
  for (unsigned i = 0; i < 8; ++i) file[i] = static_cast<char>(header.size() >> (8 * i));
  return true;
}

class Recordings final : public ReaderTarget<Reading> {
 public:
  Shown show(std::string_view bytes) const override {
    Shown shown;
    for (const char c : bytes.substr(0, 1024)) shown.text += c >= ' ' && c <= '~' ? c : '.';
    return shown;
  }

  bool mutate(std::string& bytes, std::size_t max_bytes, Choices& random) const override {
    // RandomRecording draws no pickles, so the pickles among the seeds are mostly mutated by libFuzzer.
    const bool is_pickled = recording::is_pickle(bytes) || bytes.find("data.pkl") != std::string::npos;
    if (is_pickled ? !random.one_in(16) : random.one_in(3)) return false;
    const Archive archive = RandomRecording(random).draw();
    std::string fresh = recording::safetensors_bytes(archive);
    if (random.one_in(12) && mutate_header(bytes, fresh, random) && bytes.size() <= max_bytes) return true;
    if (random.one_in(4)) {
      std::string zipped = recording::npz_bytes(archive, random.one_in(4));
      if (zipped.size() <= max_bytes) fresh = std::move(zipped);
    }
    if (fresh.size() > max_bytes) return false;
    bytes =
        !archive.arrays.empty() && random.one_in(64) ? recording::npy_bytes(archive.arrays.front()) : fresh;
    return true;
  }

 private:
  bool may_refuse(Reading kind) const override { return kind != Reading::judged; }

  std::string read(std::string_view bytes, Reading& kind) const override {
    Archive archive = recording::read_any(recording::copy_of(bytes), "q");
    kind = Reading::call_refused;
    // A few bytes can hold a huge expanded tensor, and walking it would only waste the fuzzer's time.
    const auto is_huge = [](const recording::Array& array) { return array.count() > kMostElements; };
    if (std::ranges::any_of(archive.arrays, is_huge)) return "";
    const recording::RecordedCall call = recording::calls_in(std::move(archive), {}).back();
    // The reader of each operation gets every call, and must either read it or refuse it.
    unless_refused([&] { return recording::read_merges(call.archive, call.flags); });
    unless_refused([&] {
      const recording::DeltaItems items(call.archive, call.flags);
      return recording::read_delta(items, items.require(recording::DeltaRole::out));
    });
    recording::Recording recorded = recording::Recording::read(call.archive, call.flags);
    kind = Reading::judged;
    const recording::RecordedOutput& output = recorded.outputs().front();
    std::string complaint = judge_some_rows(recorded);
    for (const recording::Doubt& doubt : recording::doubts_about(recorded, output)) {
      recording::Recording other(doubt.call, doubt.settings);
      if (complaint.empty()) complaint = judge_some_rows(other);
    }
    return complaint;
  }

  static std::string judge_some_rows(recording::Recording& recorded) {
    const recording::RecordedOutput& output = recorded.outputs().front();
    recorded.describe(output);
    const std::vector<oracle::RowRange> rows = recorded.some_rows(6);
    if (recorded.work(rows) > kMostWork) return "";
    std::int64_t elements = 0;
    const Heads& heads = output.semantics.heads;
    for (const oracle::RowRange& range : rows)
      elements += (range.end - range.begin) * heads.q * (heads.v_size + (output.has_lse ? 1 : 0));
    std::vector<std::span<const oracle::RequestInputs>> variants{recorded.requests()};
    for (const oracle::OtherInputs& other : recorded.other_inputs()) variants.push_back(other.requests);
    for (const auto& requests : variants) {
      const Tally tally = oracle::judge({output.semantics, requests, rows}, output.views).tally;
      if (tally.judged + tally.not_judged != elements)
        return fmt::format("the oracle saw {} of its {} elements", tally.judged + tally.not_judged, elements);
    }
    return "";
  }
};

}  // namespace

std::unique_ptr<Target> recordings() { return std::make_unique<Recordings>(); }

}  // namespace attnfuzz::fuzz
