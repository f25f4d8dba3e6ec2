// The instructions are those that Python's pickletools module documents for protocols 2 to 5.
#include "recording/io/pickle.hpp"

#include <fmt/core.h>

#include <bit>
#include <cmath>
#include <map>
#include <utility>

#include "recording/io/array.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

[[noreturn]] void refuse_pickle(const std::string& why) { throw Error("its pickle is damaged: " + why); }

/// Reads a little-endian two's complement integer of any length.
double signed_number(const Bytes& bytes) {
  double value = bytes.size > 0 && std::to_integer<int>(bytes.data()[bytes.size - 1]) >= 0x80 ? -1 : 0;
  for (std::int64_t i = bytes.size; i-- > 0;) value = value * 256 + std::to_integer<int>(bytes.data()[i]);
  return value;
}

}  // namespace

/// The stack and the memo of one pickle.
class PickleReader::Machine {
 public:
  explicit Machine(PickleReader& reader) : reader_(reader) {}

  const Pickled& run() {
    for (;;) {
      if (++reader_.instructions_ > kMostInstructions) {
        reject("its pickle is past the limit of {} instructions; save long lists as arrays",
               with_commas(kMostInstructions));
      }
      const auto code = static_cast<unsigned char>(number(1));
      if (code == '.') return *pop();
      if (!push_plain(code) && !change_container(code) && !record_object(code) && !move_values(code))
        refuse_pickle(fmt::format("it has the instruction 0x{:02x}, which attnfuzz does not read", code));
    }
  }

 private:
  using enum Pickled::Kind;
  using Values = std::vector<Pickled*>;

  Bytes take(std::uint64_t count) {
    Bytes& rest = reader_.rest_;
    if (count > static_cast<std::uint64_t>(rest.size)) throw Error("is cut short within a pickle");
    const auto size = static_cast<std::int64_t>(count);
    return std::exchange(rest, rest.from(size)).part(0, size);
  }
  std::uint64_t number(int width, bool big_endian = false) {
    return read_unsigned(take(width).data(), width, big_endian);
  }
  Pickled* line() {
    Pickled* value = make({.kind = text, .data = take(reader_.rest_.text().find('\n'))});
    take(1);
    return value;
  }

  Pickled* make(Pickled value) { return &reader_.values_.emplace_back(std::move(value)); }
  void push(Pickled value) { stack_.push_back(make(std::move(value))); }
  void push_number(Pickled::Kind kind, double value) { push({.kind = kind, .number = value}); }
  void push_sized(Pickled::Kind kind, int width) { push({.kind = kind, .data = take(number(width))}); }

