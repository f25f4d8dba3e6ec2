find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Tests are hardly optimised, except for the files that match this, whose models do real arithmetic.
set(ATTNFUZZ_OPTIMISED_TEST_SOURCES
  "flash_model|modelled_call|long_rows|emulated_gpu|hostile|misread|back_end_cpu|primitives|strictness|(^|/)(climb|call|training_call|batch|backward_batch)[.]")

# These tests get the label `slow`, which CI leaves out under sanitizers. They repeat on large inputs what other
# tests do on small ones. A * stands for any text, and CTest fails if an entry matches no test.
set(ATTNFUZZ_SLOW_TESTS
  AllSmallBatches.InEveryMode
  BackwardCases.ADefaultRunHasLongSums*
  Campaign.AResumedRunEqualsAnUnbrokenOne
  Campaign.MergedShardsEqualOneRun
  Causes.APlanted*
  Causes.OtherFaultsGetNone
  Causes.PairsThatAreHardToFitAreFound
  Commands.BundledKernelsPassOnTheCpuBackEnd
  DrawSplit.ReachesTheEdgesAndThePlannerIsRightThere
  Each/Forms.*/bhsd_in_fp64
  Each/StagedSubject.GetsValidCasesWithEveryFeature*
  Findings.APlannerMayDifferFromVllm
  Findings.DoNotDependOnTheNumberOfWorkers
  Findings.EachFaultIsReportedOnceAndHidesNoOther
  Findings.OfAPlannerAreShrunkAndReplayedToo
  Findings.OneComplaintInTheSameWordsIsOneFinding
  Findings.ReachAPlannersLargeBatches
  Gate.AKnownFailureExcusesOnlyItsConditionAndKind
  Gate.HoldsASubjectToItsFrozenContractAndNeverProbes
  Generators.DrawFewConfigurations*
  Generators.GiveASlowDevice*
  Generators.GiveCasesThatSurviveBeingSaved
  Generators.GiveEveryGateEachKindOfLargeCall
  Generators.GiveTheSameCasesOnEveryMachine
  Generators.KeepEveryCase*
  Generators.KeepSplitCasesInsideAPlannersContract
  Generators.KeepThinCases*
  Generators.RunADecodeOfAMixedBatchAlone*
  Generators.ReachTheEdges
  Harness.ComparesBitsAloneAndInABatch
  Harness.FailsOutsideTheContractOnlyIfStrict
  Harness.KeepsCasesOutside*
  Harness.Reaches*
  Harness.SeesATruncatedOutputInsideTheBound
  LargeCalls.*
  Mutant/*/dense_q_at_head_size_256
  Mutant/*/page_offset_wraps
  Mutant/*/scale_not_in_cache_key
  Sharpness.ProbesCatchPlantedFaults
  Soundness*
  StatisticalSoundness*
  StatisticalTest.FindsAndNames*
  StatisticalTest.JudgesFp8
  StatisticalTest.SeesGradients*
  Verdicts.RefusalsAreNamedAndTablesNeedVerbose)

# attnfuzz_add_test(<name> SOURCES <file>... LIBRARIES <target>...) makes one GoogleTest program.
function(attnfuzz_add_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  attnfuzz_compile_together(${name})
  attnfuzz_optimise_less(${name} -Og)
  list(FILTER ARG_SOURCES INCLUDE REGEX "${ATTNFUZZ_OPTIMISED_TEST_SOURCES}")
  attnfuzz_compile_with(${name} -O1 ${ARG_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(${name} PRIVATE ATTNFUZZ_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 600)
  set_property(GLOBAL APPEND PROPERTY ATTNFUZZ_TEST_PROGRAMS ${name})
endfunction()

# This folder gets the deliberately wrong subjects that the tests of the program use.
set(ATTNFUZZ_TEST_SUBJECTS ${PROJECT_BINARY_DIR}/test-subjects)

foreach(folder problem oracle kernels properties driver harness report recording mutants faulty cli fuzz)
  add_subdirectory(${folder})
endforeach()

# CTest learns the tests' names as it reads each folder, so an empty folder at the end sets the labels.
set(last ${CMAKE_CURRENT_BINARY_DIR}/labels)
get_property(ATTNFUZZ_TEST_PROGRAMS GLOBAL PROPERTY ATTNFUZZ_TEST_PROGRAMS)
configure_file(${PROJECT_SOURCE_DIR}/cmake/LabelSlowTests.cmake.in ${last}/label.cmake @ONLY)
file(CONFIGURE OUTPUT ${last}/CMakeLists.txt CONTENT "set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES label.cmake)")
add_subdirectory(${last} ${last})
