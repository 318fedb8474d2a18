# A user's project in C. scripts/check_package copies it out of the checkout.
cmake_minimum_required(VERSION 3.22)
project(pardev_c_user LANGUAGES C)

find_package(pardev 0.1 REQUIRED COMPONENTS c)
find_package(Threads REQUIRED)
add_executable(all_reduce all_reduce.c)
target_link_libraries(all_reduce PRIVATE pardev::c Threads::Threads)
