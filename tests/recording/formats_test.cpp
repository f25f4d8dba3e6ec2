// Zip files, and the headers of .npy and safetensors files.
#include "recording/io/formats.hpp"

#include "tests/recording/verdicts.hpp"

namespace attnfuzz::recording::test {
namespace {

/// Returns the reason why the bytes cannot be read, or an empty string if they can.
std::string error_in(const std::string& bytes) {
  try {
    for (const Array& array : read_any(copy_of(bytes), "q").arrays) array.bytes();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(Zip, UncompressedMembersAreNotCopied) {
  for (const char* name : {"words.npz", "torch-save.pt"}) {
    const Bytes file = map_file(kSamples + name);
    const Archive archive = read_any(file, "");
    ASSERT_GE(archive.arrays.size(), 4U);
    for (const Array& array : archive.arrays) {
      EXPECT_GT(array.bytes().data(), file.data()) << name << " " << array.name;
      EXPECT_LT(array.bytes().data(), file.data() + file.size) << name << " " << array.name;
    }
  }
}

TEST(Zip, MembersOfAnySizeSurviveWritingAndReading) {
  const std::vector<std::pair<std::string, std::string>> contents{
      {"empty", ""}, {"one", "1"}, {"two", "12"}, {"caf\xc3\xa9", std::string(200'000, 'x')}};
  for (const bool deflated : {false, true}) {
    const std::vector<ZipMember> members = zip_members(copy_of(zip_bytes(contents, deflated)), 4);
    ASSERT_EQ(members.size(), contents.size());
    for (std::size_t i = 0; i < members.size(); ++i) {
      EXPECT_EQ(members[i].name, contents[i].first);
      EXPECT_EQ(members[i].read_whole().text(), contents[i].second);
    }
    EXPECT_EQ(members.back().deflated, deflated);
  }
  EXPECT_THROW(zip_members(copy_of(zip_bytes(contents, false)), 3), Error);
  EXPECT_TRUE(zip_members(copy_of(zip_bytes({}, false)), 4).empty());
}

TEST(Zip, MembersThatCannotBeReadAreRefused) {
  // The offsets are those of the fields in an entry of the zip file's index.
  const auto with_field = [](bool deflated, std::size_t offset, char value) {
    std::string bytes = npz_bytes({{make("q", kFp32, {64}, std::vector(64, 1.0))}}, deflated);
    bytes[bytes.find("PK\1\2") + offset] ^= value;
    return error_in(bytes);
  };
  for (const bool deflated : {false, true}) {
    EXPECT_EQ(with_field(deflated, 8, 0), "");
    EXPECT_EQ(with_field(deflated, 8, 1), "q.npy: is encrypted");
    EXPECT_EQ(with_field(deflated, 10, 6), "q.npy: is compressed by a method other than deflate");
    EXPECT_EQ(with_field(deflated, 16, 1), "q.npy: is damaged: its checksum is wrong");
    EXPECT_THAT(with_field(deflated, 23, 1), ::testing::HasSubstr("cut short or damaged"));
    EXPECT_EQ(with_field(deflated, 27, 1), "q.npy: is said to be larger than the file could hold");
    EXPECT_THAT(with_field(deflated, 45, 1), ::testing::HasSubstr("damaged"));
  }
}

TEST(Headers, OfNpyFilesAreLatin1BeforeVersion3) {
  const auto error_with = [](char version, const std::string& start, const std::string& type) {
    const std::string header = start + "{'descr': " + type + ", 'fortran_order': False, 'shape': (1,), }\n";
    return error_in(std::string(kNpyMagic) + version + '\0' + static_cast<char>(header.size()) +
                    std::string(version == 1 ? 1 : 3, '\0') + header + "1234");
  };
  for (const char version : {1, 2, 3}) {
    EXPECT_EQ(error_with(version, "", "'<f4'"), "");
    EXPECT_THAT(error_with(version, "\xef\xbb\xbf", "'<f4'"), ::testing::HasSubstr("byte-order mark"));
    EXPECT_THAT(error_with(version, "", "[('caf\xe9', '<f4')]"),
                ::testing::HasSubstr(version < 3 ? "is a structured array" : "is not UTF-8"));
  }
}

TEST(Headers, OfSafetensorsFilesAreStrictJsonInUtf8) {
  const auto error_with = [](const std::string& header) {
    return error_in(static_cast<char>(header.size()) + std::string(7, '\0') + header);
  };
  EXPECT_EQ(error_with("{\"__metadata__\": {\"note\": \"caf\xc3\xa9\"}}  "), "");
  EXPECT_THAT(error_with("{\"__metadata__\": {\"note\": \"caf\xe9\"}}"),
              ::testing::HasSubstr("is not UTF-8"));
  EXPECT_THAT(error_with(R"({"__metadata__": {},})"), ::testing::HasSubstr("trailing comma"));
  EXPECT_THAT(error_with("{/* none */}"), ::testing::HasSubstr("comment"));
  EXPECT_THAT(error_with("\xef\xbb\xbf{}"), ::testing::HasSubstr("is not a safetensors"));
}

}  // namespace
}  // namespace attnfuzz::recording::test
