#include "tests/recording/forms.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::recording::test {
namespace {

/// [tokens, ...] as [batch, longest, ...].
Array padded(const Array& packed, const std::vector<double>& starts) {
  const std::int64_t batch = std::ssize(starts) - 1;
  const std::int64_t row = packed.count() / packed.shape[0];
  double longest = 0;
  for (std::int64_t b = 0; b < batch; ++b) longest = std::max(longest, starts[b + 1] - starts[b]);
  Shape shape = packed.shape;
  shape[0] = static_cast<std::int64_t>(longest);
  shape.insert(shape.begin(), batch);
  const std::vector<double> source = values_of(packed);
  std::vector<double> values(batch * shape[1] * row, NAN);
  for (std::int64_t b = 0; b < batch; ++b) {
    const auto at = [&](std::int64_t request) {
      return source.begin() + std::llround(starts[request]) * row;
    };
    std::copy(at(b), at(b + 1), values.begin() + b * shape[1] * row);
  }
  return make(packed.name, packed.storage, shape, values);
}

}  // namespace

Archive recorded(const std::string& name) {
  return read_any(map_file(kRecordings + name + ".safetensors"), "");
}

Array make(const std::string& name, Storage storage, const Shape& shape, const std::vector<double>& values) {
  std::string bytes;
  for (const double value : values) {
    const auto single = static_cast<float>(value);
    const auto fp8 = storage.fp8();
    const std::uint64_t bits = fp8                      ? float_to_fp8(*fp8, single)
                               : !storage.is_floating() ? static_cast<std::int64_t>(value)
                               : storage.bytes == 8     ? std::bit_cast<std::uint64_t>(value)
                               : storage.bytes == 4     ? std::bit_cast<std::uint32_t>(single)
                               : storage.kind == Storage::Kind::floating ? float_to_fp16(single)
                                                                         : float_to_bf16(single);
    bytes.append(reinterpret_cast<const char*>(&bits), storage.bytes);
  }
  return {name, storage, shape, copy_of(bytes)};
}

std::vector<double> values_of(const Array& array) { return array.values(array.count()); }

void put(Archive& archive, const Array& array) {
  remove(archive, array.name);
  archive.arrays.push_back(array);
}

void remove(Archive& archive, const std::string& name) {
  std::erase_if(archive.arrays, [&](const Array& array) { return array.name == name; });
  std::erase_if(archive.metadata, [&](const Entry& entry) { return entry.key == name; });
}

Array transposed(const Array& array, const std::vector<int>& order) {
  Array view = array;
  for (std::size_t axis = 0; axis < order.size(); ++axis) {
    view.shape[axis] = array.shape[order[axis]];
    view.strides[axis] = array.strides[order[axis]];
  }
  return make(array.name, array.storage, view.shape, values_of(view));
}

Archive with_raw_words(Archive archive) {
  for (Array& array : archive.arrays) {
    if (array.storage == Storage::of(Dtype::bf16)) array.storage.kind = Storage::Kind::unsigned_integer;
  }
  return archive;
}

Archive widened(Archive archive, int bytes) {
  for (Array& array : archive.arrays) {
    const Storage wide = array.storage.is_integer() ? Storage{Storage::Kind::signed_integer, 8}
                                                    : Storage{Storage::Kind::floating, bytes};
    array = make(array.name, wide, array.shape, values_of(array));
  }
  return archive;
}

Archive with_other_names(Archive archive) {
  const std::map<std::string, std::string> others{{"q", "query"},
                                                  {"k", "key_cache"},
                                                  {"v", "value_cache"},
                                                  {"out", "o"},
                                                  {"block_table", "page_table"},
                                                  {"seqused_k", "seq_lens"},
                                                  {"lse", "softmax_lse"},
                                                  {"softmax_scale", "sm_scale"},
                                                  {"softcap", "logit_cap"},
                                                  {"true", "True"},
                                                  {"false", "False"}};
  const auto rename = [&](std::string& name) { name = others.contains(name) ? others.at(name) : name; };
  for (Array& array : archive.arrays) rename(array.name);
  for (Entry& entry : archive.metadata) {
    rename(entry.key);
    rename(entry.value);
  }
  return archive;
}

Archive dense(Archive archive, bool heads_first) {
  const auto pad = [&](const char* offsets, const char* lengths, std::initializer_list<const char*> names) {
    std::vector<double> starts = values_of(*archive.find(offsets));
    for (const char* name : names) {
      const Array array = padded(*archive.find(name), starts);
      put(archive, heads_first ? transposed(array, {0, 2, 1, 3}) : array);
    }
    if (*names.begin() == std::string_view("q") && archive.find("lse") != nullptr)
      put(archive, transposed(padded(transposed(*archive.find("lse"), {1, 0}), starts), {0, 2, 1}));
    remove(archive, offsets);
    std::adjacent_difference(starts.begin(), starts.end(), starts.begin());
    starts.erase(starts.begin());
    if (starts.size() > 1) put(archive, make(lengths, kInt32, {std::ssize(starts)}, starts));
  };
  pad("cu_seqlens_q", "q_lens", {"q", "out"});
  if (archive.find("cu_seqlens_k") != nullptr) pad("cu_seqlens_k", "kv_lens", {"k", "v"});
  return archive;
}

void write_folder(const std::filesystem::path& folder, const Archive& archive, bool fortran_order) {
  for (Array array : archive.arrays) {
    if (fortran_order) {
      std::vector<int> order(array.rank());
      std::iota(order.rbegin(), order.rend(), 0);
      array = {array.name, array.storage, array.shape, transposed(array, order).bytes()};
    }
    std::string bytes = npy_bytes(array);
    if (fortran_order) bytes.replace(bytes.find("False"), 5, "True ");
    write_new_file(folder / (array.name + ".npy"), bytes);
  }
  write_new_file(folder / "metadata.json", metadata_text(archive.metadata));
}

}  // namespace attnfuzz::recording::test