  Values pop(std::size_t count) {
    if (count > stack_.size() - (marks_.empty() ? 0 : marks_.back())) refuse_pickle("a value is missing");
    Values taken(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return taken;
  }
  Pickled* pop() { return pop(1).front(); }
  Pickled* top() { return stack_.emplace_back(pop()); }
  Values pop_to_mark() {
    if (marks_.empty()) refuse_pickle("a mark is missing");
    Values taken = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return taken;
  }

  bool push_plain(unsigned char code) {
    switch (code) {
      case 'N': push({}); break;
      case 0x88: push_number(boolean, 1); break;
      case 0x89: push_number(boolean, 0); break;
      case 'K': push_number(integer, static_cast<double>(number(1))); break;
      case 'M': push_number(integer, static_cast<double>(number(2))); break;
      case 'J': push_number(integer, signed_number(take(4))); break;
      case 0x8a: push_number(integer, signed_number(take(number(1)))); break;
      case 0x8b: push_number(integer, signed_number(take(number(4)))); break;
      case 'G': push_number(real, std::bit_cast<double>(number(8, true))); break;
      case 0x8c: push_sized(text, 1); break;
      case 'X': push_sized(text, 4); break;
      case 0x8d: push_sized(text, 8); break;
      case 'C': push_sized(bytes, 1); break;
      case 'B': push_sized(bytes, 4); break;
      case 0x8e:                               // Long bytes.
      case 0x96: push_sized(bytes, 8); break;  // A bytearray.
      default: return false;
    }
    return true;
  }

  void append(const Values& more) {
    Pickled& target = *top();
    if (target.kind == call) {
      target.has_appended_items = true;
      return;
    }
    if (target.kind != sequence) refuse_pickle("it appends to something that is not a list");
    target.items.insert(target.items.end(), more.begin(), more.end());
  }
  void set_items(const Values& pairs) {
    Pickled& target = *top();
    if ((target.kind != dict && target.kind != call) || pairs.size() % 2 != 0)
      refuse_pickle("it sets a key without a dict or without a value");
    target.items.insert(target.items.end(), pairs.begin(), pairs.end());
  }

  bool change_container(unsigned char code) {
    switch (code) {
      case ')':  // An empty tuple, list or set.
      case ']':
      case 0x8f: push({.kind = sequence}); break;
      case '}': push({.kind = dict}); break;
      case 0x85:  // A tuple of one, two or three.
      case 0x86:
      case 0x87: push({.kind = sequence, .items = pop(code - 0x84)}); break;
      case 't':  // A longer tuple, or a frozen set.
      case 0x91: push({.kind = sequence, .items = pop_to_mark()}); break;
      case 'a': append(pop(1)); break;
      case 'e':  // Several items for a list or a set.
      case 0x90: append(pop_to_mark()); break;
      case 's': set_items(pop(2)); break;
      case 'u': set_items(pop_to_mark()); break;
      default: return false;
    }
    return true;
  }

  bool record_object(unsigned char code) {
    switch (code) {
      case 'c': push({.kind = global, .items = {line(), line()}}); break;
      case 0x93: push({.kind = global, .items = pop(2)}); break;
      case 'Q': push({.kind = persistent, .arguments = pop()}); break;
      case 'R':  // A function's result, or a new instance of a class.
      case 0x81: {
        const Values parts = pop(2);
        push({.kind = call, .callee = parts[0], .arguments = parts[1]});
        break;
      }
      case 0x92: {  // An instance whose constructor also takes keywords.
        const Values parts = pop(3);
        push({.kind = call, .callee = parts[0], .arguments = make({.kind = sequence, .items = parts})});
        break;
      }
      case 'b': {
        const Pickled* state = pop();
        if (top()->kind != call) refuse_pickle("it sets the state of something that is not an object");
        top()->state = state;
        break;
      }
      default: return false;
    }
    return true;
  }

  void remember(std::uint64_t key) { memo_[key] = top(); }
  void recall(std::uint64_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) refuse_pickle("it refers to a value that it never stored");
    stack_.push_back(found->second);
  }

  bool move_values(unsigned char code) {
    switch (code) {
      case 0x80: take(1); break;  // The protocol's number.
      case 0x95: take(8); break;  // The length of a frame, which only matters for buffering.
      case '(': marks_.push_back(stack_.size()); break;
      case '0': pop(); break;
      case '1': pop_to_mark(); break;
      case 'q': remember(number(1)); break;
      case 'r': remember(number(4)); break;
      case 0x94: remember(memo_.size()); break;
      case 'h': recall(number(1)); break;
      case 'j': recall(number(4)); break;
      default: return false;
    }
    return true;
  }

  PickleReader& reader_;
  Values stack_;
  std::vector<std::size_t> marks_;
  std::map<std::uint64_t, Pickled*> memo_;
};

const Pickled& PickleReader::next() { return Machine(*this).run(); }

bool is_pickle(std::string_view start) {
  return start.size() > 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
}

std::string Pickled::name() const {
  const Pickled& named = kind == Kind::call ? *callee : *this;
  if (named.kind != Kind::global) return "";
  return excerpt(named.items[0]->text()) + "." + excerpt(named.items[1]->text());
}

const Pickled& Pickled::at(std::size_t index) const {
  if (kind != Kind::sequence || index >= items.size()) refuse_pickle("a tuple is missing or too short");
  return *items[index];
}

const Pickled& Pickled::argument(std::size_t index) const {
  if (arguments == nullptr) refuse_pickle("an object is missing");
  return arguments->at(index);
}

std::int64_t Pickled::integer() const {
  if ((kind != Kind::integer && kind != Kind::boolean) || !(std::abs(number) < 0x1p53))
    refuse_pickle("a whole number is missing or too large");
  return static_cast<std::int64_t>(number);
}

std::vector<std::int64_t> Pickled::integers() const {
  if (kind != Kind::sequence || items.size() > Array::kMostAxes)
    refuse_pickle("a shape is missing or too long");
  std::vector<std::int64_t> all;
  all.reserve(items.size());
  for (const Pickled* item : items) all.push_back(item->integer());
  return all;
}

std::string_view Pickled::text() const {
  if (kind != Kind::text) refuse_pickle("a string is missing");
  return data.text();
}

}  // namespace attnfuzz::recording
