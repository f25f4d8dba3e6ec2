// A fixture that runs `judge` and `export` as users do.
#pragma once

#include <gmock/gmock.h>

#include "oracle/attention/evaluate.hpp"
#include "recording/attention/recording.hpp"
#include "recording/folders.hpp"
#include "recording/io/formats.hpp"
#include "support/text_file.hpp"
#include "tests/recording/forms.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::recording::test {

namespace fs = std::filesystem;
using attnfuzz::testing::Ran;
using ::testing::HasSubstr;

class Judge : public attnfuzz::testing::ProgramTest {
 protected:
  Judge() {
    fs::create_directory_symlink(kSamples, folder_ / "samples");
    fs::create_directory_symlink(kRecordings, folder_ / "recordings");
  }

  Ran expect(const std::string& command, int code, std::initializer_list<const char*> words = {}) {
    Ran ran = sh(command);
    EXPECT_EQ(ran.code, code) << command << '\n' << ran.out << ran.err;
    for (const char* word : words) EXPECT_THAT(ran.out + ran.err, HasSubstr(word)) << command;
    return ran;
  }

  /// Returns the output of an exact kernel, after `mistake` has changed the options of the call.
  static Array answer(const Source& source, void (*mistake)(Options&) = [](Options&) {}) {
    Archive archive = read_recording(source);
    const auto option = [&](const char* key) {
      const auto found = std::ranges::find(archive.metadata, key, &Entry::key);
      return found == archive.metadata.end() ? "" : found->value;
    };
    Array out = *archive.find("q");
    if (!option("head_dim_v").empty()) {
      out.shape.back() = std::stoi(option("head_dim_v"));
    } else if (const Array* v = archive.find("v")) {
      out.shape.back() = v->shape[v->rank() - (option("kv_layout") == "vllm_v0" ? 2 : 1)];
    }
    std::vector<double> values(out.count());
    const Storage storage = Storage::of(from_name<Dtype>(option("dtype")).value_or(Dtype::bf16));
    put(archive, make("out", storage, out.shape, values));
    const Recording recording = Recording::read(archive, {});
    const RecordedOutput& output = recording.outputs().front();
    const std::byte* start = archive.find("out")->bytes().data();
    Semantics semantics = output.semantics;
    mistake(semantics.options);
    oracle::evaluate({semantics, recording.requests(), recording.rows()}, {}, [&](auto answers) {
      for (const oracle::RowAnswer& row : answers) {
        const std::byte* first = output.views[row.id.request].out.address(row.id.row, row.id.head, 0);
        for (std::size_t c = 0; c < row.out.size(); ++c)
          values[(first - start) / storage.bytes + c] = row.out[c].value;
      }
    });
    return make("out", storage, out.shape, values);
  }

  std::vector<Source> cases_in(const std::string& name) const {
    return find_recordings({folder_ / name}).found;
  }
  static void save_beside(const Source& source, const Array& out) {
    replace_file(fs::path(source.path).replace_extension(".out.npy"), npy_bytes(out));
  }
};

inline std::string first_departure(const Field& cause) {
  return cause.at("departures").at(0).at("name").as<std::string>();
}

}  // namespace attnfuzz::recording::test
