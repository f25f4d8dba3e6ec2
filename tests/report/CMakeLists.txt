target_sources(driver_test PRIVATE report_test.cpp)
