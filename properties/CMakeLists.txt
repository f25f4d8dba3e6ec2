add_library(attnfuzz_properties STATIC
  case_gen.cpp choices.cpp conform.cpp diagnose.cpp directed.cpp draw.cpp draw_mask.cpp draw_options.cpp draw_placement.cpp draw_shape.cpp draw_storage.cpp draw_values.cpp
  draw_split.cpp edits.cpp engine.cpp finding.cpp gpus.cpp join_results.cpp ledger.cpp outsiders.cpp pieces.cpp probe.cpp probe_features.cpp property.cpp run_suite.cpp saved_cases.cpp shrink.cpp simpler.cpp simpler_placement.cpp triage.cpp trial_stream.cpp
  suite/alone_or_batched.cpp suite/any_split_count.cpp suite/call_after_call.cpp suite/graph_replay.cpp
  suite/matches_oracle.cpp suite/other_layout.cpp suite/page_order.cpp suite/repeats.cpp
  suite/batch_split.cpp suite/chunked_prefill.cpp suite/draft_tokens.cpp suite/micro_batches.cpp
  suite/serving_engine.cpp suite/shared_prefix.cpp suite/accuracy.cpp suite/just_outside.cpp suite/tree_paths.cpp
  draw_merge.cpp simpler_merge.cpp suite/merges_parts.cpp draw_thin.cpp)
target_link_libraries(attnfuzz_properties PUBLIC attnfuzz_harness rapidcheck Threads::Threads)
