// Turns a pickle into arrays and metadata. Each item is named by its path, such as "inputs/q".
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "recording/io/formats.hpp"
#include "recording/io/metadata.hpp"
#include "recording/io/pickled_arrays.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

constexpr int kMostNesting = 32;
constexpr std::size_t kMostPathBytes = 1024;
// A shared value counts on every visit, because a small pickle can refer to one list a billion times.
constexpr std::int64_t kMostVisits = 1 << 22;
constexpr std::int64_t kMostPickledText = 1 << 24;

/// Objects of these classes describe a run, and cannot hold a tensor.
constexpr std::string_view kDescribingClasses =
    "torch.device torch.torch_version.TorchVersion datetime.datetime datetime.date datetime.timedelta "
    "pathlib.PosixPath pathlib.WindowsPath pathlib._local.PosixPath uuid.UUID";
constexpr std::string_view kMappingClasses =
    "collections.OrderedDict collections.defaultdict argparse.Namespace types.SimpleNamespace";
/// These classes are pickled with one argument, the list of their items.
constexpr std::string_view kSequenceClasses = "torch.Size __builtin__.set __builtin__.frozenset";

/// The numbers in nested lists that have the regular shape of an array.
struct NumberTable {
  Shape shape;
  std::vector<double> numbers;
  std::size_t rank = 0;
  Pickled::Kind widest = Pickled::Kind::boolean;
};

class Unpacker {
 public:
  Unpacker(TorchMemory memory, std::string name, Archive& archive)
      : arrays_(std::move(memory)), name_(std::move(name)), archive_(archive) {}

  void add(const Pickled& value, const std::string& path, int depth = 0) {
    visit(depth);
    if (path.size() > kMostPathBytes)
      reject("has a name past the limit of {} bytes", with_commas(kMostPathBytes));
    check_limit(std::ssize(archive_.arrays) + std::ssize(archive_.metadata) + 1, Archive::kMostArrays,
                "names");
    const std::string& name = path.empty() ? name_ : path;
    if (auto words = plain_text(value)) return add_entry({name, *std::move(words)}, archive_.metadata);
    if (auto array = arrays_.array(value)) return add_array(*std::move(array), name);
    if (const Pickled* objects = PickledArrays::objects(value)) return add(*objects, path, depth + 1);
    if (value.kind == sequence) return add_sequence(value, path, depth);
    if (value.kind == dict) return add_members(value, path, depth);
    if (is_among(value.name(), kSequenceClasses)) return add(value.argument(0), path, depth + 1);
    add_object(value, path, depth);
  }

 private:
  using enum Pickled::Kind;

  void visit(int depth) {
    if (depth > kMostNesting)
      reject("contains itself, or is nested past the limit of {} levels", kMostNesting);
    check_limit(++visits_, kMostVisits, "values when it is unpacked");
  }

  std::string counted_text(std::string_view words) {
    text_bytes_ += std::ssize(words);
    if (text_bytes_ > kMostPickledText)
      reject("unpacks to more than the limit of {} MiB of text", kMostPickledText >> 20);
    return std::string(words);
  }

  /// Returns a simple value as text. Returns nothing for a container, a numeric array or an unknown object.
  std::optional<std::string> plain_text(const Pickled& value) {
    switch (value.kind) {
      case none: return "None";
      case boolean: return value.number != 0 ? "True" : "False";
      case integer:
      case real: return fmt::format("{}", value.number);
      case text: return counted_text(value.text());
      case global: return counted_text(value.name());
      case call: break;
      default: return std::nullopt;
    }
    if (is_among(value.name(), kDescribingClasses)) return value.name();
    if (const auto words = arrays_.text(value)) return counted_text(*words);
    return PickledArrays::type_name(value);
  }

  /// Works like plain_text(), but also accepts a NumPy or PyTorch scalar.
  std::optional<std::string> scalar_text(const Pickled& value) {
    if (auto words = plain_text(value)) return words;
    const std::optional<Array> array = arrays_.array(value);
    if (!array || array->rank() > 0 || !array->storage.is_plain()) return std::nullopt;
    return fmt::format("{}", array->values(1).front());
  }

  void add_array(Array array, const std::string& name) {
    archive_.arrays.emplace_back(std::move(array)).name = name;
  }

  bool fill_table(const Pickled& value, std::size_t axis, NumberTable& table) {
    visit(static_cast<int>(axis));
    if (value.kind == boolean || value.kind == integer || value.kind == real) {
      if (table.rank == 0) table.rank = axis;
      table.widest = std::max(table.widest, value.kind);
      table.numbers.push_back(value.number);
      return axis == table.rank;
    }
    if (value.kind != sequence || value.items.empty() || (table.rank > 0 && axis >= table.rank)) return false;
    if (axis == table.shape.size()) table.shape.push_back(std::ssize(value.items));
    const auto fits = [&](const Pickled* item) { return fill_table(*item, axis + 1, table); };
    return table.shape[axis] == std::ssize(value.items) && std::ranges::all_of(value.items, fits);
  }

