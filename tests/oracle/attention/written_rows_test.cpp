// Quantised rows from writers that are modelled on public ones, and from wrong writers.
#include "oracle/attention/written_rows.hpp"

#include <gmock/gmock.h>

#include <cmath>

#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {
namespace {

struct RowWriter {
  std::string_view format;
  /// The scale for a block whose element of the largest magnitude is `extreme`, before it is stored.
  std::function<float(float extreme)> scale_for;
  /// Rounds a value over that scale. By default, it goes to the nearest code.
  std::function<float(float)> round = [](float x) { return x; };
};

constexpr int kWrittenColumns = 64;
constexpr int kWrittenRows = 200;

/// Returns the row in the plain order. Its scales are those that suit `scaled_for`.
std::vector<std::byte> written(const RowWriter& writer, const ScaledRows& rows, std::span<const float> values,
                               std::span<const float> scaled_for) {
  const ScaledFormat& format = rows.format();
  std::vector<std::byte> plain(rows.plain_bytes());
  for (int b = 0; b < rows.blocks(); ++b) {
    const int first = b * rows.block();
    const float scale = writer.scale_for(
        std::ranges::max(scaled_for.subspan(first, rows.block()), {}, [](float x) { return std::abs(x); }));
    if (format.scale == ScaleType::e8m0) {
      plain[rows.scale_offset(b)] = static_cast<std::byte>(std::ilogb(scale) + 127);
    } else {
      store(format.scale == ScaleType::fp16 ? Dtype::fp16 : Dtype::fp32, scale, &plain[rows.scale_offset(b)]);
    }
    for (int c = first; c < first + rows.block(); ++c) {
      const auto code =
          static_cast<std::byte>(nearest_code(format.code, writer.round(values[c] * (1 / scale))));
      if (format.code == Code::e2m1) {
        plain[c / 2] |= code << (c % 2 * 4);
      } else if (format.code == Code::uint4) {
        plain[first / 2 + c % 16] |= code << ((c - first) / 16 * 4);
      } else {
        plain[c] = code;
      }
    }
  }
  return plain;
}

/// Returns the complaints about rows of many magnitudes. A stale scale is that of a row `stale` times as
/// large.
std::vector<std::string> complaints_about(const RowWriter& writer, float stale = 1) {
  const ScaledRows rows(std::ranges::find(kNamedFormats, writer.format, &NamedFormat::name)->format,
                        kWrittenColumns);
  Random random(1);
  std::vector<std::string> complaints;
  for (int n = 0; n < kWrittenRows; ++n) {
    std::vector<float> values(kWrittenColumns);
    for (float& value : values)
      value = round_to(Dtype::bf16, std::ldexp(static_cast<float>(random.normal()), n % 9 - 2));
    std::vector<float> earlier = values;
    for (float& value : earlier) value *= stale;
    std::string complaint =
        judge_quantised_row(rows, written(writer, rows, values, earlier).data(), values, 1);
    if (!complaint.empty()) complaints.push_back(std::move(complaint));
  }
  return complaints;
}

auto magnitude_over(float largest) {
  return [=](float extreme) { return std::abs(extreme) / largest; };
}

/// The OCP specification rounds the exponent down, so the largest elements saturate.
auto exponent_less(int top_exponent) {
  return [=](float extreme) { return std::ldexp(1.0F, std::ilogb(extreme) - top_exponent); };
}

auto power_above(float largest) {
  return [=](float extreme) { return std::exp2(std::ceil(std::log2(std::abs(extreme) / largest))); };
}

float half_away(float x) { return std::round(x); }

/// ggml computes its codes before it rounds the scale to fp16, as written() does.
const std::vector<RowWriter> kRightWriters{
    {"mxfp8", exponent_less(8)},
    {"mxfp4", exponent_less(2)},
    {"mxfp8", power_above(448)},
    {"mxfp4", power_above(6)},
    {"fp8", magnitude_over(448)},
    {"int8", magnitude_over(127)},
    {"int8", magnitude_over(127), half_away},
    {"q8_0", magnitude_over(127), half_away},
    {"q4_0", [](float extreme) { return extreme / -8; }, [](float x) { return std::trunc(x + 8.5F) - 8; }}};

TEST(QuantisedRow, PassesFromEveryRightWriter) {
  for (const RowWriter& writer : kRightWriters)
    EXPECT_THAT(complaints_about(writer), ::testing::IsEmpty()) << writer.format;
}

auto are_all(const char* words) {
  return ::testing::AllOf(::testing::SizeIs(kWrittenRows), ::testing::Each(::testing::HasSubstr(words)));
}

TEST(QuantisedRow, FailsIfItsCodesAreTruncated) {
  for (RowWriter writer : kRightWriters) {
    const Code code = std::ranges::find(kNamedFormats, writer.format, &NamedFormat::name)->format.code;
    writer.round = [=](float x) { return x - std::fmod(x, code_step(code, std::abs(x))); };
    EXPECT_THAT(complaints_about(writer), are_all("is not the nearest one")) << writer.format;
  }
}

TEST(QuantisedRow, FailsIfItsScaleIsTwiceTooLarge) {
  for (const RowWriter& writer : std::vector<RowWriter>{{"int8", magnitude_over(63.5)},
                                                        {"fp8", magnitude_over(224)},
                                                        {"q8_0", magnitude_over(63.5)},
                                                        {"q4_0", magnitude_over(4)},
                                                        {"mxfp8", power_above(224)},
                                                        {"mxfp4", power_above(3)}})
    EXPECT_THAT(complaints_about(writer), are_all("its scale is")) << writer.format;
}

TEST(QuantisedRow, FailsIfItsScaleIsThatOfAnEarlierRow) {
  for (const RowWriter& writer : kRightWriters) {
    EXPECT_THAT(complaints_about(writer, 0.25), are_all("is not the nearest one")) << writer.format;
    EXPECT_THAT(complaints_about(writer, 8), are_all("its scale is")) << writer.format;
  }
}

TEST(QuantisedRow, FailsIfItsScaleIsNotWrittenOrAWideColumnIsWrong) {
  const ScaledRows rows({.code = Code::int8, .wide_columns = 1}, 3);
  const std::vector<float> given{254, -6, 3};
  std::vector<std::byte> plain(rows.plain_bytes());
  plain[0] = std::byte{127};
  plain[1] = std::byte{0xfd};
  const auto complaint = [&](float scale, float wide) {
    store(Dtype::fp32, scale, &plain[2]);
    store(Dtype::bf16, wide, &plain[6]);
    return judge_quantised_row(rows, plain.data(), given, 2);
  };
  EXPECT_EQ(complaint(1, 1.5), "");
  EXPECT_THAT(complaint(1, 3), ::testing::HasSubstr("column 2: it stands for 6, and the new value is 3"));
  for (const float stale : {0.0F, 0.98F, -1.0F})
    EXPECT_THAT(complaint(stale, 1.5), ::testing::HasSubstr("column 0"));
  EXPECT_THAT(complaint(NAN, 1.5), ::testing::HasSubstr("block 0: its scale is nan"));
}

}  // namespace
}  // namespace attnfuzz::oracle::test
