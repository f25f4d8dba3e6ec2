#include "recording/calls.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "recording/gradient_names.hpp"
#include "recording/operations.hpp"
#include "recording/roles.hpp"
#include "recording/settings.hpp"
#include "recording/unknown.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

/// Each call gets its own copy of the items that calls share, so the total needs a limit.
constexpr std::size_t kMostCopiedNames = 1 << 20;

std::string& path_of(Array& array) { return array.name; }
std::string& path_of(Entry& entry) { return entry.key; }

/// Calls `visit` with the archive's list of arrays, and then with its list of entries.
template <class Visit>
void for_both_lists(Archive& archive, Visit visit) {
  visit(archive.arrays);
  visit(archive.metadata);
}

/// Returns "a/b/" for both "a/b/c" and "a/b/c/", and an empty string at the top level.
std::string parent_of(std::string_view path) {
  if (path.ends_with('/')) path.remove_suffix(1);
  return std::string(path.substr(0, path.rfind('/') + 1));
}

/// --ignore can name an item's whole path, its last part, or a dict that contains it.
void drop_ignored(Archive& archive, const Flags& flags) {
  for (const std::string& name : flags.ignored) {
    for_both_lists(archive, [&](auto& list) {
      const auto gone = std::ranges::remove_if(list, [&](auto& item) {
        return ("/" + path_of(item) + "/").find("/" + name + "/") != std::string::npos;
      });
      list.erase(gone.begin(), gone.end());
    });
  }
}

/// A name that a --tensor flag uses stays as the file spells it.
void shorten_gradient_names(Archive& archive, const Flags& flags) {
  for (Array& array : archive.arrays) {
    const auto names_it = [&](const std::string& pair) { return pair.ends_with("=" + array.name); };
    if (std::ranges::none_of(flags.tensors, names_it)) array.name = with_short_gradient_name(array.name);
  }
}

/// Whether the array is an output or a gradient that one call returned, and so cannot be shared by several.
bool is_own_to_call(const std::string& path, const Array& array) {
  return is_result_name(path) || (array.rank() > 0 && is_returned_gradient(leaf_of(path)));
}

/// Treats names such as layer0.q as paths, as in a PyTorch state dict.
void take_dots_for_slashes(Archive& archive) {
  std::set<std::string> starts;
  const auto start_of = [](const std::string& name) { return name.substr(0, name.rfind('.') + 1); };
  for (const Array& array : archive.arrays) {
    const std::string start = start_of(array.name);
    if (!start.empty() && starts_call(array.name.substr(start.size()))) starts.insert(start);
  }
  for_both_lists(archive, [&](auto& list) {
    for (auto& item : list) {
      if (std::string& path = path_of(item); starts.contains(start_of(path))) path[path.rfind('.')] = '/';
    }
  });
}

/// Finds the dict of each call: the largest dict that holds its key input, such as Q, and no other one.
std::set<std::string> places_of_calls(const Archive& archive, const Flags& flags) {
  std::optional<std::string> chosen;
  for (const std::string& pair : flags.tensors) {
    const std::size_t equals = pair.find('=');
    if (!chosen && starts_call(pair.substr(0, equals))) chosen = pair.substr(equals + 1);
  }
  std::set<std::string> narrowest;
  for (const Array& array : archive.arrays) {
    if (chosen ? leaf_of(array.name) == chosen : starts_call(array.name))
      narrowest.insert(parent_of(array.name));
  }
  std::map<std::string, int> calls_within;
  for (std::string place : narrowest) {
    for (++calls_within[place]; !place.empty();) ++calls_within[place = parent_of(place)];
  }
  std::set<std::string> places;
  for (std::string place : narrowest) {
    while (!place.empty() && calls_within[parent_of(place)] == 1) place = parent_of(place);
    places.insert(place);
  }
  return places;
}

