#include "driver/shards/record_members.hpp"

#include "problem/result/stream.hpp"

namespace attnfuzz {

ATTNFUZZ_STREAMED(Finding, property, failure, smallest, needs, failing_cases, case_index, requests_before,
                  shrink_runs, shrink_seconds, shrink_finished, reruns, reproduced, input, bytes_before,
                  contract_hint, outside_line, file, replay, script, recorded_call, explanation,
                  passes_without, fails_without)
ATTNFUZZ_STREAMED(PropertyCount, name, cases, failed, compared_bitwise)
ATTNFUZZ_STREAMED(KnownCount, reason, matched, failed)
ATTNFUZZ_STREAMED(LeftOut, dtypes, head_sizes, page_sizes, features)
ATTNFUZZ_STREAMED(Tested, dtypes, head_sizes, longest_q, longest_kv, largest_batch)
ATTNFUZZ_STREAMED(Exclusions, refused, unclaimed, limits)
ATTNFUZZ_STREAMED(Scope, tested, untested, excluded)
ATTNFUZZ_STREAMED(SuitePosition, next_case, triage_cost, seconds, failed, earlier)

/// A suite leaves `fuzzing` unset.
void stream_members(MemberStream& stream, SubjectResult& result) {
  auto& [subject, device, contract, probed, passed, failed, too_large, sampled, outside, unlike_vllm,
         properties, features, tally, findings, fuzzing, scope, unjudged, why_unjudged, meant_for_others,
         thinned, warm_ups, cut_off, just_outside, outside_findings, excused, excusable, known, remarks,
         trouble, seconds] = result;
  auto& [right, refused, failed_outside] = just_outside;
  stream(subject, device, contract, probed, passed, failed, too_large, sampled, outside, unlike_vllm,
         properties, features, tally, findings, right, refused, failed_outside, outside_findings, excused,
         known, remarks, trouble, seconds);
  if (stream.version() >= 2)
    stream(scope, unjudged, why_unjudged, meant_for_others, thinned, warm_ups, cut_off, excusable);
}

namespace driver {

ATTNFUZZ_STREAMED(Setting, name, value)
ATTNFUZZ_STREAMED(SubjectRecord, label, file, build, replay_flags, result, position)

void stream_members(MemberStream& stream, ShardRecord& record) {
  auto& [release, generator_version, command, seed, oracle, shard, shards, settings, subjects, seconds,
         trouble, finished, files, version] = record;
  stream(release, generator_version, command, seed, oracle, shard, shards, settings, subjects, seconds,
         trouble, finished);
  if (stream.version() >= 2) stream(files);
  version = stream.version();
}

std::string members_of(const ShardRecord& record) { return encode(record, kRecordVersion); }

ShardRecord record_with(std::string_view members, int version) {
  auto record = decode<ShardRecord>(members, version);
  // Version 1 counted the corpus's cases for other subjects together with a gate's own skipped ones.
  for (SubjectRecord& subject : record.subjects) {
    if (version == 1 && subject.result && record.command == "gate")
      subject.result->meant_for_others = subject.result->outside;
  }
  return record;
}

}  // namespace driver
}  // namespace attnfuzz