  static Array array_of(const NumberTable& table) {
    const auto is_exact = [](double number) { return std::abs(number) < 0x1p53; };
    const bool whole = table.widest != real && std::ranges::all_of(table.numbers, is_exact);
    const Scratch bytes(8 * std::ssize(table.numbers));
    std::byte* target = bytes.data();
    for (const double number : table.numbers) {
      const auto bits = whole ? static_cast<std::int64_t>(number) : std::bit_cast<std::int64_t>(number);
      std::memcpy(std::exchange(target, target + 8), &bits, 8);
    }
    return {"a list", Storage::named(whole ? "int64" : "float64"), table.shape, bytes.bytes()};
  }

  void add_sequence(const Pickled& list, const std::string& path, int depth) {
    const std::string& name = path.empty() ? name_ : path;
    if (list.items.empty()) return archive_.metadata.push_back({name, "None"});
    if (NumberTable table; fill_table(list, 0, table)) return add_array(array_of(table), name);
    std::string joined;
    const auto join = [&](const Pickled* item) {
      visit(depth);
      const std::optional<std::string> words = scalar_text(*item);
      if (words) joined += (joined.empty() ? "" : ", ") + counted_text(*words);
      return words.has_value();
    };
    if (std::ranges::all_of(list.items, join)) return archive_.metadata.push_back({name, "[" + joined + "]"});
    for (std::size_t i = 0; i < list.items.size(); ++i)
      add(*list.items[i], path_to(path, std::to_string(i)), depth + 1);
  }

  void add_members(const Pickled& mapping, const std::string& path, int depth) {
    for (std::size_t i = 0; i < mapping.items.size(); i += 2) {
      const std::string key = scalar_text(*mapping.items[i]).value_or(fmt::format("key{}", i / 2));
      add(*mapping.items[i + 1], path_to(path, key), depth + 1);
    }
  }

  /// An instance of a class, such as a dataclass, is read as the dict of its attributes. The class itself may
  /// affect the call, as xFormers' mask classes do, so its name is also kept as metadata.
  void add_object(const Pickled& value, const std::string& path, int depth) {
    if (value.kind == bytes || value.name() == "_codecs.encode")
      return archive_.metadata.push_back({path.empty() ? name_ : path, "a string of bytes"});
    const bool is_mapping = is_among(value.name(), kMappingClasses);
    const bool has_attributes = value.state != nullptr && value.state->kind == dict;
    const bool has_arguments =
        value.kind != call || (!value.arguments->items.empty() && value.name() != "collections.defaultdict");
    const bool unread = has_arguments || value.has_appended_items ||
                        (value.state != nullptr && !has_attributes) || (!is_mapping && !has_attributes);
    if (unread || (!is_mapping && !path.empty())) {
      const std::string what =
          value.name().empty() ? "an object without a class" : "an object from " + value.name();
      archive_.metadata.push_back({path.empty() ? name_ : path, what, unread});
    }
    add_members(value, path, depth);
    if (has_attributes) add_members(*value.state, path, depth);
  }

  PickledArrays arrays_;
  std::string name_;
  Archive& archive_;
  std::int64_t visits_ = 0;
  std::int64_t text_bytes_ = 0;
};

}  // namespace

void add_pickles(const Bytes& bytes, const std::string& name, bool as_member, Archive& archive) {
  PickleReader reader(bytes);
  TorchMemory memory;
  std::vector<const Pickled*> saved;
  if (is_older_torch_file(bytes.text())) {
    saved.push_back(&read_older_torch_file(reader, memory));
  } else {
    // A loop that calls pickle.dump on one file leaves a pickle for each call.
    while (saved.empty() || reader.rest().size > 0) saved.push_back(&reader.next());
  }
  Unpacker unpacker(std::move(memory), name, archive);
  const std::string root = as_member ? name : "";
  for (std::size_t i = 0; i < saved.size(); ++i)
    unpacker.add(*saved[i], saved.size() == 1 ? root : path_to(root, std::to_string(i)));
}

Archive read_torch_zip(std::vector<ZipMember> members, const std::string& folder, const std::string& name) {
  const std::string storages = folder + "data/";
  TorchMemory memory;
  for (ZipMember& member : members) {
    // torch.save can be told to leave the checksums out, and then writes zeros for them.
    if (member.checksum == 0 && !member.deflated) member.checksum.reset();
    if (member.name == folder + "byteorder")
      memory.big_endian = member.size == 3 && member.read_whole().text() == "big";
    if (!member.name.starts_with(storages)) continue;
    const auto load = [member] { return member.read_whole(); };
    memory.by_key.emplace(member.name.substr(storages.size()),
                          Array("", Storage::named("uint8"), {member.size}, false, member.size, load));
  }
  PickleReader reader(std::ranges::find(members, folder + "data.pkl", &ZipMember::name)->read_whole());
  Archive archive;
  Unpacker(std::move(memory), name, archive).add(reader.next(), "");
  return archive;
}

}  // namespace attnfuzz::recording