/// Groups the items by the dict of their call, or else by the nearest dict that contains calls.
std::map<std::string, Archive> sorted_by_place(Archive archive, const std::set<std::string>& places) {
  std::set<std::string> holders;
  for (std::string place : places) {
    for (holders.insert(place); !place.empty();) holders.insert(place = parent_of(place));
  }
  std::map<std::string, Archive> sorted;
  const auto home_of = [&](const std::string& path) {
    std::string home = parent_of(path);
    while (!holders.contains(home)) home = parent_of(home);
    return home;
  };
  for (Array& array : archive.arrays) {
    const std::string home = home_of(array.name);
    if (!places.contains(home) && is_own_to_call(array.name.substr(home.size()), array)) {
      reject(
          "has {0}, and does not say to which of them {1} belongs; save it beside the inputs of its call, or "
          "give --ignore for the arrays that are not calls",
          counted(std::ssize(places), "call"), excerpt(array.name));
    }
    array.name.erase(0, home.size());
    sorted[home].arrays.push_back(std::move(array));
  }
  for (Entry& entry : archive.metadata) {
    const std::string home = home_of(entry.key);
    entry.key.erase(0, home.size());
    sorted[home].metadata.push_back(std::move(entry));
  }
  return sorted;
}

/// Copies into a call the items of an enclosing dict, except outputs and items that the call has itself.
void inherit(Archive outer, Archive& call) {
  std::set<std::string> own;
  for_both_lists(call, [&](auto& list) {
    for (auto& item : list) own.insert(leaf_of(path_of(item)));
  });
  for (Array& array : outer.arrays) {
    if (!own.contains(leaf_of(array.name)) && !is_own_to_call(array.name, array))
      call.arrays.push_back(std::move(array));
  }
  for (Entry& entry : outer.metadata) {
    if (!own.contains(leaf_of(entry.key))) call.metadata.push_back(std::move(entry));
  }
}

/// Gives each item of one call the name under which the rest of the reader looks for it.
class Namer {
 public:
  explicit Namer(RecordedCall& call) : call_(call) {
    const Flags& flags = call.flags;
    chosen_.insert(flags.outputs.begin(), flags.outputs.end());
    chosen_.insert(flags.lses.begin(), flags.lses.end());
    for (const std::string& pair : flags.tensors) chosen_.insert(pair.substr(pair.find('=') + 1));
  }

  void name_all() {
    map_options();
    name_arrays();
    std::map<std::string, Entry> by_role;
    for (Entry& entry : call_.archive.metadata) {
      if (!loses_path(entry.key)) continue;
      const Entry& first = by_role.try_emplace(leaf_of(entry.key), entry).first->second;
      if (role_named(leaf_of(entry.key)) > Role::lse && first.value != entry.value)
        refuse_pair(first.key, entry.key);
      entry.key = leaf_of(entry.key);
    }
  }

 private:
  [[noreturn]] static void refuse_pair(const std::string& one, const std::string& other) {
    if (one == other) throw Error("has two different values named " + excerpt(one));
    reject_both(one, other);
  }

  bool loses_path(const std::string& path) const {
    const std::string leaf = leaf_of(path);
    // Without its path, a reference's gradient would be taken for the kernel's.
    if (leaf != path && is_returned_gradient(leaf) && is_reference_name(path)) return false;
    return leaf == path || (!chosen_.contains(path) &&
                            (chosen_.contains(leaf) || is_known_name(leaf) || is_result_name(leaf)));
  }

  /// --tensor scale=alpha renames a key, so that it is read as that option.
  void map_options() {
    std::erase_if(call_.flags.tensors, [&](const std::string& pair) {
      const std::size_t equals = pair.find('=');
      if (equals == std::string::npos) return false;
      const std::string target = pair.substr(0, equals);
      const std::string source = pair.substr(equals + 1);
      const auto is_source = [&](const std::string& path) {
        return path == source || leaf_of(path) == source;
      };
      // Lengths are often saved as metadata, which is looked up by the name of its role.
      const bool is_list = role_named(target) > Role::lse &&
                           std::ranges::none_of(call_.archive.arrays, is_source, &Array::name);
      if (!is_setting(target) && !is_list) return false;
      bool found = false;
      for_both_lists(call_.archive, [&](auto& list) {
        for (auto& item : list) {
          if (!is_source(path_of(item))) continue;
          path_of(item) = target;
          found = true;
        }
      });
      if (!found && !is_list) reject("has no key {} for --tensor", excerpt(source));
      return found;
    });
  }

