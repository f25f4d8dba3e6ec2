// The members of a shard's record, in the form of problem/result/stream.hpp.
#pragma once

#include <string>
#include <string_view>

#include "driver/shards/shard_record.hpp"

namespace attnfuzz::driver {

/// Raised by any change to the members. Older versions must still open: tests/cli/records has one of each.
inline constexpr int kRecordVersion = 2;

std::string members_of(const ShardRecord& record);

/// Throws if they are not those of a record.
ShardRecord record_with(std::string_view members, int version);

}  // namespace attnfuzz::driver
