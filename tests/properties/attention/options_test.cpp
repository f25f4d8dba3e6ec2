// Each row of the table of options reaches every part that walks the table. A new row needs no new test.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "harness/runner.hpp"
#include "problem/attention/describe.hpp"
#include "problem/attention/features_used.hpp"
#include "properties/shrink.hpp"
#include "tests/properties/attention/contracts.hpp"

namespace attnfuzz::attention {
namespace {

const Call kNoOptions{.heads = {2, 2, 64, 64}, .requests = {{.q_len = 3, .kv_len = 20}}};

template <class T, class Slot>
Call with_example(const Option<T, Slot>& option, Call call = kNoOptions) {
  const auto example = static_cast<float>(option.example);
  if constexpr (Option<T, Slot>::kIsPerHead) {
    call.options.*option.member = {example, example + 1};
  } else if constexpr (std::is_enum_v<T>) {
    call.options.*option.member = every<T>().at(static_cast<std::size_t>(example));
  } else {
    call.options.*option.member = static_cast<T>(example);
  }
  return call;
}

Contract with_every_option() {
  Contract contract = general_contract();
  contract.features = contract.features | features_of_options([](const OptionInfo&) { return true; });
  return contract;
}

/// Lays the call out, and gives `inspect` the arguments that a subject gets.
void inspect_arguments(const Call& call, const std::function<void(const AttnfuzzCall&)>& inspect) {
  static std::function<void(const AttnfuzzCall&)> pending;
  pending = inspect;
  const AttnfuzzSubject subject{.device = ATTNFUZZ_CPU,
                                .run = [](void*, const AttnfuzzCall* passed, AttnfuzzReason*) {
                                  std::exchange(pending, nullptr)(*passed);
                                  return ATTNFUZZ_OK;
                                }};
  rehearse(Case{{call}}, with_every_option(), [](const GuardedTensors&) {}, &subject);
  EXPECT_FALSE(pending) << "the subject was not called";
}

/// The numbers that a member of AttnfuzzCall holds.
std::vector<float> numbers_in(const auto& member) {
  if constexpr (requires { member.data; }) {
    const auto* first = static_cast<const float*>(member.data);
    return {first, first + member.shape[0]};
  } else {
    return {static_cast<float>(member)};
  }
}

TEST(EachOption, SurvivesACaseFileUnderItsName) {
  for_each_option([](const auto& option) {
    const Call call = with_example(option);
    const std::string key = fmt::format("\"{}\":", option.name);
    EXPECT_THAT(file_of({call}), ::testing::HasSubstr(key));
    EXPECT_THAT(file_of({kNoOptions}), ::testing::Not(::testing::HasSubstr(key)));
    EXPECT_TRUE(case_from(file_of({call})).calls.at(0) == call) << option.name;
  });
}

TEST(EachOption, ShowsInTheDescriptionWithItsValue) {
  for_each_option([](const auto& option) {
    const std::string words = fmt::format(fmt::runtime(option.text), static_cast<float>(option.example));
    EXPECT_EQ(describe(with_example(option)), describe(kNoOptions) + ", " + words);
  });
}

TEST(EachOption, UsesAFeatureThatAContractMustClaimAndTriageCanRemove) {
  for_each_option([](const auto& option) {
    SCOPED_TRACE(option.name);
    const Case c{{with_example(option)}};
    const Feature feature = feature_of(option);
    Features added{feature};
    if (const auto broader = from_name<Feature>(option.refines)) added.set(*broader);
    EXPECT_EQ((features_used(c) - features_used(kNoOptions)).text(), added.text());
    Contract contract = with_every_option();
    EXPECT_EQ(violation(contract, c), std::nullopt);
    EXPECT_TRUE(without_feature(c, feature, contract).template as<Case>() == Case{{kNoOptions}});
    contract.features.set(feature, false);
    EXPECT_EQ(violation(contract, c), fmt::format("\"features\" lacks {}", option.feature));
  });
}

TEST(EachOption, IsAllThatTheShrinkerLeavesIfAFaultNeedsOnlyIt) {
  Call with_all = kNoOptions;
  for_each_option([&](const auto& option) { with_all = with_example(option, with_all); });
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    SCOPED_TRACE(option.name);
    // A call cannot have both a causal mask and a right window.
    Call start = with_all;
    turn_off(start.options, feature_of(option) == Feature::causal ? Feature::right_window : Feature::causal);
    const Shrunk shrunk =
        shrink(Case{{start}}, {Fault::crash}, with_every_option(), [&](const attnfuzz::Case& c) {
          return option.is_on(c.as<Case>().calls.at(0).options) ? Outcome{Failure{Fault::crash}} : Outcome{};
        });
    const Options left = shrunk.smallest.as<Case>().calls.at(0).options;
    for_each_option([&](const auto& other) {
      EXPECT_EQ(other.is_on(left), other.name == std::string_view(option.name)) << other.name;
    });
    if constexpr (std::is_same_v<T, int>) {
      EXPECT_EQ(left.*option.member, option.least);
    }
  });
}

TEST(EachOption, ChangesOnlyItsOwnMemberOfTheCCall) {
  using ByName = std::map<std::string, std::vector<float>>;
  const auto passed_for = [](const Call& call) {
    ByName numbers;
    inspect_arguments(call, [&](const AttnfuzzCall& passed) {
      for_each_option([&](const auto& option) { numbers[option.name] = numbers_in(option.slot(passed)); });
    });
    return numbers;
  };
  for_each_option([&](const auto& option) {
    const auto example = static_cast<float>(option.example);
    ByName expected = passed_for(kNoOptions);
    const std::vector<float> off = std::exchange(
        expected[option.name], option.kIsPerHead ? std::vector{example, example + 1} : std::vector{example});
    EXPECT_NE(off, expected[option.name]);
    EXPECT_EQ(passed_for(with_example(option)), expected) << option.name;
  });
}

/// This does not use the table, so it notices two rows whose members of the C call are swapped.
TEST(TheCCall, HasEachOptionInItsDocumentedMember) {
  Call call = kNoOptions;
  call.options = {.alignment = Alignment::top_left,
                  .window_left = 2,
                  .window_right = 3,
                  .chunk = 4,
                  .scale = 5,
                  .softcap = 6,
                  .temperature_len = 7,
                  .sinks = {8, 9}};
  inspect_arguments(call, [](const AttnfuzzCall& a) {
    EXPECT_EQ((std::vector{a.causal, a.top_left, a.window_left, a.window_right, a.chunk, a.temperature_len}),
              (std::vector{0, 1, 2, 3, 4, 7}));
    EXPECT_EQ(a.softmax_scale, 5);
    EXPECT_EQ(a.softcap, 6);
    EXPECT_EQ(numbers_in(a.sinks), (std::vector<float>{8, 9}));
  });
}

}  // namespace
}  // namespace attnfuzz::attention
