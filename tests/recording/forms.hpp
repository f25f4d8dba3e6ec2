// The recordings of real kernels, and other forms of them.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "recording/io/array.hpp"

namespace attnfuzz::recording::test {

inline const std::string kRecordings = ATTNFUZZ_SOURCE_DIR "/tests/oracle/recordings/";
inline const std::string kSamples = ATTNFUZZ_SOURCE_DIR "/tests/recording/samples/";

inline constexpr Storage kInt32{Storage::Kind::signed_integer, 4};
inline constexpr Storage kFp32{Storage::Kind::floating, 4};

Archive recorded(const std::string& name);

Array make(const std::string& name, Storage storage, const Shape& shape, const std::vector<double>& values);
std::vector<double> values_of(const Array& array);

/// Replaces the array of that name, or adds it.
void put(Archive& archive, const Array& array);
void remove(Archive& archive, const std::string& name);

/// A copy whose axis i is the array's axis order[i].
Array transposed(const Array& array, const std::vector<int>& order);

// Each of these returns the same call in another form.
Archive with_raw_words(Archive archive);
Archive widened(Archive archive, int bytes);
Archive with_other_names(Archive archive);
/// Pads packed tensors with NaN, and adds their lengths. A paged K and V stay paged.
Archive dense(Archive archive, bool heads_first);

/// Writes the archive as .npy files and a metadata.json.
void write_folder(const std::filesystem::path& folder, const Archive& archive, bool fortran_order);

}  // namespace attnfuzz::recording::test