  /// An array of the output's shape in another dict may be the one that the user wants judged, so ask.
  void rule_out_other_outputs(const std::vector<std::string>& outputs) const {
    const Shape& shape = call_.archive.find(outputs.front())->shape;
    for (const Array& array : call_.archive.arrays) {
      const std::string leaf = leaf_of(array.name);
      const auto is_beside = [&](const std::string& path) {
        return parent_of(path) == parent_of(array.name);
      };
      if (array.shape != shape || is_operation_tensor(leaf) || is_spare_result(array.name) ||
          chosen_.contains(array.name) || chosen_.contains(leaf) || std::ranges::any_of(outputs, is_beside))
        continue;
      reject("{0} has the shape of {1}, and may be an output too; give --output {1},{0} or --ignore {0}",
             excerpt(array.name), excerpt(outputs.front()));
    }
  }

  void name_arrays() {
    std::vector<Array>& arrays = call_.archive.arrays;
    std::vector<std::string> outputs;
    std::set<std::string> homes_of_outputs;
    std::map<std::string, std::vector<std::string>> by_leaf;
    for (const Array& array : arrays) {
      const std::string leaf = leaf_of(array.name);
      if (loses_path(array.name)) by_leaf[leaf].push_back(array.name);
      if (role_named(leaf) != Role::out) continue;
      outputs.push_back(array.name);
      homes_of_outputs.insert(parent_of(array.name));
    }
    const bool has_competing_outputs = homes_of_outputs.size() > 1;
    if (!outputs.empty() && call_.flags.outputs.empty() && !call_.flags.assigns("out")) {
      rule_out_other_outputs(outputs);
      if (has_competing_outputs) call_.flags.outputs = outputs;
    }
    std::set<std::string> names;
    for (Array& array : arrays) {
      const std::string leaf = leaf_of(array.name);
      if (is_setting(leaf) && loses_path(array.name)) {
        array.name = leaf;  // read_settings() refuses options that disagree.
        continue;
      }
      const std::vector<std::string>& namesakes = by_leaf[leaf];
      if (namesakes.size() > 1 && !is_result_name(leaf) && role_named(leaf))
        refuse_pair(namesakes[0], namesakes[1]);
      if (namesakes.size() == 1 && loses_path(array.name) && !(has_competing_outputs && is_result_name(leaf)))
        array.name = leaf;
      if (!names.insert(array.name).second) refuse_pair(array.name, array.name);
    }
  }

  RecordedCall& call_;
  std::set<std::string> chosen_;  ///< The names that flags refer to.
};

}  // namespace

std::vector<RecordedCall> calls_in(Archive archive, const Flags& flags) {
  drop_ignored(archive, flags);
  shorten_gradient_names(archive, flags);
  drop_ignored(archive, flags);
  // These two flags spell names as the file does, so the dots must stay if either is used.
  if (flags.tensors.empty() && flags.outputs.empty()) {
    take_dots_for_slashes(archive);
    drop_ignored(archive, flags);
  }
  const std::set<std::string> places = places_of_calls(archive, flags);
  std::vector<RecordedCall> calls;
  if (places.size() <= 1) {
    calls.push_back({"", std::move(archive), flags});
  } else {
    std::map<std::string, Archive> sorted = sorted_by_place(std::move(archive), places);
    std::size_t copied = 0;
    for (const std::string& place : places) {
      Archive own = sorted[place];
      for (std::string outer = place; !outer.empty();) {
        const Archive& shared = sorted[outer = parent_of(outer)];
        copied += shared.arrays.size() + shared.metadata.size();
        if (copied > kMostCopiedNames)
          reject("its calls share more than the limit of {} names", with_commas(kMostCopiedNames));
        inherit(shared, own);
      }
      calls.push_back({place.empty() ? "top" : place.substr(0, place.size() - 1), std::move(own), flags});
    }
  }
  for (RecordedCall& call : calls) Namer(call).name_all();
  return calls;
}

}  // namespace attnfuzz::recording
