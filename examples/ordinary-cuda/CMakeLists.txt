cmake_minimum_required(VERSION 3.22)
project(ordinary LANGUAGES CUDA)

find_package(attnfuzz 0.1 REQUIRED)
attnfuzz_add_subject(ordinary SOURCES attention.cu)
