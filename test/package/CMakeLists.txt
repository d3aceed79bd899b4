# A user's project. check.sh puts pingpong.cu beside it, and sets VERSION.
cmake_minimum_required(VERSION 3.20)
project(user C)

foreach(unmet 0.0.1 999 0.0.1...<${VERSION})
  find_package(warpbell ${unmet} QUIET)
  if(warpbell_FOUND)
    message(FATAL_ERROR "Warpbell ${warpbell_VERSION} was taken for ${unmet}")
  endif()
endforeach()
find_package(warpbell 0.0.1...${VERSION} REQUIRED)
find_package(warpbell ${VERSION} EXACT REQUIRED)

if(warpbell_WITH_CUDA)
  enable_language(CUDA)
else()
  set_source_files_properties(pingpong.cu PROPERTIES LANGUAGE C)
endif()

add_library(pingpong OBJECT pingpong.cu)
target_link_libraries(pingpong PRIVATE warpbell::warpbell)

foreach(suffix "" _static)
  add_executable(play${suffix} $<TARGET_OBJECTS:pingpong>)
  target_link_libraries(play${suffix} PRIVATE warpbell::warpbell${suffix} pthread)
  add_executable(moe${suffix} moe_user.c)
  target_link_libraries(moe${suffix} PRIVATE warpbell::moe${suffix})
endforeach()

add_custom_target(command ALL warpbell::command run -n 1 true)
