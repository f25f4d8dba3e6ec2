// Verdicts on recordings in memory, and small changes to them.
#pragma once

#include <gmock/gmock.h>

#include "recording/recording.hpp"
#include "tests/recording/forms.hpp"

namespace attnfuzz::recording::test {

/// "right" or "wrong" with the call and the notes, or else why it is refused.
inline std::string verdict(const std::function<Archive()>& read, const Flags& flags = {}) {
  try {
    const Recording recording = Recording::read(read(), flags);
    const RecordedOutput& output = recording.outputs().front();
    const Tally tally =
        oracle::judge({output.semantics, recording.requests(), recording.rows()}, output.views).tally;
    std::string text = (tally.wrong > 0    ? "wrong: "
                        : tally.judged > 0 ? "right: "
                                           : "nothing: ") +
                       recording.describe(output);
    for (const Notes* notes : {&recording.notes(), &output.notes}) {
      for (const std::string& note : *notes) text += "\n" + note;
    }
    return text;
  } catch (const Error& error) {
    return std::string("refused: ") + error.what();
  }
}
inline std::string verdict(const Archive& archive, const Flags& flags = {}) {
  return verdict([&] { return archive; }, flags);
}

inline auto is(const std::string& word, const std::string& words = "") {
  return ::testing::AllOf(::testing::StartsWith(word), ::testing::HasSubstr(words));
}

inline Archive with(Archive archive, const Array& array) {
  put(archive, array);
  return archive;
}
inline Archive with(Archive archive, const std::string& key, const std::string& value) {
  remove(archive, key);
  archive.metadata.push_back({key, value});
  return archive;
}
inline Archive without(Archive archive, std::initializer_list<const char*> names) {
  for (const char* name : names) remove(archive, name);
  return archive;
}
inline Archive with_entry(const Archive& archive, const char* name, std::size_t index, double value) {
  const Array& array = *archive.find(name);
  std::vector<double> values = values_of(array);
  values.at(index) = value;
  return with(archive, make(name, array.storage, array.shape, values));
}
inline Archive reshaped(const Archive& archive, const char* name, const Shape& shape) {
  return with(archive, {name, archive.find(name)->storage, shape, archive.find(name)->bytes()});
}

}  // namespace attnfuzz::recording::test
