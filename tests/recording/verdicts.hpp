// Verdicts on recordings in memory, and small changes to them.
#pragma once

#include <gmock/gmock.h>

#include "recording/judge.hpp"
#include "support/error.hpp"
#include "tests/recording/forms.hpp"

namespace attnfuzz::recording::test {

/// For each output of each call: "right" or "wrong" with the call and the notes, or "refused" with the reason
/// why there is no verdict.
inline std::string verdict(const std::function<Archive()>& read, const Flags& flags = {}) {
  std::string text;
  try {
    for (const RecordedCall& call : calls_in(read(), flags)) {
      for (const Judged& judged : judge_call(call, {})) {
        const SubjectResult& result = judged.result;
        text += std::array{"right: ", "wrong: ", "refused: "}.at(static_cast<std::size_t>(status_of(result)));
        text += call.place + " " + judged.output + " " + result.trouble;
        for (const Finding& finding : result.findings) {
          text += finding.recorded_call + "\n" + finding.failure.detail;
          for (const Cause& cause : finding.explanation.value_or(Explanation{}).causes)
            text += "\ncause: " + cause.text;
        }
        for (const std::string& note : result.remarks) text += "\n" + note;
        text += "\n";
      }
    }
    return text;
  } catch (const Error& error) {
    return text + "refused: " + error.what();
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
