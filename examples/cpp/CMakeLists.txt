cmake_minimum_required(VERSION 3.25)
project(list_versions LANGUAGES CXX)

find_package(Noria REQUIRED)
add_executable(list_versions list_versions.cpp)
target_link_libraries(list_versions PRIVATE Noria::sync)
