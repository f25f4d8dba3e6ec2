target_sources(driver_test PRIVATE judging_test.cpp storage_test.cpp tensor_memory_test.cpp worker_test.cpp)
