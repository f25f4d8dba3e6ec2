// Files of torch.save and pickle are read as data, within limits.
#include <filesystem>

#include "recording/io/formats.hpp"
#include "support/text_file.hpp"
#include "tests/recording/verdicts.hpp"

namespace attnfuzz::recording::test {
namespace {

using namespace std::string_literals;
using ::testing::HasSubstr;

std::string verdict_on_bytes(const std::string& bytes, const Flags& flags = {}) {
  return verdict([&] { return read_any(copy_of(bytes), "file"); }, flags);
}

std::string pickled_text(const std::string& text) { return "\x8c"s + static_cast<char>(text.size()) + text; }

/// The dict of a right call, with one more key.
std::string with_member(const std::string& key, const std::string& instructions) {
  std::string bytes = read_file(kSamples + "plain.pkl");
  return bytes.insert(bytes.size() - 1, pickled_text(key) + instructions + "s");
}

TEST(Pickles, AreReadAsTheirLibrariesWroteThem) {
  for (const char* name : {"torch-save.pt", "older.pt", "tensors.pkl", "fp8.pt", "plain.pkl",
                           "pickled-dict.npy", "pickled-options.npz"}) {
    // That sample was saved without its option.
    const Flags flags =
        name == "torch-save.pt"s ? Flags{{{"causal", "1"}, {"alignment", "top_left"}}} : Flags{};
    EXPECT_THAT(verdict_on_bytes(read_file(kSamples + name), flags), is("right")) << name;
  }
  EXPECT_THAT(verdict_on_bytes(read_file(kSamples + "fp8.pt")), HasSubstr("e4m3 K and V"));
  EXPECT_THAT(verdict_on_bytes(read_file(kSamples + "older.pt"), {.ignored = {"attn_mask"}}), is("wrong"));
  EXPECT_THAT(verdict_on_bytes(read_file(kSamples + "plain.pkl"), {.ignored = {"meta"}}), is("wrong"));
}

TEST(Pickles, RunNoCode) {
  const std::string trace = ::testing::TempDir() + "made-by-a-pickle";
  const std::string bytes = with_member("extra", "cos\nmkdir\n" + pickled_text(trace) + "\x85R");
  EXPECT_THAT(verdict_on_bytes(bytes), is("refused", "extra is an object from os.mkdir"));
  EXPECT_THAT(verdict_on_bytes(bytes, {.ignored = {"extra"}}), is("right"));
  EXPECT_FALSE(std::filesystem::exists(trace));
}

TEST(Pickles, AnObjectThatStandsForAMaskIsNotTakenForNone) {
  EXPECT_THAT(verdict_on_bytes(with_member("attn_bias", "cxformers\nLowerTriangularMask\n)\x81}b")),
              is("refused", "cannot be read as a tensor"));
}

TEST(Pickles, HaveLimits) {
  EXPECT_THAT(verdict_on_bytes(with_member("x", "]q\xf0h\xf0"s + "a")), is("refused", "contains itself"));
  EXPECT_THAT(verdict_on_bytes(with_member("x", "N" + std::string(100'000, '\x85'))),
              is("refused", "32 levels"));
  // Each tuple holds the one before it twice, so thirty of them unpack to a billion values.
  std::string doubling;
  for (int i = 0; i < 30; ++i) doubling += "q\xf0h\xf0\x86";
  EXPECT_THAT(verdict_on_bytes(with_member("x", "N" + doubling)), is("refused", "limit of 65,536 names"));
  EXPECT_THAT(verdict_on_bytes("\x80\x04\x8e" + std::string(8, '\x7f')), is("refused", "cut short"));
  EXPECT_THAT(verdict_on_bytes("\x80\x04h\x07."), is("refused", "never stored"));
}

TEST(Pickles, EveryTruncationIsRefused) {
  for (const char* name : {"older.pt", "plain.pkl", "nested.pt"}) {
    const std::string whole = read_file(kSamples + name);
    for (std::size_t size = 1; size < whole.size(); size += 13)
      ASSERT_THAT(verdict_on_bytes(whole.substr(0, size)), is("refused")) << name << " " << size;
  }
}

TEST(Views, StayWithinTheirMemory) {
  const Array memory("bytes", Storage::named("uint8"), {24}, copy_of(std::string(24, 0)));
  EXPECT_EQ(memory.viewed(kFp32, {2, 2}, {3, 1}, 1).count(), 4);
  EXPECT_THROW(memory.viewed(kFp32, {2, 2}, {3, 1}, 2), Error);
  EXPECT_THROW(memory.viewed(kFp32, {2, 2}, {-1, 1}, 2), Error);
  EXPECT_THROW(memory.viewed(kFp32, {1 << 20, 1 << 20}, {0, 0}, 0), Error);

  const Array numbers = make("numbers", kInt32, {6}, {0, 1, 2, 3, 4, 5});
  EXPECT_EQ(numbers.sliced(0, 1, 3, 2).packed().bytes().text(),
            make("odd", kInt32, {3}, {1, 3, 5}).bytes().text());
}

TEST(Safetensors, MayStartWithASpaceButMayNotShareBytes) {
  const auto file = [](const std::string& start, const std::string& offsets) {
    const std::string header = start + R"({"q": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]},)" +
                               R"("out": {"dtype": "U8", "shape": [4], "data_offsets": )" + offsets + "}}";
    return copy_of(static_cast<char>(header.size()) + std::string(7, '\0') + header + "12345678");
  };
  EXPECT_EQ(read_any(file(" \n", "[4, 8]"), "").arrays.size(), 2U);
  for (const char* offsets : {"[0, 4]", "[3, 7]"})
    EXPECT_THAT(verdict([&] { return read_any(file("", offsets), ""); }), is("refused", "overlap"));
}

}  // namespace
}  // namespace attnfuzz::recording::test
