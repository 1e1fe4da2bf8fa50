cmake_minimum_required(VERSION 3.20)
project(bento NONE)

# What the installed command needs at run time lands here, in the component "wheel".
set(BENTO_DATA_DIR bento/_data)
# pmruntime goes as source, for its users to build with their own compiler.
install(DIRECTORY rules pmruntime DESTINATION ${BENTO_DATA_DIR} COMPONENT wheel EXCLUDE_FROM_ALL)

# Patching needs no native code, so a machine without a compiler can still install bento.
include(CheckLanguage)
check_language(C)
if(NOT CMAKE_C_COMPILER)
  message(WARNING "No C compiler: bento is built without its native parts")
  return()
endif()
enable_language(C)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_STANDARD 11)
add_compile_options(-Wall -Wextra)
if(NOT SKBUILD)
  # A newer compiler's new warning must not stop a user's installation.
  add_compile_options(-Werror)
endif()

add_subdirectory(analysis)
add_subdirectory(pmruntime)
if(NOT SKBUILD)
  add_subdirectory(targets)
  add_subdirectory(bench)
endif()
